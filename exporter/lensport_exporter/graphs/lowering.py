"""Lower a trace to one decoder graph: each placeholder becomes its layer's nodes, and all other nodes are copied.

In 16 bits, products and attention run in that precision, and all arithmetic between them stays float32.
"""

from collections import defaultdict

import onnx_ir as ir
from torch import Tensor, nn

from lensport.bundle import layout
from lensport_exporter.builder import MOVING, GraphBuilder, Value, is_half
from lensport_exporter.graphs.sites import SiteNodes
from lensport_exporter.graphs.trace import DOMAIN, Trace
from lensport_exporter.layers.attention import attention_nodes
from lensport_exporter.layers.experts import experts_nodes
from lensport_exporter.layers.linear import Linear, linear_nodes
from lensport_exporter.layers.norm import Norm, norm_node
from lensport_exporter.layers.recurrent import Convolution, convolution_nodes, delta_rule_nodes
from lensport_exporter.layers.state import Batching, Stream
from lensport_exporter.layers.weights import WeightStore
from lensport_exporter.layers.widening import as_held
from lensport_exporter.lenses.transports import JacobianLens
from lensport_exporter.model.structure import ModelStructure
from lensport_schemas.recipe import Precision

# A constant with more elements than this goes into the file of weights, not into the graph.
_LARGEST_INLINE = 1024


class Lowering:
    """The decoder's `graph`. With no `lens` it has no sites, and so no edits and no outputs but its state."""

    def __init__(
        self,
        trace: Trace,
        structure: ModelStructure,
        lens: JacobianLens | None,
        weights: WeightStore,
        batching: Batching,
        dtype: Precision,
        *,
        editing: bool = True,
    ) -> None:
        self.graph = GraphBuilder("decoder")
        self.stream = Stream(self.graph, batching, dtype)
        self._trace = trace
        self._structure = structure
        self._weights = weights
        self._sites = None if lens is None else SiteNodes(self.stream, lens, structure.width, editing=editing)
        self._values = dict(zip(trace.inputs, (self.stream.token_ids, self.stream.positions), strict=True))
        self._linears = list(structure.linears.values())
        self._norms = list(structure.norms.values())
        self._experts = list(structure.experts.values())
        self._tables = {as_held(m.weight).data_ptr() for m in structure.model.modules() if isinstance(m, nn.Embedding)}
        self._linears_by_input: dict[tuple[Value | None, bool], list[ir.Node]] = defaultdict(list)
        for node in trace.nodes:
            if (node.domain, node.op_type) == (DOMAIN, "Linear"):
                self._linears_by_input[self._product_of(node)].append(node)
        for node in trace.nodes:
            if node.outputs[0] not in self._values:
                self._lower(node)
        if self._sites is not None:
            self._sites.finish()
        self.stream.finish()

    def wide(self, traced: Value | None) -> Value:
        """The graph's value for one of the trace's, in float32 if it was made in 16 bits."""
        value = self._value(traced)
        return self.graph.converted(value, "float32") if is_half(value) else value

    def product(self, nodes: list[ir.Node]) -> tuple[str, list[Linear]]:
        """The name under which these placeholders' joined matrix is stored, and their layers."""
        indices = [node.attributes["index"].as_int() for node in nodes]
        return "linear." + "+".join(map(str, indices)), [self._linears[index] for index in indices]

    def norm(self, node: ir.Node) -> Norm:
        """The norm that a placeholder stands for."""
        return self._norms[node.attributes["index"].as_int()]

    def _lower(self, node: ir.Node) -> None:
        if node.domain != DOMAIN:
            self._values.update(zip(node.outputs, self._copy(node), strict=True))
            return
        if node.op_type == "Linear":
            self._lower_linears(self._linears_by_input[self._product_of(node)])
            return
        self._values[node.outputs[0]] = self._layer(node, node.attributes["index"].as_int())

    def _layer(self, node: ir.Node, index: int) -> Value:
        """Build the nodes for the placeholder of any layer but a linear one."""
        stream = self.stream
        structure = self._structure
        if node.op_type == "Attention":
            return attention_nodes(stream, index, structure.attention[index], *map(self._value, node.inputs))
        if node.op_type == "Experts":
            operands = list(map(self._value, node.inputs))
            k = _last_axis(node.inputs[1])
            return experts_nodes(
                stream, self._weights, f"{layout.EXPERTS_PREFIX}{index}", self._experts[index], operands, k
            )
        x, *others = map(self.wide, node.inputs)
        if node.op_type == "Norm":
            return norm_node(self.graph, x, self.norm(node))
        if node.op_type == "Site":
            return x if self._sites is None else self._sites.visit(index, x)
        layer = structure.recurrent[index]
        if isinstance(layer, Convolution):
            return stream.unflattened(convolution_nodes(stream, index, layer, x), [len(layer.weight)])
        result = delta_rule_nodes(stream, index, layer, x, *others)
        return stream.unflattened(result, [layer.value_heads, layer.value_width])

    def _product_of(self, node: ir.Node) -> tuple[Value | None, bool]:
        """Return a key that is equal for linear layers that can share a product.

        Routers stay apart, as they aren't quantized.
        """
        return node.inputs[0], self._linears[node.attributes["index"].as_int()].routes

    def _lower_linears(self, nodes: list[ir.Node]) -> None:
        """Lower layers that read the same value, such as Q, K and V, to one product."""
        name, layers = self.product(nodes)
        parts = linear_nodes(self.stream, self._weights, name, layers, self._value(nodes[0].inputs[0]))
        self._values.update(zip((node.outputs[0] for node in nodes), parts, strict=True))

    def _copy(self, node: ir.Node) -> list[Value]:
        """Copy an ordinary node.

        Embedding tables point into the bundle's files, and arithmetic gets float32 operands.
        """
        graph = self.graph
        source = node.inputs[0] if node.inputs else None
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        table = self._trace.tensors.get(source) if node.op_type == "Gather" else None
        if table is not None and as_held(table).data_ptr() in self._tables:
            return [graph.Gather(self._table(source, table), self._value(node.inputs[1]), **attributes)]
        if self.stream.batching != "rows" and (shape := self._trace.packed_view(node)):
            return [graph.reshaped(self._value(source), shape)]
        read = self._value if node.op_type in MOVING or node.op_type == "Shape" else self.wide
        operands = [None if each is None else read(each) for each in node.inputs]
        return graph.node(node.op_type, *operands, outputs=len(node.outputs), **attributes)

    def _table(self, traced: Value | None, table: Tensor) -> Value:
        if as_held(table).data_ptr() == as_held(self._structure.model.get_input_embeddings().weight).data_ptr():
            return self.graph.external(layout.EMBEDDING_KEY, self._weights.dtype)
        assert traced is not None
        return self._weights.matrix(self.graph, str(traced.name), tuple(table.shape), lambda: as_held(table))

    def _value(self, traced: Value | None) -> Value:
        """Return our value for a traced one, in whichever precision it was made. A constant is added on first use."""
        assert traced is not None
        if traced not in self._values:
            tensor = self._trace.tensors[traced]
            array = as_held(tensor).to(tensor.dtype).numpy()
            if array.size <= _LARGEST_INLINE:
                self._values[traced] = self.graph.constant(array)
            else:
                self._values[traced] = self._weights.exact(self.graph, str(traced.name), array)
        return self._values[traced]


def _last_axis(traced: Value | None) -> int:
    assert traced is not None and traced.shape is not None
    size = traced.shape[-1]
    assert isinstance(size, int)
    return size
