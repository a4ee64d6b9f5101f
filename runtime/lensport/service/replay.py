"""Replay PyTorch's golden values through a backend, to prove its numbers on this provider and machine.

The schedule is fixed, and includes what can go wrong in serving: slots that other tokens have used, prompts that share
a step in chunks of different lengths, a slot that sits a step out, and a batch that shrinks through each captured size.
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

# Each slot takes these lengths in turn, starting at a different one. A length of 0 sits the step out.
_CHUNK_LENGTHS = (3, 1, 0, 2)
# This many tokens go in chunks, as a prompt does, and the rest one at a time, as generated tokens do.
_PROMPT_LENGTH = 6
_PINNED_SLOT = 1
_EDITED_SLOT = 2
# This is a share of the residual's length. Two runs of one token differ by far less, even in 16 bits.
_EDIT_TOLERANCE = 0.05

Readings = dict[Sequence, list[Reading]]


@dataclass(frozen=True, slots=True)
class ReplayResult:
    """How far a replay's logits were from the golden ones, in standard deviations of their row.

    `error` is the largest error, and `rms_error` is the root mean square at the worst position. `failure` is the
    message of an exception that stopped the replay.
    """

    name: str
    error: float
    rms_error: float
    failure: str | None = None

    def fault(self, golden: Golden) -> str | None:
        """Say what is wrong, or return None if the errors are within the bundle's tolerances."""
        if self.failure is not None:
            return self.failure
        if not self.error <= golden.tolerance:
            return f"logits are off by {self.error:.3g} standard deviations, over {golden.tolerance:.3g}"
        if golden.rms_tolerance is not None and not self.rms_error <= golden.rms_tolerance:
            off = f"{self.rms_error:.3g} standard deviations on average"
            return f"logits are off by {off}, over {golden.rms_tolerance:.3g}"
        return None


def replay(runner: ModelRunner, bundle: Bundle, case: GoldenCase, slots: int) -> list[ReplayResult]:
    """Run a case in `slots` slots at once. Returns one result for the slots without pins, and one for that with."""
    sequences = [_sequence(bundle, case, slot) for slot in range(slots)]
    readings, failure = _read(runner, case, sequences, _schedule(sequences))
    results = []
    for kind, pinned in (("top", False), ("top and pinned", True)):
        name = f"{kind} logits of {len(case.token_ids)} tokens, in a batch of {slots}"
        chosen = {each: found for each, found in readings.items() if bool(each.request.pinned_ids) == pinned}
        results.append(_compared(name, bundle, case, chosen, failure))
    return results


def replay_whole(runner: ModelRunner, bundle: Bundle, case: GoldenCase) -> ReplayResult:
    """Run a case as one chunk, since a GPU has different kernels for long chunks and short ones."""
    sequence = _sequence(bundle, case, 0)
    readings, failure = _read(runner, case, [sequence], [[Chunk(sequence, sequence.pending)]])
    return _compared(f"top logits of {len(case.token_ids)} tokens, in one chunk", bundle, case, readings, failure)


def edit_fault(runner: ModelRunner) -> str | None:
    """Check a step with two edits at one site against their formula, since the golden values have no edits.

    Returns what is wrong, or None.
    """
    bundle = runner.bundle
    pushes = np.random.default_rng(0).standard_normal((2, bundle.width)) / np.sqrt(bundle.width)
    vectors = np.zeros((2, bundle.manifest.lensport.edit_rows, bundle.width), np.float32)
    vectors[:, PUSH] = pushes
    edits = tuple(Edit(site=0, vectors=own, positions=np.array([0]), needs_twin=False) for own in vectors)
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
    """Build one slot's sequence. Higher slots end sooner, one has pins, and one has an edit that changes nothing."""
    length = len(case.token_ids)
    prompt_length = min(length, _PROMPT_LENGTH)
    if slot == _EDITED_SLOT:
        length = prompt_length
    elif slot > _EDITED_SLOT:
        # Slots 4 to 7 end two tokens before slot 3, slots 8 to 15 two before that, and so on.
        length = max(prompt_length, length - 2 * slot.bit_length())
    zeros = np.zeros((bundle.manifest.lensport.edit_rows, bundle.width), np.float32)
    nothing = Edit(site=0, vectors=zeros, positions=None, needs_twin=False)
    request = EngineRequest(
        token_ids=case.token_ids[:length],
        columns=tuple(dict.fromkeys(all_columns(len(bundle.sites)))),
        top_k=len(case.positions[0].top_logits[0]),
        pinned_ids=tuple(case.pinned_token_ids) if slot == _PINNED_SLOT else (),
        edits=(nothing,) if slot == _EDITED_SLOT else (),
        read_positions=np.array([golden.position for golden in case.positions]),
    )
    return Sequence(request, slots=(slot,))


def _read(
    runner: ModelRunner, case: GoldenCase, sequences: list[Sequence], schedule: Iterable[list[Chunk]]
) -> tuple[Readings, str | None]:
    """Run a schedule. Returns each sequence's readings and None, or else no readings and the cause of the failure."""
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
    """Fill each slot with other tokens and release it, so that a slot which is not cleared gives wrong logits."""
    request = EngineRequest(token_ids=case.token_ids[:-4:-1], columns=())
    run_alone(runner, [Chunk(Sequence(request, slots=(slot,)), len(request.token_ids)) for slot in range(slots)])
    for slot in range(slots):
        runner.backend.decoder.release(slot)


def _schedule(sequences: list[Sequence]) -> Iterator[list[Chunk]]:
    """Yield the steps: chunks of uneven lengths up to the prompt's end, and then one token at a time."""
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
    """Yield the errors `[columns, top tokens and pins]` at each golden position that the request reached."""
    order = np.array([request.columns.index(column) for column in columns])
    for index, golden in enumerate(each for each in case.positions if each.position < len(request.token_ids)):
        rows = index * len(request.columns) + order
        gaps = [reading.logits[rows] - golden.top_logits]
        if request.pinned_ids:
            gaps.append(reading.pinned_logits[rows] - golden.pinned_logits)
        errors = np.abs(np.concatenate(gaps, 1)) / np.array(golden.spread)[:, None]
        yield np.nan_to_num(errors, nan=np.inf, posinf=np.inf)
