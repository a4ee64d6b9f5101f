"""The CUDA provider, for an NVIDIA GPU. Its sessions share one copy of the weights, and one stream."""

import contextlib
import io
import platform
from functools import cached_property
from typing import Any

import numpy as np

from lensport.backend.backend import Backend, BackendOptions
from lensport.backend.buffers import Buffer
from lensport.backend.decoders.growing_cache import GrowingCache
from lensport.backend.decoders.portable import PortableDecoder
from lensport.backend.decoders.slot_cache import FEWEST_SLOTS, CacheSize
from lensport.backend.projection import BuiltInProjector, GraphProjector
from lensport.backend.providers.cuda_runtime import CudaRuntime
from lensport.backend.providers.cuda_sizing import fit_to_card, require_room_for_weights
from lensport.backend.providers.dlpack import CudaTensor
from lensport.backend.providers.half_graphs import HalfGraphs, StepBudget
from lensport.backend.providers.provider import Provider, ProviderUnavailable, release_of
from lensport.backend.readouts.dense import DenseReadout
from lensport.backend.session import Session
from lensport.bundle import layout
from lensport.bundle.folder import Bundle
from lensport.errors import EngineStopped, LensportError, first_line

# These are compute capabilities, as NVIDIA writes them after `sm`.
_TURING = 75
_AMPERE = 80
# ONNX Runtime 1.32's x86-64 wheel has no PTX for the driver to compile. Its kernels for sm80 run on any later sm8x.
_CARDS = {
    "sm75 (T4, RTX 20)": (75,),
    "sm80 to sm89 (A100, L4, RTX 30 and 40)": range(80, 90),
    "sm90 (H100, H200)": (90,),
    "sm120 (RTX 50)": (120,),
}


class CudaProvider(Provider):
    """A bundle on one NVIDIA GPU."""

    title = "CUDA"
    execution_provider = "CUDAExecutionProvider"

    def __init__(self, bundle: Bundle, options: BackendOptions) -> None:
        super().__init__(bundle, options)
        if self.execution_provider not in self.ort.get_available_providers():
            raise ProviderUnavailable("this is ONNX Runtime's CPU build; install 'lensport[gpu]' in its place")
        # ONNX Runtime is kept quiet, since any failure here is reported once, as an error of our own.
        self.ort.set_default_logger_severity(4)
        with contextlib.redirect_stdout(io.StringIO()):
            self.ort.preload_dlls()
            self.memory = CudaRuntime(self.ort, options.device_id)
            self._require_kernels()
            self._probe()

    @property
    def details(self) -> str:
        free, total = self.memory.free_and_total_bytes()
        return f"sm{self.memory.architecture}, {(total - free) / 1e9:.1f} of {total / 1e9:.1f} GB in use"

    def why_not_fused(self) -> str | None:
        reason = super().why_not_fused()
        if reason is None and self.build.dtype == "float32":
            return "fused attention has no float32 kernel on CUDA; export with --dtype bfloat16"
        return reason

    def fused(self, slots: int, context: int) -> Backend:
        graphs = HalfGraphs(self, self.memory, self.session)
        return fit_to_card(graphs, self.memory, slots, context).backend()

    def portable(self, slots: int, context: int) -> Backend:
        """Build the portable path. Its cache grows with use, so a request that outgrows the card fails by itself."""
        bundle = self.bundle
        budget = StepBudget.of_scale(1)
        size = CacheSize(max(FEWEST_SLOTS, slots), context, budget.sizes.chunk)
        vocabulary = len(bundle.unembedding)
        options = self.session_options()
        if self.build.dtype == "bfloat16":
            # Its products are float32, and a widened copy of the model would not fit most cards.
            self.widen_late(options)
        decoder = self.session(layout.DECODER, options)
        cache = GrowingCache(self.memory, self.session(layout.RESIZE), self.build.states)
        further = None
        if len(bundle.lenses) > 1:
            further = GraphProjector(self.memory, self.session(layout.PROJECTION), bundle.lenses)
        max_rows = max(1, budget.logits // vocabulary)
        return Backend(
            memory=self.memory,
            decoder=PortableDecoder(self.memory, decoder, cache, bundle, budget.sizes.tokens + size.slots),
            projector=BuiltInProjector(further),
            readout=DenseReadout(self.session(layout.READOUT), vocabulary, max_rows, ranks_on_host=False),
            cache_size=size,
            step_sizes=budget.sizes,
            max_cached_tokens=context,
            path="portable decoder",
            fused=False,
        )

    def require_working(self) -> None:
        """Check the GPU. After an error such as an illegal address, every later CUDA call of the process fails too."""
        self.memory.forget_error()
        try:
            self.memory.synchronize()
        except LensportError as error:
            raise EngineStopped(f"the GPU failed, and the server must be restarted: {error}") from error

    def session(self, name: str, options: Any = None) -> Session:
        """Load one of the bundle's graphs, over the shared weights and on the shared stream."""
        options = options or self.session_options()
        for key, value in self._weights.items():
            options.add_initializer(key, value)
        # Weights that the session loads itself then bypass its pool, which would keep them after they are reordered.
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
        place = ("cuda", self.options.device_id)
        return Session(self.load(name, options, self.providers), place, record=self.memory.record, kept=self._weights)

    @property
    def providers(self) -> list[Any]:
        """The execution providers and their options, as ONNX Runtime takes them."""
        options = {
            "device_id": str(self.options.device_id),
            "user_compute_stream": str(self.memory.stream.value),
            # By default a pool doubles whenever it grows.
            "arena_extend_strategy": "kSameAsRequested",
            # TF32 rounds products to 10 bits, which a replay of float32 values would rightly refuse.
            "use_tf32": "0",
        }
        return [(self.execution_provider, options), "CPUExecutionProvider"]

    @cached_property
    def _weights(self) -> dict[str, Any]:
        """The initializers that every session is given, since each would otherwise upload a copy of its own.

        Quantized experts are left to the one session that runs them, which keeps only its reordered copy.
        """
        bundle = self.bundle
        key = self.build.unembedding_key
        require_room_for_weights(bundle, self.memory)
        files = [bundle.embeddings, *bundle.decoder_weights]
        arrays = {name: file[name] for file in files for name in file.extents}
        for name in bundle.quantized_experts:
            del arrays[name], arrays[f"{name}.scales"]
        buffers = {name: self.memory.upload(array) for name, array in arrays.items()}
        buffers[layout.unpadded_key(key)] = buffers[key].rows(0, len(bundle.unembedding))
        self.memory.synchronize()
        return {name: self._lend(buffer) for name, buffer in buffers.items()}

    def _lend(self, buffer: Buffer) -> Any:
        """Wrap a buffer as an `OrtValue` without handing it over. Sessions share only memory that they don't own."""
        value = self.ort.OrtValue.from_dlpack(CudaTensor(buffer, self.options.device_id))
        value.owner = buffer
        return value

    def _require_kernels(self) -> None:
        """Refuse a GPU for which ONNX Runtime lacks a kernel that this bundle needs."""
        found = self.memory.architecture
        version = self.ort.__version__
        is_known_wheel = release_of(version) == [1, 32] and platform.machine().lower() in ("x86_64", "amd64")
        if found < _TURING or (is_known_wheel and not any(found in numbers for numbers in _CARDS.values())):
            missing = f"ONNX Runtime {version} has no kernels for this GPU's architecture, sm{found}"
            raise ProviderUnavailable(f"{missing}; it has them for {', '.join(_CARDS)}")
        if found < _AMPERE:
            names = (name for file in self.bundle.decoder_weights for name in file.extents)
            if any(name.startswith(layout.EXPERTS_PREFIX) for name in names):
                raise ProviderUnavailable(f"a mixture of experts needs sm80 or later, and this GPU is sm{found}")
            if self.build.dtype == "bfloat16":
                too_old = f"bfloat16 needs sm80 or later, and this GPU is sm{found}"
                raise ProviderUnavailable(f"{too_old}; export with --dtype float16")

    def _probe(self) -> None:
        """Run one small graph. The GPU build lists CUDA even when its libraries are missing, so only a run can tell."""
        dtype = np.float16 if self.build.dtype == "float16" else np.float32
        inputs = {"state": np.zeros((1, 1, 1), dtype), "pads": np.ones(6, np.int64)}
        try:
            session = self.load(layout.RESIZE, self.session_options(), self.providers)
            if session.get_providers()[0] != self.execution_provider:
                raise LensportError("ONNX Runtime could not start it; it needs cuBLAS 13 and cuDNN 9")
            session.run(None, inputs)
        except Exception as error:  # ONNX Runtime's exceptions share no base class.
            raise ProviderUnavailable(f"on this sm{self.memory.architecture} GPU, {first_line(error)}") from error
