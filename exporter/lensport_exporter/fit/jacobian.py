"""One prompt's contribution to J, some rows at a time.

With B(t, s) = d h_last[t] / d h[s] and the valid positions P = skip .. T-2:

    future_integrated   the sum of B(t, s) over s and t in P, over the size of P
    same_position       the mean of B(s, s) over P
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor

from lensport.errors import LensportError
from lensport_exporter.errors import UnsupportedModel
from lensport_exporter.fit.backward import quick_attention, quick_pullbacks
from lensport_exporter.model.structure import ModelStructure


class PromptJacobian:
    """A forward pass over the valid positions, cut at each block's output and kept for many backward passes.

    The skipped positions can't depend on later ones, so they enter only as constant keys and values. A recurrent
    layer's state has no such shortcut: there all positions are run, and the skipped ones get a weight of zero.
    `blocks` ascend and end with the last block. `signs` `[width, positions]` selects `same_position`.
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
    ) -> None:
        ids = torch.tensor([token_ids[:-1]], device=structure.model.device)
        start = 0 if structure.recurrent else skip
        whole, prefix = _whole_pass(structure, ids, start)
        self._blocks, self._batch, self._modules = list(blocks), batch, structure.blocks
        self._outputs: dict[int, Tensor] = {}
        self._leaves: dict[int, Tensor] = {}

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            return quick_attention(structure.attention[layer], prefix[layer], query, key, value)

        def cut(block: int, residual: Tensor) -> Tensor:
            if block < blocks[0]:
                return residual
            self._outputs[block], self._leaves[block] = residual, residual.detach().requires_grad_()
            return self._leaves[block].clone()

        positions = torch.arange(start, ids.shape[1], device=ids.device)[None]
        with torch.enable_grad(), quick_pullbacks(structure) as self._feed_forwards, structure.attending(attend):
            residuals = structure.residuals(ids[:, start:], positions, cut)
        _check_same(residuals[-1][0].detach(), whole[-1][0, start:])
        self._valid = ids.shape[1] - skip
        self._signs = torch.ones(structure.width, self._valid) if signs is None else signs
        self.residual_sums = torch.stack([whole[block][0, skip:].double().sum(0) for block in blocks]).cpu()

    def rows(self, first: int, count: int, report: Callable[[float], None] = lambda _: None) -> Tensor:
        """Rows `first .. first + count` of J for each block but the last: `[blocks, count, width]`, float32.

        All of them go back through one block, then the one before. `report` gets the share that is done.
        """
        *sources, last = self._blocks
        target = self._outputs[last].detach()
        _, length, width = target.shape
        signs = torch.nn.functional.pad(self._signs[first : first + count], (length - self._valid, 0)).to(target)
        one_hot = torch.nn.functional.one_hot(torch.arange(first, first + count), width).to(target)
        gradients = {last: one_hot[:, None] * signs[..., None]}
        total, room = target.new_zeros(len(sources), count, width, dtype=torch.float32), None
        for done, block in enumerate(range(last, self._blocks[0], -1)):
            layers = [self._feed_forwards[m] for m in self._modules[block].modules() if m in self._feed_forwards]
            with ExitStack() as stack:
                if layers and layers[0].pays_to_collapse(count):
                    if room is None or room.device != layers[0].down.device:
                        room = self._outputs[block].new_empty(length, width, width)
                    stack.enter_context(layers[0].collapsed(room))
                for rows in self._pull_back(block, gradients):
                    report((done + rows / count) / (last - self._blocks[0]))
            if block - 1 in sources:
                parts = zip(signs.split(self._batch), gradients[block - 1].split(self._batch), strict=True)
                sums = [weights[:, None].float() @ gradient.to(total) for weights, gradient in parts]
                total[sources.index(block - 1)] = torch.cat(sums)[:, 0] / self._valid
        return total

    def _pull_back(self, block: int, gradients: dict[int, Tensor]) -> Iterator[int]:
        """Turn the block's gradients into the previous block's, in place, and yield how many rows are done.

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
            yield rows.stop
        gradients[block - 1] = own.add_(gradients[block - 1].to(own)) if block - 1 in gradients else own


def random_signs(seed: int, prompt_index: int, width: int, positions: int) -> Tensor:
    """Drawn for each row of J, so neither batch size nor a restart changes them."""
    generator = np.random.default_rng([seed, prompt_index, 1])
    return torch.from_numpy(generator.integers(0, 2, (width, positions)) * 2 - 1).float()


def _whole_pass(structure: ModelStructure, ids: Tensor, skip: int) -> tuple[list[Tensor], list[tuple[Tensor, Tensor]]]:
    """Every block's output, and every attention layer's keys and values at the skipped positions."""
    prefix = []

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        prefix.append((key[:, :, :skip], value[:, :, :skip]))
        return structure.attention[layer](query, key, value)

    with torch.no_grad():
        with structure.attending(attend):
            structure.residuals(ids)
        return structure.residuals(ids), prefix


def _check_same(ours: Tensor, theirs: Tensor) -> None:
    if not theirs.isfinite().all():
        raise LensportError("the model's residuals are not finite on a prompt of this corpus")
    allowed = 1e-2 if theirs.dtype == torch.float32 else 0.3
    if not (ours - theirs).float().norm() <= allowed * theirs.float().norm():
        raise UnsupportedModel("its positions mix by something other than causal attention over a cache")
