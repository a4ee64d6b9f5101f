"""Replay PyTorch's golden values through a back end, to prove its numbers on this provider and machine.

The schedule is fixed, and holds what can go wrong in serving: slots that other tokens have used, prompts that share a
step in chunks of unlike lengths, a slot that sits a step out, and a batch that shrinks past each bucket's edge.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from lensport.backend.activations import Column
from lensport.backend.decoders.decoder import PUSH, Edit
from lensport.backend.readouts.readout import Reading, concatenated
from lensport.bundle.folder import Bundle
from lensport.engine.request import EngineRequest, all_columns
from lensport.engine.runner import ModelRunner, run_alone
from lensport.engine.sequence import Chunk, Sequence
from lensport.errors import first_line
from lensport_schemas.reports import Golden, GoldenCase

_CHUNK_LENGTHS = (3, 1, 0, 2)
_PROMPT_LENGTH = 6
# Of the residual's length. Two runs of one token differ by far less, even in 16 bits.
_EDIT_TOLERANCE = 0.05

Readings = dict[Sequence, list[Reading]]


@dataclass(frozen=True, slots=True)
class ReplayResult:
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


def replay(runner: ModelRunner, bundle: Bundle, case: GoldenCase, slots: int) -> list[ReplayResult]:
    """The case in `slots` slots at once. One result is for its top logits alone, and one with its pins."""
    sequences = [_sequence(bundle, case, slot) for slot in range(slots)]
    readings, failure = _read(runner, case, sequences, _schedule(sequences))
    results = []
    for kind, pinned in (("top", False), ("top and pinned", True)):
        name = f"{kind} logits of {len(case.token_ids)} tokens, in a batch of {slots}"
        chosen = {each: found for each, found in readings.items() if bool(each.request.pinned_ids) == pinned}
        results.append(_compared(name, bundle, case, chosen, failure))
    return results


def replay_whole(runner: ModelRunner, bundle: Bundle, case: GoldenCase) -> ReplayResult:
    """The case as one chunk, since a GPU has other kernels for a long chunk than for a short one."""
    sequence = _sequence(bundle, case, 0)
    readings, failure = _read(runner, case, [sequence], [[Chunk(sequence, sequence.pending)]])
    return _compared(f"top logits of {len(case.token_ids)} tokens, in one chunk", bundle, case, readings, failure)


def edit_fault(runner: ModelRunner) -> str | None:
    """Hold a step with two edits at one site to their formula, since the golden values have no edits."""
    bundle = runner.bundle
    pushes = np.random.default_rng(0).standard_normal((2, bundle.width)) / np.sqrt(bundle.width)
    vectors = np.zeros((2, bundle.manifest.lensport.edit_rows, bundle.width), np.float32)
    vectors[:, PUSH] = pushes
    edits = tuple(Edit(0, own, np.array([0]), needs_twin=False) for own in vectors)
    plain = EngineRequest(token_ids=bundle.golden.cases[0].token_ids[:1], columns=(Column(0),), keep_activations=True)
    sequences = [Sequence(plain, slots=(0,)), Sequence(replace(plain, edits=edits), slots=(1,))]
    outputs = run_alone(runner, [Chunk(sequence, 1) for sequence in sequences])
    for slot in (0, 1):
        runner.backend.decoder.release(slot)
    expected, found = (np.ravel(output.activations) for _, output in outputs if output.activations is not None)
    for push in pushes:
        expected = expected + np.linalg.norm(expected) * push
    is_right = np.linalg.norm(found - expected) <= _EDIT_TOLERANCE * np.linalg.norm(expected)
    return None if is_right else "an edited step does not give the edited residual"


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


def _read(
    runner: ModelRunner, case: GoldenCase, sequences: list[Sequence], schedule: Iterable[list[Chunk]]
) -> tuple[Readings, str | None]:
    """Gives each sequence's readings, or else none and the cause of the failure."""
    readings: Readings = defaultdict(list)
    try:
        _leave_traces(runner, case, len(sequences))
        for chunks in schedule:
            for sequence, output in run_alone(runner, chunks):
                readings[sequence] += [output.reading] if output.reading else []
    except Exception as error:  # ONNX Runtime's exceptions share no base class.
        return {}, first_line(error)
    finally:
        for slot in range(len(sequences)):
            runner.backend.decoder.release(slot)
    return readings, None


def _compared(name: str, bundle: Bundle, case: GoldenCase, readings: Readings, failure: str | None) -> ReplayResult:
    columns = all_columns(len(bundle.sites))
    errors = [
        error
        for sequence, parts in readings.items()
        for error in _errors(sequence.request, concatenated(parts), case, columns)
    ]
    largest = max((float(error.max()) for error in errors), default=np.inf)
    rms = max((float(np.sqrt(np.mean(error**2))) for error in errors), default=np.inf)
    return ReplayResult(name, largest, rms, failure)


def _leave_traces(runner: ModelRunner, case: GoldenCase, slots: int) -> None:
    request = EngineRequest(token_ids=case.token_ids[:-4:-1], columns=())
    run_alone(runner, [Chunk(Sequence(request, slots=(slot,)), len(request.token_ids)) for slot in range(slots)])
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


def _errors(request: EngineRequest, reading: Reading, case: GoldenCase, columns: list[Column]) -> Iterator[np.ndarray]:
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
