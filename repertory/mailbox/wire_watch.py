"""Calls back when a descriptor is ready, at the least cost that each event loop allows."""

from __future__ import annotations

import abc
import asyncio
from collections.abc import Callable
from typing import Any

from repertory.mailbox.loop import Loop, Task, run_logged


class Watch(abc.ABC):
    """Readiness is level-triggered. Close the watch before its descriptor."""

    @abc.abstractmethod
    def when_readable(self, callback: Callable[[], None] | None) -> None:
        """None stops the calls."""

    @abc.abstractmethod
    def when_writable(self, callback: Callable[[], None] | None) -> None: ...

    def close(self) -> None:
        self.when_readable(None)
        self.when_writable(None)


def watch(loop: Loop, descriptor: int) -> Watch:
    native = loop.native  # type: ignore[attr-defined]
    if isinstance(native, asyncio.AbstractEventLoop):
        return _AsyncioWatch(native, descriptor)
    return _TrioWatch(loop, descriptor)


class _AsyncioWatch(Watch):
    def __init__(self, native: asyncio.AbstractEventLoop, descriptor: int) -> None:
        self._native = native
        self._descriptor = descriptor
        self._reading = self._writing = False

    def when_readable(self, callback: Callable[[], None] | None) -> None:
        if callback is not None:
            self._native.add_reader(self._descriptor, callback)
        elif self._reading:
            self._native.remove_reader(self._descriptor)
        self._reading = callback is not None

    def when_writable(self, callback: Callable[[], None] | None) -> None:
        if callback is not None:
            self._native.add_writer(self._descriptor, callback)
        elif self._writing:
            self._native.remove_writer(self._descriptor)
        self._writing = callback is not None


class _TrioDirection:
    """One task, for as long as there is a callback."""

    def __init__(self, loop: Loop, wait: Any, descriptor: int) -> None:
        self._loop = loop
        self._wait = wait
        self._descriptor = descriptor
        self._callback: Callable[[], None] | None = None
        self._task: Task | None = None
        self._generation = 0

    def set(self, callback: Callable[[], None] | None) -> None:
        self._callback = callback
        if callback is None and self._task is not None:
            self._task.cancel()
            self._task = None
            self._generation += 1
        elif callback is not None and self._task is None:
            self._task = self._loop.spawn(self._serve, self._generation)

    async def _serve(self, generation: int) -> None:
        """A cancelled task may already have been woken, and must not touch the descriptor again."""
        while generation == self._generation:
            await self._wait(self._descriptor)
            if generation == self._generation and self._callback is not None:
                run_logged(self._callback)


class _TrioWatch(Watch):
    def __init__(self, loop: Loop, descriptor: int) -> None:
        from trio import lowlevel

        self._reader = _TrioDirection(loop, lowlevel.wait_readable, descriptor)
        self._writer = _TrioDirection(loop, lowlevel.wait_writable, descriptor)

    def when_readable(self, callback: Callable[[], None] | None) -> None:
        self._reader.set(callback)

    def when_writable(self, callback: Callable[[], None] | None) -> None:
        self._writer.set(callback)
