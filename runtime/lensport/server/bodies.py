"""Request bodies, read so that large ones can exhaust neither the server's memory nor its threads."""

import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import falcon

from lensport.backend import heap
from lensport.errors import BodyTooLarge, LensportError, ReaderLeft, Unavailable
from lensport.service.body import parse_body
from lensport.service.limits import Limits

T = TypeVar("T")
_LARGE_BYTES = 2**14
_MOST_UNADMITTED = 4


class BodyReader:
    """Reads and parses request bodies.

    Large bodies are parsed one at a time, on one thread, because the allocator keeps each thread's peak memory.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._worker = ThreadPoolExecutor(1, "lensport-bodies")
        self._queue_room = threading.BoundedSemaphore(_MOST_UNADMITTED)

    def process(self, request: falcon.Request, check: Callable[[Any], T], *, admitted: bool) -> T:
        """Parse the body as JSON, and return what `check` makes of it.

        The Content-Type is ignored, because curl's default would have Falcon read a form. At most four large bodies
        may queue on routes that skip admission control, which is where `admitted` is false.
        """
        size = request.content_length or 0
        if size > self._limits.max_body_bytes:
            raise BodyTooLarge(self._limits.max_body_bytes)
        if size < _LARGE_BYTES:
            return check(parse_body(request.bounded_stream.read(), self._limits))
        if not admitted and not self._queue_room.acquire(blocking=False):
            raise Unavailable(f"the server is already reading {_MOST_UNADMITTED} large bodies; retry soon")
        try:
            return self._worker.submit(self._process_large, request, check).result()
        finally:
            if not admitted:
                self._queue_room.release()

    def _process_large(self, request: falcon.Request, check: Callable[[Any], T]) -> T:
        if reader_left_of(request)():
            raise ReaderLeft
        try:
            return check(parse_body(request.bounded_stream.read(), self._limits))
        except LensportError as error:
            # Its frames and its causes hold the whole body, until the next full garbage collection.
            traceback.clear_frames(error.__traceback__)
            error.__cause__ = error.__context__ = None
            raise
        finally:
            heap.return_freed_memory()


def reader_left_of(request: falcon.Request) -> Callable[[], bool]:
    """Give a function that says whether the request's client has disconnected. Only waitress can tell."""
    left: Callable[[], bool] = request.env.get("waitress.client_disconnected", lambda: False)
    return left
