"""Keep track of who holds each cache slot, and of the prefixes that free slots still hold. No tensor is in here.

A finished sequence leaves its slots filled, as a *prefix*. A later request that goes on from it takes the slots over.
One that only starts alike, as two chats with one system message do, gets a copy of the shared part, so that the first
chat keeps its own. Slots are cleared only when they are needed, and the least recently used prefix goes first.
"""

import heapq
from dataclasses import dataclass

import numpy as np

from lensport.backend.buffers import Ints

# Prefixes push running sequences into higher slots, and a step costs a little for each slot that it spans.
_MOST_PREFIXES = 16


@dataclass(frozen=True, slots=True)
class Clear:
    """An order to empty a slot."""

    slot: int


@dataclass(frozen=True, slots=True)
class Reuse:
    """An order to give `target` the first `length` tokens of `source`. See `Decoder.reuse`."""

    source: int
    target: int
    length: int


SlotOperation = Clear | Reuse


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheKey:
    """What a cached prefix depends on besides its tokens. `edits` is a digest of the request's edits.

    No edit applies before the position `first_edit`, which is None if there are no edits.
    """

    salt: str | None
    slots: int
    edits: bytes
    first_edit: int | None

    def agreement(self, other: "CacheKey", length: int) -> int:
        """For two requests whose first `length` tokens are the same, how many of those leave the same state."""
        if (self.salt, self.slots) != (other.salt, other.slots):
            return 0
        if self.edits == other.edits:
            return length
        return min(length, *(key.first_edit for key in (self, other) if key.first_edit is not None))


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Prefix:
    """The tokens that some slots hold. A request may use them as far as its key agrees with `key`.

    A request that shares the first `settled` tokens goes on from this prefix, and no other will want the rest.
    `checkpoint` is the length at which recurrent state was copied, or 0.
    """

    slots: tuple[int, ...]
    key: CacheKey
    token_ids: Ints
    settled: int
    checkpoint: int = 0


@dataclass(frozen=True, slots=True)
class Allocation:
    """The slots that a sequence gets.

    They already hold its first `cached` tokens. If `checkpoint` is not 0, recurrent state was copied at that length.
    """

    slots: tuple[int, ...]
    cached: int = 0
    checkpoint: int = 0


class SlotManager:
    """Hands out cache slots, and keeps the prefixes that finished sequences leave in them.

    The prefixes hold at most `max_cached_tokens` in all, or one prefix if that is more. With 0, none is kept.
    """

    def __init__(self, slots: int, *, recurrent: bool = False, max_cached_tokens: int = 0) -> None:
        self.slots = slots
        self.keeps_checkpoints = recurrent and max_cached_tokens > 0
        self._recurrent = recurrent
        self._max_cached_tokens = max_cached_tokens
        self._empty = list(range(slots))
        # The least recently used is first.
        self._prefixes: list[Prefix] = []
        self._operations: list[SlotOperation] = []

    @property
    def available(self) -> int:
        """How many slots no running sequence holds."""
        return len(self._empty) + sum(len(prefix.slots) for prefix in self._prefixes)

    def allocate(self, count: int, key: CacheKey, token_ids: list[int], reusable: int) -> Allocation:
        """Hand out `count` slots that already hold as many as possible of the first `reusable` tokens."""
        prefix, shared, length = self._best_prefix(key, token_ids, reusable)
        if prefix is None:
            return Allocation(self._take_empty(count))
        self._prefixes.remove(prefix)
        if shared >= prefix.settled or self._recurrent or self.available < count:
            slots = prefix.slots
        else:
            slots = self._take_empty(count)
            self._prefixes.append(prefix)
        self._operations += [Reuse(source, target, length) for source, target in zip(prefix.slots, slots, strict=True)]
        return Allocation(slots, length, prefix.checkpoint)

    def release(self, slots: tuple[int, ...]) -> None:
        """Take back slots whose contents are of no use."""
        for slot in slots:
            heapq.heappush(self._empty, slot)
            self._operations.append(Clear(slot))

    def keep(self, prefix: Prefix) -> None:
        """Take back the prefix's slots, and leave them filled."""
        if not self._max_cached_tokens or not len(prefix.token_ids):
            self.release(prefix.slots)
            return
        for other in [each for each in self._prefixes if each.key == prefix.key]:
            # The same chat again, as when it is read once more from its start, needs only one place.
            if shared_length(other.token_ids, prefix.token_ids) == len(other.token_ids) and not other.checkpoint:
                self._evict(other)
        self._prefixes.append(prefix)
        while len(self._prefixes) > _MOST_PREFIXES or (len(self._prefixes) > 1 and self._over_budget()):
            self._evict(self._prefixes[0])

    def take_operations(self) -> list[SlotOperation]:
        """Return what must be done to the slots, in order, before the next step runs."""
        operations = self._operations
        self._operations = []
        return operations

    def _best_prefix(self, key: CacheKey, token_ids: list[int], reusable: int) -> tuple[Prefix | None, int, int]:
        """Return the prefix that saves the most, how many tokens it shares, and how many of those can be reused."""
        best: tuple[Prefix | None, int, int] = (None, 0, 0)
        if not reusable:
            return best
        wanted = np.array(token_ids, np.int64)
        for prefix in reversed(self._prefixes):
            shared = key.agreement(prefix.key, shared_length(prefix.token_ids, wanted))
            length = min(shared, reusable)
            if self._recurrent:
                length = max(stop for stop in (0, prefix.checkpoint, len(prefix.token_ids)) if stop <= length)
            if length and (length, shared) > (best[2], best[1]):
                best = (prefix, shared, length)
        return best

    def _take_empty(self, count: int) -> tuple[int, ...]:
        """Take the lowest empty slots, since a step costs more the higher its highest slot is."""
        while len(self._empty) < count:
            self._evict(self._prefixes[0])
        return tuple(heapq.heappop(self._empty) for _ in range(count))

    def _evict(self, prefix: Prefix) -> None:
        self._prefixes.remove(prefix)
        self.release(prefix.slots)

    def _over_budget(self) -> bool:
        return sum(len(each.token_ids) * len(each.slots) for each in self._prefixes) > self._max_cached_tokens


def shared_length(first: Ints, second: Ints) -> int:
    """How many tokens two sequences have in common at their start."""
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length
