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
    """The results of one request, as a stream. `Lens.analyze` makes one.

    Iterating over it gives the messages of `lensport_schemas.messages` as they arrive: `Meta`, `Prompt`, a `Token` for
    each position, and `Done`. `collect()` gathers them into a `Grid`. An error during the stream is raised as a
    `LensportError`. As a context manager, it stops the request at the end.

    Args:
        request: The request's fields, as plain JSON values.
        messages: A generator of the stream's typed messages.
        lines: A generator of the stream's lines of JSON, in place of `messages`, such as those of a saved file.
        pin_ids: The id of each pin that was given as text or bytes, by its bytes. It is handed on to the `Grid`.

    Attributes:
        meta: The stream's first message, which says what was run: the model, sites, modes and seed.

    Examples:
        >>> with lens.analyze("One, two,", max_new_tokens=1, sites=[]) as analysis:
        ...     [type(message).__name__ for message in analysis]
        ['Meta', 'Prompt', 'Token', 'Token', 'Token', 'Token', 'Token', 'Done']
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
        self._request = request
        self._source = source
        self._pin_ids = pin_ids or {}
        # `collect` also needs the messages that were iterated. As objects they would take a hundred kilobytes for each
        # position, so they are kept compressed.
        self._iterated: list[bytes] = []
        self._collected: list[StreamMessage] = []
        stream = _typed(source)
        first = next(stream)
        if not isinstance(first, Meta):
            raise LensportError("the stream did not start with `meta`")
        self.meta: Meta = first
        self._messages = itertools.chain([first], stream)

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
        """Wait for the rest of the stream, and give all of it as a `Grid`, with what was already iterated."""
        self._collected.extend(self._messages)
        seen = [*(_UNPACKER.decode(zlib.decompress(packed)) for packed in self._iterated), *self._collected]
        meta, done = (seen[0], seen[-1]) if seen else (None, None)
        if not isinstance(meta, Meta) or not isinstance(done, Done):
            raise LensportError("the stream did not run from `meta` to `done`")
        prompt = next((message.tokens for message in seen if isinstance(message, Prompt)), [])
        tokens = [message for message in seen if isinstance(message, Token)]
        return Grid(self._request, meta, tokens, done, prompt, self._pin_ids)

    def close(self) -> None:
        """Stop the request early, which frees the model for other work."""
        self._source.close()
        self._messages = itertools.chain()


def collect_unless(abandoned: threading.Event, analysis: Analysis) -> Grid:
    """Collect an analysis, but stop it at the next message once another thread has set `abandoned`."""
    for message in analysis._messages:
        analysis._collected.append(message)
        if abandoned.is_set():
            analysis.close()
            raise ReaderLeft
    return analysis.collect()


def _typed(source: Iterator[Any]) -> Iterator[StreamMessage]:
    """Give a stream as typed messages. Its first item says whether it holds those already, or lines of JSON."""
    first = next(source, b"")
    items: Iterator[Any] = itertools.chain([first], source)
    return decode_lines(items) if isinstance(first, bytes) else items
