"""The gateway as a service on this machine, with no SSH and no releases."""

import json
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from rigfit.config import Config
from rigfit.deploy import service
from rigfit.deploy.keeper import STOP_SECONDS
from rigfit.deploy.manifest import login_settings
from rigfit.deploy.service import Service
from rigfit.errors import RigfitError
from rigfit.files import state_dir, write_atomically
from rigfit.store.gateways import running_gateways
from rigfit.store.ledger import ProcessId

_START_SECONDS = 20
_LOOK_SECONDS = 0.05


def service_for(config_file: Path, flags: Sequence[str] = ()) -> Service:
    config_file = config_file.absolute()
    argv = (sys.executable, "-P", "-m", "rigfit", "serve", "--config", str(config_file), *flags)
    return Service("rigfit", argv, config_file.parent, state_dir() / "service.env", reloads=True)


def install(wanted: Service, config: Config) -> tuple[str, list[str]]:
    """Gives the address at which it answers, and what the operator should know."""
    with suppress(RigfitError):
        _stop_detached()
    before = running_gateways()
    if service.has_systemd() and wanted.environment_file:
        variables = {**login_settings(os.environ), **config.variables}
        write_atomically(wanted.environment_file, service.environment_text(variables), 0o600)
        notes, log, process = service.install(wanted), f"`journalctl --user -u {wanted.name}`", None
    else:
        log_file = state_dir() / "service.log"
        log_file.parent.mkdir(parents=True, exist_ok=True)
        process = ProcessId.of(service.detach(wanted, log_file, os.environ))
        write_atomically(_record(), json.dumps(process and asdict(process)))
        notes, log = [service.NOT_ACROSS_REBOOTS], str(log_file)
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline and (process is None or process.alive):
        if new := [gateway for gateway in running_gateways() if gateway not in before]:
            return new[0].url, notes
        time.sleep(_LOOK_SECONDS)
    raise RigfitError("The gateway did not start.", f"{log} says why.")


def remove() -> None:
    installed = service_for(Path())
    if not (installed.unit_file.exists() and service.has_systemd()):
        return _stop_detached()
    service.remove(installed)
    if installed.environment_file:
        installed.environment_file.unlink(missing_ok=True)
    return None


def _record() -> Path:
    return state_dir() / "service.json"


def _stop_detached() -> None:
    try:
        process = ProcessId(**json.loads(_record().read_text()))
    except (OSError, ValueError, TypeError):
        raise RigfitError("No service is installed here.", "`rigfit service install` makes one.") from None
    if process.alive:
        os.kill(process.pid, signal.SIGTERM)
    deadline = time.monotonic() + STOP_SECONDS
    while process.alive and time.monotonic() < deadline:
        time.sleep(_LOOK_SECONDS)
    _record().unlink()
