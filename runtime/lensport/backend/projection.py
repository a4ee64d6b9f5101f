"""Carry residuals to just before the final norm with J, for only the sites and tokens that are read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from lensport.backend.activations import StepActivations
from lensport.backend.buffers import Buffer, Floats, Ints
from lensport.backend.memory import Memory
from lensport.backend.session import Inputs, Outputs, Session
from lensport.backend.staging import Staging
from lensport.bundle import layout
from lensport.bundle.lenses import BundleLens


@dataclass(frozen=True, slots=True)
class ProjectionRequest:
    """What is read through one lens in a step. `sites` and `tokens` ascend, and no token is another lens's too."""

    lens: int
    sites: Ints
    tokens: Ints


class Projector(Protocol):
    def project(self, activations: StepActivations, requests: Sequence[ProjectionRequest]) -> None:
        """Add these projections to the step's activations."""


@dataclass(frozen=True, slots=True)
class BuiltInProjector:
    """The portable decoder has already projected everything by the first lens. `further` is for a step with others."""

    further: Projector | None

    def project(self, activations: StepActivations, requests: Sequence[ProjectionRequest]) -> None:
        if self.further is not None and any(request.lens for request in requests):
            activations.discard_projections()
            self.further.project(activations, requests)


def transports_of(lens: BundleLens) -> tuple[Floats, Floats, Floats]:
    """A lens as `projection.onnx` takes it, without the last site, whose J is the identity.

    Gives the matrices `[sites, out, in]`, the source means `[sites, 1, width]` and the target mean `[width]`.
    """
    file, count = lens.tensors, len(lens.sites) - 1
    matrices = file.stacked([layout.transport_key(index) for index in range(count + 1)])[:count]
    means = np.zeros((count + 1, 1, matrices.shape[2]), np.float32)
    if layout.TARGET_MEAN_KEY in file.extents:
        means[:, 0] = [*(file[layout.source_mean_key(index)] for index in range(count)), file[layout.TARGET_MEAN_KEY]]
    return matrices, means[:-1], means[-1, 0]


@dataclass(frozen=True, slots=True)
class _Transports:
    sites: Ints
    matrices: Buffer
    source_means: Buffer
    target_mean: Buffer


class GraphProjector:
    """`projection.onnx` takes J as an input, so a run of one lens's sites is a slice of one buffer."""

    def __init__(self, memory: Memory, session: Session, lenses: Sequence[BundleLens]) -> None:
        self._session, self._staging = session, Staging(memory)
        self._lenses = [_upload(memory, lens) for lens in lenses]

    def capture(self, activations: StepActivations) -> None:
        """Capture the projection of all of a step's sites and tokens, through each lens."""
        for lens in self._lenses:
            activations.discard_projections()
            for run in _runs(lens.sites):
                self._session.capture(*self._bindings(activations, lens, run, np.arange(activations.tokens)))

    def project(self, activations: StepActivations, requests: Sequence[ProjectionRequest]) -> None:
        for request in requests:
            lens, sites, tokens = self._lenses[request.lens], request.sites, request.tokens
            if activations.captured and len(requests) == 1 and 2 * len(sites) > len(lens.sites):
                # One launch of the captured shape is worth more than the work that it could skip.
                sites, tokens = lens.sites, np.arange(activations.tokens)
            for run in _runs(sites):
                self._session.run(*self._bindings(activations, lens, run, tokens))

    def _bindings(
        self, activations: StepActivations, lens: _Transports, run: Ints, tokens: Ints
    ) -> tuple[Inputs, Outputs]:
        first = int(np.searchsorted(lens.sites, run[0]))
        inputs = self._staging.upload({"tokens": tokens}) | {
            "residuals": activations.residuals.rows(int(run[0]), len(run)),
            "transports": lens.matrices.rows(first, len(run)),
            "source_means": lens.source_means.rows(first, len(run)),
            "target_mean": lens.target_mean,
        }
        return inputs, {"projections": activations.place_projections(run, tokens)}


def _runs(sites: Ints) -> list[Ints]:
    """The stretches of consecutive sites."""
    return np.split(sites, np.flatnonzero(np.diff(sites) > 1) + 1) if len(sites) else []


def _upload(memory: Memory, lens: BundleLens) -> _Transports:
    return _Transports(np.array(lens.sites[:-1], np.int64), *map(memory.upload, transports_of(lens)))
