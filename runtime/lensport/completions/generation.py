"""Run a plan's choices through the engine, several at a time, and yield their deltas as they come."""

import threading
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

from lensport.completions.choice import Choice
from lensport.completions.plan import Delta, Plan
from lensport.engine.job import Job
from lensport.engine.request import RequestOutput
from lensport.monitoring.monitor import Monitor
from lensport.service.service import Service


@dataclass(slots=True)
class Counts:
    """A prompt's tokens count once, however many choices it has."""

    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0
    alerts: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class _Running:
    choice: Choice
    job: Job
    results: Iterator[RequestOutput | None]


class Generation:
    """The work on one request. `has_room(count)` says whether `count` of its choices may run at once."""

    def __init__(
        self,
        service: Service,
        monitor: Monitor | None,
        plan: Plan,
        *,
        has_room: Callable[[int], bool],
        reader_left: Callable[[], bool],
    ) -> None:
        self.counts = Counts(sum(len(prompt.request.token_ids) for prompt in plan.prompts))
        self._service = service
        self._monitor = monitor
        self._plan = plan
        self._has_room = has_room
        self._reader_left = reader_left
        self._running: list[_Running] = []
        self._started = 0
        self._changed = threading.Event()

    def deltas(self, patience: float | None = None) -> Generator[Delta | None, None, None]:
        """Yields None after each `patience` seconds of silence, and raises the error of any choice that fails.

        The engine may well be busy during a silence, with a long prompt or with a tool call that is held back.
        """
        self._start_choices()
        last_yield = time.monotonic()
        while self._running:
            self._changed.clear()
            progress = [delta for each in list(self._running) if (delta := self._advance(each)) is not None]
            self._start_choices()
            ready = [delta for delta in progress if not delta.is_empty]
            time_left = None if patience is None else patience - (time.monotonic() - last_yield)
            if ready:
                yield from ready
                last_yield = time.monotonic()
            elif time_left is not None and time_left <= 0:
                yield None
                last_yield = time.monotonic()
            elif not progress:
                self._changed.wait(time_left)

    def close(self) -> None:
        """Stop the choices that are still running."""
        for each in list(self._running):
            self._retire(each)

    def _start_choices(self) -> None:
        engine = self._service.engine
        while self._started < self._plan.choices and self._has_room(len(self._running) + 1):
            choice = Choice(self._plan, self._started, self._service.bundle.prompter, self._monitor)
            job = engine.job_for(choice.request, self._reader_left)
            job.wake_reader = self._changed.set
            engine.start(job)
            self._running.append(_Running(choice, job, job.results(patience=0)))
            self._started += 1

    def _advance(self, running: _Running) -> Delta | None:
        """Take a choice's next output, if one is ready."""
        try:
            output = next(running.results)
        except StopIteration:
            delta = running.choice.finish(running.job.finish_reason or "length")
        else:
            if output is None:
                return None
            delta = running.choice.read(output)
        self.counts.alerts += len(delta.alerts)
        if delta.finish_reason is not None:
            self._retire(running)
        return delta

    def _retire(self, running: _Running) -> None:
        self._running.remove(running)
        running.job.cancel()
        running.choice.close()
        self.counts.completion_tokens += running.choice.generated
        if running.choice.index % self._plan.n == 0:
            self.counts.cached_tokens += running.job.cached_tokens
