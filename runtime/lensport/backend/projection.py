"""Carry residuals to just before the final norm with J, for only the sites and tokens that are read."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from lensport.backend.buffers import Buffer, Ints
from lensport.backend.decoder import Activations
from lensport.backend.memory import Memory
from lensport.backend.session import Session
from lensport.backend.staging import Staging
from lensport.bundle import layout
from lensport.bundle.tensors import TensorFile


class Projector(Protocol):
    def project(self, activations: Activations, sites: Ints, tokens: Ints) -> Ints:
        """Gives `[all sites, activations.tokens]`: the row of `activations.vectors` that holds each projection.

        Only the entries of `sites` and `tokens`, which ascend, are meaningful.
        """


@dataclass(frozen=True, slots=True)
class BuiltInProjector:
    """The portable decoder has already projected everything."""

    sites: int

    def project(self, activations: Activations, sites: Ints, tokens: Ints) -> Ints:
        count = self.sites * activations.tokens
        return np.arange(count, 2 * count).reshape(self.sites, -1)


@dataclass(frozen=True, slots=True)
class _Transports:
    matrices: Buffer  # [sites but the last, out, in]
    source_means: Buffer  # [sites but the last, 1, width]
    target_mean: Buffer  # [width]


class GraphProjector:
    """`projection.onnx` takes J as an input, so a run of sites is a slice of one buffer."""

    def __init__(self, memory: Memory, session: Session, file: TensorFile, sites: int) -> None:
        self._session, self._sites, self._staging = session, sites, Staging(memory)
        self._transports = _upload(memory, file, sites - 1)

    def project(self, activations: Activations, sites: Ints, tokens: Ints) -> Ints:
        vectors, width = activations.vectors, activations.vectors.shape[1]
        if activations.replayed:
            # One launch of a shape that repeats is worth more than the work that it could skip.
            tokens, runs = np.arange(activations.tokens), [range(sites[0], sites[-1] + 1)]
        else:
            runs = [range(run[0], run[-1] + 1) for run in np.split(sites, np.flatnonzero(np.diff(sites) > 1) + 1)]
        residuals = vectors.reshaped(self._sites, activations.tokens, width)
        chosen, lens = self._staging.upload({"tokens": tokens}), self._transports
        rows, first = np.zeros((self._sites, activations.tokens), np.int64), self._sites * activations.tokens
        for run in runs:
            count = len(run) * len(tokens)
            inputs = chosen | {
                "residuals": residuals.rows(run.start, len(run)),
                "transports": lens.matrices.rows(run.start, len(run)),
                "source_means": lens.source_means.rows(run.start, len(run)),
                "target_mean": lens.target_mean,
            }
            output = vectors.rows(first, count).reshaped(len(run), len(tokens), width)
            self._session.run(inputs, {"projections": output}, replay=activations.replayed)
            rows[run.start : run.stop, tokens] = np.arange(first, first + count).reshape(len(run), -1)
            first += count
        return rows


def _upload(memory: Memory, file: TensorFile, sites: int) -> _Transports:
    matrices = file.stacked([layout.transport_key(site) for site in range(sites + 1)])[:sites]
    means = np.zeros((sites + 1, 1, matrices.shape[2]), np.float32)
    if layout.TARGET_MEAN_KEY in file.extents:
        means[:, 0] = [*(file[layout.source_mean_key(site)] for site in range(sites)), file[layout.TARGET_MEAN_KEY]]
    return _Transports(memory.upload(matrices), memory.upload(means[:-1]), memory.upload(means[-1, 0]))
