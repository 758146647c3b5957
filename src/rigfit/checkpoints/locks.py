"""Keeps two processes from fetching or converting the same thing at once."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rigfit.files import write_failure
from rigfit.progress import Report, Step


@contextmanager
def exclusively(lock_path: Path, work: str, report: Report) -> Iterator[None]:
    """Whoever gets the lock second should look again at what is there. A killed holder releases it."""
    try:
        lock_path.parent.mkdir(parents=True, exist_ok=True)
        lock = lock_path.open("a")
    except OSError as failure:
        raise write_failure(lock_path.parent, failure) from failure
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            report(Step(f"Waiting for another {work}"))
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
