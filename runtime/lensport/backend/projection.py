"""Carry residuals to just before the final norm with J, for only the sites and tokens that are read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from lensport.backend.buffers import Buffer, Ints
from lensport.backend.decoder import Activations
from lensport.backend.memory import Memory
from lensport.backend.session import Session
from lensport.backend.staging import Staging
from lensport.bundle import layout
from lensport.bundle.lenses import BundleLens


@dataclass(frozen=True, slots=True)
class Wanted:
    """What is read through one lens in a step. `sites` and `tokens` ascend, and no token is another lens's too."""

    lens: int
    sites: Ints
    tokens: Ints


class Projector(Protocol):
    def project(self, activations: Activations, wanted: Sequence[Wanted]) -> Ints:
        """Gives `[all sites, activations.tokens]`: the row of `activations.vectors` that holds each projection.

        Only the wanted entries are meaningful.
        """


@dataclass(frozen=True, slots=True)
class BuiltInProjector:
    """The portable decoder has already projected everything by the first lens. `further` is for a step with others."""

    sites: int
    further: Projector | None

    def project(self, activations: Activations, wanted: Sequence[Wanted]) -> Ints:
        if self.further is not None and any(each.lens for each in wanted):
            return self.further.project(activations, wanted)
        count = self.sites * activations.tokens
        return np.arange(count, 2 * count).reshape(self.sites, -1)


@dataclass(frozen=True, slots=True)
class _Transports:
    sites: Ints  # all of the lens's but the last
    matrices: Buffer  # [sites, out, in]
    source_means: Buffer  # [sites, 1, width]
    target_mean: Buffer  # [width]


class GraphProjector:
    """`projection.onnx` takes J as an input, so a run of one lens's sites is a slice of one buffer."""

    def __init__(self, memory: Memory, session: Session, lenses: Sequence[BundleLens]) -> None:
        self._session, self._sites, self._staging = session, len(lenses[0].sites), Staging(memory)
        self._lenses = [_upload(memory, lens) for lens in lenses]

    def project(self, activations: Activations, wanted: Sequence[Wanted]) -> Ints:
        vectors, width = activations.vectors, activations.vectors.shape[1]
        residuals = vectors.reshaped(self._sites, activations.tokens, width)
        rows, first = np.zeros((self._sites, activations.tokens), np.int64), self._sites * activations.tokens
        replay = activations.replayed and len(wanted) == 1
        for each in wanted:
            lens, sites, tokens = self._lenses[each.lens], each.sites, each.tokens
            if replay:
                # One launch of a shape that repeats is worth more than the work that it could skip.
                sites = lens.sites[(sites[0] <= lens.sites) & (lens.sites <= sites[-1])]
                tokens = np.arange(activations.tokens)
            chosen = self._staging.upload({"tokens": tokens})
            for run in np.split(sites, np.flatnonzero(np.diff(sites) > 1) + 1):
                count, own = len(run) * len(tokens), int(np.searchsorted(lens.sites, run[0]))
                inputs = chosen | {
                    "residuals": residuals.rows(int(run[0]), len(run)),
                    "transports": lens.matrices.rows(own, len(run)),
                    "source_means": lens.source_means.rows(own, len(run)),
                    "target_mean": lens.target_mean,
                }
                output = vectors.rows(first, count).reshaped(len(run), len(tokens), width)
                self._session.run(inputs, {"projections": output}, replay=replay)
                rows[run[:, None], tokens] = np.arange(first, first + count).reshape(len(run), -1)
                first += count
        return rows


def _upload(memory: Memory, lens: BundleLens) -> _Transports:
    file, count = lens.tensors, len(lens.sites) - 1
    matrices = file.stacked([layout.transport_key(index) for index in range(count + 1)])[:count]
    means = np.zeros((count + 1, 1, matrices.shape[2]), np.float32)
    if layout.TARGET_MEAN_KEY in file.extents:
        means[:, 0] = [*(file[layout.source_mean_key(index)] for index in range(count)), file[layout.TARGET_MEAN_KEY]]
    buffers = (memory.upload(array) for array in (matrices, means[:-1], means[-1, 0]))
    return _Transports(np.array(lens.sites[:-1], np.int64), *buffers)
