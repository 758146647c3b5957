"""The dashboard at /ui/: its files in `static/`, and the routes that only it calls.

It operates the gateway through the same routes as any other client, and has none of its own that changes anything.
Nothing here is imported, and nothing runs, until a browser asks. Checkpoints are read in a child process.
"""

from importlib import import_module

from aiohttp import web

from rigfit.gateway.access import Access
from rigfit.gateway.gateway import Gateway
from rigfit.gateway.routing import Handler, Route


def _on_demand(module: str, name: str) -> Handler:
    async def handle(gateway: Gateway, request: web.BaseRequest, rest: str) -> web.StreamResponse:
        handler: Handler = getattr(import_module(f"{__name__}.{module}"), name)
        return await handler(gateway, request, rest)

    return handle


ROUTES = (
    Route("GET", "/ui", _on_demand("pages", "enter"), Access.OPEN),
    Route("GET", "/ui/", _on_demand("pages", "page"), Access.OPEN),
    Route("GET", "/ui/*", _on_demand("pages", "file"), Access.OPEN),
    Route("GET", "/ui/api/live", _on_demand("live", "follow")),
    Route("GET", "/ui/api/models/*", _on_demand("details", "model")),
    Route("GET", "/ui/api/traffic", _on_demand("history", "traffic")),
    Route("GET", "/ui/api/benches", _on_demand("history", "benches")),
    Route("POST", "/ui/api/planner/choices", _on_demand("planner", "choices")),
    Route("POST", "/ui/api/planner/plans", _on_demand("planner", "plans")),
)
