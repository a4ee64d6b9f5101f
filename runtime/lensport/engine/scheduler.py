"""Decide each step's work: sequences and a budget in, chunks out. No tensor, thread or clock is in here.

- Every generating sequence gets its token, and prompts share the budget: new ones first, then the shortest.
- Before them, the sequence that has gone longest without a turn gets up to half the budget, so none starves.
- Sequences start in the order in which they came. A few spare slots let a short one pass long ones that are running.
- A stalled sequence gives up its slots to one that waits.
"""

import heapq
import itertools
from dataclasses import dataclass

from lensport.backend.buffers import ceil_div
from lensport.backend.loading import StepSizes
from lensport.engine.sequence import Sequence

SPARE_SLOTS = 2
_SHORT = 512


@dataclass(frozen=True, slots=True)
class Chunk:
    """The sequence's next `length` tokens."""

    sequence: Sequence
    length: int


@dataclass(frozen=True, slots=True)
class Step:
    """The slots in `freed` are to be cleared before the chunks run."""

    chunks: list[Chunk]
    freed: list[int]


@dataclass(slots=True)
class _Ticket:
    arrival: int
    last_turn: int = 0
    on_spare_slots: bool = False


class Scheduler:
    """A step has at most `max_running` slots' worth of sequences, or one sequence if that is more."""

    def __init__(self, slots: int, max_running: int, sizes: StepSizes) -> None:
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        self._sizes = sizes
        # Where the cache has fewer slots than were asked for, a quarter of them at most are spare.
        self._spare = min(SPARE_SLOTS, max(slots - max_running, slots // 4))
        self._max_running = min(max_running, slots - self._spare)
        self._free = list(range(slots))
        self._freed: list[int] = []
        self._tickets: dict[Sequence, _Ticket] = {}
        self._arrivals = itertools.count()
        self._turn = 0

    def add(self, sequence: Sequence) -> None:
        self._tickets[sequence] = _Ticket(next(self._arrivals))
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.slots:
            self.preempt(sequence)
        self.waiting.remove(sequence)
        del self._tickets[sequence]

    def preempt(self, sequence: Sequence) -> None:
        """Take its slots away. It keeps its place in the order of arrival, and will be computed again."""
        for slot in sequence.slots:
            heapq.heappush(self._free, slot)
            self._freed.append(slot)
        sequence.slots, sequence.computed = (), 0
        self.running.remove(sequence)
        self.waiting.append(sequence)
        self.waiting.sort(key=lambda each: self._tickets[each].arrival)

    def schedule(self) -> Step:
        self._admit()
        self._turn += 1
        chunks = self._share_budget(self._participants())
        for chunk in chunks:
            self._tickets[chunk.sequence].last_turn = self._turn
        freed, self._freed = self._freed, []
        return Step(chunks, freed)

    def _admit(self) -> None:
        blocked = False
        for sequence in [each for each in self.waiting if not each.paused]:
            if not blocked and self._has_room(sequence, spare=False):
                self._start(sequence, spare=False)
            elif self._may_pass(sequence) and self._make_room(sequence, spare=True):
                self._start(sequence, spare=True)
            elif not blocked and self._make_room(sequence, spare=False):
                self._start(sequence, spare=False)
            else:
                blocked = True

    def _may_pass(self, sequence: Sequence) -> bool:
        longest = max((each.max_length for each in self.running), default=0)
        return sequence.max_length <= min(_SHORT, longest // 2) and sequence.request.slots <= self._spare

    def _holders(self, spare: bool) -> list[Sequence]:
        return [each for each in self.running if self._tickets[each].on_spare_slots == spare]

    def _has_room(self, sequence: Sequence, *, spare: bool) -> bool:
        held, wanted = sum(len(each.slots) for each in self._holders(spare)), sequence.request.slots
        return wanted <= len(self._free) and (
            not held or held + wanted <= (self._spare if spare else self._max_running)
        )

    def _make_room(self, sequence: Sequence, *, spare: bool) -> bool:
        """The stalled sequences that have least to compute again go first."""
        stalled = sorted((each for each in self._holders(spare) if each.stalled), key=lambda each: -each.computed)
        while stalled and not self._has_room(sequence, spare=spare):
            self.preempt(stalled.pop())
        return self._has_room(sequence, spare=spare)

    def _start(self, sequence: Sequence, *, spare: bool) -> None:
        """In the lowest free slots, since a step's size is that of its highest."""
        sequence.slots = tuple(heapq.heappop(self._free) for _ in range(sequence.request.slots))
        ticket = self._tickets[sequence]
        ticket.last_turn, ticket.on_spare_slots = self._turn, spare
        self.waiting.remove(sequence)
        self.running.append(sequence)

    def _participants(self) -> list[Sequence]:
        """In the order in which they draw on the budget."""
        ready = [each for each in self.running if not each.paused]
        if not ready:
            return []
        overdue = min(ready, key=lambda each: (self._tickets[each].last_turn, -each.pending))
        ready.sort(key=lambda each: (each is not overdue, each.delivered > 0, each.pending))
        chosen: list[Sequence] = []
        slots = 0
        for sequence in ready:
            if not chosen or slots + len(sequence.slots) <= self._max_running:
                chosen.append(sequence)
                slots += len(sequence.slots)
        return chosen

    def _share_budget(self, sequences: list[Sequence]) -> list[Chunk]:
        """Single tokens are outside the budget."""
        chunks = [Chunk(each, 1) for each in sequences if each.pending == 1]
        prompts = [each for each in sequences if each.pending > 1]
        tokens, rows = self._sizes.tokens, self._sizes.readout_rows
        for sequence in prompts:
            first = sequence is prompts[0]
            share = 2 if first and len(prompts) > 1 else 1
            length = max(int(first), self._affordable(sequence, tokens // share, rows // share))
            if length:
                chunks.append(Chunk(sequence, length))
                read = sequence.request.positions_read(sequence.delivered, sequence.computed + length)
                tokens -= length * len(sequence.slots)
                rows = max(0, rows - len(read) * sequence.read_cost)
        return chunks

    def _affordable(self, sequence: Sequence, tokens: int, rows: int) -> int:
        length = min(sequence.pending, tokens // len(sequence.slots), self._sizes.chunk)
        read = sequence.request.positions_read(sequence.delivered, sequence.computed + length)
        if len(read) and len(read) > (positions := rows // sequence.read_cost):
            length = int(read[positions]) - sequence.computed
        first = self._sizes.first_chunk
        if len(read) and read[0] < first and not sequence.delivered and sequence.pending > 2 * first:
            return min(length, first)
        # Equal chunks over the rest, so that the last is not too short for the matrix rate.
        return length and ceil_div(sequence.pending, ceil_div(sequence.pending, length))
