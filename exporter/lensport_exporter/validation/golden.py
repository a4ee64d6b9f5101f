"""PyTorch's logits at a few positions, kept in the bundle so that any machine can replay them without torch."""

import numpy as np
import torch
from torch import Tensor

from lensport_exporter.model.loaded import LoadedModel
from lensport_exporter.validation.check import rounded
from lensport_exporter.validation.reference import GOLDEN_LENGTH, Reference
from lensport_schemas.reports import GoldenCase, GoldenPosition

_SHORT_LENGTH = 8
_STEPS = 2  # The tokens at the end of a case that count as generated.
_TOP = 3


def golden_cases(loaded: LoadedModel, reference: Reference, expected: Tensor) -> list[GoldenCase]:
    """Make a short case, which a CPU replays as its warm-up, and a longer one for a GPU and for `verify`.

    `expected` has the `lens_logits` at the reference's positions.
    """
    real, pins = torch.from_numpy(loaded.text.prompter.vocabulary.real), golden_pins(loaded, reference)
    positions = []
    for position, logits in zip(reference.positions, expected, strict=True):
        if position >= GOLDEN_LENGTH:
            continue
        top, pinned = golden_values(logits, real, pins)
        spread = [rounded(value, 4) for value in logits[:, real].std(-1).clamp(min=1e-30).tolist()]
        positions.append(
            GoldenPosition(
                position=position,
                spread=spread,
                top_logits=_listed(top),
                pinned_logits=_listed(pinned),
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


def golden_pins(loaded: LoadedModel, reference: Reference) -> list[int]:
    """Choose the tokens to pin: one from the text, and the vocabulary's last, which shows any fault at its edge."""
    return [reference.token_ids[1], int(np.flatnonzero(loaded.text.prompter.vocabulary.real)[-1])]


def golden_values(logits: Tensor, real: Tensor, pins: list[int]) -> tuple[Tensor, Tensor]:
    """Return each row's best logits, and those of its pins."""
    return logits[:, real].topk(min(_TOP, int(real.sum()))).values, logits[:, pins]


def _listed(rows: Tensor) -> list[list[float]]:
    return [[rounded(value, 8) for value in row] for row in rows.tolist()]
