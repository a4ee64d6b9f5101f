"""The CPU's readout finds top tokens with an int8 screen where that is safe, and densely everywhere else.

The screen scores the whole vocabulary in int8, and then scores its best candidates again in float32. It *trusts* a row
if int8's error could not plausibly have hidden a better token. The exporter's `graphs/screen.py` has that bound.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lensport.backend.buffers import Buffer, Ints, equal_parts
from lensport.backend.readouts.dense import DenseReadout
from lensport.backend.readouts.readout import JointQuery, Query, Reading, ScreenCounts, read_in_groups, top_only
from lensport.backend.session import Session
from lensport.bundle.layout import SCREEN_GROUP

# A query for more top tokens than this takes the dense product.
_LARGEST_K = 64
# The screen keeps twice as many candidates as are asked for, and this many more.
_SPARE_CANDIDATES = 8
# A second try has 4 times the candidates. It is made only for a few rows, with at most 3,072 candidates in all.
_WIDER_SCREEN = 4
_MOST_WIDER_CANDIDATES = 3072


class Int8Readout:
    """The `Readout` that screens in int8, and leaves to `dense` whatever it can't answer.

    A screen that `normalizes`, as those of format 3 do, also gives log-probabilities to within 0.005.
    """

    def __init__(
        self, screen: Session, dense: DenseReadout, vocabulary: int, max_rows: int, *, normalizes: bool
    ) -> None:
        self.counts = ScreenCounts()
        self._session = screen
        self._dense = dense
        self._normalizes = normalizes
        self._vocabulary = vocabulary
        self._max_rows = max_rows

    def read(self, vectors: Buffer, queries: Sequence[Query]) -> list[Reading]:
        def answer(pin_class: int | None, group: list[Query]) -> Reading:
            if pin_class is None:
                return self._screened(vectors, JointQuery.of(group), any(query.normalize for query in group))
            return self._dense.read_group(vectors, group)

        return read_in_groups(queries, lambda query: None if self._can_screen(query) else query.pin_class, answer)

    def _can_screen(self, query: Query) -> bool:
        small = 0 < query.top_k <= _LARGEST_K and _candidates(query.top_k) * SCREEN_GROUP <= self._vocabulary
        return small and not query.pinned_ids and query.sampling is None and (self._normalizes or not query.normalize)

    def _screened(self, vectors: Buffer, joint: JointQuery, normalize: bool) -> Reading:
        """Screen the rows, and read again those that are not trusted.

        If they are few, they first get a second screen with more candidates, which is cheaper than the dense product.
        """
        reading, trusted = self._screen(vectors, joint, _candidates(joint.top_k), normalize)
        wider = min(_WIDER_SCREEN * _candidates(joint.top_k), self._vocabulary // SCREEN_GROUP)
        doubtful = np.flatnonzero(~trusted)
        # More candidates would not mend a normalizer, which has had its own second round.
        if not normalize and 0 < len(doubtful) * wider <= _MOST_WIDER_CANDIDATES:
            again, trusted = self._screen(vectors, joint.subset(doubtful), wider, normalize)
            _overwrite(reading, doubtful, again)
            doubtful = doubtful[~trusted]
        if len(doubtful):
            _overwrite(reading, doubtful, self._dense.read_joint(vectors, joint.subset(doubtful), normalize))
        self.counts.screened += len(joint.rows)
        self.counts.redone += len(doubtful)
        return reading

    def _screen(
        self, vectors: Buffer, joint: JointQuery, candidates: int, normalize: bool
    ) -> tuple[Reading, NDArray[np.bool_]]:
        """Run the screen once. Returns the reading, and whether each row is trusted."""
        shared = {"top_k": np.array([joint.top_k], np.int64), "candidates": np.array([candidates], np.int64)}
        names = ["top_ids", "top_logits", "trusted"]
        if self._normalizes:
            shared["normalize"] = np.array(normalize)
            names.append("log_normalizers")
        parts = [
            self._session.call()
            .bind({"states": vectors, "rows": joint.rows[part], "words_only": joint.words_only[part], **shared})
            .fetch(names)
            for part in equal_parts(len(joint.rows), self._max_rows)
        ]
        ids, logits, trusted, *normalizers = (np.concatenate(column) for column in zip(*parts, strict=True))
        return replace(top_only(ids, logits), log_normalizers=normalizers[0] if normalize else None), trusted


def _overwrite(reading: Reading, rows: Ints, better: Reading) -> None:
    reading.ids[rows], reading.logits[rows] = better.ids, better.logits
    if reading.log_normalizers is not None:
        reading.log_normalizers[rows] = better.log_normalizers


def _candidates(top_k: int) -> int:
    return 2 * top_k + _SPARE_CANDIDATES
