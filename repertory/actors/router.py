"""The router actor. It owns the handle table, and forwards each message by canonical target."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from repertory.actors import messages, multi_device
from repertory.actors.directory import Directory, Member
from repertory.actors.endpoint import Endpoint
from repertory.actors.handle_table import Entry, HandleTable, Part
from repertory.actors.handles import Handle, InstantiateOptions, Key
from repertory.actors.invocation import Event, Invocation
from repertory.actors.scheduling import InlineBudget
from repertory.errors import (
    CancelledError,
    FailedPreconditionError,
    InvalidArgumentError,
    ResourceExhaustedError,
)
from repertory.graph.attrs import FunctionRef
from repertory.graph.instantiate import SYMBOLIC_GRADIENT
from repertory.graph.library import FunctionLibrary
from repertory.graph.tensors import Tensor
from repertory.mailbox.actor import Actor, handles
from repertory.mailbox.admission import Admission
from repertory.mailbox.call import Call, gather
from repertory.mailbox.lane import Lane
from repertory.mailbox.loop import Loop

MAX_REMOTE_DEPTH = 1_000


class Limits(NamedTuple):
    """What each device accepts at once. Further root calls wait, or else are shed."""

    max_calls: int = 256
    max_bytes: int = 2**30
    shed_load: bool = False


class _Scope(NamedTuple):
    """Where a run stands in its tree of calls. `Invocation.scope` adds its part and its step."""

    router: Router
    root: Entry
    depth: int


class _Then(NamedTuple):
    """The rest of a handler, which had to wait."""

    action: Callable[[], object]
    reply: Call[Any] | None = None


class Router(Actor):
    def __init__(
        self,
        loop: Loop,
        library: FunctionLibrary,
        *,
        limits: Limits = Limits(),  # noqa: B008 (immutable)
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(loop)
        self.library = library
        self.limits = limits
        self.metadata = dict(metadata or {})
        self.directory = Directory()
        self.budget = InlineBudget(loop)
        self.table = HandleTable()
        self.lane = Lane("repertory-trace")
        """For slow work that belongs to no device."""

    def clone(self, library: FunctionLibrary) -> Router:
        """A router for the same devices, with no handles."""
        clone = Router(self.loop, library, limits=self.limits, metadata=self.metadata)
        clone.directory, clone.budget = self.directory, self.budget
        return clone

    def add_endpoint(self, endpoint: Endpoint) -> None:
        admission = Admission(self.limits.max_calls, self.limits.max_bytes)
        self.directory.add(Member(endpoint, admission))

    def endpoint(self, name: str) -> Endpoint:
        return self.directory.resolve(name).endpoint

    def local_handle(self, handle: Handle, device: str) -> int | None:
        """None unless the device has an item for this handle."""
        member = self.directory.resolve(device)
        return next((p.item for p in self.table.find(handle).parts if p.member is member), None)

    def on_failure(self, message: Any, error: Exception) -> None:
        if type(message) is messages.SendTensor:
            message.parent.fail(error)
        elif getattr(message, "reply", None) is not None:
            messages.fail(message, error)
        else:
            super().on_failure(message, error)

    def key_for(self, function: FunctionRef, options: InstantiateOptions, source: str = "") -> Key:
        resolve = self.directory.resolve
        library = self.library if options.overlay is None else options.overlay
        executor_type = options.executor_type
        if "_executor" in function.attrs:
            attrs = dict(function.attrs)
            by_attr = attrs.pop("_executor")
            executor_type = executor_type or (
                by_attr.decode() if type(by_attr) is bytes else by_attr
            )
            function = FunctionRef(function.name, attrs)
        if function.name == SYMBOLIC_GRADIENT:
            from repertory.graph.gradient import resolve_alias

            function = resolve_alias(library, function)
        try:
            target = resolve(options.target, source).name
        except InvalidArgumentError as error:
            if not _is_multi_device(
                library, function, options.input_devices, options.output_devices
            ):
                raise
            raise InvalidArgumentError(
                f"Cannot instantiate multi-device function with target device {options.target}: "
                f"{error}"
            ) from None
        inputs, outputs = (
            None if names is None else tuple(resolve(name, target).name for name in names)
            for names in (options.input_devices, options.output_devices or None)
        )
        overlay = None if library is self.library else library.token
        return Key(function, target, overlay, executor_type, options.state_handle, inputs, outputs)

    @handles(_Then)
    def _then(self, message: _Then) -> None:
        message.action()

    def _after(self, awaited: Call[Any], action: Callable[[], object], reply: Call[Any]) -> None:
        """Take a turn for `action` once `awaited` is settled. An error goes to `reply`."""
        awaited.when_settled(lambda _: self.tell(_Then(action, reply)))

    @handles(messages.Instantiate)
    def _instantiate(self, message: messages.Instantiate) -> None:
        function, options, reply, source = message
        library = self.library if options.overlay is None else options.overlay
        entry = self._entry(self.key_for(function, options, source), library)
        self.table.count_up(entry)

        def undo_unless_delivered(_: Call[Handle]) -> None:
            if reply.exception() is not None:
                self.tell(_Then(lambda: self.table.count_down(entry)))

        def deliver(outcome: Call[Any]) -> None:
            outcome.result()
            reply.settle(entry.handle)

        def build() -> None:
            entry.created.result()
            parts = entry.parts if options.create_kernels_eagerly else []
            builds: list[Call[None]] = [Call(self.loop, quiet=True) for _ in parts]
            for part, built in zip(parts, builds, strict=True):
                part.member.endpoint.tell(messages.BuildItem(part.item, built))
            all_built = gather(self.loop, builds)
            self._after(all_built, lambda: deliver(all_built), reply)

        reply.when_settled(undo_unless_delivered)
        self._after(entry.created, build, reply)

    @handles(messages.Release)
    def _release(self, message: messages.Release) -> None:
        self.table.count_down(self.table.find(message.handle))
        if message.reply is not None:
            message.reply.settle(None)

    def _entry(self, key: Key, library: FunctionLibrary) -> Entry:
        """Racing instantiations share one entry. One that fails is forgotten."""
        if (entry := self.table.by_key.get(key)) is not None:
            return entry
        entry = self.table.add(key, Call(self.loop, quiet=True))

        def concluded(_: Call[None]) -> None:
            if entry.created.exception() is not None:
                self.table.forget_key(entry)
            self.tell(_Then(lambda: self.table.collect(entry)))

        entry.created.when_settled(concluded)
        if _is_multi_device(library, key.function, key.input_devices, key.output_devices):
            cut = self.lane.ask(
                self.loop, multi_device.cut, library, key, list(self.directory.members)
            )
            self._after(cut, lambda: self._create_components(entry, cut.result()), entry.created)
            return entry
        made = self._create_part(entry, key.target, key.function, library)

        def finish() -> None:
            entry.handle.input_dtypes = made.result()
            entry.created.settle(None)

        self._after(made, finish, entry.created)
        return entry

    def _create_part(
        self,
        entry: Entry,
        device: str,
        function: FunctionRef,
        library: FunctionLibrary,
        *positions: Sequence[int],
    ) -> Call[Any]:
        member, key = self.directory.members[device], entry.handle.key
        part = Part(member, next(member.local_handles), library, *positions)
        made: Call[Any] = Call(self.loop, quiet=True)

        def keep(_: Call[Any]) -> None:
            if made.exception() is None:
                entry.parts.append(part)

        made.when_settled(keep)
        member.endpoint.tell(
            messages.CreateItem(
                part.item, function, library, key.executor_type, key.state_handle, made
            )
        )
        return made

    def _create_components(self, entry: Entry, partition: Any) -> None:
        entry.is_multi_device = True
        entry.handle.input_dtypes = tuple(spec.dtype for spec in partition.input_specs)
        entry.handle.output_devices = tuple(partition.output_devices)
        made = [
            self._create_part(
                entry, c.device, c.ref, partition.library, c.argument_positions, c.result_positions
            )
            for c in partition.components
        ]
        entry.created.follow(gather(self.loop, made))

    @handles(messages.Run)
    def _run(self, message: messages.Run) -> None:
        handle, args, call = message
        if call.done():
            call.stop()
            return
        entry = self.table.find(handle)
        entry.root_runs += 1

        def stopped(_: Invocation) -> None:
            call.scope = None
            entry.root_runs -= 1
            if not entry.count:
                self.tell(_Then(lambda: self.table.collect(entry)))

        call.when_stopped(stopped)
        member = self.directory.members[handle.device]
        admission, size = member.admission, sum([getattr(arg, "nbytes", 0) for arg in args])

        def admitted() -> None:
            call.when_stopped(lambda _: admission.release(size))
            self._start(entry, args, call, _Scope(self, entry, 0))

        if admission.try_acquire(size):
            admitted()
        elif self.limits.shed_load:
            raise ResourceExhaustedError(
                f"{member.name} is overloaded, with {admission.calls} calls and {admission.bytes} "
                f"bytes of arguments in hand, so a call of {handle.key.function.name} was shed"
            )
        else:
            self._wait_for_permit(call, member, size, admitted)

    def _wait_for_permit(
        self, call: Invocation, member: Member, size: int, admitted: Callable[[], None]
    ) -> None:
        permit = call.permit = Call(self.loop, quiet=True)

        def leave_line(then: Callable[[], None]) -> None:
            if permit.settle(None):
                member.add_load(-1)
                member.admission.withdraw(call)
                self.tell(_Then(then))

        member.add_load(1)
        member.admission.enqueue(call, size, lambda: leave_line(admitted))
        call.when_settled(lambda _: leave_line(call.stop))

    def _start(self, entry: Entry, args: Sequence[Tensor], call: Invocation, scope: _Scope) -> None:
        try:
            self._forward(entry, args, call, scope)
        except Exception as error:
            call.fail(error)
            call.stop()

    def _forward(
        self, entry: Entry, args: Sequence[Tensor], call: Invocation, scope: _Scope
    ) -> None:
        if not entry.is_multi_device:
            call.scope = (scope, entry.parts[0], None)
            self._send(entry, args, call)
            return
        step = multi_device.Step(self.loop, entry, args, call)
        for part, component in step.components:
            component.scope = (scope, part, step)
            self._send(entry, [args[i] for i in part.argument_positions], component)

    def _send(self, entry: Entry, args: Sequence[Tensor], call: Invocation) -> None:
        part: Part = call.scope[1]
        member, endpoint, began = part.member, part.member.endpoint, perf_counter()

        def stopped(_: Invocation) -> None:
            member.add_load(-1)
            seconds = perf_counter() - began
            endpoint.completed += 1
            endpoint.latencies.append(seconds)
            if call.events is not None:
                name = entry.handle.key.function.name
                call.events.append(Event("call", name, name, member.name, began, seconds))

        member.add_load(1)
        call.when_stopped(stopped)
        endpoint.tell(messages.RunItem(part.item, args, call))

    @handles(messages.CallRemote)
    def _call_remote(self, message: messages.CallRemote) -> None:
        parent, target, function, args, reply = message
        _require_running(parent)
        (router, root, depth), part, _ = parent.scope
        if router is not self:  # Devices know only the router that made them.
            router.tell(message)
            return
        if depth >= MAX_REMOTE_DEPTH:
            raise ResourceExhaustedError(
                f"Remote calls are nested more than {MAX_REMOTE_DEPTH} deep; does "
                f"{function.name!r} recurse without end?"
            )
        options = InstantiateOptions(target=target, overlay=part.library)
        entry = self._entry(self.key_for(function, options, part.member.name), part.library)
        self.table.hold(root, entry)

        def start() -> None:
            entry.created.result()
            _require_running(parent)
            child = parent.child()
            reply.follow(child)
            child.when_settled(Call.take_exception)
            self._start(entry, args, child, _Scope(self, root, depth + 1))

        self._after(entry.created, start, reply)

    @handles(messages.SendTensor)
    def _send_tensor(self, message: messages.SendTensor) -> None:
        parent, edge, tensor = message
        if not parent.done() or parent.exception() is None:  # It may have ended well.
            _step_of(parent).send(edge, tensor)

    @handles(messages.RecvTensor)
    def _receive_tensor(self, message: messages.RecvTensor) -> None:
        _require_running(message.parent)
        _step_of(message.parent).receive(message.key, message.reply)


def _step_of(parent: Invocation) -> multi_device.Step:
    step: multi_device.Step | None = parent.scope[2]
    if step is None:
        raise FailedPreconditionError(
            "Only a multi-device function can use _Send and _Recv: a plain call does not "
            "provide a rendezvous"
        )
    return step


def _require_running(parent: Invocation) -> None:
    if parent.done():
        raise CancelledError("The calling function has ended")


def _is_multi_device(
    library: FunctionLibrary,
    function: FunctionRef,
    input_devices: Sequence[str] | None,
    output_devices: Sequence[str] | None,
) -> bool:
    return input_devices is not None or bool(output_devices) or library.spans_devices(function)
