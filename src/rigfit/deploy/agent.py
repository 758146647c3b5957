"""On the host: a release's own rigfit, which carries out one order and lives only while the operator's machine does."""

import json
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rigfit.config import mask
from rigfit.deploy.channel import BEAT_SECONDS, SILENCE_SECONDS
from rigfit.deploy.landing import MARK
from rigfit.deploy.manifest import Environment, Stock, login_settings
from rigfit.deploy.site import Release, Site
from rigfit.errors import RigfitError
from rigfit.progress import Step, throttled

_CLEAN_UP_SECONDS = 5
_STEP_SECONDS = 0.2


class Line:
    """The way to the operator's machine. Once that falls silent, this process ends, which is what undoes a trial."""

    def __init__(self) -> None:
        self.secrets = frozenset[str]()
        self._out = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # a library that prints must not be taken for us
        self._writing = threading.Lock()
        self._accepted = threading.Event()

    def open(self) -> None:
        for work in (self._beat, self._listen):
            threading.Thread(target=work, daemon=True).start()

    def send(self, **message: Any) -> None:
        masked = {key: mask(value, self.secrets) if isinstance(value, str) else value for key, value in message.items()}
        with self._writing, suppress(OSError):
            print(MARK + json.dumps(masked), file=self._out, flush=True)

    def say(self, text: str) -> None:
        self.send(say=text)

    def warn(self, text: str) -> None:
        self.send(warn=text)

    def report(self, step: Step) -> None:
        self.send(step=step.title, done_bytes=step.done_bytes, total_bytes=step.total_bytes)

    def confirm(self) -> None:
        self.send(proved=True)
        self._accepted.wait()

    def _beat(self) -> None:
        while True:
            self.send()
            time.sleep(BEAT_SECONDS)

    def _listen(self) -> None:
        with suppress(OSError):
            while select.select([0], [], [], SILENCE_SECONDS)[0] and (data := os.read(0, 4096)):
                if data.strip():  # the one thing that it says besides its heartbeat
                    self._accepted.set()
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        time.sleep(_CLEAN_UP_SECONDS)
        os._exit(1)


def _enter(release: Release) -> None:
    """Without its pinned engines, since what they would come to today is the question."""
    environment = release.environment()
    os.environ.update(environment.settings | environment.variables)


def _survey(site: Site, own: Release, login: dict[str, str], line: Line) -> dict[str, Any]:
    _enter(own)
    from rigfit.deploy.stocking import changes_since
    from rigfit.deploy.switching import is_serving

    changes = changes_since(own.stock(), site.config(own, login), own.manifest().host)
    return {"changes": list(changes), "running": is_serving(site, own, login)}


def _install(site: Site, own: Release, login: dict[str, str], line: Line) -> dict[str, Any]:
    settings = {"RIGFIT_HOME": str(site.root / "state"), **login_settings(login)}
    own.save("environment", Environment(own.environment().variables, settings))
    _enter(own)
    from rigfit.deploy.stocking import stock_up

    config, good = site.config(own, login), site.linked("good")
    line.secrets |= config.secrets
    before = good.stock() if good else Stock()
    report = throttled(line.report, _STEP_SECONDS)
    own.save("stock", stock_up(config, own.manifest().host, before, report, line.say, line.warn))
    return _switch(site, own, login, line)


def _roll_back(site: Site, own: Release, login: dict[str, str], line: Line) -> dict[str, Any]:
    if len(history := site.history()) < 2:
        raise RigfitError(f"There is no good release before {own.name}.", "Deploy the config that you want instead.")
    return _switch(site, site.release(history[-2]), login, line)


def _switch(site: Site, target: Release, login: dict[str, str], line: Line) -> dict[str, Any]:
    from rigfit.deploy.switching import Switch

    line.secrets |= site.config(target, login).secrets
    return {"release": target.name, "proved": Switch(site, target, login, line.say, line.warn).run(line.confirm)}


_ORDERS: dict[str, Callable[[Site, Release, dict[str, str], Line], dict[str, Any]]] = {
    "survey": _survey,
    "install": _install,
    "start": _switch,
    "rollback": _roll_back,
}


def main(order: str, site: Site) -> None:
    lock, line = os.environ.pop("RIGFIT_DEPLOY_LOCK", None), Line()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(site.root)
    if lock and order != "survey":
        os.set_inheritable(int(lock), False)  # or the keeper would hold it for ever
        line.open()
    outcome: dict[str, Any]
    try:
        outcome = {"answer": _ORDERS[order](site, Release(Path(sys.prefix).parent), dict(os.environ), line)}
    except RigfitError as failure:
        outcome = {"error": failure.cause, "remedy": failure.remedy}
    except KeyboardInterrupt:
        os._exit(1)
    except Exception as failure:
        outcome = {"error": f"rigfit did not expect this there: {failure!r}"}
    if lock and order != "survey":
        site.prune()
        os.close(int(lock))
    line.send(**outcome)
    os._exit(0)  # at once: its own files may just have been pruned


if __name__ == "__main__":
    main(sys.argv[1], Site(Path(sys.argv[2])))
