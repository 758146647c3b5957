"""A Plan as the page reads it."""

from collections.abc import Collection
from typing import Any

from rigfit.planning import Plan
from rigfit.planning.printable import printable
from rigfit.planning.words import architecture_words, command_lines, context_words, speed_words

Document = dict[str, Any]

_COMMAND_WIDTH = 84


def plan_document(plan: Plan, port: int | None, secrets: Collection[str]) -> Document:
    plan = printable(plan, port, secrets)
    return {
        "engine": " ".join(filter(None, (plan.engine, plan.engine_version))),
        "fit": plan.fit.as_json() if plan.fit else None,
        "context": context_words(plan.fit) if plan.fit and plan.fit.context else None,
        "speed": speed_words(plan),
        "command": "\n".join(command_lines(plan.launch, _COMMAND_WIDTH)),
        "findings": plan.findings,
        "reasons": plan.reasons,
        "missing": plan.missing,
        "facts": plan.facts,
        "architecture": architecture_words(plan.facts) if plan.facts else None,
    }
