"""One call of a multi-device function: its components, and the rendezvous that joins them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from repertory.actors.handle_table import Entry
from repertory.actors.handles import Key
from repertory.actors.invocation import Invocation
from repertory.errors import AbortedError, CancelledError, InvalidArgumentError
from repertory.graph.library import FunctionLibrary
from repertory.graph.tensors import Tensor
from repertory.mailbox import rendezvous
from repertory.mailbox.call import Call, gather
from repertory.mailbox.loop import Loop

if TYPE_CHECKING:
    from repertory.graph.partition import Partition


def cut(library: FunctionLibrary, key: Key, devices: list[str]) -> Partition:
    from repertory.graph.partition import partition

    return partition(
        library,
        key.function,
        target=key.target,
        devices=devices,
        input_devices=key.input_devices,
        output_devices=key.output_devices,
    )


class Step:
    """It ends `call` when all of `components`, one for each part of the entry, have ended."""

    def __init__(self, loop: Loop, entry: Entry, args: Sequence[Tensor], call: Invocation) -> None:
        if len(args) != len(entry.handle.input_dtypes):
            raise InvalidArgumentError(
                f"Expects {len(entry.handle.input_dtypes)} arguments, but {len(args)} were "
                f"provided, in a call of {entry.handle.key.function.name}"
            )
        self._call = call
        self._endpoints = {part.member.name: part.member.endpoint for part in entry.parts}
        self._incarnations = {name: e.incarnation for name, e in self._endpoints.items()}
        self._rendezvous = rendezvous.Rendezvous()
        self.components = [(part, call.child()) for part in entry.parts]
        calls = [component for _, component in self.components]
        for component in calls:  # The first failure is the call's, and cancels the others.
            component.when_settled(lambda c: (error := c.take_exception()) and call.fail(error))
        gather(loop, calls).when_settled(self._conclude)

    def send(self, edge: str, tensor: Tensor) -> None:
        self._rendezvous.send(self._key(edge), tensor)

    def receive(self, edge: str, reply: Call[Tensor]) -> None:
        self._rendezvous.receive(self._key(edge), reply)

    def _key(self, edge: str) -> rendezvous.Key:
        source, destination, name = edge.split(";", 2)
        incarnation = self._incarnations[source]
        if self._endpoints[source].incarnation != incarnation:
            raise AbortedError(f"{source} restarted, and is now a different device incarnation")
        return rendezvous.Key(source, incarnation, destination, name)

    def _conclude(self, finished: Call[None]) -> None:
        components, self.components = self.components, []  # They hold the results, and this step.
        if finished.exception() is None:
            results: dict[int, Tensor] = {}
            for part, component in components:
                results.update(zip(part.result_positions, component.result(), strict=True))
            self._call.offer([results[position] for position in sorted(results)])
        self._rendezvous.abort(CancelledError("The call has ended"))
        self._call.stop()
