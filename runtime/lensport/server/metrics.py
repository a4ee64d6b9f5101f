"""One log line for each request, and Prometheus metrics. Neither ever holds a request's text."""

import json
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict

import falcon
import prometheus_client
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from lensport.engine.engine import Engine
from lensport.monitoring.monitor import Monitor
from lensport.server.admission import Admission

log = logging.getLogger("lensport")
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    """Falcon middleware, and the `/metrics` resource. A stream is recorded when it closes, by `finish`."""

    def __init__(
        self,
        engine: Engine,
        admission: Admission,
        monitor: Monitor | None,
        check_access: Callable[[falcon.Request], None],
    ) -> None:
        self._check_access = check_access
        self._registry = registry = prometheus_client.CollectorRegistry()
        prometheus_client.ProcessCollector(registry=registry)
        registry.register(_EngineCounts(engine))
        if monitor is not None:
            registry.register(_AlertCounts(monitor))
        labels = ("route", "status", "outcome")
        self._requests = prometheus_client.Counter("lensport_requests", "Finished requests.", labels, registry=registry)
        self._seconds = prometheus_client.Histogram(
            "lensport_request_seconds",
            "Time to a response's end.",
            ["route"],
            buckets=_SECONDS,
            registry=registry,
        )
        for name, text, read in (
            ("running", "Jobs in the engine's batch.", lambda: engine.running),
            ("waiting", "Jobs waiting for a place in it.", lambda: engine.waiting),
            ("admitted", "Admission permits held by open requests.", lambda: admission.taken),
        ):
            prometheus_client.Gauge(f"lensport_{name}", text, registry=registry).set_function(read)

    def process_request(self, request: falcon.Request, _response: falcon.Response) -> None:
        request.context.started = time.monotonic()

    def process_response(
        self, request: falcon.Request, response: falcon.Response, _resource: object, _ok: bool
    ) -> None:
        if response.stream is None:
            self.finish(request, response.status_code, request.context.get("outcome") or "ok")

    def finish(self, request: falcon.Request, status: int, outcome: str, **counts: int) -> None:
        """Count a request and log it, with `counts` and those that its route has left in its context."""
        if "counts" in request.context:
            counts |= asdict(request.context.counts)
        seconds = time.monotonic() - request.context.started
        route = request.uri_template or "other"
        self._requests.labels(route, status, outcome).inc()
        self._seconds.labels(route).observe(seconds)
        entry = {
            "method": request.method[:16],
            "path": request.path[:100],
            "status": status,
            "outcome": outcome,
        }
        log.info("%s", json.dumps(entry | counts | {"seconds": round(seconds, 3), "client": request.remote_addr}))

    def on_get(self, request: falcon.Request, response: falcon.Response) -> None:
        self._check_access(request)
        response.content_type = prometheus_client.CONTENT_TYPE_LATEST
        response.data = prometheus_client.generate_latest(self._registry)


class _AlertCounts(Collector):
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily("lensport_alerts", "Alerts that the monitor has raised.", labels=["concept"])
        for concept, count in self._monitor.history.counts.items():
            family.add_metric([concept], count)
        yield family


class _EngineCounts(Collector):
    """Reads the engine's own counters whenever Prometheus asks."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        engine = self._engine
        counts = self._engine.runner.backend.readout.counts
        yield CounterMetricFamily("lensport_decoder_runs", "Prompt chunks and batched steps.", engine.steps)
        yield CounterMetricFamily("lensport_positions", "Positions read.", engine.positions)
        yield CounterMetricFamily(
            "lensport_cached_tokens", "Prompt tokens from the prefix cache.", engine.cached_tokens
        )
        yield CounterMetricFamily("lensport_screened_rows", "Rows sent through the screen.", counts.screened)
        yield CounterMetricFamily("lensport_redone_rows", "Screened rows that were redone densely.", counts.redone)
