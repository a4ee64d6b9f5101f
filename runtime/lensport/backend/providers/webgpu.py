"""The WebGPU provider, for Apple, AMD, Intel and NVIDIA GPUs, through ONNX Runtime's plug-in.

The weights stay in float16 on the device, and all arithmetic is in float32. WebGPU's float16 products also add up in
float16, which over 2,048 terms is 30 times as far off as rounding the sum once.
"""

import os
import sys
from functools import cache, cached_property
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lensport.backend.backend import Backend, BackendOptions, StepSizes
from lensport.backend.decoders.decoder import DecoderShape
from lensport.backend.decoders.single import SingleDecoder, SingleSessions
from lensport.backend.decoders.slot_cache import FEWEST_SLOTS, CacheSize
from lensport.backend.memory import HostMemory
from lensport.backend.opaque import DeviceTensor, OpaqueSession
from lensport.backend.providers import vulkan
from lensport.backend.providers.provider import Provider, ProviderUnavailable, onnx_runtime, tokens_worth_caching
from lensport.backend.readouts.opaque import OpaqueProjector, OpaqueReadout
from lensport.bundle import layout
from lensport.bundle.folder import Bundle
from lensport.errors import EngineStopped, LensportError, first_line

# The plug-in itself reads this environment variable.
ALLOW_SOFTWARE = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"
# Steps are small, since the same GPU draws the user's screen, and the system resets a GPU that is busy for seconds.
_STEP_SIZES = StepSizes(tokens=128, chunk=128, first_chunk=4, readout_rows=1024)
# From 32 tokens on, the plug-in's attention takes another kernel. On Mesa's software driver that one is wrong for every
# token past the first subgroup, so it has never been seen to work.
_LONGEST_RUN = 31
# The plug-in's QMoE has a workgroup for each token, which adds to each chosen expert's count of tokens while the first
# workgroup may still be zeroing those counts. Tokens then lose an expert. Its kernel for a single token has no counts.
_LONGEST_RUN_OF_QUANTIZED_EXPERTS = 1


def is_installed() -> bool:
    return find_spec("onnxruntime_ep_webgpu") is not None


class SingleSequenceProvider(Provider):
    """A provider that runs WebGPU's graphs, on any device. An export validates those graphs with it on the CPU."""

    device = "cpu"

    def upload(self, array: NDArray[Any]) -> DeviceTensor:
        return self.ort.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(array))

    def fused(self, slots: int, context: int) -> Backend:
        bundle = self.bundle
        states = self.build.webgpu_states
        size = CacheSize(max(FEWEST_SLOTS, slots), context, _STEP_SIZES.chunk)
        plain, editing = [self.opaque_session(name, widen_late=True) for name in layout.WEBGPU_DECODERS]
        longest_run = _LONGEST_RUN_OF_QUANTIZED_EXPERTS if bundle.quantized_experts else _LONGEST_RUN
        sessions = SingleSessions(plain, editing, self.opaque_session(layout.WEBGPU_RESIZE), longest_run)
        max_tokens = _STEP_SIZES.tokens + size.slots
        return Backend(
            memory=HostMemory(),
            decoder=SingleDecoder(sessions, self.upload, states, DecoderShape.of(bundle), max_tokens),
            projector=OpaqueProjector(self.opaque_session(layout.PROJECTION), self.upload, bundle.lenses),
            readout=OpaqueReadout(self.opaque_session(layout.WEBGPU_READOUT), len(bundle.unembedding)),
            cache_size=size,
            step_sizes=_STEP_SIZES,
            max_cached_tokens=tokens_worth_caching(states),
            path=f"fused decoder in float32 over float16 weights, {size.slots} caches of up to {context} tokens",
            fused=True,
        )

    def portable(self, slots: int, context: int) -> Backend:
        raise LensportError("WebGPU has no portable decoder; use --provider cpu")

    def opaque_session(self, name: str, *, widen_late: bool = False) -> OpaqueSession:
        """Load a graph, and upload the weights that it names if they are not on the device yet.

        The graphs take their weights as inputs, since WebGPU's sessions can't share an initializer.
        """
        options = self.session_options()
        if widen_late:
            self.widen_late(options)
        loaded = self.load(name, options)
        names = [each.name for each in loaded.get_inputs() if each.name in self._stored]
        for key in names:
            if key not in self._weights:
                self._weights[key] = self.upload(self._stored[key])
        return OpaqueSession(loaded, self.device, {key: self._weights[key] for key in names})

    @cached_property
    def _stored(self) -> dict[str, NDArray[Any]]:
        files = [self.bundle.embeddings, *self.bundle.decoder_weights]
        return {name: file[name] for file in files for name in file.extents}

    @cached_property
    def _weights(self) -> dict[str, DeviceTensor]:
        return {}


class WebGpuProvider(SingleSequenceProvider):
    """A bundle on the GPU that the WebGPU plug-in chooses."""

    title = "WebGPU"
    execution_provider = "WebGpuExecutionProvider"
    device = "webgpu"

    def __init__(self, bundle: Bundle, options: BackendOptions) -> None:
        super().__init__(bundle, options)
        if not is_installed():
            raise ProviderUnavailable("its plug-in is not installed; pip install 'lensport[webgpu]'")
        if options.device_id:
            raise ProviderUnavailable("it takes the system's quickest GPU itself, so leave out --device-id")
        self._adapter, self._is_software = self._find_adapter()
        if reason := self.why_not_fused():
            raise ProviderUnavailable(reason)
        try:
            self._probe = self.opaque_session(layout.WEBGPU_RESIZE)
            self._run_probe()
        except Exception as error:  # ONNX Runtime's exceptions share no base class.
            raise ProviderUnavailable(first_line(error)) from error

    @property
    def details(self) -> str:
        return "a software driver" if self._is_software else "the system's quickest GPU"

    def why_not_fused(self) -> str | None:
        if self.build.webgpu_states:
            return None
        if self.build.dtype != "float16" or self.build.format_version < 3:
            kind = self.build.dtype if self.build.dtype != "float16" else f"of format {self.build.format_version}"
            return f"this bundle is {kind}; export the model again with --dtype float16 --lens BUNDLE"
        return self.build.unfused_reason

    def require_working(self) -> None:
        try:
            self._run_probe()
        except Exception as error:  # ONNX Runtime's exceptions share no base class.
            raise EngineStopped(f"the GPU failed, and the server must be restarted: {first_line(error)}") from error

    def upload(self, array: NDArray[Any]) -> DeviceTensor:
        tensor = self._probe.session.create_ortvalue_from_shape_and_type(array.shape, array.dtype.type, self.device)
        tensor.update_inplace(np.asarray(array))
        return tensor

    def session_options(self) -> Any:
        options = super().session_options()
        options.add_provider_for_devices([self._adapter], {"enableInt64": "1", "powerPreference": "high-performance"})
        return options

    def _find_adapter(self) -> tuple[Any, bool]:
        """Return the plug-in's device, and whether it is a software one, which only `--provider webgpu` may use."""
        _register_plugin()
        found = [each for each in self.ort.get_ep_devices() if each.ep_name == self.execution_provider]
        gpus = [each for each in found if each.device.type == self.ort.OrtHardwareDeviceType.GPU]
        if gpus and (sys.platform != "linux" or vulkan.has_gpu()):
            return gpus[0], False
        if found and self.options.provider == "webgpu" and os.environ.get(ALLOW_SOFTWARE) == "1":
            return found[0], True
        needs = ", which on Linux takes libvulkan1 and the GPU's Vulkan driver" if sys.platform == "linux" else ""
        software = f"a software driver is used only with --provider webgpu and {ALLOW_SOFTWARE}=1"
        raise ProviderUnavailable(f"no GPU was found{needs}; {software}")

    def _run_probe(self) -> None:
        """Run a small graph and check its result, since a lost device may compute nothing and raise no error."""
        ones = np.ones((1, 1, 1, 4), np.float32)
        inputs = {"state": ones, "length": np.array([1]), "zeros_shape": np.array(ones.shape)}
        if self._probe.run(inputs, ["resized"])["resized"].sum() != ones.size:
            raise LensportError("the device no longer computes")


@cache
def _register_plugin() -> None:
    import onnxruntime_ep_webgpu

    ort = onnx_runtime()
    ort.set_default_logger_severity(3)
    ort.register_execution_provider_library("webgpu", onnxruntime_ep_webgpu.get_library_path())
