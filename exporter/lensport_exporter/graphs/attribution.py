"""`attribution.onnx`: the portable decoder in float32, which also splits the residual at its last token into terms.

It takes one sequence and a `direction` u. With z a head's output, W its rows of the output projection, and `before`
and `after` the elementwise factors around that projection, the head's term is `after * ((before * z) W)`. Since z is
the sum of `attention weight * value` over the positions, a position's share of u . term is

    attention weight * value . (before * (W (after * u)))
"""

from pathlib import Path

import numpy as np

from lensport.bundle import layout
from lensport_exporter.builder import FLOAT, Value
from lensport_exporter.graphs.lowering import Lowering
from lensport_exporter.graphs.terms import Addend, HeadLayout, ResidualSum, Step, Term, residual_sum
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


class _Writer:
    """Adds the nodes that split the residual to a lowered decoder."""

    def __init__(self, lowering: Lowering, structure: ModelStructure, weights: WeightStore) -> None:
        self.graph = lowering.graph
        self._lowering, self._structure, self._weights = lowering, structure, weights
        self._direction = self.graph.input("direction", FLOAT, [structure.width])
        self._terms: list[ResidualTerm] = []
        self._vectors: list[Value] = []
        self._attention: list[Value] = []
        self._sources: list[Value] = []

    def write(self, found: ResidualSum) -> list[ResidualTerm]:
        graph, width = self.graph, self._structure.width
        for term in found.terms:
            if term.heads is None:
                self._add(ResidualTerm(term.kind, term.block), self._sum(term.addends))
            else:
                self._add_heads(term, term.heads)
        residuals = [self._last(self._lowering.wide(output), width) for output in found.outputs]
        graph.output("residuals", graph.Concat(*residuals, axis=0), FLOAT, [len(residuals), width])
        graph.output("vectors", graph.Concat(*self._vectors, axis=0), FLOAT, [None, width])
        for name, rows in (("attention", self._attention), ("sources", self._sources)):
            joined = graph.Concat(*rows, axis=0) if rows else graph.constant(np.zeros((0, 0), np.float32))
            graph.output(name, joined, FLOAT, [None, None])
        return self._terms

    def _add(self, term: ResidualTerm, vectors: Value) -> None:
        self._terms.append(term)
        self._vectors.append(vectors)

    def _sum(self, addends: list[Addend]) -> Value:
        """`[1, width]`"""
        vectors = []
        for addend in addends:
            vector = self._last(self._lowering.wide(addend.value), self._structure.width)
            vectors.append(vector if addend.factor == 1 else self.graph.Mul(vector, addend.factor))
        return vectors[0] if len(vectors) == 1 else self.graph.Sum(*vectors)

    def _add_heads(self, term: Term, heads: HeadLayout) -> None:
        graph, width = self.graph, self._structure.width
        name, (linear,) = self._lowering.product([heads.projection])
        after = self._factors(heads.after, width)
        if (multiplier := term.addends[0].factor) != 1:
            after = graph.constant(multiplier) if after is None else graph.Mul(after, multiplier)
        matrices = graph.Reshape(matrix_nodes(graph, self._weights, name, linear), [heads.count, heads.width, width])
        outputs = self._last(self._lowering.wide(heads.projection.inputs[0]), heads.count * heads.width)
        vectors = graph.MatMul(graph.Reshape(outputs, [heads.count, 1, heads.width]), matrices)
        self._add(ResidualTerm(term.kind, term.block, heads.count), self._times(graph.Squeeze(vectors, [1]), after))
        if (bias := bias_node(graph, self._weights, name, [linear])) is not None:
            self._add(ResidualTerm("constant", term.block), self._times(graph.Unsqueeze(bias, [0]), after))
        if term.kind == "attention":
            direction = graph.Reshape(self._times(self._direction, after), [width])
            directions = graph.Reshape(graph.MatMul(matrices, direction), [1, -1])
            self._add_sources(heads, self._times(directions, self._factors(heads.before, heads.count * heads.width)))

    def _add_sources(self, heads: HeadLayout, directions: Value) -> None:
        """`directions` has the vector that each head's values are multiplied with, one head after another."""
        index, stream = heads.mixer.attributes["index"].as_int(), self._lowering.stream
        layer = self._structure.attention[index]
        weights = last_weights_nodes(stream, index, layer, self._lowering.wide(heads.mixer.inputs[0]))
        self._attention.append(weights)
        self._sources.append(self.graph.Mul(weights, value_products_nodes(stream, index, layer, directions)))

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
