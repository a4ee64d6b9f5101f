"""What PyTorch computes on a probe text: the independent side of every comparison."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lensport.errors import LensportError
from lensport_exporter.lenses.transports import JacobianLens
from lensport_exporter.model.loaded import LoadedModel
from lensport_exporter.model.structure import ModelStructure
from lensport_exporter.validation.precision import Float64, as_stored
from lensport_schemas.recipe import Precision

_PROBE = (
    "The lighthouse keeper counted 1,247 ships that winter, and wrote each name in a green ledger. "
    "def area(r): return 3.14 * r ** 2\nLe phare est éteint depuis mardi; nobody in the harbour could say why."
)
GOLDEN_LENGTH = 32
_LONGEST_WINDOW_RUN = 1024


@dataclass(frozen=True, slots=True)
class Reference:
    """`residuals` are `[blocks, length, width]`, and `stored` are those from weights rounded to `dtype`.

    The others are at `positions` only. `half` has a GPU's roundings too, and is None for a float32 bundle.
    `half_peak` is the largest size of any 16-bit value.
    """

    dtype: Precision
    token_ids: list[int]
    positions: list[int]
    residuals: Tensor
    stored: Tensor
    model_logits: Tensor
    exact: Tensor
    half: Tensor | None
    half_peak: float


@torch.no_grad()
def run_reference(loaded: LoadedModel, dtype: Precision) -> Reference:
    structure, token_ids = loaded.structure, probe_ids(loaded)
    ids, end = torch.tensor([token_ids]), min(GOLDEN_LENGTH, len(token_ids))
    positions = sorted({0, min(5, end - 1), min(7, end - 1), end // 2, end - 1, len(token_ids) - 1})
    residuals = torch.cat(structure.residuals(ids))
    if not residuals.isfinite().all():
        raise LensportError("this model's residuals are not finite in PyTorch")
    logits = structure.model(input_ids=ids, use_cache=False).logits[0, positions, : len(structure.head.weight)]
    with Float64():
        exact = torch.cat(structure.residuals(ids))[:, positions]
    stored, half, peaks = residuals, None, [0.0]
    if dtype != "float32":
        with as_stored(structure, dtype, activations=False):
            stored = torch.cat(structure.residuals(ids))
        with as_stored(structure, dtype, activations=True) as peaks:
            half = torch.cat(structure.residuals(ids))[:, positions]
        peaks.append(float(torch.stack(torch.aminmax(structure.head.weight)).abs().max()))
    return Reference(dtype, token_ids, positions, residuals, stored, logits, exact, half, max(peaks))


def probe_ids(loaded: LoadedModel) -> list[int]:
    """Long enough to pass the smallest sliding window, unless that would take too long."""
    structure, vocabulary = loaded.structure, loaded.text.prompter.vocabulary
    windows = [layer.window for layer in structure.attention if layer.window and layer.window <= _LONGEST_WINDOW_RUN]
    length = min(structure.context, max(41, min(windows, default=0) + 17))
    ids = [i for i in loaded.text.prompter.prompt_ids(_PROBE) if vocabulary.is_real(i)]
    if len(set(ids)) < 8:
        ids = np.random.default_rng(0).choice(np.flatnonzero(vocabulary.real), length).tolist()
    return (ids * length)[:length]


def lens_logits(
    structure: ModelStructure, lens: JacobianLens, residuals: Tensor, dtype: Precision = "float32"
) -> Tensor:
    """From one position's `[blocks, width]` to `[sites * modes, vocabulary]`, the Jacobian lens first."""
    rows = []
    for block in lens.blocks:
        last = block == structure.depth - 1
        projected = residuals[block] if last else torch.from_numpy(lens.project(block, residuals[block].numpy()))
        rows += [projected, residuals[block]]
    return structure.head(torch.stack(rows), getattr(torch, dtype))


def deviation(ours: Tensor, theirs: Tensor) -> float:
    """The largest error in any row, over that row's standard deviation. Infinite if anything is not finite."""
    error = (ours - theirs).abs().amax(-1) / theirs.std(-1).clamp(min=1e-30)
    return float(error.nan_to_num(torch.inf, torch.inf).max())


def relative_error(ours: Tensor, theirs: Tensor) -> float:
    error = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-30)
    return float(error.nan_to_num(torch.inf, torch.inf).max())
