"""One request's stream, as typed messages."""

import itertools
from collections.abc import Generator, Iterator
from typing import Any, Self

import msgspec

from lensport.client.grid import Grid
from lensport.errors import LensportError, Unavailable, error_of
from lensport_schemas.messages import Done, Error, Message, Meta, Prompt, Token

_DECODER: msgspec.json.Decoder[Message] = msgspec.json.Decoder(Message)


class Analysis:
    """Iterate for `Meta`, `Prompt`, each `Token` and `Done` as they arrive, or `collect()` them.

    An error line is raised as a `LensportError`. A refused request raises before there is an `Analysis`.
    """

    def __init__(self, request: dict[str, Any], lines: Generator[bytes, None, None]) -> None:
        self._request, self._lines = request, lines
        self._seen: list[Meta | Prompt | Token | Done] = []
        messages = _decode(lines)
        self._messages = itertools.chain([next(messages)], messages)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Meta | Prompt | Token | Done:
        self._seen.append(next(self._messages))
        return self._seen[-1]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def collect(self) -> Grid:
        """Read to the end. Messages that were already iterated are included."""
        for _ in self:
            pass
        meta, done = self._seen[0], self._seen[-1]
        if not isinstance(meta, Meta) or not isinstance(done, Done):
            raise LensportError("the stream did not run from `meta` to `done`")
        return Grid(self._request, meta, [message for message in self._seen if isinstance(message, Token)], done)

    def close(self) -> None:
        """Stop early, and free the model for other work."""
        self._lines.close()
        self._messages = itertools.chain()


def _decode(lines: Iterator[bytes]) -> Iterator[Meta | Prompt | Token | Done]:
    message = None
    for line in lines:
        try:
            message = _DECODER.decode(line)
        except ValueError as error:
            raise LensportError(f"the server sent a line that is not the protocol's: {error}") from error
        if isinstance(message, Error):
            raise error_of(message.code, message.message)
        yield message
    if not isinstance(message, Done):
        raise Unavailable("the stream ended before its `done` line")
