"""Apply J to a step's residuals, for only the sites and tokens that are read.

A projection is `J (h - source mean) + target mean`, where both means are zero unless the lens is centered. It estimates
the last block's output, and costs `width * width` multiplications for each site and token.
"""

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
    """The sites and tokens of a step that are read through one lens.

    `sites` and `tokens` are ascending. Within a step, no token belongs to two requests.
    """

    lens: int
    sites: Ints
    tokens: Ints


class Projector(Protocol):
    """The part of a backend that applies J."""

    def project(self, activations: StepActivations, requests: Sequence[ProjectionRequest]) -> None:
        """Add these projections to the step's activations."""


@dataclass(frozen=True, slots=True)
class BuiltInProjector:
    """The projector for the portable decoder, which has already applied the first lens to every residual.

    A step that reads through any other lens is projected again from the start, by `further`.
    """

    further: Projector | None

    def project(self, activations: StepActivations, requests: Sequence[ProjectionRequest]) -> None:
        if self.further is not None and any(request.lens for request in requests):
            activations.discard_projections()
            self.further.project(activations, requests)


def transports_of(lens: BundleLens) -> tuple[Floats, Floats, Floats]:
    """Return a lens's tensors as `projection.onnx` takes them, without the last site, whose J is the identity.

    They are the matrices `[sites, out, in]`, the source means `[sites, 1, width]` and the target mean `[width]`.
    """
    file = lens.tensors
    count = len(lens.sites) - 1
    matrices = file.stacked([layout.transport_key(index) for index in range(count + 1)])[:count]
    means = np.zeros((count + 1, 1, matrices.shape[2]), np.float32)
    if layout.TARGET_MEAN_KEY in file.extents:
        means[:, 0] = [*(file[layout.source_mean_key(index)] for index in range(count)), file[layout.TARGET_MEAN_KEY]]
    return matrices, means[:-1], means[-1, 0]


@dataclass(frozen=True, slots=True)
class _Transports:
    """One lens on the device, in the shapes of `transports_of`."""

    sites: Ints
    matrices: Buffer
    source_means: Buffer
    target_mean: Buffer


class GraphProjector:
    """A projector that runs `projection.onnx`.

    That graph takes J as an input, so one session serves every lens, and consecutive sites are a slice of one buffer.
    """

    def __init__(self, memory: Memory, session: Session, lenses: Sequence[BundleLens]) -> None:
        self._session = session
        self._staging = Staging(memory)
        self._lenses = [_upload(memory, lens) for lens in lenses]

    def capture(self, activations: StepActivations) -> None:
        """Capture the projection of all of a step's sites and tokens, through each lens."""
        for lens in self._lenses:
            activations.discard_projections()
            for run in _runs(lens.sites):
                self._session.capture(*self._bindings(activations, lens, run, np.arange(activations.tokens)))

    def project(self, activations: StepActivations, requests: Sequence[ProjectionRequest]) -> None:
        for request in requests:
            lens = self._lenses[request.lens]
            sites = request.sites
            tokens = request.tokens
            if activations.captured and len(requests) == 1 and 2 * len(sites) > len(lens.sites):
                # Most sites are wanted, and one launch of the captured graph is quicker than skipping a few of them.
                sites = lens.sites
                tokens = np.arange(activations.tokens)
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
    """Split ascending sites into consecutive runs: `[0, 1, 2, 5, 6]` gives `[0, 1, 2]` and `[5, 6]`."""
    return np.split(sites, np.flatnonzero(np.diff(sites) > 1) + 1) if len(sites) else []


def _upload(memory: Memory, lens: BundleLens) -> _Transports:
    return _Transports(np.array(lens.sites[:-1], np.int64), *map(memory.upload, transports_of(lens)))
