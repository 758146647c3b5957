"""What the gateway adds to a swap, beside the least that stopping one stand-in engine and starting another can take."""

import http.client
import json
import os
import shlex
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support import standin
from tests.support.gateway import chat_body, free_port, gateway_process

SWAPS = 40
LOAD_SECONDS = 0.2


def engine(name: str, journal: Path, port: str = "${PORT}") -> str:
    return standin.command("--name", name, "--journal", journal, "--load-seconds", LOAD_SECONDS, port=port)


def answers(port: int, model: str) -> bool:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("POST", "/v1/chat/completions", json.dumps(chat_body(model)))
        return connection.getresponse().status == 200
    except ConnectionError:
        return False
    finally:
        connection.close()


def bare_swaps(journal: Path) -> list[float]:
    """With no gateway: end one process, start the next, and ask it every millisecond."""
    port = free_port()
    argv = shlex.split(engine("bare", journal, str(port)))
    process, seconds = subprocess.Popen(argv, stdout=subprocess.DEVNULL), []
    try:
        for _ in range(SWAPS + 1):
            began = time.monotonic()
            process.terminate()
            process.wait()
            process = subprocess.Popen(argv, stdout=subprocess.DEVNULL)
            while not answers(port, "bare") and time.monotonic() < began + 30:
                time.sleep(0.001)
            seconds.append(time.monotonic() - began)
    finally:
        process.terminate()
        process.wait()
    return seconds[1:]


def gateway_swaps(folder: Path, journal: Path, router: str) -> list[float]:
    models = {name: {"cmd": engine(name, journal), "memory": {"ram": "600MiB"}} for name in "ab"}
    config = {"models": models, "hardware": "1GiB RAM", "routing": {"router": {"use": router}}}
    seconds = []
    with gateway_process(folder, config) as served:
        for model in "ab":
            served.chat(model)
            time.sleep(1.5)  # its first launch is recorded in the background, once
        for model in "ab" * (SWAPS // 2):
            began = time.monotonic()
            if not answers(int(served.url.rpartition(":")[2]), model):
                raise SystemExit(served.log())
            seconds.append(time.monotonic() - began)
    return seconds


def noticing(journal: Path) -> list[float]:
    """From the engine's being ready to its having the request, by the engine's own clock."""
    ready = {entry["pid"]: entry["at"] for entry in standin.journal(journal, "ready")}
    return [entry["at"] - ready[entry["pid"]] for entry in standin.journal(journal, "request")][-SWAPS:]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["RIGFIT_HOME"] = name
        bare = statistics.median(bare_swaps(folder / "bare"))
        print(f"With no gateway a swap takes {bare * 1000:.0f} ms. Medians of {SWAPS} swaps:\n")
        print("| Router | A swap | Added | A ready engine has the request after |\n|---|---|---|---|")
        for router in ("group", "memory"):
            swap = statistics.median(gateway_swaps(folder, folder / router, router))
            noticed = [seconds * 1000 for seconds in noticing(folder / router)]
            lag = f"{statistics.median(noticed):.0f} ms, at worst {max(noticed):.0f} ms"
            print(f"| `{router}` | {swap * 1000:.0f} ms | {(swap - bare) * 1000:.0f} ms | {lag} |")


if __name__ == "__main__":
    main()
