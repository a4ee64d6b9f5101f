"""Take all the prompts through the model one block at a time, so that only one block is ever on the device."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lensport.errors import LensportError
from lensport_exporter import overrides
from lensport_exporter.fit.residency import resident
from lensport_exporter.layers.attention import Attention
from lensport_exporter.layers.experts import as_experts
from lensport_exporter.layers.linear import as_linear, without_products
from lensport_exporter.model.structure import ModelStructure

# With this many tokens a product runs at full speed, and more would only cost memory.
_BATCH_TOKENS = 1024


@dataclass(slots=True)
class Batch:
    """Prompts that run together, padded at the end. `residual` is the input of the next block to be run.

    `arguments` has what else the model passes to each block, such as its rotary angles.
    """

    residual: Tensor  # [prompts, length, width]
    shares: Tensor  # [prompts, length]: see `Positions`
    arguments: list[tuple[tuple[Any, ...], dict[str, Any]]]

    def run(self, index: int, block: nn.Module, residual: Tensor) -> Tensor:
        """Run block number `index` on a residual, with the other arguments that the model would pass it."""
        args, kwargs = self.arguments[index]
        moved = partial(_moved, device=residual.device)
        output: Tensor = overrides.residual_of(
            block(residual, *moved(args), **{k: moved(v) for k, v in kwargs.items()})
        )
        return output


class BlockStream:
    """The prompts in batches, embedded and ready for the first block.

    `halves` has the batches of each half of the prompts. The very first batch is the longest prompt alone, since the
    quick ways are confirmed on it.
    """

    def __init__(self, structure: ModelStructure, halves: list[list[list[int]]], skip: int) -> None:
        self._structure = structure
        self._skip = skip
        self._attention: list[list[Attention]] = [[] for _ in structure.blocks]
        self._outputs: list[Any] = []
        self._probe(halves[0][0][:2])
        (longest, *others), *later = (sorted(half, key=len, reverse=True) for half in halves)
        groups = [[[longest], *_batched(others)], *map(_batched, later)]
        self.halves = [[self._embed(prompts) for prompts in half] for half in groups]

    @contextmanager
    def block(self, index: int, device: torch.device) -> Iterator[ModelStructure]:
        """Yield a structure of only this block, whose weights are on the device in float32 meanwhile."""
        whole = self._structure
        modules = list(whole.blocks[index].modules())
        with resident(whole.blocks[index], device):
            linears = {module: as_linear(module) for module in modules if module in whole.linears}
            norms = {module: whole.norms[module] for module in modules if module in whole.norms}
            yield replace(
                whole,
                blocks=[whole.blocks[index]],
                linears={m: replace(layer, routes=whole.linears[m].routes) for m, layer in linears.items() if layer},
                norms={m: replace(n, gain=n.gain.to(device), bias=_moved(n.bias, device)) for m, n in norms.items()},
                experts={module: as_experts(module) for module in modules if module in whole.experts},
                attention=self._attention[index],
            )

    @torch.no_grad()
    def _probe(self, token_ids: list[int]) -> None:
        """Find each block's attention layers and the form of its output, and see that the blocks form a chain."""
        structure = self._structure
        inputs = []

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            self._attention[len(self._outputs)].append(structure.attention[layer])
            return structure.attention[layer](query, key, value)

        def keep(_block: nn.Module, args: Any, output: Any) -> None:
            inputs.append(args[0] if args else None)
            self._outputs.append(output)

        with structure.attending(attend), overrides.hooks(structure.blocks, keep), without_products(structure.linears):
            residuals = structure.residuals(torch.tensor([token_ids], device=structure.model.device))
        for before, after in zip(residuals, inputs[1:], strict=False):
            if after is None or not torch.equal(before.to(after), after):
                raise LensportError("this model's blocks can't be run one at a time; use --method jacobian")

    @torch.no_grad()
    def _embed(self, prompts: list[list[int]]) -> Batch:
        """Make a batch, by running the model with blocks that only note their arguments. Each last token is dropped."""
        structure = self._structure
        length = len(prompts[0]) - 1
        ids = torch.tensor([(ids + ids[-1:] * length)[:length] for ids in prompts], device=structure.model.device)
        ends = torch.tensor([len(ids) - 1 for ids in prompts])[:, None]
        valid = (torch.arange(length) >= self._skip) & (torch.arange(length) < ends)
        batch = Batch(torch.empty(0), valid / valid.sum(1, keepdim=True), [])

        def stand_in(residual: Tensor, *args: Any, **kwargs: Any) -> Any:
            usual = self._outputs[len(batch.arguments)]
            batch.residual = residual
            batch.arguments.append((args, kwargs))
            return residual if isinstance(usual, Tensor) else (residual, *usual[1:])

        # Under `attending` the model builds no masks, as when the blocks are really run.
        with (
            structure.attending(lambda _, query, *__: query),
            overrides.forwards(dict.fromkeys(structure.blocks, stand_in)),
        ):
            structure.residuals(ids)
        return batch


def _batched(prompts: list[list[int]]) -> list[list[list[int]]]:
    """Group prompts, which must be sorted with the longest first, into batches of about `_BATCH_TOKENS` tokens."""
    batches = []
    waiting = iter(prompts)
    for first in waiting:
        batches.append([first, *itertools.islice(waiting, max(0, _BATCH_TOKENS // len(first) - 1))])
    return batches


def _moved(value: Any, device: torch.device) -> Any:
    """Move tensors to the device. Other objects are not copied, since blocks may share keys and values through one."""
    if isinstance(value, tuple):
        return tuple(_moved(each, device) for each in value)
    return value.to(device) if isinstance(value, Tensor) else value
