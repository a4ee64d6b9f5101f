"""Layers with a state of fixed size: the gated delta rule (DeltaNet), and short causal convolutions.

Families call these by the same two function names, so that is where they are found and replaced. Both run in float32.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lensport_exporter import overrides
from lensport_exporter.builder import CONTRIB, Value
from lensport_exporter.errors import UnsupportedModel
from lensport_exporter.layers.state import Stream

# These are the names of the two functions in each family's module of transformers.
CONVOLVE = "causal_conv1d_fn"
DELTA_RULE = "torch_chunk_gated_delta_rule"


@dataclass(frozen=True, slots=True, eq=False)
class Convolution:
    """A causal convolution over positions, with a separate filter for each channel, and optionally SiLU after it."""

    weight: Tensor  # [channels, taps]
    bias: Tensor | None
    silu: bool
    dilation: int

    def __call__(self, x: Tensor) -> Tensor:
        """Convolve `[batch, length, channels]` in PyTorch."""
        taps = self.weight.shape[1]
        length = x.shape[1]
        padded = functional.pad(x, (0, 0, (taps - 1) * self.dilation, 0))
        terms = (padded[:, tap * self.dilation :][:, :length] * self.weight[:, tap] for tap in range(taps))
        total = sum(terms, x.new_zeros(()) if self.bias is None else self.bias)
        return functional.silu(total) if self.silu else total


@dataclass(frozen=True, slots=True)
class DeltaRule:
    """A layer of the gated delta rule, which keeps a matrix S for each head.

    Each token multiplies S by `exp(g)`, adds `u k^T` with `u = beta (v - S k)`, and reads `S q`. With `unit_keys`,
    queries and keys are first scaled to unit length.
    """

    key_heads: int
    value_heads: int
    key_width: int
    value_width: int
    unit_keys: bool

    def __call__(self, *operands: Tensor) -> Tensor:
        """Compute the rule in PyTorch with no loop over the tokens.

        The operands are q, k and v `[batch, length, heads, width]`, and then g and beta `[batch, length, heads]`. With
        `D[t, s]` for the decay from s to t, the updates u solve the triangular system

            u[t] + beta[t] * sum over s < t of D[t, s] (k[t] . k[s]) u[s] = beta[t] v[t]

        Token t then reads the sum over s <= t of `D[t, s] (q[t] . k[s]) u[s]`. The cost is quadratic in the length.
        """
        query, key, value, decay, rate = (x.transpose(1, 2).float() for x in operands)
        if self.unit_keys:
            query, key = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (query, key))
        overlaps, scores = ((x @ key.mT).repeat_interleave(self.value_heads // self.key_heads, 1) for x in (key, query))
        # Each decay is summed from s + 1 to t, since a difference of two long sums would lose digits.
        decays = decay[..., None].expand_as(scores).tril(-1).cumsum(-2).exp().tril()
        system = (rate[..., None] * overlaps * decays).tril(-1)
        updates = torch.linalg.solve_triangular(system, rate[..., None] * value, upper=False, unitriangular=True)
        result: Tensor = (scores * decays) @ updates * self.key_width**-0.5
        return result.transpose(1, 2).to(operands[0].dtype)


Recurrent = Convolution | DeltaRule


def sources_of(modules: list[nn.Module]) -> list[ModuleType]:
    """Return the Python modules that define these PyTorch modules and their parts."""
    return [
        sys.modules[name] for name in sorted({type(part).__module__ for each in modules for part in each.modules()})
    ]


@contextmanager
def recurring(blocks: list[nn.Module], call: Callable[[Recurrent, list[Tensor]], Tensor | None]) -> Iterator[None]:
    """Send both functions through `call(layer, operands)`, inside the `with` block.

    Its operands and result have the shapes of the layer's own call. If it returns None, the original function runs.
    """

    def convolve(original: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Any:
        if (activation := options.get("activation")) not in (None, "silu", "swish"):
            raise UnsupportedModel(f"its convolutions end in {activation}, and only SiLU is implemented")
        result = call(Convolution(weight, bias, activation is not None, options.get("dilation", 1)), [x.mT])
        return original(x, weight, bias, **options) if result is None else result.mT

    def delta_rule(original: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
        (*_, key_heads, key_width) = key.shape
        (*_, value_heads, value_width) = value.shape
        layer = DeltaRule(key_heads, value_heads, key_width, value_width, bool(options.get("use_qk_l2norm_in_kernel")))
        result = call(layer, [query, key, value, options["g"], options["beta"]])
        return original(query, key, value, **options) if result is None else (result, None)

    with ExitStack() as stack:
        for source in sources_of(blocks):
            if hasattr(source, CONVOLVE):
                stack.enter_context(overrides.attribute(source, CONVOLVE, partial(convolve, getattr(source, CONVOLVE))))
            if hasattr(source, DELTA_RULE):
                original = getattr(source, DELTA_RULE)
                stack.enter_context(overrides.attribute(source, DELTA_RULE, partial(delta_rule, original)))
        yield


def read_recurrent(blocks: list[nn.Module], run: Callable[[], Any]) -> list[Recurrent]:
    """Run one forward pass, and describe each of its recurrent calls, in order."""
    layers: list[Recurrent] = []
    with recurring(blocks, lambda layer, _: layers.append(layer)):
        run()
    return layers


def convolution_nodes(stream: Stream, index: int, layer: Convolution, x: Value) -> Value:
    """Add a convolution over `[tokens, channels]`. Its state is each sequence's last few inputs."""
    graph = stream.graph
    (channels, taps) = layer.weight.shape
    name = f"convolution.{index:03d}"
    before = stream.state(name, ["batch", channels, (taps - 1) * layer.dilation], "float32")
    weight = layer.weight[:, None].to(torch.float32).numpy()
    bias = None if layer.bias is None else layer.bias.numpy()
    options: dict[str, Any] = {"activation": "silu" if layer.silu else "none", "dilation": layer.dilation}
    if stream.batching == "single":
        inputs = (graph.Transpose(stream.padded(x, channels), perm=[0, 2, 1]), weight, bias, before)
        result, after = graph.node("CausalConvWithState", *inputs, outputs=2, domain=CONTRIB, **options)
        stream.update(name, after)
        return graph.Transpose(result, perm=[0, 2, 1])
    packed = (stream.by_slot(x, [channels]), weight, stream.slot_offsets, bias, before)
    result, after = graph.node("VarlenCausalConvWithState", *packed, outputs=2, domain=CONTRIB, **options)
    stream.update(name, after if stream.batching == "rows" else graph.Where(stream.busy_slots, after, before))
    return stream.by_token(result)


def delta_rule_nodes(stream: Stream, index: int, layer: DeltaRule, *operands: Value) -> Value:
    """Add a delta rule, from the query, key, value, log decay and rate to `[tokens, value heads, value width]`."""
    graph = stream.graph
    name = f"recurrent.{index:03d}"
    heads = layer.value_heads
    keys = [layer.key_heads, layer.key_width]
    shapes = (keys, keys, [heads, layer.value_width], [heads], [heads])
    query, *others = (stream.by_slot(x, shape) for x, shape in zip(operands, shapes, strict=True))
    if stream.batching == "single":
        return _linear_attention_nodes(stream, name, layer, query, *others)
    if stream.batching == "slots":
        # A token of zeros neither decays the state nor writes to it.
        masks = [stream.real_tokens] * 2 + [graph.reshaped(stream.real_tokens, [-1, 1])] * 2
        others = [graph.Where(mask, x, 0.0) for mask, x in zip(masks, others, strict=True)]
    key, value, decay, rate = others
    before = stream.state(name, ["batch", heads, layer.value_width, layer.key_width], "float32")
    inputs = (query, key, value, stream.slot_offsets, decay, rate, before)
    result, after = graph.node("GatedDeltaNet", *inputs, outputs=2, domain=CONTRIB, qk_l2_norm=int(layer.unit_keys))
    stream.update(name, after)
    return stream.by_token(result)


def _linear_attention_nodes(stream: Stream, name: str, layer: DeltaRule, *operands: Value) -> Value:
    """Add the delta rule for one sequence, with WebGPU's operator. That one does not normalize or share keys itself."""
    graph = stream.graph
    heads = layer.value_heads
    *keys, value, decay, rate = operands
    if layer.unit_keys:
        keys = [graph.Div(x, graph.Sqrt(graph.Add(graph.ReduceSum(graph.Mul(x, x), [2]), 1e-6))) for x in keys]
    key_head_of = np.arange(heads) // (heads // layer.key_heads)
    result, after = graph.node(
        "LinearAttention",
        *(stream.padded(graph.Gather(x, key_head_of, axis=1), heads * layer.key_width) for x in keys),
        stream.padded(value, heads * layer.value_width),
        stream.state(name, ["batch", heads, layer.key_width, layer.value_width], "float32"),
        stream.padded(decay, heads),
        stream.padded(rate, heads),
        outputs=2,
        domain=CONTRIB,
        q_num_heads=heads,
        kv_num_heads=heads,
        update_rule="gated_delta",
    )
    stream.update(name, after)
    return result
