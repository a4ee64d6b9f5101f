"""Fairness, exactly: the scheduler runs against a model that only counts tokens."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lensport.backend.activations import Column
from lensport.backend.backend import StepSizes
from lensport.backend.decoders.decoder import Edit
from lensport.engine.request import EngineRequest, RequestOutput
from lensport.engine.scheduler import Scheduler
from lensport.engine.sequence import ChunkResult, Reader, Sequence
from lensport.engine.slots import Clear, SlotManager

SIZES = StepSizes(tokens=256, chunk=128, first_chunk=4, readout_rows=2048)
COLUMNS = tuple(map(Column, range(59)))
SWAP = (Edit(0, np.zeros((7, 1), np.float32), None, needs_twin=True),)


class Simulation:
    def __init__(self, slots=10, max_running=8):
        self.scheduler = Scheduler(SlotManager(slots), max_running, SIZES)
        self.slots = slots
        self.dirty = set()

    def add(self, prompt, new=0, **options):
        options = {"columns": COLUMNS} | options
        sequence = Sequence(EngineRequest(token_ids=[1] * prompt, max_new_tokens=new, **options))
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        """Also holds each step to the limits that the runner relies on."""
        step = self.scheduler.schedule()
        self.dirty -= {operation.slot for operation in step.operations if isinstance(operation, Clear)}
        held = [slot for sequence in self.scheduler.running for slot in sequence.slots]
        assert len(held) == len(set(held)) and set(held) <= set(range(self.slots))
        assert sum(chunk.length * len(chunk.sequence.slots) for chunk in step.chunks) <= SIZES.tokens + self.slots
        for chunk in step.chunks:
            sequence = chunk.sequence
            assert 0 < chunk.length <= min(sequence.pending, SIZES.chunk) and sequence.reader is Reader.READY
            assert sequence.computed or not self.dirty & set(sequence.slots)
            self.dirty |= set(sequence.slots)
            end = sequence.computed + chunk.length
            outputs = [RequestOutput(sequence.delivered, sequence.token_ids[sequence.delivered : end], np.arange(0))]
            generates = end == len(sequence.token_ids) < sequence.max_length
            reason = "length" if end + 1 == sequence.max_length else None
            self.scheduler.update(chunk, ChunkResult(end, outputs, 1 if generates else None, reason))
        return step.chunks

    def steps_until(self, condition, limit=100_000):
        for count in range(limit):
            if condition():
                return count
            self.step()
        raise AssertionError("it never happened")


def done(sequence):
    return lambda: sequence.delivered == sequence.max_length


@pytest.mark.parametrize("long_prompts", [8, 20])
def test_a_small_request_starts_at_once_beside_long_prompts_and_is_not_slowed(long_prompts):
    simulation = Simulation()
    longs = [simulation.add(4000) for _ in range(long_prompts)]
    for _ in range(5):
        simulation.step()
    small = simulation.add(12, 8)
    assert simulation.steps_until(lambda: small.delivered) == 1
    assert simulation.steps_until(done(small)) <= 1 + 8
    assert all(sequence.computed == sequence.delivered for sequence in longs)


@pytest.mark.parametrize("waiting", [0, 3])
def test_two_short_requests_beside_eight_long_generations_take_part_in_every_step(waiting):
    simulation = Simulation()
    longs = [simulation.add(10, 2000) for _ in range(8 + waiting)][:8]
    simulation.steps_until(lambda: all(len(each.token_ids) > 10 for each in longs))
    shorts = [simulation.add(8, 30) for _ in range(2)]
    # One step reads the prompt, and one reads each generated token.
    for _ in range(1 + 30):
        assert {chunk.sequence for chunk in simulation.step()} == {*longs, *shorts}
    assert all(done(each)() for each in shorts)


@pytest.mark.parametrize("length", [20, 4000])
def test_stalled_readers_give_up_their_slots_and_later_finish(length):
    simulation = Simulation()
    stalled = [simulation.add(length) for _ in range(10)]
    simulation.steps_until(lambda: sum(each.delivered > 0 for each in stalled) >= 8)
    stalled = [each for each in stalled if not done(each)()]
    for sequence in stalled:
        simulation.scheduler.follow_reader(sequence, Reader.STALLED)
    newcomers = [simulation.add(15) for _ in range(8)]
    assert simulation.steps_until(lambda: all(each.delivered for each in newcomers)) <= 2
    assert any(each.computed < each.delivered for each in stalled)
    for sequence in stalled:
        simulation.scheduler.follow_reader(sequence, Reader.READY)
    simulation.steps_until(lambda: all(done(each)() for each in stalled))


def test_a_reader_that_is_only_behind_keeps_its_slot():
    simulation = Simulation(slots=3, max_running=1)
    behind = simulation.add(100)
    simulation.step()
    simulation.scheduler.follow_reader(behind, Reader.BEHIND)
    simulation.add(100)
    assert simulation.step() == [] and behind.computed == 4


@pytest.mark.parametrize("max_running", [1, 8])
def test_a_long_prompt_advances_through_a_stream_of_short_ones(max_running):
    simulation = Simulation(max_running + 2, max_running)
    long, progress = simulation.add(4000), []
    for _ in range(100):
        for _ in range(3):
            simulation.add(10)
        simulation.step()
        progress.append(long.delivered)
    assert all(later >= earlier + 16 for earlier, later in zip(progress, progress[4:], strict=False))


def test_a_waiting_long_prompt_is_not_passed_for_ever():
    simulation = Simulation()
    for _ in range(8):
        simulation.add(10, 5)
    long = simulation.add(4000)
    for _ in range(12):
        simulation.add(10, 5)
        simulation.step()
    assert long.delivered


def test_prompts_share_a_step_with_each_other_and_with_generation():
    simulation = Simulation()
    generating = simulation.add(1, 50)
    simulation.step()
    prompts = [simulation.add(7) for _ in range(4)]
    assert {chunk.sequence: chunk.length for chunk in simulation.step()} == {generating: 1} | dict.fromkeys(prompts, 7)


def test_positions_that_are_not_read_cost_no_readout_budget():
    simulation = Simulation()
    simulation.add(512, read_positions=np.array([511]))
    assert [simulation.step()[0].length for _ in range(4)] == [128] * 4


@given(
    st.sampled_from([(2, 8), (3, 1), (5, 8), (10, 8)]),
    st.lists(st.tuples(st.integers(1, 900), st.integers(0, 9), st.booleans(), st.integers(0, 5)), max_size=14),
)
def test_any_mix_of_requests_and_stalls_finishes(size, arrivals):
    simulation, sequences = Simulation(*size), []
    for prompt, new, swaps, stalls in arrivals:
        sequences.append(simulation.add(prompt, new, edits=SWAP * swaps, pinned_ids=(1,) * 50 * stalls))
        for index, sequence in enumerate(sequences):
            simulation.scheduler.follow_reader(sequence, Reader.STALLED if index % 5 < stalls else Reader.READY)
        simulation.step()
    for sequence in sequences:
        simulation.scheduler.follow_reader(sequence, Reader.READY)
    simulation.steps_until(lambda: all(done(each)() for each in sequences))
    assert simulation.scheduler.running == simulation.scheduler.waiting == []
