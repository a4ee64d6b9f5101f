"""The decoder's state tensors, on the device, and how sequences move between them.

Attention works over a whole buffer, and a step needs its batch to be the buffer's rows. So a buffer is kept
about as long as its longest sequence, and is rebuilt whenever the batch changes or outgrows it.
Rows start as zeros and are never handed on, so one request's NaN can't reach another.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lensport.backend import heap
from lensport.backend.device import Buffer, Device
from lensport_schemas.manifest import State

_BUCKET = 32
_GROWTH = 1.25
_LONG = 256


@dataclass(eq=False, slots=True)
class Cache:
    """One buffer for each of the manifest's states. `serial` identifies it without keeping it alive."""

    rows: int
    length: int
    buffers: dict[str, Buffer] = field(default_factory=dict)
    seats: list["Seat"] = field(default_factory=list)
    serial: int = field(default_factory=itertools.count().__next__)


@dataclass(eq=False, slots=True)
class Seat:
    """Where a sequence, with its twin if it has one, keeps its state. It will never pass `most` positions."""

    rows: int
    most: int
    cache: Cache | None = None
    first_row: int = 0

    def leave(self) -> None:
        if self.cache is not None:
            self.cache.seats.remove(self)
            self.cache = None


class Caches:
    def __init__(self, device: Device, resize_session: Any, states: Sequence[State]) -> None:
        self._device, self._session, self._states = device, resize_session, states
        self._zero = {s.dtype: device.upload(np.zeros((1, 1, 1), s.dtype)) for s in states}

    def gather(self, seats: Sequence[Seat], length: int) -> Cache:
        """A cache of at least `length` whose rows are exactly these seats', in order, with their state kept."""
        cache, rows = seats[0].cache, sum(seat.rows for seat in seats)
        if cache is not None and cache.seats == seats and cache.rows == rows and cache.length >= length:
            return cache
        roomy = _BUCKET * math.ceil(length * _GROWTH / _BUCKET)
        target = Cache(rows, max(length, min(roomy, max(seat.most for seat in seats))))
        sources = {seat.cache for seat in seats if seat.cache is not None}
        # A sequence that sits this step out gets a cache of its own, or it would keep a whole batch's alive.
        for source in sources:
            for bystander in [seat for seat in source.seats if seat not in seats]:
                self._move([bystander], Cache(bystander.rows, min(source.length, bystander.most)), set())
        self._move(seats, target, sources)
        if any(_LONG <= source.length < length for source in sources):
            # The outgrown buffers are too small to be used again, and the allocator would keep them.
            heap.return_freed_memory()
        return target

    def _move(self, seats: Sequence[Seat], target: Cache, spent: set[Cache]) -> None:
        """State by state, freeing the `spent` caches as it goes, so that memory never holds two whole caches."""
        first_rows = np.cumsum([0, *(seat.rows for seat in seats)]).tolist()
        for state in self._states:
            sizes = {"batch": target.rows, "length": target.length}
            shape = [sizes[axis] if isinstance(axis, str) else axis for axis in state.shape]
            buffer = target.buffers[state.input] = self._device.empty(shape, np.dtype(state.dtype))
            for seat, first_row in zip(seats, first_rows, strict=False):
                source = self._zero[state.dtype]
                if seat.cache is not None:
                    source = _around_length(seat.cache.buffers[state.input].rows(seat.first_row, seat.rows), state)
                self._resize(source, _around_length(buffer.rows(first_row, seat.rows), state))
            for cache in spent:
                del cache.buffers[state.input]
        for seat, first_row in zip(seats, first_rows, strict=False):
            seat.leave()
            seat.cache, seat.first_row = target, first_row
            target.seats.append(seat)

    def _resize(self, source: Buffer, target: Buffer) -> None:
        binding = self._session.io_binding()
        binding.bind_input("state", *source.binding())
        binding.bind_cpu_input("pads", np.array([0, 0, 0, *np.subtract(target.shape, source.shape)], np.int64))
        binding.bind_output("resized", *target.binding())
        self._session.run_with_iobinding(binding)


def _around_length(buffer: Buffer, state: State) -> Buffer:
    """As `[before, length, after]`. A state with no length axis counts as one of length 1."""
    if "length" not in state.shape:
        return buffer.reshaped(math.prod(buffer.shape), 1, 1)
    axis = state.shape.index("length")
    return buffer.reshaped(math.prod(buffer.shape[:axis]), buffer.shape[axis], math.prod(buffer.shape[axis + 1 :]))
