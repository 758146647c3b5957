"""Runs a job in a process of its own, so that the gateway neither pauses for it nor keeps its libraries in memory.

The job arrives pickled on standard input. Results leave on standard output, each after its length.
"""

import asyncio
import os
import pickle
import signal
import struct
import sys
from collections.abc import AsyncGenerator
from contextlib import suppress

from rigfit.errors import RigfitError, UsageError
from rigfit.runtime.jobs import Job, Result, Setting

_LENGTH = struct.Struct("!I")
_CLEAN_UP_SECONDS = 10
_ENTRY_POINT = "from rigfit.runtime.worker import work; work()"


async def run_job(job: Job, setting: Setting, *, urgent: bool) -> AsyncGenerator[Result, None]:
    """Closing the generator early interrupts the job, which removes what it had half written."""
    pipe = asyncio.subprocess.PIPE
    try:
        # -P: a file in the working folder must not pass for a module.
        child = await asyncio.create_subprocess_exec(
            sys.executable, "-P", "-c", _ENTRY_POINT, stdin=pipe, stdout=pipe, start_new_session=True
        )
    except OSError as failure:
        raise RigfitError(f"Cannot start the planner: {failure}.", "Check the free memory and limits.") from failure
    assert child.stdin is not None and child.stdout is not None
    try:
        if not urgent:
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, child.pid, 10)
        child.stdin.write(pickle.dumps((job, setting)))
        child.stdin.close()
        while (result := await _receive(child.stdout)) is not None:
            if isinstance(result, RigfitError):
                raise result
            yield result
    except (asyncio.CancelledError, GeneratorExit):
        with suppress(ProcessLookupError):
            child.terminate()
        raise
    finally:
        await asyncio.shield(_await_end(child))


async def _receive(stream: asyncio.StreamReader) -> Result | RigfitError | None:
    try:
        (length,) = _LENGTH.unpack(await stream.readexactly(_LENGTH.size))
        result: Result | RigfitError | None = pickle.loads(await stream.readexactly(length))
    except asyncio.IncompleteReadError:
        return RigfitError("The planner ended before it had finished.", "`rigfit check --debug` shows why.")
    return result


async def _await_end(child: asyncio.subprocess.Process) -> None:
    try:
        async with asyncio.timeout(_CLEAN_UP_SECONDS):
            await child.wait()
    except TimeoutError:
        child.kill()
        await child.wait()


def work() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    results = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # a library that prints must not corrupt the results

    def send(result: Result | RigfitError | None) -> None:
        data = pickle.dumps(result)
        results.write(_LENGTH.pack(len(data)) + data)

    with suppress(KeyboardInterrupt, BrokenPipeError, EOFError):
        job, setting = pickle.load(sys.stdin.buffer)
        try:
            job.run(setting, send)
        except RigfitError as failure:
            send(UsageError(str(failure)) if isinstance(failure, UsageError) else RigfitError(str(failure)))
        except Exception as failure:
            send(RigfitError(f"Planning failed: {failure!r}.", "`rigfit check --debug` shows the traceback."))
        send(None)
    os._exit(0)  # at once: a request is waiting, and a download's threads would hold up an ordinary exit
