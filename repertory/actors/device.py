"""The actor of one device in this process. It owns the FLR, the items table and the variables."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

import anyio

from repertory.actors import messages
from repertory.actors.endpoint import CLOSED, Endpoint
from repertory.actors.flr import FunctionLibraryRuntime
from repertory.actors.invocation import PLAIN, Event
from repertory.actors.item import Item, ItemKey, Needs
from repertory.actors.job import Job, Status
from repertory.actors.messages import ASSIGN_VARIABLE, READ_VARIABLES
from repertory.actors.observers import observer_for
from repertory.actors.plans import OVERRUN_SECONDS, Plan, signature_of
from repertory.actors.scheduling import SLICE_SECONDS, ComputeThread, InlineBudget, quiet_context
from repertory.actors.variable_store import VariableStore, assign_variable, read_variables
from repertory.errors import NotFoundError, twin_of
from repertory.graph.running import RunContext
from repertory.graph.tensors import ResourceHandle, Tensor
from repertory.mailbox.actor import Recipient, handles
from repertory.mailbox.breathing import check_at_each_breath
from repertory.mailbox.call import Call
from repertory.mailbox.cancellation import Flag
from repertory.mailbox.lane import Lane
from repertory.mailbox.loop import Loop

# What a run costs the loop besides its kernels.
_DIRECT_OVERHEAD_SECONDS = 2e-6
_INLINE_OVERHEAD_SECONDS = 20e-6
_NO_NEEDS = Needs(frozenset(), writes_variables=False, blocks=False)
_UNKNOWN_NEEDS = Needs(frozenset(), writes_variables=True, blocks=True)
_BUILT_IN = {READ_VARIABLES: read_variables, ASSIGN_VARIABLE: assign_variable}
_Step: TypeAlias = Callable[[Job], None]


class _Continue(NamedTuple):
    """Something that a job waited for has come. `step` is what it does next."""

    step: Callable[..., None]
    job: Job
    detail: tuple[Any, ...] = ()


class DeviceActor(Endpoint):
    """A job's way: built, planned, (locked and given its snapshot, run, waiting)..., ended.

    `router` gets what running functions send to other devices. A job that is cancelled anywhere
    along the way ends at once, unless a kernel of its is running.
    """

    def __init__(
        self,
        loop: Loop,
        name: str,
        router: Recipient,
        *,
        budget: InlineBudget | None = None,
        metadata: Mapping[str, Any] | None = None,
        default_executor: str = "",
    ) -> None:
        super().__init__(loop, name)
        self.flr = FunctionLibraryRuntime(name, metadata or {}, default_executor)
        self.items: dict[int, Item] = {}
        self._router = router
        self._budget = budget or InlineBudget(loop)
        self._inline = quiet_context()  # Its own, as an inline run may start one elsewhere.
        self._variables = VariableStore()
        short_name = name.rpartition("/device:")[2]
        self._builder = Lane(f"repertory-build-{short_name}")
        self._compute = ComputeThread(f"repertory-{short_name}", self._hand_back)
        self._builds: dict[int, Call[None]] = {}
        self._compiles: dict[Plan, Call[None]] = {}
        self._on_thread: set[Job] = set()

    def run_direct(
        self, item: Item, args: Sequence[Tensor], may_commit: bool = False
    ) -> Sequence[Tensor] | None:
        """The sender's own turn, cut to the bone. None means that it has to send a Run.

        `may_commit` says that the results are sure to count, so variables may be written.
        """
        plan, budget = item.plans.get(signature_of(args)), self._budget
        if plan is None or (direct := plan.direct) is None or budget.left <= 0 or self._on_thread:
            return None
        keys, writes, blocks = item.needs or _UNKNOWN_NEEDS
        if blocks or (writes and (self._variables.has_writers or self._builds or not may_commit)):
            return None
        began = perf_counter()
        if plan.code.is_contextual:
            context = RunContext()
            context.variables = self._variables.snapshot(keys)
            results = self._inline.run(direct, context, *args)
            self._variables.commit(context.writes)
        else:
            results = self._inline.run(direct, None, *args)
        seconds = perf_counter() - began
        budget.left -= seconds + _DIRECT_OVERHEAD_SECONDS
        if seconds > OVERRUN_SECONDS:
            plan.record(seconds)
        self.completed += 1
        self.latencies.append(seconds)
        return results

    def run_from_outside(self, item: Item, args: Sequence[Tensor]) -> Sequence[Tensor] | None:
        """From any thread: run a quick plan that needs nothing of this actor's, or return None."""
        plan = item.plans.get(signature_of(args))
        if plan is None or (direct := plan.direct) is None or item.needs != _NO_NEEDS:
            return None
        if plan.code.graph.stateful:
            return None
        began = perf_counter()
        results = self._inline.copy().run(direct, RunContext(), *args)
        plan.record(seconds := perf_counter() - began)
        self.completed += 1
        self.latencies.append(seconds)
        return results

    def on_thread(self, work: Callable[[], None]) -> None:
        self._compute.call(work)

    def run_plain(self, plan: Plan, args: Sequence[Tensor], flag: Flag) -> Sequence[Tensor]:
        """From `on_thread`: run what `Item.plain_plan` gave."""
        assert plan.plain is not None
        context, began = RunContext(flag), perf_counter()
        context.check_cancelled()
        check_at_each_breath(context.check_cancelled)
        try:
            return plan.plain(context, *args)
        finally:
            check_at_each_breath(None)
            plan.record(perf_counter() - began)

    async def close(self, grace: float) -> None:
        with anyio.move_on_after(grace):
            for lane in self.begin_closing():
                await lane.wait_until_ended()

    def begin_closing(self) -> list[Lane]:
        """It is closed once these lanes have ended."""
        self.state = CLOSED
        self.items.clear()
        if self._builder.is_running or len(self.flr):
            self._builder.submit(self.flr.free_all)
        return [self._builder, self._compute.lane]

    @handles(messages.Instantiate)
    def _pass_on_instantiate(self, message: messages.Instantiate) -> None:
        self._router.tell(message._replace(source=message.source or self.name))

    @handles(messages.Run)
    def _pass_on_run(self, message: messages.Run) -> None:
        self._router.tell(message)

    @handles(messages.Release)
    def _pass_on_release(self, message: messages.Release) -> None:
        self._router.tell(message)

    @handles(messages.CreateItem)
    def _create_item(self, message: messages.CreateItem) -> None:
        handle, function, library, executor_type, state_handle, reply = message

        def created(outcome: Call[Item]) -> None:
            if (error := outcome.exception()) is not None:
                reply.fail(error)
                return
            item = self.items[handle] = outcome.result()
            if not reply.settle(tuple(spec.dtype for spec in item.graph.input_specs)):
                self.tell(messages.FreeItem(handle))

        key = ItemKey(library.token, function, executor_type, state_handle)
        self._builder.ask(self.loop, self.flr.create, handle, key, library).when_settled(created)

    @handles(messages.BuildItem)
    def _build_item(self, message: messages.BuildItem) -> None:
        message.reply.follow(self._build(message.item))

    @handles(messages.FreeItem)
    def _free_item(self, message: messages.FreeItem) -> None:
        if self.items.pop(message.item, None) is not None:
            self._builder.submit(self.flr.free, message.item)

    @handles(messages.PlaceVariable)
    def _place_variable(self, message: messages.PlaceVariable) -> None:
        self._variables.place(message.cell)

    @handles(messages.RunItem)
    def _run_item(self, message: messages.RunItem) -> None:
        handle, args, call = message
        item = None if handle in _BUILT_IN else self._item(handle)
        job = Job(call, args, item, self.loop, self._tell_router)
        if call.options is not PLAIN:
            job.context.observer = observer_for(call, self.name)
        if item is None:
            job.begin_with(_BUILT_IN[handle](job.context, args))
            job.needs = Needs(frozenset(), handle == ASSIGN_VARIABLE, blocks=True)
            self._in_order(self._lock, job)
        elif item.needs is None or handle in self._builds:
            self._in_order(self._plan, job, self._build(handle))
        elif item.needs.writes_variables or item.needs.blocks:
            self._in_order(self._plan, job)
        else:
            self._step(self._plan, job)
        if not job.is_over:
            call.when_settled(lambda _: self._resume(self._end, job))

    @handles(_Continue)
    def _continue(self, message: _Continue) -> None:
        self._step(message.step, message.job, *message.detail)

    def _step(self, step: Callable[..., None], job: Job, *detail: Any) -> None:
        """Whoever calls this has claimed the job. Every step passes it on, or ends it."""
        try:
            if job.call.done():
                self._end(job)
            else:
                step(job, *detail)
        except BaseException as error:
            job.call.fail(error)
            self._end(job)
            if not isinstance(error, Exception):
                raise

    def _resume(self, step: Callable[..., None], job: Job, *detail: Any) -> None:
        if job.claim():
            self.tell(_Continue(step, job, detail))

    def _in_order(self, step: _Step, job: Job, build: Call[None] | None = None) -> None:
        """A job with effects must not pass those that wait for builds, which end in order."""
        if (latest := next(reversed(self._builds.values()), None)) is None:
            self._step(step, job)
        else:
            self._wait_for(latest, step, job, build)

    def _wait_for(
        self, awaited: Call[Any], step: _Step, job: Job, needed: Call[None] | None
    ) -> None:
        def check_then_step(job: Job) -> None:
            if needed is not None and (error := needed.exception()) is not None:
                raise twin_of(error)
            step(job)

        job.put_down()
        awaited.when_settled(lambda _: self._resume(check_then_step, job))

    def _item(self, handle: int) -> Item:
        if (item := self.items.get(handle)) is None:
            raise NotFoundError(f"Local handle {handle} not found on {self.name}")
        return item

    def _build(self, handle: int) -> Call[None]:
        """Racing runs share one build. A failed one is forgotten."""
        if (build := self._builds.get(handle)) is None:
            build = self._builder.ask(self.loop, self.flr.build, handle, self._item(handle))
            self._builds[handle] = build
            build.when_settled(lambda _: self._builds.pop(handle))
        return build

    def _plan(self, job: Job) -> None:
        item = job.item
        assert item is not None and item.needs is not None
        job.needs = item.needs
        plan = job.plan = item.plan_for(job.args)
        if job.call.options.compile_first and (not plan.is_final or plan in self._compiles):
            compiled = self._compile(item, plan, job.args)
            self._wait_for(compiled, self._lock, job, compiled)
        else:
            self._lock(job)

    def _compile(self, item: Item, plan: Plan, args: Sequence[Tensor]) -> Call[None]:
        """Runs that wait for one plan share one call, and so go on in the order they came."""
        if (compiled := self._compiles.get(plan)) is None:
            compiled = self._compiles[plan] = Call(self.loop, quiet=True)
            compiled.when_settled(lambda _: self._compiles.pop(plan))
            item.compile(plan, args).add_done_callback(
                lambda done: self.loop.post(compiled.conclude, done.exception(), None)
            )
        return compiled

    def _lock(self, job: Job) -> None:
        if not job.has_begun:
            job.keys = job.needs.variables
            if passed := [arg.key for arg in job.args if type(arg) is ResourceHandle]:
                job.keys = job.keys.union(passed)
        if job.needs.writes_variables and not self._variables.lock(job, job.keys):
            job.put_down()
        else:
            self._schedule(job)

    def _unlock(self, job: Job) -> None:
        if job.keys:
            for writer in self._variables.unlock(job, job.keys):
                self._resume(self._schedule, writer)

    def _schedule(self, job: Job) -> None:
        if job.keys:
            job.context.variables = self._variables.snapshot(job.keys)
        plan = job.plan
        is_quick = plan is not None and plan.is_quick and not job.needs.blocks
        if not is_quick or job.has_begun or self._on_thread:
            self._to_thread(job)
        elif self._budget.left <= 0:
            job.put_down()
            self._budget.defer(lambda: self._resume(self._schedule, job))
        else:
            status = self._inline.run(job.advance, SLICE_SECONDS)
            self._budget.left -= job.seconds + _INLINE_OVERHEAD_SECONDS
            self._after_slice(job, status)

    def _to_thread(self, job: Job) -> None:
        self._on_thread.add(job)
        self._compute.submit(job)

    def _hand_back(self, job: Job, status: Status) -> None:
        self.post(_Continue(self._after_slice, job, (status,)))

    def _tell_router(self, message: Any) -> None:
        """Inline runs tell it at once, so that a run's end never overtakes what it sent."""
        self.loop.call(self._router.tell, message)

    def _after_slice(self, job: Job, status: Status) -> None:
        self._on_thread.discard(job)
        if status is Status.PAUSED:
            self._to_thread(job)
        elif status is Status.WAITING:
            self._suspend(job)
        elif job.error is not None:
            raise job.error
        else:
            self._finish(job)

    def _suspend(self, job: Job) -> None:
        """Commit and let go of the locks, since the other device may well call back."""
        job.context.check_cancelled()
        self._variables.commit(job.context.writes)
        job.context.writes = {}
        self._unlock(job)
        if job.outbox is not None:
            self._tell_router(job.outbox)
            job.outbox = None
        if job.awaited is None:
            self._lock(job)
        else:
            job.put_down()
            job.awaited.when_settled(lambda _: self._resume(self._lock, job))

    def _finish(self, job: Job) -> None:
        if job.plan is not None and job.context.observer is None:
            job.plan.record(job.seconds)
        if job.call.events is not None and job.item is not None:
            waited = perf_counter() - job.queued_at - job.seconds
            name = job.item.graph.name
            job.call.events.append(Event("queue", name, name, self.name, job.queued_at, waited))
        if not job.context.writes:
            job.is_over = True
            job.call.offer(job.results)
            self._end(job)
            return

        def conclude(counted: bool) -> None:
            if counted:
                self._variables.commit(job.context.writes)
            self.tell(_Continue(self._end, job))

        job.call.in_owners_turn(lambda: job.call.offer(job.results, conclude))

    def _end(self, job: Job) -> None:
        self._on_thread.discard(job)
        self._unlock(job)
        job.let_go()
        job.call.stop()
