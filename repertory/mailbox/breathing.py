"""Lets a busy thread hand the GIL to the event loop, and a busy loop hand it back.

Python only forces a handover every 5 ms, and NumPy calls and polls keep restarting that clock.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator

BREATH_INTERVAL = 0.0005


class _Lungs(threading.local):
    due = float("inf")
    gives_way_at = 0.0
    check: Callable[[], None] | None = None


_lungs = _Lungs()

working: set[object] = set()
"""Whatever has work in hand on another thread, and so may be waiting for the GIL."""
os.register_at_fork(after_in_child=working.clear)


def start_breathing() -> None:
    """Make `breathe` take effect on this thread. The runtime's own threads call it."""
    _lungs.due = time.perf_counter() + BREATH_INTERVAL


def count_as_breath(moment: float) -> None:
    """Put the next breath off, as the GIL changed hands then. A breath costs about 60 µs."""
    _lungs.due = max(_lungs.due, moment + BREATH_INTERVAL)


@contextlib.contextmanager
def breathing_here() -> Iterator[None]:
    """Breathe for a while on a user's thread, if there is another that could run an event loop."""
    due, token = _lungs.due, object()
    working.add(token)
    if threading.active_count() > 1:
        start_breathing()
    try:
        yield
    finally:
        _lungs.due = due
        working.discard(token)


def check_at_each_breath(check: Callable[[], None] | None) -> None:
    """Have `breathe` call this too, on this thread, so that a cancel can end a long kernel."""
    _lungs.check = check


def breathe() -> None:
    """Call this often in long pure-Python work. It does nothing on the user's threads."""
    if time.perf_counter() > _lungs.due:
        if _lungs.check is not None:
            _lungs.check()
        _hand_over()
        start_breathing()


def give_way() -> None:
    """Call this on the event loop after a stretch of work, so that other threads do not starve."""
    if working and time.perf_counter() > _lungs.gives_way_at:
        _hand_over()
        _lungs.gives_way_at = time.perf_counter() + BREATH_INTERVAL / 2


def _hand_over() -> None:
    time.sleep(1e-6)  # A zero sleep would take the GIL back before its waiter wakes.
