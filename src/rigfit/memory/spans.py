"""The parts of a launch that spans hosts."""

from dataclasses import dataclass

from rigfit.memory.pools import Claim


@dataclass(frozen=True, slots=True)
class Share:
    """One host's part of a model that spans hosts. Its worker uses the GPUs that the Claim names."""

    host: str
    engine: str  # its kind
    claim: Claim


@dataclass(frozen=True, slots=True)
class Member:
    """One host of a span. Its worker's address and port are placeholders until the launch."""

    host: str
    gpu_count: int = 0

    @property
    def address(self) -> str:
        return f"${{ADDRESS.{self.host}}}"

    @property
    def port(self) -> str:
        return f"${{PORT.{self.host}}}"


@dataclass(frozen=True, slots=True)
class Worker:
    argv: tuple[str, ...]
    env: tuple[str, ...]
    address: str
    ready_line: str = ""  # in its log; with none, it is ready when its port accepts a connection


SECRET = "${SECRET}"
"""Stands for a random token that one launch's engine and workers share."""
