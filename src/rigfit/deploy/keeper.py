"""Runs a Site's current release, and goes back to the good one when a trial is abandoned.

It holds the port across a switch, so that clients wait in the kernel's queue instead of being refused. It may outlive
many releases, and so relies only on what `manifest` promises.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from rigfit.deploy.process_note import STOP_SECONDS, note_process, stop_noted
from rigfit.deploy.site import Release, Site
from rigfit.errors import RigfitError
from rigfit.listening import PASSED_FD, Listen, address_of_url, bind
from rigfit.memory import MIB

_LOOK_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 30
_LOG_BYTES = 16 * MIB
_LOCK_TRIES = 20  # whoever asks whether a keeper runs holds its lock for a moment


class Keeper:
    def __init__(self, site: Site) -> None:
        self.asked_to_stop = False
        self._site = site
        self._listener: tuple[Listen, socket.socket] | None = None

    def run(self) -> None:
        stop_noted(self._site.gateway_note)  # a keeper that was killed leaves its gateway on the port
        pause_seconds = 0.0
        while release := self._wanted():
            began = time.monotonic()
            if trouble := self._keep(release):
                self._note(f"release {release.name}: {trouble}")
                with suppress(OSError):
                    release.exit_note.write_text(trouble)
                steady = time.monotonic() - began > _LONGEST_PAUSE_SECONDS
                pause_seconds = 0.5 if steady else min(_LONGEST_PAUSE_SECONDS, 2 * pause_seconds + 0.5)
                until = time.monotonic() + pause_seconds
                while time.monotonic() < until and self._wanted() == release:
                    time.sleep(_LOOK_SECONDS)

    def _wanted(self) -> Release | None:
        site = self._site
        if site.linked("current") != site.linked("good"):
            with site.holding("trial", wait=False) as abandoned:
                if abandoned and (current := site.linked("current")) != (good := site.linked("good")):
                    self._note(f"release {current and current.name} was not accepted; back to {good and good.name}")
                    site.link("current", good)
        return None if self.asked_to_stop else site.linked("current")

    def _keep(self, release: Release) -> str:
        """Until it is no longer wanted. Gives the reason if it ended before that."""
        try:
            gateway = self._start(release)
        except (RigfitError, OSError, ValueError) as failure:
            return str(failure)
        while self._wanted() == release:
            if gateway.poll() is not None:
                return f"its gateway exited with status {gateway.returncode}."
            self._trim_log()
            time.sleep(_LOOK_SECONDS)
        gateway.terminate()
        with suppress(subprocess.TimeoutExpired):
            gateway.wait(STOP_SECONDS)
        gateway.kill()
        gateway.wait()
        return ""

    def _start(self, release: Release) -> "subprocess.Popen[bytes]":
        site, manifest = self._site, release.manifest()
        descriptor = self._listen(address_of_url(manifest.url)).fileno()
        argv = [release.python, "-P", "-m", "rigfit", "serve", "--config", site.config_file, "--as", manifest.host]
        with site.log_file.open("ab") as log:
            gateway = subprocess.Popen(
                list(map(str, argv)),
                env=os.environ | release.variables() | {"LISTEN_FDS": "1"},
                cwd=site.root,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                close_fds=False,
                preexec_fn=lambda: os.dup2(descriptor, PASSED_FD),
            )
        with suppress(OSError, RigfitError):
            site.running_note.write_text(release.name)
            note_process(site.gateway_note, gateway.pid)
        return gateway

    def _listen(self, address: Listen) -> socket.socket:
        if self._listener and self._listener[0] != address:
            self._listener[1].close()
            self._listener = None
        try:
            self._listener = self._listener or (address, bind(address))
        except RigfitError as failure:
            raise RigfitError(f"{failure.cause} The address comes from the host's `url`.") from None
        return self._listener[1]

    def _note(self, text: str) -> None:
        with suppress(OSError), self._site.log_file.open("a") as log:
            print(f"[keeper] {time.strftime('%F %T')} {text}", file=log)

    def _trim_log(self) -> None:
        log = self._site.log_file
        with suppress(OSError):
            if log.stat().st_size > _LOG_BYTES:
                shutil.copy(log, log.with_suffix(".log.1"))
                os.truncate(log, 0)


def main(site: Site) -> None:
    keeper = Keeper(site)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: setattr(keeper, "asked_to_stop", True))
    site.log_file.touch(0o600)
    for _ in range(_LOCK_TRIES):
        with site.holding("keeper", wait=False) as lock:  # it takes descriptor 3, so the listener never has that one
            if lock:
                lock.truncate(0)
                print(os.getpid(), file=lock, flush=True)
                return keeper.run()
        time.sleep(_LOOK_SECONDS)
    return None


if __name__ == "__main__":
    main(Site(Path(sys.argv[1])))
