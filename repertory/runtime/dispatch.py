"""A call's way from Python values to the router: binding, placing, instantiating and copying."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Hashable, Sequence
from time import perf_counter
from typing import Any, TypeAlias, TypeVar

import anyio
import numpy as np

from repertory.actors.directory import Member, Pool
from repertory.actors.handles import Handle, InstantiateOptions
from repertory.actors.invocation import Invocation
from repertory.actors.messages import Run
from repertory.actors.router import Router
from repertory.errors import CancelledError, InvalidArgumentError
from repertory.graph.attrs import FunctionRef
from repertory.graph.function_def import FunctionDef
from repertory.graph.tensors import Tensor, Variant
from repertory.mailbox.breathing import check_at_each_breath
from repertory.mailbox.call import Call
from repertory.mailbox.cancellation import CancellationManager
from repertory.mailbox.lane import Lane
from repertory.runtime.library_functions import NamedFunctions
from repertory.runtime.placement import Placement
from repertory.runtime.routes import Route, Routes
from repertory.tracer.function_object import Bound, ConcreteFunction, FunctionObject

Runnable: TypeAlias = Handle | FunctionObject | FunctionDef | str
Target: TypeAlias = str | Pool | None
T = TypeVar("T")

MAX_BYTES_COPIED_ON_LOOP = 2**20
_SECONDS_TO_FETCH_VARIABLES = 10.0
# Even for a cancelled call, or else callers with tight deadlines would never get a trace.
_SECONDS_TO_FINISH_A_TRACE = 0.5


class Dispatcher:
    def __init__(self, router: Router, placement: Placement) -> None:
        self._router = router
        self.placement = placement
        self.routes = Routes(router)
        self.named = NamedFunctions(router.library)
        self.copier = Lane("repertory-copy")

    def function_of(self, fn: Runnable) -> FunctionObject:
        if isinstance(fn, Handle):
            self.routes.require(fn)
            function: FunctionObject = fn.function
            return function
        if isinstance(fn, FunctionObject):
            return fn
        if isinstance(fn, str | FunctionDef):
            return self.named.find(fn)
        if callable(fn):
            raise InvalidArgumentError(
                f"Cannot run {fn!r} as it is: wrap it in rp.function to have its NumPy code "
                "traced, or in rp.kernel to have it called as plain Python"
            )
        hint = "; pick one of its .signatures" if hasattr(fn, "signatures") else ""
        raise InvalidArgumentError(
            f"Expected a function, a handle or a function's name, not a {type(fn).__name__}{hint}"
        )

    def check_keywords(self, fn: Runnable, target: Any, manager: Any, done: Any) -> None:
        parameters = getattr(fn.function if isinstance(fn, Handle) else fn, "parameters", ())
        for name, value in (("target", target), ("cancellation_manager", manager), ("done", done)):
            if value is not None and name in parameters:
                raise InvalidArgumentError(
                    f"{name!r} is both a keyword of the runtime and a parameter of "
                    f"{self.function_of(fn).name}. Pass the parameter by position, or rename it."
                )
        if manager is not None and not isinstance(manager, CancellationManager):
            raise InvalidArgumentError(f"{manager!r:.80} is not a CancellationManager")
        if done is not None and not callable(done):
            raise InvalidArgumentError(f"done must be a function of the call, not {done!r:.80}")

    async def close(self, grace: float, *, close_devices: bool) -> None:
        router = self._router
        self.routes.release_all()
        if close_devices:
            members = router.directory.members.values()
            with anyio.move_on_after(max(grace, _SECONDS_TO_FETCH_VARIABLES)):
                await self.placement.bring_home()
            self.placement.forget_all()
            for task in [router.loop.spawn(member.endpoint.close, grace) for member in members]:
                await task.wait()
        router.table.clear()
        with anyio.move_on_after(grace):
            await router.lane.wait_until_ended()
            await self.copier.wait_until_ended()

    async def send(
        self,
        call: Invocation,
        fn: Runnable,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        target: Target,
        bound: Bound | None,
        *,
        copy: bool,
    ) -> None:
        """Give `call` to the router, or else end it. Only the task's own cancellation raises."""
        family = self.routes.family_of.get(fn) if type(fn) is Handle else None
        pinned: Member | None = None
        if family is not None:
            family.count += 1  # Releasing its handle must not fail a call that is on its way.
        try:
            if call.done():
                call.result()
            function = self.function_of(fn)
            bound = bound or function.lookup(args, kwargs)
            concrete, tensors = bound or await self._resolve(call, function, args, kwargs)
            if copy:
                tensors = await self.copies(call, tensors)
            if type(target) is Pool and type(fn) is not Handle:
                # The choice counts at once, or all first calls would make the same one.
                pinned = self.pick(target, concrete)
                pinned.add_load(1)
                target = pinned.name
            key = self._key(fn, target)
            if (route := concrete.routes.get(key)) is None:
                self.function_of(fn)
                options = (
                    InstantiateOptions(target=str(target or "")) if not family else family.options
                )
                route = await _unless_ended(call, self._make_route(concrete, key, options))
        except BaseException as error:
            if isinstance(error, Exception):
                call.fail(error)
            else:
                call.cancel()
            call.stop()
            if not isinstance(error, Exception):
                raise
        else:
            self.forward(call, concrete, route, tensors)
        finally:
            if pinned is not None:
                pinned.add_load(-1)
            if family is not None and family.handle in self.routes.family_of:
                self.routes.release(family.handle)

    def forward(
        self, call: Invocation, concrete: ConcreteFunction, route: Route, tensors: Sequence[Tensor]
    ) -> None:
        call.source = concrete
        if route.express is None or not route.express.send(tensors, call):
            self._router.tell(Run(route.handle, tensors, call))

    async def copies(self, call: Call[Any], tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if sum([getattr(tensor, "nbytes", 0) for tensor in tensors]) <= MAX_BYTES_COPIED_ON_LOOP:
            return _copy_all(tensors)
        return await self._on(self.copier, call, _copy_all, tensors)

    def device_for(self, concrete: ConcreteFunction, target: str) -> str:
        """Choose where a function runs, and put its variables where it needs them."""
        followed = None if target else self.placement.followed_device(concrete.variables)
        member = followed or self._router.directory.resolve(target)
        self.placement.place(concrete.variables, member)
        return member.name

    def reference(self, fn: str | FunctionDef | FunctionRef, attrs: Any) -> FunctionRef:
        if isinstance(fn, FunctionRef):
            return FunctionRef(fn.name, {**fn.attrs, **(attrs or {})})
        return FunctionRef(fn if isinstance(fn, str) else fn.name, attrs)

    async def _resolve(self, call: Invocation, function: FunctionObject, *given: Any) -> Bound:
        def resolve() -> Bound:
            give_up_at = perf_counter() + _SECONDS_TO_FINISH_A_TRACE

            def check() -> None:
                if call.requested and perf_counter() > give_up_at:
                    raise CancelledError("The call was cancelled")

            check_at_each_breath(check)
            try:
                return function.resolve(*given)
            finally:
                check_at_each_breath(None)

        return await self._on(self._router.lane, call, contextvars.copy_context().run, resolve)

    def _make_route(
        self, concrete: ConcreteFunction, key: Hashable, options: InstantiateOptions
    ) -> Call[Route]:
        device = self.device_for(concrete, options.target)
        return self.routes.make(concrete, key, options.replace(target=device))

    def _key(self, fn: Runnable, target: Target) -> Hashable:
        if not isinstance(fn, Handle):
            if target is not None and not isinstance(target, str):
                raise InvalidArgumentError(f"A target is a device name or a pool, not {target!r}")
            return self.routes.token if target is None else (self.routes.token, target)
        if target is not None:
            resolve = self._router.directory.resolve
            devices = target.devices if isinstance(target, Pool) else [resolve(target).name]
            if fn.device not in devices:
                raise InvalidArgumentError(
                    f"Target {target!r} contradicts the handle, which belongs to {fn.device}. "
                    "Leave the target out, or instantiate the function there too."
                )
        return fn

    def pick(self, pool: Pool, concrete: ConcreteFunction) -> Member:
        member = self.placement.followed_device(concrete.variables) if concrete.variables else None
        if member is None or member.name not in pool.devices:
            member = pool.pick()
        if self._router.directory.members.get(member.name) is not member:
            raise InvalidArgumentError(f"{pool!r} belongs to another runtime")
        return member

    async def _on(self, lane: Lane, call: Call[Any], function: Callable[..., T], *args: Any) -> T:
        return await _unless_ended(call, lane.ask(self._router.loop, function, *args))


async def _unless_ended(call: Call[Any], step: Call[T]) -> T:
    """Wait for one step of a call's preparation, giving up if the call is cancelled meanwhile."""
    call.when_settled(lambda _: step.cancel())
    return await step.wait_or_cancel()


def _copy_all(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return [t if isinstance(t, Variant) else np.array(t, order="C") for t in tensors]
