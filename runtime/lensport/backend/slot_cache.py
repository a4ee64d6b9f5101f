"""The fused decoder's state: one allocation, in which a sequence keeps its slot for as long as it runs."""

import math
import mmap
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from lensport.backend.buffers import Buffer, round_up
from lensport.backend.memory import Memory
from lensport.bundle.tensors import STORED
from lensport.errors import LensportError
from lensport_schemas.manifest import State

# A swap and its twin.
FEWEST_SLOTS = 2
_SHORTEST_CONTEXT = 64
_LENGTH_MULTIPLE = 128
# CUDA kernels index with 32 bits.
_MOST_ELEMENTS = 2**31 - 1


@dataclass(frozen=True, slots=True)
class CacheSize:
    """Each slot holds `context` tokens. A chunk is padded to its step's longest, so `chunk` more must fit too."""

    slots: int
    context: int
    chunk: int

    @property
    def capacity(self) -> int:
        return round_up(self.context + self.chunk, _LENGTH_MULTIPLE)

    def shape_of(self, state: State) -> tuple[int, ...]:
        sizes = {"batch": self.slots, "length": self.capacity}
        return tuple(sizes[axis] if isinstance(axis, str) else axis for axis in state.shape)

    def nbytes(self, states: Sequence[State]) -> int:
        return sum(math.prod(self.shape_of(state)) * STORED[state.dtype].itemsize for state in states)


def size_that_fits(wanted: CacheSize, states: Sequence[State], free_bytes: int) -> CacheSize:
    """Fewer slots only cost time, where a shorter context refuses requests. So the slots go first."""
    size = wanted
    while size.nbytes(states) > free_bytes or any(math.prod(size.shape_of(s)) > _MOST_ELEMENTS for s in states):
        if size.slots > FEWEST_SLOTS:
            size = CacheSize(size.slots - 1, size.context, size.chunk)
        elif size.context - _LENGTH_MULTIPLE >= _SHORTEST_CONTEXT:
            size = CacheSize(size.slots, size.context - _LENGTH_MULTIPLE, size.chunk)
        else:
            raise LensportError(
                f"the GPU has {max(0, free_bytes) / 1e9:.1f} GB left for the cache, which is too little"
            )
    return size


class SlotCache:
    """A free slot is all zeros, so nothing of one request, not even a NaN, can reach the next."""

    def __init__(self, memory: Memory, states: Sequence[State], size: CacheSize) -> None:
        self.size = size
        self.lengths = np.zeros(size.slots, np.int32)
        self.is_recurrent = any("length" not in state.shape for state in states)
        self._memory, self._states = memory, states
        self._buffers = [memory.zeros(size.shape_of(state), STORED[state.dtype]) for state in states]
        for buffer in self._buffers:
            if sys.platform == "linux" and isinstance(buffer.owner, mmap.mmap):
                # With huge pages, one token would make 2 MB resident for each head. Some kernels have none.
                with suppress(OSError):
                    buffer.owner.madvise(mmap.MADV_NOHUGEPAGE)

    def bindings(self, slots: range) -> tuple[dict[str, Buffer], dict[str, Buffer]]:
        """Inputs and outputs. Each buffer is both, so the graph updates it in place."""
        pairs = [
            (s, buffer.rows(slots.start, len(slots))) for s, buffer in zip(self._states, self._buffers, strict=True)
        ]
        return {state.input: part for state, part in pairs}, {state.output: part for state, part in pairs}

    def clear(self, slot: int) -> None:
        length = int(self.lengths[slot])
        if not length:
            return
        for state, buffer in zip(self._states, self._buffers, strict=True):
            own = buffer.rows(slot, 1)
            axis = state.shape.index("length") if "length" in state.shape else 0
            rows, columns = math.prod(own.shape[:axis]), math.prod(own.shape[axis:])
            self._memory.clear(own.reshaped(rows, columns), columns // own.shape[axis] * min(length, own.shape[axis]))
        self.lengths[slot] = 0
