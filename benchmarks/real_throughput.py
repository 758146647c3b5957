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

from tests.support.gateway import chat_body, gateway_process
from tests.support.real_engine import llama_server
from tests.support.real_models import small_gguf

PAIRS, TOKENS = 60, 64


def tokens_per_s(url: str) -> float:
    """From sending the request to the end of the stream."""
    body = json.dumps(chat_body("m", stream=True, max_tokens=TOKENS, ignore_eos=True, temperature=0)).encode()
    opener, began = urllib.request.build_opener(urllib.request.ProxyHandler({})), time.perf_counter()
    with opener.open(f"{url}/v1/chat/completions", body) as reply:
        assert f'"predicted_n":{TOKENS},'.encode() in reply.read()
    return TOKENS / (time.perf_counter() - began)


def main(folder: Path) -> None:
    engine = shlex.join([str(llama_server()), "--model", str(small_gguf()), "--ctx-size", "2048", "--threads", "1"])
    config = {"models": {"m": {"cmd": f"{engine} --port ${{PORT}}"}}}
    with gateway_process(folder, config, env={"RIGFIT_HOME": str(folder)}) as served:
        tokens_per_s(served.url)
        direct = served.call("GET", "/running")[1]["running"][0]["proxy"]
        pairs = [
            {url: tokens_per_s(url) for url in (direct, served.url)[:: 1 if turn % 2 else -1]} for turn in range(PAIRS)
        ]
    ratios = [pair[served.url] / pair[direct] for pair in pairs]
    for name, url in (("direct", direct), ("through the gateway", served.url)):
        print(f"{name}: {statistics.median(pair[url] for pair in pairs):.2f} tokens/s")
    error = statistics.stdev(ratios) / PAIRS**0.5
    print(f"ratio: median {statistics.median(ratios):.4f}, mean {statistics.fmean(ratios):.4f} ± {error:.4f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
