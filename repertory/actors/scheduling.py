"""Where jobs run: on a device's own thread or, if they are quicker than getting there, inline."""

from __future__ import annotations

import collections
import contextvars
from collections.abc import Callable
from time import perf_counter

import numpy as np

from repertory.actors.job import Job, Status
from repertory.mailbox.breathing import (
    BREATH_INTERVAL,
    check_at_each_breath,
    give_way,
    start_breathing,
)
from repertory.mailbox.lane import Lane
from repertory.mailbox.loop import Loop

SLICE_SECONDS = BREATH_INTERVAL
TURN_SECONDS = 0.02
INLINE_BUDGET_SECONDS = 0.0004


def quiet_context() -> contextvars.Context:
    """A context without floating-point warnings. Entering it is far cheaper than `np.errstate`."""
    context = contextvars.Context()
    context.run(np.seterr, all="ignore")
    return context


class ComputeThread:
    """A new job gets its first slice in FIFO order, so short jobs never wait for long ones to end.

    Jobs that need more share what is left, in turns long enough that most end within one, and so
    few hold their intermediates at once.
    """

    def __init__(self, name: str, hand_back: Callable[[Job, Status], None]) -> None:
        self.lane = Lane(name, linger=30.0)
        self._hand_back = hand_back
        self._context = quiet_context()
        self._long: collections.deque[Job] = collections.deque()
        self._turn_used = 0.0

    def submit(self, job: Job) -> None:
        job.put_down()
        is_long = job.plan is not None and job.plan.is_long and not job.has_begun
        self.lane.submit(self._queue_as_long if is_long else self._first_slice, job)

    def call(self, work: Callable[[], None]) -> None:
        """In the same context as jobs, since a kernel may have set something in it."""
        self.lane.submit(self._context.run, work)

    def _first_slice(self, job: Job) -> None:
        if self._slice(job):
            self._queue_as_long(job)

    def _queue_as_long(self, job: Job) -> None:
        self._long.append(job)
        if len(self._long) == 1:
            self.lane.submit(self._serve_long)

    def _serve_long(self) -> None:
        began = perf_counter()
        if self._slice(self._long[0]):
            self._turn_used += perf_counter() - began
            if self._turn_used > TURN_SECONDS:
                self._turn_used = 0.0
                self._long.rotate(-1)
        else:
            self._turn_used = 0.0
            self._long.popleft()
        if self._long:
            self.lane.submit(self._serve_long)

    def _slice(self, job: Job) -> bool:
        """Return whether the job wants another slice."""
        if not job.claim():  # It was cancelled while it lay in the queue.
            return False
        check_at_each_breath(job.context.check_cancelled)
        status = self._context.run(job.advance, SLICE_SECONDS)
        check_at_each_breath(None)
        if perf_counter() > job.context.deadline + SLICE_SECONDS:
            start_breathing()  # A kernel this long has released the GIL by itself.
        if status is not Status.PAUSED:
            self._hand_back(job, status)
            return False
        job.put_down()
        if job.call.done() and job.claim():
            self._hand_back(job, Status.FINISHED)
            return False
        return True


class InlineBudget:
    """Bounds the time that one iteration of the event loop spends running functions.

    Once it is spent, quick jobs wait in FIFO order for the next iteration.
    """

    def __init__(self, loop: Loop) -> None:
        self.left = INLINE_BUDGET_SECONDS
        self._loop = loop
        self._deferred: collections.deque[Callable[[], None]] = collections.deque()
        self._renewals = 0

    async def pass_turn(self) -> None:
        """Let the loop go round. Of the tasks that do so together, the first one back renews it."""
        renewals = self._renewals
        await self._loop.checkpoint()
        if renewals == self._renewals and not self._deferred:
            self._renew()

    def defer(self, resume: Callable[[], None]) -> None:
        self._deferred.append(resume)
        if len(self._deferred) == 1:
            self._loop.post(self._renew)

    def _renew(self) -> None:
        give_way()
        self._renewals += 1
        self.left = INLINE_BUDGET_SECONDS
        try:
            while self._deferred and self.left > 0:
                try:
                    self._deferred[0]()
                finally:
                    self._deferred.popleft()
        finally:
            if self._deferred:
                self._loop.post(self._renew)
