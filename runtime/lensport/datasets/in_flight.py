"""Keep a bounded amount of work in flight, and hand on its results."""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import TypeVar

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")
# Results wait this long for an earlier one before they pass it, so that finished work is soon saved.
PATIENCE_SECONDS = 5.0


def results_of(
    start: Callable[[Item], Future[Outcome]],
    items: Iterable[Item],
    *,
    most: int,
    cost: Callable[[Item], int] = lambda _: 0,
    budget: int = 0,
) -> Iterator[Outcome]:
    """Start work on each item, and yield the results in order, except that a late one may be passed.

    Args:
        start: Starts one item's work, on a thread or on a worker.
        items: They are taken only as there is room for them.
        most: The most items that are in flight or wait to be yielded.
        cost: Gives an item's cost, such as its number of tokens.
        budget: The most that those items' costs add up to. An item that costs more than this runs alone.
    """
    # This has the cost of each item in flight, with the oldest first.
    flight: dict[Future[Outcome], int] = {}
    due = time.monotonic() + PATIENCE_SECONDS

    def next_result() -> Outcome:
        """Wait for the oldest item until it is due, and from then on for whichever finishes first."""
        nonlocal due
        oldest = next(iter(flight))
        wait([oldest], timeout=max(0, due - time.monotonic()))
        done, _ = wait(flight, return_when=FIRST_COMPLETED) if not oldest.done() else ({oldest}, set())
        first = next(future for future in flight if future in done)
        if first is oldest:
            due = time.monotonic() + PATIENCE_SECONDS
        del flight[first]
        return first.result()

    for item in items:
        price = cost(item)
        while flight and (len(flight) >= most or sum(flight.values()) + price > budget or next(iter(flight)).done()):
            yield next_result()
        flight[start(item)] = price
    while flight:
        yield next_result()
