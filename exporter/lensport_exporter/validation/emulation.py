"""Run the very graphs that a GPU will, on the CPU, which has no 16-bit kernel for some of their operators."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import cast

import onnx_ir as ir

from lensport.backend.backend import Backend, BackendOptions
from lensport.backend.decoders.slot_cache import FEWEST_SLOTS, CacheSize
from lensport.backend.providers.cpu import CpuProvider
from lensport.backend.providers.half_graphs import HalfGraphs, HalfPath, StepBudget
from lensport.backend.providers.webgpu import SingleSequenceProvider
from lensport.backend.session import Session
from lensport.bundle import layout
from lensport.bundle.folder import Bundle
from lensport_exporter.builder import FLOAT, MOVING, GraphBuilder, Value, is_half, put_constants_first
from lensport_exporter.layers.geglu import Quantized, looped_nodes


class EmulatedCuda(CpuProvider):
    """CUDA's fast path. Each 16-bit operator computes in float32 and rounds its results, as a GPU's kernels do."""

    validated_at_export = False

    def __init__(self, bundle: Bundle, options: BackendOptions) -> None:
        super().__init__(bundle, replace(options, screening=False, low_memory=True))

    def fused(self, slots: int, context: int) -> Backend:
        return self.half_path(slots, context).backend()

    def half_path(self, slots: int, context: int) -> HalfPath:
        budget = StepBudget.of_scale(1)
        size = CacheSize(max(FEWEST_SLOTS, slots), context, budget.sizes.chunk)
        return HalfPath(HalfGraphs(self, self.memory, self._emulated_session), size, budget)

    def _emulated_session(self, name: str) -> Session:
        options = self.weight_options()
        # A readout's pool would keep the widened unembedding between runs.
        options.enable_cpu_mem_arena = name not in layout.HALF_READOUT
        with _emulated(self.bundle.folder / name) as path:
            return self.session(path.name, options)


class EmulatedWebGpu(SingleSequenceProvider, CpuProvider):
    """WebGPU's path, whose arithmetic is float32 already."""


@contextmanager
def _emulated(path: Path) -> Iterator[Path]:
    """Write a copy of a graph that a CPU can run.

    It lies beside the original, since ONNX Runtime reads weights only from a graph's own folder.
    """
    model, copy = ir.load(path), path.with_name(f".emulated-{path.name}")
    for node in list(model.graph):
        if node.op_type not in {*MOVING, "Cast", "Shape", "Identity"}:
            _compute_in_float32(model.graph, node)
        if node.attributes.get_string("activation_type") == "geglu":
            _replace_with_loop(model.graph, node)
    put_constants_first(model.graph)
    try:
        ir.save(model, copy)
        yield copy
    finally:
        copy.unlink(missing_ok=True)


def _replace_with_loop(graph: ir.Graph, node: ir.Node) -> None:
    """Replace a `MoE` or `QMoE` that has a GELU gate, which the CPU lacks, with a loop over the same inputs."""
    builder, quantized = GraphBuilder("loop", prefix=f"{node.name}."), None
    x, logits, *stored = node.inputs
    assert x is not None
    # A graph's file leaves out a node's last input if it is absent.
    stored += [None] * (len(stored) % (3 if node.op_type == "QMoE" else 2) != 0)
    if node.op_type == "QMoE":
        gate_up, down = (cast(ir.Shape, cast(Value, stack).shape).numpy() for stack in stored[::3])
        bits, block_size = (node.attributes[name].as_int() for name in ("expert_weight_bits", "block_size"))
        quantized = Quantized(bits, block_size, width=down[1], hidden=gate_up[1] // 2)
    result = looped_nodes(builder, x, builder.Softmax(logits), stored, quantized)
    nodes = list(builder.body)
    builder.body.remove(nodes)
    for name in list(builder.body.initializers):
        graph.register_initializer(builder.body.initializers.pop(name))
    ir.convenience.replace_nodes_and_values(graph, node, [node], nodes, node.outputs, [result])


def _compute_in_float32(graph: ir.Graph, node: ir.Node) -> None:
    for index, operand in enumerate(node.inputs):
        if operand is not None and is_half(operand):
            widening = ir.node("Cast", [operand], {"to": FLOAT}, outputs=[Value(name=f"{node.name}.wide.{index}")])
            graph.insert_before(node, widening)
            node.replace_input_with(index, widening.outputs[0])
    for result in filter(is_half, node.outputs):
        rounded = Value(name=result.name, type=result.type, shape=result.shape)
        result.replace_all_uses_with(rounded, replace_graph_outputs=True)
        result.name, result.type = f"{rounded.name}.wide", ir.TensorType(FLOAT)
        graph.insert_after(node, ir.node("Cast", [result], {"to": rounded.dtype}, outputs=[rounded]))
