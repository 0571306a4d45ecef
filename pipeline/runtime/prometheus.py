"""Prometheus metrics of one publisher or generator, and the HTTP server for these and all our other pages."""

import socket
import threading
from socketserver import ThreadingMixIn
from ssl import SSLContext
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import WSGIApplication

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, make_wsgi_app

from refit.pipeline.addresses import LOOPBACK, Address
from refit.pipeline.errors import ConfigError
from refit.pipeline.runtime.report import InstallReport, PublishReport

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Exporter:
    """Counts always, and listens only if `address` is given. An activity is publish, install, snapshot or cleanup."""

    def __init__(self, address: str | None = None) -> None:
        self.registry = CollectorRegistry()
        each: dict[str, Any] = {"namespace": "refit", "labelnames": ["activity"], "registry": self.registry}
        timed = {**each, "buckets": _SECONDS}
        self._seconds = Histogram("duration_seconds", "Time of each activity that succeeded.", **timed)
        self._blocked = Histogram("blocked_seconds", "The trainer's wait in stage, or the engine's pause.", **timed)
        self._wire = Counter("wire_bytes", "Bytes written or read; for cleanup, deleted.", **each)
        self._changed = Counter("changed_bytes", "Bytes of the elements that changed.", **each)
        self._errors = Counter("errors", "Failures.", **each)
        self._last = Gauge("last_success_timestamp_seconds", "Unix time of the last one.", **each)
        self._lag = Gauge("lag_versions", "Versions behind the one to serve.", **each)
        self._server = None if address is None else PageServer("metrics_address", address, make_wsgi_app(self.registry))

    def report(self, report: PublishReport | InstallReport) -> None:
        if isinstance(report, PublishReport):
            activity, blocked_s = "publish", report.stage_seconds
        else:
            activity, blocked_s = "install", report.pause_seconds
        self.done(activity, report.seconds, report.wire_bytes)
        self._changed.labels(activity).inc(report.changed_bytes)
        self._blocked.labels(activity).observe(blocked_s)

    def done(self, activity: str, seconds: float, wire_bytes: int) -> None:
        self._seconds.labels(activity).observe(seconds)
        self._wire.labels(activity).inc(wire_bytes)
        self._errors.labels(activity)  # a series that starts at 0 shows its first failure as a rise
        self._last.labels(activity).set_to_current_time()

    def failed(self, activity: str) -> None:
        self._errors.labels(activity).inc()

    def lag(self, versions: int) -> None:
        self._lag.labels("install").set(versions)

    def close(self) -> None:
        server, self._server = self._server, None
        if server:
            server.close()


class _Quiet(WSGIRequestHandler):
    timeout = 10

    def log_message(self, *_: object) -> None:
        """Scrapes and probes come every few seconds."""


class PageServer(ThreadingMixIn, WSGIServer):
    """Serves a WSGI application until `close`. `address` is HOST:PORT, or a port on loopback; `key` is its setting."""

    daemon_threads = True

    def __init__(self, key: str, address: object, application: WSGIApplication, tls: SSLContext | None = None) -> None:
        port = str(address).removeprefix(":")
        listening = Address.parse(f"{LOOPBACK}:{port}" if port.isdigit() else address, key)
        self.address_family = socket.AF_INET6 if ":" in listening.host else socket.AF_INET
        try:
            super().__init__(listening, _Quiet)
        except OSError as error:
            raise ConfigError(f"Cannot listen on {key}={address}: {error}. Give a free HOST:PORT.") from None
        if tls:  # each handshake is left to its request's thread
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.address = str(Address(listening.host, self.server_port))
        self.set_app(application)
        threading.Thread(target=self.serve_forever, args=(0.1,), name="refit-pages", daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()
