"""The errors that a user can act on. Each is shown as one line, in the terminal or in a response."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar

from lensport_schemas.messages import Error, Fault

_LONGEST_LINE = 300


class LensportError(Exception):
    """The base of every error that lensport raises on purpose. Its message names the cause.

    Attributes:
        code: The protocol's name for the error, such as `invalid_request` or `model_unavailable`.
        fault: What to do about it. With `"request"`, the same request would fail again, and others may succeed. With
            `"transient"`, it is worth trying again. With `"fatal"`, nothing will succeed until someone mends the cause.
        status: The HTTP status with which a server reports this kind of error.

    Examples:
        >>> try:
        ...     lens.analyze("Hello", sites=99)
        ... except lensport.LensportError as error:
        ...     print(error.code, error.fault)
        unsupported_site request
    """

    code: str = "internal_error"
    fault: Fault = "fatal"
    status: ClassVar[int] = 500


class InvalidRequest(LensportError):
    """The request is malformed, is over a limit, or names something that the bundle lacks."""

    code = "invalid_request"
    fault = "request"
    status = 400


class BodyTooLarge(InvalidRequest):
    """The request's body is over the server's limit."""

    status = 413

    def __init__(self, limit: int) -> None:
        super().__init__(f"the request body is over the limit of {limit} bytes (max_body_bytes)")


class UnsupportedSite(InvalidRequest):
    """The request names a site that the bundle, or the chosen lens, does not have."""

    code = "unsupported_site"


class NonFinite(LensportError):
    """The model overflowed on this input, or under these edits."""

    fault = "request"


class StepFailed(LensportError):
    """The device could not run a step, most often for lack of memory, but it still works."""

    fault = "transient"


class Unauthorized(LensportError):
    """The request lacks the server's access token, or has a wrong one."""

    code = "unauthorized"
    status = 401


class Unavailable(LensportError):
    """The server is full, stopping or out of reach."""

    code = "model_unavailable"
    fault: Fault = "transient"
    status = 503


class Unreachable(Unavailable):
    """No whole answer came from the server: the connection failed, or a gateway answered in its place."""


class ReaderLeft(Unavailable):
    """Nobody waits for the answer any more, so its work has stopped."""

    def __init__(self) -> None:
        super().__init__("the reader left")


class EngineStopped(Unavailable):
    """The engine has died or was closed, and will answer nothing more."""

    fault = "fatal"


class BadBundle(LensportError):
    """The bundle is damaged, is too new, or is not the one that was pinned."""

    code = "fingerprint_mismatch"
    status = 503


def error_of(line: Error) -> LensportError:
    """Rebuild the error that a server's `error` line stands for. If the line names no fault, its code decides."""
    kinds = {kind.code: kind for kind in (InvalidRequest, UnsupportedSite, Unauthorized, Unavailable, BadBundle)}
    error = kinds.get(line.code, LensportError)(line.message)
    error.code, error.fault = line.code, line.fault or error.fault
    return error


def brief(value: object, limit: int = 80) -> str:
    """Quote a user's value for an error message, cut to at most `limit` characters."""
    text = repr(value[: limit + 1] if isinstance(value, str) else value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error, without the pages of advice that may follow it."""
    lines = str(error).strip().splitlines()
    return lines[0][:_LONGEST_LINE] if lines else type(error).__name__


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Add `path` to any `OSError` that names no file, as the error from a full disk does not."""
    try:
        yield
    except OSError as error:
        if error.filename is None and error.errno is not None:
            error.filename = str(path)
        raise
