"""The memory of the CPU and of a CUDA device, behind one interface."""

import ctypes
import math
import mmap
import sys
import weakref
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from lensport.backend.buffers import Buffer, round_up
from lensport.errors import LensportError

# Python names this flag only from 3.13 on. Without it, Linux refuses one mapping larger than the machine's memory.
_MAP_NORESERVE = 0x4000
# ONNX Runtime's pool doubles as it grows, which weights and caches can't afford.
_SMALLEST_UNPOOLED = 2**20
_SMALLEST_RETURNED = 2**16
_TO_DEVICE, _TO_HOST, _NON_BLOCKING = 1, 2, 1


class Memory(Protocol):
    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Buffer: ...

    def upload(self, array: NDArray[Any]) -> Buffer:
        """A contiguous array that will not change."""

    def write(self, buffer: Buffer, array: NDArray[Any]) -> None: ...

    def read(self, buffer: Buffer) -> NDArray[Any]:
        """A copy, made after all the work that is queued."""

    def clear(self, buffer: Buffer, used: int) -> None:
        """Make a `[rows, columns]` buffer all zeros again, where only the first `used` columns were written."""

    def free_bytes(self) -> int | None:
        """None where memory is taken only as it is touched."""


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

    def clear(self, buffer: Buffer, used: int) -> None:
        written = host_view(buffer)[:, :used]
        written[...] = 0
        if sys.platform == "linux" and written.nbytes >= _SMALLEST_RETURNED:
            offset = buffer.address - _address_of(buffer.owner)
            start = round_up(offset, mmap.PAGESIZE)
            whole_pages = (offset + buffer.nbytes - start) // mmap.PAGESIZE
            buffer.owner.madvise(mmap.MADV_DONTNEED, start, whole_pages * mmap.PAGESIZE)

    def free_bytes(self) -> None:
        return None


def host_view(buffer: Buffer) -> NDArray[Any]:
    """A CPU buffer's own memory, valid while the buffer lives."""
    memory = (ctypes.c_char * buffer.nbytes).from_address(buffer.address)
    return np.frombuffer(memoryview(memory), buffer.dtype).reshape(buffer.shape)


def _address_of(pages: mmap.mmap) -> int:
    return int(np.frombuffer(pages, np.uint8).ctypes.data)


class CudaMemory:
    """One GPU, and the one stream on which all its sessions and copies run in order.

    ONNX Runtime's Python interface has no asynchronous copy and can't tell the free memory, so this calls the CUDA
    runtime that it has loaded.
    """

    def __init__(self, ort: Any, device_id: int) -> None:
        major = ort.cuda_version.partition(".")[0]
        try:
            self._library = ctypes.CDLL(f"cudart64_{major}.dll" if sys.platform == "win32" else f"libcudart.so.{major}")
        except OSError as error:
            raise LensportError(f"the CUDA {major} runtime is not installed; pip install 'lensport[gpu]'") from error
        self._library.cudaGetErrorString.restype = ctypes.c_char_p
        count = ctypes.c_int()
        if status := self._library.cudaGetDeviceCount(ctypes.byref(count)):
            raise LensportError(
                f"{self._text_of(status)}; CUDA 13 needs NVIDIA's driver 580 or later, and a Turing or newer GPU"
            )
        if device_id >= count.value:
            raise LensportError(f"there is no device {device_id}; CUDA finds {count.value}, numbered from 0")
        self._ort, self._device_id = ort, device_id
        self.stream = ctypes.c_void_p()
        self._call("cudaStreamCreateWithFlags", ctypes.byref(self.stream), _NON_BLOCKING)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Buffer:
        size = max(1, math.prod(shape) * dtype.itemsize)
        if size < _SMALLEST_UNPOOLED:
            value = self._ort.OrtValue.ortvalue_from_shape_and_type([size], np.uint8, "cuda", self._device_id)
            return Buffer(value.data_ptr(), dtype, shape, value)
        address = ctypes.c_void_p()
        self._call("cudaMalloc", ctypes.byref(address), ctypes.c_size_t(size))
        weakref.finalize(address, self._library.cudaFree, ctypes.c_void_p(address.value)).atexit = False
        return Buffer(address.value or 0, dtype, shape, address)

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Buffer:
        buffer = self.empty(shape, dtype)
        self._call("cudaMemsetAsync", ctypes.c_void_p(buffer.address), 0, ctypes.c_size_t(buffer.nbytes), self.stream)
        return buffer

    def upload(self, array: NDArray[Any]) -> Buffer:
        buffer = self.empty(array.shape, array.dtype)
        self.write(buffer, array)
        return buffer

    def write(self, buffer: Buffer, array: NDArray[Any]) -> None:
        """CUDA has taken its own copy of pageable memory when the call returns, so the array may then change."""
        source = np.ascontiguousarray(array, buffer.dtype)
        self._copy(buffer.address, source.ctypes.data, source.nbytes, _TO_DEVICE)

    def read(self, buffer: Buffer) -> NDArray[Any]:
        array = np.empty(buffer.shape, buffer.dtype)
        self._copy(array.ctypes.data, buffer.address, array.nbytes, _TO_HOST)
        self.synchronize()
        return array

    def clear(self, buffer: Buffer, used: int) -> None:
        rows, columns = buffer.shape
        pitch, width = (ctypes.c_size_t(count * buffer.dtype.itemsize) for count in (columns, used))
        address = ctypes.c_void_p(buffer.address)
        self._call("cudaMemset2DAsync", address, pitch, 0, width, ctypes.c_size_t(rows), self.stream)

    def free_bytes(self) -> int:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self._call("cudaMemGetInfo", ctypes.byref(free), ctypes.byref(total))
        return free.value

    def synchronize(self) -> None:
        self._call("cudaStreamSynchronize", self.stream)

    def _copy(self, target: int, source: int, size: int, direction: int) -> None:
        addresses = ctypes.c_void_p(target), ctypes.c_void_p(source)
        self._call("cudaMemcpyAsync", *addresses, ctypes.c_size_t(size), direction, self.stream)

    def _call(self, name: str, *arguments: object) -> None:
        # The current device belongs to the calling thread, and other code may have changed it.
        if status := self._library.cudaSetDevice(self._device_id) or getattr(self._library, name)(*arguments):
            raise LensportError(f"{name} failed: {self._text_of(status)}")

    def _text_of(self, status: int) -> str:
        return str(self._library.cudaGetErrorString(status).decode())
