"""How long a request takes when the preferred host of its model has just died, beside one that finds it well.

    python -m benchmarks.failover

Three gateways run on loopback. A killed host resets its connections. A frozen one falls silent, as after a power cut.
"""

import signal
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

from tests.support.gateway import free_port, gateway_process, standins

ROUNDS = 5


def timed(door) -> float:
    began = time.perf_counter()
    status, reply = door.chat("m")
    assert status == 200, reply
    return time.perf_counter() - began


def one_round(death: signal.Signals) -> tuple[float, float]:
    hosts = {name: {"url": f"http://127.0.0.1:{free_port()}"} for name in ("a", "b", "door")}
    config, served = {"hosts": hosts, "models": standins("m", hosts=["a", "b"])}, {}
    with tempfile.TemporaryDirectory() as root, ExitStack() as stack:
        for name in hosts:
            (folder := Path(root) / name).mkdir()
            options = {"env": {"RIGFIT_HOME": str(folder)}, "command": ("serve", "--as", name, "--config")}
            served[name] = stack.enter_context(gateway_process(folder, config, **options))
        served["b"].call("POST", "/api/models/load/m?host=b")
        usual = min(timed(served["door"]) for _ in range(5))
        preferred = psutil.Process(served["a"].process.pid)
        for process in (preferred, *preferred.children(recursive=True)):
            process.send_signal(death)
            stack.callback(lambda process=process: process.is_running() and process.kill())
        return usual, timed(served["door"])


def main() -> None:
    for name, death in (("killed", signal.SIGKILL), ("frozen", signal.SIGSTOP)):
        usual, failing = zip(*(one_round(death) for _ in range(ROUNDS)), strict=True)
        print(
            f"{name}: median {statistics.median(failing):.3f} s, longest {max(failing):.3f} s; "
            f"with the host well, {statistics.median(usual):.3f} s"
        )


if __name__ == "__main__":
    main()
