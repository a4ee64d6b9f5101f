"""The whole vocabulary's logits in float32: the readout that answers every query, and that the screens are held to."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lensport.backend.buffers import FLOAT, Buffer, Floats, Ints, equal_parts
from lensport.backend.memory import HostMemory, host_view
from lensport.backend.readout import JointQuery, Query, Reading, ScreenCounts, concatenated, read_in_groups
from lensport.backend.session import Call, Session

_OUTPUTS = ("top_ids", "top_logits", "log_normalizers", "sample_logits", "pinned_logits")


class DenseReadout:
    """`session` is `readout.onnx`, or with `ranks_on_host` `scores.onnx`, which leaves the pins' ranks to NumPy."""

    def __init__(self, session: Session, vocabulary: int, max_rows: int, *, ranks_on_host: bool) -> None:
        self.counts = ScreenCounts()
        self._session, self._vocabulary, self._max_rows = session, vocabulary, max_rows
        self._scores = HostMemory().zeros((max_rows, vocabulary), FLOAT) if ranks_on_host else None

    def read(self, vectors: Buffer, queries: Sequence[Query], *, replay: bool = False) -> list[Reading]:
        return read_in_groups(queries, lambda query: query.pin_class, lambda _, group: self.read_group(vectors, group))

    def read_group(self, vectors: Buffer, queries: Sequence[Query]) -> Reading:
        return self.read_joint(vectors, JointQuery.of(queries), any(query.normalize for query in queries))

    def read_joint(self, vectors: Buffer, joint: JointQuery, normalize: bool) -> Reading:
        places = np.arange(len(joint.rows))
        parts = equal_parts(len(places), self._max_rows)
        return concatenated([self._read_part(vectors, joint.subset(places[part]), normalize) for part in parts])

    def logits(self, vectors: Buffer, rows: Ints) -> Floats:
        """`[rows, vocabulary]`, on the host."""
        joint = JointQuery.of([Query(rows, 1)])
        return self._call(vectors, joint, False, range(len(rows))).fetch(["sample_logits"])[0]

    def _read_part(self, vectors: Buffer, joint: JointQuery, normalize: bool) -> Reading:
        call, count = self._call(vectors, joint, normalize, list(joint.draws)), len(joint.rows)
        if self._scores is None:
            ids, logits, normalizers, sampled, pinned, ranks = call.fetch((*_OUTPUTS, "pinned_ranks"))
            ranks = ranks.reshape(joint.pinned_ids.shape[1], count).T
        else:
            scores = self._scores.rows(0, count)
            ids, logits, normalizers, sampled, pinned = call.fetch(_OUTPUTS, {"scores": scores})
            ranks = _ranks(host_view(scores), joint.pinned_ids)
        for (row, draw), whole in zip(joint.draws.items(), sampled, strict=True):
            ids[row, 0] = draw.on_host(whole)
        pinned = pinned.reshape(joint.pinned_ids.shape[1], count).T
        return Reading(ids, logits, pinned, ranks, normalizers if normalize else None)

    def _call(self, vectors: Buffer, joint: JointQuery, normalize: bool, whole_rows: Sequence[int]) -> Call:
        inputs: dict[str, NDArray[Any] | Buffer] = {
            "states": vectors,
            "rows": joint.rows,
            "top_k": np.array([min(joint.top_k, self._vocabulary)], np.int64),
            "words_only": joint.words_only,
            "any_words_only": np.array(joint.words_only.any()),
            "pinned_ids": np.ascontiguousarray(joint.pinned_ids.T),
            "normalize": np.array(normalize),
            "sample_rows": np.array(whole_rows, np.int64),
        }
        return self._session.call().bind(inputs)


def _ranks(scores: Floats, pinned_ids: Ints) -> Ints:
    """A row at a time, so that all its pins find it in the processor's cache. Ties go to the lower id."""
    if not pinned_ids.size:
        return pinned_ids
    ahead = [
        np.count_nonzero(row[:pin] >= row[pin]) + np.count_nonzero(row[pin:] > row[pin])
        for row, pins in zip(scores, pinned_ids.tolist(), strict=True)
        for pin in pins
    ]
    return 1 + np.array(ahead, np.int64).reshape(pinned_ids.shape)
