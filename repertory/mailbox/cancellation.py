"""A tree of cancellation flags, with callbacks."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Protocol, Self

from repertory.mailbox.loop import Loop, run_logged, running_loop

# Held for a few bytecodes at a time, never around a callback. Re-entrant for signal handlers.
_lock = threading.RLock()


class Flag(Protocol):
    """What any thread may poll to learn that its work is no longer wanted."""

    requested: bool


class CancellationManager:
    """Cancels the calls that were given it. Cancellation is permanent, and flows to children only.

    Any thread may use it, and nothing blocks. A callback runs on the event loop that registered
    it, or, if none did, on the thread that cancels.
    """

    __slots__ = ("_callbacks", "_children", "_finished", "_parent", "_tokens", "requested")

    def __init__(self, parent: CancellationManager | None = None) -> None:
        self.requested = False
        """True from the moment `start_cancel` is called. Running kernels poll it."""
        self._finished = False
        self._tokens = 0
        self._callbacks: dict[int, tuple[Callable[[], object], Loop | None]] = {}
        self._children: dict[CancellationManager, None] = {}
        self._parent = parent
        if parent is not None:
            with _lock:
                parent._children[self] = None
                if parent.requested:
                    parent._children.pop(self, None)
                    self.requested = self._finished = True

    @property
    def is_cancelled(self) -> bool:
        return self._finished

    @property
    def is_cancelling(self) -> bool:
        """True while `start_cancel` is running callbacks."""
        return self.requested and not self._finished

    def child(self) -> CancellationManager:
        """A manager that is cancelled with this one. Close it when you have done with it."""
        return CancellationManager(self)

    def get_cancellation_token(self) -> int:
        with _lock:
            self._tokens += 1
            return self._tokens - 1

    def register(self, token: int, callback: Callable[[], object]) -> bool:
        """False means that it is too late: the callback will never run."""
        loop = running_loop()
        with _lock:
            if not self.requested:
                self._callbacks[token] = (callback, loop)
            return not self.requested

    def deregister(self, token: int) -> bool:
        """True means that the callback will never run. It never waits."""
        with _lock:
            if not self.requested:
                self._callbacks.pop(token, None)
            return not self.requested

    try_deregister = deregister

    def start_cancel(self) -> None:
        """Run each callback once, then cancel the children."""
        cancelling = []
        pending = [self]
        while pending:  # Not recursive: nested calls make deep trees.
            manager = pending.pop()
            with _lock:
                if manager.requested:
                    continue
                manager.requested = True
                callbacks, manager._callbacks = manager._callbacks, {}
                children, manager._children = manager._children, {}
            cancelling.append(manager)
            for callback, loop in callbacks.values():
                if loop is None:
                    run_logged(callback)
                else:
                    loop.call(run_logged, callback)
            pending += reversed(children)
        for manager in cancelling:
            manager._finished = True

    def detach(self) -> None:
        """Unlink from the parent, which then no longer cancels this manager."""
        if (parent := self._parent) is not None:
            self._parent = None
            with _lock:
                parent._children.pop(self, None)

    def close(self) -> None:
        """Detach, and fire any callbacks and children that are left."""
        self.detach()
        if self._callbacks or self._children:
            self.start_cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "cancelled" if self._finished else "cancelling" if self.requested else "live"
        return f"<CancellationManager {state}>"
