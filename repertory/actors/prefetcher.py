"""Computes a function's results ahead of the task that consumes them."""

from __future__ import annotations

import collections
import itertools
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from typing import Any, Self

from repertory.actors.invocation import Invocation
from repertory.errors import CancelledError, InvalidArgumentError, OutOfRangeError
from repertory.mailbox.loop import Task, Wake, current_loop, wake_all

_EXHAUSTED: Any = object()


class Prefetcher:
    """Filling starts at the first get, has one call in flight, and rests while the buffer is full.

    Any error ends the sequence, and is delivered once, after the results that came before it.
    """

    def __init__(
        self,
        start: Callable[..., Awaitable[Invocation]],
        source: Iterable[Any] | AsyncIterable[Any] | None,
        buffer_size: int,
    ) -> None:
        if buffer_size < 1:
            raise InvalidArgumentError(f"buffer_size must be at least 1, not {buffer_size}")
        self._start = start
        items = itertools.repeat(()) if source is None else source
        self._is_async = isinstance(items, AsyncIterable)
        self._source: Any = aiter(items) if isinstance(items, AsyncIterable) else iter(items)
        self._buffer_size = buffer_size
        self._buffer: collections.deque[Any] = collections.deque()
        self._end: Exception | None = None
        self._is_closed = False
        self._filler: Task | None = None
        self._call: Invocation | None = None
        self._getters: collections.deque[object] = collections.deque()
        self._changed: list[Wake] = []

    async def get(self) -> Any:
        """The next result; past the end, OutOfRangeError. A cancelled get loses nothing."""
        loop = current_loop()
        await loop.checkpoint()
        turn = object()
        self._getters.append(turn)
        try:
            while not self._is_closed and turn in self._getters:
                if self._getters[0] is turn and (self._buffer or self._end is not None):
                    return self._take()
                if self._filler is None:
                    self._filler = loop.spawn(self._fill)
                await loop.park(self._changed)
            raise CancelledError("The prefetcher was closed or reset")
        finally:
            if turn in self._getters:
                self._getters.remove(turn)
            wake_all(self._changed)

    async def reset(self) -> None:
        """Stop the call in flight, and forget the buffer and the end. The source is not rewound."""
        filler, call = self._filler, self._call
        self._getters.clear()
        wake_all(self._changed)
        self._filler = self._call = self._end = None
        self._buffer.clear()
        if call is not None:
            call.cancel()
        if filler is not None:
            filler.cancel()
            await filler.wait()
        if call is not None:
            await call.wait_until_stopped()

    async def aclose(self) -> None:
        self._is_closed = True
        await self.reset()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            return await self.get()
        except OutOfRangeError:
            raise StopAsyncIteration from None

    def __repr__(self) -> str:
        state = "closed" if self._is_closed else f"ready={len(self._buffer)}/{self._buffer_size}"
        return f"<Prefetcher {state}>"

    def _take(self) -> Any:
        if self._buffer:
            return self._buffer.popleft()
        assert self._end is not None
        error, self._end = self._end, OutOfRangeError("end_of_sequence")
        try:
            raise error
        finally:
            del error  # Or this frame, which its traceback holds, would keep it alive.

    async def _fill(self) -> None:
        loop = current_loop()
        await loop.checkpoint()
        me = self._filler  # After a reset, this task must touch nothing.
        try:
            while self._filler is me:
                if len(self._buffer) >= self._buffer_size:
                    await loop.park(self._changed)
                    continue
                result = await self._compute_next()
                if self._filler is me:
                    self._buffer.append(result)
                    wake_all(self._changed)
        except Exception as error:
            if self._filler is me:
                self._end = error
                wake_all(self._changed)

    async def _compute_next(self) -> Any:
        source = self._source
        item = await anext(source, _EXHAUSTED) if self._is_async else next(source, _EXHAUSTED)
        if item is _EXHAUSTED:
            raise OutOfRangeError("end_of_sequence")
        self._call = await self._start(*(item if type(item) is tuple else (item,)))
        return await self._call.wait_or_cancel()
