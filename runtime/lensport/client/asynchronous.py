"""The same client for asyncio. Each call waits on a thread, so the event loop stays free."""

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

from lensport.client import lens as synchronous
from lensport.client.analysis import Analysis, collect_unless
from lensport.client.answers import StreamMessage
from lensport.client.grid import Grid
from lensport.client.lens import Activations, Lens
from lensport_schemas.messages import Decomposition, PromptToken, TopToken

T = TypeVar("T")
# asyncio's own pool has too few threads to fill the engine's batches.
_THREADS = ThreadPoolExecutor(128, "lensport-async")


async def _on_thread(call: Callable[..., T], *args: Any, **fields: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(_THREADS, partial(call, *args, **fields))


class _Awaitable(Generic[T]):
    """Opens on first use, so that it can be awaited, or entered with `async with`, or just used."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make, self._lock = make, threading.Lock()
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
    """An `Analysis` for `async for`. Cancelling its task stops the request."""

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
        with self._closed_if_cancelled():
            return await _on_thread(self._collect)

    async def close(self) -> None:
        self._abandoned.set()
        await _on_thread(self._close)

    @contextmanager
    def _closed_if_cancelled(self) -> Iterator[None]:
        """The thread that the task waited for goes on, and only it may touch the stream meanwhile."""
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
    """From `lensport.open_async`. Its methods take the arguments of `Lens`'s."""

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def analyze(self, prompt: str | None = None, **fields: Any) -> AsyncAnalysis:
        return AsyncAnalysis(lambda: self._opened().analyze(prompt, **fields))

    async def analyze_many(self, inputs: Iterable[Any], **fields: Any) -> AsyncIterator[Grid]:
        abandoned = threading.Event()
        try:
            grids = await _on_thread(lambda: synchronous.grids_of(self._opened(), inputs, fields, abandoned))
            while (grid := await _on_thread(lambda: next(grids, None))) is not None:
                yield grid
        finally:
            abandoned.set()

    async def manifest(self) -> dict[str, Any]:
        return await _on_thread(lambda: self._opened().manifest)

    async def activations(self, prompt: str | None = None, **fields: Any) -> Activations:
        return await _on_thread(lambda: self._opened().activations(prompt, **fields))

    async def decompose(self, prompt: str | None = None, **fields: Any) -> Decomposition:
        return await _on_thread(lambda: self._opened().decompose(prompt, **fields))

    async def direction(self, *args: Any, **fields: Any) -> NDArray[np.float32]:
        return await _on_thread(lambda: self._opened().direction(*args, **fields))

    async def decode(self, *args: Any, **fields: Any) -> list[list[TopToken]]:
        return await _on_thread(lambda: self._opened().decode(*args, **fields))

    async def tokenize(self, text: str | None = None, **fields: Any) -> list[PromptToken]:
        return await _on_thread(lambda: self._opened().tokenize(text, **fields))

    async def token_id(self, text: str | bytes) -> int:
        return await _on_thread(lambda: self._opened().token_id(text))

    async def close(self) -> None:
        if self._made is not None:
            await _on_thread(self._made.close)


def open_async(source: str | PathLike[str], **options: Any) -> AsyncLens:
    """`lensport.open` for asyncio: await it, or enter it with `async with`."""
    return AsyncLens(lambda: synchronous.open(source, **options))
