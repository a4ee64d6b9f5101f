"""Find the tolerances of the checks, by measuring how far rounding alone moves PyTorch's own results.

One fixed tolerance would be too tight for some models and too loose for others. So the model is run again with other
rounding, in float64 and as a 16-bit device would, and each tolerance is a small multiple of the difference.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lensport.errors import LensportError
from lensport_exporter.lenses.transports import JacobianLens
from lensport_exporter.model.loaded import LoadedModel
from lensport_exporter.validation.check import check, rounded
from lensport_exporter.validation.golden import golden_pins, golden_values
from lensport_exporter.validation.reference import Reference, deviation, lens_logits, relative_error
from lensport_schemas.recipe import Precision
from lensport_schemas.reports import Check

# No tolerance is tighter than these, in standard deviations of a row of logits.
_FLOOR = 2e-3
_RMS_FLOOR = 1e-3
# Two roundings of one computation differ by up to twice the noise, and other text may be noisier than the probe.
_MARGIN = 8
# A 16-bit error is the sum of many roundings, so it varies less. A mean over hundreds of logits varies least.
_HALF_MARGIN = 4
_HALF_RMS_MARGIN = 3
# Past this, the replay's tolerance would let through a graph that is slightly wrong.
_MOST_RMS_NOISE = 0.1
_NOTABLE_RMS_NOISE = 0.04
_FLOAT16_MAX = 65504.0


@dataclass(frozen=True, slots=True)
class Tolerances:
    """The largest logit error, a position's root mean square of them, and the residuals' relative error."""

    logits: float
    rms: float
    residuals: float


@dataclass(frozen=True, slots=True)
class Noise:
    """A model's tolerances. `exact` is for float32 arithmetic, and `stored` for all of its dtype's rounding."""

    exact: Tolerances
    stored: Tolerances
    checks: list[Check]
    limitations: list[str]


def measure_noise(loaded: LoadedModel, lens: JacobianLens, reference: Reference, expected: Tensor) -> Noise:
    """Measure each kind of rounding against `expected`, the float32 `lens_logits` at the reference's positions."""
    errors_of = partial(_errors, loaded, lens, reference, expected)
    dtype, quantize = reference.storage.dtype, reference.storage.quantize
    single = errors_of(reference.exact, "float32")
    checks = [_checked("float32_noise", single, "this model is too sensitive to rounding to be validated")]
    exact = _tolerances(single, _MARGIN, _MARGIN, Tolerances(_FLOOR, _RMS_FLOOR, _FLOOR))
    if reference.rounded is None or reference.rounded_alone is None:
        return Noise(exact, exact, checks, [])
    if dtype == "float16" and reference.half_peak > _FLOAT16_MAX:
        raise LensportError("this model's activations overflow float16 in PyTorch; export it as bfloat16 or float32")
    rounded = alone = errors_of(reference.rounded, dtype)
    if loaded.structure.experts:
        alone = errors_of(reference.rounded_alone, dtype)
    # 4-bit weights are widened to the dtype, and computed with as any others are.
    kind, remedy = ("int8", "export it without --quantize") if quantize == "int8" else (dtype, "export it as float32")
    checks.append(_checked(f"{kind}_agreement", alone, remedy, largest_value=reference.half_peak))
    moved = f"Computing in {kind} moves this model's logits by {rounded.rms:.2g} standard deviations on average."
    notes = [moved] if rounded.rms > _NOTABLE_RMS_NOISE else []
    return Noise(exact, _tolerances(rounded, _HALF_MARGIN, _HALF_RMS_MARGIN, exact), checks, notes)


def _errors(
    loaded: LoadedModel, lens: JacobianLens, reference: Reference, expected: Tensor, other: Tensor, dtype: Precision
) -> Tolerances:
    """Measure the residuals `other` `[blocks, length, width]`, read through a head that is rounded to `dtype`."""
    structure, real = loaded.structure, torch.from_numpy(loaded.text.prompter.vocabulary.real)
    pins = golden_pins(loaded, reference)
    largest = rms = 0.0
    found = lens_logits(structure, lens, other[:, reference.positions], dtype)
    for moved, original in zip(found, expected, strict=True):
        largest = max(largest, deviation(moved[:, real], original[:, real]))
        gaps = torch.cat(golden_values(moved, real, pins), 1) - torch.cat(golden_values(original, real, pins), 1)
        scaled = gaps / original[:, real].std(-1, keepdim=True).clamp(min=1e-30)
        rms = max(rms, float(scaled.square().mean().sqrt().nan_to_num(torch.inf, torch.inf)))
    return Tolerances(largest, rms, relative_error(other, reference.residuals))


def _checked(name: str, errors: Tolerances, remedy: str, **context: float) -> Check:
    if errors.rms > _MOST_RMS_NOISE:
        moved = f"moves this model's logits by {errors.rms:.2g} standard deviations on average"
        raise LensportError(f"{name.partition('_')[0]} {moved}, over the limit of {_MOST_RMS_NOISE}; {remedy}")
    measured = {"logit_error": errors.logits, "residual_error": errors.residuals}
    return check(name, _MOST_RMS_NOISE, {"rms_logit_error": errors.rms}, **measured, **context)


def _tolerances(errors: Tolerances, margin: float, rms_margin: float, floor: Tolerances) -> Tolerances:
    return Tolerances(
        logits=rounded(max(floor.logits, margin * errors.logits), 2),
        rms=rounded(max(floor.rms, rms_margin * errors.rms), 2),
        residuals=rounded(max(floor.residuals, margin * errors.residuals), 2),
    )
