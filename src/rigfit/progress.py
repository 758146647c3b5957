"""How long work (a download, a conversion, an install) reports on itself, whoever is watching."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Step:
    """`title` names one piece of work and stays the same while it advances. No total means an unknown length."""

    title: str
    done_bytes: int = 0
    total_bytes: int | None = None


Report = Callable[[Step], None]


def unreported(step: Step) -> None:
    """The Report for callers that show nothing."""
