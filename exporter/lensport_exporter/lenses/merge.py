"""Merge lenses that were fitted separately, by averaging them with each weighted by its number of prompts.

An exact Jacobian lens or R-lens is a mean over prompts, so the merged lens is what one fit over all the prompts would
give. That does not hold for J++ or the mean-field methods, and merging those gives a warning.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from lensport.bundle import fingerprints
from lensport.errors import LensportError
from lensport.terminal import note
from lensport_exporter.lenses import convergence
from lensport_exporter.lenses.adopt import is_identity
from lensport_exporter.lenses.stored import StoredLens
from lensport_exporter.lenses.transports import METHOD_NAMES, UNKNOWN_FIT, Centering, JacobianLens
from lensport_schemas.manifest import LensOrigin
from lensport_schemas.recipe import MEAN_FIELD_METHODS
from lensport_schemas.reports import CorpusInfo, FitReport


def merged(lenses: Sequence[StoredLens]) -> JacobianLens:
    """Merge lenses that have the same model and settings, and no prompt in common."""
    _require_alike(lenses)
    _require_other_prompts(lenses)
    first = lenses[0]
    counts = [lens.description.n_prompts or 0 for lens in lenses]
    blocks = sorted(first.transports)
    transports = {block: _mean([lens.transports[block] for lens in lenses], counts) for block in blocks}
    centering = None
    if first.target_mean is not None:
        corpora = [lens.report.corpus for lens in lenses]
        # The residuals' means are over positions, so they are weighted by positions wherever those are known.
        positions = [corpus.valid_positions for corpus in corpora if corpus] if all(corpora) else counts
        means = {block: _mean([lens.source_means[block] for lens in lenses], positions) for block in blocks}
        centering = Centering(means, _mean([m for lens in lenses if (m := lens.target_mean) is not None], positions))
    if first.path.suffix != ".safetensors":
        # The reference's format ends at the block before the last, or with the identity at its target.
        if is_identity(first.transports[blocks[-1]]) or blocks != list(range(len(blocks))):
            raise LensportError(f"{first.path} does not show its model's depth; export it, and merge the bundles")
        transports[len(blocks)] = np.eye(len(transports[0]), dtype=np.float32)
    if first.description.method == "jpp":
        note("Warning: each J++ lens has clusters and weights of its own, so their mean is not one fit of all prompts")
    if first.description.method in MEAN_FIELD_METHODS:
        note("Warning: the mean of mean-field lenses is not the same as one fit over all their prompts")
    tuned_on = sorted({key for lens in lenses for key in lens.description.tuned_on})
    return JacobianLens(
        transports=transports,
        centering=centering,
        description=replace(first.description, n_prompts=sum(counts), tuned_on=tuned_on),
        report=_report(lenses, counts),
        prompts=[prompt for lens in lenses for prompt in lens.prompts],
        origin=LensOrigin(source="merged", fingerprint=None, model_match="unchecked", notes=[]),
    )


def _settings(lens: StoredLens) -> dict[str, Any]:
    """Return the settings that must be equal in all the lenses, under the names that an error uses for them."""
    description = lens.description
    fitting = lens.report.fitting
    blocks = sorted(lens.transports)
    return {
        "model": description.weights_fingerprint or description.model_name,
        "method": description.method,
        "sites": blocks,
        "width": [list(matrix.shape) for matrix in lens.transports.values()][:1],
        "target block": None if [description.target_block] == blocks[-1:] else description.target_block,
        "BOS": description.add_bos,
        "centering": "none" if lens.target_mean is None else "affine",
        "estimator": lens.report.estimator_kind,
        "--max-seq-len": fitting and fitting.max_seq_len,
        "--skip-first": fitting and fitting.skip_first_positions,
    }


def _require_alike(lenses: Sequence[StoredLens]) -> None:
    expected = _settings(lenses[0])
    for lens in lenses:
        if not lens.description.n_prompts or not lens.transports:
            raise LensportError(f"{lens.path} does not say how many prompts it was fitted on, so it has no weight")
        for name, found in _settings(lens).items():
            if found != expected[name]:
                raise LensportError(
                    f"can't merge: the {name} is {expected[name]} in {lenses[0].path}, but {found} in {lens.path}"
                )


def _require_other_prompts(lenses: Sequence[StoredLens]) -> None:
    """Refuse lenses that share a prompt or are the same file, since those prompts would count twice."""
    holders = Counter(key for lens in lenses for key in {*_used_prompts(lens), fingerprints.of_file(lens.path)})
    if max(holders.values()) > 1:
        raise LensportError("can't merge: these lenses share prompts; give each fit its own corpus, or its own --seed")


def _used_prompts(lens: StoredLens) -> list[str]:
    skipped = {prompt.index for prompt in lens.report.skipped_prompts}
    return [str(prompt.token_ids) for index, prompt in enumerate(lens.prompts) if index not in skipped]


def _mean(tensors: Sequence[Tensor], weights: Sequence[int]) -> np.ndarray:
    total = torch.stack([tensor.double() * weight for tensor, weight in zip(tensors, weights, strict=True)]).sum(0)
    return (total / sum(weights)).float().numpy()


def _report(lenses: Sequence[StoredLens], counts: list[int]) -> FitReport:
    """Combine the lenses' reports. The two halves that it compares are the even-numbered lenses and the odd ones."""
    first = lenses[0]
    sources = [block for block in sorted(first.transports) if not is_identity(first.transports[block])]
    halves = (
        [_mean([lens.transports[block] for lens in lenses[half::2]], counts[half::2]) for half in (0, 1)]
        for block in sources
    )
    agreements = convergence.split_half(sources, halves, [sum(counts[0::2]), sum(counts[1::2])])
    corpora = [lens.report.corpus for lens in lenses if lens.report.corpus]
    if first.report.fitting is None:
        return replace(UNKNOWN_FIT, method=METHOD_NAMES[first.description.method], split_half_convergence=agreements)
    starts = np.cumsum([0, *(len(lens.prompts) for lens in lenses)]).tolist()
    return replace(
        first.report,
        corpus=CorpusInfo(
            source=" + ".join(corpus.source for corpus in corpora),
            fingerprint=fingerprints.of_bytes(
                msgspec.json.encode([p.token_ids for lens in lenses for p in lens.prompts])
            ),
            prompts=starts[-1],
            valid_positions=sum(corpus.valid_positions for corpus in corpora),
        ),
        fitting=replace(first.report.fitting, n_prompts=sum(counts)),
        skipped_prompts=[
            replace(prompt, index=start + prompt.index)
            for lens, start in zip(lenses, starts, strict=False)
            for prompt in lens.report.skipped_prompts
        ],
        split_half_convergence=agreements,
        tuning=None,
    )
