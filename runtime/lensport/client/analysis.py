"""One request's stream, as typed messages."""

import itertools
import tempfile
import weakref
from collections.abc import Generator
from typing import Any, Self

import msgspec

from lensport.client.grid import Grid
from lensport.errors import LensportError
from lensport_schemas.messages import Done, Meta, Prompt, Token

StreamMessage = Meta | Prompt | Token | Done
_MOST_KEPT_BYTES = 2**22


class Analysis:
    """Iterate for `Meta`, `Prompt`, each `Token` and `Done` as they arrive, or `collect()` them.

    An error line is raised as a `LensportError`. A refused request raises before there is an `Analysis`.
    """

    def __init__(self, request: dict[str, Any], messages: Generator[StreamMessage, None, None]) -> None:
        self._request, self._source = request, messages
        # `collect` needs what was iterated too. That is a hundred kilobytes a position, so it waits in a file.
        self._iterated = tempfile.SpooledTemporaryFile(_MOST_KEPT_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._iterated.close)
        self._collected: list[StreamMessage] = []
        first = next(messages)
        if not isinstance(first, Meta):
            raise LensportError("the stream did not start with `meta`")
        self.meta, self._messages = first, itertools.chain([first], messages)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> StreamMessage:
        message = next(self._messages)
        self._iterated.write(msgspec.json.encode(message) + b"\n")
        return message

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def collect(self) -> Grid:
        """Read to the end. Messages that were already iterated are included."""
        for message in self._messages:
            self._collected.append(message)
        self._iterated.seek(0)
        seen = [*map(msgspec.json.Decoder(StreamMessage).decode, self._iterated), *self._collected]
        meta, done = seen[:1] and seen[0], seen[-1:] and seen[-1]
        if not isinstance(meta, Meta) or not isinstance(done, Done):
            raise LensportError("the stream did not run from `meta` to `done`")
        prompt = next((message.tokens for message in seen if isinstance(message, Prompt)), [])
        return Grid(self._request, meta, [message for message in seen if isinstance(message, Token)], done, prompt)

    def close(self) -> None:
        """Stop early, and free the model for other work."""
        self._source.close()
        self._messages = itertools.chain()
