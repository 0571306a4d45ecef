"""Prometheus metrics of one publisher or generator, served by its own process at `metrics_address`."""

from urllib.parse import urlsplit
from wsgiref.simple_server import WSGIServer

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, start_http_server

from refit.pipeline.errors import ConfigError
from refit.pipeline.runtime.report import InstallReport, PublishReport, Report

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Exporter:
    """Counts always, and listens only if `address` is given. An activity is publish, install, snapshot or cleanup."""

    def __init__(self, address: str | None = None) -> None:
        self.registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str) -> Counter:
            return Counter(f"refit_{name}", meaning, ["activity"], registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"refit_{name}", meaning, ["activity"], registry=registry, buckets=_SECONDS)

        self._seconds = histogram("duration_seconds", "Time of each activity that succeeded.")
        self._blocked = histogram("blocked_seconds", "How long the trainer waited in stage, or the engine was paused.")
        self._wire = counter("wire_bytes", "Bytes written or read; for cleanup, deleted.")
        self._changed = counter("changed_bytes", "Bytes of the elements that changed.")
        self._errors = counter("errors", "Failures.")
        self._last = Gauge("refit_last_success_seconds", "Unix time of the last one.", ["activity"], registry=registry)
        self._lag = Gauge("refit_lag_versions", "Versions behind the one to serve.", ["activity"], registry=registry)
        self._server = None if address is None else _listen(address, registry)

    def report(self, report: Report, pause_seconds: float | None = None) -> None:
        """Count a publish or an install. `pause_seconds` replaces the report's, where a client feels a longer pause."""
        activity = "publish" if isinstance(report, PublishReport) else "install"
        self.done(activity, report.seconds, report.wire_bytes)
        self._changed.labels(activity).inc(report.changed_bytes)
        if isinstance(report, PublishReport):
            self._blocked.labels(activity).observe(report.stage_seconds)
        elif isinstance(report, InstallReport):
            self._blocked.labels(activity).observe(report.pause_seconds if pause_seconds is None else pause_seconds)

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
            server.shutdown()
            server.server_close()


def _listen(address: str, registry: CollectorRegistry) -> WSGIServer:
    try:
        parts = urlsplit(f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError("it must be HOST:PORT, such as 127.0.0.1:9400")
        return start_http_server(parts.port, parts.hostname, registry)[0]
    except (ValueError, OSError) as error:
        raise ConfigError(f"metrics_address: cannot listen on {address}: {error}.") from None
