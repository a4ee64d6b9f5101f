"""What every readout takes and gives: rows of activations in, and top tokens, pins and normalizers out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from lensport.backend.buffers import Buffer, Floats, Ints
from lensport.backend.sampling import SamplingParams

Key = TypeVar("Key")
UNRANKED = np.iinfo(np.int64).max
_FEW_PINS = 8


@dataclass(frozen=True, slots=True)
class Query:
    """`rows` index the activations. With a `draw` there is one row, and its top token is the one sampled.

    `pin_groups` has a label for each pin. Of the pins with one label, all but the best may be left `UNRANKED`.
    """

    rows: Ints
    top_k: int
    words_only: bool = False
    pinned_ids: tuple[int, ...] = ()
    normalize: bool = False
    sampling: SamplingParams | None = None
    pin_groups: tuple[int, ...] = ()

    @property
    def needs_all_logits(self) -> bool:
        return bool(self.pinned_ids) or self.normalize or (self.sampling is not None and self.sampling.top_p < 1)

    @property
    def pin_class(self) -> int:
        """Every row of a joint query pays for the most pins of any, so only queries of one class are joined."""
        return (max(0, len(self.pinned_ids) - 1) // _FEW_PINS).bit_length()


@dataclass(frozen=True, slots=True)
class Reading:
    """A row for each of a query's. Where too few tokens qualify, `logits` end in minus infinity."""

    ids: Ints  # [rows, k], best first
    logits: Floats  # [rows, k]
    pinned_logits: Floats  # [rows, pins]
    pinned_ranks: Ints  # [rows, pins]
    log_normalizers: Floats | None = None  # [rows]

    @property
    def finite(self) -> bool:
        normalized = self.log_normalizers is None or np.isfinite(self.log_normalizers).all()
        return bool((self.logits < np.inf).all() and np.isfinite(self.pinned_logits).all() and normalized)

    @property
    def nbytes(self) -> int:
        return self.ids.nbytes + self.logits.nbytes + self.pinned_logits.nbytes + self.pinned_ranks.nbytes


@dataclass(slots=True)
class ScreenCounts:
    """Rows that went through a screen, and those of them that it could not vouch for."""

    screened: int = 0
    redone: int = 0


class Readout(Protocol):
    counts: ScreenCounts

    def read(self, vectors: Buffer, queries: Sequence[Query]) -> list[Reading]:
        """All the queries share their products."""


@dataclass(frozen=True, slots=True)
class JointQuery:
    """Several queries as one, with the largest k and the most pins of any. Spare pins repeat id 0."""

    rows: Ints  # [rows]
    words_only: NDArray[np.bool_]  # [rows]
    pinned_ids: Ints  # [rows, pins]
    pin_groups: Ints  # [rows, pins]
    top_k: int
    draws: dict[int, SamplingParams]  # by row

    @classmethod
    def of(cls, queries: Sequence[Query]) -> "JointQuery":
        counts = [len(query.rows) for query in queries]
        pins = np.zeros((len(queries), max(len(query.pinned_ids) for query in queries)), np.int64)
        groups = np.full_like(pins, -1)
        for place, query in enumerate(queries):
            count = len(query.pinned_ids)
            pins[place, :count], groups[place, :count] = query.pinned_ids, query.pin_groups or range(count)
        ends = np.cumsum(counts).tolist()
        return cls(
            rows=np.concatenate([query.rows for query in queries]),
            words_only=np.repeat([query.words_only for query in queries], counts),
            pinned_ids=np.repeat(pins, counts, axis=0),
            pin_groups=np.repeat(groups, counts, axis=0),
            top_k=max(query.top_k for query in queries),
            draws={end - 1: query.sampling for end, query in zip(ends, queries, strict=True) if query.sampling},
        )

    def subset(self, places: Ints) -> "JointQuery":
        draws = {new: self.draws[old] for new, old in enumerate(places.tolist()) if old in self.draws}
        pins = self.pinned_ids[places], self.pin_groups[places]
        return JointQuery(self.rows[places], self.words_only[places], *pins, self.top_k, draws)


def top_only(ids: Ints, logits: Floats) -> Reading:
    return Reading(ids, logits, np.zeros((len(ids), 0), np.float32), np.zeros((len(ids), 0), np.int64))


def concatenated(parts: Sequence[Reading]) -> Reading:
    if len(parts) == 1:
        return parts[0]
    normalizers = [part.log_normalizers for part in parts if part.log_normalizers is not None]
    return Reading(
        np.concatenate([part.ids for part in parts]),
        np.concatenate([part.logits for part in parts]),
        np.concatenate([part.pinned_logits for part in parts]),
        np.concatenate([part.pinned_ranks for part in parts]),
        np.concatenate(normalizers) if normalizers else None,
    )


def _split(joint: Reading, queries: Sequence[Query]) -> list[Reading]:
    """Each query's own share of the answer to their `JointQuery`."""
    readings, first = [], 0
    for query in queries:
        rows, k, pins = slice(first, first + len(query.rows)), query.top_k, len(query.pinned_ids)
        normalizers = joint.log_normalizers[rows] if query.normalize and joint.log_normalizers is not None else None
        pinned = joint.pinned_logits[rows, :pins], joint.pinned_ranks[rows, :pins]
        readings.append(Reading(joint.ids[rows, :k], joint.logits[rows, :k], *pinned, normalizers))
        first = rows.stop
    return readings


def read_in_groups(
    queries: Sequence[Query], key_of: Callable[[Query], Key], answer: Callable[[Key, list[Query]], Reading]
) -> list[Reading]:
    """Queries of one key get one joint `answer`."""
    keys = [key_of(query) for query in queries]
    shares = {}
    for key in dict.fromkeys(keys):
        group = [query for query, own in zip(queries, keys, strict=True) if own == key]
        shares[key] = iter(_split(answer(key, group), group))
    return [next(shares[key]) for key in keys]
