"""The graphs' residuals, projections and logits against PyTorch's, with a tolerance that is itself measured."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lensport.backend.growing_cache import Seat
from lensport.backend.loading import Graphs
from lensport.backend.readout import Query
from lensport.errors import LensportError
from lensport.service.replay import all_lenses
from lensport_exporter.lenses.transports import JacobianLens
from lensport_exporter.model.loaded import LoadedModel
from lensport_exporter.validation.check import check, rounded
from lensport_exporter.validation.reference import Reference, deviation, lens_logits
from lensport_schemas.reports import Check

_FLOOR, _LOOSEST = 2e-3, 1.0
# Two roundings of one computation differ by up to twice the noise, and other text may be noisier than the probe.
_MARGIN = 8
_MOST_NOISE = 0.4
_HALF_MAX = 65504.0
_STEPS = 12


@dataclass(frozen=True, slots=True)
class Parity:
    tolerance: float
    checks: list[Check]


@dataclass(frozen=True, slots=True)
class _Noise:
    logit_tolerance: float
    residual_tolerance: float
    checks: list[Check]


def measure_parity(graphs: Graphs, loaded: LoadedModel, lens: JacobianLens, reference: Reference) -> Parity:
    noise = _noise(loaded, lens, reference)
    tolerance, length = noise.logit_tolerance, len(reference.token_ids)
    whole = _decode(graphs, reference.token_ids, [])
    chunked = _decode(graphs, reference.token_ids, [1, 4, length // 2, length - 3])
    stepwise = _decode(graphs, reference.token_ids, [1, 2, 3, *range(length - _STEPS, length)])
    residuals, projections = whole.chunk(2)
    residual_error = _relative(residuals, reference.residuals[lens.blocks])
    splits = {"chunked": _relative(chunked, whole), "stepwise": _relative(stepwise, whole)}
    checks = [
        *noise.checks,
        check("residual_parity", noise.residual_tolerance, {"relative_error": residual_error}, tokens=length),
        check("whole_chunked_stepwise", noise.residual_tolerance, splits),
        _orientation(lens, residuals, projections),
        _logit_parity(graphs, loaded, lens, reference, stepwise, tolerance),
    ]
    return Parity(tolerance, checks)


def _noise(loaded: LoadedModel, lens: JacobianLens, reference: Reference) -> _Noise:
    """How far rounding alone moves PyTorch's own results: float32 against float64, and float16 against float32."""
    structure, real = loaded.structure, torch.from_numpy(loaded.text.prompter.vocabulary.real)
    single = reference.residuals[:, reference.positions]

    def logit_error(other: Tensor) -> float:
        pairs = zip(single.unbind(1), other.unbind(1), strict=True)
        return max(deviation(*(lens_logits(structure, lens, x)[:, real] for x in pair)) for pair in pairs)

    logits, residuals = logit_error(reference.exact), _relative(single, reference.exact)
    checks = [check("float32_noise", _MOST_NOISE, {"logit_error": logits}, residual_error=residuals)]
    if reference.half is not None:
        if reference.half_peak > _HALF_MAX:
            raise LensportError("this model's activations overflow float16 in PyTorch; export it as float32")
        if (half := logit_error(reference.half)) > _MOST_NOISE:
            raise LensportError(
                f"float16 moves this model's logits by {half:.2g} standard deviations; export it as float32"
            )
        checks.append(check("float16_agreement", _MOST_NOISE, {"logit_error": half}, largest_value=reference.half_peak))
        logits, residuals = max(logits, half), max(residuals, _relative(reference.half, single))
    return _Noise(_tolerance(logits), _tolerance(residuals), checks)


def _tolerance(noise: float) -> float:
    return rounded(min(max(_FLOOR, _MARGIN * noise), _LOOSEST), 2)


def _decode(graphs: Graphs, token_ids: list[int], cuts: Sequence[int]) -> Tensor:
    """`[2 * sites, length, width]`, from one decoder run for each piece between the cuts."""
    seat, parts = Seat(1, len(token_ids)), []
    for first, end in itertools.pairwise(sorted({0, len(token_ids), *(c for c in cuts if 0 < c < len(token_ids))})):
        cache, ids = graphs.caches.gather([seat], end), np.array([token_ids[first:end]], np.int64)
        states = graphs.decoder.run(cache, ids, np.arange(first, end, dtype=np.int64)[None], [()], project=True)
        parts.append(torch.from_numpy(states.buffer.to_host()[:, 0]))
    return torch.cat(parts, 1)


def _orientation(lens: JacobianLens, residuals: Tensor, projections: Tensor) -> Check:
    """Also records how far off the transposed matrices are, which shows that this check can fail."""
    error = transposed = 0.0
    for block, residual, projection in zip(lens.blocks, residuals.double(), projections, strict=True):
        matrix = torch.from_numpy(lens.transports[block]).double()
        expected = torch.from_numpy(lens.project(block, residual.numpy()))
        error = max(error, _relative(projection, expected))
        transposed = max(transposed, _relative(expected + residual @ (matrix - matrix.T), expected))
    return check("matrix_orientation", 1e-3, {"relative_error": error}, if_transposed=transposed)


def _logit_parity(
    graphs: Graphs, loaded: LoadedModel, lens: JacobianLens, reference: Reference, states: Tensor, tolerance: float
) -> Check:
    """Over the whole vocabulary. The last site is held against the model's own logits too."""
    real, rows = (
        torch.from_numpy(loaded.text.prompter.vocabulary.real),
        np.array(all_lenses(len(lens.blocks)), np.int64),
    )
    at_sites = at_head = 0.0
    for index, position in enumerate(reference.positions):
        buffer = graphs.device.upload(states[:, position].contiguous().numpy())
        (reading,) = graphs.readout.read(buffer, [Query(rows, 1, whole=True)])
        ours = torch.as_tensor(reading.whole)[:, real]
        theirs = lens_logits(loaded.structure, lens, reference.residuals[:, position])[:, real]
        at_sites = max(at_sites, deviation(ours, theirs))
        at_head = max(at_head, deviation(ours[-1], reference.model_logits[index, real]))
    errors = {"all_sites": at_sites, "model_logits": at_head}
    return check("logit_parity", tolerance, errors, rows=len(rows) * len(reference.positions))


def _relative(ours: Tensor, theirs: Tensor) -> float:
    error = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-30)
    return float(error.nan_to_num(torch.inf, torch.inf).max())
