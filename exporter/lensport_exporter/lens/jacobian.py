"""One prompt's contribution to J, a batch of rows at a time.

With B(t, s) = d h_last[t] / d h[s] and the valid positions P = skip .. T-2:

    future_integrated   the sum of B(t, s) over s and t in P, over the size of P
    same_position       the mean of B(s, s) over P
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lensport.errors import LensportError
from lensport_exporter.lens.backward import shared_forwards
from lensport_exporter.model import overrides
from lensport_exporter.model.anatomy import Anatomy
from lensport_exporter.model.source import UnsupportedModel


class PromptJacobian:
    """A forward pass over the valid positions, kept for many backward passes.

    The skipped positions can't depend on later ones, so they enter only as constant keys and values.
    `blocks` ascend and end with the last block. `signs` `[width, positions]` selects `same_position`.
    """

    def __init__(
        self,
        anatomy: Anatomy,
        token_ids: Sequence[int],
        *,
        blocks: Sequence[int],
        skip: int,
        batch: int,
        signs: Tensor | None = None,
    ) -> None:
        ids = torch.tensor([token_ids[:-1]], device=anatomy.model.device)
        whole, prefix = _whole_pass(anatomy, ids, skip)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys, values = (early.expand(batch, -1, -1, -1) for early in prefix[layer])
            return anatomy.attention[layer](query, torch.cat([keys, key], 2), torch.cat([values, value], 2))

        def start_graph(block: int, residual: Tensor) -> Tensor:
            return residual.detach().requires_grad_() if block == blocks[0] else residual

        positions = torch.arange(skip, ids.shape[1], device=ids.device).expand(batch, -1)
        with torch.enable_grad(), overrides.forwards(shared_forwards(anatomy)), anatomy.attending(attend):
            residuals = anatomy.residuals(ids[:, skip:].repeat(batch, 1), positions, start_graph)
        _check_same(residuals[-1][0].detach(), whole[-1][0, skip:])
        *self._sources, self._target = (residuals[block] for block in blocks)
        self._signs = None if signs is None else signs.to(ids.device)
        self.residual_sums = torch.stack([whole[block][0, skip:].double().sum(0) for block in blocks]).cpu()

    def rows(self, first: int, count: int) -> Tensor:
        """Rows `first .. first + count` of J for each block but the last: `[blocks, count, width]`, float32."""
        batch, length, width = self._target.shape
        total = self._target.new_zeros(len(self._sources), batch, width, dtype=torch.float32)
        if not self._sources:
            return total[:, :count]
        rows = torch.arange(first, first + batch, device=total.device).clamp(max=width - 1)
        cotangent = torch.nn.functional.one_hot(rows, width).to(self._target)[:, None].expand(-1, length, -1)
        weights = total.new_ones(batch, length) if self._signs is None else self._signs[rows]
        if self._signs is not None:
            cotangent = cotangent * weights[..., None].to(cotangent)

        def reducer(index: int, gradient: Tensor) -> None:
            total[index] = (weights[:, None] @ gradient.float())[:, 0]

        # Hooks reduce each block's gradient as it passes, so only one is alive at a time.
        handles = [h.register_hook(lambda g, i=i: reducer(i, g)) for i, h in enumerate(self._sources) if i]
        try:
            (gradient,) = torch.autograd.grad(self._target, self._sources[0], cotangent, retain_graph=True)
        finally:
            for handle in handles:
                handle.remove()
        reducer(0, gradient)
        return total[:, :count] / length


def random_signs(seed: int, prompt_index: int, width: int, positions: int) -> Tensor:
    """Drawn for each row of J, so neither batch size nor a restart changes them."""
    generator = np.random.default_rng([seed, prompt_index, 1])
    return torch.from_numpy(generator.integers(0, 2, (width, positions)) * 2 - 1).float()


def _whole_pass(anatomy: Anatomy, ids: Tensor, skip: int) -> tuple[list[Tensor], list[tuple[Tensor, Tensor]]]:
    """Every block's output, and every attention layer's keys and values at the skipped positions."""
    prefix = []

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        prefix.append((key[:, :, :skip], value[:, :, :skip]))
        return anatomy.attention[layer](query, key, value)

    with torch.no_grad():
        with anatomy.attending(attend):
            anatomy.residuals(ids)
        return anatomy.residuals(ids), prefix


def _check_same(ours: Tensor, theirs: Tensor) -> None:
    if not theirs.isfinite().all():
        raise LensportError("the model's residuals are not finite on a prompt of this corpus")
    allowed = 1e-2 if theirs.dtype == torch.float32 else 0.3
    if not (ours - theirs).float().norm() <= allowed * theirs.float().norm():
        raise UnsupportedModel("its positions mix by something other than causal attention over a cache")
