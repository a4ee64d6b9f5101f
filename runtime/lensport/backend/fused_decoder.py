"""Run the fused decoder over a slot cache: any mix of prompts and steps, at the cost of their own tokens.

Tokens go through the blocks packed, one after another. Attention sees them padded, with a row for each slot, and
recurrent layers see them in order of slot.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lensport.backend.buffers import FLOAT, Buffer, power_of_two
from lensport.backend.decoder import Activations, Feed, edit_inputs
from lensport.backend.memory import Memory
from lensport.backend.session import Call, Inputs, Session
from lensport.backend.slot_cache import SlotCache
from lensport.backend.staging import Staging

_KEPT_BINDINGS = 64


@dataclass(frozen=True, slots=True)
class FusedSessions:
    """`editing` can do any step. `plain` is the same with no edits, and `step` takes one token for each slot."""

    editing: Session
    plain: Session | None = None
    step: Session | None = None


class FusedDecoder:
    def __init__(
        self, memory: Memory, sessions: FusedSessions, cache: SlotCache, *, sites: int, width: int, max_tokens: int
    ) -> None:
        self.cache = cache
        self._sessions, self._sites, self._width = sessions, sites, width
        self._vectors = memory.zeros((2 * sites * max_tokens, width), FLOAT)
        self._inputs, self._step_inputs = Staging(memory), Staging(memory)
        # Binding every state takes longer than a thin model's whole step.
        self._call_over = lru_cache(_KEPT_BINDINGS)(lambda session, slots: session.call().bind(*cache.bindings(slots)))
        buckets = sorted({self._bucket_of(slot) for slot in range(cache.size.slots)})
        self._replays = {size: self._capture(sessions.step, size) for size in buckets} if sessions.step else {}

    def batch_key(self, slot: int, start: int, length: int) -> Hashable:
        return None

    def run(self, feeds: Sequence[Feed], *, project: bool) -> Activations:
        for feed in feeds:
            self.cache.lengths[feed.slot] = feed.end
        edited = any(feed.edits for feed in feeds)
        if self._replays and not edited and all(len(feed.token_ids) == 1 for feed in feeds):
            return self._replay(feeds)
        return self._run_packed(feeds, None if edited else self._sessions.plain)

    def release(self, slot: int) -> None:
        self.cache.clear(slot)

    def _run_packed(self, feeds: Sequence[Feed], plain: Session | None) -> Activations:
        slots = range(min(feed.slot for feed in feeds), max(feed.slot for feed in feeds) + 1)
        counts = np.array([len(feed.token_ids) for feed in feeds])
        offsets, tokens, longest = counts.cumsum() - counts, int(counts.sum()), int(counts.max())
        within = np.arange(tokens) - np.repeat(offsets, counts)
        packing = np.repeat([(feed.slot - slots.start) * longest for feed in feeds], counts) + within
        padding = np.zeros(len(slots) * longest, np.int64)
        padding[packing] = np.arange(tokens)
        arrays = {
            "token_ids": np.array([i for feed in feeds for i in feed.token_ids], np.int64)[:, None],
            "positions": (np.repeat([feed.start for feed in feeds], counts) + within)[:, None],
            "packing": packing,
            "padding": padding.reshape(len(slots), longest),
            **self._slot_inputs(feeds, slots),
        }
        if "slot_offsets" in arrays:
            places = np.repeat([arrays["slot_offsets"][feed.slot - slots.start] for feed in feeds], counts) + within
            arrays |= {"token_order": places, "slot_order": np.zeros(len(arrays["real_tokens"]), np.int64)}
            arrays["slot_order"][places] = np.arange(tokens)
        if plain is None:
            arrays |= edit_inputs(feeds, self._sites, self._width)
            arrays["edit_index"] = arrays["edit_index"][..., None]
        inputs: Inputs = {**self._inputs.upload(arrays), "longest": np.array(self.cache.lengths.max(), np.int32)}
        call: Call = self._call_over(plain or self._sessions.editing, slots)
        call.bind(inputs, self._residuals(tokens)).run()
        return Activations(self._vectors, tokens, offsets.tolist())

    def _replay(self, feeds: Sequence[Feed]) -> Activations:
        size = self._bucket_of(max(feed.slot for feed in feeds))
        self._upload_step(feeds, size)
        self._replays[size].run()
        return Activations(self._vectors, size, [feed.slot for feed in feeds], replayed=True)

    def _capture(self, session: Session, size: int) -> Call:
        """With every slot idle, since capturing runs the step more than once."""
        inputs, outputs = self.cache.bindings(range(size))
        longest = np.array(self.cache.size.capacity, np.int32)
        return session.capture(
            {**inputs, **self._upload_step([], size), "longest": longest}, outputs | self._residuals(size)
        )

    def _upload_step(self, feeds: Sequence[Feed], size: int) -> dict[str, Buffer]:
        token_ids, positions = np.zeros((2, size, 1), np.int64)
        for feed in feeds:
            token_ids[feed.slot], positions[feed.slot] = feed.token_ids, feed.start
        arrays = {"token_ids": token_ids, "positions": positions, **self._slot_inputs(feeds, range(size))}
        return self._step_inputs.upload(arrays)

    def _slot_inputs(self, feeds: Sequence[Feed], slots: range) -> dict[str, NDArray[Any]]:
        """A slot with a count of 0 is idle, and its state stays as it is. Recurrent layers give it one filler token."""
        counts = np.zeros(len(slots), np.int32)
        for feed in feeds:
            counts[feed.slot - slots.start] = len(feed.token_ids)
        arrays = {"counts": counts, "last_positions": np.maximum(self.cache.lengths[slots.start : slots.stop] - 1, 0)}
        if self.cache.is_recurrent:
            filled, busy = np.maximum(counts, 1), (counts > 0)[:, None, None]
            offsets = np.concatenate([[0], filled.cumsum()], dtype=np.int32)
            arrays |= {"slot_offsets": offsets, "busy_slots": busy, "real_tokens": np.repeat(busy, filled, 0)}
        return arrays

    def _residuals(self, tokens: int) -> dict[str, Buffer]:
        return {"residuals": self._vectors.reshaped(self._sites, tokens, 1, self._width)}

    def _bucket_of(self, highest_slot: int) -> int:
        return min(power_of_two(highest_slot + 1), self.cache.size.slots)
