"""/v1/realtime: a WebSocket whose model is named in the query, or else in the client's first `session.update`."""

import asyncio
from contextlib import suppress

import msgspec
from aiohttp import WSMsgType, web

from rigfit.gateway.access import Access
from rigfit.gateway.bodies import Asked
from rigfit.gateway.call import Call
from rigfit.gateway.failures import Failure
from rigfit.gateway.gateway import Gateway
from rigfit.gateway.reply import ClientReply
from rigfit.gateway.routes.passthrough import pass_socket, refuse_on_socket
from rigfit.gateway.routing import Route
from rigfit.gateway.websockets import Opening, Tunnel, offered_protocols

_NAMING_SECONDS = 30
_NO_MODEL = "no model id could be identified: give ?model=, or a model in the first message, a session.update"


async def _realtime(gateway: Gateway, request: web.BaseRequest, _: str) -> web.StreamResponse:
    tunnel = Tunnel(request, gateway.config.max_request_bytes)
    name = request.query.get("model", "")
    try:
        name = name or await _name_in_first_message(tunnel, offered_protocols(request)[:1])
        choice = gateway.names.resolve(name)
    except Failure as failure:
        if tunnel.client is None:
            raise
        return await refuse_on_socket(tunnel.client, failure)
    try:
        call = Call.of(request, Asked(name, False, "query"), "/v1/realtime", b"", ClientReply(request))
        return await pass_socket(gateway, call, choice, tunnel, load=True)
    finally:
        gateway.names.done(choice)


async def _name_in_first_message(tunnel: Tunnel, protocols: list[str]) -> str:
    client = await tunnel.accept(protocols)
    with suppress(TimeoutError, msgspec.DecodeError):
        async with asyncio.timeout(_NAMING_SECONDS):
            message = await client.receive()
        match msgspec.json.decode(message.data) if message.type is WSMsgType.TEXT else None:
            case {"type": "session.update", "model": str(name)}:  # vLLM's form
                tunnel.opening = Opening(message.data, ("model",))
                return name
            case {"type": "session.update", "session": {"model": str(name)}}:  # OpenAI's
                tunnel.opening = Opening(message.data, ("session", "model"))
                return name
    raise Failure(404, _NO_MODEL)


ROUTES = (Route("GET", "/v1/realtime", _realtime, Access.MODEL),)
