"""Keep a mixture's near ties out of the checks.

Rounding can tip a near tie in a router, and then a token takes another expert. That is no fault of the export.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lensport_exporter import overrides
from lensport_exporter.layers.experts import by_position
from lensport_exporter.model.structure import ModelStructure

# Each token's experts and their weights.
Route = tuple[Tensor, Tensor]
_TRIALS = 8  # Noisy copies of the probe that are run to find its ties.
_MOST_CHANGES = 300
_MOST_ROUTERS = 8  # A model with more routers counts as deep.
# Several times the rounding of bfloat16, or of a quantized product's input.
_JITTER = 2**-8


def routed(structure: ModelStructure, routes: dict[nn.Module, Route]) -> AbstractContextManager[None]:
    """Make experts take the route that `routes` has for them. Where it has none, record the router's choice in it."""
    return _rerouted(structure, routes.setdefault)


def without_near_ties(structure: ModelStructure, token_ids: list[int], choices: NDArray[np.int64]) -> list[int]:
    """Return the probe, with each token that noise would send to other experts changed for one of `choices`.

    In a deep model nearly every token has such a tie somewhere, and the probe is kept. There the changes of route are
    many and small, so they are part of the noise that is measured.
    """
    token_ids, dice = list(token_ids), np.random.default_rng(0)
    for _ in range(_MOST_CHANGES if 0 < len(structure.experts) <= _MOST_ROUTERS else 0):
        if not (tied := _near_ties(structure, token_ids)):
            break
        for position in tied:
            token_ids[position] = int(dice.choice(choices))
    return token_ids


def _near_ties(structure: ModelStructure, token_ids: list[int]) -> list[int]:
    """Find the positions at which noise changes a route.

    Noisy copies run beside a clean one and are held to its routes, so that one tie does not upset later tokens.
    """
    generator, copies, length = torch.Generator().manual_seed(0), 1 + _TRIALS, len(token_ids)
    tied = torch.zeros(length, dtype=torch.bool)

    def jitter(_module: nn.Module, _args: Any, output: Tensor) -> Tensor:
        noise = _JITTER * torch.randn(output.shape, generator=generator)
        noise[: len(noise) // copies] = 0
        return output * (1 + noise)

    def hold(_module: nn.Module, route: Route) -> Route:
        chosen = route[0].sort().values.view(copies, length, -1)
        differs = (chosen != chosen[0]).any(-1)
        tied.logical_or_(differs.any(0))
        first, second = (torch.where(differs.view(-1, 1), part[:length].repeat(copies, 1), part) for part in route)
        return first, second

    with _rerouted(structure, hold), overrides.hooks([*structure.linears, *structure.norms], jitter):
        structure.residuals(torch.tensor([token_ids] * copies))
    return list(tied.nonzero().flatten().tolist())


@contextmanager
def _rerouted(structure: ModelStructure, change: Callable[[nn.Module, Route], Route]) -> Iterator[None]:
    def arguments(module: nn.Module, x: Tensor, chosen: Tensor, weights: Tensor) -> Any:
        return (x, *change(module, (chosen, weights))), {}

    def hook(module: nn.Module, args: Any, named: Any) -> Any:
        return by_position(partial(arguments, module))(*args, **named)

    with ExitStack() as stack:
        for module in structure.experts:
            stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield
