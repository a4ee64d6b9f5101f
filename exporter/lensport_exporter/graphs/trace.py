"""Trace a model's blocks with `torch.onnx.export`, leaving a placeholder node for each part that we know.

`decoder.py` fills those in. So the trace never sees the cache or the large weights, and stays quick.
"""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import onnx
import onnx_ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import optimizer
from torch import Tensor, nn

from lensport.errors import first_line
from lensport_exporter import overrides
from lensport_exporter.builder import OPSET
from lensport_exporter.errors import UnsupportedModel
from lensport_exporter.layers.activation import ACTIVATIONS
from lensport_exporter.layers.rotary import fused_rotary
from lensport_exporter.model.structure import ModelStructure

DOMAIN = "lensport"


@dataclass(frozen=True, slots=True)
class Trace:
    """Nodes from the inputs `token_ids` and `positions`, and the tensors that they name.

    A placeholder's `index` counts within the structure's `linears`, `norms`, `attention` or `blocks`.
    """

    nodes: list[onnx.NodeProto]
    tensors: dict[str, Tensor]


def trace(structure: ModelStructure) -> Trace:
    try:
        model = _export(structure)
    except Exception as error:  # The tracer fails in many ways, all of which mean the same to the user.
        raise UnsupportedModel(f"it can't be traced: {first_line(error.__cause__ or error)}") from error
    # Folding also turns sequence ops, which have no CUDA kernels, into plain splits.
    optimizer.fold_constants(model)
    model = onnx_ir.passes.Sequential(
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateInitializersPass(size_limit=16),
        passes.IdentityEliminationPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.RemoveUnusedNodesPass(),
    )(model).model
    nodes = [onnx_ir.serde.serialize_node(node) for node in model.graph]
    for node in nodes:
        # These hold stack traces, and with them paths of the machine that exported.
        node.ClearField("metadata_props")
        node.ClearField("doc_string")
        if node.domain not in ("", DOMAIN) or any(a.type == onnx.AttributeProto.GRAPH for a in node.attribute):
            raise UnsupportedModel(f"its trace has a {node.op_type} node, which lensport does not carry over")
    return Trace(nodes, {name: _tensor_of(value) for name, value in model.graph.initializers.items()})


class _Blocks(nn.Module):
    def __init__(self, structure: ModelStructure) -> None:
        super().__init__()
        self.model, self.structure = structure.model, structure

    def forward(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        def site(block: int, residual: Tensor) -> Tensor:
            return _placeholder("Site", block, [residual], residual.shape)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            shape = (*query.shape[:-1], value.shape[-1])
            return _placeholder("Attention", layer, [query, key, value], shape).transpose(1, 2)

        with self.structure.attending(attend):
            return self.structure.residuals(token_ids, positions, site)[-1]


def _export(structure: ModelStructure) -> onnx_ir.Model:
    def layer(op: str, index: int, width: int, x: Tensor) -> Tensor:
        return _placeholder(op, index, [x], (*x.shape[:-1], width))

    forwards: dict[nn.Module, Callable[[Tensor], Tensor]] = {}
    for index, (module, linear) in enumerate(structure.linears.items()):
        forwards[module] = partial(layer, "Linear", index, len(linear.weight))
    for index, (module, norm) in enumerate(structure.norms.items()):
        forwards[module] = partial(layer, "Norm", index, len(norm.gain))
    forwards |= {module: ACTIVATIONS[name] for module, name in structure.activations.items()}
    axes = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    example = (torch.zeros(3, 7, dtype=torch.int64), torch.arange(7).repeat(3, 1))
    far_apart = torch.linspace(0, structure.context - 1, 7).long()[None]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with (
        fused_rotary(structure.blocks, lambda: structure.residuals(torch.arange(7)[None], far_apart)),
        overrides.forwards(forwards),
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        traced = torch.export.export(_Blocks(structure).eval(), example, dynamic_shapes=(axes, axes), strict=False)
        program = torch.onnx.export(
            traced, input_names=["token_ids", "positions"], opset_version=OPSET, optimize=False, verbose=False
        )
    assert program is not None
    return program.model


def _placeholder(op: str, index: int, inputs: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::{op}", inputs, {"index": index}, dtype=torch.float32, shape=shape, version=1
    )


def _tensor_of(value: onnx_ir.Value) -> Tensor:
    assert value.const_value is not None
    raw = value.const_value.raw
    return raw.detach() if isinstance(raw, Tensor) else torch.from_numpy(value.const_value.numpy().copy())
