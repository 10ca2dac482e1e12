"""The remote twin of `run_direct`: a call goes from its caller straight to the wire.

It is counted, admitted and cancelled as any other, but skips the mailboxes of the router and the
link, which cost more than the journey does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any

from repertory.errors import CancelledError
from repertory.graph.tensors import Tensor
from repertory.mailbox.cancellation import CancellationManager
from repertory.mailbox.loop import Sleeper, Wake, wake_all
from repertory.mailbox.wire_spin import Spinner

if TYPE_CHECKING:
    from repertory.actors.handle_table import Entry
    from repertory.actors.invocation import Invocation
    from repertory.actors.remote.connection import Connection
    from repertory.actors.remote.link import WorkerLink
    from repertory.actors.router import Router

_LONE_CALLS_BEFORE_SPINNING = 4
_RAISED = CancelledError("Its waiter has had the call's error")


class Express:
    """For one handle, whose function is on one worker."""

    def __init__(self, router: Router, entry: Entry, link: WorkerLink) -> None:
        (part,) = entry.parts
        self.loop = router.loop
        self._router = router
        self._entry = entry
        self._link = link
        self._member = part.member
        self._item = link.items[part.item]
        self._spinner = Spinner()
        self._lone_calls = 0

    def start(
        self, args: Sequence[Tensor], in_flight: set[Any], manager: CancellationManager | None
    ) -> Ticket | None:
        """None means that the caller has to send a Run. The ticket may have its results already."""
        if (connection := self._link.connection) is None or (size := self._admit(args)) is None:
            return None
        has_company = len(in_flight) > 0
        self._lone_calls = 0 if has_company else self._lone_calls + 1
        ticket = Ticket(self, connection, in_flight, size)
        in_flight.add(ticket)
        connection.send_run(ticket.request, self._item, args, ticket, None, has_company)
        if manager is not None and ticket in in_flight:
            ticket.obey(manager)
        # Among other callers, going on to the next is better than waiting for this reply.
        if self._lone_calls > _LONE_CALLS_BEFORE_SPINNING:
            try:
                while ticket in in_flight and connection.channel.spin(self._spinner):
                    pass
            except BaseException:
                ticket.cancel()
                raise
            budget = self._router.budget
            budget.left -= perf_counter() - ticket.began
            if budget.left <= 0:  # Other callers can be noticed only while a call is in flight.
                self._lone_calls = _LONE_CALLS_BEFORE_SPINNING - 1
        return ticket

    def send(self, args: Sequence[Tensor], call: Invocation) -> bool:
        """For a call that is an object of its own. False means that it has to go in a Run."""
        connection = self._link.connection
        if connection is None or call.done() or call.events is not None:
            return False
        if (size := self._admit(args)) is None:
            return False
        began = perf_counter()
        call.when_stopped(lambda _: self.finish(size, began))
        connection.run(self._item, args, call)
        return True

    def _admit(self, args: Sequence[Tensor]) -> int | None:
        """Count the call, if it may come this way, and return its size."""
        item, member = self._item, self._member
        if item.connection is not self._link.connection or not item.is_self_contained:
            return None
        size = 0
        for arg in args:
            size += getattr(arg, "nbytes", 0)
        if not member.admission.try_acquire(size):
            return None
        member.add_load(1)
        self._entry.root_runs += 1
        return size

    def finish(self, size: int, began: float) -> None:
        link, entry = self._link, self._entry
        link.completed += 1
        link.latencies.append(perf_counter() - began)
        self._member.add_load(-1)
        self._member.admission.release(size)
        entry.root_runs -= 1
        if not entry.count:
            self.loop.post(self._router.table.collect, entry)


class Ticket(Sleeper):
    """What a runtime and a connection need of an Invocation, for a call that has one waiter."""

    __slots__ = (
        "_action",
        "_connection",
        "_error",
        "_express",
        "_manager",
        "_token",
        "_wakes",
        "began",
        "in_flight",
        "request",
        "results",
        "size",
    )

    def __init__(
        self, express: Express, connection: Connection, in_flight: set[Any], size: int
    ) -> None:
        self.in_flight = in_flight
        self.size = size
        self.request = next(connection.requests)
        self.began = perf_counter()
        self.results: Sequence[Tensor] | None = None
        self._express = express
        self._connection = connection
        self._error: BaseException | None = None
        self._wakes: list[Wake] | None = None  # For whoever waits until it has stopped.
        self._manager: CancellationManager | None = None
        self.bed = None  # Set from when its waiter sleeps until that runs again.
        self._action: Callable[[], object] | None = None

    def obey(self, manager: CancellationManager) -> None:
        self._manager, self._token = manager, manager.get_cancellation_token()
        if not manager.register(self._token, self.cancel):
            self.cancel()

    async def wait(self) -> Sequence[Tensor]:
        """If the wait is cancelled, so is the call."""
        while self.results is None and self._error is None:
            try:
                await self._express.loop.doze(self)
            except BaseException:
                self.cancel()
                raise
            finally:
                self.bed = None
                if self._action is not None:
                    action, self._action = self._action, None
                    action()
        if self._error is None:
            return self.results  # type: ignore[return-value]
        try:
            raise self._error
        finally:  # Its traceback leads here, and the cycle would keep the caller's tensors.
            self._error = _RAISED

    def in_owners_turn(self, action: Callable[[], object]) -> None:
        """As a `Call`'s. It is used once at most."""
        if self.bed is not None:
            self._action = action
            self._express.loop.rouse(self)
        else:
            action()

    async def wait_until_stopped(self) -> None:
        while self in self.in_flight:
            self._wakes = self._wakes or []
            await self._express.loop.park(self._wakes)

    def cancel(self) -> None:
        self.fail(CancelledError("The call was cancelled"))

    def fail(self, error: BaseException) -> None:
        if self.results is None and self._error is None:
            self._error = error
            if self.bed is not None:
                self._express.loop.rouse(self)
            self._connection.abandon(self.request)

    def offer(
        self, results: Sequence[Tensor], verdict: Callable[[bool], object] | None = None
    ) -> None:
        """Its `stop` follows at once, and wakes the waiter."""
        if self._manager is not None and self._manager.requested:
            self.cancel()  # Another thread cancelled, and its news has yet to reach the loop.
        if self._error is None:
            self.results = results
        if verdict is not None:
            verdict(self._error is None)

    def stop(self) -> None:
        if self._manager is not None:
            self._manager.deregister(self._token)
        self.in_flight.discard(self)
        self._express.finish(self.size, self.began)
        if self.bed is not None:
            self._express.loop.rouse(self)
        if self._wakes:
            wake_all(self._wakes)
