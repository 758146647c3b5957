"""How often the predicted decode-speed range holds a published measurement.

Usage: python -m benchmarks.decode_speed [decode-speeds.json]
"""

import json
import statistics
import sys
from pathlib import Path

from rigfit.planning.speed import TokenTraffic, tokens_per_s

DEFAULT_DATA = Path(__file__).resolve().parents[2] / "shared" / "data" / "decode-speeds.json"

# The measurements name models and do not carry their headers. These figures are counted from each config.json:
# layers, and the billions of parameters that a token reads from routed experts and from all else.
MODELS = {
    "Llama-2-7B": (32, 0, 6.61),
    "Llama-3-8B": (32, 0, 7.5),
    "Llama-3-70B": (80, 0, 69.5),
    "Qwen2.5-Coder-7B": (28, 0, 7.07),
    "Qwen3-8B": (36, 0, 7.57),
    "Qwen3.6-27B": (64, 0, 25.6),
    "Qwen3-Coder-30B-A3B": (48, 1.81, 1.23),
    "Qwen3.5-35B-A3B": (40, 1.01, 1.94),
    "Qwen3.6-35B-A3B": (40, 1.01, 1.94),
    "gpt-oss-120b": (36, 3.58, 1.55),
}

# Bits per weight in the experts and elsewhere. For the mixed formats they are estimates from the files' sizes.
BITS = {
    "F16": (16, 16),
    "BF16": (16, 16),
    "Q8_0": (8.5, 8.5),
    "UD-Q8_K_XL": (10.5, 10.5),
    "Q5_K_M": (5.7, 5.7),
    "Q4_K_M": (4.9, 4.9),
    "Q4_0": (4.55, 4.55),
    "UD-Q4_K_XL": (5, 8.5),
    "MXFP4": (4.25, 8.5),
    "INT4": (4.5, 4.5),
    "AutoRound": (4.15, 7.3),
    "NVFP4": (4.5, 10),
}


def traffic(run: dict) -> TokenTraffic:
    layers, *billions = MODELS[run["model"]]
    experts, others = (
        count * 1e9 * bits / 8 for count, bits in zip(billions, BITS[run["quant"].split()[0]], strict=True)
    )
    in_ram = experts * int(run["test"].split()[1].rstrip(",")) / layers if run["split"] == "cpu-experts" else 0
    ranks = run["device_count"] if run["split"] == "tensor" else 1
    reads = [((experts + others - in_ram) / ranks, run["bandwidth_gb_s"] * 1e9)]
    return TokenTraffic(layers, bool(experts), reads, ram_bytes=in_ram)


def score(runs: list[dict]) -> list[tuple[dict, float, float]]:
    return [(run, *tokens_per_s(traffic(run))) for run in runs]


def main() -> None:
    rows = score(json.loads(Path(sys.argv[1] if len(sys.argv) > 1 else DEFAULT_DATA).read_text())["measurements"])
    for run, slow, fast in rows:
        measured = run["tokens_per_s"]
        mark = "" if slow <= measured <= fast else "  outside"
        case = f"{run['device'][:16]:17}{run['model']:20}{run['quant'][:10]:11}"
        print(f"{case}{measured:6.1f} {slow:6.1f}-{fast:<6.1f}{mark}")
    held = sum(slow <= run["tokens_per_s"] <= fast for run, slow, fast in rows)
    width = statistics.median(fast / slow for _, slow, fast in rows)
    error = statistics.median(abs((slow * fast) ** 0.5 / run["tokens_per_s"] - 1) for run, slow, fast in rows)
    print(f"\n{held} of {len(rows)} in range; median width {width:.2f}x; median error of the midpoint {error:.0%}")


if __name__ == "__main__":
    main()
