"""Write a bundle's decoders: the portable one, the fused ones and WebGPU's, all over one set of weights."""

from dataclasses import dataclass
from pathlib import Path

from lensport.bundle import layout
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
    """What the manifest records about the decoders: each one's state tensors, and why none is fused if so.

    `states` belong to the portable decoder.
    """

    states: list[State]
    fused: list[FusedGraphs]
    unfused_reason: str | None
    webgpu_states: list[State]


def portable_dtype(dtype: Precision) -> Precision:
    """Return the portable decoder's dtype. It is for NumPy and CPUs too, and neither can compute in bfloat16."""
    return "float32" if dtype == "bfloat16" else dtype


def write_decoders(
    folder: Path, trace: Trace, structure: ModelStructure, lens: JacobianLens, storage: Storage
) -> Decoders:
    """Lower the trace to each decoder. Weights that are already in `folder` are kept, since no lens changes them."""
    weights = WeightStore(storage)
    dtype = storage.dtype
    portable = Lowering(trace, structure, lens, weights, "rows", portable_dtype(dtype))
    if not (folder / layout.DECODER_WEIGHTS).exists():
        weights.write(folder)
    portable.graph.save(folder / layout.DECODER)
    if reason := next(filter(None, (layer.why_not_fused() for layer in structure.attention)), None):
        return Decoders(portable.stream.states, [], reason, [])
    # The CPU runs float32 whatever is stored. CUDA's fused attention has only 16-bit kernels.
    fused = []
    precisions: list[Precision] = ["float32", dtype]
    for compute in dict.fromkeys(precisions):
        lowered = Lowering(trace, structure, lens, weights, "slots", compute)
        lowered.graph.save(folder / layout.fused_decoder(compute))
        fused.append(FusedGraphs(compute, lowered.stream.states))
    webgpu_states = []
    for name in layout.WEBGPU_DECODERS if dtype == "float16" else ():
        lowered = Lowering(trace, structure, lens, weights, "single", "float32", editing=name == layout.WEBGPU_EDITING)
        lowered.graph.save(folder / name, weights_as_inputs=True)
        webgpu_states = lowered.stream.states
    return Decoders(portable.stream.states, fused, None, webgpu_states)
