"""The portable decoder's state, and how sequences move between its buffers.

Its attention works over a whole buffer, and a step needs its batch to be the buffer's rows. So a buffer is kept
about as long as its longest sequence, and is rebuilt whenever the batch changes or outgrows it.
Rows start as zeros and are never handed on, so one request's NaN can't reach another.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from lensport.backend import heap
from lensport.backend.buffers import Buffer, round_up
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
        self._homes: dict[int, SharedCache] = {}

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
        if home := self._homes.pop(slot, None):
            home.slots[home.slots.index(slot)] = None

    def _move(self, slots: list[int], length: int, spent: Sequence[SharedCache] = ()) -> SharedCache:
        """State by state, freeing the `spent` caches as it goes, so that memory never holds two whole caches."""
        target = SharedCache([*slots], length)
        sizes = {"batch": len(slots), "length": length}
        for state in self._states:
            shape = tuple(sizes[axis] if isinstance(axis, str) else axis for axis in state.shape)
            buffer = target.buffers[state.input] = self._memory.zeros(shape, STORED[state.dtype])
            for row, slot in enumerate(slots):
                if home := self._homes.get(slot):
                    self._copy(home.buffers[state.input].rows(home.slots.index(slot), 1), buffer.rows(row, 1), state)
            for cache in spent:
                del cache.buffers[state.input]
        for slot in slots:
            self.release(slot)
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
