"""Experts with a GELU gate, as in Gemma 4. ONNX Runtime's `MoE` has that gate only on CUDA, so elsewhere they loop."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lensport_exporter.builder import BOOL, CONTRIB, FLOAT, INT64, GraphBuilder, Value


@dataclass(frozen=True, slots=True)
class GeGlu:
    """The activation `gelu(g) * u` of a gate g and an up projection u, with the tanh form of GELU."""

    def with_relevance(self, gate: Tensor, up: Tensor) -> Tensor:
        """Compute the same value under the R-lens's rules: GELU's factor is a constant, and each side gets half."""
        factor = (1 + torch.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) / 2
        product = gate * factor.detach() * up
        return product / 2 + product.detach() / 2

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        return torch.nn.functional.gelu(gate, approximate="tanh") * up


@dataclass(frozen=True, slots=True)
class Quantized:
    """How the experts' integers are stored, and the two widths that their shapes no longer show."""

    bits: int
    block_size: int
    width: int
    hidden: int


def looped_nodes(
    graph: GraphBuilder, x: Value, routing: Value, stored: list[Value | None], quantized: Quantized | None
) -> Value:
    """Run each expert that any token chose on its own tokens, in float32, and add up the weighted results.

    `x` is `[tokens, width]`, and `routing` is `[tokens, experts]`, with 0 where an expert was not chosen. `stored` are
    the weights in the order of `MoE`'s inputs, with the gate's and the up projection's rows interleaved.
    """
    used = graph.Reshape(graph.NonZero(graph.ReduceSum(graph.Abs(routing), [0], keepdims=0)), [-1])
    body = graph.subgraph("expert")
    expert = body.Gather(used, body.input(None, INT64, []))
    going, total = body.input(None, BOOL, []), body.input(None, FLOAT, [None, None])
    shares = body.Gather(routing, expert, axis=1)
    tokens = body.Reshape(body.NonZero(shares), [-1])

    def own(stack: Value | None) -> Value:
        return body.converted(body.Gather(stack, expert), "float32")

    def product(rows: Value, weights: list[Value | None], *, gated: bool) -> Value:
        if quantized is None:
            result = body.Gemm(rows, own(weights[0]), transB=1)
        else:
            width = quantized.width
            hidden = quantized.hidden
            size = quantized.block_size
            inputs, outputs = (width, 2 * hidden) if gated else (hidden, width)
            packed = body.Reshape(body.Gather(weights[0], expert), [outputs, inputs // size, -1])
            sizes = {"K": inputs, "N": outputs, "bits": quantized.bits, "block_size": size}
            result = body.MatMulNBits(rows, packed, own(weights[1]), domain=CONTRIB, **sizes)
        return result if weights[-1] is None else body.Add(result, own(weights[-1]))

    first, second = stored[: len(stored) // 2], stored[len(stored) // 2 :]
    pairs = body.Reshape(product(body.Gather(x, tokens), first, gated=True), [0, -1, 2])
    gate, up = (body.Gather(pairs, half, axis=2) for half in (0, 1))
    output = product(body.Mul(body.Gelu(gate, approximate="tanh"), up), second, gated=False)
    weighted = body.Mul(output, body.Unsqueeze(body.Gather(shares, tokens), [1]))
    body.body.outputs.append(going)
    body.output(
        None, body.ScatterND(total, body.Unsqueeze(tokens, [1]), weighted, reduction="add"), FLOAT, [None, None]
    )
    return graph.Loop(graph.Size(used), None, graph.Expand(0.0, graph.Shape(x)), body=body.body)
