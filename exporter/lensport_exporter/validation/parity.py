"""The graphs' residuals, projections and logits against PyTorch's, on the weights as they are stored."""

import itertools
from collections.abc import Sequence as Listing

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

_STEPS = 12


def decoder_parity(runner: ModelRunner, lens: JacobianLens, reference: Reference, tolerance: float) -> list[Check]:
    length, sites = len(reference.token_ids), len(lens.blocks)
    whole = activations(runner, sites, reference.token_ids, [])
    chunked = activations(runner, sites, reference.token_ids, [1, 4, length // 2, length - 3])
    stepwise = activations(runner, sites, reference.token_ids, [1, 2, 3, *range(length - _STEPS, length)])
    projections, residuals = whole[0::2], whole[1::2]
    error = relative_error(residuals, reference.stored[lens.blocks])
    splits = {"chunked": relative_error(chunked, whole), "stepwise": relative_error(stepwise, whole)}
    return [
        check("residual_parity", tolerance, {"relative_error": error}, tokens=length),
        check("whole_chunked_stepwise", tolerance, splits),
        _orientation(lens, residuals, projections),
    ]


def other_decoder_parity(
    name: str, runner: ModelRunner, lens: JacobianLens, reference: Reference, tolerance: float
) -> Check:
    """One run, in chunks and then in steps, for a decoder that the CPU does not serve with."""
    length = len(reference.token_ids)
    found = activations(runner, len(lens.blocks), reference.token_ids, [4, length - 2, length - 1])
    error = relative_error(found[1::2], reference.stored[lens.blocks])
    return check(name, tolerance, {"relative_error": error}, tokens=length)


def activations(runner: ModelRunner, sites: int, token_ids: list[int], cuts: Listing[int]) -> Tensor:
    """`[sites * modes, length, width]`, from one step for each piece between the cuts."""
    request = EngineRequest(token_ids=token_ids, columns=tuple(all_columns(sites)), keep_activations=True)
    sequence, length, parts = Sequence(request, slots=(0,)), len(token_ids), []
    edges = {*range(0, length, runner.backend.step_sizes.chunk), length, *(cut for cut in cuts if 0 < cut < length)}
    for first, end in itertools.pairwise(sorted(edges)):
        ((_, output),) = run_alone(runner, [Chunk(sequence, end - first)])
        parts.append(torch.as_tensor(output.activations))
    runner.backend.decoder.release(0)
    return torch.cat(parts).transpose(0, 1)


def _orientation(lens: JacobianLens, residuals: Tensor, projections: Tensor) -> Check:
    """Also records how far off the transposed matrices are, which shows that this check can fail."""
    error = transposed = 0.0
    for block, residual, projection in zip(lens.blocks, residuals.double(), projections, strict=True):
        matrix = torch.from_numpy(lens.transports[block]).double()
        expected = torch.from_numpy(lens.project(block, residual.numpy()))
        error = max(error, relative_error(projection, expected))
        transposed = max(transposed, relative_error(expected + residual @ (matrix - matrix.T), expected))
    return check("matrix_orientation", 1e-3, {"relative_error": error}, if_transposed=transposed)


def logit_parity(
    runner: ModelRunner,
    readout: DenseReadout,
    loaded: LoadedModel,
    lens: JacobianLens,
    reference: Reference,
    tolerance: float,
) -> Check:
    """Over the whole vocabulary, at every site and in both modes."""
    real, length = torch.from_numpy(loaded.text.prompter.vocabulary.real), len(reference.token_ids)
    found = activations(runner, len(lens.blocks), reference.token_ids, [length - 2, length - 1])
    error = 0.0
    for position in reference.positions:
        vectors = HostMemory().upload(found[:, position].contiguous().numpy())
        ours = torch.from_numpy(readout.logits(vectors, np.arange(len(found))))
        theirs = lens_logits(loaded.structure, lens, reference.stored[:, position], reference.storage.dtype)
        error = max(error, deviation(ours[:, real], theirs[:, real]))
    # The head that both sides use was itself found by probing, so it is held against the model's own logits.
    head = loaded.structure.head(reference.residuals[-1, reference.positions])
    errors = {"all_sites": error, "model_logits": deviation(head[:, real], reference.model_logits[:, real])}
    return check("logit_parity", tolerance, errors, rows=len(found) * len(reference.positions))
