"""Backward passes for norms, feed-forward layers and attention that are cheaper than autograd's.

A fit sends thousands of gradients back through one forward pass. A layer's *pullback* maps the gradient of its output
to that of its input. It is linear, and all that it needs from the forward pass can be worked out once, where autograd
would repeat that work for every gradient. Layers with no rule here still go through autograd.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from lensport_exporter import overrides
from lensport_exporter.fit.feedforward import FeedForward, find_feed_forwards, linearize
from lensport_exporter.fit.relevance import Relevance, no_rule
from lensport_exporter.layers.attention import Attention
from lensport_exporter.layers.experts import by_position
from lensport_exporter.layers.norm import norm_pullback
from lensport_exporter.layers.recurrent import recurring
from lensport_exporter.model.structure import ModelStructure

Pullback = Callable[[Tensor], Tensor | tuple[Tensor, ...]]


@contextmanager
def quick_pullbacks(structure: ModelStructure, *, relevance: bool = False) -> Iterator[dict[nn.Module, FeedForward]]:
    """Give norms and feed-forward layers their quick pullbacks, for one forward pass inside the `with` block.

    Yields a dictionary that fills with the feed-forward layers that were recognised. With `relevance`, the gradients
    follow the R-lens's rules.
    """
    rules = Relevance(structure) if relevance else None
    candidates = find_feed_forwards(structure)
    taken = {}
    calls: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def replace(module: nn.Module, args: Any, output: Any) -> Any:
        """Record a linear layer's call, or swap the pullback of a norm or feed-forward module that has just run."""
        if module in structure.linears:
            calls[module] = args[0], output
            return None
        inner = [(structure.linears[child], *call) for child, call in calls.items() if child in module.children()]
        calls.clear()
        if not args or not args[0].requires_grad:
            return None
        if module in structure.norms:
            constant = rules is not None and module in rules.on_residual_path
            pullback = norm_pullback(structure.norms[module], args[0].detach(), constant_scale=constant)
            return _Replaced.apply(pullback, output.detach(), args[0])
        if (layer := linearize(args[0], output, inner)) is None:
            if rules and len(inner) > 1:
                raise no_rule(module)
            return None
        if rules:
            mixed = inner[-1][1].detach().flatten(0, -2)
            parts = [part for _, _, up in inner[:-1] for part in up.detach().flatten(0, -2).split(mixed.shape[1], 1)]
            layer = rules.feed_forward(module, layer, mixed, parts)
        taken[module] = layer
        return _Replaced.apply(layer.pullback, output.detach(), args[0])

    with (
        overrides.hooks([*structure.linears, *structure.norms, *candidates], replace),
        overrides.forwards({module: by_position(layer) for module, layer in structure.experts.items()}),
        rules.other_layers() if rules else nullcontext(),
        # An installed CUDA kernel for these has no rule for `vmap`.
        recurring(structure.blocks, lambda layer, operands: layer(*operands)),
    ):
        yield taken


def quick_attention(
    layer: Attention, earlier: tuple[Tensor, Tensor], query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """Compute attention for a batch of one, after the constant keys and values of `earlier` positions.

    With the weights `P = softmax(scale * Q K^T)` and the output `O = P V`, a gradient G of O pulls back as

        dS = scale * P * (G V^T - rowsum(G * O))
        dQ = dS K,   dK = dS^T Q,   dV = P^T G

    A soft cap c multiplies dS by `1 - (S / c)^2`, where S are the capped scores. `query`, `key` and `value` are
    `[1, heads, length, head width]`, and the output is `[1, length, heads, head width]`.
    """
    (_, heads, length, _) = query.shape
    groups = layer.key_heads
    keys, values = (torch.cat([before, own.detach()], 2) for before, own in zip(earlier, (key, value), strict=True))
    weights, scores = (part[0] for part in layer.weigh(query.detach(), keys))
    slopes = weights * layer.scale * (1 - (scores / layer.softcap).square() if layer.softcap else 1)
    queries = query.detach().reshape(groups, -1, layer.key_width)
    keys = keys[0]
    values = values[0]
    mixed = weights @ values
    own_weights = weights[..., -length:].mT.contiguous()

    def pullback(gradient: Tensor) -> tuple[Tensor, ...]:
        # In the layout [groups, queries, rows, ...], the rows can be merged with the axis before or after them. Each
        # product is then one call for all the rows.
        rows = len(gradient)
        grouped = gradient[:, 0].permute(2, 1, 0, 3).contiguous().view(groups, -1, rows, layer.value_width)
        to_scores = (grouped.flatten(1, 2) @ values.mT).unflatten(1, (-1, rows))
        to_scores.sub_(grouped @ mixed[..., None]).mul_(slopes[:, :, None])
        to_query = (to_scores.flatten(1, 2) @ keys).view(heads, length, rows, -1).permute(2, 0, 1, 3)
        to_key = (to_scores.flatten(2).mT @ queries).unflatten(1, (rows, -1))[:, :, -length:].transpose(0, 1)
        to_value = (own_weights @ grouped.flatten(2)).unflatten(2, (rows, -1)).permute(2, 0, 1, 3)
        return to_query[:, None], to_key[:, None], to_value[:, None]

    output: Tensor = _Replaced.apply(pullback, mixed.view(1, heads, length, -1).transpose(1, 2), query, key, value)
    return output


class _Replaced(torch.autograd.Function):
    """Passes `output` on unchanged, and sends its gradient to the `inputs` through `pullback`."""

    @staticmethod
    def forward(ctx: Any, pullback: Pullback, output: Tensor, *inputs: Tensor) -> Tensor:
        ctx.pullback = pullback
        return output.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        found = _AllRows.apply(ctx.pullback, gradients[0])
        return None, None, *([found] if isinstance(found, Tensor) else found)


class _AllRows(torch.autograd.Function):
    """Calls `pullback` with all of `vmap`'s rows as a first axis, since `vmap` would copy matrices for each row."""

    @staticmethod
    def forward(pullback: Pullback, gradient: Tensor) -> Any:
        return tree_map(lambda rows: rows[0], pullback(gradient[None]))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Any, *args: Any) -> tuple[Any, int]:
        pullback, gradient = args
        return pullback(gradient.movedim(in_dims[1], 0)), 0
