"""The routes that name their model in the body or the query. They are passed on with no translation."""

from aiohttp import web

from rigfit.gateway.access import Access
from rigfit.gateway.bodies import find_model, read_body
from rigfit.gateway.call import Call
from rigfit.gateway.gateway import Gateway
from rigfit.gateway.reply import ClientReply
from rigfit.gateway.routes.passthrough import ready_address
from rigfit.gateway.routing import Handler, Route

_VERSIONED = [
    "chat/completions",
    "completions",
    "responses",
    "messages",
    "messages/count_tokens",
    "embeddings",
    "rerank",
    "reranking",
]
_POSTS = (
    *(f"/v1/{name}" for name in _VERSIONED),
    *("/v1/audio/speech", "/v1/audio/voices", "/v1/audio/transcriptions", "/v1/audio/translations"),
    *("/v1/images/generations", "/v1/images/edits", "/sdapi/v1/txt2img", "/sdapi/v1/img2img"),
    *("/rerank", "/reranking", "/infill", "/completion", "/v1/systemone"),
)
_GETS = ("/v1/audio/voices", "/sdapi/v1/loras", "/props")


def _forward_to(path: str) -> Handler:
    async def forward(gateway: Gateway, request: web.BaseRequest, _: str) -> web.StreamResponse:
        body = await read_body(request, gateway.config.max_request_bytes)
        asked = find_model(body, request.headers.get("Content-Type", ""), request.rel_url.raw_query_string)
        reply = ClientReply(request)
        call = Call.of(request, asked, path, body, reply)
        choice = gateway.names.resolve(asked.model)
        try:
            only_if_ready = path == "/props" and request.query.get("autoload", "").lower() in ("false", "0")
            unheld = ready_address(gateway, choice) if only_if_ready else None
            return await gateway.relay.answer(call, choice, reply, unheld=unheld)
        finally:
            gateway.names.done(choice)

    return forward


ROUTES = (
    *(Route("POST", path, _forward_to(path), Access.MODEL) for path in _POSTS),
    *(Route("GET", path, _forward_to(path), Access.MODEL) for path in _GETS),
    *(Route("POST", f"/v/{name}", _forward_to(f"/{name}"), Access.MODEL) for name in _VERSIONED),
    Route("POST", "/audioapi/v1/tasks/run", _forward_to("/v1/tasks/run"), Access.MODEL),
)
