"""What goes wrong around a gateway. Only its own engines are signalled."""

import asyncio
import signal
from contextlib import suppress
from pathlib import Path

import aiohttp
import psutil

from tests.support import standin

MODELS = ("steady-a", "steady-b", "rival-a", "rival-b")
_DISK = "mount -t tmpfs -o size=64m none"


def on_a_small_disk(folder):
    """A wrapper that gives a command a file system of its own at `folder`, which ends with it."""
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{_DISK} "$0" && exec "$@"', str(folder)]


def configuration(folder, versions):
    """The rivals swap with each other."""
    models = {
        model: {
            "cmd": standin.command(
                "--name", model, "--journal", folder / "journal", *["--worker"] * (model == "rival-b")
            ),
            "env": [f"VERSION={versions[model]}"],
            "unloadTimeout": 1,
        }
        for model in MODELS
    }
    groups = {
        "steady": {"members": MODELS[:2], "swap": False, "exclusive": False},
        "rivals": {"members": MODELS[2:], "swap": True, "exclusive": False},
    }
    store = {"path": str(folder / "disk" / "activity.db")}
    return {"models": models, "groups": groups, "store": store, "healthCheckTimeout": 15, "maxWait": 1}


class Faults:
    KINDS = ("hang", "kill", "flood", "reload", "fill_disk", "bad_reload", "unload", "kill", "free_disk")

    def __init__(self, served, http, folder, chance):
        self._served, self._http, self._folder, self._chance = served, http, folder, chance
        self._versions = dict.fromkeys(MODELS, 0)
        self._ballast = Path(f"/proc/{served.process.pid}/root{folder}/disk/ballast")

    async def kill(self):
        async with self._http.get("/api/status") as response:
            pids = {model["pid"] for model in (await response.json())["models"]}
        engines = [child for child in psutil.Process(self._served.process.pid).children() if child.pid in pids]
        with suppress(psutil.NoSuchProcess, IndexError):
            self._chance.choice(engines).kill()

    async def hang(self):
        await self._post(f"/upstream/{self._chance.choice(MODELS[:2])}/standin/hang")

    async def flood(self):
        await self._post(f"/upstream/{self._chance.choice(MODELS)}/standin/flood")

    async def unload(self):
        await self._post(f"/api/models/unload/{self._chance.choice(MODELS)}")

    async def reload(self):
        self._versions[self._chance.choice(MODELS)] += 1
        self._served.write_config(configuration(self._folder, self._versions))
        self._served.process.send_signal(signal.SIGHUP)

    async def bad_reload(self):
        self._served.write_config("models: [")
        self._served.process.send_signal(signal.SIGHUP)

    async def fill_disk(self):
        def fill():
            with suppress(OSError), self._ballast.open("ab", buffering=0) as file:
                for _ in range(65):
                    file.write(bytes(1 << 20))

        await asyncio.to_thread(fill)

    async def free_disk(self):
        self._ballast.unlink(missing_ok=True)

    async def _post(self, path):
        with suppress(aiohttp.ClientPayloadError):
            async with self._http.post(path) as response:
                await response.read()
