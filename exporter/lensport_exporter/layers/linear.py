"""Linear maps."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lensport_exporter.builder import CONTRIB, Value
from lensport_exporter.layers.quantization import Blocks, Storage
from lensport_exporter.layers.state import Stream
from lensport_exporter.layers.weights import WeightStore
from lensport_exporter.layers.widening import as_held


@dataclass(frozen=True, slots=True, eq=False)
class Linear:
    """One that `routes` chooses or gates experts, which rounding would upset, so it is never quantized."""

    weight: Tensor  # [out, in]
    bias: Tensor | None
    routes: bool = False

    def blocks(self, storage: Storage) -> Blocks | None:
        return None if self.routes else storage.blocks(self.weight.shape[1])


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
    inputs, outputs, x = layers[0].weight.shape[1], sum(widths), graph.converted(x, stream.dtype)

    def joined() -> Tensor:
        return torch.cat([as_held(layer.weight) for layer in layers])

    if (blocks := layers[0].blocks(weights.storage)) is None:
        matrix = weights.matrix(graph, name, (inputs, outputs), lambda: joined().T)
        product = graph.MatMul(x, graph.converted(matrix, stream.dtype))
    else:
        shape = (outputs, inputs // blocks.size)
        packed = weights.integers(
            graph, name, (*shape, blocks.size * blocks.bits // 8), lambda: blocks.packed(joined())
        )
        scales = weights.matrix(graph, f"{name}.scales", shape, lambda: blocks.scales(joined()))
        sizes = {"K": inputs, "N": outputs, "bits": blocks.bits, "block_size": blocks.size}
        operands = (x, packed, graph.converted(scales, stream.dtype))
        product = graph.MatMulNBits(*operands, domain=CONTRIB, accuracy_level=stream.accuracy_level(blocks), **sizes)
    if any(layer.bias is not None for layer in layers):
        biases = [torch.zeros(len(layer.weight)) if layer.bias is None else layer.bias for layer in layers]
        bias = weights.exact(graph, f"{name}.bias", torch.cat(biases).float().numpy())
        product = graph.Add(graph.converted(product, "float32"), bias)
    return graph.node("Split", product, widths, outputs=len(layers), axis=-1) if len(layers) > 1 else [product]
