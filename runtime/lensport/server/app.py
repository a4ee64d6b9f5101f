"""The WSGI app: its routes, and the one handler that turns errors into responses."""

import logging
import os
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any

import falcon

from lensport.bundle.folder import open_bundle
from lensport.completions.responses import error_body
from lensport.concepts.file import ConceptEntry, read_concepts
from lensport.errors import InvalidRequest, LensportError, ReaderLeft, Unauthorized, Unavailable, brief
from lensport.monitoring.monitor import Monitor
from lensport.outputs.ndjson import error_line
from lensport.server.access import Access
from lensport.server.admission import Admission
from lensport.server.alerts import AlertRoutes
from lensport.server.analyze import NDJSON, Analyze
from lensport.server.bodies import BodyReader
from lensport.server.completions import CompletionRoutes, is_openai_path
from lensport.server.metrics import Metrics
from lensport.server.options import read_settings
from lensport.server.settings import Settings
from lensport.server.status import Status
from lensport.server.streams import as_lensport_error
from lensport.server.vectors import VectorRoutes
from lensport.service.names import lens_index
from lensport.service.service import EngineOptions, start_service
from lensport_schemas import routes

_SECONDS_FOR_LAST_LINES = 3

log = logging.getLogger("lensport")


class App(falcon.App[falcon.Request, falcon.Response]):
    """The server as a WSGI app. Making one opens the bundle, starts the engine and prepares any monitor."""

    def __init__(self, source: str | PathLike[str], settings: Settings) -> None:
        self.settings = settings
        self.access = Access(settings.bearer_token())
        # Read before the model loads, so that a mistake in it is reported at once.
        concepts = [] if settings.monitor is None else read_concepts(Path(settings.monitor))
        bundle = open_bundle(source, revision=settings.revision, digest=settings.digest)
        options = EngineOptions(**{name: getattr(settings, name) for name in EngineOptions.__dataclass_fields__})
        self.service = service = start_service(bundle, settings, options)
        for warning in service.warnings:
            log.warning("Warning: %s", warning)
        self.monitor = self._start_monitor(concepts) if concepts else None
        self.admission = Admission(settings.max_running, settings.max_waiting)
        metrics = Metrics(service.engine, self.admission, self.monitor, self.access.check)
        cors: Any = falcon.CORSMiddleware(allow_origins=settings.cors_origin, expose_headers="Retry-After")
        super().__init__(middleware=[metrics, cors] if settings.cors_origin else [metrics])
        status = Status(service, settings, self.admission, self.access.required)
        bodies = BodyReader(settings)
        analyze = Analyze(service, settings, self.access, self.admission, bodies, metrics)
        vectors = VectorRoutes(service, self.access, self.admission, bodies)
        openai = CompletionRoutes(service, settings, self.access, self.admission, bodies, metrics, self.monitor)
        alerts = AlertRoutes(self.access, self.monitor)
        self.add_route("/", status, suffix="viewer")
        self.add_route("/viewer/{name}", status, suffix="module")
        self.add_route(routes.HEALTH, status, suffix="health")
        self.add_route(routes.MANIFEST, status, suffix="manifest")
        self.add_route(routes.ANALYZE, analyze)
        self.add_route(routes.TOKENIZE, analyze, suffix="tokenize")
        self.add_route(routes.TRANSCRIPT, analyze, suffix="transcript")
        self.add_route(routes.ACTIVATIONS, vectors, suffix="activations")
        self.add_route(routes.DECOMPOSE, vectors, suffix="decompose")
        self.add_route(routes.ATTRIBUTE, vectors, suffix="attribute")
        self.add_route(routes.DIRECTION, vectors, suffix="direction")
        self.add_route(routes.ALERTS, alerts)
        self.add_route(routes.ALERTS + "/{number:int}", alerts, suffix="one")
        self.add_route(routes.MODELS, openai, suffix="models")
        self.add_route(routes.MODELS + "/{model:path}", openai, suffix="model")
        self.add_route(routes.CHAT_COMPLETIONS, openai, suffix="chat")
        self.add_route(routes.COMPLETIONS, openai, suffix="text")
        self.add_route("/openapi.json", status, suffix="openapi")
        self.add_route("/metrics", metrics)
        self.add_error_handler(Exception, self._refuse)
        self.add_error_handler(falcon.HTTPError, self._refuse)

    def close(self, grace: float = 0) -> None:
        """Admit no more, give open streams `grace` seconds, and end those left with an error line."""
        self.admission.drain(grace)
        still_open = self.admission.taken
        self.service.engine.close(Unavailable("the server is shutting down"))
        if still_open:
            log.warning("streams are still open after %g s (drain_timeout); ending them", grace)
        self.admission.drain(_SECONDS_FOR_LAST_LINES)

    def _start_monitor(self, concepts: list[ConceptEntry]) -> Monitor:
        settings = self.settings
        with ExitStack() as on_failure:
            on_failure.callback(self.service.engine.close)
            lens = lens_index(self.service.bundle, settings.monitor_lens)
            try:
                monitor = Monitor(
                    self.service, concepts, lens=lens, keep=settings.keep_alerts, prefix_cache=settings.prefix_cache
                )
            except InvalidRequest as error:
                raise InvalidRequest(f"{settings.monitor}, {error}") from error
            on_failure.pop_all()
        return monitor

    def _refuse(self, request: falcon.Request, response: falcon.Response, error: Exception, _params: Any) -> None:
        """Answer any error with one `error` line, and the status and headers that belong to it."""
        if isinstance(error, falcon.HTTPError):
            failure: LensportError = InvalidRequest(f"{error.title}: {request.method[:16]} {brief(request.path)}")
            response.status = error.status
            response.set_headers(error.headers or {})
        else:
            failure = as_lensport_error(error)
            response.status = 200 if self.settings.errors_as_200 and request.path == routes.ANALYZE else failure.status
        if failure.fault == "transient":
            response.retry_after = "1"
        if isinstance(failure, Unauthorized):
            response.set_header("WWW-Authenticate", "Bearer")
        request.context.outcome = "disconnected" if isinstance(failure, ReaderLeft) else failure.code
        response.content_type, response.data = refusal_at(request.path, failure)
        if is_openai_path(request.path) and failure.fault != "transient":
            # OpenAI's clients would otherwise try again after any status from 500 up.
            response.set_header("X-Should-Retry", "false")


def refusal_at(path: str, error: LensportError) -> tuple[str, bytes]:
    """The content type and the body of an error, in the form that the clients of this path expect."""
    return (falcon.MEDIA_JSON, error_body(error)) if is_openai_path(path) else (NDJSON, error_line(error))


def create_app(bundle: str | PathLike[str] | None = None, **options: Any) -> App:
    """Make a WSGI app that serves a bundle, for a WSGI server of your own.

    Run it in one process, with more threads than `max_running + max_waiting`. Its `close()` stops it.

    Args:
        bundle: A bundle's folder, or `owner/repo@revision` on the Hub. By default, the variable `LENSPORT_BUNDLE`.
        **options: The options of `lensport serve`, with underscores for hyphens, such as `max_running=4`. Any that is
            left out comes from its variable, such as `LENSPORT_MAX_RUNNING`, or else has its default.
    """
    source = bundle or os.environ.get("LENSPORT_BUNDLE")
    if not source:
        raise LensportError("no bundle was given, and LENSPORT_BUNDLE is not set")
    return App(source, read_settings(**options))
