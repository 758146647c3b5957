"""Takes the wrappers off a written command: env, shells, uv, schedulers such as nice, and containers.

Nothing here runs anything or changes the command that is launched. What cannot be seen through is left as it is.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from rigfit.engines.wrappers.containers import inside_container
from rigfit.engines.wrappers.launchers import PREFIXES, inside_env, inside_prefix, inside_uv
from rigfit.engines.wrappers.shells import inside_shell
from rigfit.engines.wrappers.words import Unwrapped, program_name

__all__ = ["Unwrapped", "program_name", "unwrap"]

_DEEPEST = 16
_PYTHON = re.compile(r"python[\d.]*")
_WRAPPERS: Mapping[str, Callable[[Unwrapped], Unwrapped | None]] = {
    "env": inside_env,
    **dict.fromkeys(("sh", "bash", "dash", "zsh", "ash"), inside_shell),
    **dict.fromkeys(("uv", "uvx"), inside_uv),
    **dict.fromkeys(("docker", "podman", "nerdctl"), inside_container),
}


def unwrap(argv: Sequence[str], env: Mapping[str, str]) -> Unwrapped:
    command = Unwrapped(tuple(argv), dict(env))
    for _ in range(_DEEPEST):
        inner = _peel(command) if command.argv else None
        if inner is None or (not inner.argv and inner.image is None):
            break
        command = inner
    if command.argv and _PYTHON.fullmatch(program_name(command.argv[0])):
        return replace(command, argv=_without_interpreter_options(command.argv))
    return command


def _peel(command: Unwrapped) -> Unwrapped | None:
    name = program_name(command.argv[0])
    if name in PREFIXES:
        return inside_prefix(command, PREFIXES[name])
    wrapper = _WRAPPERS.get(name)
    return wrapper(command) if wrapper else None


def _without_interpreter_options(argv: tuple[str, ...]) -> tuple[str, ...]:
    rest = list(argv[1:])
    while rest and rest[0].startswith("-") and rest[0] not in ("-m", "-c"):
        del rest[: 2 if rest[0] in ("-X", "-W") else 1]
    return (argv[0], *rest)
