"""Plans as `check` and `plan` print them: with a real port, without secrets, and as JSON."""

from collections.abc import Collection
from dataclasses import asdict, replace
from typing import Any

from rigfit.config import mask, mask_argv, mask_env, with_port
from rigfit.findings import Finding
from rigfit.planning import Plan


def printable(plan: Plan, port: int | None, secrets: Collection[str] = ()) -> Plan:
    argv, env = plan.launch.argv, plan.launch.env
    if port is not None:
        argv, env = (tuple(with_port(word, port) for word in words) for words in (argv, env))
    return replace(
        plan,
        launch=replace(plan.launch, argv=mask_argv(argv, secrets), env=mask_env(env, secrets)),
        findings=tuple(masked(finding, secrets) for finding in plan.findings),
        reasons=tuple(mask(reason, secrets) for reason in plan.reasons),
        missing=tuple(mask(step, secrets) for step in plan.missing),
        reference=plan.reference and mask(plan.reference, secrets),
        ranking=plan.ranking and mask(plan.ranking, secrets),
    )


def masked(finding: Finding, secrets: Collection[str]) -> Finding:
    return replace(finding, message=mask(finding.message, secrets))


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
