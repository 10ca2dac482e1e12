"""A worker's loop lends its connection to the device's thread, for a run of calls to kernels.

A kernel has to run on that thread, and getting there and back costs more than a small one does. So
the thread answers the call itself, and reads the next. Meanwhile the loop stands still, which keeps
the two apart. It takes the connection back within moments, in the middle of a kernel if need be, so
cancels and heartbeats are served as ever.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from repertory.actors.device import DeviceActor
from repertory.actors.invocation import Invocation
from repertory.actors.plans import Plan
from repertory.errors import Error, from_exception
from repertory.graph.tensors import Tensor

SHIFT_SECONDS = 0.004


class Errand(NamedTuple):
    call: Invocation
    plan: Plan
    args: Sequence[Tensor]


class Shift:
    """`next_errand` is called on the device's thread, and only while the loop stands still."""

    def __init__(
        self, device: DeviceActor, first: Errand, next_errand: Callable[[], Errand | None]
    ) -> None:
        self._device = device
        self._first = [first]
        self._next_errand = next_errand
        self._is_due = False
        self._ended = threading.Lock()
        self._baton = [True]  # It lies here during a kernel, for either thread to take.

    def stand_by(self) -> None:
        """On the loop. When this returns, the connection is the loop's again."""
        self._ended.acquire()
        self._device.on_thread(self._work)
        while not self._ended.acquire(timeout=SHIFT_SECONDS):
            self._is_due = True
            if self._take_baton():
                return

    def _take_baton(self) -> bool:
        try:
            return self._baton.pop()
        except IndexError:
            return False

    def _work(self) -> None:
        errand: Errand | None = self._first.pop()
        try:
            while errand is not None:
                call, outcome = errand.call, self._outcome(errand)
                errand = None  # Shared memory that holds its arguments goes back with the reply.
                if not self._take_baton():
                    self._device.loop.post(_conclude, call, outcome)
                    return
                _conclude(call, outcome)
                del outcome
                if not self._is_due and (errand := self._next_errand()) is not None:
                    self._baton.append(True)
        finally:
            self._ended.release()

    def _outcome(self, errand: Errand) -> Sequence[Tensor] | Error:
        try:
            return self._device.run_plain(errand.plan, errand.args, errand.call)
        except BaseException as exception:
            return from_exception(exception)


def _conclude(call: Invocation, outcome: Sequence[Tensor] | Error) -> None:
    if isinstance(outcome, Error):
        call.fail(outcome)
    else:
        call.offer(outcome)
    call.stop()
