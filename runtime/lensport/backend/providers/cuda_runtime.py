"""One CUDA device through the CUDA runtime: its memory, its stream, and the capture of CUDA graphs.

ONNX Runtime's Python interface has no asynchronous copy and can't tell the free memory. Its own capture refuses a graph
with a `Loop`, and uses the global mode, in which any other thread's CUDA call breaks it. So this module calls the
runtime library that ONNX Runtime has loaded.
"""

import ctypes
import logging
import math
import sys
import weakref
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lensport.backend.buffers import Buffer
from lensport.backend.providers.provider import ProviderUnavailable
from lensport.backend.session import Call, CapturedRun
from lensport.errors import LensportError, first_line

# Buffers of this size or more come straight from CUDA. ONNX Runtime's pool doubles as it grows, which would waste too
# much for weights and caches.
_SMALLEST_UNPOOLED = 2**20
# These are the CUDA runtime's own constants.
_TO_DEVICE = 1
_TO_HOST = 2
_WITHIN_DEVICE = 3
_NON_BLOCKING_STREAM = 1
_CAPTURE_THIS_THREAD = 1
_MAJOR_ATTRIBUTE = 75
_MINOR_ATTRIBUTE = 76
# The first run grows the session's pool and tunes its kernels. The second shows that the pool has settled.
_RUNS_BEFORE_CAPTURE = 2

log = logging.getLogger("lensport")


class CudaRuntime:
    """A `Memory` on one GPU, with the one stream on which all its sessions and copies run in order."""

    def __init__(self, ort: Any, device_id: int) -> None:
        major = ort.cuda_version.partition(".")[0]
        try:
            self._library = ctypes.CDLL(f"cudart64_{major}.dll" if sys.platform == "win32" else f"libcudart.so.{major}")
        except OSError as error:
            missing = f"the CUDA {major} runtime is not installed; pip install 'lensport[gpu]'"
            raise ProviderUnavailable(missing) from error
        self._library.cudaGetErrorString.restype = ctypes.c_char_p
        count = ctypes.c_int()
        if status := self._library.cudaGetDeviceCount(ctypes.byref(count)):
            raise ProviderUnavailable(f"{self._text_of(status)}; CUDA 13 needs NVIDIA's driver 580 or later")
        if device_id >= count.value:
            raise ProviderUnavailable(f"there is no device {device_id}; CUDA finds {count.value}, numbered from 0")
        self._ort = ort
        self._device_id = device_id
        self.stream = ctypes.c_void_p()
        self._call("cudaStreamCreateWithFlags", ctypes.byref(self.stream), _NON_BLOCKING_STREAM)
        self._without_waiting = ort.RunOptions()
        self._without_waiting.add_run_config_entry("disable_synchronize_execution_providers", "1")

    @property
    def architecture(self) -> int:
        """The compute capability as NVIDIA writes it after `sm`: 89 for 8.9."""
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._call("cudaDeviceGetAttribute", ctypes.byref(major), _MAJOR_ATTRIBUTE, self._device_id)
        self._call("cudaDeviceGetAttribute", ctypes.byref(minor), _MINOR_ATTRIBUTE, self._device_id)
        return 10 * major.value + minor.value

    def free_and_total_bytes(self) -> tuple[int, int]:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self._call("cudaMemGetInfo", ctypes.byref(free), ctypes.byref(total))
        return free.value, total.value

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Buffer:
        """Allocate a buffer without clearing it. It is freed when nothing refers to it any more."""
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
        """Queue a copy to the device. CUDA has read the array by the time this returns, so it may then change."""
        source = np.ascontiguousarray(array, buffer.dtype)
        self._transfer(buffer.address, source.ctypes.data, source.nbytes, _TO_DEVICE)

    def read(self, buffer: Buffer) -> NDArray[Any]:
        array = np.empty(buffer.shape, buffer.dtype)
        self._transfer(array.ctypes.data, buffer.address, array.nbytes, _TO_HOST)
        self.synchronize()
        return array

    def clear(self, buffer: Buffer, first: int, end: int) -> None:
        pitch, width, rows = _rectangle(buffer, end - first)
        start = ctypes.c_void_p(buffer.address + first * buffer.dtype.itemsize)
        self._call("cudaMemset2DAsync", start, pitch, 0, width, rows, self.stream)

    def copy(self, source: Buffer, target: Buffer, columns: int) -> None:
        pitch, width, rows = _rectangle(source, columns)
        ends = ctypes.c_void_p(target.address), pitch, ctypes.c_void_p(source.address), pitch
        self._call("cudaMemcpy2DAsync", *ends, width, rows, _WITHIN_DEVICE, self.stream)

    def synchronize(self) -> None:
        """Wait for all the work on the stream."""
        self._call("cudaStreamSynchronize", self.stream)

    def forget_error(self) -> None:
        """Clear the last failure, such as running out of memory. The next kernel launch would report it again."""
        self._library.cudaGetLastError()

    def record(self, call: Call) -> CapturedRun:
        """Capture a call as a CUDA graph, and return a function that launches it without waiting.

        The graph's working memory stays in its session's pool, which never shrinks. Other runs may use that memory in
        between, since all of them are on one stream.
        """
        for _ in range(_RUNS_BEFORE_CAPTURE):
            call.run(self._without_waiting)
        self.synchronize()
        try:
            executable = self._capture(call)
        except Exception as error:  # ONNX Runtime's exceptions share no base class.
            log.warning("a CUDA graph was not captured, so its shape runs slower: %s", first_line(error))
            self.forget_error()
            return call.run
        finalizer = weakref.finalize(executable, self._library.cudaGraphExecDestroy, ctypes.c_void_p(executable.value))
        finalizer.atexit = False
        return partial(self._launch, executable, call)

    def _capture(self, call: Call) -> ctypes.c_void_p:
        graph, executable = ctypes.c_void_p(), ctypes.c_void_p()
        self._call("cudaStreamBeginCapture", self.stream, _CAPTURE_THIS_THREAD)
        try:
            call.run(self._without_waiting)
        finally:
            self._call("cudaStreamEndCapture", self.stream, ctypes.byref(graph))
        self._call("cudaGraphInstantiate", ctypes.byref(executable), graph, ctypes.c_ulonglong(0))
        self._call("cudaGraphDestroy", graph)
        return executable

    def _launch(self, executable: ctypes.c_void_p, _call: Call) -> None:
        """Launch a captured graph. `_call` is passed only to keep alive the buffers that the graph points into."""
        self._call("cudaGraphLaunch", executable, self.stream)

    def _transfer(self, target: int, source: int, size: int, direction: int) -> None:
        addresses = ctypes.c_void_p(target), ctypes.c_void_p(source)
        self._call("cudaMemcpyAsync", *addresses, ctypes.c_size_t(size), direction, self.stream)

    def _call(self, name: str, *arguments: object) -> None:
        # The current device belongs to the calling thread, and other code may have changed it.
        if status := self._library.cudaSetDevice(self._device_id) or getattr(self._library, name)(*arguments):
            raise LensportError(f"{name} failed: {self._text_of(status)}")

    def _text_of(self, status: int) -> str:
        return str(self._library.cudaGetErrorString(status).decode())


def _rectangle(buffer: Buffer, columns: int) -> tuple[ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t]:
    """Describe some columns of a `[rows, columns]` buffer as CUDA's pitch and width in bytes, and its height."""
    rows, all_columns = buffer.shape
    size = buffer.dtype.itemsize
    return ctypes.c_size_t(all_columns * size), ctypes.c_size_t(columns * size), ctypes.c_size_t(rows)
