"""How far quantizing moved the readouts from the original model's. It is measured and reported, with no limit."""

import torch

from lensport_exporter.lenses.transports import JacobianLens
from lensport_exporter.model.loaded import LoadedModel
from lensport_exporter.validation.check import rounded
from lensport_exporter.validation.reference import Reference, lens_logits
from lensport_schemas.reports import Check

_TOP = 10
_MOST_POSITIONS = 40
_POSITIONS_AT_ONCE = 4


def quantization_shift(loaded: LoadedModel, lens: JacobianLens, reference: Reference) -> tuple[Check, str]:
    """Measure the shift over the probe's positions, at every site and in both modes, and put it in a sentence."""
    real, errors, same, shared = torch.from_numpy(loaded.text.prompter.vocabulary.real), [], [], []
    for positions in torch.arange(min(_MOST_POSITIONS, len(reference.token_ids))).split(_POSITIONS_AT_ONCE):
        ours, theirs = (
            lens_logits(loaded.structure, lens, each[:, positions]).flatten(0, 1)[:, real]
            for each in (reference.residuals, reference.original)
        )
        errors.append((ours - theirs).std(-1) / theirs.std(-1).clamp(min=1e-30))
        first, second = (logits.topk(min(_TOP, logits.shape[1])).indices for logits in (ours, theirs))
        same.append(first[:, 0] == second[:, 0])
        shared.append((first[:, :, None] == second[:, None]).any(-1))
    found = {"rms_logit_shift": errors, "top_1_agreement": same, "top_10_overlap": shared}
    measured = {name: rounded(float(torch.cat(values).float().mean()), 3) for name, values in found.items()}
    sentence = (
        f"With {reference.storage.quantize} weights, {measured['top_1_agreement']:.0%} of the probe's readouts keep "
        f"the original model's top token, and logits move by {measured['rms_logit_shift']:.2g} standard deviations."
    )
    return Check(name="quantization_shift", status="pass", measurements=measured, tolerance=None), sentence
