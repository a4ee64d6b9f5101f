"""A bundle's graphs on one device, with one copy of the weights between them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lensport.backend.buffers import Floats
from lensport.backend.decoder import Decoder
from lensport.backend.dense_readout import DenseReadout
from lensport.backend.device import Device, Provider
from lensport.backend.fused_decoder import FusedDecoder, FusedSessions
from lensport.backend.growing_cache import GrowingCache
from lensport.backend.half_readout import HalfReadout, HalfSessions
from lensport.backend.int8_readout import Int8Readout
from lensport.backend.portable_decoder import PortableDecoder
from lensport.backend.projection import BuiltInProjector, GraphProjector, Projector
from lensport.backend.readout import Readout
from lensport.backend.readout_check import require_agreement
from lensport.backend.session import Session
from lensport.backend.slot_cache import FEWEST_SLOTS, CacheSize, SlotCache, size_that_fits
from lensport.bundle import layout
from lensport.bundle.folder import Bundle
from lensport.bundle.layout import FusedVariant
from lensport.errors import LensportError
from lensport_schemas.manifest import FusedGraphs


@dataclass(frozen=True, slots=True)
class StepSizes:
    """The most that one step takes: `tokens` in all, `chunk` of one prompt, and `readout_rows`.

    A prompt's `first_chunk` is small, for a quick first line.
    """

    tokens: int
    chunk: int
    first_chunk: int
    readout_rows: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Backend:
    """`path` says in words which graphs these are."""

    device: Device
    decoder: Decoder
    projector: Projector
    readout: Readout
    cache_size: CacheSize
    step_sizes: StepSizes
    path: str
    fused: bool
    screening: bool


# Rows of one product. The int8 one is at its full rate sooner, since its weights are packed beforehand.
_SCREEN_LOGITS, _DENSE_LOGITS, _FEWEST_ROWS = 5 * 2**20, 8 * 2**20, 96
_CUDA_LOGITS = 2**27
# The readout's sessions each hold several float32 tensors of their logits at once.
_WORKING_BYTES_A_LOGIT = 40
_SHARE_FOR_CACHE = 0.9


def open_device(bundle: Bundle, provider: Provider, *, threads: int | None = None, device_id: int = 0) -> Device:
    device = Device(provider, bundle.folder / layout.RESIZE, threads=threads, device_id=device_id)
    needed, found = bundle.manifest.lensport.min_onnxruntime, device.ort.__version__
    if _release(found) < _release(needed):
        raise LensportError(f"this bundle needs ONNX Runtime {needed}, not {found}")
    return device


class Loader:
    """With `low_memory`, the CPU keeps no copy of any weight, and is several times slower."""

    def __init__(self, bundle: Bundle, device: Device, *, screening: bool = True, low_memory: bool = False) -> None:
        self._bundle, self._device, self._build = bundle, device, bundle.manifest.lensport
        self._low_memory = low_memory
        self._screening = screening and device.name == "cpu" and bundle.has(layout.SCREEN)
        self._vocabulary = self._build.text.embedding_rows
        self._shared = self._share()
        free = device.memory.free_bytes()
        self._gpu_logits = _SCREEN_LOGITS if free is None else min(_CUDA_LOGITS, free // (8 * _WORKING_BYTES_A_LOGIT))
        self._sizes = StepSizes(2048, 512, 32, 16384)
        if device.name == "cpu":
            self._sizes = StepSizes(256, 128, 4, min(8192, max(1024, 10**8 // self._vocabulary)))

    def why_not_fused(self) -> str | None:
        if self._build.format_version < 2:
            return "this bundle is of format 1; export it again"
        if self._build.unfused_reason is None and self._device.name == "cuda" and self._build.dtype == "float32":
            return "fused attention has no float32 kernel on CUDA; export with --dtype bfloat16"
        return self._build.unfused_reason

    def portable(self, slots: int, context: int) -> Backend:
        bundle, memory, size = self._bundle, self._device.memory, self._size(slots, context)
        # Its products are float32, and a widened copy of a bfloat16 model would not fit most cards.
        widen_late = self._device.name == "cuda" and self._build.dtype == "bfloat16"
        session = self.session(layout.DECODER, low_memory=widen_late)
        cache = GrowingCache(memory, self.session(layout.RESIZE), self._build.states)
        return Backend(
            device=self._device,
            decoder=PortableDecoder(memory, session, cache, bundle, self._sizes.tokens + size.slots),
            projector=BuiltInProjector(len(bundle.sites), self._projector() if len(bundle.lenses) > 1 else None),
            readout=self._float32_readout(layout.READOUT),
            cache_size=size,
            step_sizes=self._sizes,
            path="portable decoder",
            fused=False,
            screening=self._screening,
        )

    def fused(self, slots: int, context: int) -> Backend:
        if self._device.name == "cpu":
            return self.for_cpu(slots, context)
        return self.for_gpu(self.checked_half_readout(), slots, context)

    def for_cpu(self, slots: int, context: int) -> Backend:
        """One session serves edited steps too: a second would need its own packed copy of the weights."""
        sessions = FusedSessions(self.session(layout.fused_decoder("editing", "float32")))
        return self._fused(
            self._graphs("float32"), sessions, self._float32_readout(layout.SCORES), self._size(slots, context)
        )

    def for_gpu(self, readout: HalfReadout, slots: int, context: int) -> Backend:
        """Only `editing` is needed. The quicker two are loaded if their own weights leave half of the free memory."""
        dtype = self._build.dtype
        # CUDA's kernel for quantized experts reorders them, so each session has a copy of its own.
        extents = (item for file in self._bundle.decoder_weights for item in file.extents.items())
        own = sum(e.size for name, e in extents if name.startswith(layout.EXPERTS_PREFIX) and e.dtype == np.uint8)

        def if_room(variant: FusedVariant) -> Session | None:
            free = self._device.memory.free_bytes()
            if free is not None and 2 * own > free:
                return None
            return self.session(layout.fused_decoder(variant, dtype), capture=variant == "step")

        editing = self.session(layout.fused_decoder("editing", dtype))
        sessions = FusedSessions(editing, step=if_room("step"), plain=if_room("plain"))
        return self._fused(self._graphs(dtype), sessions, readout, self._size(slots, context))

    def half_readout(self) -> HalfReadout:
        sessions = HalfSessions(
            *(self.session(name, capture=True, pooled=not self._low_memory) for name in layout.HALF_READOUT)
        )
        return HalfReadout(
            self._device.memory, sessions, self._vocabulary, self._bundle.width, self._gpu_logits, self._logits_of
        )

    def checked_half_readout(self) -> HalfReadout:
        readout = self.half_readout()
        require_agreement(readout, self.dense_readout(low_memory=True), self._bundle, self._device.memory)
        return readout

    def dense_readout(self, graph: str = layout.READOUT, *, low_memory: bool = False) -> DenseReadout:
        # Beside the screen, a packed copy of the unembedding would gain a tenth, and double the head's memory.
        session = self.session(graph, packed=not self._screening, low_memory=low_memory, pooled=not self._low_memory)
        max_rows = self._rows_of(_DENSE_LOGITS if self._device.name == "cpu" else self._gpu_logits)
        return DenseReadout(session, self._vocabulary, max_rows, ranks_on_host=graph == layout.SCORES)

    def session(self, name: str, *, low_memory: bool = False, **options: bool) -> Session:
        path = self._bundle.folder / name
        low_memory, widens = low_memory or self._low_memory, self._build.dtype != "float32"
        return self._device.session(path, self._shared, low_memory=low_memory, widens=widens, **options)

    def _fused(self, graphs: FusedGraphs, sessions: FusedSessions, readout: Readout, size: CacheSize) -> Backend:
        bundle, memory, sites = self._bundle, self._device.memory, len(self._bundle.sites)
        projector = self._projector(capture=True)
        max_tokens = self._sizes.tokens + size.slots
        if (free := memory.free_bytes()) is not None:
            # A step's vectors, and as much again twice for what the decoder and the projection hold meanwhile.
            working = 3 * (2 * sites * max_tokens * bundle.width * 4) + self._gpu_logits * _WORKING_BYTES_A_LOGIT
            size = size_that_fits(size, graphs.states, int(_SHARE_FOR_CACHE * free) - working)
        cache = SlotCache(memory, graphs.states, size)
        graphs_note = "CUDA graphs" if sessions.step else "no room for CUDA graphs"
        path = f"fused decoder in {graphs.dtype}, {size.slots} cache slots of {size.context} tokens"
        return Backend(
            device=self._device,
            decoder=FusedDecoder(memory, sessions, cache, sites=sites, width=bundle.width, max_tokens=max_tokens),
            projector=projector,
            readout=readout,
            cache_size=size,
            step_sizes=self._sizes,
            path=path if free is None else f"{path} ({size.nbytes(graphs.states) / 1e9:.1f} GB), {graphs_note}",
            fused=True,
            screening=self._screening,
        )

    def _logits_of(self, scores: Floats) -> Floats:
        """The head's scale and soft cap. Tokens that don't exist stay at minus infinity."""
        logits, cap = scores * self._build.logit_scale, self._build.logit_softcap
        return logits if cap is None else np.where(np.isfinite(logits), cap * np.tanh(logits / cap), logits)

    def _projector(self, *, capture: bool = False) -> GraphProjector:
        return GraphProjector(
            self._device.memory, self.session(layout.PROJECTION, capture=capture), self._bundle.lenses
        )

    def _float32_readout(self, dense_graph: str) -> Readout:
        dense = self.dense_readout(dense_graph)
        if not self._screening:
            return dense
        return Int8Readout(self.session(layout.SCREEN), dense, self._vocabulary, self._rows_of(_SCREEN_LOGITS))

    def _share(self) -> dict[str, Any]:
        """On CUDA each session would upload its own copy of a weight. On the CPU they map the same file."""
        bundle, key = self._bundle, self._build.unembedding_key
        if self._device.name == "cpu":
            return {key: self._device.shareable(bundle.embeddings[key])} if self._build.dtype == "float32" else {}
        files = [bundle.embeddings, *bundle.decoder_weights]
        return {name: self._device.shareable(file[name]) for file in files for name in file.extents}

    def _graphs(self, dtype: str) -> FusedGraphs:
        return next(graphs for graphs in self._build.fused if graphs.dtype == dtype)

    def _size(self, slots: int, context: int) -> CacheSize:
        return CacheSize(max(FEWEST_SLOTS, slots), context, self._sizes.chunk)

    def _rows_of(self, logits: int) -> int:
        return max(_FEWEST_ROWS, logits // self._vocabulary)


def _release(version: str) -> list[int]:
    return [int(part) for part in version.split(".")[:2]]
