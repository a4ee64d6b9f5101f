"""WebGPU's decoder: one sequence in each run, and a cache of its own for each sequence.

WebGPU's buffers have no views, and its attention can't leave a row idle, so sequences can't share an allocation. The
residuals come to the host, where rows can be picked from them.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from lensport.backend.activations import StepActivations, activation_buffer
from lensport.backend.buffers import Floats, equal_parts, round_up
from lensport.backend.decoders.decoder import DecoderShape, SequenceInput, edit_inputs, is_recurrent, shape_of
from lensport.backend.memory import HostMemory, host_view
from lensport.backend.opaque import DeviceTensor, OpaqueSession, Upload
from lensport_schemas.manifest import State

# A new cache is half as long again as is needed, and a multiple of 128 tokens long, so that it is seldom copied.
_CAPACITY_MULTIPLE = 128
_GROWTH = 1.5


@dataclass(frozen=True, slots=True)
class SingleSessions:
    """The sessions of WebGPU's decoder.

    `plain` runs unedited tokens. `editing` also stops at each site for a loop that the CPU drives. Both take at most
    `longest_run` tokens at once. `resize` shortens or extends a cache.
    """

    plain: OpaqueSession
    editing: OpaqueSession
    resize: OpaqueSession
    longest_run: int


@dataclass(slots=True)
class _Cache:
    """One sequence's state on the device.

    Keys and values are updated in place. Each run makes new tensors of recurrent state, so a checkpoint only has to
    keep the old ones.
    """

    attention: dict[str, DeviceTensor]
    recurrent: dict[str, DeviceTensor]
    capacity: int
    length: int = 0
    checkpoint: dict[str, DeviceTensor] = field(default_factory=dict)


class SingleDecoder:
    """The `Decoder` for WebGPU, which runs the sequences of a step one after another."""

    def __init__(
        self, sessions: SingleSessions, upload: Upload, states: Sequence[State], shape: DecoderShape, max_tokens: int
    ) -> None:
        self.recurrent = is_recurrent(states)
        self._sessions = sessions
        self._upload = upload
        self._states = states
        self._shape = shape
        self._vectors = activation_buffer(HostMemory(), shape.sites, max_tokens, shape.width)
        self._caches: dict[int, _Cache] = {}

    def batch_key(self, slot: int, start: int, length: int) -> Hashable:
        """Let any sequences share a step. They run in turn, but they still share its readout."""
        return None

    def run(self, seqs: Sequence[SequenceInput], *, project: bool) -> StepActivations:
        counts = np.array([len(seq.token_ids) for seq in seqs])
        offsets = (counts.cumsum() - counts).tolist()
        activations = StepActivations(self._vectors, self._shape.sites, int(counts.sum()), offsets)
        residuals = host_view(activations.residuals)
        # This goes backwards, since a twin comes after the sequence that needs its residuals.
        for seq, offset in reversed(list(zip(seqs, offsets, strict=True))):
            count = len(seq.token_ids)
            has_twin = any(edit.needs_twin for edit in seq.edits)
            own = residuals[:, offset : offset + count]
            twin = residuals[:, offset + count : offset + 2 * count]
            for part in equal_parts(count, self._sessions.longest_run):
                run = replace(seq, start=seq.start + part.start, token_ids=seq.token_ids[part])
                own[:, part] = self._run_one(run, twin[:, part] if has_twin else None)
        return activations

    def release(self, slot: int) -> None:
        self._caches.pop(slot, None)

    def checkpoint(self, slot: int) -> None:
        self._caches[slot].checkpoint = self._caches[slot].recurrent

    def reuse(self, source: int, target: int, length: int) -> None:
        cache = self._caches[source]
        if source != target or length < cache.length:
            attention = self._resized(cache, length, cache.capacity)
            self._caches[target] = _Cache(attention, cache.checkpoint, cache.capacity, length, cache.checkpoint)

    def _run_one(self, seq: SequenceInput, twin: Floats | None) -> Floats:
        """Run one sequence's tokens, and return their residuals. Those and the twin's are `[sites, tokens, width]`."""
        cache = self._cache_for(seq)
        inputs = {
            "token_ids": np.array(seq.token_ids, np.int64)[:, None],
            "positions": np.arange(seq.start, seq.end)[:, None],
            "last_positions": np.array([seq.end - 1], np.int32),
            "longest": np.array(seq.end, np.int32),
            **cache.attention,
            **cache.recurrent,
        }
        session = self._sessions.plain
        if seq.edits:
            edits = edit_inputs([seq], self._shape)
            session = self._sessions.editing
            if twin is None:
                twin = np.zeros((self._shape.sites, len(seq.token_ids), self._shape.width), np.float32)
            inputs |= {
                "edit_vectors": edits["edit_vectors"],
                "edit_index": edits["edit_index"][..., None],
                "twin_residuals": np.ascontiguousarray(twin[:, :, None]),
            }
        next_states = {state.output: cache.attention.get(state.input) for state in self._states}
        found = session.run(inputs, ["residuals"], next_states)
        cache.recurrent = {state.input: found[state.output] for state in self._states if state.input in cache.recurrent}
        cache.length = seq.end
        residuals: Floats = found["residuals"][:, :, 0]
        return residuals

    def _cache_for(self, seq: SequenceInput) -> _Cache:
        """Return the slot's cache, first making it or extending it if these tokens would not fit."""
        capacity = round_up(min(math.ceil(_GROWTH * seq.end), seq.max_length), _CAPACITY_MULTIPLE)
        cache = self._caches.get(seq.slot)
        if cache is None:
            cache = self._caches[seq.slot] = _Cache({}, {}, capacity)
            for state in self._states:
                zeros = self._upload(np.zeros(shape_of(state, 1, capacity), np.float32))
                (cache.attention if "length" in state.shape else cache.recurrent)[state.input] = zeros
        elif seq.end > cache.capacity:
            cache.attention = self._resized(cache, cache.length, capacity)
            cache.capacity = capacity
        return cache

    def _resized(self, cache: _Cache, length: int, capacity: int) -> dict[str, DeviceTensor]:
        """Return new keys and values with room for `capacity` tokens, which hold the first `length` and then zeros."""
        resized = {}
        for name, tensor in cache.attention.items():
            _, heads, _, width = tensor.shape()
            sizes = {"length": np.array([length]), "zeros_shape": np.array([1, heads, capacity - length, width])}
            resized[name] = self._sessions.resize.run({"state": tensor, **sizes}, (), {"resized": None})["resized"]
        return resized
