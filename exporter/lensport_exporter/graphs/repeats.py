"""Find the blocks that compute the same thing with other weights, so that only the first of each kind is traced.

Tracing costs over a second a block, and most models repeat one or two kinds of block dozens of times. So the model is
first run once, with a note taken of every PyTorch call that each block makes. Two blocks are alike if they make the
same calls, with the same constants, on the same shared tensors and on weights of the same names and shapes. The trace
then holds a `Repeat` placeholder for each later block of a kind, and `expand_repeats` fills it with a copy of the
first one's nodes.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from lensport_exporter import overrides

DOMAIN = "lensport"

# Makes a placeholder from its operator, its index, its inputs and the shape of its output.
Place = Callable[[str, int, Sequence[Tensor], Sequence[int]], Tensor]


@dataclass(frozen=True, slots=True)
class Placed:
    """A placeholder that the model asked for. `block` is None outside the blocks."""

    block: int | None
    op: str
    index: int


@dataclass(frozen=True, slots=True)
class Repeats:
    """What one run of the model showed about its blocks."""

    first_of: dict[int, int]  # for each block that repeats an earlier one, that earlier one
    placed: list[Placed]  # in the order of the calls
    outputs: list[Any]  # what each block returned

    def indices_in(self, block: int) -> list[tuple[str, int]]:
        return [(each.op, each.index) for each in self.placed if each.block == block]


@torch.no_grad()
def find_repeats(blocks: list[nn.Module], run: Callable[[Place], object]) -> Repeats:
    """Compare the blocks during `run`, which runs the model once with the given maker of placeholders."""
    recorder = _Recorder()
    forwards = {block: partial(recorder.run_block, index, block, block.forward) for index, block in enumerate(blocks)}
    with overrides.forwards(forwards), recorder:
        run(recorder.place)
    firsts: dict[str, int] = {}
    first_of = {}
    for index, record in enumerate(recorder.records):
        first = firsts.setdefault(repr(record.calls), index)
        if first != index and record.self_contained:
            first_of[index] = first
    return Repeats(first_of, recorder.placed, [record.output for record in recorder.records])


@dataclass(slots=True)
class _BlockRecord:
    """One block's calls. It is self-contained if only its residual goes in as the first argument, and comes out."""

    index: int
    names: dict[int, Hashable]  # by the `id` of each tensor that it owns or made
    calls: list[object] = field(default_factory=list)
    output: Any = None
    self_contained: bool = True


class _Recorder(TorchFunctionMode):
    """Notes each block's calls, with each tensor replaced by a name that is the same in blocks that are alike."""

    def __init__(self) -> None:
        super().__init__()
        self.records: list[_BlockRecord] = []
        self.placed: list[Placed] = []
        self._running: _BlockRecord | None = None
        self._makers: dict[int, _BlockRecord] = {}
        # An `id` is only unique while its tensor lives.
        self._alive: list[Tensor] = []

    def run_block(self, index: int, block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        record = _BlockRecord(index, {id(tensor): (name, tensor.shape, tensor.dtype) for name, tensor in _owned(block)})
        self.records.append(record)
        if args:
            args = (args[0].clone(), *args[1:])
            record.names[id(args[0])] = "residual"
            self._alive.append(args[0])
        else:
            record.self_contained = False
        self._running = record
        record.output = forward(*args, **kwargs)
        residual = overrides.residual_of(record.output)
        record.calls.append(self._name_of(residual))
        self._running = None
        self._makers.pop(id(residual), None)
        return record.output

    def place(self, op: str, index: int, inputs: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        self.placed.append(Placed(None if self._running is None else self._running.index, op, index))
        self._note(op, inputs)
        return torch.zeros(tuple(shape))

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A property such as `.shape` arrives as its descriptor's `__get__`.
        self._note(func.__self__ if func.__name__ == "__get__" else func, (args, kwargs))  # type: ignore[attr-defined]
        result = func(*args, **kwargs)
        if self._running is not None:
            operands = {id(leaf) for leaf in tree_leaves((args, kwargs))}
            for tensor in tree_leaves(result):
                if isinstance(tensor, Tensor) and id(tensor) not in operands:
                    self._running.names[id(tensor)] = len(self._running.names)
                    self._makers[id(tensor)] = self._running
                    self._alive.append(tensor)
        return result

    def _note(self, func: object, operands: Any) -> None:
        named = tree_map_only(Tensor, self._name_of, operands)
        if self._running is not None:
            self._running.calls.append((func, named))

    def _name_of(self, tensor: Tensor) -> Hashable:
        maker = self._makers.get(id(tensor))
        if maker is not None and maker is not self._running:
            # For example, later blocks borrow its keys and values. They would miss them if it were not traced.
            maker.self_contained = False
        if self._running is not None and id(tensor) in self._running.names:
            return self._running.names[id(tensor)]
        self._alive.append(tensor)
        return "shared", id(tensor)


@contextmanager
def standing_in(blocks: list[nn.Module], repeats: Repeats, place: Place) -> Iterator[None]:
    """Meanwhile, a repeated block is only a `Repeat` placeholder, and the block that it repeats starts with `Enter`."""

    def enter(index: int, forward: Callable[..., Any], residual: Tensor, *args: Any, **kwargs: Any) -> Any:
        return forward(place("Enter", index, [residual], residual.shape), *args, **kwargs)

    def repeat(index: int, residual: Tensor, *_args: Any, **_kwargs: Any) -> Any:
        result, usual = place("Repeat", index, [residual], residual.shape), repeats.outputs[index]
        return result if isinstance(usual, Tensor) else (result, *usual[1:])

    forwards: dict[nn.Module, Callable[..., Any]] = {}
    with ExitStack() as stack:
        for index, first in repeats.first_of.items():
            forwards[blocks[index]] = partial(repeat, index)
            forwards[blocks[first]] = partial(enter, first, blocks[first].forward)
            stack.enter_context(_unregistered_children(blocks[index]))
        with overrides.forwards(forwards):
            yield


@contextmanager
def _unregistered_children(block: nn.Module) -> Iterator[None]:
    """Make a block's layers plain attributes, since the tracer spends time on every registered weight, used or not."""
    children = dict(block.named_children())
    with overrides.attribute(block, "_modules", {}):
        vars(block).update(children)
        try:
            yield
        finally:
            for name in children:
                del vars(block)[name]


def expand_repeats(graph: ir.Graph, repeats: Repeats, traced: nn.Module, blocks: list[nn.Module]) -> None:
    """Replace each `Repeat` with its block's nodes. `traced` is the module whose names the graph's weights have."""
    nodes, names = list(graph), {module: name for name, module in traced.named_modules()}
    marks = {(node.op_type, node.attributes["index"].as_int()): node for node in nodes if node.domain == DOMAIN}
    for index, first in repeats.first_of.items():
        enter, site, repeat = marks["Enter", first], marks["Site", first], marks["Repeat", index]
        copies: dict[ir.Value | None, ir.Value | None] = {enter.outputs[0]: repeat.inputs[0]}
        for name, tensor in _owned(blocks[index]):
            weight = graph.initializers.get(f"{names[blocks[first]]}.{name}")
            if weight is not None and weight.uses():
                own_name = f"{names[blocks[index]]}.{name}"
                own = ir.val(own_name, weight.dtype, weight.shape, const_value=TorchTensor(tensor.detach(), own_name))
                graph.initializers[own_name] = copies[weight] = own
        indices = dict(zip(repeats.indices_in(first), repeats.indices_in(index), strict=True))
        for node in nodes[nodes.index(enter) + 1 : nodes.index(site)]:
            # A node that reads only shared values, such as the rotary angles, serves the copy too.
            if node.domain == DOMAIN or any(value in copies for value in node.inputs):
                graph.insert_before(repeat, _copy(node, copies, indices, f"@{index}"))
        _replace(graph, repeat, copies[site.inputs[0]])
    for first in set(repeats.first_of.values()):
        enter = marks["Enter", first]
        _replace(graph, enter, enter.inputs[0])


def _replace(graph: ir.Graph, node: ir.Node, value: ir.Value | None) -> None:
    assert value is not None
    node.outputs[0].replace_all_uses_with(value)
    graph.remove(node, safe=True)


def _owned(block: nn.Module) -> list[tuple[str, Tensor]]:
    return [*block.named_parameters(), *block.named_buffers()]


def _copy(
    node: ir.Node,
    copies: dict[ir.Value | None, ir.Value | None],
    indices: dict[tuple[str, int], tuple[str, int]],
    suffix: str,
) -> ir.Node:
    """Copy a node for another block, and add its outputs to `copies`."""
    attributes = list(node.attributes.values())
    if node.domain == DOMAIN:
        _, index = indices[node.op_type, node.attributes["index"].as_int()]
        attributes = [ir.AttrInt64("index", index)]
    outputs = [
        ir.Value(name=f"{value.name}{suffix}", type=value.type, shape=value.shape and value.shape.copy())
        for value in node.outputs
    ]
    inputs = [copies.get(value, value) for value in node.inputs]
    copies.update(zip(node.outputs, outputs, strict=True))
    return ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs, version=node.version)
