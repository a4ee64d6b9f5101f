"""The dense readout computes the whole vocabulary's logits in float32.

It can answer any query, and it is the reference against which the screens are checked. Each row costs
`vocabulary * width` multiplications.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lensport.backend.buffers import FLOAT, Buffer, Floats, Ints, equal_parts
from lensport.backend.memory import HostMemory, host_view
from lensport.backend.readouts.readout import (
    UNRANKED,
    JointQuery,
    Query,
    Reading,
    ScreenCounts,
    concatenated,
    read_in_groups,
)
from lensport.backend.session import Call, Session

_OUTPUTS = ("top_ids", "top_logits", "log_normalizers", "sample_logits", "pinned_logits")


class DenseReadout:
    """The `Readout` that uses no screen.

    `session` runs `readout.onnx`. With `ranks_on_host` it runs `scores.onnx` instead, which hands every score to NumPy
    for ranking the pins. One run takes at most `max_rows` rows.
    """

    def __init__(self, session: Session, vocabulary: int, max_rows: int, *, ranks_on_host: bool) -> None:
        self.counts = ScreenCounts()
        self._session = session
        self._vocabulary = vocabulary
        self._max_rows = max_rows
        self._scores = HostMemory().zeros((max_rows, vocabulary), FLOAT) if ranks_on_host else None

    def read(self, vectors: Buffer, queries: Sequence[Query]) -> list[Reading]:
        return read_in_groups(queries, lambda query: query.pin_class, lambda _, group: self.read_group(vectors, group))

    def read_group(self, vectors: Buffer, queries: Sequence[Query]) -> Reading:
        """Answer several queries with one reading, which has all their rows."""
        return self.read_joint(vectors, JointQuery.of(queries), any(query.normalize for query in queries))

    def read_joint(self, vectors: Buffer, joint: JointQuery, normalize: bool) -> Reading:
        places = np.arange(len(joint.rows))
        parts = equal_parts(len(places), self._max_rows)
        return concatenated([self._read_part(vectors, joint.subset(places[part]), normalize) for part in parts])

    def logits(self, vectors: Buffer, rows: Ints) -> Floats:
        """Return all the logits of these rows on the host, as `[rows, vocabulary]`."""
        joint = JointQuery.of([Query(rows, 1)])
        return self._call(vectors, joint, False, range(len(rows))).fetch(["sample_logits"])[0]

    def _read_part(self, vectors: Buffer, joint: JointQuery, normalize: bool) -> Reading:
        call = self._call(vectors, joint, normalize, list(joint.draws))
        count = len(joint.rows)
        if self._scores is None:
            ids, logits, normalizers, sampled, pinned, ranks = call.fetch((*_OUTPUTS, "pinned_ranks"))
            ranks = ranks.reshape(joint.pinned_ids.shape[1], count).T
        else:
            scores = self._scores.rows(0, count)
            ids, logits, normalizers, sampled, pinned = call.fetch(_OUTPUTS, {"scores": scores})
            ranks = _ranks(host_view(scores), joint)
        for (row, draw), whole in zip(joint.draws.items(), sampled, strict=True):
            ids[row, 0] = draw.on_host(whole)
        pinned = pinned.reshape(joint.pinned_ids.shape[1], count).T
        return Reading(ids, logits, pinned, ranks, normalizers if normalize else None)

    def _call(self, vectors: Buffer, joint: JointQuery, normalize: bool, whole_rows: Sequence[int]) -> Call:
        """Bind the graph's inputs. It will output all the logits of `whole_rows`, which index the query's rows."""
        # Only the CPU's TopK is known to take a k of 0.
        top_k = max(1, joint.top_k) if self._scores is None else joint.top_k
        inputs: dict[str, NDArray[Any] | Buffer] = {
            "states": vectors,
            "rows": joint.rows,
            "top_k": np.array([min(top_k, self._vocabulary)], np.int64),
            "words_only": joint.words_only,
            "any_words_only": np.array(joint.words_only.any()),
            "pinned_ids": np.ascontiguousarray(joint.pinned_ids.T),
            "normalize": np.array(normalize),
            "sample_rows": np.array(whole_rows, np.int64),
        }
        return self._session.call().bind(inputs)


def _ranks(scores: Floats, joint: JointQuery) -> Ints:
    """Rank each group's best pin, as `[rows, pins]`. Ties go to the lower id, and the other pins are `UNRANKED`.

    It works on one row at a time, so that the row is still in the processor's cache for each of its pins.
    """
    rows, places = _best_of_groups(scores, joint.pinned_ids, joint.pin_groups)
    ahead = []
    for number, pin in zip(rows.tolist(), joint.pinned_ids[rows, places].tolist(), strict=True):
        row = scores[number]
        ahead.append(np.count_nonzero(row[:pin] >= row[pin]) + np.count_nonzero(row[pin:] > row[pin]))
    ranks = np.full_like(joint.pinned_ids, UNRANKED)
    ranks[rows, places] = 1 + np.array(ahead, np.int64)
    return ranks


def _best_of_groups(scores: Floats, pinned_ids: Ints, groups: Ints) -> tuple[Ints, Ints]:
    """Find the best pin of each group in each row. Returns their rows, and their indices among the row's pins."""
    # Sorting by group, then by score and then by id puts each group's best pin first in that group.
    order = np.lexsort((pinned_ids, -np.take_along_axis(scores, pinned_ids, 1), groups))
    ordered = np.take_along_axis(groups, order, 1)
    first = np.ones(ordered.shape, np.bool_)
    first[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    return first.nonzero()[0], order[first]
