"""Flags and variables that this build does not know, or that change nothing."""

from collections.abc import Collection, Iterator
from difflib import get_close_matches

from rigfit.engines.engine import Build, Invocation
from rigfit.engines.vllm.command import flag_table
from rigfit.engines.vllm.devices import STRIX_HALO_ENVIRONMENT
from rigfit.engines.vllm.names import accepted, history, minor_of
from rigfit.engines.vllm.versions import NEWEST, release_of
from rigfit.findings import Finding, note, warning

_SUCCESSORS = {
    "--swap-space": "`--kv-offloading-size` keeps cache blocks in RAM.",
    "--disable-log-requests": "Requests are no longer logged by default.",
    "--enable-reasoning": "`--reasoning-parser` alone turns it on.",
    "--task": "Use `--runner` and `--convert`.",
    "--rope-scaling": "Use `--hf-overrides`.",
    "--rope-theta": "Use `--hf-overrides`.",
    "--cuda-graph-sizes": "Use `--cudagraph-capture-sizes`.",
    "--guided-decoding-backend": "Use `--structured-outputs-config`.",
    "VLLM_ATTENTION_BACKEND": "Use `--attention-backend`.",
    "VLLM_ENABLE_PCIE_ALLREDUCE": "It exists only in a fork (local-inference-lab/vllm).",
}


def lint(invocation: Invocation, build: Build) -> tuple[Finding, ...]:
    """Warnings, not errors: a wrapper, a plugin or a fork may know more than the source that was read."""
    newer = build.flags is None and release_of(build.version)[:2] > release_of(NEWEST)[:2]
    return () if newer else (*_flags(invocation, build), *_variables(invocation, build))


def _flags(invocation: Invocation, build: Build) -> Iterator[Finding]:
    known = accepted(build, "flag")
    for name in dict.fromkeys(found.name for found in flag_table().read(invocation.args).occurrences):
        positive = name.replace("--no-", "--", 1)
        if not name.startswith("--") or any(flag.startswith((name, positive)) for flag in known):
            continue
        minors = history("flag").get(positive, ())
        dropped = positive in _SUCCESSORS or (minors and max(minors) < minor_of(build))
        message = (
            f"vLLM {build.version} has no `{name}`, and will not start with it. {_advice(positive, minors, known)}"
        )
        yield warning("dropped-flag" if dropped else "unknown-flag", message)


def _variables(invocation: Invocation, build: Build) -> Iterator[Finding]:
    known, defaults = accepted(build, "variable"), accepted(build, "default")
    for name, value in invocation.env.items():
        if name.startswith("VLLM_") and name not in known:
            advice = _advice(name, history("variable").get(name, ()), known)
            yield warning(
                "unknown-variable", f"vLLM {build.version} does not read {name}, so it has no effect. {advice}"
            )
        elif f"{name}={value}" in defaults and f"{name}={value}" not in STRIX_HALO_ENVIRONMENT:
            yield note("default-variable", f"{name}={value} is already the default in vLLM {build.version}.")


def _advice(name: str, minors: Collection[int], known: Collection[str]) -> str:
    span = f"It is in releases 0.{min(minors)} to 0.{max(minors)}. " if minors else ""
    if span or name in _SUCCESSORS:
        return span + _SUCCESSORS.get(name, "Remove it, or use one of those.")
    close = get_close_matches(name, known, 1, 0.85)
    return f"Did you mean `{close[0]}`?" if close else "Remove it, unless a fork or a plugin reads it."
