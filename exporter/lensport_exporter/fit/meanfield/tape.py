"""Record one run of a block under autograd, with the input and output of each layer that it calls."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from lensport_exporter import overrides
from lensport_exporter.fit.feedforward import FeedForward, find_feed_forwards
from lensport_exporter.fit.meanfield.autograd import gradients
from lensport_exporter.fit.relevance import Relevance, no_rule
from lensport_exporter.layers.attention import Attention
from lensport_exporter.layers.experts import Experts, SwiGlu, by_position
from lensport_exporter.layers.geglu import GeGlu
from lensport_exporter.layers.linear import Linear
from lensport_exporter.layers.norm import Norm
from lensport_exporter.layers.recurrent import Recurrent, recurring
from lensport_exporter.model.structure import ModelStructure


@dataclass(frozen=True, slots=True, eq=False)
class LinearCall:
    """One call of a linear layer."""

    module: nn.Module
    layer: Linear
    input: Tensor
    output: Tensor


@dataclass(frozen=True, slots=True, eq=False)
class NormCall:
    """One call of a norm.

    Its output is `gain * unit + bias`, where `unit` is the input times `scale`, after centering if the norm centers.
    """

    layer: Norm
    input: Tensor
    scale: Tensor
    unit: Tensor
    output: Tensor


@dataclass(frozen=True, slots=True, eq=False)
class ExpertsCall:
    """One call of a layer of experts."""

    module: nn.Module
    layer: Experts
    input: Tensor
    chosen: Tensor  # [positions, experts of a token]
    weights: Tensor  # the same
    output: Tensor


@dataclass(frozen=True, slots=True, eq=False)
class AttentionCall:
    """One call of attention. The tensors have the shapes that `Attention` takes and gives."""

    layer: Attention
    query: Tensor
    key: Tensor
    value: Tensor
    weights: Tensor
    scores: Tensor
    output: Tensor


@dataclass(frozen=True, slots=True, eq=False)
class RecurrentCall:
    """One call of a convolution or a delta rule."""

    layer: Recurrent
    output: Tensor


@dataclass(slots=True)
class Tape:
    """The calls that lead from `input` to `output`, each list in order. `mixers` are the layers that mix positions."""

    input: Tensor
    output: Tensor
    linears: list[LinearCall] = field(default_factory=list)
    norms: list[NormCall] = field(default_factory=list)
    experts: list[ExpertsCall] = field(default_factory=list)
    mixers: list[AttentionCall | RecurrentCall] = field(default_factory=list)


def record(block: ModelStructure, run: Callable[[Tensor], Tensor], residual: Tensor, *, relevance: bool) -> Tape:
    """Record `run(residual)`, which must call the structure's one block.

    With `relevance`, the tape's gradients follow the R-lens's rules.
    """
    start = residual.detach().requires_grad_().clone()
    tape = Tape(input=start, output=start)
    rules = Relevance(block) if relevance else None
    recorder = _Recorder(tape, block, rules)
    with (
        rules.other_layers() if rules else nullcontext(),
        overrides.forwards({module: partial(recorder.linear, module) for module in block.linears}),
        overrides.forwards({module: partial(recorder.norm, module) for module in block.norms}),
        overrides.forwards({module: by_position(partial(recorder.experts, module)) for module in block.experts}),
        block.attending(recorder.attention),
        recurring(block.blocks, recorder.recurrent),
    ):
        tape.output = run(start)
    return tape


class _Recorder:
    """Computes each kind of layer in plain PyTorch, and adds the call to the tape."""

    def __init__(self, tape: Tape, block: ModelStructure, rules: Relevance | None) -> None:
        self._tape = tape
        self._block = block
        self._rules = rules
        self._feed_forward_of = {child: module for module in find_feed_forwards(block) for child in module.children()}

    def linear(self, module: nn.Module, x: Tensor) -> Tensor:
        layer = self._block.linears[module]
        if self._rules and (parent := self._feed_forward_of.get(module)):
            ups = [call for call in self._tape.linears if call.module in parent.children()]
            if ups and x is not ups[0].input:
                x = _with_relevance(self._rules, parent, layer, ups, x)
        output = functional.linear(x, layer.weight, layer.bias)
        self._tape.linears.append(LinearCall(module, layer, x, output))
        # Some families change a layer's output in place.
        return output.clone()

    def norm(self, module: nn.Module, x: Tensor) -> Tensor:
        layer = self._block.norms[module]
        centered = x - x.mean(-1, keepdim=True) if layer.centered else x
        scale = torch.rsqrt(centered.square().mean(-1, keepdim=True) + layer.eps)
        if self._rules and module in self._rules.on_residual_path:
            scale = scale.detach()
        unit = centered * scale
        output = unit * layer.gain if layer.bias is None else unit * layer.gain + layer.bias
        self._tape.norms.append(NormCall(layer, x, scale, unit.detach(), output))
        return output

    def experts(self, module: nn.Module, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        layer = self._block.experts[module]
        if self._rules:
            assert isinstance(layer.activation, SwiGlu | GeGlu)
            layer = replace(layer, activation=layer.activation.with_relevance)
            weights = weights.detach()
        output = layer(x, chosen, weights)
        self._tape.experts.append(ExpertsCall(module, layer, x, chosen, weights, output))
        return output.clone()

    def attention(self, index: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        layer = self._block.attention[index]
        weights, scores = layer.weigh(query, key)
        output = (weights @ value).reshape(*query.shape[:3], -1).transpose(1, 2)
        self._tape.mixers.append(AttentionCall(layer, query, key, value, weights.detach(), scores.detach(), output))
        return output

    def recurrent(self, layer: Recurrent, operands: list[Tensor]) -> Tensor:
        output = layer(*operands)
        self._tape.mixers.append(RecurrentCall(layer, output))
        return output


def _with_relevance(rules: Relevance, module: nn.Module, down: Linear, ups: list[LinearCall], mixed: Tensor) -> Tensor:
    """Return a feed-forward layer's neurons with the same values, but with the slopes that the R-lens's rules give."""
    hidden = mixed.shape[-1]
    outputs = [call.output for call in ups]
    if any(output.shape[-1] % hidden for output in outputs):
        raise no_rule(module)
    parts = [part for output in outputs for part in output.split(hidden, -1)]
    slopes = [part for slope in gradients(mixed, outputs, torch.ones_like(mixed)) for part in slope.split(hidden, -1)]
    values = [part.detach() for part in parts]
    ruled = rules.feed_forward(module, FeedForward(down.weight, [], slopes), mixed.detach(), values)
    moves = (slope * (part - value) for slope, part, value in zip(ruled.slopes, parts, values, strict=True))
    return sum(moves, mixed.detach())
