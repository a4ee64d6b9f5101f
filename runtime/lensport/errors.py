"""Errors that a user can act on. Each becomes one line: in the terminal, or in the stream."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar


class LensportError(Exception):
    """The base of every error that lensport raises on purpose. `code` is the protocol's name for it."""

    code: str = "internal_error"
    status: ClassVar[int] = 500


class InvalidRequest(LensportError):
    code = "invalid_request"
    status = 400


class BodyTooLarge(InvalidRequest):
    status = 413

    def __init__(self, limit: int) -> None:
        super().__init__(f"the request body is over the limit of {limit} bytes (max_body_bytes)")


class UnsupportedSite(InvalidRequest):
    code = "unsupported_site"


class Unauthorized(LensportError):
    code = "unauthorized"
    status = 401


class Unavailable(LensportError):
    code = "model_unavailable"
    status = 503


class Busy(Unavailable):
    """A server's refusal that says to try again."""


class BadBundle(LensportError):
    code = "fingerprint_mismatch"
    status = 503


def error_of(code: str, message: str) -> LensportError:
    """The error that a server's `error` line stands for."""
    kinds = {kind.code: kind for kind in (InvalidRequest, UnsupportedSite, Unauthorized, Unavailable, BadBundle)}
    error = kinds.get(code, LensportError)(message)
    error.code = code
    return error


def brief(value: object, limit: int = 80) -> str:
    """A user's value, quoted and cut to a length that suits a message."""
    text = repr(value[: limit + 1] if isinstance(value, str) else value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def first_line(error: BaseException) -> str:
    """A library's error, without the pages of advice that may follow its first line."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """An error from a write, such as a full disk's, names no file by itself."""
    try:
        yield
    except OSError as error:
        if error.filename is None and error.errno is not None:
            error.filename = str(path)
        raise
