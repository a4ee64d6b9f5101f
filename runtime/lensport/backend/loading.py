"""A bundle's graphs, loaded on one device with one copy of the embedding between them."""

from dataclasses import dataclass
from typing import Any

from lensport.backend.device import Device, Provider
from lensport.backend.growing_cache import Caches
from lensport.backend.portable_decoder import Decoder
from lensport.backend.readout import Readout
from lensport.bundle import layout
from lensport.bundle.folder import Bundle
from lensport.errors import LensportError

# The logits of one product: 20 MB on a CPU, enough for its full rate, and 1 GB on CUDA.
_MOST_LOGITS = {"cpu": 5 * 2**20, "cuda": 2**28}
_FEWEST_ROWS = 96


@dataclass(frozen=True, slots=True)
class Graphs:
    device: Device
    caches: Caches
    decoder: Decoder
    readout: Readout
    screening: bool
    shared: dict[str, Any]


def load_graphs(bundle: Bundle, provider: Provider, *, threads: int | None = None, screening: bool = True) -> Graphs:
    build, folder = bundle.manifest.lensport, bundle.folder
    device = Device(provider, threads, folder / layout.RESIZE)
    if _release(device.ort.__version__) < _release(build.min_onnxruntime):
        raise LensportError(f"this bundle needs ONNX Runtime {build.min_onnxruntime}, not {device.ort.__version__}")
    screening = screening and device.name == "cpu" and bundle.has(layout.SCREEN)
    # A float16 readout keeps a float32 copy of its own, so there is nothing to share.
    shared = {}
    if build.dtype == "float32":
        shared[build.unembedding_key] = device.shareable(bundle.embeddings[build.unembedding_key])
    decoder = device.session(folder / layout.DECODER, shared if layout.EMBEDDING_KEY in shared else {})
    # Beside the screen the dense product is the rare path, and not worth a packed copy of the unembedding or an arena.
    dense = device.session(folder / layout.READOUT, shared, low_memory=screening)
    screen = device.session(folder / layout.SCREEN, shared) if screening else None
    rows = build.text.embedding_rows
    return Graphs(
        device=device,
        caches=Caches(device, device.session(folder / layout.RESIZE, threads=1), build.states),
        decoder=Decoder(device, decoder, bundle),
        readout=Readout(dense, screen, rows, max(_MOST_LOGITS[device.name], _FEWEST_ROWS * rows)),
        screening=screening,
        shared=shared,
    )


def _release(version: str) -> list[int]:
    return [int(part) for part in version.split(".")[:2]]
