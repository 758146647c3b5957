"""Plans as `check` and `plan` print them with --json."""

from dataclasses import asdict
from typing import Any

from rigfit.findings import Finding
from rigfit.planning import Plan


def plan_json(plan: Plan) -> dict[str, Any]:
    return {
        "engine": plan.engine,
        "engine_version": plan.engine_version,
        "argv": list(plan.launch.argv) or None,
        "env": list(plan.launch.env),
        "fit": plan.fit.as_json() if plan.fit else None,
        "claim": plan.launch.claim and dict(plan.launch.claim),
        "quantization": plan.facts.quantization if plan.facts else None,
        "format_support": plan.format_support,
        "decode_tokens_per_s": plan.decode_tokens_per_s,
        "reasons": list(plan.reasons),
        "ranking": plan.ranking,
        "missing": list(plan.missing),
    }


def finding_json(finding: Finding) -> dict[str, Any]:
    return asdict(finding)
