"""The client for asyncio. Each call of the ordinary client runs on a thread, so that the event loop stays free."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from os import PathLike
from typing import Any, Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from lensport.client import opening
from lensport.client.activations import Activations
from lensport.client.analysis import Analysis, collect_unless
from lensport.client.answers import StreamMessage
from lensport.client.controls import Controls
from lensport.client.fields import AnyInput
from lensport.client.grid import Grid
from lensport.client.lens import Lens
from lensport.client.many import activations_of, grids_of
from lensport.client.patching_map import PatchingMap
from lensport_schemas.attribution import Attribution
from lensport_schemas.messages import Decomposition, PromptToken, TopToken

T = TypeVar("T")
# asyncio's own pool has too few threads to fill the engine's batches.
_THREADS = ThreadPoolExecutor(128, "lensport-async")


async def _on_thread(call: Callable[..., T], *args: Any, **fields: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(_THREADS, partial(call, *args, **fields))


async def _each_on_thread(start: Callable[[threading.Event], Iterator[T]]) -> AsyncIterator[T]:
    """Yield the answers of `start(abandoned)`, and set that event once no more of them are wanted."""
    abandoned = threading.Event()
    try:
        answers = await _on_thread(start, abandoned)
        while (answer := await _on_thread(lambda: next(answers, None))) is not None:
            yield answer
    finally:
        abandoned.set()


class _Awaitable(Generic[T]):
    """An object that is made on first use, so that it can be awaited, entered with `async with`, or just used."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._lock = threading.Lock()
        self._made: T | None = None

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        await _on_thread(self._opened)
        return self

    def _opened(self) -> T:
        with self._lock:
            if self._made is None:
                self._made = self._make()
            return self._made


class AsyncAnalysis(_Awaitable[Analysis]):
    """The results of one request, as a stream for `async for`. `AsyncLens.analyze` makes one.

    It gives the same messages as an `Analysis`. The request is sent when it is first awaited, entered or iterated, and
    cancelling the task that waits for it stops the request.

    Args:
        make: Sends the request, and gives its `Analysis`. It is called once, on another thread.
    """

    def __init__(self, make: Callable[[], Analysis]) -> None:
        super().__init__(make)
        self._reading = threading.Lock()
        self._abandoned = threading.Event()

    async def __aenter__(self) -> Self:
        with self._closed_if_cancelled():
            return await super().__aenter__()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> StreamMessage:
        with self._closed_if_cancelled():
            message = await _on_thread(self._next)
        if message is None:
            raise StopAsyncIteration
        return message

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def collect(self) -> Grid:
        """Wait for the rest of the stream, and give all of it as a `Grid`, with what was already iterated."""
        with self._closed_if_cancelled():
            return await _on_thread(self._collect)

    async def close(self) -> None:
        """Stop the request early, which frees the model for other work."""
        self._abandoned.set()
        await _on_thread(self._close)

    @contextmanager
    def _closed_if_cancelled(self) -> Iterator[None]:
        """Stop the request if the task is cancelled.

        The thread that the task waited for goes on, and only it may touch the stream. So another thread waits for it,
        and then closes the stream.
        """
        try:
            yield
        except asyncio.CancelledError:
            self._abandoned.set()
            _THREADS.submit(self._close)
            raise

    def _collect(self) -> Grid:
        with self._reading:
            return collect_unless(self._abandoned, self._opened())

    def _next(self) -> StreamMessage | None:
        with self._reading:
            return next(self._opened(), None)

    def _close(self) -> None:
        # The second lock waits for a request that is still being opened.
        with self._reading, self._lock:
            if self._made is not None:
                self._made.close()


class AsyncLens(_Awaitable[Lens]):
    """A `Lens` for asyncio. `lensport.open_async` makes one.

    Its methods take the arguments of `Lens`'s, and give the same results. Requests that are awaited together share the
    model's steps.

    Args:
        make: Opens the `Lens`. It is called once, on another thread.
    """

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def analyze(self, prompt: str | None = None, **fields: Any) -> AsyncAnalysis:
        """Run the model on one input, generate, and read every position through the lenses.

        Args:
            prompt: A text. Leave it out to give `chat` or `input_token_ids`.
            **fields: The other arguments of `Lens.analyze`.

        Returns:
            The stream of results. Use it in `async for`, or await its `collect()`.
        """
        return AsyncAnalysis(lambda: self._opened().analyze(prompt, **fields))

    def analyze_many(self, inputs: Iterable[AnyInput], **fields: Any) -> AsyncIterator[Grid]:
        """Analyze many inputs, which share the model's steps. Cancelling the task stops the requests in flight.

        Args:
            inputs: Each is a prompt, a chat, or a dictionary of the arguments of `Lens.analyze`.
            **fields: Arguments of `Lens.analyze` for every input.

        Returns:
            Each input's `Grid`, in the order of the inputs, for `async for`.
        """
        return _each_on_thread(lambda abandoned: grids_of(self._opened(), inputs, fields, abandoned))

    async def manifest(self) -> dict[str, Any]:
        """Get the bundle's description, as plain JSON values: its model, tokenizer, sites and lenses."""
        return await _on_thread(lambda: self._opened().manifest)

    async def activations(self, prompt: str | None = None, **fields: Any) -> Activations:
        """Get one input's residuals, and their projections by J.

        Args:
            prompt: A text. Leave it out to give `chat` or `input_token_ids`.
            **fields: The other arguments of `Lens.activations`.
        """
        return await _on_thread(lambda: self._opened().activations(prompt, **fields))

    def activations_many(self, inputs: Iterable[AnyInput], **fields: Any) -> AsyncIterator[Activations]:
        """Get the activations of many inputs, which share the model's steps.

        Args:
            inputs: Each is a prompt, a chat, or a dictionary of the arguments of `Lens.activations`.
            **fields: Arguments of `Lens.activations` for every input.

        Returns:
            Each input's `Activations`, in the order of the inputs, for `async for`.
        """
        return _each_on_thread(lambda abandoned: activations_of(self._opened(), inputs, fields, abandoned))

    async def decompose(self, prompt: str | None = None, **fields: Any) -> Decomposition:
        """Write one residual as a weighted sum of a few tokens.

        Args:
            prompt: A text. Leave it out to give `chat` or `input_token_ids`.
            **fields: `site`, and the other arguments of `Lens.decompose`.
        """
        return await _on_thread(lambda: self._opened().decompose(prompt, **fields))

    async def attribute(self, prompt: str | None = None, **fields: Any) -> Attribution:
        """Split a lens's logit into what each layer, head and source token adds.

        Args:
            prompt: A text. Leave it out to give `chat` or `input_token_ids`.
            **fields: `site`, `token_id`, and the other arguments of `Lens.attribute`.
        """
        return await _on_thread(lambda: self._opened().attribute(prompt, **fields))

    async def trace(self, *args: Any, **fields: Any) -> PatchingMap:
        """Compute a patching map on a thread.

        Args:
            *args: The two inputs and the target, as in `Lens.trace`.
            **fields: The other arguments of `Lens.trace`.
        """
        return await _on_thread(lambda: self._opened().trace(*args, **fields))

    async def controls(self, prompt: str | None = None, **fields: Any) -> Controls:
        """Compare an edit with random ones, on a thread.

        Args:
            prompt: The text to read, unless `fields` give the input.
            **fields: The other arguments of `Lens.controls`.
        """
        return await _on_thread(lambda: self._opened().controls(prompt, **fields))

    async def direction(self, *args: Any, **fields: Any) -> NDArray[np.float32]:
        """Get a token's direction at a site, as a unit vector `[width]`.

        Args:
            *args: The token and the site, as for `Lens.direction`.
            **fields: `lens`, as for `Lens.direction`.
        """
        return await _on_thread(lambda: self._opened().direction(*args, **fields))

    async def decode(self, *args: Any, **fields: Any) -> list[list[TopToken]]:
        """Read your own vectors through a lens, and give each one's top tokens.

        Args:
            *args: The vectors, `[count, width]`, and the site, as for `Lens.decode`.
            **fields: The other arguments of `Lens.decode`.
        """
        return await _on_thread(lambda: self._opened().decode(*args, **fields))

    async def tokenize(self, text: str | None = None, **fields: Any) -> list[PromptToken]:
        """Split a text into tokens, or get the tokens that `analyze` would read for an input.

        Args:
            text: A text, to which no special tokens are added.
            **fields: In place of `text`, an input as for `Lens.analyze`.
        """
        return await _on_thread(lambda: self._opened().tokenize(text, **fields))

    async def token_id(self, text: str | bytes) -> int:
        """Get the id of the one token that is spelled exactly so.

        Args:
            text: The token's text, or its bytes. Most words start with a space.
        """
        return await _on_thread(lambda: self._opened().token_id(text))

    async def close(self) -> None:
        """Stop the model's engine, or close the connections to the server."""
        if self._made is not None:
            await _on_thread(self._made.close)


def open_async(source: str | PathLike[str], **options: Any) -> AsyncLens:
    """Open a bundle or a server for asyncio. Await the result, or enter it with `async with`.

    Args:
        source: A bundle's folder, `owner/repo@revision` on the Hub, or a server's URL.
        **options: The other arguments of `lensport.open`.

    Examples:
        >>> async def lengths(prompts):
        ...     async with lensport.open_async("my-bundle") as mine:
        ...         grids = await asyncio.gather(*(mine.analyze(each, max_new_tokens=0).collect() for each in prompts))
        ...     return [grid.meta.prompt_length for grid in grids]
        >>> asyncio.run(lengths(["1", "123"]))
        [1, 3]
    """
    return AsyncLens(lambda: opening.open(source, **options))
