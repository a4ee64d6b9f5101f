"""The scheduler, which decides what each step computes. It uses no tensor, thread or clock.

- Every generating sequence gets one token. Prompts share a budget of tokens: new ones first, then the shortest.
- Before them, the sequence that has gone longest without a turn gets up to half the budget, so none starves.
- Sequences start in the order in which they came. A few spare slots let a short one pass long ones that are
  running, and it then takes part in every step beside them.
- A sequence whose reader has stalled gives up its slots to one that is waiting.

A step is `schedule`, then the runner's work, then `update` with each chunk's result.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from lensport.backend.backend import StepSizes
from lensport.backend.buffers import ceil_div
from lensport.engine.sequence import Chunk, ChunkResult, Reader, Sequence, Status
from lensport.engine.slots import CacheKey, Prefix, SlotManager, SlotOperation

# This many slots are kept beyond `max_running`, so that a short request need not wait behind long ones.
SPARE_SLOTS = 2
# Only a request of at most this many tokens may use the spare slots.
_SHORT = 512


@dataclass(frozen=True, slots=True)
class Step:
    """The work of one step. The `operations` on cache slots are done before the chunks run."""

    chunks: list[Chunk]
    operations: list[SlotOperation]


@dataclass(slots=True)
class _Ticket:
    """What the scheduler notes about a sequence. `last_turn` is the number of the last step that it was in."""

    arrival: int
    cache_key: CacheKey
    last_turn: int = 0
    on_spare_slots: bool = False


class Scheduler:
    """Keeps the running and the waiting sequences, and chooses each step's chunks.

    The running sequences hold at most `max_running` slots, unless a single one needs more. Short sequences may also run
    on the spare slots.
    """

    def __init__(self, slots: SlotManager, max_running: int, sizes: StepSizes) -> None:
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        self._slots = slots
        self._sizes = sizes
        # Where the cache has fewer slots than were asked for, a quarter of them at most are spare.
        self._spare = min(SPARE_SLOTS, max(slots.slots - max_running, slots.slots // 4))
        self._max_running = min(max_running, slots.slots - self._spare)
        self._tickets: dict[Sequence, _Ticket] = {}
        self._arrivals = itertools.count()
        self._turn = 0

    def add(self, sequence: Sequence) -> None:
        self._tickets[sequence] = _Ticket(next(self._arrivals), sequence.request.cache_key)
        self.waiting.append(sequence)

    def schedule(self) -> Step:
        """Start whichever waiting sequences fit, and return the next step's work."""
        self._admit()
        self._turn += 1
        chunks = self._share_budget(self._participants())
        for chunk in chunks:
            self._tickets[chunk.sequence].last_turn = self._turn
        return Step(chunks, self._slots.take_operations())

    def update(self, chunk: Chunk, result: ChunkResult) -> None:
        """Move a sequence on by what its chunk gave."""
        sequence = chunk.sequence
        sequence.advance(result)
        if chunk.checkpoint:
            sequence.checkpoint = sequence.computed
        if sequence.complete:
            self.finish(sequence)

    def follow_reader(self, sequence: Sequence, reader: Reader) -> None:
        sequence.reader = reader

    def finish(self, sequence: Sequence, *, failed: bool = False) -> None:
        """End a sequence, early or not. Unless its last step `failed`, what it has computed becomes a prefix."""
        if sequence.status is Status.RUNNING:
            self._preempt(sequence, failed=failed)
        self.waiting.remove(sequence)
        del self._tickets[sequence]
        sequence.status = Status.FINISHED

    def isolate(self, sequence: Sequence) -> None:
        """After a failed step, start a sequence again from nothing, in steps of its own."""
        self._preempt(sequence, failed=True)
        sequence.isolated = True
        sequence.cached_tokens = 0

    def _preempt(self, sequence: Sequence, *, failed: bool = False) -> None:
        """Take a sequence's slots away. It goes back to waiting, and keeps its place in the order of arrival."""
        if failed:
            self._slots.release(sequence.slots)
        else:
            self._slots.keep(self._prefix_of(sequence))
        sequence.status, sequence.slots, sequence.computed = Status.WAITING, (), 0
        self.running.remove(sequence)
        self.waiting.append(sequence)
        self.waiting.sort(key=lambda each: self._tickets[each].arrival)

    def _prefix_of(self, sequence: Sequence) -> Prefix:
        request = sequence.request
        return Prefix(
            slots=sequence.slots,
            key=self._tickets[sequence].cache_key,
            token_ids=np.array(sequence.token_ids[: sequence.computed], np.int64),
            settled=min(request.turn_end or len(request.token_ids), sequence.computed),
            checkpoint=sequence.checkpoint,
        )

    def _admit(self) -> None:
        """Start the waiting sequences in order. Once one finds no room, later ones may only take spare slots."""
        blocked = False
        for sequence in [each for each in self.waiting if each.reader is Reader.READY]:
            if not blocked and self._has_room(sequence, spare=False):
                self._start(sequence, spare=False)
            elif self._may_pass(sequence) and self._make_room(sequence, spare=True):
                self._start(sequence, spare=True)
            elif not blocked and self._make_room(sequence, spare=False):
                self._start(sequence, spare=False)
            else:
                blocked = True

    def _may_pass(self, sequence: Sequence) -> bool:
        """Whether a sequence is short enough to use the spare slots."""
        longest = max((each.max_length for each in self.running), default=0)
        return sequence.max_length <= min(_SHORT, longest // 2) and sequence.request.slots <= self._spare

    def _holders(self, spare: bool) -> list[Sequence]:
        return [each for each in self.running if self._tickets[each].on_spare_slots == spare]

    def _has_room(self, sequence: Sequence, *, spare: bool) -> bool:
        held = sum(len(each.slots) for each in self._holders(spare))
        wanted = sequence.request.slots
        return wanted <= self._slots.available and (
            not held or held + wanted <= (self._spare if spare else self._max_running)
        )

    def _make_room(self, sequence: Sequence, *, spare: bool) -> bool:
        """Preempt stalled sequences until this one fits. Those with the least to compute again go first."""
        stalled = [each for each in self._holders(spare) if each.reader is Reader.STALLED]
        stalled.sort(key=lambda each: -each.computed)
        while stalled and not self._has_room(sequence, spare=spare):
            self._preempt(stalled.pop())
        return self._has_room(sequence, spare=spare)

    def _start(self, sequence: Sequence, *, spare: bool) -> None:
        ticket = self._tickets[sequence]
        found = self._slots.allocate(sequence.request.slots, ticket.cache_key, sequence.token_ids, sequence.reusable)
        sequence.status, sequence.slots = Status.RUNNING, found.slots
        sequence.computed, sequence.checkpoint = found.cached, found.checkpoint
        if not sequence.delivered:
            sequence.cached_tokens = found.cached
        ticket.last_turn, ticket.on_spare_slots = self._turn, spare
        self.waiting.remove(sequence)
        self.running.append(sequence)

    def _participants(self) -> list[Sequence]:
        """The sequences that take part in this step, in the order in which they draw on the budget."""
        ready = [each for each in self.running if each.reader is Reader.READY]
        if not ready:
            return []
        overdue = min(ready, key=lambda each: (self._tickets[each].last_turn, -each.pending))
        return sorted(ready, key=lambda each: (each is not overdue, each.delivered > 0, each.pending))

    def _share_budget(self, sequences: list[Sequence]) -> list[Chunk]:
        """Give each sequence its chunk. A chunk of a single token does not count against the budget."""
        chunks = [self._chunk(each, 1) for each in sequences if each.pending == 1]
        prompts = [each for each in sequences if each.pending > 1]
        tokens = self._sizes.tokens
        rows = self._sizes.readout_rows
        for sequence in prompts:
            first = sequence is prompts[0]
            # The first prompt takes at most half the budget if others wait, and always gets at least one token.
            share = 2 if first and len(prompts) > 1 else 1
            length = max(int(first), self._affordable(sequence, tokens // share, rows // share))
            if length:
                chunks.append(self._chunk(sequence, length))
                read = sequence.request.positions_read(sequence.delivered, sequence.computed + length)
                tokens -= length * len(sequence.slots)
                rows = max(0, rows - len(read) * sequence.read_cost)
        return chunks

    def _chunk(self, sequence: Sequence, length: int) -> Chunk:
        return Chunk(sequence, length, checkpoint=length == self._until_checkpoint(sequence))

    def _until_checkpoint(self, sequence: Sequence) -> int | None:
        """Return the tokens left before a chunk must end for a copy of its recurrent state, or None."""
        left = (sequence.request.turn_end or 0) - sequence.computed
        return left if self._slots.keeps_checkpoints and left > 0 else None

    def _affordable(self, sequence: Sequence, tokens: int, rows: int) -> int:
        """The length of a prompt's next chunk, given the `tokens` and the readout's `rows` that are left."""
        pending = self._until_checkpoint(sequence) or sequence.pending
        length = min(pending, tokens // len(sequence.slots), self._sizes.chunk)
        # Concepts' scores alone cost too little to count, or to be worth a small first chunk.
        read = sequence.request.positions_read(sequence.delivered, sequence.computed + length)
        read = read if sequence.read_cost else read[:0]
        if len(read) and len(read) > (positions := rows // sequence.read_cost):
            length = int(read[positions]) - sequence.computed
        first = self._sizes.first_chunk
        if len(read) and read[0] < sequence.computed + first and not sequence.delivered and pending > 2 * first:
            return min(length, first)
        # The remaining chunks get equal lengths: 130 tokens become 65 and 65, since a chunk of 2 would run slowly.
        return length and ceil_div(pending, ceil_div(pending, length))
