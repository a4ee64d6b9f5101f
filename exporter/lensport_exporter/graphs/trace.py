"""Trace a model's blocks with `torch.onnx.export`, leaving a placeholder node for each part that we know.

`lowering.py` fills those in, so the trace never sees the cache or the large weights. Of the blocks that are alike, only
the first is traced, as `repeats.py` explains.
"""

import contextlib
import io
import itertools
import logging
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import onnx_ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import optimizer
from torch import Tensor, nn

from lensport.errors import first_line
from lensport_exporter import overrides
from lensport_exporter.builder import OPSET, Value
from lensport_exporter.errors import UnsupportedModel
from lensport_exporter.graphs.repeats import DOMAIN as DOMAIN
from lensport_exporter.graphs.repeats import Place, expand_repeats, find_repeats, standing_in
from lensport_exporter.layers.activation import ACTIVATIONS
from lensport_exporter.layers.experts import by_position
from lensport_exporter.layers.linear import without_products
from lensport_exporter.layers.recurrent import Convolution, Recurrent, recurring
from lensport_exporter.layers.rotary import fused_rotary, text_rotary_tables
from lensport_exporter.layers.widening import Widened
from lensport_exporter.model.structure import ModelStructure


@dataclass(frozen=True, slots=True)
class Trace:
    """Nodes from the inputs `token_ids` and `positions`, and the tensors that they name.

    A placeholder's `index` counts within the structure's `linears`, `norms`, `attention`, `recurrent`, `experts`
    or `blocks`.
    """

    inputs: list[Value]
    nodes: list[onnx_ir.Node]
    tensors: dict[Value | None, Tensor]

    def packed_view(self, node: onnx_ir.Node) -> list[int] | None:
        """Return the node's output shape if it is a mere reshape once the axis of tokens has length 1, or else None.

        The fused decoder puts every token in the batch's axis, which is -1 here. For example, a transpose from
        `[batch, tokens, 4, 8]` to `[batch, 4, tokens, 8]` then moves no value, and gives `[-1, 4, 1, 8]`.
        """
        shape, ids = node.outputs[0].shape, self.inputs[0].shape
        if node.op_type not in ("Reshape", "Squeeze", "Unsqueeze", "Transpose") or shape is None or ids is None:
            return None
        sizes = [-1 if axis == ids[0] else 1 if axis == ids[1] else axis for axis in shape]
        known = [size for size in sizes if isinstance(size, int) and size]
        if len(known) < len(sizes) or known.count(-1) != 1:
            return None
        if node.op_type == "Transpose":
            order = node.attributes.get_ints("perm", range(len(known))[::-1])
            moved = [axis for axis, size in zip(order, known, strict=True) if size != 1]
            return known if moved == sorted(moved) else None
        return known


@dataclass(frozen=True, slots=True)
class _Original:
    """A weight, and the tensor that stood in for it. Holding that tensor stops another from taking its address."""

    weight: Tensor
    stand_in: Tensor


def trace(structure: ModelStructure) -> Trace:
    """Trace the model and simplify the graph, or say why the model can't be exported."""
    originals: dict[int, _Original] = {}
    try:
        model = _export(structure, originals)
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
    for node in model.graph:
        if node.domain not in ("", DOMAIN) or any(
            a.type == onnx_ir.AttributeType.GRAPH for a in node.attributes.values()
        ):
            raise UnsupportedModel(f"its trace has a {node.op_type} node, which lensport does not carry over")
    tensors: dict[Value | None, Tensor] = {value: _tensor_of(value) for value in model.graph.initializers.values()}
    for value, tensor in tensors.items():
        if original := originals.get(tensor.data_ptr()):
            tensors[value] = original.weight
    return Trace(list(model.graph.inputs), list(model.graph), tensors)


class _Blocks(nn.Module):
    """The model from its token ids to its last residual, with `place` called for each part that lensport knows."""

    def __init__(self, structure: ModelStructure, place: Place) -> None:
        super().__init__()
        self.model = structure.model
        self._structure = structure
        self._place = place

    def forward(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        structure, place = self._structure, self._place
        recurrent_layers = itertools.count()

        def layer(op: str, index: int, width: int, x: Tensor) -> Tensor:
            return place(op, index, [x], (*x.shape[:-1], width))

        def experts(index: int, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
            return place("Experts", index, [x, chosen, weights], x.shape)

        def site(block: int, residual: Tensor) -> Tensor:
            return place("Site", block, [residual], residual.shape)

        def attend(index: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            shape = (*query.shape[:-1], value.shape[-1])
            return place("Attention", index, [query, key, value], shape).transpose(1, 2)

        def recur(layer: Recurrent, operands: list[Tensor]) -> Tensor:
            result = operands[0 if isinstance(layer, Convolution) else 2]
            return place("Recurrent", next(recurrent_layers), operands, result.shape)

        forwards = {module: by_position(partial(experts, index)) for index, module in enumerate(structure.experts)}
        for index, (module, linear) in enumerate(structure.linears.items()):
            forwards[module] = partial(layer, "Linear", index, len(linear.weight))
        for index, (module, norm) in enumerate(structure.norms.items()):
            forwards[module] = partial(layer, "Norm", index, len(norm.gain))
        with overrides.forwards(forwards), structure.attending(attend), recurring(structure.blocks, recur):
            return structure.residuals(token_ids, positions, site)[-1]


def _export(structure: ModelStructure, originals: dict[int, _Original]) -> onnx_ir.Model:
    def run_far_apart() -> None:
        with without_products(structure.linears):
            structure.residuals(torch.arange(7)[None], torch.linspace(0, structure.context - 1, 7).long()[None])

    forwards = text_rotary_tables(structure.model, run_far_apart)
    forwards |= {module: ACTIVATIONS[name] for module, name in structure.activations.items()}
    replaced = {*forwards, *structure.linears, *structure.norms, *structure.experts}
    # The tracer would take a size of 0 or 1 for a constant, and two equal sizes for one.
    example = (torch.zeros(3, 7, dtype=torch.int64), torch.arange(7).repeat(3, 1))
    with (
        fused_rotary(structure.blocks, run_far_apart),
        overrides.forwards(forwards),
        _plain_parameters(structure, {*replaced, structure.model.get_output_embeddings()}, originals),
    ):
        repeats = find_repeats(structure.blocks, lambda place: _Blocks(structure, place)(*example))
        # Attention and recurrent layers are numbered as they run, so their numbers come from that run of every block.
        traced = (each for each in repeats.placed if each.block not in repeats.first_of)
        blocks = _Blocks(structure, lambda op, _, inputs, shape: _placeholder(op, next(traced).index, inputs, shape))
        with standing_in(structure.blocks, repeats, _placeholder):
            model = _to_onnx(blocks.eval(), example)
        expand_repeats(model.graph, repeats, blocks, structure.blocks)
    return model


def _to_onnx(module: nn.Module, example: tuple[Tensor, Tensor]) -> onnx_ir.Model:
    axes = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
        traced = torch.export.export(module, example, dynamic_shapes=(axes, axes), strict=False)
        program = torch.onnx.export(
            traced, input_names=["token_ids", "positions"], opset_version=OPSET, optimize=False, verbose=False
        )
    assert program is not None
    return program.model


@contextlib.contextmanager
def _plain_parameters(
    structure: ModelStructure, replaced: set[nn.Module], originals: dict[int, _Original]
) -> Iterator[None]:
    """Replace the `Widened` weights, which the tracer can't take, with plain ones.

    A weight of a `replaced` layer gets a stand-in of one number, by whose address it is found again in `originals`.
    Any other weight that the blocks could read is really widened.
    """
    read = {module for block in structure.blocks for module in block.modules()} - replaced
    with contextlib.ExitStack() as stack:
        for module in structure.model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                if not isinstance(weight, Widened):
                    continue
                plain = weight.held.float() if module in read else torch.zeros(()).expand(weight.shape)
                originals[plain.data_ptr()] = _Original(plain if module in read else weight, plain)
                stack.callback(setattr, module, name, weight)
                setattr(module, name, nn.Parameter(plain, requires_grad=False))
        yield


def _placeholder(op: str, index: int, inputs: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::{op}", inputs, {"index": index}, dtype=torch.float32, shape=shape, version=1
    )


def _tensor_of(value: onnx_ir.Value) -> Tensor:
    assert value.const_value is not None
    raw = value.const_value.raw
    return raw.detach() if isinstance(raw, Tensor) else torch.from_numpy(value.const_value.numpy().copy())
