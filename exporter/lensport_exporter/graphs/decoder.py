"""A bundle's decoders: the portable one and the fused ones, over one set of weights."""

from dataclasses import dataclass
from pathlib import Path

from lensport.bundle import layout
from lensport.bundle.layout import FusedVariant
from lensport_exporter.graphs.lowering import Lowering
from lensport_exporter.graphs.trace import Trace
from lensport_exporter.layers.quantization import Storage
from lensport_exporter.layers.weights import WeightStore
from lensport_exporter.lenses.transports import JacobianLens
from lensport_exporter.model.structure import ModelStructure
from lensport_schemas.manifest import FusedGraphs, State
from lensport_schemas.recipe import Precision


@dataclass(frozen=True, slots=True)
class Decoders:
    """`states` are the portable decoder's."""

    states: list[State]
    fused: list[FusedGraphs]
    unfused_reason: str | None


def portable_dtype(dtype: Precision) -> Precision:
    """Neither NumPy nor the CPU provider can compute in bfloat16, and the portable decoder is for both."""
    return "float32" if dtype == "bfloat16" else dtype


def write_decoders(
    folder: Path, trace: Trace, structure: ModelStructure, lens: JacobianLens, storage: Storage
) -> Decoders:
    """The weights don't depend on the lens, so files of them that are already in `folder` are kept."""
    weights, dtype = WeightStore(storage), storage.dtype
    portable = Lowering(trace, structure, lens, weights, None, portable_dtype(dtype))
    if not (folder / layout.DECODER_WEIGHTS).exists():
        weights.write(folder)
    portable.graph.save(folder / layout.DECODER)
    if reason := next(filter(None, (layer.why_not_fused() for layer in structure.attention)), None):
        return Decoders(portable.stream.states, [], reason)
    # The CPU runs float32 whatever is stored. CUDA's fused attention has only 16-bit kernels.
    wanted: dict[Precision, list[FusedVariant]] = {"float32": ["editing"]}
    if dtype != "float32":
        wanted[dtype] = ["editing", "plain", "step"]
    fused = []
    for compute, variants in wanted.items():
        for variant in variants:
            lowered = Lowering(trace, structure, lens, weights, variant, compute)
            lowered.graph.save(folder / layout.fused_decoder(variant, compute))
        fused.append(FusedGraphs(compute, lowered.stream.states))
    return Decoders(portable.stream.states, fused, None)
