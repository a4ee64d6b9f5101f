"""The experts of a mixture, as transformers' experts interface describes them. The router is traced as it is written.

They become one `MoE` or `QMoE` node wherever ONNX Runtime has a kernel for them, and standard operators elsewhere.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lensport_exporter.builder import CONTRIB, GraphBuilder, Value
from lensport_exporter.errors import UnsupportedModel
from lensport_exporter.layers.geglu import GeGlu, Quantized, looped_nodes
from lensport_exporter.layers.quantization import Blocks, Storage
from lensport_exporter.layers.state import Stream
from lensport_exporter.layers.weights import WeightStore
from lensport_exporter.layers.widening import as_held

T = TypeVar("T")
Product = Callable[[Tensor, Tensor], Tensor]
# CUDA's kernel for quantized experts takes only widths that are multiples of this.
_CUDA_TILE = 64
# A chosen expert's logit is at least log(1e-30), or about -69, so it always beats one that was not chosen.
_LEAST_SHARE = 1e-30
_NOT_CHOSEN = -1e4


@dataclass(frozen=True, slots=True)
class SwiGlu:
    """The activation `g * sigmoid(alpha * g) * (u + beta)`, of a gate g and an up projection u.

    With a `limit`, g is clamped from above, and u from both sides.
    """

    alpha: float
    beta: float
    limit: float | None

    def with_relevance(self, gate: Tensor, up: Tensor) -> Tensor:
        """Compute the same value under the R-lens's rules: the sigmoid is a constant, and each factor gets half."""
        gate, up = self._clamped(gate, up)
        product = gate * torch.sigmoid(self.alpha * gate).detach() * (up + self.beta)
        return product / 2 + product.detach() / 2

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        gate, up = self._clamped(gate, up)
        return gate * torch.sigmoid(self.alpha * gate) * (up + self.beta)

    def _clamped(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        return (gate, up) if self.limit is None else (gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit))


@dataclass(frozen=True, slots=True, eq=False)
class Experts:
    """One layer's experts, each of which is a gated feed-forward layer.

    In `gate_up`, the rows of the gate and of the up projection alternate if `interleaved`. Otherwise the gate's come
    first.
    """

    gate_up: Tensor  # [experts, 2 * hidden, width]
    down: Tensor  # [experts, width, hidden]
    biases: tuple[Tensor, Tensor] | None
    interleaved: bool
    activation: Callable[[Tensor, Tensor], Tensor]

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor, product: Product = functional.linear) -> Tensor:
        """Run `x` `[tokens, width]` through its `chosen` experts, and mix them by `weights`, both `[tokens, k]`."""
        order = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=len(self.down)).tolist()
        groups = x.index_select(0, order // chosen.shape[1]).split(counts)
        outputs = torch.cat([self._expert(index, rows, product) for index, rows in enumerate(groups) if len(rows)])
        weighted = outputs.index_select(0, order.argsort()) * weights.reshape(-1, 1).to(x.dtype)
        return weighted.view(*chosen.shape, -1).sum(1)

    def blocks(self, storage: Storage) -> Blocks | None:
        """Return how the experts are quantized, or None.

        A 16-bit bundle quantizes only widths that CUDA's kernel takes.
        """
        widths = self.down.shape[1:]
        if storage.dtype != "float32" and any(width % _CUDA_TILE for width in widths):
            return None
        return storage.blocks(*widths)

    def _expert(self, index: int, x: Tensor, product: Product) -> Tensor:
        first, second = (bias[index] for bias in self.biases) if self.biases else (0, 0)
        hidden = self.activation(*halves(product(x, self.gate_up[index]) + first, self.interleaved))
        return product(hidden, self.down[index]) + second


def is_experts(module: nn.Module) -> bool:
    return hasattr(module, "_apply_gate") and hasattr(module, "is_concatenated")


def by_position(forward: Callable[[Tensor, Tensor, Tensor], T]) -> Callable[..., T]:
    """Wrap a forward for an experts module. Families pass its three arguments in one order, but under various names."""
    return lambda *args, **named: forward(*args, *named.values())


def as_experts(module: Any) -> Experts:
    """Describe an experts module. This reads no weight's values, so it also works on a model that has none yet."""
    activation = _read_activation(module) if module.has_gate else None
    if activation is None or getattr(module, "has_post_expert_norm", False):
        raise UnsupportedModel(
            "its experts are not SwiGLU or GeGLU (tanh) layers, the gated kinds that ONNX Runtime runs"
        )
    gate_up, down = (each.mT if module.is_transposed else each for each in (module.gate_up_proj, module.down_proj))
    biases = (module.gate_up_proj_bias, module.down_proj_bias) if module.has_bias else None
    return Experts(gate_up, down, biases, not module.is_concatenated, activation)


def halves(x: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    """Split the last axis into the gate and the up projection."""
    return (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)


def _read_activation(module: Any) -> SwiGlu | GeGlu | None:
    """Recognise the module's activation by its values. Each number that the module holds is tried as a constant."""
    noise = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
    probe = noise * torch.tensor([[1.0], [8.0], [300.0]])
    theirs = module._apply_gate(probe.clone())
    numbers = [float(value) for value in vars(module).values() if type(value) in (int, float) and 0 < value < np.inf]
    swiglus = (SwiGlu(a, b, limit) for limit in (None, *numbers) for a in (1.0, *numbers) for b in (0.0, 1.0))
    candidates: list[SwiGlu | GeGlu] = [*swiglus, GeGlu()]
    gate, up = halves(probe, not module.is_concatenated)
    return next((each for each in candidates if torch.allclose(each(gate, up), theirs, rtol=1e-5, atol=1e-5)), None)


def experts_nodes(
    stream: Stream, store: WeightStore, name: str, layer: Experts, operands: list[Value], k: int
) -> Value:
    """Add the nodes of one layer, whose tokens each choose `k` experts. Operands and result are those of `Experts`."""
    graph = stream.graph
    (x, chosen, weights) = operands
    activation = layer.activation
    if stream.batching == "single" and layer.blocks(store.storage) is None:
        return _gathered_nodes(graph, store, name, layer, operands)
    is_for_cuda = stream.batching == "slots" and stream.dtype != "float32"
    if isinstance(activation, GeGlu) and not is_for_cuda:
        return _looped_nodes(graph, store, name, layer, operands)
    logits, total = _as_logits(graph, chosen, graph.converted(weights, "float32"), len(layer.down), k)
    inputs = [graph.converted(value, stream.dtype) for value in (x, logits)]
    blocks = layer.blocks(store.storage)
    # The integers have no dtype, and stay as they are.
    stored = [
        graph.converted(value, stream.dtype) if value is not None and value.dtype is not None else value
        for value in _stored_layer(graph, store, name, layer)
    ]
    options: dict[str, Any] = {"activation_type": "geglu", "k": k, "swiglu_fusion": 1, "normalize_routing_weights": 1}
    if isinstance(activation, SwiGlu):
        options |= {"activation_type": "swiglu", "activation_alpha": activation.alpha}
        options["activation_beta"] = activation.beta
        if activation.limit is not None:
            options["swiglu_limit"] = activation.limit
    if blocks is not None:
        options |= {"expert_weight_bits": blocks.bits, "block_size": blocks.size, "weights_prepacked": 0}
        options["accuracy_level"] = stream.accuracy_level(blocks)
    (mixed,) = graph.node("QMoE" if blocks else "MoE", *inputs, *stored, outputs=1, domain=CONTRIB, **options)
    return graph.Mul(graph.converted(mixed, "float32"), total)


def _as_logits(graph: GraphBuilder, chosen: Value, weights: Value, experts: int, k: int) -> tuple[Value, Value]:
    """Turn the router's weights into logits for the operator, which applies a softmax to its top k.

    The softmax of `log(weights / total)` is `weights / total`, so multiplying the result by the total gives the
    router's own mix. Returns the logits `[tokens, experts]` and that total.
    """
    total = graph.MatMul(weights, np.ones((k, 1), np.float32))
    shares = graph.Div(weights, total)
    # This also keeps a NaN from the operator's choice of experts. It reaches the result through the total.
    logs = graph.Log(graph.Where(graph.Greater(shares, _LEAST_SHARE), shares, _LEAST_SHARE))
    others = graph.Expand(_NOT_CHOSEN, graph.Concat(graph.Shape(chosen, end=1), [experts], axis=0))
    return graph.ScatterElements(others, chosen, logs, axis=1), total


def _routing(graph: GraphBuilder, chosen: Value, weights: Value, experts: int) -> Value:
    """Return each token's weight for every expert, as `[tokens, experts]`."""
    zeros = graph.Expand(0.0, graph.Concat(graph.Shape(chosen, end=1), [experts], axis=0))
    return graph.ScatterElements(zeros, chosen, graph.converted(weights, "float32"), axis=1)


def _looped_nodes(graph: GraphBuilder, store: WeightStore, name: str, layer: Experts, operands: list[Value]) -> Value:
    (x, chosen, weights) = operands
    (experts, width, hidden) = layer.down.shape
    blocks = layer.blocks(store.storage)
    stored = _stored_layer(graph, store, name, layer)
    quantized = Quantized(blocks.bits, blocks.size, width, hidden) if blocks else None
    return looped_nodes(
        graph, graph.converted(x, "float32"), _routing(graph, chosen, weights, experts), stored, quantized
    )


def _gathered_nodes(graph: GraphBuilder, store: WeightStore, name: str, layer: Experts, operands: list[Value]) -> Value:
    """Compute the experts in standard operators, since WebGPU has a kernel only for quantized ones.

    Every token goes through each expert that any token of the step chose, with a weight of 0 where it did not choose
    that one itself. So a step of one token reads only its own experts.
    """
    (x, chosen, weights) = operands
    (experts, _, hidden) = layer.down.shape
    activation = layer.activation
    routing = _routing(graph, chosen, weights, experts)
    most = graph.Min(graph.Unsqueeze(graph.Size(chosen), [0]), [experts])
    _, used = graph.node("TopK", graph.ReduceSum(graph.Abs(routing), [0], keepdims=0), most, outputs=2)

    def product(matrix: Value | None, bias: Value | None, columns: Value) -> Value:
        """Multiply by the matrices of the experts that are used, giving `[used, out, tokens]`."""
        result = graph.MatMul(graph.converted(graph.Gather(matrix, used), "float32"), columns)
        if bias is None:
            return result
        return graph.Add(result, graph.Unsqueeze(graph.converted(graph.Gather(bias, used), "float32"), [2]))

    gate_up, gate_up_bias, down, down_bias = _stored_layer(graph, store, name, layer)
    pairs = graph.Reshape(product(gate_up, gate_up_bias, graph.Transpose(x)), [0, hidden, 2, -1])
    gate, up = (graph.Gather(pairs, half, axis=2) for half in (0, 1))
    outputs = product(down, down_bias, _gate_nodes(graph, activation, gate, up))
    shares = graph.Unsqueeze(graph.Gather(graph.Transpose(routing), used), [1])
    return graph.Transpose(graph.ReduceSum(graph.Mul(outputs, shares), [0], keepdims=0))


def _gate_nodes(graph: GraphBuilder, activation: object, gate: Value, up: Value) -> Value:
    if not isinstance(activation, SwiGlu):
        return graph.Mul(graph.Gelu(gate, approximate="tanh"), up)
    if activation.limit is not None:
        gate = graph.Clip(gate, None, activation.limit)
        up = graph.Clip(up, -activation.limit, activation.limit)
    gated = graph.Mul(gate, graph.Sigmoid(graph.Mul(gate, activation.alpha)))
    return graph.Mul(gated, graph.Add(up, activation.beta))


def _stored_layer(graph: GraphBuilder, store: WeightStore, name: str, layer: Experts) -> list[Value | None]:
    """Store the weights, and return them in the operator's order.

    That is the gate and up matrix and then the down matrix, each followed by its scales if it has any, and by its bias.
    """
    stored: list[Value | None] = []
    for index, matrix in enumerate((layer.gate_up, layer.down)):
        alternate = index == 0 and not layer.interleaved
        stored += _stored(graph, store, f"{name}.{index}", matrix, alternate, layer.blocks(store.storage))
        bias = layer.biases and layer.biases[index]
        stored += [None] if bias is None else _stored(graph, store, f"{name}.{index}.bias", bias, alternate, None)
    return stored


def _stored(
    graph: GraphBuilder, store: WeightStore, key: str, tensor: Tensor, alternate: bool, blocks: Blocks | None
) -> list[Value]:
    """Store a tensor, or its integers and scales. With `alternate`, each expert's two halves are interleaved."""
    *rows, inputs = tensor.shape

    def each_expert(convert: Callable[[Tensor], Tensor]) -> Callable[[], Tensor]:
        def compute() -> Tensor:
            parts = (torch.stack(part.chunk(2), 1).flatten(0, 1) if alternate else part for part in as_held(tensor))
            return torch.stack([convert(part) for part in parts])

        return compute

    if blocks is None:
        return [store.matrix(graph, key, tuple(tensor.shape), each_expert(Tensor.detach))]
    packed = store.integers(graph, key, (*rows, inputs * blocks.bits // 8), each_expert(blocks.packed))
    scales = store.matrix(graph, f"{key}.scales", (*rows, inputs // blocks.size), each_expert(blocks.scales))
    return [packed, scales]
