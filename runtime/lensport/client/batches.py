"""Many requests at once, with their answers in order and only a few of them in memory."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from lensport.errors import LensportError, Unavailable, Unreachable

Item = TypeVar("Item")
Answer = TypeVar("Answer")
# Seconds between tries. A server that says it is full is worth five minutes, and any other failure a few seconds.
_BRIEF_PAUSES = (0.1, 0.2, 0.5, 1, 2)
_LONG_PAUSES = (*_BRIEF_PAUSES, *[5] * 60)
# So many times the threads, so that one long item at the head does not leave the others idle.
_WINDOW = 4


def in_order(ask: Callable[[Item], Answer], items: Iterable[Item], threads: int) -> Iterator[Answer]:
    """An item whose error is transient is asked again."""

    def patiently(item: Item) -> Answer:
        tries = 0
        while True:
            try:
                return ask(item)
            except LensportError as error:
                pauses = _pauses_after(error)
                if tries >= len(pauses):
                    raise
            time.sleep(pauses[tries])
            tries += 1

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


def _pauses_after(error: LensportError) -> tuple[float, ...]:
    if error.fault != "transient":
        return ()
    return _LONG_PAUSES if isinstance(error, Unavailable) and not isinstance(error, Unreachable) else _BRIEF_PAUSES
