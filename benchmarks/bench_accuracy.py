"""Holds `rigfit bench` against a stand-in with a known pace, and against real llama-server's own timings.

python -m benchmarks.bench_accuracy
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import standin
from tests.support.commands import write_config
from tests.support.real_engine import llama_server
from tests.support.real_models import small_gguf

PACE, PROMPT_SECONDS = 0.02, 0.48


def benched(folder: Path, entry: dict) -> dict:
    config = write_config(folder, {"m": entry}, engines={"llama.cpp": {"command": llama_server()}})
    argv = [sys.executable, "-m", "rigfit", "bench", "--config", config, "--prompt-tokens=256", "--concurrency=1"]
    output = subprocess.check_output([*argv, "--json"], env=os.environ | {"RIGFIT_HOME": str(folder)})
    return json.loads(output)["results"][0]


def compare(name: str, ours: float, true: float) -> None:
    print(f"{name:36}{ours:9.3f} against {true:9.3f}  {ours / true - 1:+.1%}")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        row = benched(Path(folder), {"cmd": standin.command("--pace", PACE, "--prompt-seconds", PROMPT_SECONDS)})
        compare("stand-in, first token", row["ttft_s"], PROMPT_SECONDS + PACE)
        compare("stand-in, decode", row["decode_tokens_per_s"], 1 / PACE)
        row = benched(Path(folder), {"model": small_gguf(), "context": 1024, "args": "-t 1"})
        for name, true in row["engine_timings"].items():
            compare(f"llama-server, {name}", row[name], true)


if __name__ == "__main__":
    main()
