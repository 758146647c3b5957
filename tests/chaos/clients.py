"""Clients that check every answer, and some that behave badly."""

import asyncio
import json

import aiohttp

ROUTE = "/v1/chat/completions"
_LONGEST_SECONDS = 120
_OURS = (429, 499, 500, 502, 503, 504)


def question(model, nonce, **fields):
    return {"model": model, "user": nonce, "messages": [{"role": "user", "content": f"{nonce};"}], **fields}


async def ask(http, model, nonce, tokens, stream):
    """Gives the kind of ending. Anything but a right answer or a clear error is an AssertionError."""
    body = question(model, nonce, max_tokens=tokens, stream=stream)
    async with asyncio.timeout(_LONGEST_SECONDS), http.post(ROUTE, json=body) as response:
        try:
            text = await response.text()
        except aiohttp.ClientPayloadError:
            return "visibly cut"
    if response.status != 200:
        assert response.status in _OURS and model in json.loads(text)["error"]["message"], (response.status, text)
        return f"error {response.status}"
    if stream:
        *events, done = [event.removeprefix("data: ") for event in text.strip().split("\n\n")]
        parts = list(map(json.loads, events))
        assert done == "[DONE]", text
    else:
        parts = [json.loads(text)]
    said = [choice.get("delta") or choice.get("message") or {} for part in parts for choice in part["choices"]]
    assert {(part["id"], part["engine"]) for part in parts} == {(nonce, model)}, (nonce, text)
    assert "".join(each.get("content", "") for each in said) == f"{model} " * tokens, text
    return "right"


async def misbehave(port, model, nonce, chance):
    """Leave in mid-upload, leave in mid-reply, or read nothing of a long reply and then leave."""
    kind = chance.choice(["left while sending", "left while reading", "stalled"])
    body = json.dumps(question(model, nonce, max_tokens=50_000, stream=True, pace=0 if kind == "stalled" else 0.001))
    request = f"POST {ROUTE} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    _, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(request[: chance.randrange(len(request))] if kind == "left while sending" else request)
    await asyncio.sleep(chance.uniform(0, 0.5 if kind == "stalled" else 0.02))
    writer.transport.abort()
    return kind
