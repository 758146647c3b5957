"""Finds the llama-server to use: the configured one, else the one on PATH, else one that rigfit installs."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

from rigfit.engines import installs
from rigfit.engines.engine import Build, Invocation
from rigfit.engines.llamacpp import conda, source
from rigfit.engines.llamacpp.backends import suitable_backends
from rigfit.engines.llamacpp.program import KIND, ask
from rigfit.errors import RigfitError
from rigfit.hardware import Machine
from rigfit.progress import Report
from rigfit.wishes import EngineChoice


def find(choice: EngineChoice, machine: Machine) -> Build | None:
    if choice.command:
        return ask(choice.command, choice.env)
    if choice.source:
        folder = source.folder_for(choice)
        return None if installs.receipt(folder) is None else _build_in(folder, choice.env)
    version = _pinned(choice)
    if shutil.which("llama-server"):
        build = ask(["llama-server"], choice.env)
        if version in (None, build.version):
            return build
    backends = suitable_backends(machine)
    packaged = [
        (folder, facts)
        for folder, facts in installs.receipts(KIND).items()
        if "version" in facts and version in (None, facts["version"])
    ]
    packaged.sort(key=lambda item: [int(number) for number in re.findall(r"\d+", item[1]["version"])], reverse=True)
    packaged.sort(key=lambda item: (*backends, item[1].get("backend")).index(item[1].get("backend")))
    return _build_in(packaged[0][0], choice.env) if packaged else None


def install(choice: EngineChoice, machine: Machine, report: Report) -> Build:
    if choice.command:
        return ask(choice.command, choice.env)
    with installs.locked(KIND, report):
        if choice.source:
            return _build_in(source.install(choice, machine, report), choice.env)
        version = _pinned(choice)
        present = installs.home(KIND) / f"{version}-{suitable_backends(machine)[0]}"
        folder = present if installs.receipt(present) else conda.install(version, machine, report)
        return _build_in(folder, choice.env)


def installed() -> tuple[tuple[str, Build], ...]:
    return tuple(
        (str(folder), _listed(folder, facts.get("version"))) for folder, facts in installs.receipts(KIND).items()
    )


def inspect(invocation: Invocation) -> Build | None:
    if invocation.image is None and invocation.program:
        with suppress(RigfitError):
            return ask(invocation.program, [f"{name}={value}" for name, value in invocation.env.items()])
    return None


def _pinned(choice: EngineChoice) -> str | None:
    """Upstream tags its builds b9222; the packages say 9222."""
    return None if choice.version in (None, "latest") else re.sub(r"^[bv](?=\d)", "", choice.version or "")


def _build_in(folder: Path, env: tuple[str, ...] = ()) -> Build:
    try:
        return ask([str(folder / "bin" / "llama-server")], env)
    except RigfitError as failure:
        raise RigfitError(failure.cause, f"Delete {folder}, and rigfit installs it again.") from None


def _listed(folder: Path, version: str | None) -> Build:
    """A broken install is still listed, so that it can be removed."""
    try:
        return _build_in(folder)
    except RigfitError:
        return Build(KIND, (str(folder / "bin" / "llama-server"),), version or "unknown", folder.name, assumed=True)
