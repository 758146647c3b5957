"""Finds the operator's vLLM, or installs one with uv into an environment of its own."""

import hashlib
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

from rigfit.engines import installs
from rigfit.engines.engine import Build
from rigfit.engines.vllm.builds import KIND, assume, build_of
from rigfit.engines.vllm.devices import backend_of
from rigfit.engines.vllm.versions import parse_release, release_of
from rigfit.errors import RigfitError
from rigfit.files import require_space
from rigfit.hardware import Machine
from rigfit.memory import GIB
from rigfit.progress import Report, Step
from rigfit.wishes import EngineChoice

_PYTHON = ">=3.11,<3.14"  # what every release from 0.10.2 to 0.35 supports
_ROCM_PYTHON = "3.12"  # the only one with ROCm wheels, says vLLM's installation guide
_WHEELS_BYTES = 12 * GIB  # vLLM, PyTorch and the CUDA libraries, unpacked
_SOURCE_BYTES = 30 * GIB
_INDEX_VARIABLES = ("UV_INDEX", "UV_EXTRA_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_FIND_LINKS")
_OWN_COPY = "Or install vLLM yourself, and name it with `engines: {vllm: {command: PATH}}`."


def find(choice: EngineChoice, machine: Machine) -> Build | None:
    if choice.command:
        return _configured(choice)
    if not choice.source:
        on_path = build_of(("vllm",), _environment(choice)) if shutil.which("vllm") else None
        if on_path and _is_wanted(on_path.version, choice):
            return _as_chosen(on_path, choice)
    origin, backend = _origin(choice), _backend(machine)
    suitable = [
        (release_of(facts.get("version", "")), folder)
        for folder, facts in installs.receipts(KIND).items()
        if (facts.get("origin"), facts.get("backend")) == (origin, backend)
        and (choice.source or _is_wanted(facts.get("version", ""), choice))
    ]
    return _build_in(max(suitable)[1], choice) if suitable else None


def install(choice: EngineChoice, machine: Machine, report: Report) -> Build:
    if choice.command:
        return _configured(choice)
    backend, origin, version = (
        _backend(machine),
        _origin(choice),
        "" if choice.source else assume(choice.version).version,
    )
    _check_available(backend, choice)
    label = f"source-{hashlib.sha256(origin.encode()).hexdigest()[:10]}" if choice.source else version
    folder = installs.home(KIND) / re.sub(r"[^\w.+-]", "-", f"{label}-{backend}")
    with installs.locked(KIND, report):
        if installs.receipt(folder) is None:
            require_space(folder, _SOURCE_BYTES if choice.source else _WHEELS_BYTES, "vLLM")
            with installs.filling(folder, {"version": version, "origin": origin, "backend": backend}):
                _fill(folder, origin or f"vllm=={version}", backend, choice, report)
    return _build_in(folder, choice)


def installed() -> tuple[tuple[str, Build], ...]:
    """A broken install is still listed, so that it can be removed."""
    listed = []
    for folder, facts in installs.receipts(KIND).items():
        command = (str(folder / "bin" / "vllm"),)
        broken = Build(KIND, command, facts.get("version") or "unknown", folder.name, assumed=True)
        listed.append((str(folder), build_of(command, {}) or broken))
    return tuple(listed)


def _configured(choice: EngineChoice) -> Build:
    """Behind a wrapper that shows no environment, `version:` says what runs."""
    env = _environment(choice)
    if shutil.which(os.path.expanduser(choice.command[0]), path=env.get("PATH")) is None:  # noqa: PTH111
        raise RigfitError(
            f"The engine `{choice.name}` is `{choice.command[0]}`, which is not a program on this machine.",
            "Correct its `command`, or leave that out and rigfit installs vLLM.",
        )
    programs = [word for word in choice.command[1:] if Path(word).name == "vllm"] or choice.command[:1]
    build = build_of(programs[-1:], env) or assume(choice.version)
    return replace(_as_chosen(build, choice), command=choice.command)


def _check_available(backend: str, choice: EngineChoice) -> None:
    if choice.source:
        return
    if backend not in ("cuda", "rocm"):
        raise RigfitError(
            "rigfit installs vLLM only for NVIDIA and AMD GPUs, and this machine has neither.",
            f"Use llama.cpp for this model, or build vLLM with `source:`. {_OWN_COPY}",
        )
    if backend == "rocm" and not any(name in {**os.environ, **_environment(choice)} for name in _INDEX_VARIABLES):
        raise RigfitError(
            "The default package index has vLLM only for CUDA.",
            "Put UV_INDEX in the engine's `env`, with the ROCm wheel index from vLLM's installation guide, or build "
            f"it with `source:`. {_OWN_COPY}",
        )


def _fill(folder: Path, requirement: str, backend: str, choice: EngineChoice, report: Report) -> None:
    from uv import find_uv_bin

    uv, title = find_uv_bin(), f"Installing {requirement} for {backend}"
    env = {"VLLM_TARGET_DEVICE": {"sycl": "xpu"}.get(backend, backend), **_environment(choice)}
    remedy = (
        f"uv takes its index and PyTorch build from UV_INDEX and UV_TORCH_BACKEND in the engine's `env`. {_OWN_COPY}"
    )
    report(Step(title))
    version = _ROCM_PYTHON if backend == "rocm" and not choice.source else _PYTHON
    installs.run_step(title, [uv, "venv", "--quiet", "--no-project", "--python", version, str(folder)], remedy, env)
    python = str(folder / "bin" / "python")
    installs.run_step(title, [uv, "pip", "install", "--python", python, "--", requirement], remedy, env)
    build = build_of((str(folder / "bin" / "vllm"),), {})
    if build is None:
        raise RigfitError(f"{requirement} was installed, but it is not vLLM.", "Check the engine's `source`.")
    if build.backend not in (backend, None):
        raise RigfitError(f"The vLLM that was installed is built for {build.backend}, not for {backend}.", remedy)


def _origin(choice: EngineChoice) -> str:
    """What uv is to build; empty for a release."""
    if not choice.source:
        return ""
    folder = Path(choice.source).expanduser()
    if "://" not in choice.source and not re.match(r"[\w.-]+@[\w.-]+:", choice.source):
        if not choice.ref:
            return str(folder.absolute())
        url = folder.absolute().as_uri()
    else:
        url = choice.source if "://" in choice.source else "ssh://" + choice.source.replace(":", "/", 1)
    return f"git+{url.removeprefix('git+')}" + (f"@{choice.ref}" if choice.ref else "")


def _backend(machine: Machine) -> str:
    """That of the largest GPU, so that a processor's small integrated one does not decide."""
    gpus = sorted(machine.gpus, key=lambda gpu: (gpu.integrated, -gpu.memory_bytes))
    return next(filter(None, map(backend_of, gpus)), "cpu")


def _is_wanted(version: str, choice: EngineChoice) -> bool:
    return choice.version in (None, "latest") or parse_release(version) == parse_release(choice.version or "")


def _environment(choice: EngineChoice) -> dict[str, str]:
    return {name: value for name, _, value in (item.partition("=") for item in choice.env)}


def _build_in(folder: Path, choice: EngineChoice) -> Build:
    build = build_of((str(folder / "bin" / "vllm"),), {})
    if build is None:
        raise RigfitError(f"The vLLM in {folder} is damaged.", "Delete that folder, and rigfit installs it again.")
    return _as_chosen(build, choice)


def _as_chosen(build: Build, choice: EngineChoice) -> Build:
    """FlashInfer looks for the environment's ninja on PATH alone (vllm-project/vllm#49029)."""
    env = _environment(choice)
    path = env.get("PATH", os.environ.get("PATH", os.defpath))
    program = None if build.assumed else shutil.which(build.command[0], path=path)
    folders = (Path(program).absolute().parent, Path(program).resolve().parent) if program else ()
    ninja = shutil.which("ninja", path=os.pathsep.join(map(str, folders)))
    if ninja and not shutil.which("ninja", path=path):
        env["PATH"] = f"{Path(ninja).parent}{os.pathsep}{path}"
    return replace(build, env=tuple(f"{name}={value}" for name, value in env.items()))
