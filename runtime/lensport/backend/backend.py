"""A back end: a bundle's decoder, projector and readout on one device, and the options that choose them."""

from dataclasses import dataclass
from typing import Literal, get_args

from lensport.backend.decoders.decoder import Decoder
from lensport.backend.decoders.slot_cache import CacheSize
from lensport.backend.memory import Memory
from lensport.backend.projection import Projector
from lensport.backend.readouts.readout import Readout
from lensport.errors import LensportError, brief

ProviderName = Literal["auto", "cuda", "webgpu", "cpu"]
DecoderName = Literal["auto", "fused", "portable"]


@dataclass(frozen=True, kw_only=True)
class BackendOptions:
    """What a user may choose. `low_memory` None takes that mode when the CPU's memory is short."""

    provider: ProviderName = "auto"
    decoder: DecoderName = "auto"
    device_id: int = 0
    threads: int | None = None
    screening: bool = True
    low_memory: bool | None = None

    def __post_init__(self) -> None:
        for option, choices in (("provider", get_args(ProviderName)), ("decoder", get_args(DecoderName))):
            if (value := getattr(self, option)) not in choices:
                listed = f"{', '.join(choices[:-1])} or {choices[-1]}"
                raise LensportError(f"the {option} must be {listed}, not {brief(value)}")
        if self.device_id < 0:
            raise LensportError(f"device_id can't be {self.device_id}")


@dataclass(frozen=True, slots=True, kw_only=True)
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
    """The parts that run a step. `memory` holds the step's activations, and `path` describes the graphs to a user.

    `max_cached_tokens` bounds the prefix cache where slots take memory only as they are filled. `captured` says that
    generation steps replay graphs that were captured at start-up.
    """

    memory: Memory
    decoder: Decoder
    projector: Projector
    readout: Readout
    cache_size: CacheSize
    step_sizes: StepSizes
    max_cached_tokens: int
    path: str
    fused: bool
    screening: bool = False
    captured: bool = False
