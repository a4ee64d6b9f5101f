"""One request inside the engine: what it asks, and the bounded queue that carries its results out."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from lensport.backend.readout import Reading
from lensport.engine.edits import Edit
from lensport.errors import LensportError
from lensport_schemas.requests import Mode

_MOST_QUEUED_BYTES = 2**20
_BYTES_A_POSITION = 1024

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineRequest:
    """A checked request. `lenses` index the decoder's states; see `lens_index`.

    `forced` tokens are fed in place of generated ones, `keep_states` hands out the decoder's states too, and
    with `last_only`, a prompt is read at its last position alone.
    """

    token_ids: list[int]
    lenses: tuple[int, ...]
    max_new_tokens: int = 0
    top_k: int = 1
    words_only: bool = False
    pinned_ids: tuple[int, ...] = ()
    logprobs: bool = False
    temperature: float = 0.0
    seed: int = 0
    edits: tuple[Edit, ...] = ()
    forced: tuple[int, ...] = ()
    keep_states: bool = False
    last_only: bool = False

    @property
    def rows(self) -> int:
        """A swap runs an unedited twin beside itself."""
        return 1 + any(edit.needs_twin for edit in self.edits)


def lens_index(site: int, mode: Mode, sites: int) -> int:
    """Residuals come first, then projections. The last site reads the same in both modes."""
    return site + sites if mode == "jacobian" and site < sites - 1 else site


@dataclass(frozen=True, slots=True)
class ResultChunk:
    """Consecutive positions. The reading has a row for each position, then each of the plan's lenses."""

    first: int
    token_ids: list[int]
    reading: Reading | None
    states: NDArray[np.float32] | None = None  # [2 * sites, positions, width]

    @property
    def size(self) -> int:
        arrays = [] if self.reading is None else [self.reading.ids, self.reading.pinned_ranks]
        return _BYTES_A_POSITION * len(self.token_ids) + 2 * sum(array.nbytes for array in arrays)


class Job:
    """The engine puts and the reader takes. While the queue is full, the engine passes the job over."""

    def __init__(self, plan: EngineRequest, reader_left: Callable[[], bool], wake_engine: Callable[[], None]) -> None:
        self.plan = plan
        self.finish_reason: FinishReason | None = None
        self.last_taken = time.monotonic()
        self.positions = 0
        self._reader_left, self._wake_engine = reader_left, wake_engine
        self._changed = threading.Condition()
        self._queue: deque[ResultChunk] = deque()
        self._queued_bytes = 0
        self._error: LensportError | None = None
        self._cancelled = False

    @property
    def reader_left(self) -> bool:
        return self._reader_left()

    @property
    def abandoned(self) -> bool:
        return self._cancelled or self.reader_left

    @property
    def full(self) -> bool:
        return self._queued_bytes >= _MOST_QUEUED_BYTES

    @property
    def ended(self) -> bool:
        return self.finish_reason is not None or self._error is not None

    def put(self, positions: ResultChunk) -> None:
        with self._changed:
            if not self._queue:
                self.last_taken = time.monotonic()
            self._queue.append(positions)
            self.positions += len(positions.token_ids)
            self._queued_bytes += positions.size
            self._changed.notify()

    def end(self, outcome: FinishReason | LensportError, *, at_once: bool = False) -> None:
        """`at_once` drops whatever the reader has not yet taken."""
        with self._changed:
            if at_once and (self._queue or not self.ended):
                self._queue.clear()
                self.finish_reason = None
            if not self.ended:
                self.finish_reason, self._error = (
                    (None, outcome) if isinstance(outcome, LensportError) else (outcome, None)
                )
            self._changed.notify()

    def cancel(self) -> None:
        self._cancelled = True
        self._wake_engine()

    def results(self, patience: float | None = None) -> Iterator[ResultChunk | None]:
        """Yields None after each `patience` seconds of silence, and raises the job's error if it fails."""
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._queue or self.ended, patience)
                    if not self._queue and self.ended:
                        break
                    was_full, positions = self.full, self._queue.popleft() if self._queue else None
                    self._queued_bytes -= positions.size if positions else 0
                    self.last_taken = time.monotonic()
                if was_full:
                    self._wake_engine()
                yield positions
        finally:
            self.cancel()
        if self._error is not None:
            raise self._error
