"""The client's end of one connection to a worker. A restarted worker gets a new one."""

from __future__ import annotations

import functools
import itertools
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any, Protocol

from repertory.actors import messages
from repertory.actors.invocation import PLAIN, Event, Invocation
from repertory.actors.remote import conversation as tags
from repertory.actors.remote.conversation import Conversation, Parcel, unpack_failure
from repertory.actors.remote.express import Ticket
from repertory.actors.remote.remote_item import STATE, RemoteItem
from repertory.actors.remote.search_path import search_path
from repertory.errors import Error
from repertory.formats.packing import Packed, Packer, Unpacker, expect, pack_small, unpack_small
from repertory.formats.packing_libraries import Exporter
from repertory.graph.attrs import FunctionRef
from repertory.graph.tensors import Tensor
from repertory.mailbox.actor import Recipient
from repertory.mailbox.call import Call
from repertory.mailbox.loop import Loop, Task
from repertory.mailbox.wire import Bulk, Bytes, ProtocolError
from repertory.mailbox.wire_channel import Message


class Owner(Protocol):
    name: str
    router: Recipient
    items: dict[int, RemoteItem]

    def in_turn(self, action: Callable[..., object], *args: Any) -> None: ...

    def kill_later(self, connection: Connection) -> Task | None: ...

    def connection_lost(self, connection: Connection) -> None: ...

    def explain(self, error: Error) -> Error: ...


class Connection(Conversation):
    def __init__(
        self,
        loop: Loop,
        owner: Owner,
        sock: socket.socket,
        descriptors: socket.socket | None,
        path: list[str] | None,
    ) -> None:
        handlers: dict[int, tags.Handler] = {
            tags.DONE: self._done,
            tags.BUILT: self._built,
            tags.CALL: self._call,
            tags.SEND: self._send,
            tags.RECEIVE: self._receive,
            tags.RESULTS: self._results,
            tags.FAILED: self._failed,
        }
        super().__init__(loop, sock, descriptors, handlers)
        self.ended: Call[Error] = Call(loop, quiet=True)
        """Settled with the reason. Whoever waits for it has to `fail_all`."""
        self.has_served = False
        self.runs: dict[int, Invocation | Ticket] = {}
        self._owner = owner
        self._first_path = self._their_path = path or []
        self._our_path: list[str] = []  # `sys.path` when we last looked.
        self._replies = 0  # Since the last run was sent.
        self.requests = itertools.count()
        self._asked: dict[int, Call[Any]] = {}
        self._sent_at: dict[int, float] = {}
        self._deadlines: dict[int, Task] = {}
        self._exporter = Exporter()  # Only what `send_slowly` calls may touch it.

    def hello(
        self, metadata: Mapping[str, Any], heartbeat: tuple[float, float] | None
    ) -> Call[int]:
        """The reply is the worker's pid."""
        reply: Call[int] = Call(self.loop, quiet=True)
        packer = Packer()
        message = (
            tags.HELLO,
            self._ask(reply),
            self._owner.name,
            packer.attrs(metadata),
            heartbeat,
        )
        self.channel.send(message, packer.body)
        return reply

    def _ask(self, reply: Call[Any]) -> int:
        request = next(self.requests)
        self._asked[request] = reply
        return request

    def _share_path(self) -> None:
        """A kernel's module may be in a folder that came, or went, after the worker started."""
        self._our_path = list(sys.path)
        if self._first_path:
            old, self._their_path = self._their_path, search_path(kept=self._first_path)
            self.channel.send((tags.PATH, old, self._their_path))

    # Items.

    def create(self, item: RemoteItem, reply: Call[Any]) -> None:
        request = self._ask(reply)
        item.connection = self
        self._share_path()  # Even if `sys.path` is as it was, the working folder may not be.

        def seal(packer: Packer, update: Packed) -> Bulk:
            what = (packer.value(item.function), item.executor_type, item.state_handle)
            return Bulk.of((tags.CREATE, request, item.number, update, *what), packer.body)

        self._export(item, True, seal, lambda error: self._asked.pop(request).fail(error))

    def _export(
        self,
        item: RemoteItem,
        is_creating: bool,
        seal: Callable[[Packer, Packed], Bulk],
        on_error: Callable[[Error], object],
    ) -> None:
        def make() -> Bulk:
            version = item.library.version
            needed, packer = item.select(is_creating=is_creating), Packer()
            sealer = functools.partial(seal, packer)
            bulk = self._exporter.export(item.number, item.library, needed, packer, sealer)
            item.version = version
            return bulk

        self.channel.send_slowly(make, on_error, (item.key,))

    def _bring_up_to_date(self, item: RemoteItem, call: Call[Any]) -> None:
        """Whatever stops that fails `call`, which is queued behind it and so is never sent."""

        def replayed(reply: Call[Any]) -> None:
            if (error := reply.exception()) is not None and item.connection is self:
                item.connection = None
                call.fail(error)

        def seal(packer: Packer, update: Packed) -> Bulk:
            return Bulk.of((tags.UPDATE, update), packer.body)

        if item.is_built_in:
            item.connection = self
        elif item.connection is not self:
            reply: Call[Any] = Call(self.loop, quiet=True)
            reply.when_settled(replayed)
            self.create(item, reply)
        elif not item.is_built and item.version != item.library.version:
            self._export(item, False, seal, call.fail)

    def build(self, item: RemoteItem, reply: Call[None]) -> None:
        self._bring_up_to_date(item, reply)
        self.channel.send((tags.BUILD, self._ask(reply), item.number), after=(item.key,))

    def free(self, item: RemoteItem) -> None:
        def make() -> Bulk:
            update = self._exporter.release(item.number, item.library.token)
            return Bulk.of((tags.FREE, item.number, update))

        self.channel.send_slowly(make, self.channel.fail)

    def _built(self, message: Message, body: Bytes | None) -> None:
        _, number, *traits = message
        if (item := self._owner.items.get(number)) is not None:
            item.note_built(tags.Traits(*map(bool, traits)))

    def _done(self, message: Message, body: Bytes | None) -> None:
        _, request, packed = message
        value = Unpacker(body).value(packed)
        self._asked.pop(request).settle(value)

    # Variables.

    def place(self, key: str, value: Tensor, on_error: Callable[[Error], object]) -> None:
        self.send_tensors((tags.PLACE, key), [value], on_error, (STATE,), (STATE,))

    def drop(self, key: str) -> None:
        self.channel.send((tags.DROP, key), after=(STATE,))

    # Runs.

    def run(self, item: RemoteItem, args: Sequence[Tensor], call: Invocation) -> None:
        if item.connection is not self or not item.is_built:
            self._bring_up_to_date(item, call)
        request, options = next(self.requests), None
        if call.options is not PLAIN:
            options = tuple(call.options)
            self._sent_at[request] = perf_counter()
        self.send_run(request, item, args, call, options)
        call.when_settled(lambda _: self.abandon(request))

    def send_run(
        self,
        request: int,
        item: RemoteItem,
        args: Sequence[Tensor],
        call: Invocation | Ticket,
        options: Packed = None,
        has_company: bool = False,
    ) -> None:
        """For an item that is up to date here. `has_company`: other calls are in flight somewhere.

        An idle worker gets its call at once, unless the loop has other work meanwhile and more
        calls are likely to follow: each reply tends to bring a new one.
        """
        if sys.path != self._our_path:
            self._share_path()
        is_busy = bool(self.runs) or (has_company and self._replies > 1)
        self._replies = 0
        self.runs[request] = call
        if (small := pack_small(args)) is not None and self.channel.send_if_clear(
            (tags.RUN, request, item.number, options, small), is_busy
        ):
            return
        head = (tags.RUN, request, item.number, options)
        refuse = functools.partial(self._end, request)
        self.send_tensors(head, args, refuse, (request, *item.holds), item.after, is_busy)

    def abandon(self, request: int) -> None:
        """Its call is settled. If that was not the worker's doing, the work has to be stopped."""
        if request not in self.runs:
            return
        if self.channel.withdraw(request):
            self._take(request).stop()
            return
        self.channel.send((tags.CANCEL, request))
        if (deadline := self._owner.kill_later(self)) is not None:
            self._deadlines[request] = deadline

    def _take(self, request: int) -> Invocation | Ticket:
        if self._sent_at:
            self._sent_at.pop(request, None)
        if self._deadlines and request in self._deadlines:
            self._deadlines.pop(request).cancel()
        return self.runs.pop(request)

    def _end(self, request: int, error: Error) -> None:
        call = self._take(request)
        call.fail(error)
        call.stop()

    def _results(self, message: Message, body: Bytes | None) -> None:
        _, request, awaits_verdict, timeline, packed = message
        self.has_served = True
        self._replies += 1
        if timeline is not None and (events := self._invocation(request).events) is not None:
            events += _events(self._owner.name, self._sent_at[request], *timeline)
        if awaits_verdict:
            self.with_tensors(packed, body, True, self._deliver_and_decide, request)
        elif (results := unpack_small(packed, True)) is None:
            self.with_tensors(packed, body, True, self._deliver, request)
        else:
            call = self._take(request)
            call.offer(results)
            call.stop()

    def _deliver(self, results: Sequence[Tensor], request: int) -> None:
        call = self._take(request)
        call.offer(results)
        call.stop()

    def _deliver_and_decide(self, results: Sequence[Tensor], request: int) -> None:
        def decide(call: Invocation | Ticket) -> None:
            call.offer(results, lambda counted: self.channel.send((tags.VERDICT, request, counted)))
            call.stop()

        # In a turn, so that whatever the results set off reaches the worker after the verdict.
        call = self._take(request)
        call.in_owners_turn(lambda: self._owner.in_turn(decide, call))

    def _failed(self, message: Message, body: Bytes | None) -> None:
        request, error = unpack_failure(message)
        if request in self.runs:
            self._end(request, self._owner.explain(error))
        else:
            self._asked.pop(request).fail(error)

    # What the worker's functions ask of other devices.

    def _invocation(self, request: int) -> Invocation:
        if isinstance(call := self.runs[request], Ticket):
            raise ProtocolError("The peer spoke for a run that it had said was self-contained")
        return call

    def _call(self, message: Message, body: Bytes | None) -> None:
        _, request, parent, target, packed = message

        def call(tensors: list[Any], parent: Invocation, target: str) -> None:
            function = expect(FunctionRef, expect(Parcel, tensors[0]).content)
            reply = self._reply_to(request, lambda results: results)
            self._owner.router.tell(
                messages.CallRemote(parent, target, function, tensors[1:], reply)
            )

        self.with_tensors(packed, body, False, call, self._invocation(parent), expect(str, target))

    def _send(self, message: Message, body: Bytes | None) -> None:
        _, parent, key, packed = message

        def send(tensors: list[Tensor], parent: Invocation, key: str) -> None:
            self._owner.router.tell(messages.SendTensor(parent, key, *tensors))

        self.with_tensors(packed, body, False, send, self._invocation(parent), expect(str, key))

    def _receive(self, message: Message, body: Bytes | None) -> None:
        _, request, parent, key = message
        reply = self._reply_to(request, lambda tensor: [tensor])
        self._owner.router.tell(
            messages.RecvTensor(self._invocation(parent), expect(str, key), reply)
        )

    def _reply_to(self, request: int, as_list: Callable[[Any], Sequence[Tensor]]) -> Call[Any]:
        refuse = functools.partial(self.send_failure, request)

        def reply(outcome: Call[Any]) -> None:
            if (error := outcome.exception()) is None:
                head = (tags.RESULTS, request, False, None)
                self.send_tensors(head, as_list(outcome.result()), refuse)
            else:
                refuse(error)

        call: Call[Any] = Call(self.loop, quiet=True)
        call.when_settled(functools.partial(self._owner.in_turn, reply))
        return call

    # The end.

    def lost(self, error: Error) -> None:
        self.ended.settle(error)
        self._owner.connection_lost(self)

    def fail_all(self, make_error: Callable[[], Error]) -> None:
        """Nothing is tried again: it may have had its effect already."""
        self.channel.close()
        for request in list(self.runs):
            if request in self.runs:
                self._end(request, make_error())
        while self._asked:
            self._asked.popitem()[1].fail(make_error())


def _events(device: str, sent: float, began: float, ended: float, spans: Any) -> list[Event]:
    """Put the worker's spans on our clock, and add the journeys there and back."""
    now = perf_counter()
    is_same_clock = sent <= began <= ended <= now
    shift = 0.0 if is_same_clock else (sent + now - began - ended) / 2
    events = [Event(*span) for span in spans]
    function = events[-1].function if events else ""
    return [
        Event("transfer", "arguments", function, device, sent, began + shift - sent),
        *[event._replace(start=event.start + shift) for event in events],
        Event("transfer", "results", function, device, ended + shift, now - ended - shift),
    ]
