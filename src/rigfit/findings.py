"""What rigfit has to say about a config or a command. `docs/findings.md` lists every code."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True, slots=True)
class Finding:
    """`message` holds the figures and what to do. `code` is stable, lower-case and joined by hyphens."""

    code: str
    severity: Severity
    message: str
    model: str | None = None
    line: int | None = None
    file: str | None = None
    host: str | None = None


def error(code: str, message: str) -> Finding:
    return Finding(code, "error", message)


def warning(code: str, message: str) -> Finding:
    return Finding(code, "warning", message)


def note(code: str, message: str) -> Finding:
    return Finding(code, "note", message)
