"""The operations that a backend needs on a device's memory, and their implementation for the host."""

import ctypes
import math
import mmap
import sys
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from lensport.backend.buffers import Buffer, round_up

# Python names this flag only from 3.13 on. Without it, Linux refuses one mapping larger than the machine's memory.
_MAP_NORESERVE = 0x4000
# A cleared buffer's pages go back to the system only if this many bytes were in use, since that takes a system call.
_SMALLEST_RETURNED = 2**16


class Memory(Protocol):
    """The memory of one device."""

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Buffer:
        """Allocate a buffer of zeros."""

    def upload(self, array: NDArray[Any]) -> Buffer:
        """Put a contiguous array on the device. It must not change afterwards, since the host makes no copy."""

    def write(self, buffer: Buffer, array: NDArray[Any]) -> None:
        """Copy an array into a buffer of the same shape."""

    def read(self, buffer: Buffer) -> NDArray[Any]:
        """Wait for all the queued work, and then copy a buffer to the host."""

    def clear(self, buffer: Buffer, first: int, end: int) -> None:
        """Zero columns `first` to `end` of a `[rows, columns]` buffer. Its later columns must be zeros already."""

    def copy(self, source: Buffer, target: Buffer, columns: int) -> None:
        """Copy the first `columns` between two `[rows, columns]` buffers of one shape."""


class HostMemory:
    """The CPU's `Memory`. Its buffers are anonymous memory maps, so the parts that are never written cost nothing."""

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Buffer:
        """Reserve address space only. A page becomes resident when it is first written."""
        size = max(1, math.prod(shape) * dtype.itemsize)
        if sys.platform == "linux":
            pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        else:
            pages = mmap.mmap(-1, size)
        return Buffer(_address_of(pages), dtype, shape, pages)

    def upload(self, array: NDArray[Any]) -> Buffer:
        return Buffer(array.ctypes.data, array.dtype, array.shape, array)

    def write(self, buffer: Buffer, array: NDArray[Any]) -> None:
        host_view(buffer)[...] = array

    def read(self, buffer: Buffer) -> NDArray[Any]:
        return host_view(buffer).copy()

    def clear(self, buffer: Buffer, first: int, end: int) -> None:
        written = host_view(buffer)[:, first:end]
        written[...] = 0
        if sys.platform == "linux" and not first and written.nbytes >= _SMALLEST_RETURNED:
            # The whole buffer is now zeros. The system can take back its whole pages, and supplies zeros if they are
            # used again.
            offset = buffer.address - _address_of(buffer.owner)
            start = round_up(offset, mmap.PAGESIZE)
            whole_pages = (offset + buffer.nbytes - start) // mmap.PAGESIZE
            buffer.owner.madvise(mmap.MADV_DONTNEED, start, whole_pages * mmap.PAGESIZE)

    def copy(self, source: Buffer, target: Buffer, columns: int) -> None:
        host_view(target)[:, :columns] = host_view(source)[:, :columns]


def host_view(buffer: Buffer) -> NDArray[Any]:
    """Return an array over a CPU buffer's own memory. It is valid only while the buffer lives."""
    memory = (ctypes.c_char * buffer.nbytes).from_address(buffer.address)
    return np.frombuffer(memoryview(memory), buffer.dtype).reshape(buffer.shape)


def _address_of(pages: mmap.mmap) -> int:
    return int(np.frombuffer(pages, np.uint8).ctypes.data)
