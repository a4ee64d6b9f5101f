"""OpenAI's routes: `GET /v1/models`, `POST /v1/chat/completions` and `POST /v1/completions`."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import falcon
import msgspec

from lensport.completions.bodies import ModelList, ServedModel
from lensport.completions.fields import BadField
from lensport.completions.generation import Generation
from lensport.completions.plan import Plan
from lensport.completions.requests import CompletionChecker
from lensport.completions.responses import ResponseWriter, error_event
from lensport.errors import brief
from lensport.monitoring.monitor import Monitor
from lensport.server.access import Access
from lensport.server.admission import Admission
from lensport.server.bodies import BodyReader, reader_left_of
from lensport.server.metrics import Metrics
from lensport.server.settings import Settings
from lensport.server.streams import STREAM_HEADERS, Stream
from lensport.service.service import Service

EVENT_STREAM = "text/event-stream; charset=utf-8"


class _UnknownModel(BadField):
    status = 404


def is_openai_path(path: str) -> bool:
    """Whether errors at this path get OpenAI's body. That includes routes of theirs that lensport lacks."""
    return path.startswith("/v1/") and not path.startswith("/v1/lens/")


class CompletionRoutes:
    """They share the token, the admission control and the engine with the lens's routes."""

    def __init__(
        self,
        service: Service,
        settings: Settings,
        access: Access,
        admission: Admission,
        bodies: BodyReader,
        metrics: Metrics,
        monitor: Monitor | None,
    ) -> None:
        self._service = service
        self._heartbeat = settings.heartbeat
        self._access = access
        self._admission = admission
        self._bodies = bodies
        self._metrics = metrics
        self._monitor = monitor
        self._checker = CompletionChecker(service, max_choices=settings.max_choices, max_logprobs=settings.max_logprobs)
        name = service.bundle.manifest.model.repo_id
        self._model = ServedModel(name, "model", int(time.time()), "lensport", service.checker.context)

    def on_get_models(self, request: falcon.Request, response: falcon.Response) -> None:
        self._access.check(request)
        response.data = msgspec.json.encode(ModelList("list", [self._model]))

    def on_get_model(self, request: falcon.Request, response: falcon.Response, model: str) -> None:
        self._access.check(request)
        if model != self._model.id:
            raise _UnknownModel(
                "model", f"no model {brief(model)}; this server has {self._model.id}", "model_not_found"
            )
        response.data = msgspec.json.encode(self._model)

    def on_post_chat(self, request: falcon.Request, response: falcon.Response) -> None:
        self._answer(request, response, self._checker.chat)

    def on_post_text(self, request: falcon.Request, response: falcon.Response) -> None:
        self._answer(request, response, self._checker.completion)

    def _answer(self, request: falcon.Request, response: falcon.Response, check: Callable[[Any], Plan]) -> None:
        self._access.check(request)
        self._service.engine.require_alive()
        with ExitStack() as cleanup:
            permits = cleanup.enter_context(self._admission.acquire())
            plan = self._bodies.process(request, check, admitted=True)
            generation = Generation(
                self._service, self._monitor, plan, has_room=permits.grow_if_idle, reader_left=reader_left_of(request)
            )
            request.context.counts = generation.counts
            cleanup.callback(generation.close)
            writer = ResponseWriter(plan, self._service.bundle)
            if not plan.stream:
                response.data = writer.whole(generation.deltas(), generation.counts)
                return
            events = writer.events(generation.deltas(self._heartbeat), generation.counts)
            response.stream = Stream(events, error_event, partial(self._finish, request, cleanup.pop_all()))
        response.content_type = EVENT_STREAM
        response.set_headers(STREAM_HEADERS)

    def _finish(self, request: falcon.Request, cleanup: ExitStack, outcome: str) -> None:
        left = reader_left_of(request)()
        cleanup.close()
        outcome = "disconnected" if left and outcome != "done" else outcome
        self._metrics.finish(request, 200, outcome)
