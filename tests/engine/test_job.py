"""The queue between the engine and a reader, on a clock that the test moves."""

from types import SimpleNamespace

import numpy as np
import pytest

import lensport
from lensport.engine.job import Job
from lensport.engine.request import RequestOutput
from lensport.engine.sequence import Reader

LARGE = RequestOutput(0, [1] * 2048, np.arange(0))


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("lensport.engine.job.time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def job(clock):
    return Job(None, lambda: False, lambda: None)


@pytest.mark.parametrize(("bytes_a_second", "stalls"), [(300_000, 0), (50_000, 1), (10_000, 1)])
def test_a_steady_reader_counts_as_stalled_at_most_once(bytes_a_second, stalls, job, clock):
    """Its progress shows in pieces of 128 KiB, and at times two pieces leave together."""
    job.put(LARGE)
    seen = []
    for pieces in [1, 1, 2] * 20:
        clock.now += pieces * 2**17 / bytes_a_second
        seen.append(job.reader)
        job.note_progress()
    assert seen == [Reader.STALLED] * stalls + [Reader.BEHIND] * (60 - stalls)


def test_a_reader_that_stops_is_stalled_however_long_it_waited_for_the_model(job, clock):
    results = job.results(patience=0)
    clock.now += 60
    assert next(results) is None and job.reader is Reader.READY
    clock.now += 60
    job.put(LARGE)
    assert job.reader is Reader.BEHIND
    clock.now += 1.1
    assert job.reader is Reader.STALLED


def test_nothing_follows_an_end_but_its_error(job):
    job.put(LARGE)
    job.end(lensport.LensportError("stopped"), at_once=True)
    job.put(LARGE)
    job.end("length")
    with pytest.raises(lensport.LensportError, match="stopped"):
        next(job.results())
