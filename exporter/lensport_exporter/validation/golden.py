"""PyTorch's logits at a few positions, kept in the bundle so that any machine can replay them without torch."""

import numpy as np
import torch
from torch import Tensor

from lensport_exporter.lenses.transports import JacobianLens
from lensport_exporter.model.loaded import LoadedModel
from lensport_exporter.validation.check import rounded
from lensport_exporter.validation.reference import GOLDEN_LENGTH, Reference, lens_logits
from lensport_schemas.reports import GoldenCase, GoldenPosition

_SHORT_LENGTH, _STEPS, _TOP = 8, 2, 3


def golden_cases(loaded: LoadedModel, lens: JacobianLens, reference: Reference) -> list[GoldenCase]:
    """A short case, which `serve` replays as its warm-up, and a longer one for `verify`."""
    real = np.flatnonzero(loaded.text.prompter.vocabulary.real)
    pins = [reference.token_ids[1], int(real[-1])]
    positions = []
    for position in (p for p in reference.positions if p < GOLDEN_LENGTH):
        logits = lens_logits(loaded.structure, lens, reference.residuals[:, position])
        shown = logits[:, torch.from_numpy(real)]
        top = shown.topk(min(_TOP, len(real))).values
        spread = [rounded(value, 4) for value in shown.std(-1).clamp(min=1e-30).tolist()]
        positions.append(
            GoldenPosition(
                position=position,
                spread=spread,
                top_logits=_listed(top),
                pinned_logits=_listed(logits[:, pins]),
            )
        )
    return [
        GoldenCase(
            token_ids=ids,
            prompt_length=len(ids) - _STEPS,
            pinned_token_ids=pins,
            positions=[golden for golden in positions if golden.position < len(ids)],
        )
        for ids in (reference.token_ids[:_SHORT_LENGTH], reference.token_ids[:GOLDEN_LENGTH])
    ]


def _listed(rows: Tensor) -> list[list[float]]:
    return [[rounded(value, 8) for value in row] for row in rows.tolist()]
