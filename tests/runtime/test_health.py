import socket

import aiohttp
import pytest

from rigfit.runtime.connector import engine_connector
from rigfit.runtime.health import ask
from tests.support.scripted import scripted_backend


@pytest.mark.parametrize("endpoint", ["/health", "none"])
async def test_localhost_is_reached_on_a_machine_whose_resolver_does_not_know_it(monkeypatch, endpoint):
    def resolve_only_numbers(host, *rest, **options):
        if host == "localhost":
            raise socket.gaierror
        return resolve(host, *rest, **options)

    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", resolve_only_numbers)
    async with scripted_backend(None) as backend, aiohttp.ClientSession(connector=engine_connector()) as session:
        assert (await ask(session, backend.url.replace("127.0.0.1", "localhost"), endpoint)).healthy
