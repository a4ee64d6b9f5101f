"""Make many requests at once, and give their answers in order with only a few of them in memory."""

import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from lensport.client.retry import retrying
from lensport.errors import LensportError, Unavailable, Unreachable

Item = TypeVar("Item")
Answer = TypeVar("Answer")
# These are the seconds between tries. A server that says it is full is worth waiting five minutes for, and any other
# passing failure only a few seconds.
_BRIEF_PAUSES = (0.1, 0.2, 0.5, 1, 2)
_LONG_PAUSES = (*_BRIEF_PAUSES, *[5] * 60)
# More items are started than there are threads, so that one slow item at the head does not leave the threads idle.
_ITEMS_FOR_EACH_THREAD = 4


def in_order(
    ask: Callable[[Item], Answer],
    items: Iterable[Item],
    threads: int,
    ended: threading.Event | None = None,
    share: Callable[[Item], float] = lambda _: 0,
) -> Generator[Answer, None, None]:
    """Yield `ask(item)` for each item, in order. An item whose error is transient is asked again.

    Args:
        ask: Makes one item's request. It is called on many threads at once.
        items: They are taken only as there is room for them.
        threads: The most requests in flight.
        ended: Is set once no more answers are wanted, so that an `ask` that is under way can give up.
        share: Gives the share of the allowed memory that an item's answer will take. The shares of the items that are
            started and not yet yielded add up to 1 at most, and an item that takes more runs alone.
    """
    ended = ended or threading.Event()
    pool = ThreadPoolExecutor(threads, "lensport-batch")
    answers: deque[Future[Answer]] = deque()
    shares: deque[float] = deque()
    try:
        for item in items:
            needed = share(item)
            while answers and (len(answers) >= _ITEMS_FOR_EACH_THREAD * threads or sum(shares) + needed > 1):
                shares.popleft()
                yield answers.popleft().result()
            answers.append(pool.submit(retrying, partial(ask, item), _pauses_after, _warn_of_long_wait, ended))
            shares.append(needed)
        while answers:
            yield answers.popleft().result()
    finally:
        ended.set()
        pool.shutdown(wait=False, cancel_futures=True)


def _pauses_after(error: LensportError) -> tuple[float, ...]:
    is_full = isinstance(error, Unavailable) and not isinstance(error, Unreachable)
    return _LONG_PAUSES if is_full else _BRIEF_PAUSES


def _warn_of_long_wait(error: LensportError, retries: int) -> None:
    if retries == len(_BRIEF_PAUSES):
        warnings.warn(f"{error}; trying again for up to five minutes", RuntimeWarning, stacklevel=1)
