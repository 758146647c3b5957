"""The gateway's CPU time beside nginx's, on one stand-in engine, with every default feature on.

    python -m benchmarks.proxy_cost [--profile]

It needs nginx and wrk. --profile also needs py-spy, and prints where the gateway's time goes.
"""

import asyncio
import json
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import psutil

from tests.support.gateway import chat_body, free_port, gateway_process
from tests.support.nginx import nginx
from tests.support.outside import program

ROUNDS, SECONDS = 5, 2
STREAMS, CHUNKS, PACE = 32, 500, 0.005
ROUTE = "/v1/chat/completions"
_LONG_TEXT = 'A line of a long prompt, with "quotes" and a line break.\n' * 6700


def cpu_seconds(pid: int) -> float:
    """In nanoseconds from the scheduler, since /proc/PID/stat counts in ticks of 10 ms."""
    return sum(int(file.read_text().split()[0]) for file in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def hammer(folder: Path, body: dict, connections: int):
    def work(url: str) -> int:
        (folder / "body.json").write_text(json.dumps(body))
        script = f'wrk.method = "POST"; wrk.body = io.open("{folder}/body.json"):read("*a")\n'
        (folder / "post.lua").write_text(script + 'wrk.headers["Content-Type"] = "application/json"\n')
        argv = [program("wrk"), "-t1", f"-c{connections}", f"-d{SECONDS}s", "-s", folder / "post.lua", url + ROUTE]
        report = subprocess.run(argv, capture_output=True, text=True, check=True).stdout
        assert "Non-2xx" not in report and "Socket errors" not in report, report
        return int(re.search(r"(\d+) requests in", report)[1])

    return work


async def streams(url: str, count: int = STREAMS, chunks: int = CHUNKS, pace: float = PACE) -> int:
    async def one(http: aiohttp.ClientSession, delay: float) -> None:
        await asyncio.sleep(delay)
        async with http.post(url + ROUTE, json=chat_body("m", stream=True, max_tokens=chunks, pace=pace)) as reply:
            assert (await reply.read()).count(b" word") == chunks

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        await asyncio.gather(*(one(http, pace * number / count) for number in range(count)))
    return count * chunks


def cost(work, url: str, pid: int) -> float:
    before = cpu_seconds(pid)
    done = work(url)
    return 1e6 * (cpu_seconds(pid) - before) / done


def profile(work, url: str, pid: int, folder: Path) -> None:
    options = ["--rate", "400", "--duration", str(2 * SECONDS), "--format", "raw", "--function", "--nonblocking"]
    argv = [program("py-spy"), "record", "--pid", str(pid), "--output", folder / "stacks", *options]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL) as spy:
        while spy.poll() is None:
            work(url)
    shares = Counter()
    for line in (folder / "stacks").read_text().splitlines():
        stack, _, samples = line.rpartition(" ")
        shares[stack.rpartition(";")[2]] += int(samples)
    for function, samples in shares.most_common(25):
        print(f"    {100 * samples / shares.total():4.1f}%  {function}")


def quick_model() -> tuple[dict, int]:
    """A config's entry, and its port."""
    port = free_port()
    engine = shlex.join([sys.executable, str(Path(__file__).with_name("quick_engine.py")), str(port)])
    return {"cmd": engine, "proxy": f"http://127.0.0.1:{port}"}, port


def main(folder: Path) -> None:
    model, port = quick_model()
    config = {"models": {"m": model}}
    works = {
        "Small request, 16 connections": hammer(folder, chat_body("m"), 16),
        "Streamed chunk, 32 streams": lambda url: asyncio.run(streams(url)),
        "400 KB request": hammer(folder, {"messages": [{"role": "user", "content": _LONG_TEXT}], "model": "m"}, 1),
    }
    with ExitStack() as stack:
        gateway = stack.enter_context(gateway_process(folder, config, env={"RIGFIT_HOME": str(folder)}))
        assert gateway.chat("m")[0] == 200
        url, plain = stack.enter_context(nginx(folder, port))
        proxies, ours = ((url, plain.pid), (gateway.url, gateway.process.pid)), psutil.Process(gateway.process.pid)
        print("| Work | nginx | rigfit | Ratio (least to most) |\n|---|---|---|---|")
        for name, work in works.items():
            pairs = [[cost(work, *proxy) for proxy in proxies] for _ in range(1 + ROUNDS)][1:]
            theirs, mine = map(statistics.median, zip(*pairs, strict=True))
            ratios = sorted(second / first for first, second in pairs)
            spread = f"{statistics.median(ratios):.1f} ({ratios[0]:.1f} to {ratios[-1]:.1f})"
            print(f"| {name} | {theirs:.0f} µs | {mine:.0f} µs | {spread} |", flush=True)
            if "--profile" in sys.argv:
                profile(work, *proxies[1], folder)
        sizes = [process.memory_info().rss / 2**20 for process in (psutil.Process(plain.pid), ours)]
        print(f"| Memory after that load | {sizes[0]:.0f} MiB | {sizes[1]:.0f} MiB | |")
        asyncio.run(streams(gateway.url, 1000, 100, 0.05))
        print(f"\n1,000 streams at once all arrived whole; memory afterwards: {ours.memory_info().rss / 2**20:.0f} MiB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
