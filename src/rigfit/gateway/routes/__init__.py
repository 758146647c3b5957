"""Every route, in one table. Each module lists its own as ROUTES; `docs/api.md` describes them."""

from rigfit.gateway.ollama import routes as ollama
from rigfit.gateway.routes import catalog, history, inference, machine, metrics, operate, passthrough, realtime, streams

ROUTES = (
    *inference.ROUTES,
    *realtime.ROUTES,
    *passthrough.ROUTES,
    *catalog.ROUTES,
    *operate.ROUTES,
    *streams.ROUTES,
    *history.ROUTES,
    *machine.ROUTES,
    *metrics.ROUTES,
    *ollama.ROUTES,
)
