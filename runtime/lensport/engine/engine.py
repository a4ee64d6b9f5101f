"""The one thread that owns the back end: it asks the scheduler for a step, runs it, and hands out the results."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from lensport.engine.job import Job
from lensport.engine.request import EngineRequest, ResultChunk
from lensport.engine.runner import ModelRunner
from lensport.engine.scheduler import Chunk, Scheduler
from lensport.engine.sequence import Sequence
from lensport.errors import BadBundle, LensportError, Unavailable, first_line

_POLL_SECONDS = 0.05
# A reader that is only a little behind keeps its slots, since its sequence would have to be computed again.
_SECONDS_TO_STALL = 0.25

log = logging.getLogger("lensport")


class Engine:
    """`load` runs on the engine's thread, since a CUDA graph belongs to the thread that captured it.

    A job whose reader has taken nothing for `stall_timeout` seconds is dropped.
    """

    def __init__(self, load: Callable[[], ModelRunner], *, max_running: int, stall_timeout: float | None) -> None:
        self.steps = self.positions = 0
        self._stall_timeout, self._pid = stall_timeout, os.getpid()
        self._jobs: dict[Sequence, Job] = {}
        self._lock, self._wake = threading.Lock(), threading.Event()
        self._stopped: LensportError | None = None
        loaded: Future[None] = Future()
        arguments = (load, max_running, loaded)
        self._thread = threading.Thread(target=self._live, args=arguments, name="lensport-engine", daemon=True)
        self._thread.start()
        try:
            loaded.result()
        except BaseException:
            self._stop(Unavailable("the engine did not start"))
            raise

    @property
    def running(self) -> int:
        return len(self.scheduler.running)

    @property
    def waiting(self) -> int:
        return len(self.scheduler.waiting)

    def require_alive(self) -> None:
        if os.getpid() != self._pid:
            raise Unavailable("the engine does not survive a fork; open the bundle in each process (no --preload)")
        if self._stopped is not None:
            raise type(self._stopped)(str(self._stopped))
        self.runner.bundle.held.require_unchanged()

    def submit(self, request: EngineRequest, reader_left: Callable[[], bool] = lambda: False) -> Job:
        job, sequence = Job(request, reader_left, self._wake.set), Sequence(request)
        # Before the lock too, which a fork may have copied while it was held.
        self.require_alive()
        with self._lock:
            self.require_alive()
            self._jobs[sequence] = job
            self.scheduler.add(sequence)
        self._wake.set()
        return job

    def run(self, request: EngineRequest) -> Iterator[ResultChunk]:
        return filter(None, self.submit(request).results())

    def close(self, reason: str = "this lens was closed") -> None:
        """End every unfinished job with an error, and stop the thread."""
        if os.getpid() == self._pid:
            self._stop(Unavailable(reason))
            if threading.current_thread() is not self._thread:
                self._thread.join()

    def _live(self, load: Callable[[], ModelRunner], max_running: int, loaded: Future[None]) -> None:
        try:
            self.runner = load()
            backend = self.runner.backend
            self.scheduler = Scheduler(backend.cache_size.slots, max_running, backend.step_sizes)
        except BaseException as error:
            loaded.set_exception(error)
            return
        loaded.set_result(None)
        try:
            while self._stopped is None:
                self._wake.clear()
                if not self._step():
                    # Waiting and paused jobs are polled, since a reader's leaving sends no signal.
                    self._wake.wait(_POLL_SECONDS if self._jobs else None)
        except BaseException as error:
            log.exception("the engine died")
            self._stop(Unavailable(f"the engine died: {first_line(error)}"))

    def _stop(self, error: LensportError) -> None:
        with self._lock:
            self._stopped = self._stopped or error
            for job in self._jobs.values():
                job.end(error, at_once=True)
        self._wake.set()

    def _step(self) -> bool:
        with self._lock:
            self._follow_readers()
            step = self.scheduler.schedule()
        for slot in step.freed:
            self.runner.backend.decoder.release(slot)
        for batch in self.runner.batches(step.chunks):
            self._run(batch)
        return bool(step.chunks)

    def _follow_readers(self) -> None:
        """Tell the scheduler which jobs are over, and which are ahead of their readers."""
        limit = self._stall_timeout
        for sequence, job in list(self._jobs.items()):
            stalled = job.seconds_stalled
            if job.abandoned:
                job.end(Unavailable("the reader left"))
            elif limit is not None and stalled > limit:
                job.end(Unavailable(f"the stream was not read for {limit:g} s (stall_timeout)"), at_once=True)
            sequence.paused = job.full
            sequence.stalled = sequence.paused and stalled > _SECONDS_TO_STALL
            if job.ended:
                self.scheduler.remove(sequence)
                del self._jobs[sequence]

    def _run(self, batch: list[Chunk]) -> None:
        try:
            # Before, since reading a truncated map kills the process, and after, so that no other answer leaves.
            self.runner.bundle.held.require_unchanged()
            outcomes = self.runner.step(batch)
            self.runner.bundle.held.require_unchanged()
        except BadBundle as error:
            self._stop(error)
            return
        except Exception as error:  # ONNX Runtime's exceptions share no base class.
            self._recover(batch, error)
            return
        self.steps += 1
        for chunk, outcome in zip(batch, outcomes, strict=True):
            sequence, job = chunk.sequence, self._jobs[chunk.sequence]
            if isinstance(outcome, LensportError):
                job.end(outcome)
                continue
            for result in outcome:
                self.positions += len(result.token_ids)
                job.put(result)
            if sequence.finished and sequence.finish_reason:
                job.end(sequence.finish_reason)

    def _recover(self, batch: list[Chunk], error: Exception) -> None:
        """Each sequence of a shared step starts again in steps of its own, where only one at fault fails again."""
        log.error("a step of %d requests failed: %s", len(batch), first_line(error))
        if len(batch) == 1:
            self._jobs[batch[0].sequence].end(LensportError(f"the model failed: {first_line(error)}"))
            return
        with self._lock:
            for chunk in batch:
                chunk.sequence.isolated = True
                self.scheduler.preempt(chunk.sequence)
