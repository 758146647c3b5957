"""How soon rigfit starts, how its costs grow with the models, and whether heavy work pauses a stream.

python -m benchmarks.responsiveness
"""

import asyncio
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import aiohttp
import psutil

from benchmarks.proxy_cost import cost, hammer, quick_model
from tests.support.checkpoints import qwen35moe_gguf
from tests.support.gateway import chat_body, gateway_process, standins
from tests.support.real_engine import llama_server
from tests.support.real_models import LARGER

PACE = 0.01


def seconds(work, times: int = 7) -> float:
    def once() -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(times))


def ready_seconds(folder: Path, config: dict) -> float:
    began = time.perf_counter()
    with gateway_process(folder, config, env={"RIGFIT_HOME": str(folder)}) as served:
        assert served.call("GET", "/health")[0] == 200
        return time.perf_counter() - began


def starting(folder: Path) -> None:
    def command(*words: str) -> float:
        return seconds(lambda: subprocess.run([sys.executable, *words], stdout=subprocess.DEVNULL, check=True))

    empty, ready = (
        command("-c", "pass"),
        statistics.median(ready_seconds(folder, {"models": standins("m")}) for _ in range(7)),
    )
    for name, taken in (("an empty Python", empty), ("--help", command("-m", "rigfit", "--help")), ("serve", ready)):
        print(f"{name}: {taken:.3f} s, {taken / empty:.0f} times an empty Python")


def growth(folder: Path) -> None:
    print("\n| Models | Ready | A request's CPU | /v1/models | /api/status | Memory |\n|---|---|---|---|---|---|")
    for count in (50, 500):
        config = {"models": {"m": quick_model()[0], **standins(*(f"model-{number}" for number in range(count - 1)))}}
        ready = statistics.median(ready_seconds(folder, config) for _ in range(3))
        with gateway_process(folder, config, env={"RIGFIT_HOME": str(folder)}) as served:
            served.call("GET", "/v1/models")
            served.chat("m")
            work = hammer(folder, chat_body("m"), 16)
            request = statistics.median(cost(work, served.url, served.process.pid) for _ in range(3))
            listing, status = (
                seconds(lambda path=path: served.call("GET", path)) for path in ("/v1/models", "/api/status")
            )
            resident = psutil.Process(served.process.pid).memory_info().rss >> 20
        figures = (
            f"{ready:.2f} s | {request:.0f} µs | {1000 * listing:.1f} ms | {1000 * status:.1f} ms | {resident} MiB"
        )
        print(f"| {count} | {figures} |")


async def longest_gap(url: str, during) -> tuple[float, float]:
    arrivals = []
    async with aiohttp.ClientSession(url) as http:
        body = chat_body("m", stream=True, max_tokens=60_000, pace=PACE)
        async with http.post("/v1/chat/completions", json=body) as reply:
            work = asyncio.create_task(asyncio.to_thread(during))
            while not work.done():
                await reply.content.readany()
                arrivals.append(time.perf_counter())
    await work
    return max(later - earlier for earlier, later in pairwise(arrivals)), arrivals[-1] - arrivals[0]


def pauses(folder: Path) -> None:
    models = {"m": quick_model()[0] | {"memory": {"ram": "64MiB"}}, "fetched": {"model": LARGER, "context": 2048}}
    models["large"] = {"model": str(qwen35moe_gguf(folder / "large.gguf"))}
    config = {"models": models, "engines": {"llama.cpp": {"command": str(llama_server())}}}
    env = {"RIGFIT_HOME": str(folder), "HF_HUB_CACHE": str(folder / "hub")}
    print(f"\n| Beside a stream with a chunk every {1000 * PACE:.0f} ms | For | Longest gap |\n|---|---|---|")
    with gateway_process(folder, config, env=env) as served:

        def post(path: str, body=None) -> None:
            status, reply = served.call("POST", path, body)
            assert status == 200, reply

        served.chat("m")
        for name, during in (
            ("Nothing", lambda: time.sleep(10)),
            (
                "Planning a 35B model some 60 times",
                lambda: post("/ui/api/planner/plans", {"model": "large", "hardware": "RTX 3090"}),
            ),
            ("Downloading, converting and loading a 360M model", lambda: post("/api/models/load/fetched")),
        ):
            gap, taken = asyncio.run(longest_gap(served.url, during))
            print(f"| {name} | {taken:.0f} s | {1000 * gap:.0f} ms |", flush=True)


if __name__ == "__main__":
    for part in (starting, growth, pauses):
        with tempfile.TemporaryDirectory() as scratch:
            part(Path(scratch))
