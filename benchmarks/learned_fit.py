"""How far the Fit is from llama-server's own figures, before and after one launch through a real gateway.

The engine's figures are the buffer sizes in its log, added up here without rigfit's reader.

Usage: python -m benchmarks.learned_fit
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from rigfit.memory import MIB
from tests.support.gateway import PATIENCE_SECONDS, config_text, gateway_process
from tests.support.real_engine import llama_server
from tests.support.real_models import larger_gguf, small_gguf

PARTS = {"weights": "model", "cache": "KV|RS"}


def entries(log: Path) -> dict[str, dict]:
    written = f"{llama_server()} --port ${{PORT}} -lv 4 --log-file {log}"
    declared = f"--log-file {log}"
    return {
        "135M, declared": {"model": str(small_gguf()), "args": declared},
        "360M, declared, q8_0, 2 slots": {
            "model": str(larger_gguf()),
            "kvCache": "q8_0",
            "concurrency": 2,
            "args": declared,
        },
        "135M, written, defaults": {"cmd": f"{written} -m {small_gguf()}"},
        "360M, written, -c 2048 -fa off": {"cmd": f"{written} -m {larger_gguf()} -c 2048 -fa off"},
    }


def fit_of(config: Path) -> dict:
    done = subprocess.run([sys.executable, "-m", "rigfit", "check", config, "--json"], capture_output=True, check=True)
    return json.loads(done.stdout)["models"]["m"]["fit"]


def measured_fit(config: Path) -> dict:
    """The gateway records a launch in the background."""
    deadline = time.monotonic() + 4 * PATIENCE_SECONDS
    while (fit := fit_of(config))["basis"] != "measured":
        if time.monotonic() > deadline:
            sys.exit("The launch was never recorded.")
    return fit


def logged_bytes(log: Path, kinds: str) -> float:
    """Of the last load: those before it are the dry runs of `--fit`."""
    load = log.read_text(errors="replace").rpartition("llama_model_loader: loaded meta data")[2]
    return MIB * sum(map(float, re.findall(rf"(?:{kinds}) buffer size = +([\d.]+) MiB", load)))


def launch_once(folder: Path, entry: dict) -> tuple[dict, dict, int]:
    """The Fit before and after, and what the engine's process held once it had answered."""
    os.environ["RIGFIT_HOME"] = tempfile.mkdtemp(dir=folder)
    config = {
        "hardware": "4GiB RAM",
        "engines": {"llama.cpp": {"command": str(llama_server())}},
        "models": {"m": entry},
    }
    (folder / "before.yaml").write_text(config_text(config))
    before = fit_of(folder / "before.yaml")
    with gateway_process(folder, config) as served:
        status, reply = served.chat("m", max_tokens=4)
        if status != 200:
            sys.exit(f"{reply}\n{served.log()}")
        children = psutil.Process(served.process.pid).children(recursive=True)
        resident = next(child for child in children if child.name() == "llama-server").memory_info().rss
        return before, measured_fit(served.config_file), resident


def main() -> None:
    print(f"{'MiB':32}{'':9}{'engine':>8}{'predicted':>18}{'measured':>18}")
    worst = 0.0
    with tempfile.TemporaryDirectory() as name:
        log = Path(name) / "engine.log"
        for case, entry in entries(log).items():
            before, after, resident = launch_once(Path(name), entry)
            rows = {part: (logged_bytes(log, kinds), [part]) for part, kinds in PARTS.items()}
            rows["resident"] = (resident, [*PARTS, "overhead"])
            for part, (truth, summed) in rows.items():
                sizes = [sum(fit["pools"][0][f"{each}_bytes"] for each in summed) for fit in (before, after)]
                cells = "".join(f"{size / MIB:10.1f} {size / truth - 1:+7.2%}" for size in sizes)
                print(f"{case:32}{part:9}{truth / MIB:8.1f}{cells}")
                worst = max(worst, abs(sizes[1] / truth - 1)) if part in PARTS else worst
    print(f"\nLargest error of a measured Fit against the engine's log: {worst:.2%}")


if __name__ == "__main__":
    main()
