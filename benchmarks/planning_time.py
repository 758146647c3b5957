"""How long `rigfit plan` and `rigfit check` take, whole process, beside an empty Python in the same run.

Usage: python -m benchmarks.planning_time
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.checkpoints import QUANTIZATIONS, config_folder, llama_gguf, qwen35moe_gguf

RUNS = 3
COUNTS = (50, 100, 500)
HARDWARE = ("--offline", "--hardware", "4x RTX 3090 + 128GiB RAM")


def many_entries(folder: Path, safetensors: Path, count: int) -> Path:
    """Half written and half declared, on both engines. The GGUF entries share 20 different files."""
    files = [llama_gguf(folder / f"model-{number}.gguf", layers=20 + number) for number in range(20)]
    models = {}
    for number in range(count // 4 + 1):
        file, context = files[number % len(files)], 4096 + 256 * number
        vllm = f"vllm serve {safetensors} -tp 4 --max-num-seqs 2 --max-model-len {context} --port ${{PORT}}"
        models |= {
            f"written-{number}": {"cmd": f"llama-server -m {file} -c {context} -ngl 99 --port ${{PORT}}"},
            f"declared-{number}": {"model": str(file), "context": context},
            f"written-vllm-{number}": {"cmd": vllm},
            f"declared-vllm-{number}": {"model": str(safetensors), "context": context},
        }
    config = folder / f"{count}.yaml"
    config.write_text(json.dumps({"models": dict(list(models.items())[:count])}, indent=1))
    return config


def seconds(arguments: list[object], home: str) -> tuple[float, float]:
    """The medians of wall time and of CPU time. The second is the steadier on a busy machine."""
    walls, cpus = [], []
    for _ in range(RUNS):
        before, start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            capture_output=True,
            text=True,
            env={**os.environ, "RIGFIT_HOME": home},
        )
        if done.stderr:
            sys.exit(done.stderr)
        walls.append(time.perf_counter() - start)
        cpus.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)
    return statistics.median(walls), statistics.median(cpus)


def main() -> None:
    with tempfile.TemporaryDirectory() as home:
        folder = Path(home)
        gguf = qwen35moe_gguf(folder / "moe.gguf", quant="Q6_K")
        large = config_folder(
            folder / "awq", "qwen3.5-122b-a10b", total_size=80e9, quantization_config=QUANTIZATIONS["w4a16"]
        )
        cases = {
            "python -c pass": ["-c", "pass"],
            "plan, 35B GGUF, this machine": ["-m", "rigfit", "plan", gguf],
            "plan, 35B GGUF, 1 GPU": ["-m", "rigfit", "plan", gguf, "--hardware", "RTX 3090 + 62GiB RAM"],
            "plan, 122B vLLM, 4 GPUs": ["-m", "rigfit", "plan", large, "--context", "max", *HARDWARE],
        }
        configs = {count: many_entries(folder, large, count) for count in COUNTS}
        cases |= {f"check, {count} entries": ["-m", "rigfit", "check", configs[count], *HARDWARE] for count in COUNTS}
        results = {name: seconds(arguments, home) for name, arguments in cases.items()}
    for name, (wall, cpu) in results.items():
        print(
            f"{name:30}{wall:6.2f} s wall {cpu:6.2f} s CPU {cpu / results['python -c pass'][1]:6.1f}x an empty Python"
        )
    few, some, many = (results[f"check, {count} entries"][1] for count in COUNTS)
    early, late = (some - few) / (COUNTS[1] - COUNTS[0]), (many - some) / (COUNTS[2] - COUNTS[1])
    print(f"CPU per further entry: {early * 1e3:.1f} ms up to {COUNTS[1]}, {late * 1e3:.1f} ms up to {COUNTS[2]}")


if __name__ == "__main__":
    main()
