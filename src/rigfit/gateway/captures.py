"""The latest requests and replies, whole, for looking at what a client really sent.

They are kept as they passed, by reference: compressing each one would cost more than serving it.
"""

import zlib
from collections import deque
from itertools import takewhile
from typing import Any

from rigfit.config import mask
from rigfit.gateway.call import Call, RawHeaders
from rigfit.memory import MIB

_SECRET_WORDS = ("authorization", "cookie", "api-key", "apikey", "token", "secret", "fleet-key")
_BOOKKEEPING_BYTES = 3072  # a Call with the headers of both directions
_MAX_INFLATED_BYTES = 16 * MIB


class Captures:
    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self._calls: deque[Call] = deque()
        self._bytes = 0

    def add(self, call: Call) -> None:
        """The oldest make room. A call that leaves lets go of its bodies, whoever else still holds it."""
        if not call.kept_whole:
            call.kept = bytearray()
        size = _size(call)
        if size > self.limit_bytes:
            _empty(call)
        else:
            call.captured = True
            self._calls.append(call)
            self._bytes += size
        while self._calls and self._bytes > self.limit_bytes:
            oldest = self._calls.popleft()
            self._bytes -= _size(oldest)
            _empty(oldest)

    def since(self, serial: int) -> list[Call]:
        return list(takewhile(lambda call: call.serial >= serial, reversed(self._calls)))

    def by_activity_id(self) -> dict[int, Call]:
        return {call.activity_id: call for call in self._calls}


def _size(call: Call) -> int:
    return len(call.body) + len(call.kept) + _BOOKKEEPING_BYTES


def _empty(call: Call) -> None:
    call.captured, call.body, call.kept = False, b"", bytearray()


def describe(call: Call, secrets: frozenset[str]) -> dict[str, Any]:
    """The JSON encoder turns the bodies into base64."""
    return {
        "id": call.activity_id,
        "req_path": call.path,
        "req_headers": shown_headers(call.headers, secrets),
        "req_body": _masked(call.body, secrets),
        "resp_headers": shown_headers(call.reply_headers, secrets),
        "resp_body": _masked(inflated(bytes(call.kept), call.reply_header(b"content-encoding")), secrets),
    }


def shown_headers(headers: RawHeaders, secrets: frozenset[str]) -> dict[str, str]:
    shown = {}
    for raw_name, value in headers:
        name = raw_name.decode(errors="replace").lower()
        secret = any(word in name for word in _SECRET_WORDS)
        shown[name.title()] = "[REDACTED]" if secret else mask(value.decode(errors="replace"), secrets)
    return shown


def inflated(body: bytes, encoding: str) -> bytes:
    """As much as can be read, up to a limit."""
    if encoding.lower() not in ("gzip", "deflate"):
        return body
    for framing in (zlib.MAX_WBITS | 32, -zlib.MAX_WBITS):  # gzip or zlib, then the bare deflate of some servers
        try:
            return zlib.decompressobj(framing).decompress(body, _MAX_INFLATED_BYTES)
        except zlib.error:
            continue
    return b""


def _masked(body: bytes, secrets: frozenset[str]) -> bytes:
    if not any(secret.encode(errors="surrogateescape") in body for secret in secrets):
        return body
    return mask(body.decode(errors="surrogateescape"), secrets).encode(errors="surrogateescape")
