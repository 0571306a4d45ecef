"""The HTTP port of `refit follow`: probes for a load balancer or Kubernetes."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from refit.pipeline.errors import ConfigError

Page = Callable[[], tuple[int, str]]  # gives a status and a text


def probe(problem: Callable[[], str | None], otherwise: str) -> Page:
    """A page that answers 503 with the problem, if there is one."""
    return lambda: (503, f"{found}\n") if (found := problem()) else (200, f"{otherwise}\n")


@contextmanager
def serving_pages(address: str, pages: Mapping[str, Page]) -> Iterator[str]:
    """Answer GET for each path in `pages` on HOST:PORT (a bare port is on loopback). Yields the root's URL."""

    def missing() -> tuple[int, str]:
        return 404, f"The pages are {', '.join(pages)}.\n"

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status, text = pages.get(self.path.partition("?")[0], missing)()
            body = text.encode()
            self.send_response(status)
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
            yield f"http://{host}:{server.server_port}"
        finally:
            server.shutdown()
