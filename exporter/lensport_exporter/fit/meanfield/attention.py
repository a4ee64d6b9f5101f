"""Plain attention's summed Jacobian in closed form, which costs about as much as a few backward passes.

With the weights A, the output `o[t] = sum over s of A[t, s] v[s]` moves by

    sum over s of A[t, s] dv[s] + S[t, s] (v[s] - o[t]) (q[t] . dk[s] + k[s] . dq[t])

where S is A times the slope of the score. Each of q, k and v comes from a linear layer, through a norm if there is one,
and then through a matrix R that depends only on the position, such as a rotary embedding. R is read from autograd.

Tensors here are `[prompts, heads, length, ...]`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lensport.backend.buffers import ceil_div
from lensport_exporter.fit.meanfield.autograd import Ancestors, gradients, many_gradients, noise_like
from lensport_exporter.fit.meanfield.branch import Branch, CoreSum
from lensport_exporter.fit.meanfield.tape import AttentionCall, LinearCall, NormCall

# A rotary embedding turns pairs of dimensions.
_MOST_MIXED = 2


@dataclass(frozen=True, slots=True)
class Rotation:
    """Which outputs of a linear layer each head takes, and R at each position.

    Column i of R is zero except in the rows `partners[:, i]`, where it holds `entries[position, :, i]`.
    """

    channels: Tensor  # [heads, size]
    matrices: Tensor  # [length, size, size]
    partners: Tensor  # [2, size]
    entries: Tensor  # [length, 2, size]

    def forward(self, x: Tensor) -> Tensor:
        """Apply each position's R."""
        return torch.einsum("toi,phti->phto", self.matrices[: x.shape[2]], x)

    def backward(self, x: Tensor) -> Tensor:
        """Apply the transpose of each position's R."""
        return torch.einsum("toi,phto->phti", self.matrices[: x.shape[2]], x)

    def mixed_backward(self, weights: Tensor, x: Tensor) -> Tensor:
        """Return the sum over s of `weights[t, s] * R[s].T @ x[t]`.

        This is cheap, since R has so few entries to mix.
        """
        mixed = weights @ self.entries[: x.shape[2]].flatten(1)
        partners = x.gather(-1, self.partners.flatten().expand_as(mixed))
        return torch.add(*mixed.mul_(partners).chunk(_MOST_MIXED, -1))


@dataclass(frozen=True, slots=True)
class _Path:
    """How the output moves with one of q, k and v.

    `block(rotation, weights)` sums `weights[s] * d o[t] / d operand[s] @ R[s]` over the prompts, t and s, for each
    head. `effect(change)` gives, for each s, how much `change[s]` of the operand moves the sum of the outputs.
    """

    operand: Tensor
    block: Callable[[Rotation, Tensor], Tensor]
    effect: Callable[[Tensor], Tensor]


def closed_form(branch: Branch, rotations: dict[object, Rotation | None]) -> CoreSum | None:
    """Return the core's summed Jacobian, or None if the core is more than plain attention.

    `rotations` is a cache. They are read once, from a block's first prompt, which is its longest.
    """
    (call, *others) = branch.mixers
    if others or not isinstance(call, AttentionCall):
        return None
    if not torch.equal(call.output.flatten(), branch.exit.input.flatten()):
        return None
    total = branch.empty_sum(branch.core_width)
    for index, path in enumerate(_paths(call, branch.target_weights)):
        ancestors = Ancestors(path.operand)
        entries = [entry for entry in branch.entries if entry.output in ancestors]
        norms = [norm for norm in branch.norms if norm.output in ancestors]
        if not entries:  # Keys and values that are borrowed from an earlier block.
            continue
        if len(entries) > 1 or len(norms) > 1:
            return None
        norm = norms[0] if norms else None
        key = (branch.exit.module, index)
        if key not in rotations:
            rotations[key] = _read_rotation(path.operand, entries[0], norm)
        if (rotation := rotations[key]) is None or not _add_path(total, branch, path, entries[0], norm, rotation):
            return None
    return total


def _paths(call: AttentionCall, target_weights: Tensor) -> list[_Path]:
    """Return the paths through the query, the key and the value, in that order."""
    layer = call.layer
    (prompts, heads, length, _) = call.query.shape
    query, key, value = (_for_each_head(x.detach(), heads) for x in (call.query, call.key, call.value))
    output = call.output.detach().transpose(1, 2)
    weights = call.weights.view(prompts, heads, length, length) * target_weights.view(prompts, 1, length, 1)
    slopes = weights * layer.scale
    if layer.softcap:
        slopes *= 1 - (call.scores.view_as(slopes) / layer.softcap).square()
    mass = weights.sum(2)

    def value_block(rotation: Rotation, source_weights: Tensor) -> Tensor:
        return torch.einsum("hs,soi->hoi", (mass * source_weights).sum(0), rotation.matrices[:length])

    # Keys and queries have the same formula, with the parts of s and t exchanged and so with the opposite sign.
    by_key = _ScorePath(slopes, own=value, other=output, multipliers=query)
    by_query = _ScorePath(slopes.mT.contiguous(), own=output, other=value, multipliers=-key)
    return [
        _Path(call.query, by_query.block, by_query.effect),
        _Path(call.key, by_key.block, by_key.effect),
        _Path(call.value, value_block, partial(torch.mul, mass[..., None])),
    ]


@dataclass(frozen=True, slots=True)
class _ScorePath:
    """A path through the scores, which is that of the keys or of the queries.

    A change `d[s]` moves the output at t by `slopes[t, s] (own[s] - other[t]) multipliers[t] . d[s]`.
    """

    slopes: Tensor
    own: Tensor
    other: Tensor
    multipliers: Tensor

    def block(self, rotation: Rotation, source_weights: Tensor) -> Tensor:
        slopes = self.slopes * source_weights[:, :, None]
        at_own = self.own.mT @ rotation.backward(slopes.mT @ self.multipliers)
        at_other = self.other.mT @ rotation.mixed_backward(slopes, self.multipliers)
        return (at_own - at_other).sum(0)

    def effect(self, change: Tensor) -> Tensor:
        moves = (self.multipliers @ change.mT).mul_(self.slopes)
        return moves.sum(2)[..., None] * self.own - moves.mT @ self.other


def _add_path(
    total: CoreSum, branch: Branch, path: _Path, entry: LinearCall, norm: NormCall | None, rotation: Rotation
) -> bool:
    """Add one path to `total`, or return False if the operand is not simply the entry's output, normed and rotated.

    A clipped operand is one such case. With z for the entry's output, `operand = R (gain * scale * z)`. It moves by
    `R (gain * scale * dz)`, less `operand * (shrink . dz)`. Here `shrink = scale^2 z / span`, over the one head or all
    the heads that the norm spans.
    """
    operand = path.operand.detach()
    channels = rotation.channels
    prompts, _, length, size = operand.shape
    heads = branch.mixers[0].output.shape[2]
    each_head = partial(_for_each_head, heads=heads)

    def by_head(rows: Tensor) -> Tensor:
        own = rows if rows.shape[1] == channels.numel() else rows[:, channels]
        return own.reshape(prompts, length, -1, size).transpose(1, 2)

    def by_position(x: Tensor) -> Tensor:
        return x.transpose(1, 2).reshape(prompts * length, -1)

    z = by_head(entry.output.detach().flatten(0, -2))
    span = len(norm.layer.gain) if norm else size
    if span not in (size, channels.numel()):
        return False
    axes = (3,) if span == size else (1, 3)
    gain = (norm.layer.gain if norm else z.new_ones(size)).view(-1, 1, size).expand(len(channels), 1, size)
    scale = torch.rsqrt(z.square().mean(axes, keepdim=True) + norm.layer.eps) if norm else z.new_ones(1, 1, 1, 1)
    scale = scale.expand(prompts, len(channels), length, 1)
    if not torch.dist(rotation.forward(z * gain * scale), operand) <= 1e-5 * operand.norm():
        return False

    source_weights = branch.intake.weights.view(prompts, 1, length, 1)
    block = path.block(rotation, each_head(source_weights * scale)[..., 0]) * each_head(gain)
    stretch = by_head(branch.intake.stretch_of(entry))
    stretched = operand if torch.equal(stretch, z) else rotation.forward(stretch * gain * scale)
    if norm:
        shrink = z * scale.square() / span
        stretched = stretched - operand * (shrink * stretch).sum(axes, keepdim=True)
        effect = path.effect(each_head(operand)) * source_weights
        if span == size:
            block -= (effect.mT @ each_head(shrink)).sum(0)
        else:
            rows = by_position(shrink) @ entry.layer.weight[channels.flatten()]
            total.product.addmm_(by_position(effect).T, rows, alpha=-1)
    total.product.view(len(channels), -1, total.product.shape[1]).baddbmm_(
        block.reshape(len(channels), -1, size), entry.layer.weight[channels]
    )
    total.stretch.add_(by_position(path.effect(each_head(stretched)) * source_weights))
    return True


def _read_rotation(operand: Tensor, entry: LinearCall, norm: NormCall | None) -> Rotation | None:
    """Read R from autograd, or return None if it mixes more than pairs of dimensions.

    R is the same for every head, so each head can give a different row of it in one backward pass. With 4 heads of 64
    dimensions, pass 0 gives rows 0 to 3, and 16 passes give them all.
    """
    prompts, heads, length, size = operand.shape
    channels = gradients(operand, [entry.output], noise_like(operand))[0].flatten(0, -2).any(0).nonzero()
    if len(channels) != heads * size:
        return None
    channels = channels.view(heads, size)
    passes = ceil_div(size, heads)
    rows = torch.eye(passes * heads, size, device=operand.device).view(passes, 1, heads, 1, size)
    (found,) = many_gradients(operand, [norm.output if norm else entry.output], rows.expand(passes, *operand.shape))
    if norm is None:
        found = found.reshape(passes, prompts, length, -1)[..., channels]
    elif found.numel() != passes * operand.numel():
        return None
    elif found.shape[2:4] == (heads, length):
        found = found.transpose(2, 3)
    matrices = found.reshape(passes, prompts, length, heads, size)[:, 0].transpose(0, 1).flatten(1, 2)[:, :size]
    largest = matrices.abs().amax(0)
    if (largest > 0).sum(0).max() > _MOST_MIXED:
        return None
    partners = largest.topk(_MOST_MIXED, 0).indices
    return Rotation(channels, matrices.contiguous(), partners, matrices.gather(1, partners.expand(length, -1, -1)))


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    """Repeat each key head for the query heads that share it."""
    return x if x.shape[-3] == heads else x.repeat_interleave(heads // x.shape[-3], -3)
