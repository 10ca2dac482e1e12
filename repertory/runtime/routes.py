"""The handles that a runtime keeps on callers' behalf, and how a function object finds its own."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Hashable
from typing import Any

from repertory.actors.device import DeviceActor
from repertory.actors.handle_table import handle_not_found
from repertory.actors.handles import Handle, InstantiateOptions, Key
from repertory.actors.item import Item
from repertory.actors.messages import Instantiate, Release
from repertory.actors.router import Router
from repertory.errors import CancelledError
from repertory.graph.attrs import FunctionRef
from repertory.mailbox.call import Call
from repertory.tracer.function_object import ConcreteFunction, FunctionObject


class Route:
    """Where a concrete function is instantiated. `item` is set if that is one local device."""

    __slots__ = ("device", "express", "handle", "item", "router")

    def __init__(self, handle: Handle, router: Router) -> None:
        self.handle = handle
        self.router = router
        self.device: Any = router.directory.members[handle.device].endpoint
        self.item: Item | None = None
        entry = router.table.find(handle)
        self.express = None if entry.is_multi_device else self.device.express(router, entry)
        if isinstance(self.device, DeviceActor) and not entry.is_multi_device:
            self.item = self.device.items[entry.parts[0].item]


class Family:
    """What a handle to a traced function stands for: one of the router's handles for each trace."""

    def __init__(self, handle: Handle, options: InstantiateOptions) -> None:
        self.handle = handle
        self.options = options
        self.count = 0


class Routes:
    """A route is filed in `concrete.routes`, under a handle or under one of this object's keys.

    A route that we made holds one count of its handle, until its concrete function goes.
    """

    def __init__(self, router: Router) -> None:
        self._router = router
        self.token = object()
        """The key of a route for `target=None`. With a target, the key is `(token, target)`."""
        self._made: dict[weakref.ref[ConcreteFunction], dict[Hashable, Route]] = {}
        self._gone: collections.deque[weakref.ref[ConcreteFunction]] = collections.deque()
        self._families: dict[tuple[FunctionObject, Key], Family] = {}
        self.family_of: dict[Handle, Family] = {}
        self._held: dict[Handle, int] = {}  # The router's handles that callers count.
        self._requests: set[Call[Handle]] = set()

    def live_handles(self) -> int:
        self.collect()
        used = {key for routes in self._made.values() for key in routes}
        return len(self._router.table) + len(self.family_of.keys() - used)

    def instantiate(self, function: FunctionRef, options: InstantiateOptions) -> Call[Handle]:
        self.collect()
        reply: Call[Handle] = Call(self._router.loop, quiet=True)
        self._requests.add(reply)
        reply.when_settled(self._requests.discard)
        self._router.tell(Instantiate(function, options, reply))
        return reply

    def cancel_requests(self) -> None:
        for reply in list(self._requests):
            reply.fail(CancelledError("The call was cancelled, as the runtime is closing"))

    def give_back(self, handle: Handle) -> None:
        self._router.tell(Release(handle))

    def make(
        self, concrete: ConcreteFunction, key: Hashable, options: InstantiateOptions
    ) -> Call[Route]:
        """The route is filed even if its caller stops waiting."""
        made: Call[Route] = Call(self._router.loop, quiet=True)
        reference = weakref.ref(concrete, self._note_gone)
        hash(reference)  # Once its object has gone, it is too late for the first hash.

        def file(outcome: Call[Handle]) -> None:
            if (error := outcome.exception()) is not None:
                made.fail(error)
                return
            handle, owner = outcome.result(), reference()
            is_wanted = not isinstance(key, Handle) or key in self.family_of
            if owner is not None and is_wanted and key not in owner.routes:
                route = Route(handle, self._router)
                owner.routes[key] = self._made.setdefault(reference, {})[key] = route
            else:
                self.give_back(handle)
            if owner is not None and is_wanted:
                made.settle(owner.routes[key])

        options = options.replace(overlay=concrete.library)
        self.instantiate(concrete.ref, options).when_settled(file)
        return made

    def hand_out(self, handle: Handle, function: FunctionObject) -> Handle:
        """Note that a caller now counts one of the router's handles."""
        self._held[handle] = self._held.get(handle, 0) + 1
        if handle.function is None:
            concrete = function.only_concrete()
            assert concrete is not None
            handle.function = function
            concrete.routes[handle] = Route(handle, self._router)
        return handle

    def hand_out_family(self, function: FunctionObject, options: InstantiateOptions) -> Handle:
        key = self._router.key_for(FunctionRef(function.name), options)
        if (family := self._families.get((function, key))) is None:
            handle = Handle(next(self._router.table.numbers), key)
            handle.function = function
            family = Family(handle, options.replace(target=key.target))
            self._families[function, key] = self.family_of[handle] = family
        family.count += 1
        return family.handle

    def require(self, handle: Handle) -> None:
        if handle not in self._held and handle not in self.family_of:
            raise handle_not_found(handle)

    def release(self, handle: Handle) -> None:
        self.require(handle)
        if (family := self.family_of.get(handle)) is not None:
            family.count -= 1
            if not family.count:
                del self._families[handle.function, handle.key], self.family_of[handle]
                for reference in list(self._made):
                    self._drop(reference, handle)
                handle.function = None
            return
        self._held[handle] -= 1
        if not self._held[handle]:
            del self._held[handle], handle.function.only_concrete().routes[handle]
            handle.function = None
        self.give_back(handle)

    def release_all(self) -> None:
        self.cancel_requests()
        for handle in [*self._held, *self.family_of]:
            while handle.function is not None:
                self.release(handle)
        for reference in list(self._made):
            self._drop_all(reference)

    def collect(self) -> None:
        """Release the handles of concrete functions that have gone."""
        while self._gone:
            self._drop_all(self._gone.popleft())

    def _note_gone(self, reference: weakref.ref[ConcreteFunction]) -> None:
        """The garbage collector calls this, on any thread and in the middle of anything."""
        self._gone.append(reference)
        self._router.loop.post(self.collect)

    def _drop_all(self, reference: weakref.ref[ConcreteFunction]) -> None:
        for key in list(self._made.get(reference, ())):
            self._drop(reference, key)

    def _drop(self, reference: weakref.ref[ConcreteFunction], key: Hashable) -> None:
        routes = self._made[reference]
        if (route := routes.pop(key, None)) is not None:
            self.give_back(route.handle)
            if (concrete := reference()) is not None:
                del concrete.routes[key]
        if not routes:
            del self._made[reference]
