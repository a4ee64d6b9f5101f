"""`attribution.onnx`: the portable decoder in float32, which also splits the residual at its last token into terms.

It takes one sequence, with a cache that ends at its last token, and a `direction` u.

With z a head's output, W its rows of the output projection, and `before` and `after` the elementwise factors around
that projection, the head's term is `after * ((before * z) W)`. Since z is the sum of `attention weight * value` over
the positions, a position's share of u . term is

    attention weight * value . (before * (W (after * u)))
"""

from dataclasses import dataclass, replace
from pathlib import Path

from lensport.backend.attribution import output_name
from lensport.bundle import layout
from lensport_exporter.builder import FLOAT, Value
from lensport_exporter.graphs.lowering import Lowering
from lensport_exporter.graphs.terms import HeadLayout, ResidualSum, Step, Term, residual_sum
from lensport_exporter.graphs.trace import Trace
from lensport_exporter.layers.attention import last_weights_nodes, value_products_nodes
from lensport_exporter.layers.linear import bias_node, matrix_nodes
from lensport_exporter.layers.norm import scale_nodes
from lensport_exporter.layers.quantization import Storage
from lensport_exporter.layers.weights import WeightStore
from lensport_exporter.model.structure import ModelStructure
from lensport_schemas.attribution import AttributionGraph, ResidualTerm


def write_attribution(
    folder: Path, trace: Trace, structure: ModelStructure, storage: Storage
) -> AttributionGraph | None:
    """Write the graph beside the decoders' weights, and describe it. None if the residual is no sum of terms."""
    found = residual_sum(trace, structure)
    if found is None:
        return None
    weights = WeightStore(storage)
    writer = _Writer(Lowering(trace, structure, None, weights, "rows", "float32"), structure, weights)
    terms = writer.write(found)
    writer.graph.save(folder / layout.ATTRIBUTION, weights_as_inputs=True)
    return AttributionGraph(terms, found.carries)


@dataclass(frozen=True, slots=True)
class _TermNodes:
    """A term, with its rows `[heads or 1, width]`, and for attention its weights and sources `[heads, length]`."""

    term: ResidualTerm
    vectors: Value
    attention: Value | None = None
    sources: Value | None = None


class _Writer:
    """Adds the nodes that split the residual to a lowered decoder."""

    def __init__(self, lowering: Lowering, structure: ModelStructure, weights: WeightStore) -> None:
        self.graph = lowering.graph
        self._lowering, self._structure, self._weights = lowering, structure, weights
        self._direction = self.graph.input("direction", FLOAT, [structure.width])

    def write(self, found: ResidualSum) -> list[ResidualTerm]:
        """Each term is an output of its own, and the blocks are written in reverse.

        ONNX Runtime starts with the output that is last in the file. So it finds each block's terms right after that
        block has run, and need not hold the activations of all the blocks.
        """
        graph, width = self.graph, self._structure.width
        terms: list[_TermNodes] = []
        for block in reversed(range(len(found.outputs))):
            residual = self._last(self._lowering.wide(found.outputs[block]), width)
            graph.output(output_name("residual", block), residual, FLOAT, [1, width])
            terms[:0] = [nodes for term in found.terms if (term.block or 0) == block for nodes in self._nodes(term)]
        for number, nodes in enumerate(terms):
            for kind, value in (("vectors", nodes.vectors), ("attention", nodes.attention), ("sources", nodes.sources)):
                if value is not None:
                    graph.output(output_name(kind, number), value, FLOAT, [None, None])
        return [nodes.term for nodes in terms]

    def _nodes(self, term: Term) -> list[_TermNodes]:
        if term.heads is not None:
            return self._head_nodes(term, term.heads)
        vectors = []
        for addend in term.addends:
            vector = self._last(self._lowering.wide(addend.value), self._structure.width)
            vectors.append(vector if addend.factor == 1 else self.graph.Mul(vector, addend.factor))
        return [_TermNodes(ResidualTerm(term.kind, term.block), self.graph.Sum(*vectors))]

    def _head_nodes(self, term: Term, heads: HeadLayout) -> list[_TermNodes]:
        """The layer's heads, and then its output projection's bias, which belongs to no head."""
        graph, width, joined_width = self.graph, self._structure.width, heads.count * heads.width
        name, (linear,) = self._lowering.product([heads.projection])
        after = self._factors(heads.after, width)
        if (multiplier := term.addends[0].factor) != 1:
            after = self._times(graph.constant(multiplier), after)
        matrices = graph.Reshape(matrix_nodes(graph, self._weights, name, linear), [heads.count, heads.width, width])
        outputs = self._last(self._lowering.wide(heads.projection.inputs[0]), joined_width)
        vectors = graph.Squeeze(graph.MatMul(graph.Reshape(outputs, [heads.count, 1, heads.width]), matrices), [1])
        nodes = _TermNodes(ResidualTerm(term.kind, term.block, heads.count), self._times(vectors, after))
        if term.kind == "attention":
            direction = graph.Reshape(self._times(self._direction, after), [width])
            directions = graph.Reshape(graph.MatMul(matrices, direction), [1, joined_width])
            nodes = self._with_sources(nodes, heads, self._times(directions, self._factors(heads.before, joined_width)))
        if (bias := bias_node(graph, self._weights, name, [linear])) is None:
            return [nodes]
        return [nodes, _TermNodes(ResidualTerm("constant", term.block), self._times(graph.Unsqueeze(bias, [0]), after))]

    def _with_sources(self, nodes: _TermNodes, heads: HeadLayout, directions: Value) -> _TermNodes:
        """`directions` has the vector that each head's values are multiplied with, one head after another."""
        index, stream = heads.mixer.attributes["index"].as_int(), self._lowering.stream
        layer = self._structure.attention[index]
        weights = last_weights_nodes(stream, index, layer, self._lowering.wide(heads.mixer.inputs[0]))
        sources = self.graph.Mul(weights, value_products_nodes(stream, index, layer, directions))
        return replace(nodes, attention=weights, sources=sources)

    def _factors(self, steps: list[Step], width: int) -> Value | None:
        """`[1, width]`: what the steps multiply each element by, found by running them on ones. None if that is 1."""
        if not any(step.node.op_type in ("Mul", "Div", "Norm") for step in steps):
            return None
        graph, lowering = self.graph, self._lowering
        factors = graph.Expand(1.0, graph.Shape(lowering.wide(steps[0].node.inputs[steps[0].operand])))
        for step in steps:
            node = step.node
            operands = [lowering.wide(operand) for operand in node.inputs]
            if node.op_type == "Norm":
                factors = graph.Mul(factors, scale_nodes(graph, operands[0], lowering.norm(node)))
            else:
                operands[step.operand] = factors
                attributes = {name: attribute.value for name, attribute in node.attributes.items()}
                (factors,) = graph.node(node.op_type, *operands, outputs=1, **attributes)
        return self._last(factors, width)

    def _times(self, value: Value, factors: Value | None) -> Value:
        return value if factors is None else self.graph.Mul(value, factors)

    def _last(self, value: Value, width: int) -> Value:
        """`[1, width]`: the last token's part of a value that has `width` numbers for each token."""
        return self.graph.Gather(self.graph.Reshape(value, [-1, width]), [-1])
