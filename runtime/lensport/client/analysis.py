"""One request's stream, as typed messages."""

import itertools
from collections.abc import Generator
from typing import Any, Self

from lensport.client.grid import Grid
from lensport.errors import LensportError
from lensport_schemas.messages import Done, Meta, Prompt, Token

StreamMessage = Meta | Prompt | Token | Done


class Analysis:
    """Iterate for `Meta`, `Prompt`, each `Token` and `Done` as they arrive, or `collect()` them.

    An error line is raised as a `LensportError`. A refused request raises before there is an `Analysis`.
    """

    def __init__(self, request: dict[str, Any], messages: Generator[StreamMessage, None, None]) -> None:
        self._request, self._source = request, messages
        self._seen: list[StreamMessage] = []
        self._messages = itertools.chain([next(messages)], messages)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> StreamMessage:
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
        self._source.close()
        self._messages = itertools.chain()
