"""Decode rows of states into top tokens, through the int8 screen where that is safe and densely elsewhere."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lensport.backend.device import Buffer, run_to_host
from lensport.bundle.layout import SCREEN_GROUP

Ints = NDArray[np.int64]
Floats = NDArray[np.float32]
_DENSE_OUTPUTS = (
    "top_ids",
    "top_logits",
    "pinned_logits",
    "pinned_ranks",
    "log_normalizers",
    "sample_logits",
)
_LARGEST_SCREENED_K = 64
_SPARE_CANDIDATES = 8
_WIDER_SCREEN = 4
_MOST_WIDER_CANDIDATES = 3072


@dataclass(frozen=True, slots=True)
class Query:
    """`rows` index the states. `whole` asks for all their logits, which only sampling needs."""

    rows: Ints
    top_k: int
    words_only: bool = False
    pinned_ids: tuple[int, ...] = ()
    normalize: bool = False
    whole: bool = False


@dataclass(frozen=True, slots=True)
class Reading:
    """A row for each of a query's. Where too few tokens qualify, `logits` end in minus infinity."""

    ids: Ints  # [rows, k], best first
    logits: Floats  # [rows, k]
    pinned_logits: Floats  # [rows, pins]
    pinned_ranks: Ints  # [rows, pins]
    log_normalizers: Floats | None = None  # [rows]
    whole: Floats | None = None  # [rows, vocabulary]

    @property
    def finite(self) -> bool:
        return bool((self.logits < np.inf).all() and np.isfinite(self.pinned_logits).all())


class Readout:
    """All the queries of one call share their products. `screened_rows` and `redone_rows` count the screen's work."""

    def __init__(self, dense: Any, screen: Any | None, vocabulary: int, most_logits: int) -> None:
        self._dense_session, self._screen_session, self._vocabulary = dense, screen, vocabulary
        self._most_rows = max(1, most_logits // vocabulary)
        self.screened_rows = self.redone_rows = 0

    def read(self, states: Buffer, queries: Sequence[Query]) -> list[Reading]:
        readings: dict[int, Reading] = {}
        for method, screened in ((self._screened, True), (self._dense, False)):
            chosen = {i: query for i, query in enumerate(queries) if self._can_screen(query) == screened}
            if chosen:
                readings.update(zip(chosen, method(states, list(chosen.values())), strict=True))
        return [readings[i] for i in range(len(queries))]

    def _can_screen(self, query: Query) -> bool:
        needs_all = query.pinned_ids or query.normalize or query.whole
        small = query.top_k <= _LARGEST_SCREENED_K and _candidates(query.top_k) * SCREEN_GROUP <= self._vocabulary
        return self._screen_session is not None and small and not needs_all

    def _screened(self, states: Buffer, queries: list[Query]) -> list[Reading]:
        """A few doubtful rows get a second screen with more candidates, which is cheaper than the dense product."""
        rows, words_only = _joined(queries)
        k = max(query.top_k for query in queries)
        ids, logits, trusted = self._screen(states, rows, words_only, k, _candidates(k))
        wider = min(_WIDER_SCREEN * _candidates(k), self._vocabulary // SCREEN_GROUP)
        again = np.flatnonzero(~trusted)
        if 0 < len(again) * wider <= _MOST_WIDER_CANDIDATES:
            ids[again], logits[again], trusted[again] = self._screen(states, rows[again], words_only[again], k, wider)
        if not trusted.all():
            doubtful = [(~trusted & (words_only == words), words) for words in (False, True)]
            redone = self._dense(states, [Query(rows[where], k, words) for where, words in doubtful])
            for (where, _), reading in zip(doubtful, redone, strict=True):
                ids[where], logits[where] = reading.ids, reading.logits
        self.screened_rows += len(rows)
        self.redone_rows += int((~trusted).sum())
        no_pins = np.zeros((len(rows), 0), np.float32)
        return _split(Reading(ids, logits, no_pins, no_pins.astype(np.int64)), queries)

    def _screen(
        self, states: Buffer, rows: Ints, words_only: NDArray[np.bool_], k: int, candidates: int
    ) -> list[NDArray[Any]]:
        sizes = {"top_k": np.array([k], np.int64), "candidates": np.array([candidates], np.int64)}
        parts = [
            run_to_host(
                self._screen_session,
                {"states": states, "rows": rows[part], "words_only": words_only[part], **sizes},
                ("top_ids", "top_logits", "trusted"),
            )
            for part in self._parts(len(rows))
        ]
        return [np.concatenate(column) for column in zip(*parts, strict=True)]

    def _dense(self, states: Buffer, queries: list[Query]) -> list[Reading]:
        rows, words_only = _joined(queries)
        k = min(max(query.top_k for query in queries), self._vocabulary)
        counts, normalize = [len(query.rows) for query in queries], any(query.normalize for query in queries)
        whole = np.repeat([query.whole for query in queries], counts)
        pins = np.zeros((max(len(query.pinned_ids) for query in queries), len(queries)), np.int64)
        for column, query in zip(pins.T, queries, strict=True):
            column[: len(query.pinned_ids)] = query.pinned_ids
        pins = np.repeat(pins, counts, axis=1)
        parts = []
        for part in self._parts(len(rows)):
            inputs: dict[str, NDArray[Any] | Buffer] = {
                "states": states,
                "rows": rows[part],
                "top_k": np.array([k], np.int64),
                "words_only": words_only[part],
                "any_words_only": np.array(words_only[part].any()),
                "pinned_ids": np.ascontiguousarray(pins[:, part]),
                "normalize": np.array(normalize),
                "sample_rows": np.flatnonzero(whole[part]).astype(np.int64),
            }
            ids, logits, *pinned, normalizers, sampled = run_to_host(self._dense_session, inputs, _DENSE_OUTPUTS)
            parts.append([ids, logits, *(x.reshape(len(pins), len(ids)).T for x in pinned), normalizers, sampled])
        return _split(Reading(*(np.concatenate(column) for column in zip(*parts, strict=True))), queries)

    def _parts(self, rows: int) -> list[slice]:
        """Equal slices, each small enough for its logits."""
        size = -(-rows // -(-rows // self._most_rows))
        return [slice(first, first + size) for first in range(0, rows, size)]


def _candidates(top_k: int) -> int:
    return 2 * top_k + _SPARE_CANDIDATES


def _joined(queries: list[Query]) -> tuple[Ints, NDArray[np.bool_]]:
    counts = [len(query.rows) for query in queries]
    return np.concatenate([query.rows for query in queries]), np.repeat([query.words_only for query in queries], counts)


def _split(joint: Reading, queries: list[Query]) -> list[Reading]:
    readings, first, first_whole = [], 0, 0
    for query in queries:
        rows, k, pins = slice(first, first + len(query.rows)), query.top_k, len(query.pinned_ids)
        normalizers = joint.log_normalizers[rows] if query.normalize and joint.log_normalizers is not None else None
        whole = joint.whole[first_whole:][: len(query.rows)] if query.whole and joint.whole is not None else None
        pinned = joint.pinned_logits[rows, :pins], joint.pinned_ranks[rows, :pins]
        readings.append(Reading(joint.ids[rows, :k], joint.logits[rows, :k], *pinned, normalizers, whole))
        first, first_whole = rows.stop, first_whole + query.whole * len(query.rows)
    return readings
