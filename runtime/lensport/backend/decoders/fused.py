"""The fused decoder runs any mix of prompt chunks and single tokens in one step, over a slot cache.

Tokens go through the blocks *packed*, one after another, so the large products do no work on padding. Attention sees
them *padded*, with one row for each slot. For example, if slot 0 gets three tokens and slot 1 gets one:

    packed tokens   a0 a1 a2 b0
    packing         [0, 1, 2, 3]             each token's place in the flattened [slots, longest]
    padding         [[0, 1, 2], [3, 0, 0]]   the token at each place, or token 0 as a filler

Recurrent layers see the tokens in order of slot, through `slot_order` and back through `token_order`. A captured step
has fixed shapes, so there token i is simply the token of slot i.
"""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lensport.backend.activations import StepActivations, activation_buffer
from lensport.backend.buffers import FLOAT, Buffer, power_of_two
from lensport.backend.decoders.decoder import DecoderShape, SequenceInput, edit_inputs
from lensport.backend.decoders.slot_cache import SlotCache
from lensport.backend.memory import Memory
from lensport.backend.session import Call, CapturedRun, Inputs, Session
from lensport.backend.staging import Staging

Arrays = dict[str, NDArray[Any]]
# The bindings of the cache are kept for this many different ranges of slots.
_KEPT_BINDINGS = 64
# One captured step can hold this many edits, counting one for each site and request.
_CAPTURED_EDITS = 256


class FusedDecoder:
    """The `Decoder` of the fast path, on a CPU and on CUDA."""

    def __init__(
        self, memory: Memory, session: Session, cache: SlotCache, shape: DecoderShape, max_tokens: int
    ) -> None:
        self.cache = cache
        self.recurrent = cache.is_recurrent
        self._memory = memory
        self._session = session
        self._shape = shape
        self._vectors = activation_buffer(memory, shape.sites, max_tokens, shape.width)
        self._inputs, self._step_inputs = Staging(memory), Staging(memory)
        self._edit_table = memory.zeros((_CAPTURED_EDITS, shape.edit_rows, shape.width), FLOAT)
        self._written_edits = np.zeros(0, FLOAT)
        # Binding every state takes longer than a thin model's whole step, so the bound calls are kept.
        self._call_over = lru_cache(_KEPT_BINDINGS)(lambda slots: session.call().bind(*cache.bindings(slots)))
        # The key is the number of slots and the number of rounds of edits.
        self._captured: dict[tuple[int, int], CapturedRun] = {}

    def capture(self, rounds: Sequence[int]) -> list[StepActivations]:
        """Capture the steps that give each slot one token, for each size of batch and each number of `rounds` of edits.

        All slots are idle meanwhile, since capturing runs a step more than once. Returns the activations of each size.
        """
        sizes = sorted({self._bucket_of(slot) for slot in range(self.cache.size.slots)})
        longest = np.array(self.cache.size.capacity, np.int32)
        steps = [StepActivations(self._vectors, self._shape.sites, size, [], captured=True) for size in sizes]
        for step in steps:
            states, next_states = self.cache.bindings(range(step.tokens))
            for count in rounds:
                staged = self._upload_step([], edit_inputs([], self._shape), step.tokens, count)
                inputs: Inputs = {**states, **staged, "edit_vectors": self._edit_table, "longest": longest}
                self._captured[step.tokens, count] = self._session.capture(inputs, next_states | _residuals(step))
        return steps

    def batch_key(self, slot: int, start: int, length: int) -> Hashable:
        return None

    def run(self, seqs: Sequence[SequenceInput], *, project: bool) -> StepActivations:
        """Launch a captured step if each sequence has one token and that shape was captured, or else run it packed."""
        for seq in seqs:
            self.cache.lengths[seq.slot] = seq.end
        edits = edit_inputs(seqs, self._shape)
        if all(len(seq.token_ids) == 1 for seq in seqs) and len(edits["edit_vectors"]) <= _CAPTURED_EDITS:
            size = self._bucket_of(max(seq.slot for seq in seqs))
            rounds = len(edits["edit_index"])
            rounds = rounds and power_of_two(rounds)
            if (size, rounds) in self._captured:
                return self._run_captured(seqs, edits, size, rounds)
        return self._run_packed(seqs, edits)

    def release(self, slot: int) -> None:
        self.cache.clear(slot)

    def checkpoint(self, slot: int) -> None:
        self.cache.checkpoint(slot)

    def reuse(self, source: int, target: int, length: int) -> None:
        self.cache.reuse(source, target, length)

    def _run_packed(self, seqs: Sequence[SequenceInput], edits: Arrays) -> StepActivations:
        """Run a step of any shape, over the range of slots from the lowest to the highest that it uses."""
        slots = range(min(seq.slot for seq in seqs), max(seq.slot for seq in seqs) + 1)
        counts = np.array([len(seq.token_ids) for seq in seqs])
        offsets = counts.cumsum() - counts
        tokens = int(counts.sum())
        longest = int(counts.max())
        # This is each token's index within its own sequence's input.
        within = np.arange(tokens) - np.repeat(offsets, counts)
        packing = np.repeat([(seq.slot - slots.start) * longest for seq in seqs], counts) + within
        padding = np.zeros(len(slots) * longest, np.int64)
        padding[packing] = np.arange(tokens)
        arrays = {
            "token_ids": np.array([i for seq in seqs for i in seq.token_ids], np.int64)[:, None],
            "positions": (np.repeat([seq.start for seq in seqs], counts) + within)[:, None],
            "packing": packing,
            "padding": padding.reshape(len(slots), longest),
            **self._slot_inputs(seqs, slots),
            **edits,
            "edit_index": edits["edit_index"][..., None],
        }
        if self.recurrent:
            places = np.repeat([arrays["slot_offsets"][seq.slot - slots.start] for seq in seqs], counts) + within
            arrays |= {"token_order": places, "slot_order": np.zeros(len(arrays["real_tokens"]), np.int64)}
            arrays["slot_order"][places] = np.arange(tokens)
        bound = np.array(self.cache.lengths.max(), np.int32)
        inputs: Inputs = {**self._inputs.upload(arrays), "longest": bound}
        activations = StepActivations(self._vectors, self._shape.sites, tokens, offsets.tolist())
        call: Call = self._call_over(slots)
        call.bind(inputs, _residuals(activations)).run()
        return activations

    def _run_captured(self, seqs: Sequence[SequenceInput], edits: Arrays, size: int, rounds: int) -> StepActivations:
        table = edits["edit_vectors"]
        if rounds and not np.array_equal(table, self._written_edits):
            self._memory.write(self._edit_table.rows(0, len(table)), table)
            self._written_edits = table
        self._upload_step(seqs, edits, size, rounds)
        self._captured[size, rounds]()
        return StepActivations(self._vectors, self._shape.sites, size, [seq.slot for seq in seqs], captured=True)

    def _upload_step(self, seqs: Sequence[SequenceInput], edits: Arrays, size: int, rounds: int) -> dict[str, Buffer]:
        """Upload a captured step's inputs. Spare rounds and idle slots get edit 0, which changes nothing."""
        slots = np.array([seq.slot for seq in seqs], np.int64)
        in_order = np.arange(size)
        token_ids, positions = np.zeros((2, size, 1), np.int64)
        token_ids[slots, 0] = [seq.token_ids[0] for seq in seqs]
        positions[slots, 0] = [seq.start for seq in seqs]
        index = np.zeros((rounds, self._shape.sites, size), np.int64)
        twins = np.arange(size)
        index[: len(edits["edit_index"]), :, slots] = edits["edit_index"]
        twins[slots] = slots[edits["edit_twins"]]
        arrays = {
            "token_ids": token_ids,
            "positions": positions,
            "packing": in_order,
            "padding": in_order[:, None],
            "edit_index": index[..., None],
            "edit_twins": twins,
            **self._slot_inputs(seqs, range(size)),
        }
        if self.recurrent:
            arrays |= {"token_order": in_order, "slot_order": in_order}
        return self._step_inputs.upload(arrays)

    def _slot_inputs(self, seqs: Sequence[SequenceInput], slots: range) -> Arrays:
        """Build the inputs that have an entry for each slot.

        A slot with a count of 0 is idle, and its state stays as it is. Recurrent layers give it one filler token.
        """
        counts = np.zeros(len(slots), np.int32)
        for seq in seqs:
            counts[seq.slot - slots.start] = len(seq.token_ids)
        arrays = {"counts": counts, "last_positions": np.maximum(self.cache.lengths[slots.start : slots.stop] - 1, 0)}
        if self.recurrent:
            filled = np.maximum(counts, 1)
            busy = (counts > 0)[:, None, None]
            offsets = np.concatenate([[0], filled.cumsum()], dtype=np.int32)
            arrays |= {"slot_offsets": offsets, "busy_slots": busy, "real_tokens": np.repeat(busy, filled, 0)}
        return arrays

    def _bucket_of(self, highest_slot: int) -> int:
        """Return the size of the smallest captured batch that includes this slot."""
        return min(power_of_two(highest_slot + 1), self.cache.size.slots)


def _residuals(activations: StepActivations) -> dict[str, Buffer]:
    sites, tokens, width = activations.residuals.shape
    return {"residuals": activations.residuals.reshaped(sites, tokens, 1, width)}
