"""Read from a trace how the residual adds up. No family is named.

A block's output is taken apart at its additions and its products by a number, which leaves the block's input, times a
*carry*, and some terms. What lies upstream of a term says what it is. A layer that mixes tokens has heads if its term
is one linear map of the heads' outputs, with only elementwise factors before and after: gates, multipliers and RMS
norms. At one position those factors are just numbers, so the split into heads is exact.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from lensport_exporter.builder import FLOAT, Value
from lensport_exporter.graphs.trace import DOMAIN, Trace
from lensport_exporter.layers.recurrent import DeltaRule
from lensport_exporter.layers.widening import as_held
from lensport_exporter.model.structure import ModelStructure
from lensport_schemas.attribution import PartKind

_TO_THE_END = float(2**63 - 1)
_MIXERS: dict[str, PartKind] = {"Attention": "attention", "Recurrent": "recurrent"}
# A block's terms of these kinds are each given as one sum, such as an MLP's routed and shared experts.
_SUMMED: tuple[PartKind, ...] = ("mlp", "embedding", "constant")


@dataclass(frozen=True, slots=True)
class Step:
    """A node that scales each element of its input number `operand`, or leaves it as it is."""

    node: ir.Node
    operand: int


@dataclass(frozen=True, slots=True)
class Addend:
    """A traced value, and the factor by which it reaches its block's output."""

    value: Value
    factor: float


@dataclass(frozen=True, slots=True)
class HeadLayout:
    """The way from the heads' outputs to their term: `mixer`, the steps `before`, `projection`, the steps `after`."""

    count: int
    width: int
    mixer: ir.Node
    before: list[Step]
    projection: ir.Node
    after: list[Step]


@dataclass(frozen=True, slots=True)
class Term:
    """One term of the residual. It has one addend if it has `heads`."""

    kind: PartKind
    block: int | None
    addends: list[Addend]
    heads: HeadLayout | None = None


@dataclass(frozen=True, slots=True)
class ResidualSum:
    """Each block's output is its input times its carry, plus its terms. The first block's input is a term too."""

    outputs: list[Value]
    carries: list[float]
    terms: list[Term]


def residual_sum(trace: Trace, structure: ModelStructure) -> ResidualSum | None:
    """None if some block does not add to its input, as when it puts a norm on the sum."""
    reader, outputs, carries, terms = _Reader(trace, structure), [], [], []
    for block, site in enumerate(node for node in trace.nodes if _is_layer(node, "Site")):
        found = reader.read_block(block, _operand(site, 0))
        if found is None:
            return None
        outputs.append(site.outputs[0])
        carries.append(found[0])
        terms += found[1]
    return ResidualSum(outputs, carries, terms)


class _Reader:
    def __init__(self, trace: Trace, structure: ModelStructure) -> None:
        self._trace, self._structure = trace, structure
        self._order: dict[ir.Node | None, int] = {node: number for number, node in enumerate(trace.nodes)}
        self._linears, self._norms = list(structure.linears.values()), list(structure.norms.values())

    def read_block(self, block: int, output: Value) -> tuple[float, list[Term]] | None:
        """The block's carry and its terms."""
        stream: set[Value] = set()
        addends = sorted(
            self._addends(output, 1.0, stream), key=lambda each: self._order.get(each.value.producer(), -1)
        )
        carried = [each for each in addends if _is_layer(each.value.producer(), "Site")]
        kinds = {each: self._kind(each.value, stream, block) for each in addends if each not in carried}
        embedded = [each for each, kind in kinds.items() if kind is None]
        if [_index(each.value.producer()) for each in carried] != ([block - 1] if block else []):
            return None
        if block == 0 and not embedded:
            return None
        terms = [Term("embedding", None, embedded)] if embedded else []
        for addend, kind in kinds.items():
            if kind is not None and kind not in _SUMMED:
                terms.append(Term(kind, block, [addend], self._head_layout(addend.value)))
        for summed in _SUMMED:
            if own := [addend for addend, kind in kinds.items() if kind == summed]:
                terms.append(Term(summed, block, own))
        return carried[0].factor if carried else 1.0, terms

    def _addends(self, value: Value, factor: float, stream: set[Value]) -> Iterator[Addend]:
        """Take `factor * value` apart. Every value on the way is added to `stream`."""
        stream.add(value)
        node = value.producer()
        inner = [] if node is None or node.domain else self._linear_operands(node)
        if not inner:
            yield Addend(value, factor)
        for operand, own in inner:
            yield from self._addends(operand, factor * own, stream)

    def _linear_operands(self, node: ir.Node) -> list[tuple[Value, float]]:
        """The values of which the node is a weighted sum, with their weights. Empty if it is no such sum."""
        if self._keeps_values(node):
            return [(_operand(node, 0), 1.0)]
        if node.op_type not in ("Add", "Sub", "Mul", "Div"):
            return []
        first, second = _operand(node, 0), _operand(node, 1)
        if node.op_type in ("Add", "Sub"):
            return [(first, 1.0), (second, 1.0 if node.op_type == "Add" else -1.0)]
        if number := self._number(second):
            return [(first, number if node.op_type == "Mul" else 1 / number)]
        if node.op_type == "Mul" and (number := self._number(first)):
            return [(second, number)]
        return []

    def _kind(self, value: Value, stream: set[Value], block: int) -> PartKind | None:
        """What a term is, from the nodes between it and the stream. None is the embedding before the first block."""
        layers, reached, waiting = set(), {value}, [value]
        while waiting:
            node = waiting.pop().producer()
            if node is None or node.op_type in ("Shape", "Size"):
                continue
            if node.domain == DOMAIN:
                layers.add(node.op_type)
            if not _is_layer(node, "Site", *_MIXERS):
                new = {operand for operand in node.inputs if operand is not None} - reached
                reached |= new
                waiting += new - stream
        if mixers := [kind for op_type, kind in _MIXERS.items() if op_type in layers]:
            return mixers[0]
        if reached.isdisjoint(stream - {value}) and "Site" not in layers:
            if reached.isdisjoint(self._trace.inputs):
                return "constant"
            return "embedding" if block else None
        token_ids = self._trace.inputs[0]
        return "embedding" if token_ids in reached and "Experts" not in layers else "mlp"

    def _head_layout(self, term: Value) -> HeadLayout | None:
        def projects_heads(node: ir.Node) -> bool:
            return _is_layer(node, "Linear") and self._path(_operand(node, 0), self._has_heads) is not None

        outer = self._path(term, projects_heads)
        inner = outer and self._path(_operand(outer[0], 0), self._has_heads)
        if outer is None or not inner:
            return None
        (projection, after), (mixer, before) = outer, inner
        count, width = self._head_sizes(mixer) or (0, 0)
        # Linear layers that read one value are stored as one matrix, in which this one's would have to be found.
        readers = [node for node in _operand(projection, 0).consumers() if _is_layer(node, "Linear")]
        if count * width != self._linears[_index(projection)].weight.shape[1] or len(readers) > 1:
            return None
        return HeadLayout(count, width, mixer, before, projection, after)

    def _path(self, value: Value, is_start: Callable[[ir.Node], bool]) -> tuple[ir.Node, list[Step]] | None:
        """A node for which `is_start` holds, and the elementwise steps from it to the value."""
        node = value.producer()
        if node is None:
            return None
        if is_start(node):
            return node, []
        for operand in self._scaled_operands(node):
            if found := self._path(_operand(node, operand), is_start):
                return found[0], [*found[1], Step(node, operand)]
        return None

    def _scaled_operands(self, node: ir.Node) -> list[int]:
        """The inputs of which the node's output is an elementwise multiple."""
        if _is_layer(node, "Norm"):
            norm = self._norms[_index(node)]
            return [] if norm.centered or norm.bias is not None else [0]
        if node.op_type == "Mul":
            return [0, 1]
        keeps_order = node.op_type == "Transpose" and self._trace.packed_view(node) is not None
        return [0] if node.op_type == "Div" or keeps_order or self._keeps_values(node) else []

    def _has_heads(self, node: ir.Node) -> bool:
        return self._head_sizes(node) is not None

    def _head_sizes(self, node: ir.Node) -> tuple[int, int] | None:
        """How many heads the node has, and how wide each one's output is."""
        if _is_layer(node, "Attention"):
            attention = self._structure.attention[_index(node)]
            return attention.heads, attention.value_width
        if _is_layer(node, "Recurrent") and isinstance(layer := self._structure.recurrent[_index(node)], DeltaRule):
            return layer.value_heads, layer.value_width
        return None

    def _keeps_values(self, node: ir.Node) -> bool:
        """Whether the node gives its first input's values, in their order."""
        if node.op_type == "Cast":
            return node.attributes.get_int("to") == FLOAT and _operand(node, 0).dtype in (None, FLOAT)
        if node.op_type == "Slice":
            # A model's `x[:, 0:]` stays in the trace.
            start, end, *optional = (self._number(operand) for operand in node.inputs[1:])
            return start == 0 and end == _TO_THE_END and optional[1:] in ([], [1])
        return node.op_type in ("Reshape", "Squeeze", "Unsqueeze", "Identity")

    def _number(self, value: Value | None) -> float | None:
        tensor = self._trace.tensors.get(value)
        return float(as_held(tensor)) if tensor is not None and tensor.numel() == 1 else None


def _is_layer(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.domain == DOMAIN and node.op_type in op_types


def _index(placeholder: ir.Node | None) -> int:
    assert placeholder is not None
    return placeholder.attributes["index"].as_int()


def _operand(node: ir.Node, number: int) -> Value:
    operand = node.inputs[number]
    assert operand is not None
    return operand
