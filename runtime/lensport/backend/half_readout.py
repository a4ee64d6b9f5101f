"""The GPU's readout: 16-bit products find the tokens, and only their float32 logits leave the device.

`screen` is one product, and says which rows it can't vouch for. `precise` is three, and gives the whole vocabulary
nearly as float32 would: it serves pins, log-probabilities and those rows. `sampler` draws from either's scores.
Only a draw with a `top_p`, which needs the vocabulary sorted, is made on the host.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lensport.backend.buffers import FLOAT, INT, Buffer, Floats, equal_parts, power_of_two, round_up
from lensport.backend.memory import Memory
from lensport.backend.readout import JointQuery, Query, Reading, ScreenCounts, concatenated, read_in_groups, top_only
from lensport.backend.sampling import uniform_table
from lensport.backend.session import Session
from lensport.backend.staging import Spec, Staging

_BOOL = np.dtype(np.bool_)
_SPARE_CANDIDATES = 32
_SMALLEST_K = 8


@dataclass(frozen=True, slots=True)
class HalfSessions:
    screen: Session
    precise: Session
    sampler: Session


class HalfReadout:
    """Shapes are rounded up to a few sizes, so that their CUDA graphs are used again."""

    def __init__(
        self,
        memory: Memory,
        sessions: HalfSessions,
        vocabulary: int,
        width: int,
        max_logits: int,
        finish: Callable[[Floats], Floats],
    ) -> None:
        """`finish` turns scores into logits."""
        self._memory, self._finish = memory, finish
        self.counts = ScreenCounts()
        self._sessions, self._vocabulary, self._width, self._max_logits = sessions, vocabulary, width, max_logits
        self._scores = memory.zeros((_bucket(max(1, max_logits // vocabulary)), vocabulary), FLOAT)
        self._uniform = memory.upload(uniform_table(vocabulary))
        self._inputs, self._outputs = Staging(memory), Staging(memory)

    def read(self, vectors: Buffer, queries: Sequence[Query], *, replay: bool = False) -> list[Reading]:
        # A next token's single row is not worth a pass over the unembedding of its own.
        only_precise = all(query.needs_all_logits or len(query.rows) == 1 for query in queries)
        all_precise = only_precise and any(query.needs_all_logits for query in queries)

        def answer(pin_class: int | None, group: list[Query]) -> Reading:
            if pin_class is None:
                return self._screened(vectors, JointQuery.of(group), replay)
            return self._read(vectors, JointQuery.of(group), True, replay)[0]

        return read_in_groups(queries, lambda q: q.pin_class if all_precise or q.needs_all_logits else None, answer)

    def _screened(self, vectors: Buffer, joint: JointQuery, replay: bool) -> Reading:
        reading, doubtful = self._read(vectors, joint, False, replay)
        if len(again := np.flatnonzero(doubtful)):
            redone, _ = self._read(vectors, joint.subset(again), True, replay)
            reading.ids[again], reading.logits[again] = redone.ids, redone.logits
        self.counts.screened += len(doubtful)
        self.counts.redone += len(again)
        return reading

    def _read(self, vectors: Buffer, joint: JointQuery, precise: bool, replay: bool) -> tuple[Reading, NDArray[Any]]:
        """In parts whose largest tensor, the pins' comparisons or the candidates' weights, is within the budget."""
        pins = power_of_two(joint.pinned_ids.shape[1])
        largest = max(pins * self._vocabulary, self._sizes(joint)[1] * self._width)
        places = np.arange(len(joint.rows))
        parts = equal_parts(len(places), max(1, self._max_logits // largest))
        found = [self._read_part(vectors, joint.subset(places[part]), precise, replay) for part in parts]
        return concatenated([reading for reading, _ in found]), np.concatenate([doubtful for _, doubtful in found])

    def _read_part(
        self, vectors: Buffer, joint: JointQuery, precise: bool, replay: bool
    ) -> tuple[Reading, NDArray[Any]]:
        count, pins = joint.pinned_ids.shape
        rows, (k, candidates) = _bucket(count), self._sizes(joint)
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
        draw_arrays, draw_specs = _draws(joint)
        inputs, outputs = self._inputs.upload(arrays | draw_arrays), self._outputs.reserve(specs | draw_specs)
        scores = self._scores.rows(0, rows)
        sizes = {"top_k": np.array([k], np.int64), "candidates": np.array([candidates], np.int64)}
        (self._sessions.precise if precise else self._sessions.screen).run(
            {"states": vectors, **sizes, **{name: inputs[name] for name in arrays}},
            {"scores": scores, **{name: outputs[name] for name in specs}},
            replay=replay,
        )
        if joint.draws:
            shared = {"states": vectors, "rows": inputs["rows"], "scores": scores, "uniform": self._uniform}
            self._sessions.sampler.run(
                shared | {name: inputs[name] for name in draw_arrays},
                {name: outputs[name] for name in draw_specs},
                replay=replay,
            )
        reading, doubtful = _reading_of(self._outputs.download(outputs), joint)
        for row, draw in joint.draws.items():
            if draw.top_p < 1:
                reading.ids[row, 0] = draw.on_host(self._finish(self._memory.read(scores.rows(row, 1))[0]))
        return reading, doubtful

    def _sizes(self, joint: JointQuery) -> tuple[int, int]:
        """k, and how many candidates are rescored."""
        k = min(power_of_two(max(joint.top_k, _SMALLEST_K)), self._vocabulary)
        return k, min(2 * k + _SPARE_CANDIDATES, self._vocabulary)


def _draws(joint: JointQuery) -> tuple[dict[str, NDArray[Any]], dict[str, Spec]]:
    """The sampler's inputs and outputs."""
    if not joint.draws:
        return {}, {}
    size, draws = power_of_two(len(joint.draws)), joint.draws.values()
    arrays = {
        "sample_rows": _padded(np.array(list(joint.draws), np.int64), size),
        "offsets": _padded(np.array([draw.offsets() for draw in draws]), size),
        "weights": _padded(np.array([draw.weights() for draw in draws], np.float32), size),
    }
    return arrays, {"sampled_ids": (INT, (size,)), "sampled_doubtful": (_BOOL, (size,))}


def _reading_of(found: dict[str, NDArray[Any]], joint: JointQuery) -> tuple[Reading, NDArray[Any]]:
    """Without the padding, and whether each row is doubtful."""
    count, pins = joint.pinned_ids.shape
    ids, logits = found["top_ids"][:count, : joint.top_k], found["top_logits"][:count, : joint.top_k]
    doubtful = found["doubtful"][:count] if "doubtful" in found else np.zeros(count, np.bool_)
    if drawn := list(joint.draws):
        ids[drawn, 0], doubtful[drawn] = found["sampled_ids"][: len(drawn)], found["sampled_doubtful"][: len(drawn)]
    if "doubtful" in found:
        return top_only(ids, logits), doubtful
    pinned = found["pinned_logits"][:count, :pins], found["pinned_ranks"][:count, :pins]
    return Reading(ids, logits, *pinned, found["log_normalizers"][:count]), doubtful


def _bucket(rows: int) -> int:
    """Four sizes for each doubling, so at most a fifth of a product is padding."""
    return round_up(rows, max(8, power_of_two(rows) // 8))


def _padded(array: NDArray[Any], size: int) -> NDArray[Any]:
    """The first entry repeats, since any other might not be valid."""
    return np.concatenate([array, np.repeat(array[:1], size - len(array), axis=0)])
