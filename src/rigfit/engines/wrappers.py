"""Takes the wrappers off a written command: env, shells, uv, schedulers such as nice, and containers.

Nothing here runs anything or changes the command that is launched. What cannot be seen through is left as it is.
"""

import posixpath
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

_DEEPEST = 16
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})")
_PYTHON = re.compile(r"python[\d.]*")
_PINNED = re.compile(r"([\w.-]+)(?:\[[\w,]*\])?(?:==|@)v?(\d[\w.]*)")

Options = list[tuple[str, str]]


@dataclass(frozen=True, slots=True)
class Unwrapped:
    """The innermost command. In a container `env` is what the container sees, with GPUs numbered as on the host."""

    argv: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)
    directory: str | None = None  # where relative paths start; None: wherever rigfit runs
    image: str | None = None
    mounts: tuple[tuple[str, str], ...] = ()  # (inside the container, on the host)
    container_client: tuple[str, ...] = ()  # docker or podman, with its global options
    container_name: str | None = None
    gpus_passed: bool = True  # False: a container that was given no GPU
    pins: Mapping[str, str] = field(default_factory=dict)  # package versions that uv was told to use

    def host_path(self, path: str) -> str | None:
        """Where a path that the command names lies on the host. None: only inside the container."""
        if self.image is None:
            return posixpath.join(self.directory or "", path)
        inside = posixpath.normpath(posixpath.join(self.directory or "/", path))
        for target, source in sorted(self.mounts, key=lambda mount: -len(mount[0])):
            if inside == target or inside.startswith(target.rstrip("/") + "/"):
                return posixpath.normpath(f"{source}/{inside[len(target) :]}")
        return None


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


def program_name(word: str) -> str:
    return re.split(r"[/\\]", word)[-1].lower().removesuffix(".exe")


def _peel(command: Unwrapped) -> Unwrapped | None:
    name = program_name(command.argv[0])
    if name in _PREFIXES:
        return _prefix(command, _PREFIXES[name])
    wrapper = _WRAPPERS.get(name)
    return wrapper(command) if wrapper else None


def _options(words: Sequence[str], takes_value: Callable[[str], bool]) -> tuple[Options, tuple[str, ...]]:
    """Read leading options as getopt does, and return them with the words that follow."""
    options: Options = []
    rest = list(words)
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        if word == "--":
            break
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            options.append((name, rest.pop(0) if not equals and rest and takes_value(name) else value))
            continue
        for position, letter in enumerate(word[1:], 2):
            if takes_value(f"-{letter}"):
                attached = word[position:].removeprefix("=")
                options.append((f"-{letter}", attached or (rest.pop(0) if rest else "")))
                break
            options.append((f"-{letter}", ""))
    return options, tuple(rest)


def _among(names: str) -> Callable[[str], bool]:
    return frozenset(names.split()).__contains__


def _values(options: Options, *names: str) -> list[str]:
    return [value for name, value in options if name in names]


def _assign(command: Unwrapped, words: Sequence[str]) -> Unwrapped:
    """Move leading VAR=value words into the environment; the others become the command."""
    env, rest = dict(command.env), list(words)
    while rest and _ASSIGNMENT.match(rest[0]):
        name, _, value = rest.pop(0).partition("=")
        env[name] = value
    return replace(command, argv=tuple(rest), env=env)


def _moved(command: Unwrapped, folders: Sequence[str]) -> Unwrapped:
    return replace(command, directory=posixpath.join(command.directory or "", folders[-1])) if folders else command


@dataclass(frozen=True, slots=True)
class _Prefix:
    """A program that runs the rest of its command line."""

    valued: str = ""  # its options that take a value
    operands: int = 0  # words between its options and the command
    verb: str | None = None


_CONDA_RUN = _Prefix("-n --name -p --prefix --cwd", verb="run")
_PREFIXES = {
    "caffeinate": _Prefix("-t -w"),
    "chrt": _Prefix(operands=1),
    "conda": _CONDA_RUN,
    "doas": _Prefix("-u -C"),
    "dumb-init": _Prefix("-r"),
    "exec": _Prefix("-a"),
    "flock": _Prefix("-w --timeout -E", operands=1),
    "ionice": _Prefix("-c --class -n --classdata"),
    "mamba": _CONDA_RUN,
    "micromamba": _CONDA_RUN,
    "nice": _Prefix("-n --adjustment"),
    "nohup": _Prefix(),
    "numactl": _Prefix("-i --interleave -m --membind -N --cpunodebind -C --physcpubind -p --preferred"),
    "pixi": _Prefix("-e --environment --manifest-path", verb="run"),
    "poetry": _Prefix(verb="run"),
    "prlimit": _Prefix(),
    "setpriv": _Prefix("--reuid --regid --pdeathsig"),
    "setsid": _Prefix(),
    "stdbuf": _Prefix("-i -o -e"),
    "sudo": _Prefix("-u --user -g --group"),
    "systemd-inhibit": _Prefix("--what --who --why --mode"),
    "systemd-run": _Prefix("-p --property -u --unit --slice"),
    "taskset": _Prefix(operands=1),
    "time": _Prefix("-f --format -o --output"),
    "timeout": _Prefix("-k --kill-after -s --signal", operands=1),
    "tini": _Prefix("-p -e"),
}


def _prefix(command: Unwrapped, prefix: _Prefix) -> Unwrapped | None:
    words = command.argv[1:]
    if prefix.verb:
        if words[:1] != (prefix.verb,):
            return None
        words = words[1:]
    _, rest = _options(words, _among(prefix.valued))
    return _assign(command, rest[prefix.operands :])


def _env(command: Unwrapped) -> Unwrapped:
    options, rest = _options(command.argv[1:], _among("-u --unset -C --chdir -S --split-string"))
    unset = _values(options, "-u", "--unset")
    emptied = _values(options, "-i", "--ignore-environment")
    env = {} if emptied else {name: value for name, value in command.env.items() if name not in unset}
    split = [word for text in _values(options, "-S", "--split-string") for word in text.split()]
    return _assign(_moved(replace(command, env=env), _values(options, "-C", "--chdir")), (*split, *rest))


def _shell(command: Unwrapped) -> Unwrapped | None:
    """The server is the script's `exec`, else its last statement that is not housekeeping."""
    options, rest = _options(command.argv[1:], _among("-o -O"))
    if not rest or not _values(options, "-c"):
        return None
    server = None
    for statement in _statements(rest[0]):
        words = [_expand(word, command.env) for word in statement]
        verb, operands = words[0], words[1:]
        if verb == "cd":
            command = _moved(command, operands)
        elif verb in ("source", ".") and operands and operands[0].endswith("/bin/activate"):
            folder = posixpath.join(command.directory or "", operands[0].removesuffix("/bin/activate"))
            command = _assign(command, [f"VIRTUAL_ENV={folder}"])
        elif verb == "export" or all(_ASSIGNMENT.match(word) for word in words):
            command = _assign(command, [word for word in words if _ASSIGNMENT.match(word)])
        elif verb not in _HOUSEKEEPING:
            server = _assign(command, words)
            if server.argv[0] == "exec":
                break
    return server


_HOUSEKEEPING = frozenset({".", "echo", "exit", "kill", "rm", "set", "sleep", "source", "trap", "true", "wait"})


def _statements(script: str) -> list[list[str]]:
    """The first command of each pipeline, without its redirections."""
    lexer = shlex.shlex(
        re.sub(r"(?<=\s)\d(?=>)", "", script.replace("\\\n", " ")), posix=True, punctuation_chars=";&|<>\n"
    )
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    statements: list[list[str]] = [[]]
    skipping = False
    try:
        for word in lexer:
            if not word or word.strip(";&|<>\n"):
                statements[-1] += [] if skipping else [word]
            elif word in ("|", "|&") or "<" in word or ">" in word:
                skipping = True
            else:
                statements.append([])
                skipping = False
    except ValueError:  # an unclosed quote
        return []
    return [words for words in statements if words and not words[0].startswith("#")]


def _expand(word: str, env: Mapping[str, str]) -> str:
    if word.startswith("~/") and "HOME" in env:
        word = env["HOME"] + word[1:]
    return _VARIABLE.sub(
        lambda match: match[0] if match[2] == "PORT" else env.get(match[1] or match[2], match[0]), word
    )


_UV_VALUED = _among(
    "--project --directory --python -p --with -w --with-editable --with-requirements --from --extra --group --package "
    "--env-file --index --index-url -i --extra-index-url --default-index --index-strategy --find-links -f --cache-dir "
    "--config-file --color --torch-backend --prerelease --link-mode --python-preference --exclude-newer"
)


def _uv(command: Unwrapped) -> Unwrapped | None:
    options, rest = _options(command.argv[1:], _UV_VALUED)
    if program_name(command.argv[0]) == "uv":
        verb = next((verb for verb in (("run",), ("tool", "run")) if rest[: len(verb)] == verb), None)
        if verb is None:
            return None
        more, rest = _options(rest[len(verb) :], _UV_VALUED)
        options += more
    if not rest:
        return None
    command = _moved(command, _values(options, "--directory"))
    if project := _values(options, "--project") or ([""] if _values(options, "--directory") else []):
        environment = posixpath.join(command.directory or "", project[-1], ".venv")
        command = replace(command, env={"VIRTUAL_ENV": environment, **command.env})
    requirements = (*_values(options, "--from", "--with", "-w"), rest[0])
    pins = {match[1]: match[2] for match in map(_PINNED.fullmatch, requirements) if match}
    program = ("python", "-m", rest[0]) if _values(options, "-m", "--module") else (rest[0].partition("@")[0],)
    return replace(command, argv=(*program, *rest[1:]), pins=pins)


def _without_interpreter_options(argv: tuple[str, ...]) -> tuple[str, ...]:
    rest = list(argv[1:])
    while rest and rest[0].startswith("-") and rest[0] not in ("-m", "-c"):
        del rest[: 2 if rest[0] in ("-X", "-W") else 1]
    return (argv[0], *rest)


# Nearly every option of `docker run` and `podman run` takes a value, so it is the switches that are listed.
_CONTAINER_SWITCHES = _among(
    "-d -i -t -P -q --detach --interactive --tty --rm --rmi --init --privileged --read-only --publish-all --quiet "
    "--no-healthcheck --oom-kill-disable --sig-proxy --replace --env-host --no-hosts --tls-verify --http-proxy "
    "--disable-content-trust --use-api-socket --remote --debug"
)


def _container(command: Unwrapped) -> Unwrapped | None:
    _, words = _options(command.argv[1:], lambda name: not _CONTAINER_SWITCHES(name))
    client = command.argv[: len(command.argv) - len(words)]
    words = words[1:] if words[:1] == ("container",) else words
    if words[:1] != ("run",) or command.image is not None:
        return None
    options, rest = _options(words[1:], lambda name: not _CONTAINER_SWITCHES(name))
    if not rest:
        return None
    env = {}
    for setting in _values(options, "-e", "--env"):
        name, equals, value = setting.partition("=")
        if equals or name in command.env:
            env[name] = value if equals else command.env[name]
    cards = _nvidia_cards(options, env)
    entrypoint = [word for word in _values(options, "--entrypoint")[-1:] if word]
    return Unwrapped(
        argv=(*entrypoint, *rest[1:]),
        env=_numbered_as_on_host(env, cards) if cards else env,
        directory=next(iter(_values(options, "-w", "--workdir")), None),
        image=rest[0],
        mounts=_mounts(options, command),
        container_client=client,
        container_name=next(reversed(_values(options, "--name")), None),
        gpus_passed=bool(_values(options, "--gpus", "--device", "--runtime", "--privileged")),
    )


def _mounts(options: Options, outer: Unwrapped) -> tuple[tuple[str, str], ...]:
    """Bind mounts only: a named volume's files are the container engine's own."""
    pairs = []
    for volume in _values(options, "-v", "--volume"):
        source, _, rest = volume.partition(":")
        pairs.append((rest.partition(":")[0], source))
    for mount in _values(options, "--mount"):
        fields = dict(part.partition("=")[::2] for part in mount.split(","))
        target = fields.get("target") or fields.get("destination") or fields.get("dst", "")
        pairs.append((target, fields.get("source") or fields.get("src", "")))
    return tuple(
        (posixpath.normpath(target), posixpath.join(outer.directory or "", _expand(source, outer.env)))
        for target, source in pairs
        if target and source.startswith(("/", ".", "~"))
    )


def _nvidia_cards(options: Options, env: Mapping[str, str]) -> list[str]:
    """The cards that the container is limited to, in PCI order. Empty: no limit is stated."""
    cards = [
        device.partition("=")[2] for device in _values(options, "--device") if device.startswith("nvidia.com/gpu=")
    ]
    for request in _values(options, "--gpus"):
        request = request.strip("'\"").removeprefix("count=")
        if request.isdecimal():
            cards += map(str, range(min(int(request), 64)))
        elif "device=" in request:
            cards += [part.strip("'\"") for part in request.partition("device=")[2].split(",") if "=" not in part]
    cards = cards or [card for card in env.get("NVIDIA_VISIBLE_DEVICES", "").split(",") if card]
    return [] if "all" in cards else sorted(cards, key=lambda card: (len(card), card))


def _numbered_as_on_host(env: Mapping[str, str], cards: list[str]) -> dict[str, str]:
    """Inside the container, CUDA counts only the cards that were passed in."""
    if "CUDA_VISIBLE_DEVICES" in env:
        by_position = {str(position): card for position, card in enumerate(cards)}
        named = (word.strip() for word in env["CUDA_VISIBLE_DEVICES"].split(","))
        cards = [by_position.get(word, "-1" if word.isdecimal() else word) for word in named]
    return {**env, "CUDA_VISIBLE_DEVICES": ",".join(cards), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


_WRAPPERS: Mapping[str, Callable[[Unwrapped], Unwrapped | None]] = {
    "env": _env,
    **dict.fromkeys(("sh", "bash", "dash", "zsh", "ash"), _shell),
    **dict.fromkeys(("uv", "uvx"), _uv),
    **dict.fromkeys(("docker", "podman", "nerdctl"), _container),
}
