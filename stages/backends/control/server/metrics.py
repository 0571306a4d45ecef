"""Prometheus metrics, and the page that shows them."""

from collections import Counter as Tally
from collections.abc import Callable, Iterable
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, make_wsgi_app
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from refit.protos import control_pb2 as pb
from refit.stages.backends.control.server.database import Database
from refit.stages.backends.control.server.handlers import get_status


class ServerMetrics(Collector):
    """Counters of calls, and gauges that `measure` reads from the database at each scrape."""

    def __init__(self, measure: Callable[[], Iterable[GaugeMetricFamily]]) -> None:
        self._measure = measure
        self.registry = registry = CollectorRegistry()
        self.calls = Counter("refit_calls", "Finished calls.", ["method", "code"], registry=registry)
        self.seconds = Histogram("refit_call_seconds", "Time to answer a unary call.", ["method"], registry=registry)
        self.unauthenticated = Counter(
            "refit_unauthenticated_calls", "Calls without the right token.", registry=registry
        )
        self.watchers = Gauge("refit_watchers", "Open watch streams.", registry=registry)
        registry.register(self)

    def collect(self) -> Iterable[GaugeMetricFamily]:
        return self._measure()


def gauges(db: Database) -> list[GaugeMetricFamily]:
    newest = GaugeMetricFamily("refit_newest_number", "Log number of the newest version.", labels=["run"])
    leases = GaugeMetricFamily("refit_leases", "Live read leases.", labels=["run"])
    states = GaugeMetricFamily("refit_generators", "Generators by state.", labels=["run", "state"])
    each = ["run", "generator"]
    lag = GaugeMetricFamily("refit_generator_lag_versions", "Versions behind the newest.", labels=each)
    pause = GaugeMetricFamily("refit_generator_pause_seconds", "Pause of the last install.", labels=each)
    failing = GaugeMetricFamily("refit_generator_failing", "1 if the last attempt to install failed.", labels=each)
    for [run] in db.all("SELECT run FROM workers UNION SELECT run FROM versions"):
        status = get_status(db, pb.Run(run=run))
        if status.HasField("newest"):
            newest.add_metric([run], status.newest.number)
        leases.add_metric([run], db.one("SELECT count(*) FROM leases WHERE run = ? AND expires > ?", run, db.now)[0])
        tally = Tally[int](generator.state for generator in status.generators)
        for name, state in pb.WorkerState.items()[1:]:
            states.add_metric([run, name.removeprefix("WORKER_STATE_").lower()], tally[state])
        for generator in status.generators:
            labels, standing = [run, generator.name], generator.standing
            if generator.state == pb.WORKER_STATE_CLOSED:
                continue
            failing.add_metric(labels, bool(standing.error))
            if standing.HasField("number"):
                lag.add_metric(labels, max(0, status.newest.number - standing.number))
            if standing.HasField("pause_seconds"):
                pause.add_metric(labels, standing.pause_seconds)
    return [newest, leases, states, lag, pause, failing]


def guarded_page(metrics: ServerMetrics, admits: Callable[[str], bool]) -> WSGIApplication:
    """Shows `metrics` to requests whose Authorization header `admits` accepts."""
    expose = make_wsgi_app(metrics.registry)

    def application(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if admits(environ.get("HTTP_AUTHORIZATION", "")):
            return expose(environ, start_response)
        start_response("401 Unauthorized", [("WWW-Authenticate", "Bearer")])
        return [b""]

    return application
