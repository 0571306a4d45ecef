"""A readiness probe for a load balancer or Kubernetes."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from refit.pipeline.errors import ConfigError


@contextmanager
def readiness(address: str, unready: Callable[[], str | None]) -> Iterator[str]:
    """Answer GET /ready on HOST:PORT (a bare port is on loopback) with 200, or 503 and the reason. Yields its URL."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            found = self.path.partition("?")[0] == "/ready"
            reason = unready() if found else "The probe is /ready."
            body = f"{reason or 'ready'}\n".encode()
            self.send_response(404 if not found else 503 if reason else 200)
            self.send_header("Content-Type", "text/plain; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            """Probes come every few seconds."""

    host, _, port = str(address).rpartition(":")
    host = host or "127.0.0.1"
    try:
        server = ThreadingHTTPServer((host, int(port)), Handler)
    except (OSError, ValueError, OverflowError) as error:
        raise ConfigError(f"Cannot listen on ready_address={address}: {error}. Give a free HOST:PORT.") from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), name="refit-probe", daemon=True).start()
        try:
            yield f"http://{host}:{server.server_port}/ready"
        finally:
            server.shutdown()
