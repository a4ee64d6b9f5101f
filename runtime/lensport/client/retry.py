"""Make a request again for as long as its error is transient."""

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from lensport.errors import LensportError

Answer = TypeVar("Answer")


def retrying(
    ask: Callable[[], Answer],
    pauses_after: Callable[[LensportError], Sequence[float]],
    before_pause: Callable[[LensportError, int], None],
    ended: threading.Event,
) -> Answer:
    """Return `ask()`, which is tried again after each transient error. Any other error is raised at once.

    Args:
        ask: Makes the request.
        pauses_after: Gives the seconds to wait before each retry of such an error. When they are used up, it is raised.
        before_pause: Is told of the error and of the number of retries so far, so that it can warn the user.
        ended: Is set once the answer is no longer wanted. That ends a pause, and the last error is raised.
    """
    retries = 0
    while True:
        try:
            return ask()
        except LensportError as error:
            pauses = pauses_after(error) if error.fault == "transient" else ()
            if retries >= len(pauses) or ended.is_set():
                raise
            before_pause(error, retries)
            if ended.wait(pauses[retries]):
                raise
        retries += 1
