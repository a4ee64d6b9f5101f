"""One request's stream, as typed messages."""

import itertools
import threading
import zlib
from collections.abc import Generator, Iterator
from typing import Any, Self

import msgspec

from lensport.client.answers import StreamMessage, decode_lines
from lensport.client.grid import Grid
from lensport.errors import LensportError, ReaderLeft
from lensport_schemas.messages import Done, Meta, Prompt, Token

_UNPACKER: msgspec.msgpack.Decoder[StreamMessage] = msgspec.msgpack.Decoder(StreamMessage)


class Analysis:
    """Iterate for `Meta`, `Prompt`, each `Token` and `Done` as they arrive, or `collect()` them.

    An error line is raised as a `LensportError`. A refused request raises before there is an `Analysis`.
    `Lens.analyze` makes one. To make your own, give it a generator of typed `messages`, or of the stream's `lines`.
    `pin_ids` goes to the `Grid`.
    """

    def __init__(
        self,
        request: dict[str, Any],
        messages: Generator[StreamMessage, None, None] | Generator[bytes, None, None] | None = None,
        *,
        lines: Generator[bytes, None, None] | None = None,
        pin_ids: dict[bytes, int] | None = None,
    ) -> None:
        source = messages if lines is None else lines
        if source is None or (lines is not None and messages is not None):
            raise TypeError("Analysis takes exactly one of messages and lines")
        self._request, self._source = request, source
        self._pin_ids = pin_ids or {}
        # `collect` needs what was iterated too. As objects that would be a hundred kilobytes for each position, so
        # it is kept compressed.
        self._iterated: list[bytes] = []
        self._collected: list[StreamMessage] = []
        stream = _typed(source)
        first = next(stream)
        if not isinstance(first, Meta):
            raise LensportError("the stream did not start with `meta`")
        self.meta, self._messages = first, itertools.chain([first], stream)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> StreamMessage:
        message = next(self._messages)
        self._iterated.append(zlib.compress(msgspec.msgpack.encode(message), level=1))
        return message

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def collect(self) -> Grid:
        """Read to the end. Messages that were already iterated are included."""
        self._collected.extend(self._messages)
        seen = [*(_UNPACKER.decode(zlib.decompress(packed)) for packed in self._iterated), *self._collected]
        meta, done = seen[:1] and seen[0], seen[-1:] and seen[-1]
        if not isinstance(meta, Meta) or not isinstance(done, Done):
            raise LensportError("the stream did not run from `meta` to `done`")
        prompt = next((message.tokens for message in seen if isinstance(message, Prompt)), [])
        tokens = [message for message in seen if isinstance(message, Token)]
        return Grid(self._request, meta, tokens, done, prompt, self._pin_ids)

    def close(self) -> None:
        """Stop early, and free the model for other work."""
        self._source.close()
        self._messages = itertools.chain()


def collect_unless(abandoned: threading.Event, analysis: Analysis) -> Grid:
    """`collect`, which another thread can stop between two messages."""
    for message in analysis._messages:
        analysis._collected.append(message)
        if abandoned.is_set():
            analysis.close()
            raise ReaderLeft
    return analysis.collect()


def _typed(source: Iterator[Any]) -> Iterator[StreamMessage]:
    """Lines may also come as the second argument, so the first item says which of the two this is."""
    first = next(source, b"")
    items: Iterator[Any] = itertools.chain([first], source)
    return decode_lines(items) if isinstance(first, bytes) else items
