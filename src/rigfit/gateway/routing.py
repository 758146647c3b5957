"""Routes, and how a request finds its own."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from aiohttp import web

from rigfit.gateway.access import Access

if TYPE_CHECKING:
    from rigfit.gateway.gateway import Gateway

Handler = Callable[["Gateway", web.BaseRequest, str], Awaitable[web.StreamResponse]]
"""The string is what the route's `*` matched, still percent-encoded."""

ANY = "*"


@dataclass(frozen=True, slots=True)
class Route:
    """`path` may hold one `*`, which matches slashes too. A GET route also answers HEAD."""

    method: str
    path: str
    handler: Handler
    access: Access = Access.OPERATE


class RouteTable:
    def __init__(self, routes: Iterable[Route]) -> None:
        self._exact: dict[tuple[str, str], Route] = {}
        self._patterns: list[tuple[str, str, Route]] = []
        for route in routes:
            prefix, star, suffix = route.path.partition("*")
            if star:
                self._patterns.append((prefix, suffix, route))
            else:
                self._exact[route.method, route.path] = route
        self._patterns.sort(key=lambda pattern: -len(pattern[2].path))

    def find(self, method: str, path: str) -> tuple[Route, str] | None:
        method = "GET" if method == "HEAD" else method
        if route := self._exact.get((method, path)) or self._exact.get((ANY, path)):
            return route, ""
        for prefix, suffix, route in self._patterns:
            if route.method in (method, ANY) and path.startswith(prefix) and path[len(prefix) :].endswith(suffix):
                return route, path[len(prefix) : len(path) - len(suffix)]
        return None

    def refusal(self, path: str) -> web.Response:
        allowed = [method for method in ("GET", "HEAD", "POST", "PUT", "DELETE") if self.find(method, path)]
        if allowed:
            return web.Response(status=405, text="Method Not Allowed\n", headers={"Allow": ", ".join(allowed)})
        return web.Response(status=404, text="404 page not found\n")
