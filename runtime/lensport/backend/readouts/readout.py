"""The interface that all readouts share, and the joining of several queries into one product.

A readout applies the final norm and the unembedding to rows of a step's activations. Reading the unembedding from
memory is costly, so the queries of all the step's sequences share one pass over it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from lensport.backend.buffers import Buffer, Floats, Ints
from lensport.backend.sampling import SamplingParams

Key = TypeVar("Key")
UNRANKED = np.iinfo(np.int64).max
# Up to this many pins add little to the cost of a row.
_FEW_PINS = 8


@dataclass(frozen=True, slots=True)
class Query:
    """What one sequence asks of the readout, for some `rows` of the step's activations.

    `normalize` asks for each row's log-sum-exp, from which log-probabilities follow. With `sampling` there must be one
    row, and the sampled token takes the place of its top token. `pin_groups` has a label for each pin: among pins with
    the same label, all but the best may be left `UNRANKED`.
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
        """The query's class by its number of pins: 0 for up to 8, 1 for up to 16, 2 for up to 32, and so on.

        Every row of a joint query pays for the most pins of any, so only queries of one class are joined.
        """
        return (max(0, len(self.pinned_ids) - 1) // _FEW_PINS).bit_length()


@dataclass(frozen=True, slots=True)
class Reading:
    """The answer to a query, with a row for each of its rows.

    If fewer than k tokens pass the word filter, a row of `logits` ends in minus infinity.
    """

    ids: Ints  # [rows, k], best first
    logits: Floats  # [rows, k]
    pinned_logits: Floats  # [rows, pins]
    pinned_ranks: Ints  # [rows, pins]
    log_normalizers: Floats | None = None  # [rows]

    @property
    def finite(self) -> bool:
        """Whether the reading is free of NaN and overflow. Minus infinity among the top logits is allowed."""
        normalized = self.log_normalizers is None or np.isfinite(self.log_normalizers).all()
        return bool((self.logits < np.inf).all() and np.isfinite(self.pinned_logits).all() and normalized)

    @property
    def nbytes(self) -> int:
        return self.ids.nbytes + self.logits.nbytes + self.pinned_logits.nbytes + self.pinned_ranks.nbytes


@dataclass(slots=True)
class ScreenCounts:
    """Running totals of the rows that went through a screen, and of those that had to be computed again."""

    screened: int = 0
    redone: int = 0


class Readout(Protocol):
    """The part of a backend that turns vectors into top tokens."""

    counts: ScreenCounts

    def read(self, vectors: Buffer, queries: Sequence[Query]) -> list[Reading]:
        """Answer each query about rows of `vectors`, which is `[rows, width]`. The queries share their products."""


@dataclass(frozen=True, slots=True)
class JointQuery:
    """Several queries joined into one, with the largest k and the most pins of any. Spare pins have id 0."""

    rows: Ints  # [rows]
    words_only: NDArray[np.bool_]  # [rows]
    pinned_ids: Ints  # [rows, pins]
    pin_groups: Ints  # [rows, pins]
    top_k: int
    draws: dict[int, SamplingParams]  # by row

    @classmethod
    def of(cls, queries: Sequence[Query]) -> "JointQuery":
        """Join the queries' rows in order. A pin with no label is a group of its own."""
        counts = [len(query.rows) for query in queries]
        pins = np.zeros((len(queries), max(len(query.pinned_ids) for query in queries)), np.int64)
        groups = np.full_like(pins, -1)
        for place, query in enumerate(queries):
            count = len(query.pinned_ids)
            pins[place, :count] = query.pinned_ids
            groups[place, :count] = query.pin_groups or range(count)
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
        """Return the query for only the rows at these indices."""
        draws = {new: self.draws[old] for new, old in enumerate(places.tolist()) if old in self.draws}
        return JointQuery(
            rows=self.rows[places],
            words_only=self.words_only[places],
            pinned_ids=self.pinned_ids[places],
            pin_groups=self.pin_groups[places],
            top_k=self.top_k,
            draws=draws,
        )


def top_only(ids: Ints, logits: Floats) -> Reading:
    """Build a reading that has no pins and no normalizers."""
    return Reading(ids, logits, np.zeros((len(ids), 0), np.float32), np.zeros((len(ids), 0), np.int64))


def concatenated(parts: Sequence[Reading]) -> Reading:
    """Join readings of the same k and pins, one's rows after another's."""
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
    """Cut the answer to a `JointQuery` into each query's own rows, top tokens and pins."""
    readings = []
    first = 0
    for query in queries:
        rows = slice(first, first + len(query.rows))
        k = query.top_k
        pins = len(query.pinned_ids)
        normalizers = joint.log_normalizers[rows] if query.normalize and joint.log_normalizers is not None else None
        pinned = joint.pinned_logits[rows, :pins], joint.pinned_ranks[rows, :pins]
        readings.append(Reading(joint.ids[rows, :k], joint.logits[rows, :k], *pinned, normalizers))
        first = rows.stop
    return readings


def read_in_groups(
    queries: Sequence[Query], key_of: Callable[[Query], Key], answer: Callable[[Key, list[Query]], Reading]
) -> list[Reading]:
    """Group the queries by `key_of`, get one joint `answer` for each group, and return each query's own reading."""
    keys = [key_of(query) for query in queries]
    shares = {}
    for key in dict.fromkeys(keys):
        group = [query for query, own in zip(queries, keys, strict=True) if own == key]
        shares[key] = iter(_split(answer(key, group), group))
    return [next(shares[key]) for key in keys]
