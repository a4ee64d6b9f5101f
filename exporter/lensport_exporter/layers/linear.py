"""Linear layers. Several that read the same input become one product, in floats or in quantized integers."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lensport_exporter import overrides
from lensport_exporter.builder import CONTRIB, FLOAT, GraphBuilder, Value
from lensport_exporter.layers.quantization import Blocks, Storage
from lensport_exporter.layers.state import Stream
from lensport_exporter.layers.weights import WeightStore
from lensport_exporter.layers.widening import as_held


@dataclass(frozen=True, slots=True, eq=False)
class Linear:
    """A linear layer. One that `routes` chooses or gates experts, and is never quantized, as that would upset it."""

    weight: Tensor  # [out, in]
    bias: Tensor | None
    routes: bool = False

    def blocks(self, storage: Storage) -> Blocks | None:
        return None if self.routes else storage.blocks(self.weight.shape[1])


def as_linear(module: nn.Module) -> Linear | None:
    """Describe a module if it is a plain linear layer. A subclass with its own `forward` may compute anything."""
    forward = type(module).forward
    if isinstance(module, nn.Linear) and forward is nn.Linear.forward:
        return Linear(module.weight, module.bias)
    if forward is Conv1D.forward:
        return Linear(module.get_parameter("weight").T, module.get_parameter("bias"))
    return None


def without_products(linears: Mapping[nn.Module, Linear]) -> AbstractContextManager[None]:
    """Meanwhile, these layers give seeded noise of the right shape.

    A run that only looks at the model's structure then reads none of their weights, which takes seconds in a large one.
    """

    def noise(width: int, x: Tensor) -> Tensor:
        return torch.randn(*x.shape[:-1], width, generator=torch.Generator().manual_seed(width)).to(x)

    return overrides.forwards({module: partial(noise, len(layer.weight)) for module, layer in linears.items()})


def linear_nodes(stream: Stream, weights: WeightStore, name: str, layers: list[Linear], x: Value) -> list[Value]:
    """Add one product for all these layers, and return each layer's output. A bias is added in float32."""
    graph = stream.graph
    widths = [len(layer.weight) for layer in layers]
    x = graph.converted(x, stream.dtype)
    stored = _stored(graph, weights, name, layers)
    if (blocks := layers[0].blocks(weights.storage)) is None:
        product = graph.MatMul(x, graph.converted(stored[0], stream.dtype))
    else:
        packed, scales = stored
        sizes = {"K": layers[0].weight.shape[1], "N": sum(widths), "bits": blocks.bits, "block_size": blocks.size}
        operands = (x, packed, graph.converted(scales, stream.dtype))
        product = graph.MatMulNBits(*operands, domain=CONTRIB, accuracy_level=stream.accuracy_level(blocks), **sizes)
    if (bias := bias_node(graph, weights, name, layers)) is not None:
        product = graph.Add(graph.converted(product, "float32"), bias)
    return graph.node("Split", product, widths, outputs=len(layers), axis=-1) if len(layers) > 1 else [product]


def bias_node(graph: GraphBuilder, weights: WeightStore, name: str, layers: list[Linear]) -> Value | None:
    """The layers' biases, one after another, or None if no layer has one."""
    if all(layer.bias is None for layer in layers):
        return None
    biases = [torch.zeros(len(layer.weight)) if layer.bias is None else layer.bias for layer in layers]
    return weights.exact(graph, f"{name}.bias", torch.cat(biases).float().numpy())


def matrix_nodes(graph: GraphBuilder, weights: WeightStore, name: str, layer: Linear) -> Value:
    """`[in, out]`: the layer's stored matrix in float32.

    It is widened apart from the layer's own product, since a copy that both read would be kept from one to the other.
    """
    stored = _stored(graph, weights, name, [layer])
    if (blocks := layer.blocks(weights.storage)) is None:
        return stored[0] if weights.dtype == "float32" else graph.Cast(stored[0], to=FLOAT)
    integers, scales = (graph.Cast(each, to=FLOAT) for each in stored)
    if blocks.bits == 4:
        octets = graph.Unsqueeze(integers, [3])
        high = graph.Floor(graph.Div(octets, 16.0))
        pairs = graph.Concat(graph.Sub(octets, graph.Mul(high, 16.0)), high, axis=3)
        integers = graph.Reshape(pairs, [0, 0, -1])
    scaled = graph.Mul(graph.Sub(integers, float(2 ** (blocks.bits - 1))), graph.Unsqueeze(scales, [2]))
    return graph.Transpose(graph.Reshape(scaled, [0, -1]))


def _stored(graph: GraphBuilder, weights: WeightStore, name: str, layers: list[Linear]) -> list[Value]:
    """The layers' joined matrix `[in, out]`, or its integers `[out, blocks, bytes]` and scales `[out, blocks]`."""
    inputs = layers[0].weight.shape[1]
    outputs = sum(len(layer.weight) for layer in layers)

    def joined() -> Tensor:
        return torch.cat([as_held(layer.weight) for layer in layers])

    if (blocks := layers[0].blocks(weights.storage)) is None:
        return [weights.matrix(graph, name, (inputs, outputs), lambda: joined().T)]
    shape = (outputs, inputs // blocks.size)
    return [
        weights.integers(graph, name, (*shape, blocks.size * blocks.bits // 8), lambda: blocks.packed(joined())),
        weights.matrix(graph, f"{name}.scales", shape, lambda: blocks.scales(joined())),
    ]
