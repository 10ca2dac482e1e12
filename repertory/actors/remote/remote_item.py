"""What a link remembers of an item, so that it can create the same one again after a restart."""

from __future__ import annotations

from repertory.actors.messages import CreateItem
from repertory.actors.remote.conversation import Traits
from repertory.graph.function_def import FunctionDef, referenced_names
from repertory.graph.library import FunctionLibrary

STATE = "state"
"""The key that keeps in order every message that can touch a worker's variables."""


class Loss:
    """Why some state is gone. The reason is found out after the fact."""

    def __init__(self, reason: str = "") -> None:
        self.reason = reason


class RemoteItem:
    """As on a local device, its body is fixed when it is created, and its callees when it is built.

    Until it has been built, nobody knows what it touches, so its runs keep their order.
    """

    def __init__(self, number: int, creation: CreateItem | None) -> None:
        self.number = number
        self.key = f"item {number}"
        """Held by the messages that define it."""
        self.connection: object = None
        """The one on which it exists."""
        self.is_built_in = creation is None
        self.is_built = self.is_built_in
        self.is_self_contained = False
        """It is known to need nothing from the router while it runs."""
        self.keeps_state = False
        self.loss: Loss | None = None
        self.holds: tuple[object, ...] = (STATE,)
        self.after: tuple[object, ...] = (STATE, self.key)
        if creation is not None:
            _, self.function, self.library, self.executor_type, self.state_handle, _ = creation
        self.version = -1
        """That of the library when it was last sent."""
        self._body: FunctionDef | None = None
        self._sent: FunctionLibrary | None = None

    def note_built(self, traits: Traits) -> None:
        self.is_built = True
        self.is_self_contained = not traits.calls_out
        self.keeps_state = traits.keeps_state
        if not traits.is_ordered:
            self.holds, self.after = (), (self.key,)

    def select(self, *, is_creating: bool) -> FunctionLibrary:
        """The functions that the worker needs now. This is slow, and not for the loop."""
        if self._sent is None:
            self._body = self.library.definition_behind(self.function)
        elif is_creating and self._is_outdated(self._sent):
            self.library = self._sent
        body = self._body
        names = [*referenced_names([self.function]), *(() if body is None else body.callees)]
        needed = self.library.reachable(names)
        functions = {function.name: function for function in needed}
        if body is not None:
            functions[body.name] = body
        self._sent = FunctionLibrary(functions.values(), needed.gradients)
        return needed

    def _is_outdated(self, sent: FunctionLibrary) -> bool:
        library = self.library
        return any(
            library.find(function.name) is not function
            or library.find_gradient(function.name) != sent.find_gradient(function.name)
            for function in sent
        ) or any(library.find_gradient(name) != old for name, old in sent.gradients.items())
