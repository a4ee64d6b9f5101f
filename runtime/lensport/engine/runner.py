"""Run one step on a backend: the decoder, then J, then one readout for all the step's sequences."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lensport.backend.activations import Column, StepActivations
from lensport.backend.backend import Backend
from lensport.backend.buffers import Floats, Ints
from lensport.backend.decoders.decoder import SequenceInput
from lensport.backend.projection import ProjectionRequest
from lensport.backend.readouts.readout import Query, Reading
from lensport.backend.sampling import SamplingParams
from lensport.bundle.folder import Bundle
from lensport.engine.logprobs import TokenLogprobs, logprobs_of, queries_for
from lensport.engine.request import FinishReason, RequestOutput
from lensport.engine.scoring import HostResiduals
from lensport.engine.sequence import Chunk, ChunkResult, Sequence
from lensport.engine.slots import Clear, SlotOperation
from lensport.errors import NonFinite

Outcome = ChunkResult | NonFinite


@dataclass(slots=True)
class _ChunkState:
    """What a step has worked out so far for one chunk.

    `readout` and `next_token` are the indices of its queries among the step's.
    """

    sequence: Sequence
    end: int
    read: Ints  # positions
    tokens: Ints  # the same, as the step's tokens
    last_token: int
    readout: int | None = None
    next_token: int | None = None
    next_row: int = 0
    activations: Floats | None = None
    probes: NDArray[np.float64] | None = None
    scores: Floats | None = None
    token_logprobs: TokenLogprobs | None = None


class ModelRunner:
    """Runs the model on the chunks that the scheduler has chosen. It never changes a sequence."""

    def __init__(self, backend: Backend, bundle: Bundle) -> None:
        self.backend = backend
        self.bundle = bundle
        self._model_output = Column(len(bundle.sites) - 1)
        self._eos_ids = frozenset(bundle.manifest.lensport.text.eos_ids)

    def prepare_slots(self, operations: list[SlotOperation]) -> None:
        """Clear and copy cache slots as the scheduler has decided."""
        for operation in operations:
            if isinstance(operation, Clear):
                self.backend.decoder.release(operation.slot)
            else:
                self.backend.decoder.reuse(operation.source, operation.target, operation.length)

    def batches(self, chunks: list[Chunk]) -> list[list[Chunk]]:
        """Split the chunks into groups that can each run as one `step`."""
        groups: dict[Hashable, list[Chunk]] = defaultdict(list)
        for chunk in sorted(chunks, key=lambda chunk: chunk.sequence.slots):
            sequence = chunk.sequence
            key = self.backend.decoder.batch_key(sequence.slots[0], sequence.computed, chunk.length)
            groups[sequence if sequence.isolated else key].append(chunk)
        return list(groups.values())

    def step(self, chunks: list[Chunk]) -> list[Outcome]:
        """Run a batch, and return each chunk's result, or its error.

        If it raises, the chunks' slots may have moved on, and must be cleared: recurrent state can't be stepped twice.
        """
        activations, chunk_states = self._decode(chunks)
        self._project(activations, chunk_states)
        rows = [activations.rows(state.sequence.request.columns, state.tokens) for state in chunk_states]
        queries: list[Query] = []
        for state, own in zip(chunk_states, rows, strict=True):
            self._ask(state, own, activations, queries)
        readings = self.backend.readout.read(activations.vectors, queries)
        for state, own in zip(chunk_states, rows, strict=True):
            self._download(activations, state, own)
        self._score(activations, chunk_states)
        self._read_token_logprobs(activations, chunk_states, readings)
        return [self._outcome(state, readings) for state in chunk_states]

    def _decode(self, chunks: list[Chunk]) -> tuple[StepActivations, list[_ChunkState]]:
        """Run the decoder on all the chunks, and on the twins of those that have a swap."""
        seqs: list[SequenceInput] = []
        firsts = []
        for chunk in chunks:
            sequence = chunk.sequence
            start = chunk.sequence.computed
            token_ids = sequence.token_ids[start : start + chunk.length]
            own, *twins = sequence.slots
            firsts.append(len(seqs))
            seqs.append(SequenceInput(own, start, token_ids, sequence.max_length, sequence.request.edits))
            seqs += [SequenceInput(twin, start, token_ids, sequence.max_length) for twin in twins]
        project = any(column.lens is not None for chunk in chunks for column in chunk.sequence.request.columns)
        activations = self.backend.decoder.run(seqs, project=project)
        chunk_states = []
        for chunk, first in zip(chunks, firsts, strict=True):
            sequence = chunk.sequence
            end = seqs[first].end
            for slot in sequence.slots if chunk.checkpoint else ():
                self.backend.decoder.checkpoint(slot)
            read = sequence.request.positions_read(sequence.delivered, end)
            # A chunk from position 10 that starts at the step's token 4 has a shift of -6, so position 12 is token 6.
            shift = activations.offsets[first] - sequence.computed
            chunk_states.append(_ChunkState(sequence, end, read, read + shift, end - 1 + shift))
        return activations, chunk_states

    def _project(self, activations: StepActivations, chunk_states: list[_ChunkState]) -> None:
        """Multiply by each lens's J the residuals that some chunk reads through that lens."""
        sites: dict[int, set[int]] = defaultdict(set)
        tokens: dict[int, list[int]] = defaultdict(list)
        for state in (state for state in chunk_states if len(state.read)):
            columns = state.sequence.request.columns
            for lens in {column.lens for column in columns if column.lens is not None}:
                sites[lens] |= {column.site for column in columns if column.lens == lens}
                tokens[lens] += state.tokens.tolist()
        requests = [ProjectionRequest(lens, np.array(sorted(sites[lens])), np.sort(tokens[lens])) for lens in sites]
        self.backend.projector.project(activations, requests)

    def _ask(self, state: _ChunkState, rows: Ints, activations: StepActivations, queries: list[Query]) -> None:
        """Add the chunk's queries: for its readout, and for its next token unless the readout has that too."""
        sequence = state.sequence
        request = state.sequence.request
        if rows.size and not request.keep_activations:
            state.readout = len(queries)
            wanted = request.top_k, request.words_only, request.pinned_ids, request.logprobs
            queries.append(Query(rows.ravel(), *wanted, pin_groups=request.pin_groups))
        if sequence.finish_reason or state.end < len(sequence.token_ids):
            return
        greedy = not request.temperature
        is_read = state.readout is not None and state.read[-1] == state.end - 1
        if is_read and greedy and not request.words_only and self._model_output in request.columns:
            state.next_token = state.readout
            state.next_row = rows.size - len(request.columns) + request.columns.index(self._model_output)
            return
        index = state.end - len(request.token_ids)
        sampling = None if greedy else SamplingParams(request.temperature, request.seed, index, request.top_p)
        state.next_token = len(queries)
        queries.append(
            Query(activations.rows([self._model_output], np.array([state.last_token]))[0], 1, sampling=sampling)
        )

    def _download(self, activations: StepActivations, state: _ChunkState, rows: Ints) -> None:
        """Copy to the host the activations that a chunk asks for, and apply its probes."""
        request = state.sequence.request
        if request.keep_activations and rows.size:
            state.activations = self._vectors(activations, rows)
        if request.probes is not None and rows.size:
            probed = activations.rows([Column(site) for site in request.probe_sites], state.tokens)
            residuals = self._vectors(activations, probed)
            state.probes = np.einsum("tsw,pw->tsp", residuals, request.probes, dtype=np.float64)

    def _score(self, activations: StepActivations, chunk_states: list[_ChunkState]) -> None:
        scored = [
            (state, scorer) for state in chunk_states if len(state.read) and (scorer := state.sequence.request.scorer)
        ]
        if scored:
            residuals = HostResiduals(self.backend.memory, activations)
            for state, scorer in scored:
                state.scores = scorer.scores(residuals, state.tokens)

    def _read_token_logprobs(
        self, activations: StepActivations, chunk_states: list[_ChunkState], readings: list[Reading]
    ) -> None:
        """Read the log-probability of each token that a chunk predicts, which includes the one just generated."""
        queries: list[Query] = []
        wanted = []
        for state in chunk_states:
            sequence = state.sequence
            asked = state.sequence.request.token_logprobs
            if asked is None:
                continue
            first = max(asked.first, sequence.delivered + 1)
            token_ids = sequence.token_ids[first : state.end + 1]
            if state.next_token is not None and readings[state.next_token].finite:
                token_ids.append(int(readings[state.next_token].ids[state.next_row, 0]))
            if token_ids:
                # `last_token` is the step's token at position `end - 1`, which predicts position `end`.
                predicting = state.last_token - (state.end - first) + np.arange(len(token_ids))
                wanted.append((state, len(queries), first, token_ids, asked.top))
                queries += queries_for(activations.rows([self._model_output], predicting)[:, 0], token_ids, asked.top)
        answers = self.backend.readout.read(activations.vectors, queries) if queries else []
        for state, start, first, token_ids, top in wanted:
            state.token_logprobs = logprobs_of(answers[start : start + len(token_ids)], first, token_ids, top)

    def _vectors(self, activations: StepActivations, rows: Ints) -> Floats:
        """Copy rows to the host, as `[positions, columns, width]`. Each column's rows lie close, and take one copy."""
        memory = self.backend.memory
        vectors = activations.vectors
        spans = [memory.read(vectors.rows(int(own[0]), int(own[-1] - own[0]) + 1))[own - own[0]] for own in rows.T]
        return np.stack(spans, 1)

    def _outcome(self, state: _ChunkState, readings: list[Reading]) -> Outcome:
        """Collect a chunk's results, or give an error if any of them is not finite."""
        sequence = state.sequence
        start = state.sequence.delivered
        end = state.end
        reading, ahead = (None if place is None else readings[place] for place in (state.readout, state.next_token))
        finite = [found.finite for found in (reading, ahead, state.token_logprobs) if found is not None]
        finite += [bool(np.isfinite(found).all()) for found in (state.activations, state.probes) if found is not None]
        if sequence.request.scorer is not None and state.scores is not None:
            finite.append(sequence.request.scorer.all_finite(state.scores))
        if not all(finite):
            where = f"position {start}" if end == start + 1 else f"positions {start} to {end - 1}"
            return NonFinite(f"the model gave non-finite values (NaN or infinity) at {where}")
        if end <= start:
            return ChunkResult(end, [])
        token_ids = sequence.token_ids[start:end]
        arrays = state.activations, state.probes, state.scores, state.token_logprobs
        outputs = [RequestOutput(start, token_ids, state.read, reading, *arrays)]
        if ahead is None:
            return ChunkResult(end, outputs)
        next_token = int(ahead.ids[state.next_row, 0])
        reason = self._finish_reason(sequence, next_token)
        read = sequence.request.positions_read(end, end + 1)
        if reason and not len(read):
            # Nothing is read at the last token, so the decoder need not see it.
            outputs.append(RequestOutput(end, [next_token], read))
        return ChunkResult(end, outputs, next_token, reason)

    def _finish_reason(self, sequence: Sequence, next_token: int) -> FinishReason | None:
        if next_token in self._eos_ids or self._reaches_stop(sequence, next_token):
            return "stop"
        return "length" if len(sequence.token_ids) + 1 == sequence.max_length else None

    def _reaches_stop(self, sequence: Sequence, next_token: int) -> bool:
        """Whether the next token completes a stop text.

        Each token has at least one byte, so a stop text of n bytes lies within the last n tokens.
        """
        request = sequence.request
        if not request.stop:
            return False
        start = max(len(request.token_ids), len(sequence.token_ids) - max(map(len, request.stop)))
        tail = b"".join(map(self.bundle.prompter.vocabulary.bytes_of, [*sequence.token_ids[start:], next_token]))
        return any(stop in tail for stop in request.stop)


def run_alone(runner: ModelRunner, chunks: list[Chunk]) -> list[tuple[Sequence, RequestOutput]]:
    """Run chunks on a schedule of the caller's own, with no scheduler, and raise the first error."""
    outputs = []
    for batch in runner.batches(chunks):
        for chunk, outcome in zip(batch, runner.step(batch), strict=True):
            if isinstance(outcome, NonFinite):
                raise outcome
            chunk.sequence.advance(outcome)
            outputs += [(chunk.sequence, output) for output in outcome.outputs]
    return outputs
