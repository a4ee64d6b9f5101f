"""The fused decoder's cache: one allocation, in which a sequence keeps its slot for as long as it runs."""

import math
import mmap
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from lensport.backend.buffers import Buffer, round_up
from lensport.backend.decoders.decoder import is_recurrent, shape_of
from lensport.backend.memory import Memory
from lensport.bundle.tensors import STORED
from lensport_schemas.manifest import State

# A request with a swap needs two slots, one for itself and one for its unedited twin.
FEWEST_SLOTS = 2
# A card that is short of memory keeps 4 slots for as long as each of them can hold 2,048 tokens.
USEFUL_SLOTS = 4
USEFUL_CONTEXT = 2048
SHORTEST_CONTEXT = 128
_LENGTH_MULTIPLE = 128
# CUDA kernels index with 32 bits.
_MOST_ELEMENTS = 2**31 - 1


@dataclass(frozen=True, slots=True)
class CacheSize:
    """The size of a cache: `slots` sequences of up to `context` tokens each.

    Attention pads each input to the longest of its step, so a slot also needs room for `chunk` tokens of padding.
    """

    slots: int
    context: int
    chunk: int

    @property
    def capacity(self) -> int:
        """The length of a slot as it is allocated."""
        return round_up(self.context + self.chunk, _LENGTH_MULTIPLE)

    def shape_of(self, state: State) -> tuple[int, ...]:
        return shape_of(state, self.slots, self.capacity)

    def nbytes(self, states: Sequence[State]) -> int:
        """Return the bytes of the whole cache. Recurrent state counts twice, since each slot also has a checkpoint."""
        return sum(
            math.prod(self.shape_of(state)) * STORED[state.dtype].itemsize * (1 if "length" in state.shape else 2)
            for state in states
        )

    def fits(self, states: Sequence[State], free_bytes: int) -> bool:
        indexable = all(math.prod(self.shape_of(state)) <= _MOST_ELEMENTS for state in states)
        return indexable and self.nbytes(states) <= free_bytes


def size_that_fits(wanted: CacheSize, states: Sequence[State], free_bytes: int) -> CacheSize | None:
    """Shrink `wanted` until it fits in `free_bytes`, or return None if not even the smallest cache fits.

    Fewer slots only cost time, but a shorter context refuses requests, so slots are given up first. The last few go
    only once the context has become short, since with two slots a single swap would take the whole server.
    """
    for slots in range(wanted.slots, FEWEST_SLOTS - 1, -1):
        shortest = wanted.context
        if slots <= USEFUL_SLOTS:
            shortest = min(wanted.context, USEFUL_CONTEXT if slots > FEWEST_SLOTS else SHORTEST_CONTEXT)
        for context in range(wanted.context, shortest - 1, -_LENGTH_MULTIPLE):
            size = replace(wanted, slots=slots, context=context)
            if size.fits(states, free_bytes):
                return size
    return None


class SlotCache:
    """A buffer for each of the manifest's states, with a row for each slot.

    Past its length a slot is all zeros, so nothing of one request, not even a NaN, can reach the next. `clear`,
    `checkpoint` and `reuse` do the work of the `Decoder`'s `release`, `checkpoint` and `reuse`.
    """

    def __init__(self, memory: Memory, states: Sequence[State], size: CacheSize) -> None:
        self.size = size
        self.lengths = np.zeros(size.slots, np.int32)
        self.is_recurrent = is_recurrent(states)
        self._memory = memory
        self._states = states
        self._buffers = {state.input: self._allocate(state) for state in states}
        self._checkpoints = {state.input: self._allocate(state) for state in states if "length" not in state.shape}

    def bindings(self, slots: range) -> tuple[dict[str, Buffer], dict[str, Buffer]]:
        """Return the graph's inputs and outputs for these slots. Each buffer is both, so it is updated in place."""
        inputs = {name: buffer.rows(slots.start, len(slots)) for name, buffer in self._buffers.items()}
        return inputs, {state.output: inputs[state.input] for state in self._states}

    def clear(self, slot: int) -> None:
        if not self.lengths[slot]:
            return
        for name, checkpoints in self._checkpoints.items():
            for buffer in (self._buffers[name], checkpoints):
                row = _flat_row(buffer, slot)
                self._memory.clear(row, 0, row.shape[1])
        self._cut_attention(slot, 0)

    def checkpoint(self, slot: int) -> None:
        for name, checkpoints in self._checkpoints.items():
            self._copy_row(self._buffers[name], checkpoints, slot)

    def reuse(self, source: int, target: int, length: int) -> None:
        if source != target:
            for (theirs, width), (ours, _) in zip(self._attention(source), self._attention(target), strict=True):
                self._memory.copy(theirs, ours, length * width)
            self.lengths[target] = length
        elif length < self.lengths[target]:
            for name, checkpoints in self._checkpoints.items():
                self._copy_row(checkpoints, self._buffers[name], target)
            self._cut_attention(target, length)

    def _allocate(self, state: State) -> Buffer:
        buffer = self._memory.zeros(self.size.shape_of(state), STORED[state.dtype])
        if sys.platform == "linux" and isinstance(buffer.owner, mmap.mmap):
            # With huge pages, one token would make 2 MB resident for each head. Some kernels have none.
            with suppress(OSError):
                buffer.owner.madvise(mmap.MADV_NOHUGEPAGE)
        return buffer

    def _attention(self, slot: int) -> list[tuple[Buffer, int]]:
        """Return the slot's keys and values, each as `[heads, capacity * head width]` and with its head width."""
        buffers = (buffer for name, buffer in self._buffers.items() if name not in self._checkpoints)
        found = []
        for buffer in buffers:
            _, heads, capacity, width = buffer.shape
            found.append((buffer.rows(slot, 1).reshaped(heads, capacity * width), width))
        return found

    def _cut_attention(self, slot: int, length: int) -> None:
        for buffer, width in self._attention(slot):
            self._memory.clear(buffer, length * width, int(self.lengths[slot]) * width)
        self.lengths[slot] = length

    def _copy_row(self, source: Buffer, target: Buffer, slot: int) -> None:
        row = _flat_row(source, slot)
        self._memory.copy(row, _flat_row(target, slot), row.shape[1])


def _flat_row(buffer: Buffer, slot: int) -> Buffer:
    return buffer.rows(slot, 1).reshaped(1, math.prod(buffer.shape[1:]))
