"""Divide a block into sublayers, and sum each one's Jacobian over some prompts.

A prompt's Jacobian follows the exact fit's rule: the sum of `d output[t] / d input[s]` over the valid positions s and
t, over their number. It has three kinds of term:

- the residual's own way past the branches
- each branch, with whatever number scales its output at a position held constant
- each such number: a routing weight, a shared expert's gate, or the scale of a norm after the branch

No family is named. The parts are found in autograd's graph, and autograd confirms the result on one prompt.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lensport.terminal import note
from lensport_exporter.fit.meanfield import cores
from lensport_exporter.fit.meanfield.attention import Rotation, closed_form
from lensport_exporter.fit.meanfield.autograd import (
    Ancestors,
    effects,
    gradients,
    held_constant,
    many_gradients,
    noise_like,
)
from lensport_exporter.fit.meanfield.branch import Branch, CoreSum, Intake, JacobianSum
from lensport_exporter.fit.meanfield.tape import ExpertsCall, LinearCall, NormCall, Tape
from lensport_exporter.layers.recurrent import Convolution

# This is a share of the part of the Jacobian that is not the identity. Rounding alone stays well below it.
_TOLERANCE = 3e-3


@dataclass(frozen=True, slots=True)
class Positions:
    """The weights of a batch's positions, and how many backward `passes` are made at a time.

    `shares` is `[prompts, length]`. It is zero where a position is not valid, and adds up to one for each prompt.
    """

    shares: Tensor
    passes: int

    @property
    def valid(self) -> Tensor:
        return self.shares.sign()


def sublayers(block: Tape) -> list[Tape]:
    """Cut a block at each layer's input that every path through the block passes. A parallel block stays whole."""
    calls: list[LinearCall | NormCall] = [*block.linears, *block.norms]
    inputs = {call.input.grad_fn: call.input for call in calls if call.input.requires_grad}
    inputs.pop(block.input.grad_fn, None)
    cuts = [x for x in inputs.values() if block.input not in Ancestors(block.output, [x])]
    cuts.sort(key=lambda x: sum(other in Ancestors(x) for other in list(inputs.values())))
    return [_between(block, start, end) for start, end in itertools.pairwise([block.input, *cuts, block.output])]


def _between(tape: Tape, start: Tensor, end: Tensor, stops: tuple[Tensor, ...] = ()) -> Tape:
    """Return the calls after `start` that lead to `end`.

    A call that gives one of `stops` is kept, but none before it.
    """
    ancestors = Ancestors(end, [start, *stops])

    def inside(output: Tensor) -> bool:
        return output in ancestors and output.grad_fn is not start.grad_fn

    return Tape(
        start,
        end,
        linears=[call for call in tape.linears if inside(call.output)],
        norms=[call for call in tape.norms if inside(call.output)],
        experts=[call for call in tape.experts if inside(call.output)],
        mixers=[call for call in tape.mixers if inside(call.output)],
    )


@dataclass(slots=True)
class Averager:
    """Sums one sublayer's Jacobians, by the quickest way that autograd confirms on its first prompt."""

    name: str
    _way: Callable[[JacobianSum, Tape, Positions], None] | None = None
    _total: JacobianSum | None = None

    def add(self, tape: Tape, positions: Positions) -> None:
        empty = partial(JacobianSum, tape.input.shape[-1], tape.input.device)
        if self._way is not None:
            self._total = self._total or empty()
            self._way(self._total, tape, positions)
            return
        for sum_core in (partial(_quick_core, {}), cores.by_head):
            self._way, self._total = partial(_add_parts, sum_core), empty()
            self._way(self._total, tape, positions)
            if _confirmed(self._total, tape, positions):
                return
        note(f"Warning: {self.name} has a form that the mean-field fit has no shortcut for, so it is slow")
        self._way, self._total = _add_row_by_row, empty()
        self._way(self._total, tape, positions)

    def take(self) -> Tensor:
        """Return the sum `[out, in]` of all that was added since the last call."""
        assert self._total is not None
        total = self._total
        self._total = None
        return total.matrix()


def _quick_core(rotations: dict[object, Rotation | None], branch: Branch, passes: int) -> CoreSum:
    """Sum a core in closed form or neuron by neuron if that is possible, and otherwise head by head."""
    has_heads = any(not isinstance(mixer.layer, Convolution) for mixer in branch.mixers)
    found = closed_form(branch, rotations) if has_heads else cores.by_neuron(branch)
    return found or cores.by_head(branch, passes)


def _add_parts(
    sum_core: Callable[[Branch, int], CoreSum], total: JacobianSum, tape: Tape, positions: Positions
) -> None:
    """Add a sublayer's Jacobian as its three kinds of term: the residual's own way, the branches, and the numbers."""
    products: list[LinearCall | ExpertsCall] = [*tape.linears, *tape.experts]
    tail = _between(tape, tape.input, tape.output, tuple(call.output for call in products))
    exits: list[LinearCall | ExpertsCall] = [*tail.experts, *(call for call in tail.linears if not _is_gate(call))]
    scales = [norm.scale for norm in tail.norms if norm.scale.requires_grad]
    with held_constant([*scales, *(call.output for call in products)]):
        ends = [tape.input, *(call.output for call in exits)]
        skip, *slopes = (x.flatten(0, -2) for x in gradients(tape.output, ends, torch.ones_like(tape.output)))
    total.dense.diagonal().add_(positions.shares.flatten() @ skip)

    branches = []
    for call, slope in zip(exits, slopes, strict=True):
        if slope.shape != skip.shape:
            continue
        # What follows the branch scales its output by `gain[dimension] * target_weights[position]`.
        gains = [norm.layer.gain for norm in tail.norms if call.output in Ancestors(norm.input)]
        gain = torch.stack([torch.ones_like(skip[0]), *gains]).prod(0)
        target_weights = positions.valid.flatten() * (slope @ gain) / gain.square().sum().clamp(min=1e-30)
        if isinstance(call, ExpertsCall):
            for expert, rows in cores.by_expert(call, _intake(tape, call.input, positions), target_weights):
                total.add((call.module, expert), gain, call.layer.down[expert], rows)
        elif branch := _branch(tape, call, positions, target_weights):
            rows = branch.intake.to_residual(sum_core(branch, positions.passes))
            total.add(call.module, gain, call.layer.weight, rows)
            branches.append(branch)

    routing = [call.weights for call in tail.experts if call.weights.requires_grad]
    for numbers in (*routing, *(call.output for call in tail.linears if _is_gate(call)), *scales):
        with held_constant(scales):
            moves = list(effects(tape.output, numbers))
        _add_numbers(total, tape, positions, branches, numbers, moves)


def _is_gate(call: LinearCall) -> bool:
    return len(call.layer.weight) == 1


def _intake(tape: Tape, normed: Tensor, positions: Positions) -> Intake:
    """Find the norm, if any, between the sublayer's input and `normed`."""
    shares = positions.shares.flatten()
    norms = [norm for norm in _between(tape, tape.input, normed).norms if norm.scale.numel() == len(shares)]
    return Intake(norms[0], shares * norms[0].scale.detach().flatten()) if norms else Intake(None, shares)


def _branch(tape: Tape, last: LinearCall, positions: Positions, target_weights: Tensor) -> Branch | None:
    """Find the branch that ends in the linear layer `last`, or return None if it does not start at the residual."""
    before = _between(tape, tape.input, last.input)
    entries = [call for call in before.linears if not _between(tape, tape.input, call.input).linears]
    if not entries or any(call.input.numel() != tape.input.numel() for call in entries):
        return None
    core = _between(tape, tape.input, last.input, tuple(call.output for call in entries))
    return Branch(_intake(tape, entries[0].input, positions), entries, core.norms, core.mixers, last, target_weights)


def _add_numbers(
    total: JacobianSum, tape: Tape, positions: Positions, branches: list[Branch], numbers: Tensor, moves: list[Tensor]
) -> None:
    """Add the terms for `numbers`, which has a few columns at each position. Each moves the output by its `moves`."""
    before = _between(tape, tape.input, numbers)
    shares = positions.shares
    for column, move in zip(numbers.unbind(-1), moves, strict=True):
        if not before.mixers:
            (rows,) = gradients(column, [tape.input], shares)
            total.dense.addmm_(move.flatten(0, -2).T, rows.flatten(0, -2))
            continue
        for branch in (branch for branch in branches if branch.exit in before.linears):
            cotangent = gradients(column, [branch.exit.input], positions.valid)[0].reshape(*shares.shape, -1)
            core = cores.by_position(branch, cotangent, move.reshape(*shares.shape, -1), positions.passes)
            total.dense += branch.intake.to_residual(core)


def _add_row_by_row(total: JacobianSum, tape: Tape, positions: Positions) -> None:
    """Add the Jacobian of any sublayer at all, with a backward pass for each row, as the exact fit does."""
    identity = torch.eye(len(total.dense), device=total.dense.device)
    for rows, own in zip(total.dense.split(positions.passes), identity.split(positions.passes), strict=True):
        (found,) = many_gradients(tape.output, [tape.input], own[:, None] * positions.valid.view(-1, 1))
        rows += positions.shares.flatten() @ found.flatten(1, -2)


def _confirmed(total: JacobianSum, tape: Tape, positions: Positions) -> bool:
    """Say whether a random mix of the sum's rows equals what one backward pass of the whole sublayer gives."""
    row = noise_like(total.dense[0])
    (found,) = gradients(tape.output, [tape.input], positions.valid.view(-1, 1) * row)
    expected = positions.shares.flatten() @ found.flatten(0, -2)
    identity = row * len(positions.shares)
    allowed = _TOLERANCE * torch.dist(expected, identity) + 1e-5 * expected.norm()
    return bool(torch.dist(total.pull_back(row), expected) <= allowed)
