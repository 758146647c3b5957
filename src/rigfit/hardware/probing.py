"""Asks the machine what it has."""

from collections.abc import Collection

import psutil

from rigfit.hardware.machine import Machine
from rigfit.memory import RAM, Claim, Pool


def probe(own_pids: Collection[int] = ()) -> Machine:
    memory = psutil.virtual_memory()
    held_bytes = max(0, memory.total - memory.available - process_use(own_pids)[RAM])
    return Machine(Pool(RAM, memory.total, held_bytes), cpu_cores=psutil.cpu_count(logical=False), probed=True)


def process_use(pids: Collection[int]) -> Claim:
    processes = [process for process in psutil.process_iter() if process.pid in pids]
    return {RAM: sum(process.memory_info().rss for process in processes)}
