"""Linear maps."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lensport_exporter.builder import Value
from lensport_exporter.layers.state import Stream
from lensport_exporter.layers.weights import WeightStore


@dataclass(frozen=True, slots=True, eq=False)
class Linear:
    weight: Tensor  # [out, in]
    bias: Tensor | None


def as_linear(module: nn.Module) -> Linear | None:
    """A subclass with a forward of its own may compute anything, so it doesn't count."""
    forward = type(module).forward
    if isinstance(module, nn.Linear) and forward is nn.Linear.forward:
        return Linear(module.weight, module.bias)
    if forward is Conv1D.forward:
        return Linear(module.get_parameter("weight").T, module.get_parameter("bias"))
    return None


def linear_nodes(stream: Stream, weights: WeightStore, name: str, layers: list[Linear], x: Value) -> list[Value]:
    """Each layer's output, from one product. A bias is added in float32."""
    graph, widths = stream.graph, [len(layer.weight) for layer in layers]
    shape = (layers[0].weight.shape[1], sum(widths))
    matrix = weights.matrix(graph, name, shape, lambda: torch.cat([layer.weight for layer in layers]).T)
    product = graph.MatMul(graph.converted(x, stream.dtype), graph.converted(matrix, stream.dtype))
    if any(layer.bias is not None for layer in layers):
        biases = [torch.zeros(len(layer.weight)) if layer.bias is None else layer.bias for layer in layers]
        bias = weights.exact(graph, f"{name}.bias", torch.cat(biases).float().numpy())
        product = graph.Add(graph.converted(product, "float32"), bias)
    return graph.node("Split", product, widths, outputs=len(layers), axis=-1) if len(layers) > 1 else [product]
