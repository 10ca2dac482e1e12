"""Descriptors: hearing cheaply that one is ready, and keeping sockets from forked children."""

from __future__ import annotations

import abc
import os
import socket
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from repertory.mailbox.loop import Loop, Task, run_logged

Socket = TypeVar("Socket", bound=socket.socket)
_unshared: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def close_in_forks(sock: Socket) -> Socket:
    """A peer learns of our death when the socket closes, so no forked child may keep it open."""
    _unshared.add(sock)
    return sock


def _close_unshared() -> None:
    # The number stays taken, so that closing the object later cannot hit some other file.
    for sock in [sock for sock in _unshared if sock.fileno() >= 0]:
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), sock.fileno(), inheritable=False)


os.register_at_fork(after_in_child=_close_unshared)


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
    if hasattr(native, "add_reader"):
        return _CallbackWatch(native, descriptor)
    return _TrioWatch(loop, descriptor)


class _CallbackWatch(Watch):
    """On asyncio's loop, or on a worker's bare one."""

    def __init__(self, native: Any, descriptor: int) -> None:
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
