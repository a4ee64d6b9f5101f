"""Run the very graphs that a GPU will, on the CPU, which has no 16-bit kernel for some of their operators."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir

from lensport.backend.device import Device
from lensport.backend.loading import Backend, Loader
from lensport.backend.session import Session
from lensport.bundle.folder import Bundle
from lensport_exporter.builder import FLOAT, MOVING, Value, is_half, put_constants_first


class EmulatingLoader(Loader):
    """Each 16-bit operator computes in float32 and rounds its results, as a GPU's kernels do."""

    def __init__(self, bundle: Bundle, device: Device) -> None:
        super().__init__(bundle, device, screening=False, low_memory=True)
        self._folder = bundle.folder

    def fused(self, slots: int, context: int) -> Backend:
        return self.for_gpu(self.checked_half_readout(), slots, context)

    def session(self, name: str, *, low_memory: bool = False, **options: bool) -> Session:
        with _emulated(self._folder / name) as path:
            return super().session(path.name, low_memory=low_memory, **options)


@contextmanager
def _emulated(path: Path) -> Iterator[Path]:
    """Beside the original, since ONNX Runtime reads weights only from a graph's own folder."""
    model, copy = ir.load(path), path.with_name(f".emulated-{path.name}")
    for node in list(model.graph):
        if node.op_type not in {*MOVING, "Cast", "Shape", "Identity"}:
            _compute_in_float32(model.graph, node)
    put_constants_first(model.graph)
    try:
        ir.save(model, copy)
        yield copy
    finally:
        copy.unlink(missing_ok=True)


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
