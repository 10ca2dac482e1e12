"""A worker's end of a connection: a device of its own for one client, freed when that one goes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import socket
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from repertory.actors import messages
from repertory.actors.device import DeviceActor
from repertory.actors.invocation import PLAIN, Invocation
from repertory.actors.item import Item
from repertory.actors.remote import conversation as tags
from repertory.actors.remote import search_path
from repertory.actors.remote.conversation import Conversation, Parcel, unpack_failure
from repertory.actors.remote.shift import Errand, Shift
from repertory.actors.scheduling import INLINE_BUDGET_SECONDS, InlineBudget
from repertory.errors import CancelledError, Error
from repertory.formats.packing import MALFORMED, Packer, TooSlow, Unpacker, expect, pack_small
from repertory.formats.packing_libraries import Importer
from repertory.graph.attrs import FunctionRef
from repertory.graph.running import RunOptions
from repertory.graph.tensors import RESOURCE, Tensor
from repertory.graph.variables import Cell, is_owned
from repertory.kernels.calls import Recv, RemoteStart, Send
from repertory.mailbox.call import Call
from repertory.mailbox.lane import Lane
from repertory.mailbox.loop import Loop
from repertory.mailbox.wire import Bytes, ProtocolError
from repertory.mailbox.wire_channel import Message

_GRACE_SECONDS = 2.0
_SECONDS_BETWEEN_LOOKS = 0.002
_UNREAD_TO_COALESCE = 4


class _Run(Invocation):
    """Stands in for the client's call. What a run wrote is committed only on its verdict."""

    __slots__ = ("began", "is_answered", "item", "request", "session", "verdict")
    borrows_results = True

    def __init__(self, session: Session, request: int, item: int, options: RunOptions) -> None:
        super().__init__(session.loop, options, [] if options.collect_stats else None)
        self.session = session
        self.request = request
        self.item = item
        self.began = perf_counter()
        self.is_answered = False
        self.verdict: Callable[[bool], object] | None = None

    def offer(
        self, results: Sequence[Tensor], verdict: Callable[[bool], object] | None = None
    ) -> None:
        self.verdict = verdict
        if self.done():
            self.decide(False)
        else:
            self.is_answered = True
            self.session.answer(self, results)

    def decide(self, commit: bool) -> None:
        verdict, self.verdict = self.verdict, None
        if verdict is not None:
            verdict(commit)

    def stop(self) -> None:
        super().stop()
        self.session.finish(self)
        self.settle(None)  # Until then its hooks hold its job, in a cycle that would keep the item.


class Session(Conversation):
    """It is also its device's router: what running functions send to others goes to the client."""

    _device: DeviceActor

    def __init__(
        self,
        loop: Loop,
        sock: socket.socket,
        descriptors: socket.socket | None = None,
        is_alone: Callable[[], bool] = lambda: True,
        is_for_parent: bool = False,
    ) -> None:
        super().__init__(loop, sock, descriptors, {tags.HELLO: self._hello})
        self.ended: Call[Error] = Call(loop, quiet=True)
        """Settled with the reason, once everything is freed."""
        self.is_greeted = False
        self._is_alone = is_alone
        self._is_for_parent = is_for_parent
        self._budget = InlineBudget(loop)
        self._has_run_direct = False
        self._importer = Importer()
        self._creating: dict[int, Call[Any]] = {}
        self._unreported: set[int] = set()
        self._runs: dict[int, _Run] = {}
        self._requests = itertools.count()
        self._asked: dict[int, tuple[Call[Any], bool]] = {}
        self._cells: dict[str, Cell] = {}

    def _hello(self, message: Message, body: Bytes | None) -> None:
        _, request, name, metadata, heartbeat = message
        metadata = Unpacker(body).attrs(metadata)
        self._device = DeviceActor(
            self.loop, expect(str, name), self, budget=self._budget, metadata=metadata
        )
        self.is_greeted = True
        self._handlers = {
            tags.CREATE: self._create,
            tags.UPDATE: self._update,
            tags.BUILD: self._build,
            tags.RUN: self._run,
            tags.CANCEL: self._cancel,
            tags.VERDICT: self._verdict,
            tags.FREE: self._free,
            tags.PLACE: self._place,
            tags.DROP: self._drop,
            tags.RESULTS: self._results,
            tags.FAILED: self._failed,
        }
        if self._is_for_parent:
            self._handlers[tags.PATH] = lambda message, _: search_path.follow(*message[1:])
        if heartbeat is not None:
            interval, timeout = map(float, heartbeat)
            if not 0 < interval < timeout < float("inf"):
                raise ProtocolError("The peer asked for a heartbeat that cannot be kept")
            self.channel.keep_alive(interval, timeout, is_patient=True)
        self.channel.send((tags.DONE, request, os.getpid()))

    # Items.

    def _create(self, message: Message, body: Bytes | None) -> None:
        _, request, item, update, function, executor_type, state_handle = message
        created = self._creating[expect(int, item)] = self._reply_to(request)
        created.when_settled(lambda _: self._creating.pop(item, None))
        names = expect(str, executor_type), expect(str, state_handle)
        self._unreported.add(item)

        def unpack() -> messages.CreateItem:
            if (library := self._importer.apply(update, body)) is None:
                raise ProtocolError("The peer asked for a function of a library that it removed")
            ref = expect(FunctionRef, Unpacker(body).value(function))
            return messages.CreateItem(item, ref, library, *names, created)

        self.digest(unpack, self._device.tell)

    def _update(self, message: Message, body: Bytes | None) -> None:
        _, update = message
        self.digest(lambda: self._importer.apply(update, body), lambda _: None)

    def _build(self, message: Message, body: Bytes | None) -> None:
        _, request, item = message
        self._tell_device(messages.BuildItem(expect(int, item), self._reply_to(request)))

    def _free(self, message: Message, body: Bytes | None) -> None:
        _, item, update = message
        if (creating := self._creating.get(item)) is not None:
            creating.cancel()
        self._unreported.discard(item)
        self._device.tell(messages.FreeItem(item))
        if update is not None:
            self._importer.apply(update, None)

    def _reply_to(self, request: int) -> Call[Any]:
        def reply(outcome: Call[Any]) -> None:
            if (error := outcome.exception()) is None:
                self.channel.send((tags.DONE, request, Packer().value(outcome.result())))
            else:
                self.send_failure(request, error)

        call: Call[Any] = Call(self.loop, quiet=True)
        call.when_settled(reply)
        return call

    def _tell_device(self, message: messages.BuildItem | messages.RunItem) -> None:
        """After a restart, the client does not wait for an item to be created before using it."""

        def proceed(created: Call[Any]) -> None:
            if (error := created.exception()) is None:
                self._device.tell(message)
            else:
                messages.fail(message, error)

        if (creating := self._creating.get(message.item)) is None:
            self._device.tell(message)
        else:
            creating.when_settled(proceed)

    def _report_build(self, number: int) -> None:
        item = self._device.items.get(number) if number in self._unreported else None
        if item is not None and item.needs is not None:
            self._unreported.discard(number)
            self.channel.send((tags.BUILT, number, *_traits(item)))

    # Runs.

    def _run(self, message: Message, body: Bytes | None) -> None:
        _, request, item, options, packed = message
        self.with_tensors(packed, body, False, self._start, request, item, options)

    def _start(self, args: list[Tensor], request: int, number: int, options: Any) -> None:
        item = self._device.items.get(number)
        if item is not None and options is None and number not in self._unreported:
            try:
                results = self._device.run_direct(item, args)
            except Exception as error:
                self.send_failure(request, error)
                return
            if results is not None:
                self._has_run_direct = True
                if (small := pack_small(results)) is None or not self.channel.send_if_clear(
                    (tags.RESULTS, request, False, None, small)
                ):
                    refuse = functools.partial(self.send_failure, request)
                    self.send_tensors((tags.RESULTS, request, False, None), results, refuse)
                return
            if item.needs and item.needs.blocks and (errand := self._errand(request, number, args)):
                self.channel.pause()
                self.loop.post(self._stand_by, Shift(self._device, errand, self._next_errand))
                return
        if expect(int, request) in self._runs:
            raise ProtocolError("The peer numbered two requests alike")
        options = PLAIN if options is None else RunOptions(*map(bool, options))
        run = self._runs[request] = _Run(self, request, number, options)
        self._tell_device(messages.RunItem(number, args, run))

    def _errand(self, request: int, number: int, args: Sequence[Tensor]) -> Errand | None:
        if self._runs or number in self._unreported or not self._is_alone():
            return None
        try:
            plan = self._device.items[number].plain_plan(args)
        except Error:  # The usual way reports it.
            return None
        if plan is None:
            return None
        run = self._runs[request] = _Run(self, expect(int, request), number, PLAIN)
        return Errand(run, plan, args)

    def _stand_by(self, shift: Shift) -> None:
        shift.stand_by()
        self.channel.resume()

    def _next_errand(self) -> Errand | None:
        """Any other message, or one with something wrong in it, is left for the loop."""
        with contextlib.suppress(Error, TooSlow, *MALFORMED):
            match self.channel.peek():
                case (tags.RUN, request, number, None, packed), body:
                    args = Unpacker(body, False, False).tensors(packed)
                    if (errand := self._errand(request, number, args)) is not None:
                        self.channel.skip()
                    return errand
        return None

    def caught_up(self) -> bool:
        """Where one quick call came, the next is likely to follow."""
        self._budget.left = INLINE_BUDGET_SECONDS
        has_run_direct, self._has_run_direct = self._has_run_direct, False
        return has_run_direct and not self._runs and self._is_alone()

    def answer(self, run: _Run, results: Sequence[Tensor]) -> None:
        keys = (run.request,)

        def refuse(error: Error) -> None:
            self.send_failure(run.request, error, keys)
            run.decide(False)

        self._report_build(run.item)
        timeline = (
            None
            if run.events is None
            else (run.began, perf_counter(), list(map(tuple, run.events)))
        )
        head = (tags.RESULTS, run.request, run.verdict is not None, timeline)
        is_busy = len(self._runs) > 1 or self.channel.unread > _UNREAD_TO_COALESCE
        self.send_tensors(head, results, refuse, keys, keys, is_busy)

    def finish(self, run: _Run) -> None:
        self._runs.pop(run.request, None)
        if not run.is_answered:
            self._report_build(run.item)
            error = run.take_exception() or CancelledError("The call was cancelled")
            self.send_failure(run.request, error, (run.request,))

    def _cancel(self, message: Message, body: Bytes | None) -> None:
        _, request = message
        if (run := self._runs.get(request)) is not None and not run.is_answered:
            run.cancel()

    def _verdict(self, message: Message, body: Bytes | None) -> None:
        _, request, commit = message
        self._runs[request].decide(commit is True)

    # Variables.

    def _place(self, message: Message, body: Bytes | None) -> None:
        _, key, packed = message

        def place(values: list[Tensor]) -> None:
            (value,) = values
            cell = self._cells[key] = Cell(value)
            cell.key = expect(str, key)
            self._device.tell(messages.PlaceVariable(cell))

        unpacker = Unpacker(body)
        self.digest(lambda: unpacker.frozen_tensors(packed), place)

    def _drop(self, message: Message, body: Bytes | None) -> None:
        _, key = message
        self._cells.pop(key, None)

    # What running functions ask of other devices.

    def tell(
        self, message: messages.CallRemote | messages.SendTensor | messages.RecvTensor
    ) -> None:
        parent = message.parent
        assert isinstance(parent, _Run)
        keys = (parent.request,)
        if parent.request not in self._runs:
            messages.fail(message, CancelledError("The calling function has ended"))
            return
        self._report_build(parent.item)
        if isinstance(message, messages.SendTensor):
            head: Message = (tags.SEND, parent.request, message.key)
            self.send_tensors(head, [message.tensor], parent.fail, keys, keys)
            return
        request = next(self._requests)
        self._asked[request] = message.reply, isinstance(message, messages.RecvTensor)
        if isinstance(message, messages.RecvTensor):
            self.channel.send(
                (tags.RECEIVE, request, parent.request, message.key), None, keys, keys
            )
            return

        def refuse(error: Error) -> None:
            self._asked.pop(request)[0].fail(error)

        head = (tags.CALL, request, parent.request, message.target)
        self.send_tensors(head, [Parcel(message.function), *message.args], refuse, keys, keys)

    def _results(self, message: Message, body: Bytes | None) -> None:
        _, request, _, _, packed = message
        reply, is_one_tensor = self._asked.pop(request)
        self.with_tensors(packed, body, True, lambda t: reply.settle(t[0] if is_one_tensor else t))

    def _failed(self, message: Message, body: Bytes | None) -> None:
        request, error = unpack_failure(message)
        self._asked.pop(request)[0].fail(error)

    # The end.

    def lost(self, error: Error) -> None:
        self._handlers = {}
        for call in [*self._creating.values(), *self._runs.values()]:
            call.cancel()
        for run in list(self._runs.values()):
            run.decide(False)
        self.loop.post(self._free_everything, error)

    def _free_everything(self, reason: Error) -> None:
        self._importer = Importer()
        self._asked.clear()
        self._cells.clear()
        lanes = self._device.begin_closing() if self.is_greeted else []
        self._end_after(lanes, perf_counter() + _GRACE_SECONDS, reason)

    def _end_after(self, lanes: list[Lane], deadline: float, reason: Error) -> None:
        for lane in lanes:
            lane.rest()
        if any(lane.is_running for lane in lanes) and perf_counter() < deadline:
            self.loop.call_later(_SECONDS_BETWEEN_LOOKS, self._end_after, lanes, deadline, reason)
        else:
            self.ended.settle(reason)


def _traits(root: Item) -> tags.Traits:
    reached, ops = {root}, []
    pending = [root]
    while pending:
        built = pending.pop().built
        assert built is not None
        ops += [node.op for node in built.code.graph.walk()]
        pending += set(built.callees.values()) - reached
        reached.update(built.callees.values())
    assert root.needs is not None
    keeps_state = any(op.keeps_state for op in ops) or not all(map(is_owned, root.needs.variables))
    has_effects = any(RESOURCE in op.input_dtypes or isinstance(op, RemoteStart) for op in ops)
    calls_out = any(isinstance(op, RemoteStart | Send | Recv) for op in ops)
    return tags.Traits(keeps_state or has_effects, keeps_state, calls_out)
