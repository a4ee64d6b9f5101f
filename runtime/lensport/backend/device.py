"""ONNX Runtime on one provider: its memory and its sessions."""

import contextlib
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from numpy.typing import NDArray

from lensport.backend.cores import usable_cores
from lensport.backend.dlpack import CudaTensor
from lensport.backend.memory import CudaMemory, HostMemory, Memory
from lensport.backend.session import ELEMENT_TYPES, Session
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


class Device:
    """`name` is the provider that was really got. `fallback_reason` says why `auto` passed over a CUDA build.

    `probe` is any small graph.
    """

    def __init__(self, provider: Provider, probe: Path, *, threads: int | None = None, device_id: int = 0) -> None:
        if provider not in ("auto", "cuda", "cpu"):
            raise LensportError(f"the provider must be auto, cuda or cpu, not {brief(provider)}")
        if device_id < 0:
            raise LensportError(f"device_id can't be {device_id}")
        self.ort = onnx_runtime()
        self.threads = threads or usable_cores()
        self.memory: Memory = HostMemory()
        self.fallback_reason: str | None = None
        self._device_id = device_id
        if provider != "cpu" and _CUDA in self.ort.get_available_providers():
            self.fallback_reason = self._try_cuda(probe)
        # Whoever names a card wants no other device.
        if self.name != "cuda" and (provider == "cuda" or (provider == "auto" and device_id)):
            reason = self.fallback_reason or "this is ONNX Runtime's CPU build; install 'lensport[gpu]' in its place"
            raise LensportError(f"the CUDA provider is not available: {reason}")

    @property
    def name(self) -> str:
        return "cuda" if isinstance(self.memory, CudaMemory) else "cpu"

    @property
    def provider(self) -> str:
        return _CUDA if self.name == "cuda" else _CPU

    def session_options(self) -> Any:
        options = self.ort.SessionOptions()
        options.intra_op_num_threads = self.threads if self.name == "cpu" else 1
        options.log_severity_level = 4
        # A pattern is kept for every input shape ever seen, and shapes here vary without end.
        options.enable_mem_pattern = False
        # The sessions take turns, and one's spinning threads would hold the cores that the next needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return options

    def session(
        self,
        path: Path,
        shared: Mapping[str, Any] = {},
        *,
        low_memory: bool = False,
        capture: bool = False,
        packed: bool = True,
        widens: bool = False,
        pooled: bool = True,
    ) -> Session:
        """`shared` initializers replace the graph's own.

        On the CPU, a `packed` session keeps a private copy of each product's weights, in the order that is quickest.
        A `low_memory` one keeps no copy at all. If it `widens` 16-bit weights, it does so each time that one is used.
        A `pooled` one keeps its working memory between runs.
        """
        options, capture = self.session_options(), capture and self.name == "cuda"
        options.add_session_config_entry("session.disable_prepacking", "0" if packed and not low_memory else "1")
        options.enable_cpu_mem_arena = pooled
        if low_memory and widens:
            # The file's order of nodes is what makes each weight wait until it is used, and rewrites would change it.
            options.graph_optimization_level = self.ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        for name, value in shared.items():
            options.add_initializer(name, value)
        try:
            session = self.ort.InferenceSession(
                path,
                options,
                providers=self._providers(capture),
                enable_fallback=0,
                disabled_optimizers=["ConstantFolding"] if low_memory else [],
            )
        except Exception as error:  # ONNX Runtime's exceptions share no base class.
            raise LensportError(f"ONNX Runtime can't load {path}: {first_line(error)}") from error
        if session.get_providers()[0] != self.provider:
            raise LensportError("ONNX Runtime could not start it; it needs cuBLAS and cuDNN 9 for CUDA 13")
        place = (self.name, self._device_id if self.name == "cuda" else 0)
        return Session(self.ort, session, place, captures=capture, kept=dict(shared))

    def shareable(self, array: NDArray[Any]) -> Any:
        """An initializer for several sessions. ONNX Runtime takes only memory that it does not own itself."""
        values, kind = self.ort.OrtValue, ELEMENT_TYPES[array.dtype]
        if not isinstance(self.memory, CudaMemory):
            return values.ortvalue_from_numpy_with_onnx_type(array, kind)
        buffer = self.memory.upload(array)
        self.memory.synchronize()
        value = values.from_dlpack(CudaTensor(buffer, self._device_id))
        value.owner = buffer
        return value

    def _providers(self, capture: bool) -> list[Any]:
        if not isinstance(self.memory, CudaMemory):
            return [_CPU]
        options = {
            "device_id": str(self._device_id),
            "user_compute_stream": str(self.memory.stream.value),
            "enable_cuda_graph": str(int(capture)),
            # TF32 rounds products to 10 bits, which a replay of float32 values would rightly refuse.
            "use_tf32": "0",
        }
        return [(_CUDA, options), _CPU]

    def _try_cuda(self, probe: Path) -> str | None:
        """Without its libraries the GPU wheel still lists CUDA, so only a session tells."""
        self.ort.set_default_logger_severity(4)
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                self.ort.preload_dlls()
                self.memory = CudaMemory(self.ort, self._device_id)
                self.session(probe)
        except LensportError as error:
            self.memory = HostMemory()
            return str(error)
        return None
