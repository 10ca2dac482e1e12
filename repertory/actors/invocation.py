"""One run of a function, as the caller, the router and the endpoint all see it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from repertory.graph.running import RunOptions
from repertory.graph.tensors import Tensor
from repertory.mailbox.call import Call
from repertory.mailbox.loop import Loop, Wake, wake_all
from repertory.tracer.function_object import ConcreteFunction

PLAIN = RunOptions()
_STOPS_PER_STACK = 16


class Event(NamedTuple):
    """A span of a profile. Times are seconds on the caller's `time.perf_counter`."""

    category: str  # call, queue, transfer or node
    name: str
    function: str
    device: str
    start: float
    duration: float
    op: str = ""


class Invocation(Call[Any]):
    """Being settled and having stopped are separate: a cancel settles first, a result last."""

    __slots__ = (
        "_depth",
        "_on_stop",
        "_unstopped",
        "events",
        "options",
        "permit",
        "scope",
        "source",
    )
    borrows_results = False
    """True for a receiver that only reads the results, which may then alias anything."""

    def __init__(
        self,
        loop: Loop,
        options: RunOptions = PLAIN,
        events: list[Event] | None = None,
        *,
        quiet: bool = True,
    ) -> None:
        super().__init__(loop, quiet=quiet)
        self.options = options
        self.events = events
        """Where endpoints add their spans, if `options.collect_stats`."""
        self.source: ConcreteFunction | None = None
        """It packs the results, and keeps the run's variables alive."""
        self.permit: Call[None] | None = None
        """Set if its target was full. It is settled once the call is admitted, or has ended."""
        self.scope: Any = None  # The router's own.
        self._depth = 0
        self._unstopped = 1
        self._on_stop: list[Callable[[Invocation], object]] = []

    def offer(
        self, results: Sequence[Tensor], verdict: Callable[[bool], object] | None = None
    ) -> None:
        """Settle with these results, unless it is too late.

        `verdict` is told, once, whether they counted: a run that wrote variables commits only
        then. The stand-in for a caller in another process may tell it later.
        """
        counted = False
        try:
            if not self._settled:
                counted = self.settle(results if self.source is None else self.source.pack(results))
        except Exception as error:
            self.fail(error)
        if verdict is not None:
            verdict(counted)

    def when_stopped(self, hook: Callable[[Invocation], object]) -> None:
        """Call `hook` once no work is going on for this call or for any that it made."""
        if self._unstopped:
            self._on_stop.append(hook)
        else:
            hook(self)

    async def wait_until_stopped(self) -> None:
        wakes: list[Wake] = []
        if self._unstopped:
            self.when_stopped(lambda _: wake_all(wakes))
            await self._loop.park(wakes)

    def stop(self) -> None:
        self._unstopped -= 1
        if not self._unstopped:
            hooks, self._on_stop = self._on_stop, []
            for hook in hooks:
                hook(self)
            self.source = None

    def child(self) -> Invocation:
        """A nested call. It is cancelled if this one fails, and this one stops only after it."""
        child = Invocation(self._loop, self.options, self.events)
        child.obey(self.cancellation)
        self._unstopped += 1
        child._depth = self._depth + 1
        if child._depth % _STOPS_PER_STACK:
            child.when_stopped(lambda _: self.stop())
        else:  # A chain of nested calls may be longer than Python's stack.
            child.when_stopped(lambda _: self._loop.post(self.stop))
        return child
