"""Lend GPU memory that lensport owns to ONNX Runtime, through DLPack."""

import ctypes
from typing import Any

from lensport.backend.buffers import Buffer
from lensport.backend.memory import host_view
from lensport.bundle.tensors import BFLOAT16

# These are DLPack's `kDLCUDA` and `kDLBfloat`.
_CUDA = 2
_BFLOAT = 4
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Header(ctypes.Structure):
    """The start of DLPack's `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


class CudaTensor:
    """A GPU buffer that can be exported through DLPack.

    NumPy builds the description as if the buffer were on the host, without reading it. Only the device, and the type of
    a bfloat16 buffer, are then corrected.
    """

    def __init__(self, buffer: Buffer, device_id: int) -> None:
        self._buffer = buffer
        self._device_id = device_id

    def __dlpack__(self, **_: Any) -> Any:
        capsule = host_view(self._buffer).__dlpack__()
        header = _Header.from_address(_pointer_of(capsule, b"dltensor"))
        header.device_type, header.device_id = _CUDA, self._device_id
        if self._buffer.dtype == BFLOAT16:
            header.type_code = _BFLOAT
        return capsule
