"""Real llama-server's tokens per second through the gateway, beside the same process asked directly.

python -m benchmarks.real_throughput
"""

import json
import shlex
import statistics
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import NamedTuple

from tests.support.gateway import chat_body, gateway_process
from tests.support.real_engine import llama_server
from tests.support.real_models import small_gguf

PAIRS, TOKENS = 60, 64


class Timed(NamedTuple):
    tokens_per_s: float  # from sending the request to the end of the stream
    engine_share: float  # of that time, by the engine's own clock; a machine whose speed drifts does not move this


def timed(url: str) -> Timed:
    body = json.dumps(chat_body("m", stream=True, max_tokens=TOKENS, ignore_eos=True, temperature=0)).encode()
    opener, began = urllib.request.build_opener(urllib.request.ProxyHandler({})), time.perf_counter()
    with opener.open(f"{url}/v1/chat/completions", body) as reply:
        *_, last, _done = reply.read().strip().split(b"\n\n")
    taken, timings = time.perf_counter() - began, json.loads(last.removeprefix(b"data: "))["timings"]
    return Timed(timings["predicted_n"] / taken, (timings["prompt_ms"] + timings["predicted_ms"]) / 1000 / taken)


def main(folder: Path) -> None:
    engine = shlex.join([str(llama_server()), "--model", str(small_gguf()), "--ctx-size", "2048", "--threads", "1"])
    config = {"models": {"m": {"cmd": f"{engine} --port ${{PORT}}"}}}
    with gateway_process(folder, config, env={"RIGFIT_HOME": str(folder)}) as served:
        timed(served.url)
        direct = served.call("GET", "/running")[1]["running"][0]["proxy"]
        pairs = [{url: timed(url) for url in (direct, served.url)[:: 1 if turn % 2 else -1]} for turn in range(PAIRS)]
    for figure in Timed._fields:
        alone, through = ([getattr(pair[url], figure) for pair in pairs] for url in (direct, served.url))
        ratios = [second / first for first, second in zip(alone, through, strict=True)]
        print(
            f"{figure}: {statistics.median(alone):.4g} directly, {statistics.median(through):.4g} through the gateway; "
            f"median ratio {statistics.median(ratios):.4f}, standard error {statistics.stdev(ratios) / PAIRS**0.5:.4f}"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
