"""A backend in this process that sends exactly the bytes a test chooses, and a client that does the same."""

import asyncio
import contextlib
from dataclasses import dataclass, field


@dataclass
class Received:
    method: str
    target: str
    headers: dict
    body: bytes
    head: bytes


@dataclass
class Scripted:
    port: int = 0
    requests: list = field(default_factory=list)
    connections: int = 0  # that carried a request

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"


def plain_reply(body=b"{}", status=200, headers=b"Content-Type: application/json\r\n"):
    return b"HTTP/1.1 %d -\r\n%bContent-Length: %d\r\n\r\n%b" % (status, headers, len(body), body)


STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
STREAM_END = b"0\r\n\r\n"


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


async def read_request(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    first, *lines = head.decode("latin-1").strip().split("\r\n")
    headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    body = await reader.readexactly(int(headers.get("content-length", 0)))
    return Received(*first.split(" ")[:2], headers, body, head)


@contextlib.asynccontextmanager
async def scripted_backend(script=None, *, host="127.0.0.1", tls=None):
    """`script` is the bytes of every reply, or `async (request, reader, writer)`, which may close the writer."""
    backend, tasks = Scripted(), set()

    async def converse(reader, writer):
        used = False
        tasks.add(asyncio.current_task())
        with contextlib.suppress(OSError, EOFError, asyncio.CancelledError), contextlib.closing(writer):
            while not writer.is_closing():
                request = await read_request(reader)
                backend.requests.append(request)
                backend.connections += not used
                used = True
                if callable(script):
                    await script(request, reader, writer)
                else:
                    writer.write(script or plain_reply())

    server = await asyncio.start_server(converse, host, 0, ssl=tls, backlog=2048)
    backend.port = server.sockets[0].getsockname()[1]
    try:
        yield backend
    finally:
        server.close()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks)


async def raw_exchange(port, request):
    """Everything that comes back until the connection closes."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        writer.write(request)
        return await reader.read()
