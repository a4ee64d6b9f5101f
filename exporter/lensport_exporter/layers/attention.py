"""What each attention layer of a model does, read from its calls to transformers' attention interface."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lensport_exporter import overrides
from lensport_exporter.errors import UnsupportedModel

# Passed along to every attention function, and of no effect on what it computes.
_HARMLESS = {"position_ids", "use_cache", "cache_position", "dropout", "logits_to_keep", "return_dict"}


@dataclass(frozen=True, slots=True)
class Attention:
    """Causal attention. With a `window`, a query sees that many keys, its own included."""

    key_heads: int
    key_width: int
    value_width: int
    scale: float
    window: int | None
    softcap: float | None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """From `[batch, heads, length, width]` to `[batch, length, heads, width]`; queries are the last keys."""
        weights, _ = self.weigh(query, key)
        return (weights @ value).reshape(*query.shape[:3], -1).transpose(1, 2)

    def weigh(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """The weights and the capped scores, both `[batch, key heads, heads in a group * length, keys]`."""
        batch, heads, length, _ = query.shape
        keys = torch.arange(key.shape[2], device=query.device)
        distance = keys[-length:, None] - keys
        hidden = (distance < 0) | (distance >= (self.window or len(keys)))
        mask = torch.zeros_like(distance, dtype=query.dtype).masked_fill(hidden, -torch.inf)
        grouped = (query * self.scale).reshape(batch, self.key_heads, -1, self.key_width)
        scores = grouped @ key.transpose(2, 3)
        if self.softcap:
            scores = torch.tanh(scores / self.softcap) * self.softcap
        return (scores + mask.repeat(heads // self.key_heads, 1)).softmax(-1), scores


@dataclass(frozen=True, slots=True)
class _Mask:
    """Stands in for a mask tensor. A model that computes with its mask fails on it, and is refused."""

    allows: Callable[..., Tensor]

    def __getitem__(self, axes: tuple[object, ...]) -> "_Mask":
        if any(axis not in (slice(None), slice(0, None)) for axis in axes):
            raise TypeError("only all of a mask can be taken")
        return self


def read_attention(model: nn.Module, run: Callable[[], Any], context: int) -> list[Attention]:
    """The attention calls of one forward pass, in order."""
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
        **others: Any,
    ) -> tuple[Tensor, None]:
        for name, setting in others.items():
            if name not in _HARMLESS and setting is not None and setting is not False:
                raise UnsupportedModel(f"its attention takes `{name}`, which lensport does not implement")
        if not isinstance(attention_mask, _Mask):
            raise UnsupportedModel("its attention is not causal, or builds a mask of its own")
        scale = query.shape[-1] ** -0.5 if scaling is None else float(scaling)
        window = _window_of(attention_mask, context)
        layers.append(Attention(key.shape[1], key.shape[3], value.shape[3], scale, window, softcap))
        return layers[-1](query, key, value).contiguous(), None

    with overrides.attention(model, record, lambda mask_function, **_: _Mask(mask_function)):
        try:
            run()
        except (TypeError, AttributeError) as error:
            raise UnsupportedModel("it computes attention itself, outside transformers' attention interface") from error
    return layers


def _window_of(mask: _Mask, context: int) -> int | None:
    """Read the window from the mask itself, since some families state it nowhere else."""
    keys, zero = torch.arange(context), torch.tensor(0)
    window = int(mask.allows(zero, zero, keys[-1], keys).sum())
    for query in (0, 1, window - 1, window, window + 1, context // 2, context - 2, context - 1):
        expected = (keys <= query) & (keys > query - window)
        if query < context and not mask.allows(zero, zero, torch.tensor(query), keys).eq(expected).all():
            raise UnsupportedModel("its attention mask is neither causal nor a sliding window")
    return window if window < context else None
