"""Compute one prompt's contribution to J, some rows at a time.

Let `B(t, s) = d h_target[t] / d h[s]` be the Jacobian of the target block's output at position t with respect to a
site's residual at position s. The *valid* positions P leave out the first `skip`, which act as attention sinks, and the
last. The two estimators are:

    future_integrated   the sum of B(t, s) over s and t in P, divided by the size of P
    same_position       the mean of B(s, s) over P

Put a gradient of 1 on output dimension i at every valid position, and run one backward pass. The gradient that arrives
at position s is row i of the sum of B(t, s) over t, so its mean over s is row i of the first estimator. For the second,
position t gets a random sign in place of 1, and the gradient at s is multiplied by the sign of s. The terms with t
other than s then cancel on average.

One backward pass gives its row at every site, so a prompt costs one forward pass and `width` backward passes. J++ also
needs the sums over the positions of each cluster, and those come from the same passes.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lensport.errors import LensportError
from lensport_exporter.errors import UnsupportedModel
from lensport_exporter.fit.backward import quick_attention, quick_pullbacks
from lensport_exporter.fit.clusters import memberships
from lensport_exporter.model.structure import ModelStructure


@dataclass(slots=True)
class Sweep:
    """Some rows of J, from row `first`, on their way back. Their `gradients` have reached the output of `block`."""

    first: int
    block: int
    gradients: dict[int, Tensor]  # by block: [rows, positions, width]
    sums: Tensor  # [1 + clusters, blocks but the target, rows, width]: the prompt's mean, then each cluster's sum


class PromptJacobian:
    """One prompt's forward pass, cut at each block's output and kept for many backward passes.

    The skipped positions can't depend on later ones, so they enter only as constant keys and values. A recurrent
    layer's state has no such shortcut, so in a hybrid all positions are run, and the skipped ones get a weight of zero.

    `blocks` are ascending, and end with the target. One backward pass takes `batch` rows. Giving `signs`, which are
    `[width, valid positions]`, selects `same_position`. `relevance` selects the R-lens's rules, and `clusters` are
    J++'s.
    """

    def __init__(
        self,
        structure: ModelStructure,
        token_ids: Sequence[int],
        *,
        blocks: Sequence[int],
        skip: int,
        batch: int,
        signs: Tensor | None = None,
        relevance: bool = False,
        clusters: Tensor | None = None,
    ) -> None:
        ids = torch.tensor([token_ids[:-1]], device=structure.model.device)
        start = 0 if structure.recurrent else skip
        whole, prefix = _whole_pass(structure, ids, start)
        self._blocks = list(blocks)
        self._batch = batch
        self._modules = structure.blocks
        self._outputs: dict[int, Tensor] = {}
        self._leaves: dict[int, Tensor] = {}

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            return quick_attention(structure.attention[layer], prefix[layer], query, key, value)

        def cut(block: int, residual: Tensor) -> Tensor:
            if block < blocks[0]:
                return residual
            self._outputs[block] = residual
            self._leaves[block] = residual.detach().requires_grad_()
            return self._leaves[block].clone()

        positions = torch.arange(start, ids.shape[1], device=ids.device)[None]
        with (
            torch.enable_grad(),
            quick_pullbacks(structure, relevance=relevance) as self._feed_forwards,
            structure.attending(attend),
        ):
            residuals = structure.residuals(ids[:, start:], positions, cut)
        _check_same(residuals[-1][0].detach(), whole[-1][0, start:])
        self._valid = ids.shape[1] - skip
        self._signs = torch.ones(structure.width, self._valid) if signs is None else signs
        self.residual_sums = torch.stack([whole[block][0, skip:].double().sum(0) for block in blocks]).cpu()
        sources = [whole[block][0, skip:] for block in blocks[:-1]]
        # This is `[blocks but the target, clusters, valid positions]`, and is 1 where a position is in a cluster.
        self.members = torch.zeros(len(sources), 0, self._valid) if clusters is None else memberships(clusters, sources)

    def rows(self, first: int, count: int) -> Tensor:
        """Return `count` rows of J from `first`, for each block but the target, as float32 `[blocks, count, width]`."""
        sweep = self.start(first, count)
        for _ in self.advance(sweep):
            pass
        return sweep.sums[0]

    def start(self, first: int, count: int) -> Sweep:
        """Begin a sweep of `count` rows from `first`, with their gradients at the target block's output."""
        *sources, last = self._blocks
        target = self._outputs[last].detach()
        width = target.shape[2]
        one_hot = torch.nn.functional.one_hot(torch.arange(first, first + count), width).to(target)
        gradients = {last: one_hot[:, None] * self._padded(self._signs[first : first + count]).to(target)[..., None]}
        sums = target.new_zeros(1 + self.members.shape[1], len(sources), count, width, dtype=torch.float32)
        return Sweep(first, last, gradients, sums)

    def advance(self, sweep: Sweep) -> Iterator[float]:
        """Take a sweep back through one block after another. After each, yield the share of the blocks that is done."""
        *sources, last = self._blocks
        _, _, count, width = sweep.sums.shape
        signs = self._padded(self._signs[sweep.first : sweep.first + count]).to(sweep.sums)
        room = None
        for block in range(sweep.block, self._blocks[0], -1):
            layers = [self._feed_forwards[m] for m in self._modules[block].modules() if m in self._feed_forwards]
            with ExitStack() as stack:
                if layers and layers[0].pays_to_collapse(count):
                    if room is None or room.device != layers[0].down.device:
                        room = self._outputs[block].new_empty(signs.shape[1], width, width)
                    stack.enter_context(layers[0].collapsed(room))
                self._pull_back(block, sweep.gradients)
            if block - 1 in sources:
                site = sources.index(block - 1)
                weights = torch.cat([torch.full((1, self._valid), 1 / self._valid), self.members[site]])
                weights = self._padded(weights).to(signs)
                parts = zip(signs.split(self._batch), sweep.gradients[block - 1].split(self._batch), strict=True)
                sums = [(own[:, None] * weights) @ gradient.to(signs) for own, gradient in parts]
                sweep.sums[:, site] = torch.cat(sums).transpose(0, 1)
            sweep.block = block - 1
            yield (last - sweep.block) / (last - self._blocks[0])

    def _padded(self, weights: Tensor) -> Tensor:
        """Extend weights from the valid positions to all those that were run, with zeros in front."""
        return torch.nn.functional.pad(weights, (self._outputs[self._blocks[-1]].shape[1] - self._valid, 0))

    def _pull_back(self, block: int, gradients: dict[int, Tensor]) -> None:
        """Turn the block's gradients into the previous block's, in place.

        A block that borrows an earlier one's keys or values sends gradients further back too.
        """
        output = self._outputs[block]
        own = gradients.pop(block).to(output.device)
        earlier = {index: leaf for index, leaf in self._leaves.items() if index < block}

        def backward(cotangent: Tensor) -> dict[int, Tensor]:
            found = torch.autograd.grad(
                output, list(earlier.values()), cotangent[None], retain_graph=True, allow_unused=True
            )
            return {index: part[0] for index, part in zip(earlier, found, strict=True) if part is not None}

        for start in range(0, len(own), self._batch):
            rows = slice(start, min(start + self._batch, len(own)))
            with torch.autograd.set_multithreading_enabled(False):
                parts = torch.vmap(backward)(own[rows])
            own[rows] = parts.pop(block - 1)
            for index, part in parts.items():
                if index not in gradients:
                    gradients[index] = torch.zeros_like(own)
                gradients[index][rows] += part.to(gradients[index].device)
        gradients[block - 1] = own.add_(gradients[block - 1].to(own)) if block - 1 in gradients else own


def random_signs(seed: int, prompt_index: int, width: int, positions: int) -> Tensor:
    """Return the signs `[width, positions]` for `same_position`.

    They are drawn for all the rows of J at once, so neither the batch size nor a restart changes them.
    """
    generator = np.random.default_rng([seed, prompt_index, 1])
    return torch.from_numpy(generator.integers(0, 2, (width, positions)) * 2 - 1).float()


def _whole_pass(structure: ModelStructure, ids: Tensor, skip: int) -> tuple[list[Tensor], list[tuple[Tensor, Tensor]]]:
    """Run all the positions. Returns each block's output, and each attention layer's skipped keys and values."""
    prefix = []

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        prefix.append((key[:, :, :skip], value[:, :, :skip]))
        return structure.attention[layer](query, key, value)

    with torch.no_grad():
        with structure.attending(attend):
            structure.residuals(ids)
        return structure.residuals(ids), prefix


def _check_same(ours: Tensor, theirs: Tensor) -> None:
    """Check that the cut forward pass gives the model's own output. It would not if positions mixed in another way."""
    if not theirs.isfinite().all():
        raise LensportError("the model's residuals are not finite on a prompt of this corpus")
    allowed = 1e-2 if theirs.dtype == torch.float32 else 0.3
    if not (ours - theirs).float().norm() <= allowed * theirs.float().norm():
        raise UnsupportedModel("its positions mix by something other than causal attention over a cache")
