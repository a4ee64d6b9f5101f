"""ONNX Runtime on one provider: its sessions, and tensors that stay on its device."""

import contextlib
import io
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from lensport.backend.cores import usable_cores
from lensport.errors import LensportError, brief, first_line

Provider = Literal["auto", "cuda", "cpu"]
_CUDA, _CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


def onnx_runtime() -> Any:
    """Imported late, so that a missing extra is one line, and never with telemetry."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        import onnxruntime
    except ImportError as error:
        raise LensportError(
            "ONNX Runtime is missing: pip install 'lensport[cpu]', or 'lensport[gpu]' for CUDA"
        ) from error
    return onnxruntime


@dataclass(frozen=True, slots=True)
class Buffer:
    """A tensor on the device, or a run of its first axis. `owner` keeps the memory alive."""

    owner: Any
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int = 0

    def rows(self, first: int, count: int) -> "Buffer":
        stride = math.prod(self.shape[1:]) * self.dtype.itemsize
        return Buffer(self.owner, self.dtype, (count, *self.shape[1:]), self.offset + first * stride)

    def reshaped(self, *shape: int) -> "Buffer":
        return Buffer(self.owner, self.dtype, shape, self.offset)

    def binding(self) -> tuple[Any, ...]:
        """The arguments that `bind_input` and `bind_output` take after the name."""
        return self.owner.device_name(), 0, self.dtype.type, self.shape, self.owner.data_ptr() + self.offset

    def to_host(self) -> NDArray[Any]:
        first = self.offset // self.dtype.itemsize
        flat: NDArray[Any] = self.owner.numpy().reshape(-1)
        return flat[first : first + math.prod(self.shape)].reshape(self.shape).copy()


class Device:
    """`name` is the provider that was really got. `fallback_reason` says why `auto` passed over a CUDA build."""

    def __init__(self, provider: Provider, threads: int | None, probe: Path) -> None:
        if provider not in ("auto", "cuda", "cpu"):
            raise LensportError(f"the provider must be auto, cuda or cpu, not {brief(provider)}")
        self.ort = onnx_runtime()
        self.threads = threads or usable_cores()
        self.name: str = "cpu"
        self.fallback_reason: str | None = None
        if provider != "cpu" and _CUDA in self.ort.get_available_providers():
            self.fallback_reason = self._try_cuda(probe)
        if provider == "cuda" and self.name != "cuda":
            reason = self.fallback_reason or "this is ONNX Runtime's CPU build; install 'lensport[gpu]' in its place"
            raise LensportError(f"the CUDA provider is not available: {reason}")

    @property
    def provider(self) -> str:
        return _CUDA if self.name == "cuda" else _CPU

    def session_options(self, threads: int | None = None) -> Any:
        options = self.ort.SessionOptions()
        options.intra_op_num_threads = threads or self.threads
        options.log_severity_level = 4
        # A pattern is kept for every input shape ever seen, and shapes here vary without end.
        options.enable_mem_pattern = False
        # The sessions take turns, and one's spinning threads would hold the cores that the next needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return options

    def session(
        self, path: Path, shared: Mapping[str, Any] = {}, *, low_memory: bool = False, threads: int | None = None
    ) -> Any:
        """`shared` initializers replace the graph's own. A `low_memory` session gives up some speed for memory."""
        options = self.session_options(threads)
        options.add_session_config_entry("session.disable_prepacking", "1" if low_memory else "0")
        options.enable_cpu_mem_arena = not low_memory
        for name, value in shared.items():
            options.add_initializer(name, value)
        # TF32 rounds products to 10 bits, which a replay of float32 values would rightly refuse.
        providers = [(_CUDA, {"use_tf32": "0"}), _CPU] if self.name == "cuda" else [_CPU]
        try:
            session = self.ort.InferenceSession(path, options, providers=providers, enable_fallback=0)
        except Exception as error:  # ONNX Runtime's exceptions share no base class.
            raise LensportError(f"ONNX Runtime can't load {path}: {first_line(error)}") from error
        if session.get_providers()[0] != self.provider:
            raise LensportError("its libraries (CUDA 13, cuDNN 9) did not load")
        return session

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Buffer:
        if self.name == "cpu":
            return Buffer(self.ort.OrtValue.ortvalue_from_numpy(np.empty(shape, dtype)), dtype, tuple(shape))
        return Buffer(
            self.ort.OrtValue.ortvalue_from_shape_and_type(list(shape), dtype.type, "cuda"),
            dtype,
            tuple(shape),
        )

    def upload(self, array: NDArray[Any]) -> Buffer:
        """On the CPU the array's own memory is used."""
        return Buffer(self.ort.OrtValue.ortvalue_from_numpy(array, self.name), array.dtype, array.shape)

    def shareable(self, array: NDArray[Any]) -> Any:
        """An initializer for several sessions. ONNX Runtime takes only memory that it does not own itself."""
        value = self.upload(array).owner
        return value if self.name == "cpu" else self.ort.OrtValue.from_dlpack(value)

    def _try_cuda(self, probe: Path) -> str | None:
        """Without its libraries the GPU wheel still lists CUDA, so only a session tells."""
        self.ort.set_default_logger_severity(4)
        self.name = "cuda"
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                self.ort.preload_dlls()
                self.session(probe, threads=1)
        except LensportError as error:
            self.name = "cpu"
            return str(error)
        return None


def run_to_host(
    session: Any, inputs: Mapping[str, NDArray[Any] | Buffer], outputs: Sequence[str]
) -> list[NDArray[Any]]:
    binding = session.io_binding()
    for name, value in inputs.items():
        if isinstance(value, Buffer):
            binding.bind_input(name, *value.binding())
        else:
            binding.bind_cpu_input(name, value)
    for name in outputs:
        binding.bind_output(name)
    session.run_with_iobinding(binding)
    return list(binding.copy_outputs_to_cpu())
