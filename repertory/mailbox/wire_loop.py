"""The loop of a worker process, which has only descriptors, timers and posted calls to serve.

Importing asyncio would take a fifth of the worker's start, and each turn of it a small call's time.
"""

from __future__ import annotations

import contextlib
import os
import select
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any, NoReturn

from repertory.errors import InternalError
from repertory.mailbox.loop import Loop, Task, Wake, make_current, run_logged


class _Timer(Task):
    def __init__(self, timers: set[_Timer], delay: float, ring: Callable[[], object]) -> None:
        super().__init__()
        self.due = monotonic() + delay
        self.ring = ring
        self._timers = timers
        timers.add(self)

    def cancel(self) -> None:
        self._timers.discard(self)


class BareLoop(Loop):
    """It has no tasks, and runs until the process ends. Descriptors are watched as in asyncio."""

    def __init__(self) -> None:
        super().__init__()
        self.native = self
        self._poller = select.poll()
        self._readers: dict[int, Wake] = {}
        self._writers: dict[int, Wake] = {}
        self._timers: set[_Timer] = set()
        self._is_asleep = False
        bell, self._bell_pull = os.pipe()
        os.set_blocking(self._bell_pull, False)
        self.add_reader(bell, lambda: os.read(bell, 4096))
        make_current(self)

    def run_forever(self) -> NoReturn:
        while True:
            self.turn()

    def turn(self) -> None:
        """Sleep until there is something to do, and do it."""
        timer = min(self._timers, key=lambda timer: timer.due) if self._timers else None
        milliseconds = None if timer is None else max(0.0, 1000 * (timer.due - monotonic()))
        self._is_asleep = True  # Before `_woken` is read, so that a post is either seen or heard.
        ready = self._poller.poll(0 if self._woken else milliseconds)
        self._is_asleep = False
        for descriptor, events in ready:  # An error or a hang-up counts as both kinds of event.
            if events & ~select.POLLOUT and (reader := self._readers.get(descriptor)):
                run_logged(reader)
            if events & ~select.POLLIN and (writer := self._writers.get(descriptor)):
                run_logged(writer)
        if self._woken:
            self._drain()
        if timer is not None and timer in self._timers and monotonic() >= timer.due:
            timer.cancel()
            run_logged(timer.ring)

    def call_later(self, delay: float, function: Callable[..., object], *args: Any) -> Task:
        return _Timer(self._timers, delay, lambda: function(*args))

    def add_reader(self, descriptor: int, callback: Callable[[], Any]) -> None:
        self._readers[descriptor] = callback
        self._register(descriptor)

    def add_writer(self, descriptor: int, callback: Callable[[], Any]) -> None:
        self._writers[descriptor] = callback
        self._register(descriptor)

    def remove_reader(self, descriptor: int) -> None:
        del self._readers[descriptor]
        self._register(descriptor)

    def remove_writer(self, descriptor: int) -> None:
        del self._writers[descriptor]
        self._register(descriptor)

    def _register(self, descriptor: int) -> None:
        reads, writes = descriptor in self._readers, descriptor in self._writers
        if reads or writes:
            self._poller.register(descriptor, reads * select.POLLIN | writes * select.POLLOUT)
        else:
            self._poller.unregister(descriptor)

    def is_current(self) -> bool:
        return threading.get_ident() == self.thread

    def _wake_from_thread(self, function: Wake) -> None:
        if self._is_asleep:
            with contextlib.suppress(BlockingIOError):  # It has been rung enough.
                os.write(self._bell_pull, b"\0")

    def park(self, wakes: list[Wake]) -> NoReturn:
        raise InternalError("Nothing can wait on a worker's loop, which has no tasks")

    def _start(self, function: Callable[..., Any], *args: Any) -> NoReturn:
        raise InternalError("A worker's loop cannot start a task")
