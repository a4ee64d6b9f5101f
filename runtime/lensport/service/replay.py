"""Replay PyTorch's golden values through a back end, to prove its numbers on this provider and machine.

The schedule is fixed, and holds what can go wrong in serving: slots that other tokens have used, prompts that share a
step in chunks of unlike lengths, a slot that sits a step out, and a batch that shrinks past each bucket's edge.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lensport.backend.decoder import Edit
from lensport.backend.readout import Reading, concatenated
from lensport.bundle.folder import Bundle
from lensport.engine.request import EngineRequest, all_columns
from lensport.engine.runner import ModelRunner
from lensport.engine.scheduler import Chunk
from lensport.engine.sequence import Sequence
from lensport.errors import LensportError, first_line
from lensport_schemas.reports import Golden, GoldenCase

_CHUNK_LENGTHS = (3, 1, 0, 2)
_PROMPT_LENGTH = 6


@dataclass(frozen=True, slots=True)
class Replayed:
    """Logit errors over their row's standard deviation: the largest, and the worst position's root mean square."""

    name: str
    error: float
    rms_error: float
    failure: str | None = None

    def fault(self, golden: Golden) -> str | None:
        if self.failure is not None:
            return self.failure
        if not self.error <= golden.tolerance:
            return f"logits are off by {self.error:.3g} standard deviations, over {golden.tolerance:.3g}"
        if golden.rms_tolerance is not None and not self.rms_error <= golden.rms_tolerance:
            off = f"{self.rms_error:.3g} standard deviations on average"
            return f"logits are off by {off}, over {golden.rms_tolerance:.3g}"
        return None


def replay(runner: ModelRunner, bundle: Bundle, case: GoldenCase, slots: int) -> list[Replayed]:
    """The case in `slots` slots at once. One result is for its top logits alone, and one with its pins."""
    columns = all_columns(len(bundle.sites))
    sequences = [_sequence(bundle, case, slot) for slot in range(slots)]
    readings: dict[Sequence, list[Reading]] = defaultdict(list)
    failure = None
    try:
        _leave_traces(runner, case, slots)
        for chunks in _schedule(sequences):
            _run(runner, chunks, readings)
    except Exception as error:  # ONNX Runtime's exceptions share no base class.
        failure = first_line(error)
    for slot in range(slots):
        runner.backend.decoder.release(slot)
    results = []
    for kind, pinned in (("top", False), ("top and pinned", True)):
        name = f"{kind} logits of {len(case.token_ids)} tokens, in a batch of {slots}"
        chosen = [each for each in sequences if bool(each.request.pinned_ids) == pinned and not failure]
        errors = [e for each in chosen for e in _errors(each.request, concatenated(readings[each]), case, columns)]
        largest = max((float(error.max()) for error in errors), default=np.inf)
        rms = max((float(np.sqrt(np.mean(error**2))) for error in errors), default=np.inf)
        results.append(Replayed(name, largest, rms, failure))
    return results


def _sequence(bundle: Bundle, case: GoldenCase, slot: int) -> Sequence:
    """Higher slots end sooner. Slot 1 has the pins, and slot 2 an edit that changes nothing."""
    length = len(case.token_ids)
    length = length if slot < 2 else max(min(length, _PROMPT_LENGTH), length - 2 * slot.bit_length())
    nothing = Edit(0, np.zeros((bundle.manifest.lensport.edit_rows, bundle.width), np.float32), None, needs_twin=False)
    request = EngineRequest(
        token_ids=case.token_ids[: min(length, _PROMPT_LENGTH) if slot == 2 else length],
        columns=tuple(dict.fromkeys(all_columns(len(bundle.sites)))),
        top_k=len(case.positions[0].top_logits[0]),
        pinned_ids=tuple(case.pinned_token_ids) if slot == 1 else (),
        edits=(nothing,) if slot == 2 else (),
        read_positions=np.array([golden.position for golden in case.positions]),
    )
    return Sequence(request, slots=(slot,))


def _leave_traces(runner: ModelRunner, case: GoldenCase, slots: int) -> None:
    request = EngineRequest(token_ids=case.token_ids[:-4:-1], columns=())
    _run(runner, [Chunk(Sequence(request, slots=(slot,)), len(request.token_ids)) for slot in range(slots)], {})
    for slot in range(slots):
        runner.backend.decoder.release(slot)


def _schedule(sequences: list[Sequence]) -> Iterator[list[Chunk]]:
    """Ragged chunks up to the prompt's end, then a token at a time."""
    turn = 0
    while reading := [each for each in sequences if each.pending and each.computed < _PROMPT_LENGTH]:
        lengths = [_CHUNK_LENGTHS[(each.slots[0] + turn) % len(_CHUNK_LENGTHS)] for each in reading]
        yield [
            Chunk(each, min(length, each.pending, _PROMPT_LENGTH - each.computed))
            for each, length in zip(reading, lengths, strict=True)
            if length
        ]
        turn += 1
    while stepping := [each for each in sequences if each.pending]:
        yield [Chunk(each, 1) for each in stepping]


def _run(runner: ModelRunner, chunks: list[Chunk], readings: dict[Sequence, list[Reading]]) -> None:
    for batch in runner.batches(chunks):
        for chunk, outcome in zip(batch, runner.step(batch), strict=True):
            if isinstance(outcome, LensportError):
                raise outcome
            for result in outcome:
                if result.reading is not None:
                    readings[chunk.sequence].append(result.reading)


def _errors(request: EngineRequest, reading: Reading, case: GoldenCase, columns: list[int]) -> Iterator[np.ndarray]:
    """For each golden position that the request reached."""
    order = np.array([request.columns.index(column) for column in columns])
    for index, golden in enumerate(each for each in case.positions if each.position < len(request.token_ids)):
        rows = index * len(request.columns) + order
        gaps = [reading.logits[rows] - golden.top_logits]
        if request.pinned_ids:
            gaps.append(reading.pinned_logits[rows] - golden.pinned_logits)
        yield np.nan_to_num(
            np.abs(np.concatenate(gaps, 1)) / np.array(golden.spread)[:, None], nan=np.inf, posinf=np.inf
        )
