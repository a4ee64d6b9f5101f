"""Keep a bounded amount of work in flight, and hand on its results."""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
# Results wait this long for an earlier one before they pass it, so that finished work is soon saved.
PATIENCE_SECONDS = 5.0


def results_of(
    start: Callable[[Item], Future[Result]],
    items: Iterable[Item],
    *,
    most: int,
    cost: Callable[[Item], int] = lambda _: 0,
    budget: int = 0,
) -> Iterator[Result]:
    """The items' results, in order unless one is late.

    At most `most` items are in flight or wait to be handed on, and their costs add up to `budget` at most. An item that
    costs more than the budget runs alone.
    """
    flight: dict[Future[Result], int] = {}
    due = time.monotonic() + PATIENCE_SECONDS

    def next_result() -> Result:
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
