"""Streamed response bodies."""

import logging
from collections.abc import Callable, Generator, Iterator

from lensport.errors import LensportError

# The second header tells nginx not to hold lines back.
STREAM_HEADERS = {"Cache-Control": "no-store, no-transform", "X-Accel-Buffering": "no"}

log = logging.getLogger("lensport")


class Stream:
    """A response body that turns a failure into its last line, and calls `finish` with its outcome exactly once.

    It does so even if it is never read. A generator would not do, since one that never started runs no `finally`.
    """

    def __init__(
        self,
        lines: Generator[bytes, None, None],
        encode_error: Callable[[LensportError], bytes],
        finish: Callable[[str], None],
    ) -> None:
        self._lines = lines
        self._encode_error = encode_error
        self._finish: Callable[[str], None] | None = finish
        self._outcome = "disconnected"

    def __iter__(self) -> Iterator[bytes]:
        try:
            yield from self._lines
            self._outcome = "done"
        except Exception as error:
            failure = as_lensport_error(error)
            self._outcome = failure.code
            yield self._encode_error(failure)

    def close(self) -> None:
        finish, self._finish = self._finish, None
        self._lines.close()
        if finish is not None:
            finish(self._outcome)

    __del__ = close


def as_lensport_error(error: Exception) -> LensportError:
    """Any other error is logged, and the client gets none of its details."""
    if isinstance(error, LensportError):
        return error
    log.error("unexpected failure", exc_info=error)
    return LensportError("the server failed unexpectedly; its log has the cause")
