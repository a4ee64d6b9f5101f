"""The one thread that owns the backend: it asks the scheduler for a step, runs it, and hands out the results."""

import logging
import os
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress

from lensport.backend.providers.provider import Provider
from lensport.engine.job import Job
from lensport.engine.request import EngineRequest, RequestOutput
from lensport.engine.runner import ModelRunner, Outcome
from lensport.engine.scheduler import Scheduler
from lensport.engine.sequence import Chunk, Sequence, Status
from lensport.engine.slots import SlotManager
from lensport.errors import (
    BadBundle,
    EngineStopped,
    LensportError,
    NonFinite,
    ReaderLeft,
    StepFailed,
    Unavailable,
    first_line,
)

_POLL_SECONDS = 0.05

Load = Callable[[], tuple[Provider, ModelRunner]]

log = logging.getLogger("lensport")


class Engine:
    """Runs all requests on one thread, and hands each one's results to its `Job`.

    `load` runs on that thread, which is then the only one that ever uses the device. A job whose reader has taken
    nothing for `stall_timeout` seconds is dropped.
    """

    def __init__(self, load: Load, *, max_running: int, stall_timeout: float | None, prefix_cache: bool) -> None:
        self.steps = self.positions = self.cached_tokens = 0
        self._stall_timeout = stall_timeout
        self._pid = os.getpid()
        self._jobs: dict[Sequence, Job] = {}
        self._lock = threading.Lock()
        # Unlike an event, this takes no lock. So a finalizer may use it, wherever the garbage collector runs.
        self._wake_calls: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._stopped: LensportError | None = None
        loaded: Future[None] = Future()
        arguments = (load, max_running, prefix_cache, loaded)
        self._thread = threading.Thread(target=self._live, args=arguments, name="lensport-engine", daemon=True)
        self._thread.start()
        try:
            loaded.result()
        except BaseException:
            self._stop(EngineStopped("the engine did not start"))
            raise

    @property
    def running(self) -> int:
        return len(self.scheduler.running)

    @property
    def waiting(self) -> int:
        return len(self.scheduler.waiting)

    def require_alive(self) -> None:
        """Raise the reason why the engine can take no request, if there is one."""
        if os.getpid() != self._pid:
            raise EngineStopped("the engine does not survive a fork; open the bundle in each process (no --preload)")
        if self._stopped is not None:
            raise type(self._stopped)(str(self._stopped))
        self.runner.bundle.held.require_unchanged()

    def submit(self, request: EngineRequest, reader_left: Callable[[], bool] = lambda: False) -> Job:
        """Queue a request. The engine calls `reader_left` between steps, and drops the job once that is true."""
        return self.start(self.job_for(request, reader_left))

    def job_for(self, request: EngineRequest, reader_left: Callable[[], bool]) -> Job:
        """Make a job that its reader can already wait on, though it runs only after `start`."""
        return Job(request, reader_left, self._wake)

    def start(self, job: Job) -> Job:
        """Queue a job from `job_for`."""
        sequence = Sequence(job.request)
        # This is also checked before the lock is taken, since a fork may have copied the lock while it was held.
        self.require_alive()
        with self._lock:
            self.require_alive()
            self._jobs[sequence] = job
            self.scheduler.add(sequence)
        self._wake()
        return job

    def run(self, request: EngineRequest) -> Iterator[RequestOutput]:
        """Queue a request, and yield its outputs as they come."""
        return filter(None, self.submit(request).results())

    def close(self, reason: LensportError | None = None) -> None:
        """End every unfinished job with an error, and stop the thread."""
        if os.getpid() != self._pid:
            return
        reason = reason or EngineStopped("this lens was closed")
        if threading.current_thread() is self._thread:
            # The garbage collector has interrupted the engine, which may hold its lock. It ends the jobs as it leaves.
            self._stopped = self._stopped or reason
            self._wake()
        else:
            self._stop(reason)
            self._thread.join()

    def _live(self, load: Load, max_running: int, prefix_cache: bool, loaded: Future[None]) -> None:
        """The engine's thread: load the backend, and then run steps until the engine is stopped."""
        try:
            self._provider, self.runner = load()
            backend = self.runner.backend
            slots = SlotManager(
                backend.cache_size.slots,
                recurrent=backend.decoder.recurrent,
                max_cached_tokens=backend.max_cached_tokens if prefix_cache else 0,
            )
            self.scheduler = Scheduler(slots, max_running, backend.step_sizes)
        except BaseException as error:
            loaded.set_exception(error)
            return
        loaded.set_result(None)
        try:
            while self._stopped is None:
                busy = self._step()
                # Waiting and paused jobs are polled, since a reader's leaving sends no signal.
                self._sleep(0 if busy else _POLL_SECONDS if self._jobs else None)
            self._stop(self._stopped)
        except (BadBundle, EngineStopped) as error:
            log.error("%s", error)
            self._stop(error)
        except BaseException as error:
            log.exception("the engine died")
            self._stop(EngineStopped(f"the engine died: {first_line(error)}"))

    def _stop(self, error: LensportError) -> None:
        with self._lock:
            self._stopped = self._stopped or error
            for job in self._jobs.values():
                job.end(error, at_once=True)
        self._wake()

    def _wake(self) -> None:
        self._wake_calls.put(None)

    def _sleep(self, seconds: float | None) -> None:
        """Wait until someone calls `_wake`, unless someone has since the last sleep."""
        with suppress(queue.Empty):
            self._wake_calls.get(timeout=seconds)
        while not self._wake_calls.empty():
            self._wake_calls.get()

    def _step(self) -> bool:
        """Run one step, and say whether it had any work."""
        with self._lock:
            self._follow_readers()
            step = self.scheduler.schedule()
        self.runner.prepare_slots(step.operations)
        for batch in self.runner.batches(step.chunks):
            outcomes = self._run(batch)
            with self._lock:
                for chunk, outcome in zip(batch, outcomes, strict=False):
                    self._update(chunk, outcome)
        return bool(step.chunks)

    def _follow_readers(self) -> None:
        """Tell the scheduler which jobs are over, and which are ahead of their readers."""
        limit = self._stall_timeout
        for sequence, job in list(self._jobs.items()):
            if job.abandoned:
                job.end(ReaderLeft())
            elif limit is not None and job.seconds_stalled > limit:
                job.end(Unavailable(f"the stream was not read for {limit:g} s (stall_timeout)"), at_once=True)
            if job.ended:
                self.scheduler.finish(sequence)
                del self._jobs[sequence]
            else:
                self.scheduler.follow_reader(sequence, job.reader)

    def _run(self, batch: list[Chunk]) -> list[Outcome]:
        """Run one batch. If the step fails, its sequences are recovered and no outcomes are returned."""
        held = self.runner.bundle.held
        # The files are checked before the step, since reading a truncated mapping kills the process. They are checked
        # again after it, so that no result leaves that was computed from changed weights.
        held.require_unchanged()
        try:
            outcomes = self.runner.step(batch)
        except Exception as error:  # ONNX Runtime's exceptions share no base class.
            self._recover(batch, error)
            return []
        held.require_unchanged()
        self.steps += 1
        return outcomes

    def _update(self, chunk: Chunk, outcome: Outcome) -> None:
        """Hand a chunk's outcome to the scheduler, and its results to the reader."""
        sequence = chunk.sequence
        job = self._jobs[chunk.sequence]
        if isinstance(outcome, NonFinite):
            if sequence.cached_tokens:
                # The cause may lie in the prefix, if its own request overflowed at a token that it did not read.
                self.scheduler.isolate(sequence)
            else:
                self._fail(sequence, outcome)
            return
        self.scheduler.update(chunk, outcome)
        job.cached_tokens = sequence.cached_tokens
        for output in outcome.outputs:
            self.positions += len(output.token_ids)
            job.put(output)
        if sequence.status is Status.FINISHED and sequence.finish_reason:
            self.cached_tokens += sequence.cached_tokens
            self._jobs.pop(sequence).end(sequence.finish_reason)

    def _recover(self, batch: list[Chunk], error: Exception) -> None:
        """Recover from a failed step. Each sequence starts again alone, so only one at fault fails again."""
        log.error("a step of %d requests failed: %s", len(batch), first_line(error))
        self._provider.require_working()
        with self._lock:
            if len(batch) == 1:
                self._fail(batch[0].sequence, StepFailed(f"the model failed: {first_line(error)}"))
                return
            for chunk in batch:
                self.scheduler.isolate(chunk.sequence)

    def _fail(self, sequence: Sequence, error: LensportError) -> None:
        self.scheduler.finish(sequence, failed=True)
        self._jobs.pop(sequence).end(error)
