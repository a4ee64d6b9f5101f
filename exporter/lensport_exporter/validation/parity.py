"""Check the graphs' residuals, projections and logits against PyTorch's, on the weights as they are stored."""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lensport.backend.memory import HostMemory
from lensport.backend.readouts.dense import DenseReadout
from lensport.engine.request import EngineRequest, all_columns
from lensport.engine.runner import ModelRunner, run_alone
from lensport.engine.sequence import Chunk, Sequence
from lensport_exporter.lenses.transports import JacobianLens
from lensport_exporter.model.loaded import LoadedModel
from lensport_exporter.validation.check import check
from lensport_exporter.validation.reference import Reference, deviation, lens_logits, relative_error
from lensport_schemas.reports import Check

# The probe's last tokens are also run one at a time. They lie past a sliding window, if the model has one.
_STEPS = 12


@dataclass(frozen=True, slots=True)
class ProbeRuns:
    """The probe's activations `[sites * modes, length, width]`, from three ways of cutting it into steps."""

    whole: Tensor
    chunked: Tensor
    stepwise: Tensor


def run_probe(runner: ModelRunner, lens: JacobianLens, reference: Reference) -> ProbeRuns:
    """Run the probe whole, in uneven chunks, and a token at a time.

    The last two share their steps, since a step's cost is in reading the weights.
    """
    ids, length, sites = reference.token_ids, len(reference.token_ids), len(lens.blocks)
    (whole,) = activations(runner, sites, ids, [])
    chunks, steps = [1, 4, length // 2, length - 3], [1, 2, 3, *range(length - _STEPS, length)]
    return ProbeRuns(whole, *activations(runner, sites, ids, chunks, steps))


def decoder_parity(runs: ProbeRuns, lens: JacobianLens, reference: Reference, tolerance: float) -> list[Check]:
    """Check the residuals against PyTorch's, the three runs against each other, and J's orientation."""
    projections, residuals = runs.whole[0::2], runs.whole[1::2]
    error = relative_error(residuals, reference.stored[lens.blocks])
    splits = {
        "chunked": relative_error(runs.chunked, runs.whole),
        "stepwise": relative_error(runs.stepwise, runs.whole),
    }
    return [
        check("residual_parity", tolerance, {"relative_error": error}, tokens=len(reference.token_ids)),
        check("whole_chunked_stepwise", tolerance, splits),
        _orientation(lens, residuals, projections),
    ]


def other_decoder_parity(
    name: str, runner: ModelRunner, lens: JacobianLens, reference: Reference, tolerance: float
) -> Check:
    """Check a decoder that the CPU does not serve with, by one run in chunks and then in steps."""
    length = len(reference.token_ids)
    (found,) = activations(runner, len(lens.blocks), reference.token_ids, [4, length - 2, length - 1])
    error = relative_error(found[1::2], reference.stored[lens.blocks])
    return check(name, tolerance, {"relative_error": error}, tokens=length)


def activations(runner: ModelRunner, sites: int, token_ids: list[int], *cuts: list[int]) -> list[Tensor]:
    """Run the tokens once for each list of cuts, side by side, with a step for each piece between two cuts.

    Each run gives `[sites * modes, length, width]`.
    """
    request = EngineRequest(token_ids=token_ids, columns=tuple(all_columns(sites)), keep_activations=True)
    length = len(token_ids)
    parts: dict[Sequence, list[Tensor]] = {Sequence(request, slots=(slot,)): [] for slot in range(len(cuts))}
    schedules = []
    for sequence, own in zip(parts, cuts, strict=True):
        edges = {*range(0, length, runner.backend.step_sizes.chunk), length, *(cut for cut in own if 0 < cut < length)}
        schedules.append([Chunk(sequence, end - first) for first, end in itertools.pairwise(sorted(edges))])
    for step in itertools.zip_longest(*schedules):
        for sequence, output in run_alone(runner, [chunk for chunk in step if chunk is not None]):
            parts[sequence].append(torch.as_tensor(output.activations))
    for slot in range(len(cuts)):
        runner.backend.decoder.release(slot)
    return [torch.cat(found).transpose(0, 1) for found in parts.values()]


def _orientation(lens: JacobianLens, residuals: Tensor, projections: Tensor) -> Check:
    """Check that the graph multiplies by J and not by its transpose.

    How far off the transpose would be is recorded too, which shows that this check can fail.
    """
    error = transposed = 0.0
    for block, residual, projection in zip(lens.blocks, residuals.double(), projections, strict=True):
        matrix = torch.from_numpy(lens.transports[block]).double()
        expected = torch.from_numpy(lens.project(block, residual.numpy()))
        error = max(error, relative_error(projection, expected))
        transposed = max(transposed, relative_error(expected + residual @ (matrix - matrix.T), expected))
    return check("matrix_orientation", 1e-3, {"relative_error": error}, if_transposed=transposed)


def logit_parity(
    runs: ProbeRuns,
    readout: DenseReadout,
    loaded: LoadedModel,
    lens: JacobianLens,
    reference: Reference,
    tolerance: float,
) -> Check:
    """Check the logits over the whole vocabulary, at every site and in both modes."""
    real = torch.from_numpy(loaded.text.prompter.vocabulary.real)
    # These positions come from steps of one token and from a longer chunk.
    found = runs.stepwise[:, reference.positions].transpose(0, 1).flatten(0, 1)
    ours = torch.from_numpy(readout.logits(HostMemory().upload(found.contiguous().numpy()), np.arange(len(found))))
    theirs = lens_logits(loaded.structure, lens, reference.stored[:, reference.positions], reference.storage.dtype)
    error = deviation(ours[:, real], theirs.flatten(0, 1)[:, real])
    # The head that both sides use was itself found by probing, so it is held against the model's own logits.
    head = loaded.structure.head(reference.residuals[-1, reference.positions])
    errors = {"all_sites": error, "model_logits": deviation(head[:, real], reference.model_logits[:, real])}
    return check("logit_parity", tolerance, errors, rows=len(found))
