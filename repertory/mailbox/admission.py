"""FIFO permits that bound how many calls, and how many bytes, a target has accepted."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any


class Admission:
    """A request larger than `max_bytes` is admitted when it can be alone."""

    def __init__(self, max_calls: int, max_bytes: int) -> None:
        self.max_calls = max_calls
        self.max_bytes = max_bytes
        self.calls = 0
        self.bytes = 0
        self._waiting: collections.OrderedDict[Any, tuple[int, Callable[[], object]]]
        self._waiting = collections.OrderedDict()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def try_acquire(self, size: int, is_next: bool = False) -> bool:
        if self._waiting and not is_next:
            return False
        if self.calls and (self.calls >= self.max_calls or self.bytes + size > self.max_bytes):
            return False
        self.calls += 1
        self.bytes += size
        return True

    def enqueue(self, requester: Any, size: int, on_permit: Callable[[], object]) -> None:
        """Join the line, after `try_acquire` has failed."""
        self._waiting[requester] = (size, on_permit)

    def withdraw(self, requester: Any) -> None:
        if self._waiting.pop(requester, None) is not None:
            self._admit()

    def release(self, size: int) -> None:
        self.calls -= 1
        self.bytes -= size
        if self._waiting:
            self._admit()

    def _admit(self) -> None:
        while self._waiting and self.try_acquire(next(iter(self._waiting.values()))[0], True):
            _, (_, on_permit) = self._waiting.popitem(last=False)
            on_permit()
