"""The workers of a model that spans hosts. They start before its engine, and none outlives it or another."""

import asyncio
import os
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from rigfit.config import Entry
from rigfit.errors import RigfitError
from rigfit.hardware import Machine
from rigfit.memory import SECRET, Member, Share, Worker
from rigfit.runtime import failures, health, ports
from rigfit.runtime.logs import LogBook
from rigfit.runtime.planner import Planner
from rigfit.runtime.process import Process, describe_exit

_GRACE_SECONDS = 10
_POLL_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class Post:
    """Where a worker listens."""

    address: str
    port: int
    secret: str = field(repr=False)


class Neighbours(Protocol):
    """The other hosts. Each call raises RigfitError when its host is down."""

    async def machine(self, host: str) -> Machine: ...

    async def own_address(self, host: str) -> str:
        """This host's, as that one sees it."""

    async def keep_worker(self, model: str, share: Share, head: Post, on_ready: Callable[[Post], None]) -> None:
        """It never returns: it raises when the worker ends, and cancelling it ends the worker."""


@dataclass(frozen=True, slots=True)
class Running:
    post: Post
    process: Process

    def failure(self) -> RigfitError:
        lines = failures.quoted(failures.decisive_lines(self.process.output.lines()))
        return RigfitError("\n".join([f"its worker {describe_exit(self.process.exited.result())}.", *lines]))


@asynccontextmanager
async def own_worker(
    entry: Entry, share: Share, address: str, head: Post | None, planner: Planner, logs: LogBook
) -> AsyncIterator[Running]:
    """The command comes from this host's own config. The block begins once the worker is ready."""
    reservation, process = ports.reserve((entry.port or 0) + 1, ()), None
    try:
        leader = f"{head.address}:{head.port}" if head else None
        worker = await planner.worker(entry, share, address, reservation.port, leader)
        secret = head.secret if head else secrets.token_hex(32)
        env = {
            **os.environ,
            **dict(each.replace(SECRET, secret).partition("=")[::2] for each in (*entry.env, *worker.env)),
        }
        process = Process(entry.id, worker.argv, env, partial(logs.engine_output, entry.id))
        running = Running(Post(worker.address, reservation.port, secret), process)
        await _until_ready(running, worker, entry.health_check_timeout)
        await process.take_stock()
        yield running
    finally:
        try:
            if process:
                await asyncio.shield(process.end(_GRACE_SECONDS))
        finally:
            reservation.release()


async def _until_ready(running: Running, worker: Worker, limit_seconds: float) -> None:
    watch = health.LoadWatch(running.process)
    while not await _is_ready(running, worker):
        if running.process.exited.done():
            raise running.failure()
        if await watch.silence(health.Reply(None)) >= limit_seconds:
            raise RigfitError(f"its worker was not ready after {limit_seconds:g} s without progress.")
        await asyncio.sleep(_POLL_SECONDS)


async def _is_ready(running: Running, worker: Worker) -> bool:
    if worker.ready_line:
        return any(worker.ready_line in line for line in running.process.output.lines())
    return await health.accepts_connections(running.post.address, running.post.port)


class Crew:
    def __init__(
        self, entry: Entry, shares: tuple[Share, ...], neighbours: Neighbours | None, planner: Planner, logs: LogBook
    ) -> None:
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # why a worker ended
        self._entry = entry
        self._shares = shares
        self._neighbours = neighbours
        self._planner = planner
        self._logs = logs
        self._posts: dict[str, Post] = {}
        self._keepers: list[asyncio.Task[None]] = []

    async def gather(self) -> None:
        """If it raises, `dismiss` must still be called."""
        own, *others = self._shares
        if self._neighbours is None:
            raise RigfitError("it spans hosts.", f"Serve it with `rigfit serve --as {own.host}`.")
        address = await self._neighbours.own_address(others[0].host)
        await self._hire(own.host, partial(self._keep_own, own, address))
        keep, head = self._neighbours.keep_worker, self._posts[own.host]
        await asyncio.gather(*(self._hire(share.host, partial(keep, self._entry.id, share, head)) for share in others))

    def placed(self, text: str) -> str:
        """With each worker's address and port, and their secret, filled in."""
        for host, post in self._posts.items():
            text = text.replace(Member(host).address, post.address).replace(Member(host).port, str(post.port))
            text = text.replace(SECRET, post.secret)
        return text

    async def dismiss(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)

    async def _keep_own(self, share: Share, address: str, on_ready: Callable[[Post], None]) -> None:
        async with own_worker(self._entry, share, address, None, self._planner, self._logs) as running:
            on_ready(running.post)
            await asyncio.wait([running.process.exited])
            raise running.failure()

    async def _hire(self, host: str, keep: Callable[[Callable[[Post], None]], Awaitable[None]]) -> None:
        ready: asyncio.Future[Post] = asyncio.get_running_loop().create_future()

        async def keeper() -> None:
            try:
                await keep(ready.set_result)
            except RigfitError as failure:
                if not self.lost.done():
                    self.lost.set_result(f"on {host}, {failure}")

        self._keepers.append(asyncio.create_task(keeper()))
        outcomes: list[asyncio.Future[Any]] = [ready, self.lost]
        await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        if self.lost.done():
            raise RigfitError(self.lost.result())
        self._posts[host] = ready.result()
