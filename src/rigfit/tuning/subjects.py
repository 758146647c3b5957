"""What a bench measures: an address, a model behind its gateway, or one that is launched for the purpose."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from urllib.parse import quote, urlsplit

from rigfit.client import Client
from rigfit.config import Config, Entry
from rigfit.errors import RigfitError, UsageError
from rigfit.inventory import Inventory
from rigfit.planning import Plan
from rigfit.tuning.bench import Benched
from rigfit.tuning.launching import launched, server_of
from rigfit.tuning.meter import Server, metering


@dataclass(frozen=True, slots=True)
class Subject:
    benched: Benched
    server: Server
    context: int | None = None


@asynccontextmanager
async def at_address(url: str, model: str | None, key: str | None) -> AsyncIterator[Subject]:
    """With or without /v1. Its results are stored apart from any configured model's."""
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/chat/completions")
    try:
        parts = urlsplit(base)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise UsageError(f"{url!r} is not an HTTP address.", "Write it like http://127.0.0.1:8080/v1.")
    base = base if parts.path else f"{base}/v1"
    key = None if "@" in parts.netloc else key  # a login in the address takes the same header
    server = Server(base, model or "", key, f"{base.removesuffix('/v1')}/metrics")
    if model is None:
        async with metering(server) as meter:
            offered = await meter.models()
        if len(offered) > 1:
            raise UsageError(f"{base} has several models: {', '.join(offered[:20])}.", "Name one of them.")
        server = replace(server, model=next(iter(offered), "default"))
    yield Subject(Benched(f"{server.model} at {parts.netloc.rpartition('@')[2]}"), server)


@asynccontextmanager
async def behind_gateway(gateway: Client, entry: Entry, plan: Plan | None) -> AsyncIterator[Subject]:
    """A load may take any time, so silence is not held against it."""
    metrics = f"{gateway.url}/upstream/{quote(entry.id)}/metrics"
    context = None
    with suppress(RigfitError):
        context = gateway.call("GET", f"/v1/models/{quote(entry.id)}").get("context_length")
    yield Subject(_benched(entry, plan), Server(f"{gateway.url}/v1", entry.id, gateway.key, metrics, None), context)


@asynccontextmanager
async def launched_alone(config: Config, entry: Entry, plan: Plan, inventory: Inventory) -> AsyncIterator[Subject]:
    async with launched(config, entry, plan.launch, inventory) as instance:
        yield Subject(_benched(entry, plan), server_of(instance), plan.fit.context if plan.fit else None)


def _benched(entry: Entry, plan: Plan | None) -> Benched:
    key = plan.launch.key if plan else None
    engine = f"{plan.engine} {plan.engine_version}" if plan and plan.engine else ""
    return Benched(entry.id, engine, key.build if key else "", key.flags if key else "")
