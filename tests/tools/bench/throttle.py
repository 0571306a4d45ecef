"""A slow link on loopback: a TCP relay whose connections share one rate in each direction."""

import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_READ_BYTES = 32 << 10
_BURST_S = 0.002  # what an idle link saves up, which also makes good a sleep that overran


class _Direction:
    def __init__(self, bits_per_second: float) -> None:
        self._rate, self._free_at, self._lock = bits_per_second / 8, 0.0, threading.Lock()

    def relay(self, source: socket.socket, target: socket.socket) -> None:
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(_READ_BYTES):
                with self._lock:
                    due = self._free_at = max(self._free_at, time.monotonic() - _BURST_S) + len(data) / self._rate
                time.sleep(max(due - time.monotonic(), 0))
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_WR)


@contextmanager
def throttled(endpoint: str, bits_per_second: float) -> Iterator[str]:
    """An endpoint that leads to `endpoint`, which is on loopback, at that rate."""
    port, up, down = int(endpoint.rpartition(":")[2]), _Direction(bits_per_second), _Direction(bits_per_second)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection(("127.0.0.1", port)) as server:
                threading.Thread(target=up.relay, args=(self.request, server), daemon=True).start()
                down.relay(server, self.request)

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 64

    with Server(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{relay.server_address[1]}"
        finally:
            relay.shutdown()
