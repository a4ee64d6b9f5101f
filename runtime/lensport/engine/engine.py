"""The one thread that owns the sessions and the cache, and decides whose turn it is."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from lensport.backend.loading import Graphs
from lensport.bundle.folder import Bundle
from lensport.engine.job import EngineRequest, Job, ResultChunk
from lensport.engine.runner import Run, Turns
from lensport.errors import LensportError, Unavailable, first_line

_POLL_SECONDS = 0.05
log = logging.getLogger("lensport")


class Engine:
    """Prompt chunks and generation steps take turns, so neither a long prompt nor a slow reader holds anyone up.

    At most `max_running` cache rows are in use, and other jobs wait in order. A job whose queue has been
    full for `stall_timeout` seconds is dropped.
    """

    def __init__(
        self, bundle: Bundle, graphs: Graphs, *, max_running: int = 8, stall_timeout: float | None = None
    ) -> None:
        self.bundle, self.graphs = bundle, graphs
        self.steps = self.positions = 0
        self._turns, self._max_running, self._stall_timeout = (
            Turns(graphs, bundle),
            max_running,
            stall_timeout,
        )
        self._waiting: deque[Job] = deque()
        self._running: list[Run] = []
        self._lock, self._wake = threading.Lock(), threading.Event()
        self._stopped: LensportError | None = None
        self._thread = threading.Thread(target=self._live, name="lensport-engine", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._stopped is None

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def submit(self, plan: EngineRequest, reader_left: Callable[[], bool] = lambda: False) -> Job:
        job = Job(plan, reader_left, self._wake.set)
        with self._lock:
            if self._stopped is not None:
                raise Unavailable(str(self._stopped))
            self._waiting.append(job)
        self._wake.set()
        return job

    def run(self, plan: EngineRequest) -> Iterator[ResultChunk]:
        return filter(None, self.submit(plan).results())

    def close(self, reason: str = "this lens was closed") -> None:
        """End every unfinished job with an error, and stop the thread."""
        self._stop(Unavailable(reason))
        self._wake.set()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _live(self) -> None:
        try:
            while self._stopped is None:
                self._wake.clear()
                if not self._work():
                    # Waiting and paused jobs are polled, since a reader's leaving sends no signal.
                    self._wake.wait(_POLL_SECONDS if self._running or self._waiting else None)
        except BaseException as error:
            log.exception("the engine died")
            self._stop(Unavailable(f"the engine died: {first_line(error)}"))

    def _stop(self, error: LensportError) -> None:
        with self._lock:
            self._stopped = self._stopped or error
            for job in [*self._waiting, *(run.job for run in self._running)]:
                job.end(error, at_once=not job.ended)

    def _work(self) -> bool:
        reading = [run for run in self._ready() if not run.generating]
        if reading:
            # Prompts go round in turn, a new one first, so that it gets its first line soon.
            run = min(reading, key=lambda run: run.last_turn)
            run.last_turn = self.steps
            self._take([run], self._turns.chunk_length(run))
        generating = [run for run in self._ready() if run.generating]
        if generating:
            self._take(generating, 1)
        return bool(reading or generating)

    def _ready(self) -> list[Run]:
        """Drop the jobs that are over, start waiting ones in their place, and give those that can go on."""
        with self._lock:
            for job in [*self._waiting, *(run.job for run in self._running)]:
                self._end_if_unread(job)
            for run in self._running:
                if run.job.ended:
                    run.seat.leave()
            self._running = [run for run in self._running if not run.job.ended]
            self._waiting = deque(job for job in self._waiting if not job.ended)
            while self._waiting and self._has_room(self._waiting[0].plan):
                self._running.append(Run(self._waiting.popleft()))
            return [run for run in self._running if not run.job.full]

    def _has_room(self, plan: EngineRequest) -> bool:
        return not self._running or sum(run.plan.rows for run in self._running) + plan.rows <= self._max_running

    def _end_if_unread(self, job: Job) -> None:
        limit = self._stall_timeout
        if job.abandoned:
            job.end(Unavailable("the reader left"))
        elif limit is not None and job.full and time.monotonic() - job.last_taken > limit:
            job.end(Unavailable(f"the stream was not read for {limit:g} s (stall_timeout)"), at_once=True)

    def _take(self, runs: list[Run], length: int) -> None:
        try:
            self._turns.take(runs, length)
        except Exception as error:  # ONNX Runtime's exceptions share no base class.
            if len(runs) == 1:
                log.error("a request failed in the engine: %s", first_line(error))
                runs[0].job.end(LensportError(f"the model failed: {first_line(error)}"))
                return
            # Alone, only the one at fault fails again.
            for run in runs:
                self._take([run], length)
        else:
            self.steps += 1
            self.positions += len(runs) * length
