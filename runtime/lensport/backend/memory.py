"""What the back end asks of a device's memory, and the host's own."""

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
_SMALLEST_RETURNED = 2**16


class Memory(Protocol):
    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Buffer: ...

    def upload(self, array: NDArray[Any]) -> Buffer:
        """A contiguous array that will not change."""

    def write(self, buffer: Buffer, array: NDArray[Any]) -> None: ...

    def read(self, buffer: Buffer) -> NDArray[Any]:
        """A copy, made after all the work that is queued."""

    def clear(self, buffer: Buffer, first: int, end: int) -> None:
        """Zero columns `first` to `end` of a `[rows, columns]` buffer, whose later columns are zeros already."""

    def copy(self, source: Buffer, target: Buffer, columns: int) -> None:
        """Copy the first `columns` between two `[rows, columns]` buffers of one shape."""


class HostMemory:
    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Buffer:
        """Address space only: a page becomes resident when it is first written."""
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
            offset = buffer.address - _address_of(buffer.owner)
            start = round_up(offset, mmap.PAGESIZE)
            whole_pages = (offset + buffer.nbytes - start) // mmap.PAGESIZE
            buffer.owner.madvise(mmap.MADV_DONTNEED, start, whole_pages * mmap.PAGESIZE)

    def copy(self, source: Buffer, target: Buffer, columns: int) -> None:
        host_view(target)[:, :columns] = host_view(source)[:, :columns]


def host_view(buffer: Buffer) -> NDArray[Any]:
    """A CPU buffer's own memory, valid while the buffer lives."""
    memory = (ctypes.c_char * buffer.nbytes).from_address(buffer.address)
    return np.frombuffer(memoryview(memory), buffer.dtype).reshape(buffer.shape)


def _address_of(pages: mmap.mmap) -> int:
    return int(np.frombuffer(pages, np.uint8).ctypes.data)
