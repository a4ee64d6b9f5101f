"""A lens in memory, and the three files that hold it in a lens folder or a bundle."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from lensport.bundle import layout
from lensport.bundle.tensors import write_tensors
from lensport_exporter import atomic
from lensport_schemas.manifest import LensMethod, LensOrigin
from lensport_schemas.reports import FitReport

Floats = NDArray[np.float32]
CHECKPOINT = "checkpoint.safetensors"
# The protocol's manifest and reports use these names for the methods.
METHOD_NAMES: dict[LensMethod, str] = {
    "jacobian": "average-input-output-jacobian",
    "relevance": "average-relevance-jacobian",
    "jpp": "weighted-expert-relevance-jacobians",
    "mean-field": "mean-field-approximation-of-average-input-output-jacobian",
    "mean-field-relevance": "mean-field-approximation-of-average-relevance-jacobian",
    "tuned": "tuned-affine-translators",
}
UNKNOWN_FIT = FitReport(estimator_kind=None, corpus=None, fitting=None, skipped_prompts=[], split_half_convergence=None)


@dataclass(frozen=True, slots=True)
class Centering:
    """The means `[width]` of a centered lens, whose projection is `J (h - source mean) + target mean`."""

    source_means: dict[int, Floats]  # by block
    target_mean: Floats


@dataclass(frozen=True, slots=True)
class FitPrompt:
    """One prompt that a lens was fitted on."""

    text: str
    token_ids: list[int]


class Description(msgspec.Struct, frozen=True, kw_only=True):
    """What is known about how a lens was made.

    A `target_block` of None means the last block, and a negative one counts from the end. `tuned_on` has the keys of
    the evaluation items that J++ was tuned on.
    """

    method: LensMethod = "jacobian"
    target_block: int | None = None
    n_prompts: int | None = None
    add_bos: bool | None = None
    model_name: str | None = None
    weights_fingerprint: str | None = None
    tuned_on: list[str] = []


class Header(msgspec.Struct, frozen=True):
    """The metadata of `transports.safetensors`, whose tensors are numbered by their place in `blocks`."""

    blocks: list[int]
    description: Description


@dataclass(frozen=True, slots=True)
class JacobianLens:
    """A lens of any method, ready to be written for its model.

    `transports` maps each block to its J `[out, in]`, in ascending order. The last block's J is the identity.
    """

    transports: dict[int, Floats]
    centering: Centering | None
    description: Description
    report: FitReport
    prompts: list[FitPrompt]
    origin: LensOrigin

    @property
    def blocks(self) -> list[int]:
        return list(self.transports)

    def project(self, block: int, residual: NDArray[Any]) -> NDArray[Any]:
        """Carry block outputs `[..., width]` to just before the final norm. Row i of J is output dimension i."""
        if self.centering is None:
            return np.asarray(residual @ self.transports[block].T)
        centered = residual - self.centering.source_means[block]
        return np.asarray(self.centering.target_mean + centered @ self.transports[block].T)


def last_site_only(depth: int, width: int) -> JacobianLens:
    """Return a lens that reads only the last block. It needs no fit, so an export can be proved before its fit."""
    origin = LensOrigin(source="none", fingerprint=None, model_match="fingerprint", notes=[])
    return JacobianLens(
        transports={depth - 1: np.eye(width, dtype=np.float32)},
        centering=None,
        description=Description(),
        report=UNKNOWN_FIT,
        prompts=[],
        origin=origin,
    )


def write_lens(folder: Path, lens: JacobianLens) -> None:
    """Write a lens's matrices, prompts and report. The report goes last, since it marks a fit as finished."""
    tensors = {layout.transport_key(i): matrix for i, matrix in enumerate(lens.transports.values())}
    if lens.centering is not None:
        tensors |= {layout.source_mean_key(i): lens.centering.source_means[b] for i, b in enumerate(lens.blocks)}
        tensors[layout.TARGET_MEAN_KEY] = lens.centering.target_mean
    with atomic.replacing(folder / layout.TRANSPORTS) as file:
        write_tensors(file, tensors, msgspec.json.encode(Header(lens.blocks, lens.description)).decode())
    with atomic.replacing(folder / layout.FIT_PROMPTS) as file:
        for prompt in lens.prompts:
            file.write(json.dumps({"text": prompt.text, "token_ids": prompt.token_ids}).encode() + b"\n")
    atomic.write_json(folder / layout.FIT_REPORT, lens.report)
