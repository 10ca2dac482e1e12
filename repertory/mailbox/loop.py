"""The one place that knows trio from asyncio: wake-ups, timers and detached tasks.

A task's wake-up is its own and carries no data, so a raw `task.cancel()` cannot lose anything.
"""

from __future__ import annotations

import abc
import collections
import contextlib
import contextvars
import functools
import logging
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeAlias

import anyio

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

logger = logging.getLogger("repertory")

Wake: TypeAlias = Callable[[], None]
_Run: TypeAlias = Callable[..., Coroutine[Any, Any, None]]


class Sleeper:
    """Something that one task at a time waits for, through `Loop.doze`."""

    __slots__ = ("bed",)
    bed: Any


class Loop(abc.ABC):
    """Methods are for the loop's own thread, unless they say otherwise."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self._posted: collections.deque[tuple[Callable[..., object], tuple[Any, ...]]]
        self._posted = collections.deque()
        self._woken = False
        self.checkpoint: Callable[[], Awaitable[None]]
        self.cancellation_check: Callable[[], Awaitable[None] | None]
        """What to await to learn whether this task is cancelled, or None if it surely is not."""

    async def checkpoint_if_cancelled(self) -> None:
        if (check := self.cancellation_check()) is not None:
            await check

    def post(self, function: Callable[..., object], *args: Any) -> None:
        """From any thread: call `function` on the loop soon, in order. A burst wakes it once."""
        self._posted.append((function, args))
        if not self._woken:
            self._woken = True
            self._wake_from_thread(self._drain)

    def call(self, function: Callable[..., object], *args: Any) -> None:
        """From any thread: call `function` now if this is the loop's thread, or else post it."""
        if threading.get_ident() == self.thread:
            function(*args)
        else:
            self.post(function, *args)

    def _drain(self) -> None:
        self._woken = False
        for _ in range(len(self._posted)):
            function, args = self._posted.popleft()
            run_logged(function, *args)

    def spawn(self, function: Callable[..., Awaitable[object]], *args: Any) -> Task:
        """Start a task that belongs to no task group. Its exception is logged."""
        task = Task()
        self._start(task, task._run, function, args)
        return task

    def call_later(self, delay: float, function: Callable[..., object], *args: Any) -> Task:
        """Cancel the result to call it off."""

        async def sleep_then_call() -> None:
            await anyio.sleep(delay)
            function(*args)

        return self.spawn(sleep_then_call)

    def defer_interrupts(self, *functions: Callable[..., object]) -> None:  # noqa: B027
        """Have Ctrl-C wait until these functions next pause. `asyncio.run` always does."""

    @abc.abstractmethod
    def is_current(self) -> bool:
        """From any thread: whether the caller is running on this loop."""

    @abc.abstractmethod
    def park(self, wakes: list[Wake]) -> Awaitable[None]:
        """Sleep until the function that this adds to `wakes` is called, or until cancelled."""

    @abc.abstractmethod
    def doze(self, sleeper: Sleeper) -> Awaitable[None]:
        """A cheaper `park`, to be awaited at once. It sets `sleeper.bed`, which `rouse` needs."""

    @abc.abstractmethod
    def rouse(self, sleeper: Sleeper) -> None:
        """It does nothing if the sleep has ended."""

    @abc.abstractmethod
    def _wake_from_thread(self, function: Wake) -> None: ...

    @abc.abstractmethod
    def _start(self, task: Task, run: _Run, *args: Any) -> None: ...


class Task:
    def __init__(self) -> None:
        self.finished = False
        self._cancelled = False
        self._scope: anyio.CancelScope | None = None
        self._wakes: list[Wake] = []

    def cancel(self) -> None:
        self._cancelled = True
        if self._scope is not None:
            self._scope.cancel()

    async def wait(self) -> None:
        if not self.finished:
            await current_loop().park(self._wakes)

    async def _run(self, function: Callable[..., Awaitable[object]], args: tuple[Any, ...]) -> None:
        try:
            with anyio.CancelScope() as self._scope:
                if self._cancelled:
                    self._scope.cancel()
                await function(*args)
        except Exception:
            logger.exception("Task %r failed", function)
        finally:
            self._finish()

    def _finish(self) -> None:
        self.finished = True
        wake_all(self._wakes)


async def run_to_the_end(function: Callable[[], Awaitable[object]]) -> None:
    """Run clean-up that nothing can interrupt. A cancel that came meanwhile is raised after it."""
    task = current_loop().spawn(function)
    cancelled: BaseException | None = None
    with anyio.CancelScope(shield=True):
        while not task.finished:
            try:
                await task.wait()
            except anyio.get_cancelled_exc_class() as error:  # `task.cancel()` pierces the shield.
                cancelled = error
    if cancelled is not None:
        raise cancelled


def wake_all(wakes: list[Wake]) -> None:
    waiting = wakes[:]
    wakes.clear()
    for wake in waiting:
        wake()


def run_logged(function: Callable[..., object], *args: Any) -> Any:
    try:
        return function(*args)
    except Exception:
        logger.exception("Callback %r failed", function)
        return None


class _AsyncioLoop(Loop):
    def __init__(self, native: AbstractEventLoop) -> None:
        import asyncio  # Workers, and programs under trio, never pay for this import.

        from anyio.lowlevel import checkpoint_if_cancelled

        super().__init__()
        self.native = native
        self._running_loop = asyncio._get_running_loop
        self._tasks: dict[asyncio.Task[None], Task] = {}  # asyncio holds its tasks weakly.
        modules, current_task = sys.modules, asyncio.current_task

        def cancellation_check() -> Awaitable[None] | None:
            if (task := current_task(native)) is None:
                return None
            if task.cancelling():  # anyio would miss a plain `task.cancel()`.
                return asyncio.sleep(0)
            # Asking anyio costs a microsecond, and the first time an import of 20 ms.
            if (backend := modules.get("anyio._backends._asyncio")) is None:
                return None
            try:
                state = backend._task_states.get(task)
                scope = None if state is None else state.cancel_scope
                if scope is None or not scope._effectively_cancelled:
                    return None
            except AttributeError:  # These are anyio's own, so they are only a short cut.
                pass
            return checkpoint_if_cancelled()

        self.cancellation_check = cancellation_check
        self.checkpoint = functools.partial(asyncio.sleep, 0)

    def is_current(self) -> bool:
        return self._running_loop() is self.native

    async def park(self, wakes: list[Wake]) -> None:
        future = self.native.create_future()

        def wake() -> None:
            if not future.done():
                future.set_result(None)

        wakes.append(wake)
        try:
            await future
        except BaseException:
            with contextlib.suppress(ValueError):
                wakes.remove(wake)
            raise

    def doze(self, sleeper: Sleeper) -> Awaitable[None]:
        future = sleeper.bed = self.native.create_future()
        return future

    def rouse(self, sleeper: Sleeper) -> None:
        if not (future := sleeper.bed).done():
            future.set_result(None)

    def _wake_from_thread(self, function: Wake) -> None:
        if threading.get_ident() == self.thread and self.native.is_running():
            self.native.call_soon(function)
            return
        with contextlib.suppress(RuntimeError):  # The loop has closed: nobody is waiting.
            self.native.call_soon_threadsafe(function)

    def _start(self, task: Task, run: _Run, *args: Any) -> None:
        native = self.native.create_task(run(*args))
        self._tasks[native] = task
        # A loop that is closing cancels every task, and one that has yet to begin never runs.
        native.add_done_callback(lambda ended: self._tasks.pop(ended)._finish())


class _TrioLoop(Loop):
    def __init__(self, native: Any) -> None:
        import trio  # Programs under asyncio never pay for this import.

        super().__init__()
        self.native = native
        self._trio = trio
        self._lowlevel: Any = trio.lowlevel
        self._abort = lambda _: trio.lowlevel.Abort.SUCCEEDED
        self.cancellation_check = trio.lowlevel.checkpoint_if_cancelled
        self.checkpoint = trio.lowlevel.checkpoint

    def defer_interrupts(self, *functions: Callable[..., object]) -> None:
        for function in functions:
            self._trio.lowlevel.enable_ki_protection(function)  # It marks the code, in place.

    def is_current(self) -> bool:
        try:
            return self._trio.lowlevel.current_trio_token() is self.native
        except RuntimeError:
            return False

    async def park(self, wakes: list[Wake]) -> None:
        lowlevel = self._trio.lowlevel
        task = lowlevel.current_task()
        parked = True

        def wake() -> None:
            if parked:
                lowlevel.reschedule(task)

        def abort(_: object) -> Any:
            nonlocal parked
            parked = False
            with contextlib.suppress(ValueError):
                wakes.remove(wake)
            return lowlevel.Abort.SUCCEEDED

        wakes.append(wake)
        await lowlevel.wait_task_rescheduled(abort)

    def doze(self, sleeper: Sleeper) -> Any:
        task = sleeper.bed = self._lowlevel.current_task()
        task.custom_sleep_data = sleeper  # Trio clears it as it wakes the task, for any reason.
        return self._lowlevel.wait_task_rescheduled(self._abort)

    def rouse(self, sleeper: Sleeper) -> None:
        if (task := sleeper.bed).custom_sleep_data is sleeper:
            self._lowlevel.reschedule(task)

    def _wake_from_thread(self, function: Wake) -> None:
        with contextlib.suppress(self._trio.RunFinishedError):
            self.native.run_sync_soon(function)

    def _start(self, task: Task, run: _Run, *args: Any) -> None:
        self._trio.lowlevel.spawn_system_task(run, *args, context=contextvars.copy_context())


class _Current(threading.local):
    loop: Loop | None = None


_current = _Current()


def make_current(loop: Loop) -> None:
    """For a loop that is neither trio's nor asyncio's."""
    _current.loop = loop


def running_loop() -> Loop | None:
    if (loop := _current.loop) is not None and loop.is_current():
        return loop
    trio: Any = sys.modules.get("trio")
    asyncio: Any = sys.modules.get("asyncio")
    if hasattr(trio, "lowlevel") and trio.lowlevel.in_trio_task():
        _current.loop = _TrioLoop(trio.lowlevel.current_trio_token())
    elif hasattr(asyncio, "_get_running_loop") and (native := asyncio._get_running_loop()):
        _current.loop = _AsyncioLoop(native)
    else:
        return None
    return _current.loop


def current_loop() -> Loop:
    if (loop := running_loop()) is None:
        raise RuntimeError("This needs a running trio or asyncio event loop")
    return loop
