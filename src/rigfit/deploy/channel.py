"""One SSH session with a host. Nothing but a fixed line of shell is on its command line."""

import inspect
import json
import os
import queue
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from rigfit.deploy import landing
from rigfit.errors import RigfitError

BEAT_SECONDS = 1
SILENCE_SECONDS = 10

_LOADER = "import os;n=int(os.read(0,8));s=b''\nwhile len(s)<n:s+=os.read(0,n-len(s)) or exit(1)\nexec(s);main()"
_NO_PYTHON = 77
_FIND_PYTHON = (
    'PATH="$PATH:$HOME/.local/bin:/usr/local/bin:/opt/homebrew/bin"; '
    "for p in python3 python3.14 python3.13 python3.12 python3.11; do "
    '"$p" -c "import sys; sys.exit(sys.version_info < (3, 11))" </dev/null 2>/dev/null && '
    f'exec "$p" -I -c "exec(bytes.fromhex(\\"{_LOADER.encode().hex()}\\"))"; done; exit {_NO_PYTHON}'
)
_DEFAULT_SSH = ("ssh", "-T", "-o", "ConnectTimeout=20", "-o", "ServerAliveInterval=15")
_SSH_FAILED = 255

Message = dict[str, Any]


class LinkLost(RigfitError):
    pass


class Channel:
    def __init__(self, destination: str, on_news: Callable[[Message], None]) -> None:
        self._destination = destination
        self._on_news = on_news
        self._heard: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._writing = threading.Lock()
        self._closed = threading.Event()
        self._answered = False

    def __enter__(self) -> Self:
        ssh = shlex.split(os.environ.get("RIGFIT_SSH", "")) or list(_DEFAULT_SSH)
        self._errors = tempfile.TemporaryFile()
        argv, pipe = [*ssh, self._destination, shlex.join(("sh", "-c", _FIND_PYTHON))], subprocess.PIPE
        try:
            self._ssh = subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=self._errors)
        except OSError as failure:
            self._errors.close()
            raise RigfitError(
                f"Cannot run {ssh[0]}: {failure.strerror}.", "Install OpenSSH, or set RIGFIT_SSH."
            ) from None
        source = inspect.getsource(landing).encode()
        self._write(b"%08d%b" % (len(source), source))
        threading.Thread(target=self._listen, daemon=True).start()
        threading.Thread(target=self._beat, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        """The far side sees its input end, and undoes whatever was not accepted."""
        self._closed.set()
        if self._writing.acquire(timeout=1) and self._ssh.stdin:
            with suppress(OSError):
                self._ssh.stdin.close()
            self._writing.release()
        with suppress(subprocess.TimeoutExpired):
            self._ssh.wait(2)
        self._ssh.kill()
        self._ssh.wait()
        self._errors.close()

    def ask(self, request: Message, payload: bytes = b"", *, beating: bool = False) -> Any:
        """News that comes before the answer is passed on. `beating` says that the far side is never silent for long."""
        self.tell(request, payload)
        while True:
            try:
                message = self._heard.get(timeout=SILENCE_SECONDS if beating else None)
            except queue.Empty:
                raise LinkLost(f"{self._destination} has been silent for {SILENCE_SECONDS} s.") from None
            if message is None:
                raise self._ended()
            self._answered = True
            if "error" in message:
                raise RigfitError(message["error"], message.get("remedy", ""))
            if "answer" in message:
                return message["answer"]
            if message:
                self._on_news(message)

    def tell(self, request: Message, payload: bytes = b"") -> None:
        self._write(json.dumps(request).encode() + b"\n" + payload)

    def _write(self, data: bytes) -> None:
        with self._writing, suppress(OSError, ValueError):  # the reader will tell why
            assert self._ssh.stdin is not None
            self._ssh.stdin.write(data)
            self._ssh.stdin.flush()

    def _beat(self) -> None:
        while not self._closed.wait(BEAT_SECONDS):
            self._write(b"\n")

    def _listen(self) -> None:
        assert self._ssh.stdout is not None
        with self._ssh.stdout as lines:
            for line in lines:
                with suppress(ValueError):
                    self._heard.put(json.loads(line.partition(landing.MARK.encode())[2]))
        self._heard.put(None)

    def _ended(self) -> RigfitError:
        status = self._ssh.wait()
        self._errors.seek(0)
        said = "".join(f"\n  | {line}" for line in self._errors.read().decode(errors="replace").splitlines()[-6:])
        if status == _NO_PYTHON:
            return RigfitError(f"{self._destination} has no Python 3.11 or later on its PATH.", "Install one there.")
        if status == _SSH_FAILED and not self._answered:
            remedy = f"Check that `ssh {self._destination}` works from this shell."
            return RigfitError(f"SSH to {self._destination} failed.{said}", remedy)
        return LinkLost(f"The connection to {self._destination} ended early (status {status}).{said}")
