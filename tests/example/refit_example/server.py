"""A toy object server on loopback, which keeps everything in memory: `python -m refit_example.server PORT`."""

import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, port: int = 0) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects = {"/newest": b"-1"}
        self.changed = threading.Condition()


class _Handler(BaseHTTPRequestHandler):
    server: Server

    def do_PUT(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        with self.server.changed:
            self.server.objects[self.path] = body
            self.server.changed.notify_all()
        self._reply(201)

    def do_GET(self) -> None:
        objects = self.server.objects
        if self.path not in objects:
            self._reply(404)
        elif "After" in self.headers:
            after, seconds = int(self.headers["After"]), float(self.headers["Seconds"])
            with self.server.changed:
                self.server.changed.wait_for(lambda: int(objects[self.path]) > after, seconds)
            self._reply(200, objects[self.path])
        else:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            body = objects[self.path][first : last + 1]
            self._reply(206 if body else 416, body)

    def _reply(self, status: int, body: bytes = b"") -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


if __name__ == "__main__":
    Server(int(sys.argv[1])).serve_forever()
