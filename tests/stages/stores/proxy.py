"""An HTTP proxy in front of a test's own S3 server, which records requests and spoils chosen ones."""

import socket
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Fault:
    pattern: str  # a glob on "METHOD /path?query"
    how: str  # "503 SlowDown" or the like; "lose" the answer; "cut" its body; "hang"; "reset"; or "page" a listing by 2
    times: int


class Proxy(ThreadingHTTPServer):
    """`rewrite` may change a request's headers, whose names are in lower case."""

    def __init__(self, upstream: str, rewrite: Callable[[dict[str, str]], object] = lambda headers: None) -> None:
        self.rewrite = rewrite
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = upstream.removeprefix("http://")
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.requests: list[str] = []
        self.faults: list[Fault] = []
        self.lock, self.closed = threading.Lock(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def spoil(self, pattern: str, how: str, times: int = 1000) -> None:
        self.faults.append(Fault(pattern, how, times))

    def count(self, pattern: str) -> int:
        return sum(fnmatchcase(request, pattern) for request in self.requests)

    def close(self) -> None:
        self.closed.set()
        self.shutdown()
        self.server_close()

    def fault_for(self, request: str) -> str:
        with self.lock:
            self.requests.append(request)
            for fault in self.faults:
                if fault.times and fnmatchcase(request, fault.pattern):
                    fault.times -= 1
                    return fault.how
        return ""


class _Handler(BaseHTTPRequestHandler):
    def relay(self) -> None:
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        how = self.server.fault_for(f"{self.command} {self.path}")
        if how == "hang":
            self.server.closed.wait(60)
        elif how == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            socket.close(self.connection.detach())
        elif how[:1].isdigit():
            status, code = how.split()
            body = f"<Error><Code>{code}</Code><Message>spoiled</Message></Error>".encode()
            self.answer(int(status), [("Content-Length", str(len(body)))], body)
        else:
            upstream = HTTPConnection(self.server.upstream, timeout=60)
            self.server.rewrite(headers := {name.lower(): value for name, value in self.headers.items()})
            upstream.request(self.command, self.path + "&max-keys=2" * (how == "page"), sent, headers)
            answer = upstream.getresponse()
            body = answer.read()
            upstream.close()
            if how != "lose":
                self.answer(answer.status, answer.getheaders(), body[: len(body) // 2] if how == "cut" else body)

    def answer(self, status: int, headers: list[tuple[str, str]], body: bytes) -> None:
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_) -> None: ...

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay
