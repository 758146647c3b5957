"""A bench: one Row for each prompt length and concurrency, and the change since the previous engine build."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean, median
from typing import Any

from rigfit.store.results import FORMAT, Results
from rigfit.tuning import speeds
from rigfit.tuning.meter import Meter, NoText, Refused, tagged
from rigfit.tuning.speeds import Figure, Round
from rigfit.tuning.workload import Cell, Driver, Workload, longest_prompt

SHORT_PROMPT, LONG_PROMPT, SEVERAL = 256, 2048, 4
FIGURES = ("ttft_s", "prefill_tokens_per_s", "decode_tokens_per_s", "total_tokens_per_s")

_WARM_UP = "Describe a walk along a river in spring, in as much detail as you can."
_WARM_UP_TOKENS = 16


@dataclass(frozen=True, slots=True)
class Row:
    cell: Cell
    prompt_tokens: int
    completion_tokens: int
    figures: Mapping[str, Figure | None]  # by the names in FIGURES
    draft_acceptance: float | None = None
    engine_timings: Mapping[str, float] | None = None
    fingerprint: str = ""

    def as_json(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "concurrency": self.cell.concurrency,
            **{name: figure and figure.value for name, figure in self.figures.items()},
            "spread": {name: figure and figure.spread for name, figure in self.figures.items()},
            "draft_acceptance": self.draft_acceptance,
            "engine_timings": self.engine_timings,
            "completion_tokens": self.completion_tokens,
            "asked_prompt_tokens": self.cell.prompt_tokens,
        }


@dataclass(frozen=True, slots=True)
class Benched:
    """What was measured. An empty field is unknown."""

    model: str
    engine: str = ""  # for people
    build: str = ""  # changes when the engine's program does
    command: str = ""  # changes when the flags do


def cells(lengths: Sequence[int], concurrencies: Sequence[int], workload: Workload, context: int | None) -> list[Cell]:
    """Each length at each concurrency. The usual lengths are cut to the context, and never multiplied together."""
    usual = [
        min(n, longest_prompt(context, workload.max_tokens)) if context else n for n in (SHORT_PROMPT, LONG_PROMPT)
    ]
    sizes: Sequence[int | None] = [None] if workload.prompts else sorted(set(lengths or usual))
    if concurrencies:
        return [Cell(size, count) for size in sizes for count in sorted(set(concurrencies))]
    return [Cell(sizes[0], 1), Cell(sizes[0], SEVERAL), *(Cell(size, 1) for size in sizes[1:])]


async def measure(
    meter: Meter, workload: Workload, wanted: Sequence[Cell], on_round: Callable[[Cell, int], None]
) -> tuple[list[Row], list[str]]:
    """With a note for each cell that the server refused. Raises if it refuses them all."""
    with suppress(NoText):
        await meter.ask(tagged(_WARM_UP), _WARM_UP_TOKENS)
    driver, rows, refusals = Driver(meter, workload), [], {}
    for cell in wanted:
        try:
            rows.append(await _row(driver, cell, on_round))
        except Refused as refusal:
            refusals[cell] = refusal
    if not rows:
        raise refusals[wanted[0]]
    return rows, [f"Left out {describe(cell)}. {refusal.cause}" for cell, refusal in refusals.items()]


def describe(cell: Cell) -> str:
    prompts = "your prompts" if cell.prompt_tokens is None else f"prompts of {cell.prompt_tokens:,} tokens"
    return f"{prompts}, {cell.concurrency} at a time"


async def _row(driver: Driver, cell: Cell, on_round: Callable[[Cell, int], None]) -> Row:
    before, rounds = await driver.meter.draft_counts(), []
    for number in range(driver.workload.repeats):
        on_round(cell, number)
        rounds.append(await driver.round(cell))
    row = summarise(cell, rounds, cached=driver.workload.cached)
    drafted, accepted = (now - then for now, then in zip(await driver.meter.draft_counts(), before, strict=True))
    return replace(row, draft_acceptance=accepted / drafted) if drafted > 0 else row


def summarise(cell: Cell, rounds: Sequence[Round], *, cached: bool = False) -> Row:
    replies = [reply for replies in rounds for reply in replies]
    by_round: tuple[Iterable[float | None], ...] = (
        map(speeds.ttft, rounds),
        (speeds.prefill_speed(replies, with_cached=cached) for replies in rounds),
        map(speeds.decode_speed, rounds),
        map(speeds.total_speed, rounds),
    )
    drafted = sum(reply.drafted for reply in replies)
    reported = {
        "prefill_tokens_per_s": [reply.engine_prefill for reply in replies if reply.engine_prefill],
        "decode_tokens_per_s": [reply.engine_decode for reply in replies if reply.engine_decode],
    }
    return Row(
        cell=cell,
        prompt_tokens=round(fmean(reply.prompt_tokens for reply in replies)),
        completion_tokens=round(fmean(reply.completion_tokens for reply in replies)),
        figures={name: Figure.of(values) for name, values in zip(FIGURES, by_round, strict=True)},
        draft_acceptance=sum(reply.accepted for reply in replies) / drafted if drafted else None,
        engine_timings={name: median(values) for name, values in reported.items() if values} or None,
        fingerprint=replies[0].fingerprint,
    )


def record(results: Results, benched: Benched, workload: Workload, rows: Sequence[Row]) -> dict[str, Any]:
    """Store the bench, and return its document with the changes since the newest like it on another build."""
    build = benched.build or rows[0].fingerprint
    document = {
        "format": FORMAT,
        "model": benched.model,
        "engine": benched.engine or rows[0].fingerprint,
        "command": benched.command,
        "workload": workload.identity,
        "cached": workload.cached,
        "repeats": workload.repeats,
        "results": [row.as_json() for row in rows],
    }
    previous = None
    for found in results.current("bench", benched.model) if build else ():
        then = found.document
        comparable = found.build not in ("", build) and then.get("workload") == workload.identity
        if comparable and (changes := _changes(rows, then)):
            same_flags = then.get("command") == benched.command
            previous = {"engine": then.get("engine"), "at": found.at, "same_flags": same_flags, "changes": changes}
            break
    results.add("bench", benched.model, build, document)
    return {**document, "previous_build": previous}


def _changes(rows: Sequence[Row], then: Mapping[str, Any]) -> list[dict[str, Any]]:
    earlier = {Cell(row.get("asked_prompt_tokens"), row["concurrency"]): row for row in then.get("results", ())}
    return [
        {
            "prompt_tokens": row.prompt_tokens,
            "concurrency": row.cell.concurrency,
            **{name: now.value / old[name] - 1 if now and old.get(name) else None for name, now in row.figures.items()},
        }
        for row in rows
        if (old := earlier.get(row.cell))
    ]
