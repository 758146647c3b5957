"""Memory that can run out, and claims on it."""

from collections.abc import Mapping
from dataclasses import dataclass

RAM = "ram"

Claim = Mapping[str, int]
"""Bytes per pool: all that the scheduler knows of a model's size.

A GPU that lies inside RAM may map only part of it. Its bytes are claimed twice, from `ram` and under the GPU's own
name, so that both limits hold.
"""


@dataclass(frozen=True, slots=True)
class Holder:
    """Another program's share of a pool."""

    name: str
    used_bytes: int | None = None
    pid: int | None = None


@dataclass(frozen=True, slots=True)
class Pool:
    """One GPU (`gpu0`, `gpu1`, ... in PCI order) or host RAM (`ram`)."""

    name: str
    total_bytes: int
    held_bytes: int = 0  # by other programs, never by our own engines
    holders: tuple[Holder, ...] = ()

    @property
    def capacity_bytes(self) -> int:
        return max(0, self.total_bytes - self.held_bytes)
