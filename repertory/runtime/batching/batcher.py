"""The batcher that programs hold: it admits calls, queues them, and says when a batch goes."""

from __future__ import annotations

import collections
import contextvars
import math
from collections.abc import Callable, Hashable, Sequence
from time import perf_counter
from typing import Any, NamedTuple, Self, TypeVar

import anyio
import numpy as np

from repertory.actors.directory import Pool
from repertory.errors import (
    CancelledError,
    FailedPreconditionError,
    InvalidArgumentError,
    ResourceExhaustedError,
)
from repertory.graph import trees
from repertory.kernels.python_call import Declared
from repertory.mailbox.breathing import give_way
from repertory.mailbox.call import Call
from repertory.mailbox.cancellation import CancellationManager
from repertory.mailbox.lane import Lane
from repertory.mailbox.loop import Loop, Wake, wake_all
from repertory.runtime.batching.arguments import Widths, identity, leaf_key, take_apart_quickly
from repertory.runtime.batching.forms import Form, Forms
from repertory.runtime.batching.proof import NotBatchable
from repertory.runtime.batching.queues import Member, Queue, Sizes
from repertory.runtime.batching.running import BatchRunner, fail_all
from repertory.runtime.dispatch import Runnable, Target
from repertory.runtime.library_functions import InstantiatedFunction, NamedFunction
from repertory.runtime.opening import require_count as require_count
from repertory.runtime.settings import Settings, current_settings, run_options
from repertory.tracer.function_object import FunctionObject

T = TypeVar("T")

MAX_BATCH_SIZE = 2**20
_MAX_ADMITTED = 4096
_MAX_IDLE_RUNNERS = 8


class BatcherStatistics(NamedTuple):
    calls_in_flight: int
    waiting: int
    """Those of them that are in no batch yet."""
    batches: int
    """How many times the function has been run."""
    rows: int
    """In all those runs."""


class _Admitted(NamedTuple):
    form: Form
    rows: int
    shared: tuple[int, ...]
    kept: list[Any]  # What its key names by id.


class Batcher:
    """Made by `runtime.batcher`. Leaving its `async with` waits for the calls that it has accepted,
    or cancels them if the block raised.

    Calls never wait for an idle device: those that come in one turn of the event loop go together
    in the next. While a batch is running, the next one gathers until it is full or its oldest call
    has waited `max_delay` seconds, and is then queued behind it.
    """

    def __init__(
        self,
        runtime: Any,
        fn: Runnable,
        *,
        max_batch_size: int = 64,
        max_delay: float = 0.001,
        target: Target = None,
        assume_independent: bool = False,
    ) -> None:
        require_count("max_batch_size", max_batch_size, 1, MAX_BATCH_SIZE)
        if not isinstance(max_delay, int | float | np.floating) or not 0 <= max_delay < math.inf:
            raise InvalidArgumentError(f"max_delay is a number of seconds, not {max_delay!r}")
        runtime._require_usable()
        function: FunctionObject = runtime._dispatcher.function_of(fn)
        if target is not None and not isinstance(target, Pool):
            runtime._router.directory.resolve(target)
        self._runtime = runtime
        self._fn, self._function, self._target = fn, function, target
        self._loop: Loop = runtime._router.loop
        self._most, self._max_delay = int(max_batch_size), float(max_delay)
        self._devices = len(target.devices) if isinstance(target, Pool) else 1
        limits = runtime._router.limits
        self._max_calls = limits.max_calls * self._devices if limits.shed_load else math.inf
        self._sizes = Sizes(self._most, is_free=isinstance(function, Declared))
        self._forms = Forms(function, self._most, assume_independent)
        self._lane = Lane("repertory-batcher")  # Its own, so that a long proof stalls nobody else.
        self._runner = BatchRunner(
            runtime, fn, target, self._sizes, assume_independent, self._prove
        )
        self._state = "not open"
        self._admitted: dict[Hashable, _Admitted] = {}
        self._admitting: dict[Hashable, list[tuple[Member, Settings | None]]] = {}
        self._members: dict[Member, None] = {}
        self._queues: dict[Hashable, Queue] = {}
        self._summoned: collections.deque[Queue] = collections.deque()
        self._idle_runners: list[Wake] = []

    async def run(
        self, /, *args: Any, cancellation_manager: CancellationManager | None = None, **kwargs: Any
    ) -> Any:
        """Return what `runtime.run` would. The arguments have an axis 0, even for one row.

        Cancelling the await drops this call. Its batch stops once every call in it is cancelled.
        """
        if self._state != "open" or not self._loop.is_current():
            self._require_open()
        if (check := self._loop.cancellation_check()) is not None:
            await check
        if len(self._members) >= self._max_calls:
            raise ResourceExhaustedError(
                f"The batcher of {self._function.name} has {len(self._members)} calls already, "
                "and the runtime sheds load. Try again later, or raise max_calls."
            )
        member = Member(self._loop, quiet=True)
        member.queue = member.attempt = None
        if cancellation_manager is not None:
            self._runtime._dispatcher.check_keywords(self._fn, None, cancellation_manager, None)
            member.obey(cancellation_manager)
        self._members[member] = None
        try:
            key, member.leaves = take_apart_quickly(args, kwargs) or (None, ())
            if (admitted := self._admitted.get(key)) is None:
                args, kwargs = await self._as_arrays(args, kwargs, member.leaves)
                key, member.leaves = take_apart_quickly(args, kwargs) or _take_apart(args, kwargs)
                admitted = self._admitted.get(key)
            if admitted is None:
                self._admit(key, args, kwargs, member)
            else:
                self._enqueue(member, admitted, current_settings.get())
            return await member.wait_or_cancel()
        except BaseException:
            member.cancel()
            self._leave(member)
            raise
        finally:
            del self._members[member]

    async def warm_up(self, /, *args: Any, **kwargs: Any) -> None:
        """Check and compile each batch size for calls like this one, on each of the devices."""
        self._require_open()
        args, kwargs = await self._as_arrays(args, kwargs)
        form, _ = await self._off_loop(self._forms.admit, args, kwargs).wait_or_cancel()
        leaves, _ = trees.flatten((args, kwargs))
        targets = self._target.devices if isinstance(self._target, Pool) else [self._target]
        with run_options(compile_first=True):
            for rows in self._sizes.all:
                await self._runner.warm_up(form, leaves, rows, targets)

    def statistics(self) -> BatcherStatistics:
        waiting = sum(member.attempt is None for member in self._members)
        return BatcherStatistics(len(self._members), waiting, self._runner.runs, self._runner.rows)

    async def __aenter__(self) -> Self:
        if self._state != "not open":
            raise FailedPreconditionError("A batcher can be opened only once; make another")
        self._state = "open"
        return self

    async def __aexit__(self, kind: object, *details: object) -> None:
        self._state = "closed"
        try:
            if kind is None:
                for member in list(self._members):
                    await member.wait()
        finally:
            for member in list(self._members):
                member.fail(CancelledError("The call was cancelled, as its batcher is closing"))
            self._forget()
            wake_all(self._idle_runners)
            self._lane.rest()
        with anyio.move_on_after(self._runtime._grace):
            await self._lane.wait_until_ended()

    def __repr__(self) -> str:
        state = f"{len(self._members)} calls in flight" if self._state == "open" else self._state
        return f"<Batcher of {self._function.name}, up to {self._most} rows, {state}>"

    def _require_open(self) -> None:
        self._runtime._require_usable()
        if self._state != "open":
            raise FailedPreconditionError(
                f"The batcher is {self._state}: use it inside `async with runtime.batcher(...)`"
            )

    def _off_loop(self, function: Callable[..., T], *args: Any) -> Call[T]:
        return self._lane.ask(self._loop, contextvars.copy_context().run, function, *args)

    async def _prove(self, form: Form, leaves: Sequence[Any], rows: int) -> Widths:
        try:
            return await self._off_loop(form.prove, leaves, [rows]).wait_or_cancel()
        except NotBatchable:  # The function has changed, so later calls are looked at afresh.
            self._forget()
            raise

    async def _as_arrays(
        self, args: Any, kwargs: Any, arrays: Sequence[Any] = ()
    ) -> tuple[Any, Any]:
        """Models and library functions make arrays of lists, which are containers to the rest."""
        if "target" in kwargs:
            raise InvalidArgumentError(
                "A target is given to runtime.batcher, not to each call. If it is a parameter of "
                f"{self._function.name}, pass it by position."
            )
        function, names = self._function, getattr(self._function, "inputs", None)
        if names is None and not isinstance(function, InstantiatedFunction | NamedFunction):
            return args, kwargs
        if arrays and all(x.dtype.kind in "biufc" for x in arrays):
            return args, kwargs  # Left as they are, the next such call is known at a glance.
        if (bound := function.lookup(args, kwargs)) is None:
            bound = await self._off_loop(function.resolve, args, kwargs).wait_or_cancel()
        return ((dict(zip(names, bound[1], strict=True)),) if names else tuple(bound[1])), {}

    def _admit(self, key: Hashable, args: Any, kwargs: Any, member: Member) -> None:
        """Calls that arrive together wait for one verdict, and then go in one batch."""

        def conclude(verdict: Call[tuple[Form, int]]) -> None:
            waiting = self._admitting.pop(key)
            if (error := verdict.exception()) is not None:
                fail_all([member for member, _ in waiting], error)
                return
            form, rows = verdict.result()
            shared = tuple([i for i in range(len(member.leaves)) if i not in form.batched])
            kept = [leaf for leaf in member.leaves if not isinstance(leaf, np.ndarray)]
            if len(self._admitted) >= _MAX_ADMITTED:
                self._admitted.clear()
            admitted = self._admitted[key] = _Admitted(form, rows, shared, kept)
            for waiter, settings in waiting:
                if not waiter.done():
                    self._enqueue(waiter, admitted, settings)

        is_first = key not in self._admitting
        self._admitting.setdefault(key, []).append((member, current_settings.get()))
        if is_first:
            self._off_loop(self._forms.admit, args, kwargs).when_settled(conclude)

    def _forget(self) -> None:
        self._admitted.clear()
        self._forms.forget()

    def _enqueue(self, member: Member, admitted: _Admitted, settings: Settings | None) -> None:
        form, rows, shared, _ = admitted
        key: Hashable = form
        if shared or settings is not None:
            options = settings and (settings.options, id(settings.events))
            key = (form, options, *[identity(member.leaves[position]) for position in shared])
        if (queue := self._queues.get(key)) is None:
            queue = self._queues[key] = Queue(key, form, settings)
        member.rows, member.queue, member.arrived = rows, queue, perf_counter()
        queue.waiting[member] = None
        queue.rows += rows
        if not queue.is_summoned:
            self._consider(queue)

    def _leave(self, member: Member) -> None:
        if (queue := member.queue) is not None:
            queue.remove(member)
            self._consider(queue)
        elif member.attempt is not None:
            member.attempt.leave()

    def _is_due(self, queue: Queue) -> bool:
        """A device has one batch running, and at most one more queued behind it."""
        if not queue.waiting or queue.runners >= 2 * self._devices:
            return False
        return (
            queue.runners < self._devices
            or queue.rows >= self._most
            or queue.longest_wait() >= self._max_delay
        )

    def _consider(self, queue: Queue) -> None:
        if queue.is_summoned:
            return
        if self._is_due(queue):
            queue.runners += 1
            queue.is_summoned = True
            self._summoned.append(queue)
            if self._idle_runners:
                self._idle_runners.pop()()
            else:
                self._loop.spawn(self._serve)
        elif queue.waiting:
            if queue.timer is None and queue.runners < 2 * self._devices:
                delay = self._max_delay - queue.longest_wait()
                queue.timer = self._loop.call_later(max(delay, 0), self._time_out, queue)
        elif not queue.runners:
            if queue.timer is not None:
                queue.timer.cancel()
            if self._queues.get(queue.key) is queue:
                del self._queues[queue.key]

    def _time_out(self, queue: Queue) -> None:
        queue.timer = None
        self._consider(queue)

    async def _serve(self) -> None:
        """A runner. It stays for the next batch, as waking a task is cheaper than starting one."""
        while True:
            while self._summoned:
                await self._serve_queue(self._summoned.popleft())
            if self._state != "open" or len(self._idle_runners) >= _MAX_IDLE_RUNNERS:
                return
            await self._loop.park(self._idle_runners)

    async def _serve_queue(self, queue: Queue) -> None:
        give_way()  # Callers can keep the loop busy without spending its inline budget.
        queue.is_summoned = False
        current_settings.set(queue.settings)
        members: list[Member] = []
        try:
            members = queue.take(self._sizes)
            if queue.waiting:
                self._consider(queue)
            await self._runner.run(queue.form, members)
        except BaseException:  # The event loop is shutting down.
            for member in members:
                member.cancel()
            raise
        queue.runners -= 1
        self._consider(queue)


def _take_apart(args: Any, kwargs: Any) -> tuple[Hashable, Sequence[Any]]:
    leaves, structure = trees.flatten((args, kwargs))
    return (structure, *map(leaf_key, leaves)), leaves
