"""The portable decoder's state, and how sequences move between its buffers.

Its attention works over a whole buffer, and a step needs its batch to be the buffer's rows. So a buffer is kept
about as long as its longest sequence, and is rebuilt whenever the batch changes or outgrows it.
Rows start as zeros and are never handed on, so one request's NaN can't reach another.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lensport.backend import heap
from lensport.backend.buffers import Buffer, round_up
from lensport.backend.decoders.decoder import shape_of
from lensport.backend.memory import Memory
from lensport.backend.session import Session
from lensport.bundle.tensors import STORED
from lensport_schemas.manifest import State

_BUCKET = 32
_GROWTH = 1.25
_LONG = 256


@dataclass(eq=False, slots=True)
class SharedCache:
    """One buffer for each of the manifest's states, with a row for each of `slots`. A released slot is None."""

    slots: list[int | None]
    length: int
    buffers: dict[str, Buffer] = field(default_factory=dict)


class GrowingCache:
    def __init__(self, memory: Memory, resize: Session, states: Sequence[State]) -> None:
        self._memory, self._resize, self._states = memory, resize, states
        self.lengths: dict[int, int] = {}
        self._homes: dict[int, SharedCache] = {}
        self._checkpoints: dict[int, dict[str, NDArray[Any]]] = {}

    def gather(self, slots: list[int], length: int, max_length: int) -> SharedCache:
        """A cache of at least `length` whose rows are exactly these slots', in order, with their state kept."""
        sources = list({self._homes[slot]: None for slot in slots if slot in self._homes})
        if sources and sources[0].slots == slots and sources[0].length >= length:
            return sources[0]
        # A sequence that sits this step out gets a cache of its own, or it would keep a whole batch's alive.
        for source in sources:
            for bystander in [slot for slot in source.slots if slot is not None and slot not in slots]:
                self._move([bystander], source.length)
        target = self._move(
            slots, max(length, min(round_up(math.ceil(length * _GROWTH), _BUCKET), max_length)), sources
        )
        if any(_LONG <= source.length < length for source in sources):
            heap.return_freed_memory()
        return target

    def release(self, slot: int) -> None:
        self._leave_home(slot)
        self.lengths.pop(slot, None)
        self._checkpoints.pop(slot, None)

    def checkpoint(self, slot: int) -> None:
        recurrent = [state for state in self._states if "length" not in state.shape]
        self._checkpoints[slot] = {state.input: self._memory.read(self._row(slot, state)) for state in recurrent}

    def reuse(self, source: int, target: int, length: int) -> None:
        """The prefix gets a cache of exactly its length, which the next step grows with zeros."""
        if source == target and length == self.lengths[source]:
            return
        own = SharedCache([target], length)
        for state in self._states:
            buffer = own.buffers[state.input] = self._zeros(state, 1, length)
            if "length" in state.shape:
                self._copy(self._row(source, state), buffer, state)
            else:
                self._memory.write(buffer, self._checkpoints[source][state.input])
        self._leave_home(target)
        self._homes[target], self.lengths[target] = own, length

    def _row(self, slot: int, state: State) -> Buffer:
        home = self._homes[slot]
        return home.buffers[state.input].rows(home.slots.index(slot), 1)

    def _zeros(self, state: State, rows: int, length: int) -> Buffer:
        return self._memory.zeros(shape_of(state, rows, length), STORED[state.dtype])

    def _leave_home(self, slot: int) -> None:
        if home := self._homes.pop(slot, None):
            home.slots[home.slots.index(slot)] = None

    def _move(self, slots: list[int], length: int, spent: Sequence[SharedCache] = ()) -> SharedCache:
        """State by state, freeing the `spent` caches as it goes, so that memory never holds two whole caches."""
        target = SharedCache([*slots], length)
        for state in self._states:
            buffer = target.buffers[state.input] = self._zeros(state, len(slots), length)
            for row, slot in enumerate(slots):
                if slot in self._homes:
                    self._copy(self._row(slot, state), buffer.rows(row, 1), state)
            for cache in spent:
                del cache.buffers[state.input]
        for slot in slots:
            self._leave_home(slot)
            self._homes[slot] = target
        return target

    def _copy(self, source: Buffer, target: Buffer, state: State) -> None:
        if "length" not in state.shape:
            # By way of the host, since recurrent state is float32 also where the resizing graph is float16.
            self._memory.write(target, self._memory.read(source))
            return
        source, target = _around_length(source, state), _around_length(target, state)
        pads = np.array([0, 0, 0, *np.subtract(target.shape, source.shape)], np.int64)
        self._resize.call().bind({"state": source, "pads": pads}, {"resized": target}).run()


def _around_length(buffer: Buffer, state: State) -> Buffer:
    """As `[before, length, after]`."""
    axis = state.shape.index("length")
    return buffer.reshaped(math.prod(buffer.shape[:axis]), buffer.shape[axis], math.prod(buffer.shape[axis + 1 :]))
