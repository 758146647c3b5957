"""What every command prints with. With --json, standard output holds only JSON and all else goes to standard error."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rigfit.progress import Report, Step

if TYPE_CHECKING:
    from rich.console import Console


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))


def console(*, stderr: bool = False) -> "Console":
    """Markup is off, because model names and log lines hold brackets. Style text with `rich.text.Text`."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


@contextmanager
def progress_bars() -> Iterator[Report]:
    """Show each Step on standard error: as a bar on a terminal, and otherwise as one line when it begins."""
    from rich import progress

    screen = console(stderr=True)
    bars = progress.Progress(
        progress.SpinnerColumn(finished_text="✓"),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=16),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        console=screen,
        disable=not screen.is_terminal,
    )
    tasks: dict[str, progress.TaskID] = {}

    def finish_unmeasured() -> None:
        for task in bars.tasks:
            if task.total is None:
                bars.update(task.id, total=1, completed=1)

    def report(step: Step) -> None:
        if step.title not in tasks:
            finish_unmeasured()
            bars.start()
            tasks[step.title] = bars.add_task(step.title, total=step.total_bytes)
            if not screen.is_terminal:
                screen.print(step.title, soft_wrap=True)
        bars.update(tasks[step.title], completed=step.done_bytes, total=step.total_bytes)

    try:
        yield report
        finish_unmeasured()
    finally:
        if tasks and screen.is_terminal:
            bars.stop()
