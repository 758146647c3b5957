"""Learning from a log that the operator already has."""

from collections.abc import Sequence
from pathlib import Path, PurePath

from rigfit.config.values import Entry
from rigfit.errors import RigfitError, UsageError
from rigfit.findings import Finding
from rigfit.inventory.inventory import Inventory
from rigfit.memory import MIB

_LARGEST_LOG_BYTES = 256 * MIB


def learn_from_log(log: Path, served: Sequence[tuple[Entry, Inventory]]) -> Finding:
    """Record the log's last launch for the one entry that it can be of, and say what was learned."""
    lines = _lines(log)
    entry, inventory = _owner(log, lines, served)
    subject = inventory.subject(entry)
    launch, reading = inventory.plan(entry).launch, subject.engine.read_log(lines)
    if diagnosis := subject.engine.diagnose(lines):
        inventory.learn_from_failure(entry, launch, lines)
        message = f"{log} shows a failed launch: {' '.join(diagnosis.lines)} {diagnosis.remedy}"
        return Finding("log-shows-failure", "warning", message, entry.id, entry.line, entry.file, inventory.host)
    inventory.learn(entry, launch, lines, {}, None)
    message = f"The figures in {log} now stand for this launch, until its flags, engine build or checkpoint change."
    if reading.version and not subject.situation.build.version.startswith(reading.version):
        message += f" The log is from version {reading.version}, and the plan is for {subject.situation.build.version}."
    return Finding("learned-from-log", "note", message, entry.id, entry.line, entry.file, inventory.host)


def _lines(log: Path) -> list[str]:
    """A log may hold any bytes at all. One saved by PowerShell is UTF-16."""
    try:
        with log.open("rb") as file:
            data = file.read(_LARGEST_LOG_BYTES)
    except OSError as failure:
        raise UsageError(f"Cannot read {log}: {failure.strerror}.", "Check the path given to --log.") from failure
    encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8"
    return data.decode(encoding, errors="replace").splitlines()


def _owner(log: Path, lines: list[str], served: Sequence[tuple[Entry, Inventory]]) -> tuple[Entry, Inventory]:
    possible, named = [], []
    for entry, inventory in served:
        try:
            subject = inventory.subject(entry)
        except RigfitError:
            if len(served) == 1:
                raise
            continue
        reading = subject.engine.read_log(lines)
        if reading.pools or subject.engine.diagnose(lines):
            possible.append((entry, inventory))
            checkpoint = subject.situation.checkpoint
            names = {PurePath(name).name for name in (checkpoint.reference, checkpoint.path or "", entry.id)}
            named += [(entry, inventory)] if reading.model and PurePath(reading.model).name in names else []
    if not possible:
        raise UsageError(
            f"{log} has no memory figures from the engine of any model here.",
            "Give the log of a whole start. llama-server prints its buffer sizes with -lv 4.",
        )
    if len(named or possible) > 1:
        ids = ", ".join(entry.id for entry, _ in named or possible)
        raise UsageError(f"{log} could be the log of any of: {ids}.", "Say which, with --model ID.")
    return (named or possible)[0]
