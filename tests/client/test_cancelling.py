"""A request that nobody waits for stops. The model takes a step only when the test lets it."""

import asyncio
import threading
import time

import pytest

import lensport
from tests.support.bundles import jobs_of
from tests.support.commands import wait_until
from tests.support.hosting import hosting

# Small results, so that no full queue pauses the request. Left alone, it would take over 200 steps.
LONG = {"max_new_tokens": 200, "sites": []}


async def collected(analysis):
    await analysis.collect()


async def iterated(stream):
    async for _ in stream:
        pass


def step_until_jobs_are(count, app, gate):
    """A client notices that it was cancelled at its next message, and each step gives it one."""
    for _ in range(100):
        if len(jobs_of(app)) <= count:
            return
        gate.allow_one()
        time.sleep(0.02)
    assert len(jobs_of(app)) <= count, "the request ran on"


@pytest.mark.parametrize("use", ["collect", "iterate", "many"])
def test_cancelling_a_task_stops_its_request(use, bundle):
    jobs = []

    async def cancel(server, app, gate):
        async with lensport.open_async(server.url) as lens:
            # The stream is kept, and the lens is open, so that only the cancelling can stop the request.
            stream = lens.analyze_many(["a"], **LONG) if use == "many" else lens.analyze("a", **LONG)
            task = asyncio.create_task(collected(stream) if use == "collect" else iterated(stream))
            await asyncio.to_thread(wait_until, lambda: gate.batches)
            jobs.extend(jobs_of(app))
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            await asyncio.to_thread(step_until_jobs_are, 0, app, gate)

    with hosting(bundle) as hosted:
        asyncio.run(cancel(*hosted))
        assert [job.finish_reason for job in jobs] == [None]


def test_a_request_that_is_cancelled_as_it_opens_is_closed():
    opening, go_on, closed = threading.Event(), threading.Event(), threading.Event()

    class Opened:
        close = closed.set

    def open_slowly():
        opening.set()
        return go_on.wait(60) and Opened()

    async def cancel():
        task = asyncio.ensure_future(lensport.AsyncAnalysis(open_slowly))
        await asyncio.to_thread(opening.wait, 60)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(cancel())
    go_on.set()
    assert closed.wait(30)


def test_closing_analyze_many_stops_the_requests_in_flight(bundle):
    with hosting(bundle) as (server, app, gate), lensport.open(server.url) as lens:
        grids = lens.analyze_many([{"prompt": "a", "max_new_tokens": 0}, "a"], **LONG)
        reader = threading.Thread(target=next, args=(grids,))
        reader.start()
        wait_until(lambda: len(jobs_of(app)) == 2)
        step_until_jobs_are(1, app, gate)
        reader.join()
        (job,) = jobs_of(app)
        grids.close()
        step_until_jobs_are(0, app, gate)
        assert job.finish_reason is None
