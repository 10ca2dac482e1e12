"""The loop of a worker process, which has only descriptors, timers and posted calls to serve.

Importing asyncio would add a fifth to the time that a worker takes to start.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any, NoReturn

from repertory.errors import InternalError
from repertory.mailbox.loop import Loop, Task, Wake, make_current, run_logged
from repertory.mailbox.wire_watch import Descriptors


class _Timer(Task):
    def __init__(self, timers: set[_Timer], delay: float, ring: Callable[[], object]) -> None:
        super().__init__()
        self.due = monotonic() + delay
        self.ring = ring
        self._timers = timers
        timers.add(self)

    def cancel(self) -> None:
        self._timers.discard(self)


class BareLoop(Loop, Descriptors):
    """It has no tasks, and runs until the process ends."""

    def __init__(self) -> None:
        Loop.__init__(self)
        Descriptors.__init__(self)
        self.native = self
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
        seconds = None if timer is None else timer.due - monotonic()
        self._is_asleep = True  # Before `_woken` is read, so that a post is either seen or heard.
        ready = self._selector.select(0 if self._woken else seconds)
        self._is_asleep = False
        self._serve(ready)
        if self._woken:
            self._drain()
        if timer is not None and timer in self._timers and monotonic() >= timer.due:
            timer.cancel()
            run_logged(timer.ring)

    def call_later(self, delay: float, function: Callable[..., object], *args: Any) -> Task:
        return _Timer(self._timers, delay, lambda: function(*args))

    def is_current(self) -> bool:
        return threading.get_ident() == self.thread

    def _wake_from_thread(self, function: Wake) -> None:
        if self._is_asleep:
            with contextlib.suppress(BlockingIOError):  # It has been rung enough.
                os.write(self._bell_pull, b"\0")

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise InternalError("A worker's loop has no tasks")

    park = doze = rouse = _start = _refuse
