"""Move several small tensors between the host and the device in one copy, since each copy has a fixed cost."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lensport.backend.buffers import Buffer, power_of_two, round_up
from lensport.backend.memory import Memory

Spec = tuple[np.dtype[Any], tuple[int, ...]]
_BYTE = np.dtype(np.uint8)
# CUDA aligns its own allocations to this many bytes, and kernels may rely on that.
_ALIGNMENT = 256
# This many bytes hold the tensors of any captured step.
_USUAL_SIZE = 2**20


class Staging:
    """A block of device memory in which tensors are laid out one after another.

    The same shapes always get the same addresses, as a CUDA graph needs. Each use overwrites the one before.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._usual_block = memory.zeros((_USUAL_SIZE,), _BYTE)
        self._large_block = self._usual_block
        self._block = self._usual_block
        self._used = 0
        self._uploaded = b""

    def reserve(self, specs: Mapping[str, Spec]) -> dict[str, Buffer]:
        """Lay out a buffer for each dtype and shape, without writing to them."""
        sizes = [round_up(self._block.part(0, *spec).nbytes, _ALIGNMENT) for spec in specs.values()]
        self._used = sum(sizes)
        if self._used > self._large_block.nbytes:
            self._large_block = self._memory.zeros((power_of_two(self._used),), _BYTE)
        # Captured graphs point into the usual block, so small tensors go back to it after large ones.
        block = self._usual_block if self._used <= _USUAL_SIZE else self._large_block
        if block is not self._block:
            self._block, self._uploaded = block, b""
        buffers = {}
        offset = 0
        for (name, spec), size in zip(specs.items(), sizes, strict=True):
            buffers[name] = self._block.part(offset, *spec)
            offset += size
        return buffers

    def upload(self, arrays: Mapping[str, NDArray[Any]]) -> dict[str, Buffer]:
        """Copy the arrays to the device, unless the block holds the same bytes already."""
        buffers = self.reserve({name: (array.dtype, array.shape) for name, array in arrays.items()})
        packed = b"".join(array.tobytes().ljust(round_up(array.nbytes, _ALIGNMENT), b"\0") for array in arrays.values())
        if packed != self._uploaded:
            self._memory.write(self._block.reshaped(self._used), np.frombuffer(packed, _BYTE))
            self._uploaded = packed
        return buffers

    def download(self, buffers: Mapping[str, Buffer]) -> dict[str, NDArray[Any]]:
        """Copy to the host the buffers that the last `reserve` returned."""
        packed = self._memory.read(self._block.reshaped(self._used))
        return {
            name: np.ndarray(buffer.shape, buffer.dtype, packed, buffer.address - self._block.address)
            for name, buffer in buffers.items()
        }
