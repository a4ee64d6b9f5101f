"""The WSGI app: its routes, and the one handler that turns errors into responses."""

import logging
import os
from os import PathLike
from typing import Any

import falcon

from lensport.bundle.folder import open_bundle
from lensport.errors import InvalidRequest, LensportError, ReaderLeft, Unauthorized, Unavailable, brief
from lensport.outputs.ndjson import error_line
from lensport.server.access import Access
from lensport.server.admission import Admission
from lensport.server.analyze import NDJSON, Analyze, as_lensport_error
from lensport.server.bodies import BodyReader
from lensport.server.metrics import Metrics
from lensport.server.options import read_settings
from lensport.server.settings import Settings
from lensport.server.status import Status
from lensport.server.vectors import VectorRoutes
from lensport.service.service import EngineOptions, start_service
from lensport_schemas import routes

_SECONDS_FOR_LAST_LINES = 3

log = logging.getLogger("lensport")


class App(falcon.App[falcon.Request, falcon.Response]):
    def __init__(self, source: str | PathLike[str], settings: Settings) -> None:
        self.settings, self.access = settings, Access(settings.bearer_token())
        bundle = open_bundle(source, revision=settings.revision, digest=settings.digest)
        options = EngineOptions(**{name: getattr(settings, name) for name in EngineOptions.__dataclass_fields__})
        self.service = service = start_service(bundle, settings, options)
        for warning in service.warnings:
            log.warning("Warning: %s", warning)
        self.admission = Admission(settings.max_running, settings.max_waiting)
        metrics = Metrics(service.engine, self.admission, self.access.check)
        cors: Any = falcon.CORSMiddleware(allow_origins=settings.cors_origin, expose_headers="Retry-After")
        super().__init__(middleware=[metrics, cors] if settings.cors_origin else [metrics])
        status = Status(service, settings, self.admission, self.access.required)
        bodies = BodyReader(settings)
        analyze = Analyze(service, settings, self.access, self.admission, bodies, metrics)
        vectors = VectorRoutes(service, self.access, self.admission, bodies)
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

    def _refuse(self, request: falcon.Request, response: falcon.Response, error: Exception, _params: Any) -> None:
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
        response.content_type, response.data = NDJSON, error_line(failure)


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
