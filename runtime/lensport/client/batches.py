"""Many requests at once, with their answers in order and only a few of them in memory."""

import itertools
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable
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


def in_order(
    ask: Callable[[Item], Answer], items: Iterable[Item], threads: int, ended: threading.Event | None = None
) -> Generator[Answer, None, None]:
    """Yield `ask` of each item. An item whose error is transient is asked again.

    `ended` is set once no more answers are wanted, so that an `ask` that is under way can give up.
    """
    ended = ended or threading.Event()
    pool, items = ThreadPoolExecutor(threads, "lensport-batch"), iter(items)
    window: deque[Future[Answer]] = deque()
    try:
        while True:
            more = itertools.islice(items, _WINDOW * threads - len(window))
            window.extend(pool.submit(_patiently, ask, item, ended) for item in more)
            if not window:
                return
            yield window.popleft().result()
    finally:
        ended.set()
        pool.shutdown(wait=False, cancel_futures=True)


def _patiently(ask: Callable[[Item], Answer], item: Item, ended: threading.Event) -> Answer:
    tries = 0
    while True:
        try:
            return ask(item)
        except LensportError as error:
            pauses = _pauses_after(error)
            if tries == len(_BRIEF_PAUSES) < len(pauses):
                warnings.warn(f"{error}; trying again for up to five minutes", RuntimeWarning, stacklevel=1)
            if tries >= len(pauses) or ended.wait(pauses[tries]):
                raise
        tries += 1


def _pauses_after(error: LensportError) -> tuple[float, ...]:
    if error.fault != "transient":
        return ()
    return _LONG_PAUSES if isinstance(error, Unavailable) and not isinstance(error, Unreachable) else _BRIEF_PAUSES
