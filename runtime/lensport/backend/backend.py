"""A backend is a bundle's decoder, projector and readout on one device. Its options choose among them."""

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
    """The user's choices of device and graphs.

    With `threads` None, the CPU uses every core that it may. With `low_memory` None, that mode is used only when the
    CPU's memory is short. Without `screening`, the CPU computes every logit in float32.
    """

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
    """The limits on the work of one step.

    A step takes at most `tokens` in all, of which at most `chunk` come from one prompt, and reads out at most
    `readout_rows` vectors. A prompt's first chunk has only `first_chunk` tokens, so that its first results come
    quickly.
    """

    tokens: int
    chunk: int
    first_chunk: int
    readout_rows: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Backend:
    """The parts that run a step on one device, and their sizes.

    `memory` holds the step's activations, and `path` tells a user in words which graphs these are. `max_cached_tokens`
    bounds the prefix cache, which matters where slots take memory only as they fill. `captured` is true if generation
    steps launch CUDA graphs that were captured at start-up.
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
