"""Options that several planning commands share, and the values that they stand for."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

from cyclopts import Parameter

from rigfit.config.values import Entry
from rigfit.errors import UsageError
from rigfit.hardware import Machine
from rigfit.memory import parse_count, parse_size
from rigfit.planning import Plan
from rigfit.planning.speculation import METHODS
from rigfit.planning.words import model_name
from rigfit.wishes import Offload, Speculation, Wish

Offline = Annotated[bool, Parameter(help="Use no network at all.")]
Hardware = Annotated[
    str | None,
    Parameter(
        help='Plan for this machine instead: a phrase such as "2x RTX 3090 + 64GiB RAM", or a YAML or JSON file.'
    ),
]
EngineVersions = Annotated[
    list[str] | None, Parameter(help="Plan for this version of an engine, such as vllm=0.20.2. May be repeated.")
]

_KEY = re.compile(r"`(context|concurrency|kvCache|offload|speculative|method|devices|engine|args)(?:: ?([^`]*))?`")
_METHODS = ("auto", *METHODS)


def machine_from(hardware: str | None) -> Machine | None:
    if hardware is None:
        return None
    from rigfit.config import read_hardware

    return read_hardware(hardware)


def versions_from(settings: Sequence[str] | None) -> dict[str, str]:
    pairs = [part.strip().partition("=") for setting in settings or () for part in setting.split(",")]
    for kind, _, version in pairs:
        if not kind or not version.strip("="):
            raise UsageError(f"--engine-version cannot read {kind!r}.", "Write ENGINE=VERSION, such as vllm=0.20.2.")
    return {kind: version.strip("=") for kind, _, version in pairs}


def wish_from(
    models: Sequence[str],
    *,
    engine: str | None = None,
    context: str = "auto",
    concurrency: int = 1,
    kv_cache: str = "auto",
    offload: str = "auto",
    speculative: str | None = None,
    draft: str | None = None,
    devices: str = "",
    args: str = "",
) -> Wish:
    """For a command that stands alone: no gateway is there to save its conversations or put it to sleep."""
    if concurrency < 1:
        raise UsageError(f"--concurrency is {concurrency}.", "Give the number of simultaneous requests: 1 or more.")
    try:
        extra = tuple(shlex.split(args))
    except ValueError as failure:
        raise UsageError(f"--args cannot be split into words: {failure}.", "Check its quotes.") from failure
    return Wish(
        candidates=tuple(models),
        engine=engine,
        context=_context(context),
        concurrency=concurrency,
        kv_cache=kv_cache,
        devices=tuple(f"gpu{name}" if name.isdecimal() else name for name in devices.replace(",", " ").split()),
        offload=_offload(offload),
        speculation=_speculation(speculative, draft),
        args=extra,
        save_conversations=False,
        sleep=False,
    )


def entry_for(wish: Wish) -> Entry:
    return Entry(model_name(wish.candidates[0]), wish=wish)


def in_options(plan: Plan) -> Plan:
    """Advice names a declared entry's keys. Whoever typed `rigfit plan` needs its options."""
    findings = tuple(replace(finding, message=_KEY.sub(_as_option, finding.message)) for finding in plan.findings)
    return replace(plan, findings=findings, reasons=tuple(_KEY.sub(_as_option, reason) for reason in plan.reasons))


def _as_option(setting: re.Match[str]) -> str:
    key, value = setting[1], setting[2]
    option = {"kvCache": "--kv-cache", "method": "--speculative"}.get(key, f"--{key}")
    value = re.sub(r"^\{method: (\w+)\}$", r"\1", value or "")
    return f"`{option}={shlex.quote(value)}`" if key == "args" and value else f"`{option} {value}".rstrip() + "`"


def _context(text: str) -> int | Literal["auto", "max"]:
    if text in ("auto", "max"):
        return "auto" if text == "auto" else "max"
    try:
        tokens = parse_count(text)
    except ValueError:
        tokens = 0
    if not tokens:
        raise UsageError(
            f"--context cannot be {text!r}.", "Give auto, max, or a number of tokens such as 32768 or 32k."
        )
    return tokens


def _offload(text: str) -> Offload:
    for mode in ("auto", "off", "experts"):
        if text == mode:
            return Offload(mode)
    parts = dict(part.strip().partition("=")[::2] for part in text.split(","))
    try:
        weights, cache = parts.pop("weights", None), parts.pop("cache", None)
        if not parts:
            return Offload(
                weights_bytes=None if weights is None else "auto" if weights == "auto" else parse_size(weights),
                cache_bytes=None if cache is None else parse_size(cache),
            )
    except ValueError as failure:
        raise UsageError(f"--offload: {failure}.") from failure
    raise UsageError(f"--offload cannot be {text!r}.", "Give auto, off, experts, or sizes: weights=14GiB,cache=16GiB.")


def _speculation(text: str | None, draft: str | None) -> Speculation | None:
    if text == "off" or (text is None and draft is None):
        return None
    method, colon, tokens = (text or "auto").partition(":")
    if method not in _METHODS or (colon and not (tokens.isdecimal() and int(tokens))):
        remedy = f"Give off, or one of {', '.join(_METHODS)}; add the tokens to draft as in mtp:3."
        raise UsageError(f"--speculative cannot be {text!r}.", remedy)
    return Speculation(method, draft, int(tokens) if tokens else None)
