"""The base class of the execution providers, and the import of ONNX Runtime itself."""

import os
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from lensport.backend.backend import Backend, BackendOptions
from lensport.backend.decoders.slot_cache import CacheSize
from lensport.backend.host import available_memory
from lensport.bundle.folder import Bundle
from lensport.errors import LensportError, first_line
from lensport_schemas.manifest import State

# Cached prefixes that are kept on the host may take this share of its free memory.
_SHARE_FOR_PREFIXES = 0.125


class ProviderUnavailable(LensportError):
    """This machine can't run the bundle on that provider. `auto` then tries the next one."""


class DoesNotFit(LensportError):
    """The device has too little memory, so the other decoder is not worth trying either."""


def onnx_runtime() -> Any:
    """Import ONNX Runtime with its telemetry off. The import is late so that a missing extra gives a short error."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        import onnxruntime
    except ImportError as error:
        raise LensportError(
            "ONNX Runtime is missing: pip install 'lensport[cpu]', or 'lensport[gpu]' for CUDA"
        ) from error
    return onnxruntime


class Provider(ABC):
    """One bundle on one device, from which a backend can be built.

    The constructor raises `ProviderUnavailable` if the device can't be used.
    """

    title: ClassVar[str]
    # This is ONNX Runtime's name for the provider.
    execution_provider: ClassVar[str]
    # An export runs only the CPU's kernels, so other providers get a longer check at start-up.
    validated_at_export: ClassVar[bool] = False

    def __init__(self, bundle: Bundle, options: BackendOptions) -> None:
        self.bundle = bundle
        self.options = options
        self.build = bundle.manifest.lensport
        self.warnings: list[str] = []
        self.ort = onnx_runtime()
        needed = self.build.min_onnxruntime
        found = self.ort.__version__
        if release_of(found) < release_of(needed):
            raise LensportError(f"this bundle needs ONNX Runtime {needed}, not {found}")

    @property
    @abstractmethod
    def details(self) -> str:
        """A few words on the device, for the log."""

    @abstractmethod
    def fused(self, slots: int, context: int) -> Backend:
        """Build the fast path, with up to `slots` cache slots of up to `context` tokens."""

    @abstractmethod
    def portable(self, slots: int, context: int) -> Backend:
        """Build the portable path, over `decoder.onnx`, with the same limits as `fused`."""

    @abstractmethod
    def require_working(self) -> None:
        """Raise `EngineStopped` if the device can run no more steps. The engine calls this after a step has failed."""

    def why_not_fused(self) -> str | None:
        """Return the reason why the fast path can't serve this bundle here, or None if it can."""
        if self.build.format_version < 2:
            return "this bundle is of format 1; export it again"
        return self.build.unfused_reason

    def session_options(self) -> Any:
        """Return new `SessionOptions` with the settings that all of this provider's sessions share."""
        options = self.ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        # ONNX Runtime would keep a memory plan for every input shape that it ever saw, and shapes here vary without
        # end.
        options.enable_mem_pattern = False
        # The sessions take turns, and one's spinning threads would hold the cores that the next needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return options

    def load(self, name: str, options: Any, providers: list[Any] | None = None) -> Any:
        """Create ONNX Runtime's session for one of the bundle's graphs."""
        path = self.bundle.folder / name
        try:
            session = self.ort.InferenceSession(path, options, providers=providers, enable_fallback=0)
        except Exception as error:  # ONNX Runtime's exceptions share no base class.
            raise LensportError(f"ONNX Runtime can't load {path}: {first_line(error)}") from error
        return session

    def widen_late(self, options: Any) -> None:
        """Make a session widen each 16-bit weight just before its use, and keep no float32 copy of it."""
        # The file's order of nodes is what makes each weight wait, and any rewrite of the graph would change it.
        options.graph_optimization_level = self.ort.GraphOptimizationLevel.ORT_DISABLE_ALL

    def fused_states(self, dtype: str) -> list[State]:
        """Return the states of the fused decoder that computes in this dtype."""
        return next(graphs.states for graphs in self.build.fused if graphs.dtype == dtype)


def tokens_worth_caching(states: list[State]) -> int:
    """Return how many tokens the prefix cache may hold, if its slots take the host's memory as they fill."""
    attention = [state for state in states if "length" in state.shape]
    one_slot = CacheSize(slots=1, context=1, chunk=0)
    bytes_a_token = max(1, one_slot.nbytes(attention) // one_slot.capacity)
    return int(_SHARE_FOR_PREFIXES * available_memory()) // bytes_a_token


def release_of(version: str) -> list[int]:
    """Return a version's major and minor numbers, such as `[1, 32]` for 1.32.1."""
    return [int(part) for part in version.split(".")[:2]]
