"""The CPU's readout: top tokens through the int8 screen where that is safe, and all else densely."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lensport.backend.buffers import Buffer, equal_parts
from lensport.backend.dense_readout import DenseReadout
from lensport.backend.readout import JointQuery, Query, Reading, ScreenCounts, read_in_groups, top_only
from lensport.backend.session import Session
from lensport.bundle.layout import SCREEN_GROUP

_LARGEST_K = 64
_SPARE_CANDIDATES = 8
_WIDER_SCREEN = 4
_MOST_WIDER_CANDIDATES = 3072


class Int8Readout:
    def __init__(self, screen: Session, dense: DenseReadout, vocabulary: int, max_rows: int) -> None:
        self.counts = ScreenCounts()
        self._session, self._dense, self._vocabulary, self._max_rows = screen, dense, vocabulary, max_rows

    def read(self, vectors: Buffer, queries: Sequence[Query], *, replay: bool = False) -> list[Reading]:
        def answer(pin_class: int | None, group: list[Query]) -> Reading:
            if pin_class is None:
                return self._screened(vectors, JointQuery.of(group))
            return self._dense.read_group(vectors, group)

        return read_in_groups(queries, lambda query: None if self._can_screen(query) else query.pin_class, answer)

    def _can_screen(self, query: Query) -> bool:
        small = query.top_k <= _LARGEST_K and _candidates(query.top_k) * SCREEN_GROUP <= self._vocabulary
        return small and not query.needs_all_logits and query.draw is None

    def _screened(self, vectors: Buffer, joint: JointQuery) -> Reading:
        """A few doubtful rows get a second screen with more candidates, which is cheaper than the dense product."""
        ids, logits, trusted = self._screen(vectors, joint, _candidates(joint.top_k))
        wider = min(_WIDER_SCREEN * _candidates(joint.top_k), self._vocabulary // SCREEN_GROUP)
        doubtful = np.flatnonzero(~trusted)
        if 0 < len(doubtful) * wider <= _MOST_WIDER_CANDIDATES:
            ids[doubtful], logits[doubtful], trusted[doubtful] = self._screen(vectors, joint.subset(doubtful), wider)
            doubtful = np.flatnonzero(~trusted)
        if len(doubtful):
            redone = self._dense.read_joint(vectors, joint.subset(doubtful), normalize=False)
            ids[doubtful], logits[doubtful] = redone.ids, redone.logits
        self.counts.screened += len(ids)
        self.counts.redone += len(doubtful)
        return top_only(ids, logits)

    def _screen(self, vectors: Buffer, joint: JointQuery, candidates: int) -> list[NDArray[Any]]:
        sizes = {"top_k": np.array([joint.top_k], np.int64), "candidates": np.array([candidates], np.int64)}
        parts = [
            self._session.call()
            .bind({"states": vectors, "rows": joint.rows[part], "words_only": joint.words_only[part], **sizes})
            .fetch(("top_ids", "top_logits", "trusted"))
            for part in equal_parts(len(joint.rows), self._max_rows)
        ]
        return [np.concatenate(column) for column in zip(*parts, strict=True)]


def _candidates(top_k: int) -> int:
    return 2 * top_k + _SPARE_CANDIDATES
