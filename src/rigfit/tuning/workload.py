"""What a server is given to do, and doing it."""

import hashlib
import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from rigfit.tuning.meter import Meter, NoText, tagged
from rigfit.tuning.prompts import builtin_prompt
from rigfit.tuning.speeds import Round

_TOKENIZER_MARGIN = 1.25  # a small vocabulary needs this many more tokens for a text
_SECOND_CHANCES = 2


@dataclass(frozen=True, slots=True)
class Cell:
    prompt_tokens: int | None  # as asked for. None: the operator's own prompts, as long as they are
    concurrency: int


@dataclass(frozen=True, slots=True)
class Workload:
    max_tokens: int
    repeats: int
    prompts: tuple[str, ...] = ()  # none: the built-in ones
    cached: bool = False

    @property
    def identity(self) -> str:
        """Equal for workloads whose speeds can be compared."""
        return hashlib.sha256(ascii((self.max_tokens, self.prompts, self.cached)).encode()).hexdigest()[:16]


def longest_prompt(context: int, max_tokens: int) -> int:
    return max(1, int((context - max_tokens) / _TOKENIZER_MARGIN))


class Driver:
    """Takes the prompts in turn, because llama.cpp's n-gram speculation remembers earlier answers."""

    def __init__(self, meter: Meter, workload: Workload) -> None:
        self.meter = meter
        self.workload = workload
        self._numbers: Iterator[int] = itertools.count()

    async def round(self, cell: Cell) -> Round:
        """Sampling now and then ends an answer before its first word, which says nothing of the server."""
        for _ in range(_SECOND_CHANCES):
            with suppress(NoText):
                return await self._round(cell)
        return await self._round(cell)

    async def _round(self, cell: Cell) -> Round:
        prompts = [tagged(self._next_prompt(cell)) for _ in range(cell.concurrency)]
        if self.workload.cached:
            await self.meter.ask_together(prompts, self.workload.max_tokens)
        return await self.meter.ask_together(prompts, self.workload.max_tokens)

    def _next_prompt(self, cell: Cell) -> str:
        number, own = next(self._numbers), self.workload.prompts
        return own[number % len(own)] if cell.prompt_tokens is None else builtin_prompt(number, cell.prompt_tokens)
