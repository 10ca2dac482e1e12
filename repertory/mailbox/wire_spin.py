"""Waiting for a peer without sleeping, where that has been paying off.

Putting a core to sleep and waking it costs more than a small call does.
"""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter

SPIN_SECONDS = 120e-6
_LONGEST_REST = 255


class Spinner:
    """Each spin that comes to nothing doubles the number of chances that it then passes up.

    So it stops by itself if the peer is slow, far away, or waiting for this very core.
    """

    __slots__ = ("_rest", "_rest_left")

    def __init__(self) -> None:
        self._rest = self._rest_left = 0

    def wait(self, poll: Callable[[int], object]) -> bool:
        """Return whether `poll(0)` came true in time."""
        if self._rest_left:
            self._rest_left -= 1
            return False
        deadline = perf_counter() + SPIN_SECONDS
        while not poll(0):
            if perf_counter() > deadline:
                self._rest = self._rest_left = min(2 * self._rest + 1, _LONGEST_REST)
                return False
        self._rest >>= 1
        return True
