"""A seeded, bounded run of requests and faults against a real `rigfit serve`, on loopback.

python -m tests.chaos.run [REQUESTS] [SEED]

The seed fixes what is asked and what breaks, but not how they interleave.
"""

import asyncio
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import aiohttp
import psutil

from tests.chaos.clients import ask, misbehave
from tests.chaos.faults import MODELS, Faults, configuration, on_a_small_disk
from tests.support import standin
from tests.support.gateway import eventually, gateway_process

_CLIENTS_PER_MODEL = 8
_SHARE_THAT_MISBEHAVES = 0.01
_MOST_GROWTH_MIB = 16
_ALLOWED_SECONDS = 3600


class Holdings(NamedTuple):
    descriptors: int
    resident_mib: int


@dataclass
class Report:
    endings: Counter = field(default_factory=Counter)
    faults: Counter = field(default_factory=Counter)
    at_rest: list = field(default_factory=list)  # after the warm-up, and after each phase
    launches: int = 0
    log: str = ""


async def _phase(served, http, faults, kinds, numbers, seed, report):
    """`kinds` of fault, evenly spread over the requests."""
    due = dict(zip(numbers[:: max(1, len(numbers) // (len(kinds) + 1))][1:], kinds, strict=False))
    remaining, port = iter(numbers), int(served.url.rpartition(":")[2])

    async def client(model):
        for number in remaining:
            chance, nonce = random.Random(f"{seed} {number}"), f"request-{number}"
            if kind := due.get(number):
                report.faults[kind] += 1
                await getattr(faults, kind)()
            if chance.random() < _SHARE_THAT_MISBEHAVES:
                ending = await misbehave(port, model, nonce, chance)
            else:
                ending = await ask(http, model, nonce, chance.randint(1, 20), chance.random() < 0.5)
            report.endings[ending] += 1
            if ending.startswith("error"):
                await asyncio.sleep(0.05)

    async with asyncio.TaskGroup() as clients:
        for model in MODELS * _CLIENTS_PER_MODEL:
            clients.create_task(client(model))


async def _at_rest(served, earlier):
    gateway = psutil.Process(served.process.pid)
    await eventually(lambda: not served.call("GET", "/api/inflight")[1]["requests"])
    served.call("POST", "/api/models/unload")
    await eventually(lambda: not gateway.children(recursive=True))
    with suppress(TimeoutError):  # a leak is reported later, with the figures
        await eventually(lambda: gateway.num_fds() <= earlier[0].descriptors if earlier else _has_no_clients(gateway))
    return Holdings(gateway.num_fds(), gateway.memory_info().rss >> 20)


def _has_no_clients(gateway):
    return all(connection.status == psutil.CONN_LISTEN for connection in gateway.net_connections("tcp"))


async def _drive(served, folder, requests, seed, report):
    kinds, phases = cycle(Faults.KINDS), max(1, requests // 10_000)
    warm_up = range(-2000, 0)  # so that the captures and logs have reached their size
    plan = [(warm_up, ["flood", "reload"])]
    plan += [
        (range(requests * phase // phases, requests * (phase + 1) // phases), [next(kinds) for _ in Faults.KINDS])
        for phase in range(phases)
    ]
    chance = random.Random(seed)
    for numbers, faulty in plan:
        async with aiohttp.ClientSession(served.url, connector=aiohttp.TCPConnector(limit=0)) as http:
            counted = Report() if numbers is warm_up else report
            await _phase(served, http, Faults(served, http, folder, chance), faulty, numbers, seed, counted)
            for model in MODELS:
                await eventually(lambda model=model, http=http: _answers(http, model), 60)
        report.at_rest.append(await _at_rest(served, report.at_rest))


async def _answers(http, model):
    return await ask(http, model, f"recovered-{time.monotonic_ns()}", 1, False) == "right"


async def _in_time(work):
    async with asyncio.timeout(_ALLOWED_SECONDS):
        await work


def run(folder, requests, seed):
    """Raises AssertionError at the first wrong answer or leak."""
    report, disk = Report(), folder / "disk"
    disk.mkdir()
    config = configuration(folder, dict.fromkeys(MODELS, 0))
    with gateway_process(folder, config, env={"RIGFIT_HOME": str(disk)}, wrapper=on_a_small_disk(disk)) as served:
        asyncio.run(_in_time(_drive(served, folder, requests, seed, report)))
        assert served.stop() == 0
    report.log, journal = served.log(), standin.journal(folder / "journal")
    assert "did not expect" not in report.log and "Traceback" not in report.log, report.log

    arrivals = Counter(entry["prompt"].partition(";")[0] for entry in journal if entry.get("prompt"))
    assert [nonce for nonce, times in arrivals.items() if times > 1] == []
    launches = [entry for entry in journal if entry["event"] == "start"]
    report.launches = len(launches)
    assert _survivors({entry["env"]["RIGFIT_LAUNCH"] for entry in launches}) == []
    first, last = report.at_rest[0], report.at_rest[-1]
    assert last.descriptors <= first.descriptors, report.at_rest
    assert last.resident_mib <= first.resident_mib + _MOST_GROWTH_MIB, report.at_rest
    return report


def _survivors(tokens):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] * (process.environ().get("RIGFIT_LAUNCH") in tokens)
    return found


if __name__ == "__main__":
    count, chosen_seed = [*map(int, sys.argv[1:]), *(100_000, 1)[len(sys.argv) - 1 :]]
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        result = run(Path(scratch), count, chosen_seed)
    print(f"{count:,} requests and {result.launches} launches in {time.monotonic() - began:.0f} s")
    print("endings:", dict(result.endings.most_common()), "\nfaults:", dict(result.faults))
    print("descriptors at rest:", *(held.descriptors for held in result.at_rest))
    print("MiB at rest:", *(held.resident_mib for held in result.at_rest))
