"""WebGPU's readout and projection, in float32. The rows that are read go to the device, and only results come back."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lensport.backend.activations import StepActivations
from lensport.backend.buffers import Buffer, Ints, equal_parts
from lensport.backend.memory import host_view
from lensport.backend.opaque import DeviceTensor, OpaqueSession, Upload
from lensport.backend.projection import ProjectionRequest, transports_of
from lensport.backend.readouts.readout import JointQuery, Query, Reading, ScreenCounts, concatenated, read_in_groups
from lensport.bundle.lenses import BundleLens

# WebGPU promises no more than 128 MiB for one binding of a buffer.
_LARGEST_BINDING = 2**27
# A logit takes 4 bytes.
_MOST_LOGITS = _LARGEST_BINDING // 4
_OUTPUTS = ("top_ids", "top_logits", "pinned_logits", "pinned_ranks", "log_normalizers", "sample_logits")


class OpaqueReadout:
    """The `Readout` for WebGPU, which is one dense product on the device.

    Sampling is done on the host, from one row of logits, so a seed gives the same noise as on the CPU.
    """

    def __init__(self, session: OpaqueSession, vocabulary: int) -> None:
        self.counts = ScreenCounts()
        self._session = session
        self._vocabulary = vocabulary

    def read(self, vectors: Buffer, queries: Sequence[Query]) -> list[Reading]:
        return read_in_groups(queries, lambda query: query.pin_class, lambda _, group: self._read_group(vectors, group))

    def _read_group(self, vectors: Buffer, queries: Sequence[Query]) -> Reading:
        joint = JointQuery.of(queries)
        count, pins = joint.pinned_ids.shape
        parts = equal_parts(count, max(1, _MOST_LOGITS // (max(1, pins) * self._vocabulary)))
        return concatenated([self._read_part(vectors, joint.subset(np.arange(count)[part])) for part in parts])

    def _read_part(self, vectors: Buffer, joint: JointQuery) -> Reading:
        count, pins = joint.pinned_ids.shape
        # The graph takes at least one pin and one top token.
        inputs = {
            "states": host_view(vectors)[joint.rows],
            "top_k": np.array([min(max(1, joint.top_k), self._vocabulary)], np.int64),
            "words_only": joint.words_only,
            "pinned_ids": joint.pinned_ids if pins else np.zeros((count, 1), np.int64),
            "sample_rows": np.array(list(joint.draws), np.int64),
        }
        found = self._session.run(inputs, _OUTPUTS)
        for (row, draw), logits in zip(joint.draws.items(), found["sample_logits"], strict=True):
            found["top_ids"][row, 0] = draw.on_host(logits)
        pinned = found["pinned_logits"][:, :pins], found["pinned_ranks"][:, :pins]
        return Reading(found["top_ids"], found["top_logits"], *pinned, found["log_normalizers"])


@dataclass(frozen=True, slots=True)
class _SiteGroup:
    """Some of a lens's sites, with their inputs of `projection.onnx`."""

    sites: Ints
    tensors: dict[str, DeviceTensor]


class OpaqueProjector:
    """The `Projector` for WebGPU.

    A lens is kept on the device in groups of sites, each as large as a binding may be. A buffer there can't be sliced,
    so a whole group is projected if any of its sites is read.
    """

    def __init__(self, session: OpaqueSession, upload: Upload, lenses: Sequence[BundleLens]) -> None:
        self._session = session
        self._lenses = [_groups_of(lens, upload) for lens in lenses]

    def project(self, activations: StepActivations, requests: Sequence[ProjectionRequest]) -> None:
        residuals = host_view(activations.residuals)
        for request in requests:
            for group in self._lenses[request.lens]:
                if np.isin(group.sites, request.sites).any():
                    chosen = residuals[group.sites[:, None], request.tokens]
                    inputs = {"residuals": chosen, "tokens": np.arange(len(request.tokens)), **group.tensors}
                    target = activations.place_projections(group.sites, request.tokens)
                    host_view(target)[...] = self._session.run(inputs, ["projections"])["projections"]


def _groups_of(lens: BundleLens, upload: Upload) -> list[_SiteGroup]:
    matrices, source_means, target_mean = transports_of(lens)
    sites = np.array(lens.sites[:-1], np.int64)
    groups = []
    for part in equal_parts(len(sites), max(1, _LARGEST_BINDING // matrices[0].nbytes)) if len(sites) else []:
        arrays = {"transports": matrices[part], "source_means": source_means[part], "target_mean": target_mean}
        groups.append(_SiteGroup(sites[part], {name: upload(array) for name, array in arrays.items()}))
    return groups
