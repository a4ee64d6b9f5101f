"""The portable decoder's cache, which is rebuilt as the batch changes or grows.

That decoder's attention works over a whole buffer, and a step's batch must be exactly the buffer's rows. So a buffer is
kept only a little longer than its longest sequence. Rows start as zeros and are never reused, so one request's NaN
can't reach another.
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

# A new buffer is a quarter longer than is needed, and a multiple of 32 tokens long, so that most steps need no copy.
_BUCKET = 32
_GROWTH = 1.25
# Outgrowing a buffer of this many tokens frees enough memory to be worth returning to the system.
_LONG = 256


@dataclass(eq=False, slots=True)
class SharedCache:
    """The cache of one batch: a buffer for each of the manifest's states, with a row for each of `slots`.

    The entry of a slot that has been released or moved is None.
    """

    slots: list[int | None]
    length: int
    buffers: dict[str, Buffer] = field(default_factory=dict)


class GrowingCache:
    """The state of every slot. Each slot has a *home*, which is the `SharedCache` that holds its row now."""

    def __init__(self, memory: Memory, resize: Session, states: Sequence[State]) -> None:
        self._memory = memory
        self._resize = resize
        self._states = states
        self.lengths: dict[int, int] = {}
        self._homes: dict[int, SharedCache] = {}
        self._checkpoints: dict[int, dict[str, NDArray[Any]]] = {}

    def gather(self, slots: list[int], length: int, max_length: int) -> SharedCache:
        """Return a cache of at least `length` tokens whose rows hold the state of exactly these slots, in order."""
        sources = list({self._homes[slot]: None for slot in slots if slot in self._homes})
        if sources and sources[0].slots == slots and sources[0].length >= length:
            return sources[0]
        # A sequence that sits this step out gets a cache of its own, or it would keep a whole batch's alive.
        for source in sources:
            for bystander in [slot for slot in source.slots if slot is not None and slot not in slots]:
                self._move([bystander], source.length)
        with_room_to_grow = min(round_up(math.ceil(length * _GROWTH), _BUCKET), max_length)
        target = self._move(slots, max(length, with_room_to_grow), sources)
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
        """Do `Decoder.reuse`. The prefix gets a cache of exactly its length, which the next step extends with zeros."""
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
        """Copy these slots into a new cache.

        It copies one state at a time, and frees that state in the `spent` caches, so memory never holds two whole
        caches.
        """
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
            # This goes through the host, since recurrent state is float32 even where the resizing graph is float16.
            self._memory.write(target, self._memory.read(source))
            return
        source, target = _around_length(source, state), _around_length(target, state)
        pads = np.array([0, 0, 0, *np.subtract(target.shape, source.shape)], np.int64)
        self._resize.call().bind({"state": source, "pads": pads}, {"resized": target}).run()


def _around_length(buffer: Buffer, state: State) -> Buffer:
    """View a buffer as `[axes before, length, axes after]`, which is the shape that the resizing graph takes."""
    axis = state.shape.index("length")
    return buffer.reshaped(math.prod(buffer.shape[:axis]), buffer.shape[axis], math.prod(buffer.shape[axis + 1 :]))
