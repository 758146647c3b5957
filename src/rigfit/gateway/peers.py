"""Which models each peer offers: those that the config names, and those found in the peer's own list."""

import asyncio
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from time import time
from typing import Any

import msgspec

from rigfit.config import Catalog, Peer
from rigfit.gateway.backend import Backend
from rigfit.gateway.connection import BackendError
from rigfit.gateway.failures import Failure
from rigfit.gateway.fetching import fetch
from rigfit.gateway.forwarding import Forwarding
from rigfit.gateway.timestamps import rfc3339

_FETCH_SECONDS = 15


class _Listing(msgspec.Struct):
    data: list[dict[str, Any]]


@dataclass
class _Watched:
    peer: Peer
    found: dict[str, dict[str, Any]] = field(default_factory=dict)  # name to the peer's own entry for it
    refreshed_at: float | None = None
    error: str | None = None
    task: asyncio.Task[None] | None = None


class Peers:
    def __init__(self, on_change: Callable[[], None], warn: Callable[[str], None]) -> None:
        self._on_change = on_change
        self._warn = warn
        self._watched: dict[str, _Watched] = {}

    def configure(self, peers: Mapping[str, Peer]) -> None:
        """An unchanged peer keeps what was found."""
        previous, self._watched = self._watched, {}
        for name, peer in peers.items():
            unchanged = name in previous and previous[name].peer == peer
            watched = self._watched[name] = previous.pop(name) if unchanged else _Watched(peer)
            if peer.catalog and not unchanged:
                watched.task = asyncio.create_task(self._keep_fresh(name, peer.catalog))
        for dropped in previous.values():
            if dropped.task:
                dropped.task.cancel()

    def models(self, name: str) -> dict[str, dict[str, Any]]:
        watched = self._watched[name]
        return {model: {} for model in watched.peer.models} | watched.found

    def describe(self, name: str) -> dict[str, Any]:
        watched = self._watched[name]
        return {
            "id": name,
            "models": sorted(self.models(name)),
            "discovery": watched.peer.catalog is not None,
            "refreshed_at": rfc3339(watched.refreshed_at) if watched.refreshed_at else None,
            "error": watched.error,
        }

    async def refresh(self, name: str) -> None:
        """The last good list survives a failure."""
        watched = self._watched[name]
        if watched.peer.catalog is None:
            return
        try:
            found = _choose(await _listed_by(watched.peer, watched.peer.catalog), watched.peer.catalog)
        except (BackendError, Failure, msgspec.DecodeError, UnicodeError, RecursionError) as error:
            if str(error) != watched.error:
                self._warn(f"peer {name}: its models cannot be listed: {error}")
            watched.error = str(error)
            return
        changed = found.keys() != watched.found.keys()
        watched.found, watched.refreshed_at, watched.error = found, time(), None
        if changed:
            self._on_change()

    async def _keep_fresh(self, name: str, catalog: Catalog) -> None:
        while True:
            await self.refresh(name)
            await asyncio.sleep(catalog.refresh)


async def _listed_by(peer: Peer, catalog: Catalog) -> list[dict[str, Any]]:
    backend = Backend(peer.proxy, peer.timeouts, keep_alive=False)
    forwarding = Forwarding(keeps_host=False, withholds=None, key=peer.api_key)
    body = await fetch(backend, forwarding, catalog.path, _FETCH_SECONDS)
    return msgspec.json.decode(body, type=_Listing).data


def _choose(listed: list[dict[str, Any]], catalog: Catalog) -> dict[str, dict[str, Any]]:
    offered = {
        entry["id"]: entry
        for entry in listed
        if isinstance(entry.get("id"), str) and entry["id"] and (catalog.transitive or not _is_second_hand(entry))
    }
    chosen: set[str] = set()
    for action, pattern in catalog.rules:
        matching = {name for name in offered if re.search(pattern, name)}
        chosen = chosen | matching if action == "add" else chosen - matching
    return {name: offered[name] for name in sorted(chosen)[: catalog.limit]}


def _is_second_hand(entry: dict[str, Any]) -> bool:
    match entry:
        case {"meta": {"llamaswap": {"type": "peer"}}}:
            return True
    return False
