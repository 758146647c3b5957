"""A stand-in engine that costs almost nothing, so that a proxy in front of it is what gets measured.

python benchmarks/quick_engine.py PORT. A streamed request gets `max_tokens` chunks, `pace` seconds apart.
"""

import asyncio
import json
import sys

import httptools
import uvloop

_USAGE = {"prompt_tokens": 12, "completion_tokens": 9, "total_tokens": 21}
_COMMON = {"id": "chatcmpl-0123456789abcdef", "created": 1767225600, "model": "m"}
_MESSAGE = {"index": 0, "message": {"role": "assistant", "content": "Paris."}, "finish_reason": "stop"}
_BODY = json.dumps(_COMMON | {"object": "chat.completion", "choices": [_MESSAGE], "usage": _USAGE}).encode()
_REPLY = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (len(_BODY), _BODY)
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


def _chunk(data: str) -> bytes:
    event = f"data: {data}\n\n".encode()
    return b"%x\r\n%b\r\n" % (len(event), event)


_DELTA = {"index": 0, "delta": {"content": " word"}, "finish_reason": None}
_TOKEN = _chunk(json.dumps(_COMMON | {"object": "chat.completion.chunk", "choices": [_DELTA]}))
_END = _chunk(json.dumps(_COMMON | {"choices": [], "usage": _USAGE})) + _chunk("[DONE]") + b"0\r\n\r\n"


class Conversation(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.parser, self.first = transport, httptools.HttpRequestParser(self), b""

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_body(self, body):
        self.first = self.first or body

    def on_message_complete(self):
        first, self.first = self.first, b""
        if b'"stream"' not in first[:200]:
            return self.transport.write(_REPLY)
        request = json.loads(first)
        self.transport.write(_STREAM_HEAD)
        return self.stream(request["max_tokens"], request["pace"])

    def stream(self, left, pace):
        if not self.transport.is_closing():
            self.transport.write(_TOKEN if left else _END)
            if left:
                asyncio.get_running_loop().call_later(pace, self.stream, left - 1, pace)


async def main(port: int) -> None:
    server = await asyncio.get_running_loop().create_server(Conversation, "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1])))
