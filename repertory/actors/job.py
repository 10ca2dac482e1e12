"""The run driver: it advances one run a slice at a time, on whichever thread is asked to."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from repertory import errors
from repertory.actors.invocation import Invocation
from repertory.actors.item import Item, Needs
from repertory.actors.messages import CallRemote, RecvTensor, SendTensor
from repertory.actors.plans import Plan
from repertory.graph import running
from repertory.graph.running import PAUSE, RunContext, Steps
from repertory.graph.tensors import Tensor
from repertory.mailbox.call import Call
from repertory.mailbox.loop import Loop

MAX_CALL_DEPTH = 10_000


class Status(enum.Enum):
    PAUSED = enum.auto()
    WAITING = enum.auto()
    FINISHED = enum.auto()


class Job:
    """The device actor and the device's thread pass a job between them, and never share it."""

    __slots__ = (
        "_answer",
        "_fix_results",
        "_loop",
        "_stack",
        "_tell_router",
        "args",
        "awaited",
        "call",
        "context",
        "error",
        "has_begun",
        "is_over",
        "item",
        "keys",
        "needs",
        "outbox",
        "plan",
        "queued_at",
        "results",
        "seconds",
        "unclaimed",
    )

    def __init__(
        self,
        call: Invocation,
        args: Sequence[Tensor],
        item: Item | None,
        loop: Loop,
        tell_router: Callable[[Any], None],
    ) -> None:
        self.call = call
        self.args = args
        self.item = item
        self.context = RunContext(call.flag, call.options)
        self.queued_at = perf_counter()
        self.needs: Needs
        self.keys: frozenset[str] = frozenset()
        self.plan: Plan | None = None
        self.seconds = 0.0
        self.has_begun = False
        self.is_over = False
        self.unclaimed: list[bool] = []
        self.awaited: Call[Any] | None = None
        self.outbox: CallRemote | None = None
        self.results: Sequence[Tensor] = ()
        self.error: BaseException | None = None
        self._loop = loop
        self._tell_router = tell_router
        self._stack: list[Steps] = []
        self._answer: Any = None
        self._fix_results: Callable[[Sequence[Tensor]], Sequence[Tensor]] | None = None

    def claim(self) -> bool:
        """Take a job that is lying in some queue. If two threads try, one succeeds."""
        try:
            return self.unclaimed.pop()
        except IndexError:
            return False

    def put_down(self) -> None:
        self.unclaimed.append(True)

    def begin_with(self, steps: Steps) -> None:
        self._stack.append(steps)

    def advance(self, seconds: float) -> Status:
        """Run until about `seconds` have passed, the run has to wait, or it ends."""
        began = perf_counter()
        self.context.deadline = began + seconds
        try:
            status = self._advance()
        except BaseException as exception:
            self.error = errors.from_exception(exception)
            status = Status.FINISHED
            if isinstance(exception, KeyboardInterrupt) and self._loop.is_current():
                self.error = exception
        self.has_begun = True
        self.seconds += perf_counter() - began
        return status

    def _advance(self) -> Status:
        stack, context = self._stack, self.context
        if not stack:
            assert self.item is not None and self.plan is not None
            code = self.item.code_for(self.plan, context)
            if not (self.call.borrows_results and code.is_trusted):
                self._fix_results = code.fix_results
            stack.append(code.steps(context, self.args))
        answer, failure = self._answer, None
        if self.awaited is not None:
            failure = self.awaited.take_exception()
            answer = None if failure else self.awaited.result()
        self._answer = self.awaited = None
        while True:
            context.check_cancelled()
            try:
                effect = stack[-1].send(answer) if failure is None else stack[-1].throw(failure)
            except StopIteration as stop:
                stack.pop()
                answer, failure = stop.value, None
                if not stack:
                    self.results = self._fix_results(answer) if self._fix_results else answer
                    return Status.FINISHED
            except Exception as exception:
                stack.pop()
                if not stack:
                    failure = None  # This frame is in its traceback.
                    raise
                failure = exception
            else:
                answer = failure = None
                if effect is PAUSE:
                    return Status.PAUSED
                try:
                    answer = self._perform(effect)
                except Exception as exception:
                    failure = exception
                if self.awaited is not None or self.outbox is not None:
                    self._answer = answer
                    return Status.WAITING
            if failure is None and perf_counter() > context.deadline:
                self._answer = answer
                return Status.PAUSED

    def _perform(self, effect: Any) -> Any:
        match effect:
            case running.Call(callee, args):
                if len(self._stack) >= MAX_CALL_DEPTH:
                    raise errors.ResourceExhaustedError(
                        f"Calls are nested more than {MAX_CALL_DEPTH} deep; does "
                        f"{callee.graph.name!r} recurse without end?"
                    )
                self._stack.append(callee.steps(self.context, args))
            case running.StartRemote(target, function, args):
                ticket: Call[Sequence[Tensor]] = Call(self._loop, quiet=True)
                message = CallRemote(self.call, target, function, args, ticket)
                if self.context.writes:
                    self.outbox = message  # It goes after a commit, so that it sees the writes.
                else:
                    self._tell_router(message)
                return ticket
            case running.Wait(awaited):
                self.awaited = awaited
            case running.Send(key, tensor):
                self._tell_router(SendTensor(self.call, key, tensor))
            case running.Recv(key):
                self.awaited = Call(self._loop, quiet=True)
                self._tell_router(RecvTensor(self.call, key, self.awaited))
            case _:
                raise errors.InternalError(f"An executor yielded {effect!r}, which is no effect")
        return None

    def let_go(self) -> None:
        """Drop every tensor now: a queue may hold the job itself for a while yet."""
        self.is_over = True
        self._stack.clear()
        self.context.variables = self.context.writes = {}
        self.args = self.results = ()
        self._answer = self.awaited = self.outbox = self.error = self.item = self.plan = None
