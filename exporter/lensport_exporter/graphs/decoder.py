"""`decoder.onnx`: a trace with its placeholders filled by fused nodes, a KV cache and the sites."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray

from lensport.bundle import layout
from lensport_exporter.builder import FLOAT, HALF, INT64, GraphBuilder
from lensport_exporter.graphs.sites import Sites
from lensport_exporter.graphs.trace import DOMAIN, Trace
from lensport_exporter.layers.norm import norm_node
from lensport_exporter.lenses.transports import JacobianLens
from lensport_exporter.model.structure import ModelStructure
from lensport_exporter.tensorfile import Deferred, write_tensors
from lensport_schemas.manifest import State
from lensport_schemas.recipe import Precision

_LARGEST_INLINE = 1024


def write_decoder(
    folder: Path, trace: Trace, structure: ModelStructure, lens: JacobianLens, dtype: Precision
) -> list[State]:
    """The weights don't depend on the lens, so a file of them that is already in `folder` is kept."""
    lowering = _Lowering(trace, structure, lens, dtype)
    if not (folder / layout.DECODER_WEIGHTS).exists():
        with (folder / layout.DECODER_WEIGHTS).open("wb") as file:
            write_tensors(file, lowering.weights)
    lowering.graph.save(folder / layout.DECODER)
    return lowering.states


class _Lowering:
    """In float16, products and attention run in half precision, and all between them stays float32."""

    def __init__(self, trace: Trace, structure: ModelStructure, lens: JacobianLens, dtype: Precision) -> None:
        self.graph = graph = GraphBuilder("decoder")
        self.weights: dict[str, NDArray[Any] | Deferred] = {}
        self.states: list[State] = []
        self._trace, self._structure, self._dtype = trace, structure, dtype
        self._values = {name: graph.input(name, INT64, ["batch", "tokens"]) for name in ("token_ids", "positions")}
        self._values[""] = ""
        self._sites = Sites(graph, lens, structure.width)
        self._write_at = graph.Gather("positions", 0, axis=1)
        self._ends = graph.Add(graph.Gather("positions", -1, axis=1), 1)
        self._masks: dict[int, str] = {}
        self._updated_states: list[str] = []
        self._linears_by_input: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in trace.nodes:
            if (node.domain, node.op_type) == (DOMAIN, "Linear"):
                self._linears_by_input[node.input[0]].append(node)
        for node in trace.nodes:
            if node.output[0] not in self._values:
                self._lower(node)
        self._sites.finish()
        for state, value in zip(self.states, self._updated_states, strict=True):
            graph.output(state.output, value, FLOAT if dtype == "float32" else HALF, state.shape)

    def _lower(self, node: onnx.NodeProto) -> None:
        if node.domain != DOMAIN:
            self._copy(node)
            return
        if node.op_type == "Linear":
            self._linears(self._linears_by_input[node.input[0]])
            return
        inputs, index = [self._value(name) for name in node.input], node.attribute[0].i
        if node.op_type == "Norm":
            output = norm_node(self.graph, inputs[0], list(self._structure.norms.values())[index])
        elif node.op_type == "Attention":
            output = self._attention(index, *inputs)
        else:
            output = self._sites.visit(index, inputs[0])
        self._values[node.output[0]] = output

    def _copy(self, node: onnx.NodeProto) -> None:
        table = self._trace.tensors.get(node.input[0]) if node.op_type == "Gather" else None
        if table is not None and table.is_floating_point() and table.numel() > _LARGEST_INLINE:
            self._values[node.output[0]] = self._lookup(node, table)
            return
        attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        outputs = self.graph.node(node.op_type, *map(self._value, node.input), outputs=len(node.output), **attributes)
        self._values.update(zip(node.output, outputs, strict=True))

    def _lookup(self, node: onnx.NodeProto, table: torch.Tensor) -> str:
        if table.data_ptr() == self._structure.model.get_input_embeddings().weight.data_ptr():
            name = self.graph.external(layout.EMBEDDINGS, layout.EMBEDDING_KEY)
        else:
            name = self._store(node.input[0], Deferred(np.dtype(self._dtype), tuple(table.shape), table.numpy))
        axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
        return self._widen(self.graph.Gather(name, self._value(node.input[1]), axis=axis))

    def _linears(self, nodes: list[onnx.NodeProto]) -> None:
        """Layers that read the same value, such as Q, K and V, become one product."""
        graph, indices = self.graph, [node.attribute[0].i for node in nodes]
        layers = [list(self._structure.linears.values())[index] for index in indices]
        widths, name = [len(layer.weight) for layer in layers], "linear." + "+".join(map(str, indices))
        weight = Deferred(
            np.dtype(self._dtype),
            (layers[0].weight.shape[1], sum(widths)),
            lambda: torch.cat([layer.weight for layer in layers]).T.contiguous().numpy(),
        )
        product = self._widen(graph.MatMul(self._narrow(self._value(nodes[0].input[0])), self._store(name, weight)))
        if any(layer.bias is not None for layer in layers):
            biases = [torch.zeros(len(layer.weight)) if layer.bias is None else layer.bias for layer in layers]
            product = graph.Add(product, self._store(f"{name}.bias", torch.cat(biases).numpy()))
        parts = graph.node("Split", product, widths, outputs=len(nodes), axis=-1) if len(nodes) > 1 else [product]
        self._values.update(zip((node.output[0] for node in nodes), parts, strict=True))

    def _attention(self, index: int, query: str, key: str, value: str) -> str:
        graph, layer = self.graph, self._structure.attention[index]
        caches = []
        for role, update, width in (("key", key, layer.key_width), ("value", value, layer.value_width)):
            name = f"{role}.{index:03d}"
            state = State(name, f"{name}.next", ["batch", layer.key_heads, "length", width], self._dtype)
            graph.input(name, FLOAT if self._dtype == "float32" else HALF, state.shape)
            caches.append(graph.TensorScatter(name, self._narrow(update), self._write_at, axis=2))
            self.states.append(state)
        self._updated_states += caches
        operands = [self._narrow(query), *caches]
        options = {"scale": layer.scale, "softcap": float(layer.softcap or 0)}
        if layer.window is None:
            return self._widen(graph.Attention(*operands, "", "", "", self._ends, is_causal=1, **options))
        return self._widen(graph.Attention(*operands, self._window_mask(layer.window), **options))

    def _window_mask(self, window: int) -> str:
        """`[batch, 1, tokens, length]`, true where a query may look."""
        graph = self.graph
        if window not in self._masks:
            keys = graph.Range(0, graph.Squeeze(graph.Shape(self.states[0].input, start=2, end=3)), 1)
            distance = graph.Sub(graph.Unsqueeze("positions", [1, 3]), keys)
            self._masks[window] = graph.And(graph.Greater(distance, -1), graph.Less(distance, window))
        return self._masks[window]

    def _value(self, traced: str) -> str:
        if traced not in self._values:
            array = self._trace.tensors[traced].numpy()
            inline = array.size <= _LARGEST_INLINE
            self._values[traced] = self.graph.constant(array) if inline else self._store(traced, array)
        return self._values[traced]

    def _store(self, key: str, tensor: NDArray[Any] | Deferred) -> str:
        self.weights[key] = tensor
        return self.graph.external(layout.DECODER_WEIGHTS, key)

    def _narrow(self, x: str) -> str:
        return x if self._dtype == "float32" else self.graph.Cast(x, to=HALF)

    def _widen(self, x: str) -> str:
        return x if self._dtype == "float32" else self.graph.Cast(x, to=FLOAT)
