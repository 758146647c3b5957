"""A real nginx in front of a port."""

import socket
import subprocess
import time
from contextlib import contextmanager, suppress

from tests.support.gateway import PATIENCE_SECONDS, free_port
from tests.support.outside import program

_CONFIG = """
daemon off; master_process off; pid {folder}/nginx.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
    access_log off; client_max_body_size 0; client_body_buffer_size 1m; keepalive_requests 100000000;
    {temporary}
    upstream behind {{ server 127.0.0.1:{behind}; keepalive 64; keepalive_requests 100000000; }}
    server {{
        listen 127.0.0.1:{port};
        location {prefix} {{
            proxy_pass http://behind/; proxy_http_version 1.1; proxy_buffering off;
            proxy_set_header Connection ""; proxy_set_header Host $http_host;
        }}
    }}
}}
"""


def wait_for_port(port, process):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.01)
    raise AssertionError(f"{process.args[0]} does not listen on {port}")


@contextmanager
def nginx(folder, behind, prefix="/"):
    """Gives its URL and its one process."""
    port, file = free_port(), folder / "nginx.conf"
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temporary = " ".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
    file.write_text(_CONFIG.format(folder=folder, temporary=temporary, behind=behind, port=port, prefix=prefix))
    with subprocess.Popen([program("nginx"), "-e", "stderr", "-c", file]) as process:
        try:
            wait_for_port(port, process)
            yield f"http://127.0.0.1:{port}{prefix.rstrip('/')}", process
        finally:
            process.terminate()
