"""The endpoint for a device in another process. It also supervises that worker."""

from __future__ import annotations

import abc
import functools
import socket
import weakref
from collections.abc import Callable, Mapping
from time import monotonic
from typing import Any, NamedTuple

import anyio

from repertory.actors import messages
from repertory.actors.endpoint import CLOSED, LIVE, Endpoint, new_incarnation
from repertory.actors.handle_table import Entry
from repertory.actors.remote.connection import Connection
from repertory.actors.remote.express import Express
from repertory.actors.remote.options import WorkerOptions
from repertory.actors.remote.remote_item import Loss, RemoteItem
from repertory.actors.router import Router
from repertory.errors import (
    CancelledError,
    Error,
    FailedPreconditionError,
    UnavailableError,
    from_code,
    from_exception,
)
from repertory.graph.variables import Cell
from repertory.mailbox.actor import Recipient, handles
from repertory.mailbox.call import Call
from repertory.mailbox.loop import Loop, Task, logger

STARTING = "starting"
RESTARTING = "restarting"
_STEADY_SECONDS = 10.0


class Connector(abc.ABC):
    """How a link reaches its worker, again and again."""

    timeout: float
    """For `open` and the greeting."""
    heartbeat: tuple[float, float] | None = None
    can_kill = False
    path: list[str] | None = None
    """After `open`: the module search path that the worker has from us, if it follows ours."""

    @abc.abstractmethod
    async def open(self, *, is_first: bool) -> tuple[socket.socket, socket.socket | None]:
        """Return the socket for messages and, if there is one, that for descriptors."""

    async def watch(self, connection: Connection) -> None:
        """Return once the connection has ended, ending it if the worker is found wanting."""
        await connection.ended

    @abc.abstractmethod
    async def finish(self, error: Error) -> str:
        """Clear up after a connection or an attempt at one, and say what became of the worker."""

    async def close(self, grace: float) -> None:  # noqa: B027 (not every connector owns anything)
        pass


class _Then(NamedTuple):
    action: Callable[..., object]
    args: tuple[Any, ...]


class WorkerLink(Endpoint):
    """While there is no connection, messages wait for the outcome of the next attempt at one."""

    def __init__(
        self,
        loop: Loop,
        name: str,
        router: Recipient,
        connector: Connector,
        options: WorkerOptions,
        metadata: Mapping[str, Any],
    ) -> None:
        super().__init__(loop, name)
        self.state, self.pid = STARTING, None
        self.router = router
        built_in = (messages.READ_VARIABLES, messages.ASSIGN_VARIABLE)
        self.items = {number: RemoteItem(number, None) for number in built_in}
        self.ready: Call[None] = Call(loop, quiet=True)
        """The outcome of the first attempt. No other follows its failure."""
        self._connector = connector
        self._options = options
        self._metadata = metadata
        self.connection: Connection | None = None
        self._waiting: dict[Call[Any], Any] = {}
        self._unplaced: weakref.WeakSet[Cell] = weakref.WeakSet()
        self._placed: dict[str, weakref.ref[Cell]] = {}
        self._losses: dict[str, Loss] = {}
        self._last_loss = Loss()
        self._supervisor = loop.spawn(self._supervise)

    def express(self, router: Router, entry: Entry) -> Express:
        return Express(router, entry, self)

    # Messages from the router.

    @handles(messages.CreateItem)
    def _create_item(self, message: messages.CreateItem) -> None:
        if (connection := self.connection) is None:
            self._hold(message)
            return
        item = self.items[message.item] = RemoteItem(message.item, message)

        def free_unless_wanted(created: Call[Any]) -> None:
            if (error := created.exception()) is not None:
                message.reply.fail(error)
            if error is not None or not message.reply.settle(created.result()):
                self.tell(messages.FreeItem(item.number))

        created: Call[Any] = Call(self.loop, quiet=True)
        created.when_settled(free_unless_wanted)
        connection.create(item, created)

    @handles(messages.BuildItem)
    def _build_item(self, message: messages.BuildItem) -> None:
        if self.connection is None:
            self._hold(message)
        else:
            self.connection.build(self.items[message.item], message.reply)

    @handles(messages.RunItem)
    def _run_item(self, message: messages.RunItem) -> None:
        number, args, call = message
        if call.done():
            call.stop()
        elif self.connection is None:
            self._hold(message)
        elif (item := self.items[number]).loss:
            raise FailedPreconditionError(
                f"The kernel state of {item.function!r} was lost. Release its handle and "
                f"instantiate it again, or make the function anew. {item.loss.reason}"
            )
        else:
            self.connection.run(item, args, call)

    @handles(messages.FreeItem)
    def _free_item(self, message: messages.FreeItem) -> None:
        item = self.items.pop(message.item, None)
        if item is not None and self.connection is not None:
            self.connection.free(item)

    @handles(messages.PlaceVariable)
    def _place_variable(self, message: messages.PlaceVariable) -> None:
        cell = message.cell
        key, value = cell.key, cell.value
        self._losses.pop(key, None)
        if self.connection is None:
            self._unplaced.add(cell)
            return

        def keep(error: Error) -> None:
            self._losses[key] = Loss(f"It could not be sent: {error}")
            if (cell := reference()) is not None:
                cell.value = value

        reference = weakref.ref(cell, lambda _: self.loop.post(self._drop_variable, key))
        self._placed[key] = reference
        cell.value = None
        self.connection.place(key, value, keep)

    def _drop_variable(self, key: str) -> None:
        self._placed.pop(key, None)
        if self._losses.pop(key, None) is None and self.connection is not None:
            self.connection.drop(key)

    def holds(self, cell: Cell) -> bool:
        return cell.key not in self._losses

    def _hold(self, message: Any) -> None:
        if self.state == CLOSED:
            raise CancelledError("The runtime is closed")
        self._waiting[message.reply] = message
        message.reply.when_settled(self._stop_holding)

    def _stop_holding(self, reply: Call[Any]) -> None:
        if type(self._waiting.pop(reply, None)) is messages.RunItem:
            reply.stop()  # type: ignore[attr-defined]

    # What a connection needs.

    def in_turn(self, action: Callable[..., object], *args: Any) -> None:
        self.tell(_Then(action, args))

    @handles(_Then)
    def _then(self, message: _Then) -> None:
        message.action(*message.args)

    def kill_later(self, connection: Connection) -> Task | None:
        """Start the countdown for a call that has been cancelled, if the options ask for one."""
        delay = self._options.kill_after
        if delay is None or not self._connector.can_kill:
            return None
        reason = f"A cancelled call had not stopped after {delay:g} seconds"
        return self.loop.call_later(delay, connection.channel.fail, FailedPreconditionError(reason))

    def explain(self, error: Error) -> Error:
        """A worker does not know that a variable which it lacks was its predecessor's."""
        if type(error) is FailedPreconditionError:
            for key, loss in self._losses.items():
                if repr(key) in str(error):
                    return FailedPreconditionError(
                        f"Variable {key!r} was lost; runtime.assign restores it. {loss.reason}"
                    )
        return error

    def connection_lost(self, connection: Connection) -> None:
        """Its calls are failed a moment later, once it is known what became of the worker."""
        if connection is self.connection:
            self.connection, self.state = None, RESTARTING
            self.incarnation = new_incarnation()
            self._last_loss = loss = Loss()
            self._losses = dict.fromkeys(self._placed, loss) | self._losses
            for item in self.items.values():
                if item.keeps_state and item.connection is connection:
                    item.loss = loss

    # Supervision.

    async def _supervise(self) -> None:
        failures = 0
        while True:
            try:
                connection = await self._connect()
            except Error as error:
                reason = f"Could not reach {self.name}: {await self._connector.finish(error)}"
                if self.ready.fail(from_code(error.code, reason)):
                    return
                self._fail_waiting(functools.partial(UnavailableError, reason))
            else:
                began = monotonic()
                await self._serve(connection)
                if connection.has_served or monotonic() - began > _STEADY_SECONDS:
                    failures = 0
            failures += 1
            await anyio.sleep(self._options.backoff(failures))

    async def _connect(self) -> Connection:
        connector, connection = self._connector, None
        try:
            with anyio.fail_after(connector.timeout):
                sockets = await connector.open(is_first=not self.ready.done())
                connection = Connection(self.loop, self, *sockets, connector.path)
                greeting = connection.hello(self._metadata, connector.heartbeat)
                connection.ended.when_settled(lambda ended: greeting.fail(ended.result()))
                self.pid = await greeting
                if connection.ended.done():
                    raise connection.ended.result()
                return connection
        except BaseException as error:
            if connection is not None:
                connection.channel.close()
            if type(error) is TimeoutError and error.errno is None:
                raise UnavailableError(f"No answer in {connector.timeout:g} seconds") from None
            if isinstance(error, OSError):
                raise UnavailableError(str(error)) from None
            if isinstance(error, Exception):
                raise from_exception(error) from None
            raise

    async def _serve(self, connection: Connection) -> None:
        """Use a connection until it ends, and then settle its calls."""
        if self._connector.heartbeat is not None:
            connection.channel.keep_alive(*self._connector.heartbeat)
        self.connection, self.state = connection, LIVE
        self.restarts += not self.ready.settle(None)
        placements = [messages.PlaceVariable(cell) for cell in self._unplaced]
        self._unplaced.clear()
        waiting, self._waiting = self._waiting, {}
        self.in_turn(self._tell_all, [*placements, *waiting.values()])
        del placements, waiting
        reason = "The runtime is closed"
        try:
            await self._connector.watch(connection)
            reason = f"Lost {self.name}: {await self._connector.finish(connection.ended.result())}"
            self._last_loss.reason = reason
            logger.warning("%s", reason.partition("\n")[0])
        finally:
            connection.fail_all(functools.partial(UnavailableError, reason))

    def _tell_all(self, held: list[Any]) -> None:
        for message in held:
            self.tell(message)

    def _fail_waiting(self, make_error: Callable[[], Error]) -> None:
        for reply in list(self._waiting):
            reply.fail(make_error())

    async def close(self, grace: float) -> None:
        connection, self.connection, self.state = self.connection, None, CLOSED
        self._supervisor.cancel()
        self._fail_waiting(lambda: CancelledError("The runtime is closed"))
        if connection is not None:
            connection.channel.close()
        self.items.clear()
        self._placed.clear()
        try:
            await self._supervisor.wait()
        finally:
            self.state = CLOSED
            await self._connector.close(grace)
        if connection is not None:
            with anyio.move_on_after(grace):
                await connection.channel.wait_for_threads()
