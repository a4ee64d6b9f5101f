"""Attention. Each layer's settings are read from its call to transformers' attention interface."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lensport_exporter import overrides
from lensport_exporter.builder import CONTRIB, GraphBuilder, Value
from lensport_exporter.errors import UnsupportedModel
from lensport_exporter.layers.state import Stream

# These arguments are passed to every attention function, and do not change what it computes.
_HARMLESS = {"position_ids", "use_cache", "cache_position", "dropout", "logits_to_keep", "return_dict"}


@dataclass(frozen=True, slots=True)
class Attention:
    """One layer of causal attention, in which `heads` query heads share `key_heads` heads of keys and values.

    With a `window`, a query sees that many keys, including its own. A head's *sink* is one more score in its softmax,
    which has no value.
    """

    heads: int
    key_heads: int
    key_width: int
    value_width: int
    scale: float
    window: int | None
    softcap: float | None
    sinks: tuple[float, ...] | None = None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attend in PyTorch, from `[batch, heads, length, width]` to `[batch, length, heads, width]`.

        There may be more keys than queries. The queries then belong to the last positions.
        """
        weights, _ = self.weigh(query, key)
        return (weights @ value).reshape(*query.shape[:3], -1).transpose(1, 2)

    def why_not_fused(self) -> str | None:
        """Return the reason why `GroupQueryAttention` can't compute this layer, or None if it can."""
        if self.key_width != self.value_width or self.key_width % 8:
            widths = f"{self.key_width} and {self.value_width}"
            return f"fused attention needs keys and values of one width, a multiple of 8, and this model has {widths}"
        return None

    def weigh(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights and the capped scores, both `[batch, key heads, heads in a group * length, keys]`."""
        batch, heads, length, _ = query.shape
        keys = torch.arange(key.shape[2], device=query.device)
        distance = keys[-length:, None] - keys
        hidden = (distance < 0) | (distance >= (self.window or len(keys)))
        mask = torch.zeros_like(distance, dtype=query.dtype).masked_fill(hidden, -torch.inf)
        grouped = (query * self.scale).reshape(batch, self.key_heads, -1, self.key_width)
        scores = grouped @ key.transpose(2, 3)
        if self.softcap:
            scores = torch.tanh(scores / self.softcap) * self.softcap
        masked = scores + mask.repeat(heads // self.key_heads, 1)
        if self.sinks is None:
            return masked.softmax(-1), scores
        sinks = scores.new_tensor(self.sinks).repeat_interleave(length).view(self.key_heads, -1, 1)
        return torch.cat([masked, sinks.expand(batch, -1, -1, -1)], -1).softmax(-1)[..., :-1], scores


@dataclass(frozen=True, slots=True)
class _Mask:
    """Stands in for a mask tensor. A model that computes with its mask fails on it, and is refused."""

    allows: Callable[..., Tensor]

    def __getitem__(self, axes: tuple[object, ...]) -> "_Mask":
        if any(axis not in (slice(None), slice(0, None)) for axis in axes):
            raise TypeError("only all of a mask can be taken")
        return self


def read_attention(model: nn.Module, run: Callable[[], Any], context: int) -> list[Attention]:
    """Run one forward pass, and describe each of its attention calls, in order."""
    layers: list[Attention] = []

    def record(
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: _Mask | None,
        scaling: float | None = None,
        softcap: float | None = None,
        sliding_window: int | None = None,  # The mask decides, as in plain attention.
        s_aux: Tensor | None = None,
        **others: Any,
    ) -> tuple[Tensor, None]:
        for name, setting in others.items():
            if name not in _HARMLESS and setting is not None and setting is not False:
                raise UnsupportedModel(f"its attention takes `{name}`, which lensport does not implement")
        if not isinstance(attention_mask, _Mask):
            raise UnsupportedModel("its attention is not causal, or builds a mask of its own")
        scale = query.shape[-1] ** -0.5 if scaling is None else float(scaling)
        window = _window_of(attention_mask, context)
        layer = Attention(
            heads=query.shape[1],
            key_heads=key.shape[1],
            key_width=key.shape[3],
            value_width=value.shape[3],
            scale=scale,
            window=window,
            softcap=softcap,
            sinks=None if s_aux is None else tuple(s_aux.flatten().tolist()),
        )
        layers.append(layer)
        return layer(query, key, value).contiguous(), None

    with overrides.attention(model, record, lambda mask_function, **_: _Mask(mask_function)):
        try:
            run()
        except (TypeError, AttributeError) as error:
            raise UnsupportedModel("it computes attention itself, outside transformers' attention interface") from error
    return layers


def _window_of(mask: _Mask, context: int) -> int | None:
    """Read the window from the mask itself, since some families state it nowhere else."""
    keys = torch.arange(context)
    zero = torch.tensor(0)
    window = int(mask.allows(zero, zero, keys[-1], keys).sum())
    for query in (0, 1, window - 1, window, window + 1, context // 2, context - 2, context - 1):
        expected = (keys <= query) & (keys > query - window)
        if query < context and not mask.allows(zero, zero, torch.tensor(query), keys).eq(expected).all():
            raise UnsupportedModel("its attention mask is neither causal nor a sliding window")
    return window if window < context else None


def attention_nodes(stream: Stream, index: int, layer: Attention, *operands: Value) -> Value:
    """Add one layer's nodes, which update its cache in place.

    Operands and result are `[batch, heads, tokens, width]`.
    """
    names = _cache_names(index)
    widths = (layer.key_width, layer.value_width)
    caches = [
        stream.state(name, ["batch", layer.key_heads, "length", width], stream.dtype)
        for name, width in zip(names, widths, strict=True)
    ]
    build = _portable_nodes if stream.batching == "rows" else _fused_nodes
    result, *updated = build(stream, layer, [stream.graph.converted(x, stream.dtype) for x in operands], caches)
    for name, cache in zip(names, updated, strict=True):
        stream.update(name, cache)
    return result


def last_weights_nodes(stream: Stream, index: int, layer: Attention, query: Value) -> Value:
    """`[heads, length]`: the last token's attention weights, in a portable decoder whose one cache is full."""
    graph = stream.graph
    keys = stream.updated[_cache_names(index)[0]]
    scores = _products(graph, layer, keys, graph.Mul(graph.Gather(query, -1, axis=2), layer.scale))
    if layer.softcap:
        scores = graph.Mul(graph.Tanh(graph.Div(scores, float(layer.softcap))), float(layer.softcap))
    if layer.window:
        # The cache ends at the last token, so only a window hides anything.
        length = graph.Squeeze(graph.Shape(scores, start=1))
        scores = graph.Where(graph.Less(graph.Range(0, length, 1), graph.Sub(length, layer.window)), -np.inf, scores)
    if layer.sinks is None:
        return graph.Softmax(scores)
    sinks = np.array(layer.sinks, np.float32)[:, None]
    return graph.Slice(graph.Softmax(graph.Concat(scores, sinks, axis=1)), [0], [-1], [1])


def value_products_nodes(stream: Stream, index: int, layer: Attention, vectors: Value) -> Value:
    """`[heads, length]`: each head's own one of `vectors` times its value at each position, in the same decoder."""
    return _products(stream.graph, layer, stream.updated[_cache_names(index)[1]], vectors)


def _products(graph: GraphBuilder, layer: Attention, cache: Value, vectors: Value) -> Value:
    """`[heads, length]`, from a cache `[1, key heads, length, width]` and a vector of that width for each head."""
    grouped = graph.Reshape(vectors, [1, layer.key_heads, layer.heads // layer.key_heads, -1])
    # The cache is the first operand, since transposing it would copy it.
    products = graph.MatMul(cache, graph.Transpose(grouped, perm=[0, 1, 3, 2]))
    return graph.Reshape(graph.Transpose(products, perm=[0, 1, 3, 2]), [layer.heads, -1])


def _cache_names(index: int) -> tuple[str, str]:
    return f"key.{index:03d}", f"value.{index:03d}"


def _portable_nodes(stream: Stream, layer: Attention, operands: list[Value], caches: list[Value]) -> list[Value]:
    """Attend with standard operators. Returns the result, and then the updated keys and values."""
    graph = stream.graph
    (query, *new) = operands
    updated = [graph.TensorScatter(cache, x, stream.starts, axis=2) for cache, x in zip(caches, new, strict=True)]
    options = {"scale": layer.scale, "softcap": float(layer.softcap or 0)}
    if layer.sinks is not None:
        # A sink is one more key and value of zeros, whose entry in the mask is the sink's score.
        padded = [graph.Pad(cache, [0, 0, 0, 0, 0, 0, 1, 0]) for cache in updated]
        hidden = graph.Pad(graph.Where(_allowed(stream, layer, caches[0]), 0.0, -np.inf), [0, 0, 0, 0, 0, 0, 0, 1])
        last = graph.Pad(
            np.array(layer.sinks, np.float32).reshape(-1, 1, 1),
            graph.Concat([0, 0], graph.Shape(caches[0], start=2, end=3), [0, 0, 0], axis=0),
        )
        mask = graph.converted(graph.Add(hidden, last), stream.dtype)
        return [graph.Attention(query, *padded, mask, **options), *updated]
    if layer.window is None:
        return [graph.Attention(query, *updated, None, None, None, stream.ends, is_causal=1, **options), *updated]
    return [graph.Attention(query, *updated, _allowed(stream, layer, caches[0]), **options), *updated]


def _allowed(stream: Stream, layer: Attention, cache: Value) -> Value:
    """Return the mask `[batch, 1, tokens, keys]` of the keys that each token sees. Layers with one window share it."""
    graph = stream.graph
    if layer.window not in stream.masks:
        keys = graph.Range(0, graph.Squeeze(graph.Shape(cache, start=2, end=3)), 1)
        distance = graph.Sub(graph.Unsqueeze(stream.positions, [1, 3]), keys)
        causal = graph.Greater(distance, -1)
        stream.masks[layer.window] = graph.And(causal, graph.Less(distance, layer.window)) if layer.window else causal
    return stream.masks[layer.window]


def _fused_nodes(stream: Stream, layer: Attention, operands: list[Value], caches: list[Value]) -> list[Value]:
    """Attend with `GroupQueryAttention`. Returns the result, and then the updated keys and values."""
    heads = (layer.heads, layer.key_heads, layer.key_heads)
    width = layer.key_width
    sinks = layer.sinks and stream.graph.converted(
        stream.graph.constant(np.array(layer.sinks, np.float32)), stream.dtype
    )
    # The unused inputs before the sinks are rotary tables, positions and a bias. Those after are scales and norms.
    optional: list[Value | None] = [None, None, None, None, sinks or None]
    if stream.batching == "slots":
        optional += [None, None, None, None, stream.counts]
    result, *updated = stream.graph.node(
        "GroupQueryAttention",
        *(stream.padded(x, count * width) for x, count in zip(operands, heads, strict=True)),
        *caches,
        stream.last_positions,
        stream.longest,
        *optional,
        outputs=3,
        domain=CONTRIB,
        num_heads=layer.heads,
        kv_num_heads=layer.key_heads,
        scale=layer.scale,
        softcap=float(layer.softcap or 0),
        local_window_size=layer.window or -1,
    )
    if layer.softcap and stream.batching == "single":
        result = _soft_capped_nodes(stream, layer, operands[0], *updated)
    return [stream.graph.reshaped(stream.packed(result, layer.heads * width), [-1, layer.heads, 1, width]), *updated]


def _soft_capped_nodes(stream: Stream, layer: Attention, query: Value, keys: Value, values: Value) -> Value:
    """Attend in standard operators over the updated cache, since WebGPU's own kernel ignores a soft cap."""
    graph = stream.graph
    width = layer.key_width
    cap = float(layer.softcap or 0)
    grouped = graph.reshaped(query, [-1, layer.key_heads, layer.heads // layer.key_heads, width])
    # From here on the axes are [key heads, the queries of one key head, tokens, keys or width].
    queries = graph.Transpose(grouped, perm=[1, 2, 0, 3])
    scores = graph.MatMul(queries, graph.Transpose(keys, perm=[1, 0, 3, 2]))
    capped = graph.Mul(graph.Tanh(graph.Mul(scores, layer.scale / cap)), cap)
    allowed = graph.Squeeze(_allowed(stream, layer, keys), [1, 2])
    weights = graph.Softmax(graph.Where(allowed, capped, float(np.finfo(np.float32).min)), axis=-1)
    mixed = graph.MatMul(weights, graph.Transpose(values, perm=[1, 0, 2, 3]))
    return graph.Transpose(mixed, perm=[2, 0, 1, 3])
