"""Descriptors: hearing cheaply that one is ready, and keeping sockets from forked children."""

from __future__ import annotations

import os
import selectors
import socket
import weakref
from collections.abc import Callable
from selectors import EVENT_READ, EVENT_WRITE
from typing import Any, TypeVar

from repertory.mailbox.loop import Loop, Wake, run_logged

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


class Descriptors:
    """Callbacks for descriptors that are ready, with the methods of asyncio's loop."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._readers: dict[int, Wake] = {}
        self._writers: dict[int, Wake] = {}

    def add_reader(self, descriptor: int, callback: Callable[[], Any]) -> None:
        self._readers[descriptor] = callback
        self._update(descriptor)

    def add_writer(self, descriptor: int, callback: Callable[[], Any]) -> None:
        self._writers[descriptor] = callback
        self._update(descriptor)

    def remove_reader(self, descriptor: int) -> None:
        del self._readers[descriptor]
        self._update(descriptor)

    def remove_writer(self, descriptor: int) -> None:
        del self._writers[descriptor]
        self._update(descriptor)

    def _update(self, descriptor: int) -> None:
        events = EVENT_READ * (descriptor in self._readers)
        events |= EVENT_WRITE * (descriptor in self._writers)
        if not events:
            self._selector.unregister(descriptor)
        elif descriptor in self._selector.get_map():
            self._selector.modify(descriptor, events)
        else:
            self._selector.register(descriptor, events)

    def _serve(self, ready: list[tuple[selectors.SelectorKey, int]]) -> None:
        for key, events in ready:
            if events & EVENT_READ and (reader := self._readers.get(key.fd)):
                run_logged(reader)
            if events & EVENT_WRITE and (writer := self._writers.get(key.fd)):
                run_logged(writer)


class _UnderTrio(Descriptors):
    """One task waits on the selector itself, for as long as anything is watched.

    A task for each descriptor would cost a switch and a system call at each of its events.
    """

    def __init__(self, loop: Loop) -> None:
        from trio import lowlevel

        super().__init__()
        self._loop = loop
        self._lowlevel = lowlevel
        self._own: int = self._selector.fileno()
        self._is_closed = False
        self._task = loop.spawn(self._keep_serving)

    async def _keep_serving(self) -> None:
        while not self._is_closed:
            await self._lowlevel.wait_readable(self._own)
            if not self._is_closed:
                self._serve(self._selector.select(0))

    def _update(self, descriptor: int) -> None:
        super()._update(descriptor)
        if not (self._readers or self._writers):
            del _under_trio[self._loop]
            self._is_closed = True
            self._task.cancel()
            self._lowlevel.notify_closing(self._own)
            self._selector.close()


_under_trio: dict[Loop, _UnderTrio] = {}


class Watch:
    """Readiness is level-triggered. Close the watch before its descriptor."""

    def __init__(self, loop: Loop, descriptor: int) -> None:
        self._loop = loop
        self._descriptor = descriptor
        self._reading = self._writing = False

    def when_readable(self, callback: Callable[[], None] | None) -> None:
        """None stops the calls."""
        if callback is not None:
            self._descriptors().add_reader(self._descriptor, callback)
        elif self._reading:
            self._descriptors().remove_reader(self._descriptor)
        self._reading = callback is not None

    def when_writable(self, callback: Callable[[], None] | None) -> None:
        if callback is not None:
            self._descriptors().add_writer(self._descriptor, callback)
        elif self._writing:
            self._descriptors().remove_writer(self._descriptor)
        self._writing = callback is not None

    def close(self) -> None:
        self.when_readable(None)
        self.when_writable(None)

    def _descriptors(self) -> Any:
        loop = self._loop
        if hasattr(native := loop.native, "add_reader"):  # type: ignore[attr-defined]
            return native
        if loop not in _under_trio:
            _under_trio[loop] = _UnderTrio(loop)
        return _under_trio[loop]
