"""The outcome of a request, delivered exactly once."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Generator, Sequence
from typing import Any, Generic, TypeVar

import anyio

from repertory.errors import CancelledError, Error, FailedPreconditionError
from repertory.mailbox.cancellation import CancellationManager, Flag
from repertory.mailbox.loop import Loop, Task, Wake, logger, run_logged, wake_all

T = TypeVar("T")


class Call(Generic[T]):
    """A call that has been accepted. Await it for its result.

    It is *settled* by its first outcome, and *notified* once its done-callbacks have ended.
    Cancelling a wait on it leaves it running; `cancel` stops it. Apart from `cancel`, its methods
    are for the event loop's thread.
    """

    __slots__ = (
        "__weakref__",
        "_callbacks",
        "_cancellation",
        "_error",
        "_hooks",
        "_loop",
        "_notifier",
        "_notifier_task",
        "_notifying",
        "_observed",
        "_owners_turn",
        "_settled",
        "_value",
        "_wakes",
        "requested",
    )

    def __init__(self, loop: Loop, *, quiet: bool = False) -> None:
        """Unless `quiet`, a failure that nobody looks at is logged."""
        self._loop = loop
        self._settled = False
        self._observed = quiet
        self._error: BaseException | None = None
        self._value: Any = None
        self._wakes: list[Wake] = []
        self._hooks: list[Callable[[Call[T]], object]] = []
        self._callbacks: list[Callable[[Call[T]], object]] = []
        self._owners_turn: list[Callable[[], object]] | None = None  # While its owner waits.
        self._notifying = False
        self._notifier: int | None = None  # The task that is running async callbacks.
        self._notifier_task: Task | None = None
        self._cancellation: CancellationManager | None = None
        self.requested = False

    def done(self) -> bool:
        return self._settled

    def cancelled(self) -> bool:
        return isinstance(self._error, CancelledError)

    def exception(self) -> BaseException | None:
        if not self._settled:
            raise FailedPreconditionError("The call has not finished; await it first")
        self._observed = True
        return self._error

    def result(self) -> T:
        """Return the result, or raise the call's error."""
        if (error := self.exception()) is not None:
            raise error
        value: T = self._value
        return value

    def cancel(self) -> None:
        """Stop the work and settle as cancelled, unless already settled. Any thread may call it."""
        self._loop.call(self.fail, CancelledError("The call was cancelled"))

    def add_done_callback(self, callback: Callable[[Call[T]], object]) -> None:
        """Have `callback(call)`, sync or async, run once, after those added before it.

        It runs on the loop, never inside the method that settles or adds. Its errors are logged.
        """
        self._callbacks.append(callback)
        if self._settled:
            self._start_notifying()

    def __await__(self) -> Generator[Any, None, T]:
        return self._outcome().__await__()

    async def _outcome(self) -> T:
        if self._settled and not self._notifying:
            await self._loop.checkpoint()
        elif self._notifier is None or self._notifier != anyio.get_current_task().id:
            await self._loop.park(self._wakes)
        return self.result()

    # The rest is for whoever does the work.

    async def wait_or_cancel(self) -> T:
        """Wait as the call's only owner: if the wait is cancelled, so is the call."""
        while not self._settled:
            actions = self._owners_turn = []
            try:
                await self._loop.park(self._wakes)
            except BaseException:
                self._observed = True
                self.cancel()
                raise
            finally:
                self._owners_turn = None
                for action in actions:
                    action()
        return self.take_result()

    def take_exception(self) -> BaseException | None:
        """As `exception`, for the last reader: only the error's kind and text stay behind.

        A traceback leads back to the call, and that cycle would keep the call's tensors until the
        garbage collector next made a full pass.
        """
        error = self.exception()
        if isinstance(error, Error) and not self._callbacks:
            self._error = error.reworded(str(error))
        return error

    def take_result(self) -> T:
        """As `result`, for the last reader."""
        if (error := self.take_exception()) is None:
            value: T = self._value
            return value
        try:
            raise error
        finally:
            del error

    def in_owners_turn(self, action: Callable[[], object]) -> None:
        """Call `action` once it is known whether the owner's wait is cancelled, if one waits.

        A task learns of its cancellation only when it next runs. If the call succeeded in between,
        its effects would count although its `await` raised.
        """
        if self._owners_turn is None:
            action()
        else:
            self._owners_turn.append(action)
            wake_all(self._wakes)

    async def wait(self) -> None:
        """Return once it is settled, at once if it is already."""
        if not self._settled:
            await self._loop.park(self._wakes)

    async def wait_for_callbacks(self) -> None:
        if self._notifying:
            await self._loop.park(self._wakes)

    def cancel_callback(self) -> None:
        """Cancel the async callback that is running, if one is."""
        if self._notifier_task is not None:
            self._notifier_task.cancel()

    @property
    def cancellation(self) -> CancellationManager:
        """The call's own manager. It is cancelled when the call fails."""
        if self._cancellation is None:
            self._cancellation = CancellationManager()
            if self._error is not None:
                self._cancellation.start_cancel()
        return self._cancellation

    @property
    def flag(self) -> Flag:
        """What running work polls. Most calls never need a manager, and are their own flag."""
        return self._cancellation or self

    def obey(self, manager: CancellationManager) -> None:
        """Be cancelled along with `manager`. Call this first, and once."""
        own = self._cancellation = manager.child()
        if not own.register(own.get_cancellation_token(), self.cancel):
            self.fail(CancelledError("The call was cancelled before it was started"))

    def when_settled(self, hook: Callable[[Call[T]], object]) -> None:
        """Call `hook` the moment this is settled, ahead of callbacks and waiters."""
        if self._settled:
            hook(self)
        else:
            self._hooks.append(hook)

    def settle(self, value: T) -> bool:
        """Return whether this outcome is the one that counts."""
        if self._settled:
            return False
        if self._cancellation is not None and self._cancellation.requested:
            # Another thread cancelled, and its news has yet to reach the loop.
            self.cancel()
            return False
        self._value = value
        self._finish()
        return True

    def fail(self, error: BaseException) -> bool:
        """Settle with an error, and cancel whatever work is still going on for this call."""
        if self._settled:
            return False
        self._error = error
        self.requested = True
        self._finish()
        return True

    def follow(self, other: Call[T]) -> None:
        """Take `other`'s outcome."""
        other.when_settled(lambda _: self.conclude(other.exception(), other._value))

    def conclude(self, error: BaseException | None, value: T) -> bool:
        return self.settle(value) if error is None else self.fail(error)

    def _finish(self) -> None:
        self._settled = True
        if (manager := self._cancellation) is not None:
            manager.detach()
            if self._error is not None:
                manager.start_cancel()
            else:
                manager.deregister(0)
        if self._hooks:
            hooks, self._hooks = self._hooks, []
            for hook in hooks:
                run_logged(hook, self)
        if self._callbacks:
            self._start_notifying()
        elif self._wakes:
            wake_all(self._wakes)

    def _start_notifying(self) -> None:
        if not self._notifying:
            self._notifying = True
            self._loop.post(self._notify)

    def _notify(self) -> None:
        while self._callbacks:
            outcome = run_logged(self._callbacks.pop(0), self)
            if inspect.isawaitable(outcome):
                self._notifier_task = self._loop.spawn(self._notify_after, outcome)
                return
        self._notifying = False
        wake_all(self._wakes)

    async def _notify_after(self, callback: Awaitable[object]) -> None:
        self._notifier = anyio.get_current_task().id
        try:
            await callback
        except Exception:
            logger.exception("A done-callback failed")
        finally:
            self._notifier = None
            self._notify()

    def log_if_unobserved(self) -> None:
        if self._error is not None and not self._observed and not self.cancelled():
            self._observed = True
            logger.error("A call failed, and nothing awaited it", exc_info=self._error)

    __del__ = log_if_unobserved

    def __repr__(self) -> str:
        if not self._settled:
            return "<Call pending>"
        return f"<Call {'succeeded' if self._error is None else f'failed: {self._error!r}'}>"


def gather(loop: Loop, calls: Sequence[Call[Any]]) -> Call[None]:
    """A call that is settled once all of `calls` are, and fails as the first of them did."""
    gathered: Call[None] = Call(loop, quiet=True)
    outcomes: list[BaseException | None] = []

    def note(call: Call[Any]) -> None:
        outcomes.append(call.exception())
        if len(outcomes) == len(calls):
            gathered.conclude(next(filter(None, outcomes), None), None)

    for call in calls:
        call.when_settled(note)
    if not calls:
        gathered.settle(None)
    return gathered
