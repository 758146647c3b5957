"""Gateways for tests: in this process, which is quick, or as a real `rigfit serve`, where the process is the point.

A config is a dict or YAML text. Both kinds listen on a free loopback port and leave no engine behind.
"""

import asyncio
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from rigfit.config import parse_config
from rigfit.gateway import Gateway, Server
from tests.support import standin

PATIENCE_SECONDS = 30


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def standins(*names, **settings):
    """A `models:` map of stand-in engines, each of which answers with its own name."""
    return {name: {"cmd": standin.command("--name", name), **settings} for name in names}


def config_text(config):
    """A dict gets a `startPort` of its own, below the ephemeral range, so that parallel tests seldom meet."""
    if isinstance(config, str):
        return config
    return json.dumps({"startPort": random.SystemRandom().randrange(10000, 30000), **config}, indent=1)


def chat_body(model, **fields):
    return {"model": model, "messages": [{"role": "user", "content": "Hello"}], **fields}


async def eventually(condition, seconds=PATIENCE_SECONDS):
    """Wait for `condition()`, which may be a coroutine function, to be true, and return its value."""
    async with asyncio.timeout(seconds):
        while True:
            value = condition()
            if value := await value if asyncio.iscoroutine(value) else value:
                return value
            await asyncio.sleep(0.01)


@dataclass
class Rig:
    gateway: Gateway
    server: Server
    http: aiohttp.ClientSession  # takes paths: rig.http.get("/running")

    @property
    def url(self):
        return self.server.url

    @property
    def port(self):
        return int(self.url.rpartition(":")[2])

    async def call(self, method, path, **options):
        """The status, and the body: decoded if it is JSON, else as text."""
        async with self.http.request(method, path, **options) as response:
            is_json = response.content_type == "application/json"
            return response.status, await (response.json() if is_json else response.text())

    async def get(self, path, **options):
        status, body = await self.call("GET", path, **options)
        assert status == 200, body
        return body

    async def chat(self, model, **fields):
        return await self.call("POST", "/v1/chat/completions", json=chat_body(model, **fields))

    async def reload(self, config):
        await self.gateway.reload(parse_config(config_text(config)))

    def state(self, model):
        return self.gateway.supervisor.state(model)


@asynccontextmanager
async def gateway_in_process(config, *, tls=None, listener=None, **options):
    """`options` go to Gateway: host, hardware."""
    gateway = Gateway(parse_config(config_text(config)), echo=False, **options)
    server = Server(gateway, listener or socket.create_server(("127.0.0.1", 0)), tls)
    try:
        await gateway.start()
        await server.start()
        async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as http:
            yield Rig(gateway, server, http)
    finally:
        await server.drain(1)
        await gateway.close()
        print(gateway.logs.proxy.history().decode())  # pytest shows it when the test fails


@dataclass
class Served:
    process: subprocess.Popen
    config_file: Path
    log_file: Path
    url: str = ""

    def log(self):
        return self.log_file.read_text(errors="replace")

    def wait_for_log(self, pattern, count=1):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            alive = self.process.poll() is None
            if len(found := re.findall(pattern, self.log())) >= count:
                return found[-1]
            assert alive and time.monotonic() < deadline, f"no {pattern!r} in:\n{self.log()}"
            time.sleep(0.01)

    def write_config(self, config):
        self.config_file.write_text(config_text(config))

    def call(self, method, path, body=None, headers=None, tls=None):
        """The status, and the body: decoded if it is JSON, else as text."""
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", **(headers or {})}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls))
        try:
            response = opener.open(urllib.request.Request(self.url + path, data, headers, method=method), timeout=120)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            text = response.read().decode()
            return response.status, json.loads(text) if "application/json" in response.headers.get(
                "Content-Type", ""
            ) else text

    def chat(self, model, **fields):
        return self.call("POST", "/v1/chat/completions", chat_body(model, **fields))

    def stop(self):
        """SIGTERM, as a service manager would. Gives the exit status."""
        self.process.send_signal(signal.SIGTERM)
        try:
            return self.process.wait(2 * PATIENCE_SECONDS)
        finally:
            self.process.kill()


@contextmanager
def gateway_process(
    folder, config, *flags, env=None, command=("serve", "--listen", "127.0.0.1:0", "--config"), wrapper=()
):
    """The config's path follows `command`, and `flags` follow that. It is ready once its log says where it listens."""
    config_file, log_file = Path(folder) / "config.yaml", Path(folder) / "gateway.log"
    config_file.write_text(config_text(config))
    argv = [*wrapper, sys.executable, "-m", "rigfit", *command, str(config_file), *map(str, flags)]
    with log_file.open("wb") as log:
        process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=os.environ | (env or {}))
    served = Served(process, config_file, log_file)
    try:
        served.url = served.wait_for_log(r"listening on (\S+)")
        yield served
    finally:
        served.stop()
