"""What PyTorch computes on a probe text: the independent side of every comparison."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lensport.errors import LensportError
from lensport_exporter import overrides
from lensport_exporter.layers.quantization import Storage
from lensport_exporter.layers.widening import as_held
from lensport_exporter.lenses.transports import JacobianLens
from lensport_exporter.model.loaded import LoadedModel
from lensport_exporter.model.structure import ModelStructure
from lensport_exporter.validation.precision import Float64, as_stored
from lensport_exporter.validation.routing import Route, routed, without_near_ties
from lensport_schemas.recipe import Precision

_PROBE = (
    "The lighthouse keeper counted 1,247 ships that winter, and wrote each name in a green ledger. "
    "def area(r): return 3.14 * r ** 2\nLe phare est éteint depuis mardi; nobody in the harbour could say why."
)
GOLDEN_LENGTH = 32
_LONGEST_WINDOW_RUN = 1024
# These leave room for the last tokens, which are run one at a time, to lie past the golden text and past a window.
_SHORTEST_PROBE = 41
_PAST_THE_WINDOW = 17
_FEWEST_DISTINCT_TOKENS = 8


@dataclass(frozen=True, slots=True)
class Reference:
    """The model's residuals `[blocks, length, width]` on the probe text, under several kinds of rounding.

    Attributes:
        positions: The positions at which logits are compared.
        residuals: In float32, with quantized weights if the bundle has them.
        stored: With all the weights rounded as the bundle stores them.
        exact: As `residuals`, but computed in float64.
        original: With no weight changed.
        rounded: As `stored`, and with all that a device rounds as it computes. None if it rounds nothing.
        rounded_alone: As `rounded`, but with every token keeping its experts.
        half_peak: The largest magnitude of any 16-bit value.
    """

    storage: Storage
    token_ids: list[int]
    positions: list[int]
    residuals: Tensor
    stored: Tensor
    exact: Tensor
    original: Tensor
    rounded: Tensor | None
    rounded_alone: Tensor | None
    model_logits: Tensor  # [positions, vocabulary]
    half_peak: float


@torch.no_grad()
def run_reference(loaded: LoadedModel, storage: Storage) -> Reference:
    """Run the model on the probe text, once for each kind of rounding."""
    structure, token_ids = loaded.structure, probe_ids(loaded)

    def quantized() -> AbstractContextManager[object]:
        return as_stored(structure, storage, floats=False) if storage.quantize else nullcontext()

    def run(*changes: AbstractContextManager[object]) -> Tensor:
        with ExitStack() as stack:
            for change in changes:
                stack.enter_context(change)
            return torch.cat(structure.residuals(torch.tensor([token_ids])))

    if rounds := storage.dtype != "float32" or storage.quantize == "int8":
        with quantized():
            token_ids = without_near_ties(structure, token_ids, np.flatnonzero(loaded.text.prompter.vocabulary.real))
    end = min(GOLDEN_LENGTH, len(token_ids))
    # The first token, the ends of the short golden case's prompt and steps, two of the long case's, and the last token.
    positions = sorted({0, min(5, end - 1), min(7, end - 1), end // 2, end - 1, len(token_ids) - 1})
    routes: dict[torch.nn.Module, Route] = {}
    with quantized(), routed(structure, routes), overrides.taps(structure.blocks) as outputs:
        logits = structure.model(input_ids=torch.tensor([token_ids]), use_cache=False).logits
    residuals = torch.cat(outputs)
    if not residuals.isfinite().all():
        raise LensportError("this model's residuals are not finite in PyTorch")
    rounded = alone = None
    peaks = [0.0]
    if rounds:
        with as_stored(structure, storage, activations=True) as peaks:
            rounded = run()
            alone = run(routed(structure, routes)) if structure.experts else rounded
        peaks.append(float(torch.stack(torch.aminmax(as_held(structure.head.weight))).abs().max()))
    return Reference(
        storage=storage,
        token_ids=token_ids,
        positions=positions,
        residuals=residuals,
        stored=residuals if storage.dtype == "float32" else run(as_stored(structure, storage)),
        exact=run(quantized(), Float64()),
        original=run() if storage.quantize else residuals,
        rounded=rounded,
        rounded_alone=alone,
        model_logits=logits[0, positions, : len(structure.head.weight)],
        half_peak=max(peaks),
    )


def probe_ids(loaded: LoadedModel) -> list[int]:
    """Tokenize the probe text, and repeat it past the smallest sliding window, unless that would take too long."""
    structure, vocabulary = loaded.structure, loaded.text.prompter.vocabulary
    windows = [layer.window for layer in structure.attention if layer.window and layer.window <= _LONGEST_WINDOW_RUN]
    length = min(structure.context, max(_SHORTEST_PROBE, min(windows, default=0) + _PAST_THE_WINDOW))
    ids = [i for i in loaded.text.prompter.prompt_ids(_PROBE) if vocabulary.is_real(i)]
    # A tokenizer for another script may know almost none of the text.
    if len(set(ids)) < _FEWEST_DISTINCT_TOKENS:
        ids = np.random.default_rng(0).choice(np.flatnonzero(vocabulary.real), length).tolist()
    return (ids * length)[:length]


def lens_logits(
    structure: ModelStructure, lens: JacobianLens, residuals: Tensor, dtype: Precision = "float32"
) -> Tensor:
    """Read `residuals` `[blocks, positions, width]` as `[positions, sites * modes, vocabulary]`, Jacobian lens first.

    The positions are read together because converting the unembedding costs more than one position's products.
    """
    rows = []
    for block in lens.blocks:
        last = block == structure.depth - 1
        projected = residuals[block] if last else torch.from_numpy(lens.project(block, residuals[block].numpy()))
        rows += [projected, residuals[block]]
    return structure.head(torch.stack(rows, 1), getattr(torch, dtype))


def deviation(ours: Tensor, theirs: Tensor) -> float:
    """Return the largest error in any row, over that row's standard deviation. A NaN counts as infinite."""
    error = (ours - theirs).abs().amax(-1) / theirs.std(-1).clamp(min=1e-30)
    return float(error.nan_to_num(torch.inf, torch.inf).max())


def relative_error(ours: Tensor, theirs: Tensor) -> float:
    error = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-30)
    return float(error.nan_to_num(torch.inf, torch.inf).max())
