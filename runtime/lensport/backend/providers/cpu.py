"""The CPU provider. It computes in float32 whatever the bundle stores, and finds top tokens with the int8 screen."""

from typing import Any

from lensport.backend.backend import Backend, BackendOptions, StepSizes
from lensport.backend.decoders.decoder import DecoderShape
from lensport.backend.decoders.fused import FusedDecoder
from lensport.backend.decoders.growing_cache import GrowingCache
from lensport.backend.decoders.portable import PortableDecoder
from lensport.backend.decoders.slot_cache import FEWEST_SLOTS, CacheSize, SlotCache
from lensport.backend.host import available_memory, usable_cores
from lensport.backend.memory import HostMemory
from lensport.backend.projection import BuiltInProjector, GraphProjector
from lensport.backend.providers.provider import Provider, tokens_worth_caching
from lensport.backend.readouts.dense import DenseReadout
from lensport.backend.readouts.int8 import Int8Readout
from lensport.backend.readouts.readout import Readout
from lensport.backend.session import Session
from lensport.bundle import layout
from lensport.bundle.folder import Bundle

# One product gives at most this many logits. The int8 product reaches full speed with fewer rows, since its weights are
# packed beforehand.
_SCREEN_LOGITS = 5 * 2**20
_DENSE_LOGITS = 8 * 2**20
# With fewer rows than this, a product would spend most of its time reading the unembedding.
_FEWEST_ROWS = 96
# One step reads out about this many logits, which keeps it under about a second however large the vocabulary is.
_STEP_LOGITS = 10**8
_FEWEST_STEP_ROWS = 1024
_MOST_STEP_ROWS = 8192
# The weights may take this share of the free memory. The rest is for the cache and for a step's tensors.
_MOST_FOR_WEIGHTS = 0.8


class CpuProvider(Provider):
    """A bundle on the CPU.

    Sessions usually keep a private float32 copy of each product's weights, packed in the order that is quickest. With
    `low_memory` they keep no copy: they read the bundle's mapped files, and widen a 16-bit weight each time it is used.
    """

    title = "CPU"
    execution_provider = "CPUExecutionProvider"
    validated_at_export = True

    def __init__(self, bundle: Bundle, options: BackendOptions) -> None:
        super().__init__(bundle, options)
        self.memory = HostMemory()
        self.threads = options.threads or usable_cores()
        self.screening = options.screening and bundle.has(layout.SCREEN)
        self.low_memory = self._memory_is_short() if options.low_memory is None else options.low_memory
        if self.low_memory and options.low_memory is None:
            slower = "so each weight is widened as it is used, which is slower; --no-low-memory overrides that"
            self.warnings.append(f"a float32 copy of this model would not fit in the free memory, {slower}")
        self._vocabulary = self.build.text.embedding_rows
        rows = min(_MOST_STEP_ROWS, max(_FEWEST_STEP_ROWS, _STEP_LOGITS // self._vocabulary))
        self.step_sizes = StepSizes(tokens=256, chunk=128, first_chunk=4, readout_rows=rows)
        self._shared: dict[str, Any] = {}
        if self.build.dtype == "float32":
            # The sessions that read the unembedding then share one map of it.
            key = self.build.unembedding_key
            self._shared[key] = self.ort.OrtValue.ortvalue_from_numpy(bundle.embeddings[key])

    @property
    def details(self) -> str:
        details = f"{self.threads} threads, screening {'on' if self.screening else 'off'}"
        return f"{details}, low-memory mode" if self.low_memory else details

    def fused(self, slots: int, context: int) -> Backend:
        """Build the fast path. One session serves edited steps too, since a second would pack the weights again."""
        size = self._size(slots, context)
        states = self.fused_states("float32")
        # The quick kernels for quantized weights run only on a packed copy, which is no larger than they are.
        options = self.session_options() if self.build.recipe.quantize else self.weight_options()
        session = self.session(layout.fused_decoder("float32"), options)
        cache = SlotCache(self.memory, states, size)
        max_tokens = self.step_sizes.tokens + size.slots
        path = f"fused decoder in float32, {size.slots} cache slots of {size.context} tokens"
        return Backend(
            memory=self.memory,
            decoder=FusedDecoder(self.memory, session, cache, DecoderShape.of(self.bundle), max_tokens),
            projector=self._projector(),
            readout=self._readout(layout.SCORES),
            cache_size=size,
            step_sizes=self.step_sizes,
            max_cached_tokens=tokens_worth_caching(states),
            path=f"{path}, in low-memory mode" if self.low_memory else path,
            fused=True,
            screening=self.screening,
        )

    def portable(self, slots: int, context: int) -> Backend:
        size = self._size(slots, context)
        session = self.session(layout.DECODER, self.weight_options())
        cache = GrowingCache(self.memory, self.session(layout.RESIZE), self.build.states)
        return Backend(
            memory=self.memory,
            decoder=PortableDecoder(self.memory, session, cache, self.bundle, self.step_sizes.tokens + size.slots),
            projector=BuiltInProjector(self._projector() if len(self.bundle.lenses) > 1 else None),
            readout=self._readout(layout.READOUT),
            cache_size=size,
            step_sizes=self.step_sizes,
            max_cached_tokens=tokens_worth_caching(self.build.states),
            path="portable decoder",
            fused=False,
            screening=self.screening,
        )

    def require_working(self) -> None:
        """Do nothing, since a failed step leaves a CPU as it was."""

    def dense_readout(self, graph: str = layout.READOUT) -> DenseReadout:
        """Build the readout that computes every logit in float32."""
        options = self.weight_options()
        if self.screening and not self.low_memory:
            # Beside the screen, a packed copy of the unembedding would gain a tenth, and double the head's memory.
            options.add_session_config_entry("session.disable_prepacking", "1")
        # A pool would keep the widened unembedding between runs.
        options.enable_cpu_mem_arena = not self.low_memory
        session = self.session(graph, options)
        max_rows = self._rows_of(_DENSE_LOGITS)
        return DenseReadout(session, self._vocabulary, max_rows, ranks_on_host=graph == layout.SCORES)

    def session_options(self) -> Any:
        options = super().session_options()
        options.intra_op_num_threads = self.threads
        for name, value in self._shared.items():
            options.add_initializer(name, value)
        return options

    def session(self, name: str, options: Any = None) -> Session:
        return Session(self.load(name, options or self.session_options()), kept=self._shared)

    def load(self, name: str, options: Any, providers: list[Any] | None = None) -> Any:
        """Load a graph for the CPU alone. ONNX Runtime's GPU build would otherwise choose a provider itself."""
        return super().load(name, options, [self.execution_provider])

    def weight_options(self) -> Any:
        """Return the options for a session that holds the model's weights."""
        options = self.session_options()
        if self.low_memory:
            options.add_session_config_entry("session.disable_prepacking", "1")
            if self.build.dtype != "float32":
                self.widen_late(options)
        return options

    def _memory_is_short(self) -> bool:
        """Say whether float32 copies of the 16-bit weights would take too much of the free memory."""
        if self.build.dtype == "float32" or self.build.recipe.quantize:
            return False
        stored = sum(extent.size for file in self.bundle.decoder_weights for extent in file.extents.values())
        stored += self.bundle.unembedding.nbytes
        return 2 * stored > _MOST_FOR_WEIGHTS * available_memory()

    def _projector(self) -> GraphProjector:
        return GraphProjector(self.memory, self.session(layout.PROJECTION), self.bundle.lenses)

    def _readout(self, dense_graph: str) -> Readout:
        dense = self.dense_readout(dense_graph)
        if not self.screening:
            return dense
        normalizes = self.bundle.has(layout.NORMALIZING_SCREEN)
        session = self.session(layout.NORMALIZING_SCREEN if normalizes else layout.SCREEN)
        return Int8Readout(session, dense, self._vocabulary, self._rows_of(_SCREEN_LOGITS), normalizes=normalizes)

    def _size(self, slots: int, context: int) -> CacheSize:
        return CacheSize(max(FEWEST_SLOTS, slots), context, self.step_sizes.chunk)

    def _rows_of(self, logits: int) -> int:
        """Return how many rows a product takes, if it is to give about this many logits."""
        return max(_FEWEST_ROWS, logits // self._vocabulary)
