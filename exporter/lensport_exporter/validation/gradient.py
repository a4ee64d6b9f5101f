"""Check the fit's backward pass against central differences of the plain model in float64."""

import torch
from torch import Tensor

from lensport_exporter.fit.jacobian import PromptJacobian
from lensport_exporter.model.structure import ModelStructure
from lensport_exporter.validation.check import check
from lensport_exporter.validation.precision import Float64
from lensport_schemas.reports import Check

# A short text and a few rows of J are enough, since every row takes the same path.
_LENGTH = 12
_SKIP = 3
_ROWS = 8
# A wrong rule errs by about its own size. Float32 alone costs pythia-70m 0.002.
_TOLERANCE = 5e-2


def finite_difference(structure: ModelStructure, token_ids: list[int]) -> Check:
    """Check that moving the first block's output by `v` at every valid position moves the last's mean by `J v`."""
    if structure.depth == 1:
        return Check(name="finite_difference", status="skip", measurements={}, tolerance=None)
    ids, rows = token_ids[:_LENGTH], min(_ROWS, structure.width)
    jacobian = PromptJacobian(structure, ids, blocks=[0, structure.depth - 1], skip=_SKIP, batch=rows)
    direction = torch.randn(structure.width, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    ours = jacobian.rows(0, rows)[0].double() @ direction
    step = 1e-6 * float(jacobian.residual_sums[0].abs().mean()) / len(ids)
    shift = torch.zeros(2, len(ids), structure.width, dtype=torch.float64)
    shift[:, _SKIP:-1] = torch.stack([direction, -direction])[:, None] * step

    def nudge(block: int, residual: Tensor) -> Tensor:
        return residual + shift if block == 0 else residual

    with torch.no_grad(), Float64():
        ahead, behind = structure.residuals(torch.tensor([ids, ids]), edit=nudge)[-1][:, _SKIP:-1, :rows].mean(1)
    theirs = (ahead - behind) / (2 * step)
    return check("finite_difference", _TOLERANCE, {"relative_error": float((ours - theirs).norm() / theirs.norm())})
