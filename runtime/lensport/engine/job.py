"""The bounded queue that carries one request's results from the engine to its reader."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from lensport.engine.request import EngineRequest, FinishReason, RequestOutput
from lensport.engine.sequence import Reader
from lensport.errors import LensportError

# A job with this many bytes of unread results is paused until its reader catches up.
_MOST_QUEUED_BYTES = 2**20
_SECONDS_TO_STALL = 1.0
# A reader has stalled only once it has paused for this many times as long as it ever did before.
_PAUSES_TO_STALL = 4


class Job:
    """One request's results, on their way from the engine's thread to the reader's.

    While the queue is full, the engine leaves the job out of its steps. The engine calls `wake_reader` after each
    change. A reader of several jobs sets it, so as to wait for any of them.
    """

    def __init__(
        self, request: EngineRequest, reader_left: Callable[[], bool], wake_engine: Callable[[], None]
    ) -> None:
        self.request = request
        self.finish_reason: FinishReason | None = None
        self.positions = 0
        self.cached_tokens = 0
        self.wake_reader: Callable[[], None] = lambda: None
        self._reader_left = reader_left
        self._wake_engine = wake_engine
        self._last_progress = time.monotonic()
        self._longest_pause = 0.0
        self._changed = threading.Condition()
        self._queue: deque[RequestOutput] = deque()
        self._queued_bytes = 0
        self._error: LensportError | None = None
        self._cancelled = False

    @property
    def reader_left(self) -> bool:
        return self._reader_left()

    @property
    def abandoned(self) -> bool:
        """Whether nobody wants the results any more."""
        return self._cancelled or self.reader_left

    @property
    def full(self) -> bool:
        return self._queued_bytes >= _MOST_QUEUED_BYTES

    @property
    def ended(self) -> bool:
        return self.finish_reason is not None or self._error is not None

    @property
    def seconds_stalled(self) -> float:
        """How long the reader has made no progress, or 0 if the queue has room."""
        return time.monotonic() - self._last_progress if self.full else 0.0

    @property
    def reader(self) -> Reader:
        """Whether the reader is keeping up. A stalled one may lose its slots, and its tokens are computed again.

        A slow link moves in bursts, so the pause that counts as a stall follows the reader's own pauses. It grows each
        time that the reader comes back, so a sequence can lose its slots only a few times.
        """
        if not self.full:
            return Reader.READY
        patience = max(_SECONDS_TO_STALL, _PAUSES_TO_STALL * self._longest_pause)
        return Reader.STALLED if self.seconds_stalled > patience else Reader.BEHIND

    def note_progress(self) -> None:
        """Record that the reader is still at work, for example on sending a long line.

        Time in which it had nothing to read does not count as one of its pauses.
        """
        now = time.monotonic()
        if self._queue:
            self._longest_pause = max(self._longest_pause, now - self._last_progress)
        self._last_progress = now

    def put(self, output: RequestOutput) -> None:
        with self._changed:
            if self.ended:
                return
            if not self._queue:
                self.note_progress()
            self._queue.append(output)
            self.positions += len(output.token_ids)
            self._queued_bytes += output.nbytes
            self._changed.notify()
        self.wake_reader()

    def end(self, outcome: FinishReason | LensportError, *, at_once: bool = False) -> None:
        """End the job, unless it has already ended. `at_once` drops whatever the reader has not yet taken."""
        with self._changed:
            if self.ended:
                return
            if at_once:
                self._queue.clear()
            if isinstance(outcome, LensportError):
                self._error = outcome
            else:
                self.finish_reason = outcome
            self._changed.notify()
        self.wake_reader()

    def cancel(self) -> None:
        self._cancelled = True
        self._wake_engine()

    def results(self, patience: float | None = None) -> Iterator[RequestOutput | None]:
        """Yield the outputs, and None after each `patience` seconds of silence. A job that fails raises its error."""
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._queue or self.ended, patience)
                    if not self._queue and self.ended:
                        break
                    was_full = self.full
                    self.note_progress()
                    output = self._queue.popleft() if self._queue else None
                    self._queued_bytes -= output.nbytes if output else 0
                if was_full:
                    self._wake_engine()
                yield output
        finally:
            self.cancel()
        if self._error is not None:
            raise self._error
