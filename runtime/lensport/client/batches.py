"""Many requests at once, with their answers in order and only a few of them in memory."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from lensport.errors import Busy

Item = TypeVar("Item")
Answer = TypeVar("Answer")
_SECONDS_BETWEEN_TRIES = (0.1, 0.2, 0.5, 1, 2, *[5] * 60)
# So many times the threads, so that one long item at the head does not leave the others idle.
_WINDOW = 4


def in_order(ask: Callable[[Item], Answer], items: Iterable[Item], threads: int) -> Iterator[Answer]:
    """A server that is full is asked again, for about five minutes."""

    def patiently(item: Item) -> Answer:
        for seconds in _SECONDS_BETWEEN_TRIES:
            try:
                return ask(item)
            except Busy:
                time.sleep(seconds)
        return ask(item)

    pool, items = ThreadPoolExecutor(threads, "lensport-batch"), iter(items)
    window: deque[Future[Answer]] = deque()
    try:
        while True:
            window.extend(
                pool.submit(patiently, item) for item in itertools.islice(items, _WINDOW * threads - len(window))
            )
            if not window:
                return
            yield window.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
