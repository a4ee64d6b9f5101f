"""Sum the Jacobian of a core that acts on each neuron or head alone, with backward passes through the core only."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from lensport_exporter.fit.meanfield.autograd import gradients, many_gradients, noise_like
from lensport_exporter.fit.meanfield.branch import Branch, CoreSum, Intake
from lensport_exporter.fit.meanfield.tape import ExpertsCall
from lensport_exporter.layers.experts import halves


def by_neuron(branch: Branch) -> CoreSum | None:
    """Sum an elementwise core in one backward pass, or return None if the shapes rule that out.

    Output i must depend only on the inputs i, i + outputs, i + 2 * outputs and so on.
    """
    outputs = branch.core_width
    if any(len(entry.layer.weight) % outputs for entry in branch.entries):
        return None
    total = branch.empty_sum(outputs)
    found = gradients(branch.exit.input, branch.core_inputs, branch.target_weights[:, None].expand(-1, outputs))
    for entry, gradient in zip(branch.entries, found, strict=True):
        slopes = gradient.flatten(0, -2)
        stretch = branch.intake.stretch_of(entry)
        for first in range(0, slopes.shape[1], outputs):
            part = slice(first, first + outputs)
            total.product.addcmul_((branch.intake.weights @ slopes[:, part])[:, None], entry.layer.weight[part])
            total.stretch.addcmul_(slopes[:, part], stretch[:, part])
    total.stretch.mul_(branch.intake.weights[:, None])
    return total


def by_expert(call: ExpertsCall, intake: Intake, target_weights: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Yield each chosen expert, and its neurons' Jacobian with respect to the residual. Routing is held constant."""
    layer = call.layer
    for expert in call.chosen.unique().tolist():
        positions, slots = (call.chosen == expert).nonzero(as_tuple=True)
        weight = layer.gate_up[expert]
        bias = layer.biases[0][expert] if layer.biases else None
        inputs = functional.linear(call.input.detach()[positions], weight, bias).requires_grad_()
        neurons = layer.activation(*halves(inputs, layer.interleaved))
        weights = target_weights[positions] * intake.weights[positions] * call.weights.detach()[positions, slots]
        (slopes,) = gradients(neurons, [inputs], weights[:, None].expand_as(neurons))
        product = torch.add(*halves(slopes.sum(0) * weight.T, layer.interleaved)).T
        stretch = torch.add(*halves(slopes * intake.stretch(inputs, weight, bias), layer.interleaved))
        yield expert, intake.to_residual(CoreSum(product, stretch), positions)


def by_head(branch: Branch, passes: int) -> CoreSum:
    """Sum any core. Heads that share no input go back together, so it takes one pass for each dimension of a head.

    With 2 heads of 3 dimensions, pass 1 has the cotangent `0 1 0 0 1 0`. An input of the first head then gets the
    gradient of output 1, and an input of the second head that of output 4. `passes` of them are made at a time.
    """
    members = _independent_heads(branch, passes)
    heads, positions = len(members[0]), len(branch.target_weights)
    size = branch.core_width // heads
    total = branch.empty_sum(branch.core_width)
    product = total.product.view(heads, size, -1)
    stretch = total.stretch.view(positions, heads, size)
    stretches = [branch.intake.stretch_of(entry) for entry in branch.entries]
    blocks = [product.new_empty(size, len(entry.layer.weight)) for entry in branch.entries]
    patterns = torch.eye(size, device=product.device).repeat(1, heads)
    for first in range(0, size, passes):
        rows = slice(first, first + passes)
        cotangents = patterns[rows, None] * branch.target_weights[:, None]
        for index, gradient in enumerate(many_gradients(branch.exit.input, branch.core_inputs, cotangents)):
            slopes = gradient.flatten(1, -2)
            blocks[index][rows] = branch.intake.weights @ slopes
            stretch[:, :, rows] += ((slopes * stretches[index]) @ members[index].T.to(slopes)).permute(1, 2, 0)
    for entry, block, owned in zip(branch.entries, blocks, members, strict=True):
        for head, own in enumerate(owned):
            product[head] += block[:, own] @ entry.layer.weight[own]
    total.stretch.mul_(branch.intake.weights[:, None])
    return total


def _independent_heads(branch: Branch, passes: int) -> list[Tensor]:
    """Return for each entry a mask `[heads, its outputs]` of what each head reads.

    Heads that share an input are one.
    """
    most = max((getattr(mixer.layer, "key_heads", 1) for mixer in branch.mixers), default=1)
    if branch.core_width % most:
        most = 1
    noise = noise_like(branch.exit.input).flatten(0, -2) * branch.target_weights[:, None]
    patterns = torch.eye(most, device=noise.device).repeat_interleave(branch.core_width // most, 1)
    reads = []
    for some in patterns.split(passes):
        found = many_gradients(branch.exit.input, branch.core_inputs, some[:, None] * noise)
        reads.append(torch.cat([gradient.flatten(1, -2).any(1) for gradient in found], 1))
    joined = (torch.cat(reads).unflatten(0, (heads, -1)).any(1) for heads in range(most, 0, -1) if most % heads == 0)
    members = next(each for each in joined if each.sum(0).max() <= 1)
    return list(members.split([len(entry.layer.weight) for entry in branch.entries], 1))


def by_position(branch: Branch, cotangent: Tensor, effect: Tensor, passes: int) -> CoreSum:
    """Sum the part of the Jacobian that passes through one number at each target position, such as a norm's scale.

    `cotangent` is the number's gradient at the core's output, and `effect` is how the number moves the sublayer's
    output. Both are `[prompts, length, ...]`, and the result has a row for each dimension of the residual. Each
    position takes a pass of its own, since its gradient spreads over the earlier positions.
    """
    prompts, length, width = effect.shape
    total = branch.empty_sum(width)
    weights = branch.intake.weights.view(prompts, length)
    stretches = [branch.intake.stretch_of(entry).view(prompts, length, -1) for entry in branch.entries]
    one_position = torch.eye(length, device=effect.device)[weights.any(0)]
    sums: list[list[Tensor]] = [[] for _ in branch.entries]
    stretched = []
    for some in one_position.split(passes):
        found = many_gradients(branch.exit.input, branch.core_inputs, some[:, None, :, None] * cotangent)
        slopes = [gradient.reshape(len(some), prompts, length, -1) for gradient in found]
        for parts, slope in zip(sums, slopes, strict=True):
            parts.append(torch.einsum("tpsi,ps->tpi", slope, weights))
        stretched.append(torch.stack(list(map(torch.linalg.vecdot, slopes, stretches))).sum(0) * weights)
    moved = effect[:, weights.any(0)].transpose(0, 1)
    for entry, parts in zip(branch.entries, sums, strict=True):
        total.product.addmm_(moved.flatten(0, 1).T, torch.cat(parts).flatten(0, 1) @ entry.layer.weight)
    total.stretch.copy_(torch.einsum("tps,tpw->psw", torch.cat(stretched), moved).flatten(0, 1))
    return total
