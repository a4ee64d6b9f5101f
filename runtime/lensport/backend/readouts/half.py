"""CUDA's readout: 16-bit products find the top tokens, and only their float32 logits leave the device.

There are three graphs, whose arithmetic is derived in the exporter's `graphs/half_readout.py`:

- `screen` takes one product, and marks as *doubtful* the rows whose top tokens it may have missed.
- `precise` takes three products, and gives the whole vocabulary nearly as float32 would. It serves pins,
  log-probabilities and doubtful rows.
- `sampler` samples from the scores of either. Only sampling with a `top_p`, which sorts the vocabulary, is done on the
  host.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lensport.backend.buffers import FLOAT, INT, Buffer, Floats, equal_parts, power_of_two, round_up
from lensport.backend.memory import Memory
from lensport.backend.readouts.readout import (
    JointQuery,
    Query,
    Reading,
    ScreenCounts,
    concatenated,
    read_in_groups,
    top_only,
)
from lensport.backend.sampling import SamplingParams, uniform_table
from lensport.backend.session import Inputs, Outputs, Session
from lensport.backend.staging import Spec, Staging
from lensport.bundle.folder import Bundle

_BOOL = np.dtype(np.bool_)
_SMALLEST_K = 8
# A product reaches full speed long before this many rows, so a small vocabulary gains nothing from more.
_MOST_ROWS = 2048
# A logit passes through several float32 tensors, which take as much memory as about this many comparisons with a pin.
_COMPARISONS_A_LOGIT = 4
# CUDA's TopK streams over a row for up to this many results. Past it, one block of threads takes a whole row.
_QUICK_TOP_K = 32
_SPARE_CANDIDATES = 32
# Graphs are captured for these values of k and these numbers of pins. With 0 pins, the graph is the screen.
_CAPTURED_K = (8, 16)
_CAPTURED_PINS = (0, 1, 2, 4, 8)


@dataclass(frozen=True, slots=True)
class HalfSessions:
    """The sessions of the readout's three graphs."""

    screen: Session
    precise: Session
    sampler: Session


@dataclass(frozen=True, slots=True)
class _BoundRun:
    """A session with the buffers for one run."""

    session: Session
    inputs: Inputs
    outputs: Outputs


class HalfReadout:
    """The `Readout` for a 16-bit bundle on CUDA.

    Shapes are rounded up to a few sizes, so that all those of a generation step can be captured beforehand. A product
    gives at most `max_logits`, or one row if that is more. A step samples at most `max_draws` tokens.
    """

    def __init__(
        self, memory: Memory, sessions: HalfSessions, bundle: Bundle, *, max_logits: int, max_draws: int
    ) -> None:
        self.counts = ScreenCounts()
        self._memory = memory
        self._sessions = sessions
        self._build = bundle.manifest.lensport
        self._width = bundle.width
        self._tokens = self._build.text.embedding_rows
        # This count includes the rows of zeros that pad the unembedding.
        self._vocabulary = len(bundle.embeddings[self._build.unembedding_key])
        self._max_logits = max_logits
        self._max_draws = power_of_two(max_draws)
        self.max_rows = max(1, min(_MOST_ROWS, max_logits // self._vocabulary))
        self._scores = memory.zeros((_bucket(self.max_rows), self._vocabulary), FLOAT)
        self._uniform = memory.upload(uniform_table(self._vocabulary))
        self._inputs, self._outputs = Staging(memory), Staging(memory)

    def capture(self, vectors: Buffer, max_rows: int) -> None:
        """Capture the usual shapes of reading up to `max_rows` rows of `vectors`."""
        for k, pins in itertools.product(_CAPTURED_K, _CAPTURED_PINS):
            query = Query(np.zeros(1, np.int64), k, pinned_ids=(0,) * pins)
            most = min(max_rows, self.rows_at_once(JointQuery.of([query])))
            for rows in sorted({_bucket(count) for count in range(1, most + 1)}):
                self._capture(vectors, [replace(query, rows=np.zeros(rows, np.int64))], precise=pins > 0)
        sample = Query(np.zeros(1, np.int64), 1, sampling=SamplingParams(temperature=1.0, seed=0, index=0))
        for draws in sorted({power_of_two(count) for count in range(1, self._max_draws + 1)}):
            self._capture(vectors, [sample] * min(draws, self.max_rows), precise=False)

    def read(self, vectors: Buffer, queries: Sequence[Query]) -> list[Reading]:
        """Answer the queries in as few groups as possible, each through the screen or through the precise graph."""
        # If the others need the precise graph anyway, a next token's single row joins them, to save a pass over the
        # unembedding.
        only_precise = all(query.needs_all_logits or len(query.rows) == 1 for query in queries)
        all_precise = only_precise and any(query.needs_all_logits for query in queries)

        def group_of(query: Query) -> tuple[int | None, bool]:
            # A large k gets its own group, or it would deny all the others the quick kernel and the captured graphs.
            pin_class = query.pin_class if all_precise or query.needs_all_logits else None
            return pin_class, query.top_k > max(_CAPTURED_K)

        def answer(key: tuple[int | None, bool], group: list[Query]) -> Reading:
            joint = JointQuery.of(group)
            k, candidates = self._sizes(joint)
            if key[0] is None and candidates > k:
                return self._screened(vectors, joint)
            return self._read(vectors, joint, precise=True)[0]

        return read_in_groups(queries, group_of, answer)

    def _capture(self, vectors: Buffer, queries: list[Query], *, precise: bool) -> None:
        for launch in self._stage(vectors, JointQuery.of(queries), precise)[0]:
            launch.session.capture(launch.inputs, launch.outputs)

    def _screened(self, vectors: Buffer, joint: JointQuery) -> Reading:
        """Read all the rows through the screen, and then the doubtful ones again precisely."""
        reading, doubtful = self._read(vectors, joint, precise=False)
        if len(again := np.flatnonzero(doubtful)):
            redone, _ = self._read(vectors, joint.subset(again), precise=True)
            reading.ids[again], reading.logits[again] = redone.ids, redone.logits
        self.counts.screened += len(doubtful)
        self.counts.redone += len(again)
        return reading

    def _read(self, vectors: Buffer, joint: JointQuery, *, precise: bool) -> tuple[Reading, NDArray[Any]]:
        """Read the rows in parts that fit the budget. Returns the reading, and whether each row is doubtful."""
        places = np.arange(len(joint.rows))
        parts = equal_parts(len(places), self.rows_at_once(joint))
        found = [self._read_part(vectors, joint.subset(places[part]), precise) for part in parts]
        return concatenated([reading for reading, _ in found]), np.concatenate([doubtful for _, doubtful in found])

    def rows_at_once(self, joint: JointQuery) -> int:
        """Return the most rows for which the logits, the pins' comparisons and the candidates' weights each fit."""
        comparisons = power_of_two(joint.pinned_ids.shape[1]) * self._vocabulary // _COMPARISONS_A_LOGIT
        rows = max(1, self._max_logits // max(comparisons, self._sizes(joint)[1] * self._width))
        if len(joint.draws) > self._max_draws:
            rows = min(rows, self._max_draws)
        return min(rows, self.max_rows)

    def _read_part(self, vectors: Buffer, joint: JointQuery, precise: bool) -> tuple[Reading, NDArray[Any]]:
        launches, outputs = self._stage(vectors, joint, precise)
        for launch in launches:
            launch.session.run(launch.inputs, launch.outputs)
        reading, doubtful = _reading_of(self._outputs.download(outputs), joint)
        for row, draw in joint.draws.items():
            if draw.top_p < 1:
                scores = self._memory.read(self._scores.rows(row, 1))[0, : self._tokens]
                reading.ids[row, 0] = draw.on_host(self._logits_of(scores))
        return reading, doubtful

    def _stage(self, vectors: Buffer, joint: JointQuery, precise: bool) -> tuple[list[_BoundRun], dict[str, Buffer]]:
        """Upload a query, and return the runs that answer it and the buffers for their results.

        The sampler's tensors come first and always at their full size, and `rows` next. So their addresses are the same
        for every query, and the sampler needs a graph only for each number of draws.
        """
        count, pins = joint.pinned_ids.shape
        # With very many pins, the budget allows fewer rows than the smallest bucket, so there is no room for padding.
        rows = _bucket(count) if self.rows_at_once(joint) >= _bucket(1) else count
        k, candidates = self._sizes(joint)
        arrays = {"rows": _padded(joint.rows, rows), "words_only": _padded(joint.words_only, rows)}
        specs: dict[str, Spec] = {"top_ids": (INT, (rows, k)), "top_logits": (FLOAT, (rows, k))}
        if precise:
            shape = (rows, power_of_two(pins))
            arrays["pinned_ids"] = np.zeros(shape, np.int64)
            arrays["pinned_ids"][:count, :pins] = joint.pinned_ids
            specs |= {
                "pinned_logits": (FLOAT, shape),
                "pinned_ranks": (INT, shape),
                "log_normalizers": (FLOAT, (rows,)),
            }
        else:
            specs["doubtful"] = (_BOOL, (rows,))
        draw_arrays, draw_specs = _draws(joint, self._max_draws)
        inputs = self._inputs.upload(draw_arrays | arrays)
        outputs = self._outputs.reserve(draw_specs | specs)
        sizes = {"top_k": np.array([k], np.int64), "candidates": np.array([candidates], np.int64)}
        launches = [
            _BoundRun(
                self._sessions.precise if precise else self._sessions.screen,
                {"states": vectors, **sizes, **{name: inputs[name] for name in arrays}},
                {"scores": self._scores.rows(0, rows), **{name: outputs[name] for name in specs}},
            )
        ]
        if joint.draws:
            draws = power_of_two(len(joint.draws))
            all_rows = inputs["rows"].reshaped(self._scores.shape[0])
            shared = {"states": vectors, "rows": all_rows, "scores": self._scores, "uniform": self._uniform}
            own_inputs = {name: inputs[name].rows(0, draws) for name in draw_arrays}
            own_outputs = {name: outputs[name].rows(0, draws) for name in draw_specs}
            launches.append(_BoundRun(self._sessions.sampler, shared | own_inputs, own_outputs))
        return launches, outputs

    def _sizes(self, joint: JointQuery) -> tuple[int, int]:
        """Return the rounded-up k, and the number of candidates that are scored again in float32."""
        k = min(power_of_two(max(joint.top_k, _SMALLEST_K)), self._tokens)
        candidates = _QUICK_TOP_K if k <= _QUICK_TOP_K else 2 * k + _SPARE_CANDIDATES
        return k, min(candidates, self._tokens)

    def _logits_of(self, scores: Floats) -> Floats:
        """Apply the head's scale and soft cap to scores. Tokens that don't exist stay at minus infinity."""
        logits = scores * self._build.logit_scale
        cap = self._build.logit_softcap
        return logits if cap is None else np.where(np.isfinite(logits), cap * np.tanh(logits / cap), logits)


def _draws(joint: JointQuery, size: int) -> tuple[dict[str, NDArray[Any]], dict[str, Spec]]:
    """Return the sampler's inputs, and the specs of its outputs, for `size` draws. Spare draws sample row 0."""
    rows = np.zeros(size, np.int64)
    offsets = np.zeros((size, 2), np.int64)
    weights = np.ones((size, 2), np.float32)
    for place, (row, draw) in enumerate(joint.draws.items()):
        rows[place] = row
        offsets[place] = draw.offsets()
        weights[place] = draw.weights()
    arrays: dict[str, NDArray[Any]] = {"sample_rows": rows, "offsets": offsets, "weights": weights}
    return arrays, {"sampled_ids": (INT, (size,)), "sampled_doubtful": (_BOOL, (size,))}


def _reading_of(found: dict[str, NDArray[Any]], joint: JointQuery) -> tuple[Reading, NDArray[Any]]:
    """Cut the padding from a run's outputs. Returns the reading, and whether each row is doubtful."""
    count, pins = joint.pinned_ids.shape
    ids = found["top_ids"][:count, : joint.top_k]
    logits = found["top_logits"][:count, : joint.top_k]
    doubtful = found["doubtful"][:count] if "doubtful" in found else np.zeros(count, np.bool_)
    if drawn := list(joint.draws):
        ids[drawn, 0] = found["sampled_ids"][: len(drawn)]
        doubtful[drawn] = found["sampled_doubtful"][: len(drawn)]
    if "doubtful" in found:
        return top_only(ids, logits), doubtful
    pinned = found["pinned_logits"][:count, :pins], found["pinned_ranks"][:count, :pins]
    return Reading(ids, logits, *pinned, found["log_normalizers"][:count]), doubtful


def _bucket(rows: int) -> int:
    """Round a number of rows up to a captured size: 8, 16, ... 64, 80, 96, 112, 128, 160 and so on.

    From 32 rows on there are four sizes for each doubling, so at most a fifth of a product is padding.
    """
    return round_up(rows, max(8, power_of_two(rows) // 8))


def _padded(array: NDArray[Any], size: int) -> NDArray[Any]:
    """Extend an array to `size` entries by repeating its first, since no other value is sure to be valid."""
    return np.concatenate([array, np.repeat(array[:1], size - len(array), axis=0)])
