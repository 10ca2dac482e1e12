"""The runtime that programs hold."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from threading import get_ident
from typing import TYPE_CHECKING, Any, Self

import anyio

from repertory.actors.directory import Pool
from repertory.actors.handles import Handle, InstantiateOptions
from repertory.actors.invocation import Invocation
from repertory.actors.router import Router
from repertory.errors import CancelledError, FailedPreconditionError, InvalidArgumentError
from repertory.executors import compiler_thread
from repertory.graph import trees
from repertory.graph.attrs import FunctionRef
from repertory.graph.function_def import FunctionDef
from repertory.graph.library import FunctionLibrary
from repertory.graph.variables import Cell
from repertory.mailbox.call import Call
from repertory.mailbox.cancellation import CancellationManager
from repertory.mailbox.loop import run_to_the_end
from repertory.runtime.dispatch import Dispatcher, Runnable, Target
from repertory.runtime.interface import RuntimeInterface
from repertory.runtime.library_functions import InstantiatedFunction
from repertory.runtime.placement import Placement
from repertory.runtime.profile import Profile
from repertory.runtime.settings import Settings, current_settings
from repertory.runtime.statistics import Statistics, device_statistics
from repertory.tracer.function_object import Bound, FunctionObject

if TYPE_CHECKING:
    from repertory.tracer.variable import Variable

_open_runtimes: weakref.WeakSet[Runtime] = weakref.WeakSet()
_DEFAULT_SETTINGS = Settings()
_get_settings = current_settings.get


class Runtime(RuntimeInterface):
    """Made by `open_runtime`. It belongs to the event loop and the process that opened it."""

    def __init__(self, router: Router, grace: float, parent: Runtime | None = None) -> None:
        self._router = router
        self._loop = router.loop
        self._grace = grace
        self._parent = parent
        self._clones: set[Runtime] = set()
        placement = parent._dispatcher.placement if parent else None
        self._dispatcher: Dispatcher = Dispatcher(
            router, placement or Placement(router.directory, self._new_call)
        )
        self._token = self._dispatcher.routes.token
        self._cancellation_check = self._loop.cancellation_check
        self._budget = router.budget
        self._quick_calls = min(32, router.limits.max_calls // 8)
        self._thread: int | None = self._loop.thread
        self._refusal = ""
        self._in_flight: set[Invocation] = set()
        self._started: weakref.WeakSet[Invocation] = weakref.WeakSet()
        self._profile: Profile | None = None
        _open_runtimes.add(self)

    @property
    def devices(self) -> list[str]:
        """Canonical names. The first is the default target."""
        return list(self._router.directory.members)

    @property
    def library(self) -> FunctionLibrary:
        return self._router.library

    async def run(
        self,
        fn: Runnable,
        /,
        *args: Any,
        target: Target = None,
        cancellation_manager: CancellationManager | None = None,
        **kwargs: Any,
    ) -> Any:
        """Call `fn` on a device, and return what it returns, in arrays that are yours.

        The arguments are borrowed until this returns. Cancelling the await ends it at once, and
        stops the work within one kernel's duration.
        """
        if get_ident() != self._thread:
            self._require_usable()
        if (check := self._cancellation_check()) is not None:
            await check
        if self._budget.left <= 0:
            await self._budget.pass_turn()
        bound: Bound | None = None
        function: Any
        key: Any
        if type(fn) is Handle:
            function, key = fn.function if target is None else None, fn
        elif target is None:
            function, key = fn, self._token
        elif type(target) is Pool:
            function, key = fn, None
        else:
            function, key = fn if type(target) is str else None, (self._token, target)
        if (
            hasattr(function, "only_concrete")
            and self._profile is None
            and _get_settings() is None
            and (cancellation_manager is None or _may_skip(cancellation_manager, function))
            and (target is None or "target" not in function.parameters)
            and (bound := function.lookup(args, kwargs)) is not None
        ):
            concrete, tensors = bound
            if key is None and type(target) is Pool:
                key = (self._token, self._dispatcher.pick(target, concrete).name)
            if (route := concrete.routes.get(key)) is not None and route.router is self._router:
                # A function that is quicker than a thread hop runs here and now, with no messages.
                item = route.item
                if (
                    item is not None
                    and (results := route.device.run_direct(item, tensors, True)) is not None
                ):
                    return concrete.pack(results)
                if route.express and (
                    ticket := route.express.start(tensors, self._in_flight, cancellation_manager)
                ):
                    return concrete.pack(await ticket.wait())
                call = self._begin(fn, None, cancellation_manager, None)
                self._dispatcher.forward(call, concrete, route, tensors)
                return await call.wait_or_cancel()
        call = self._begin(fn, target, cancellation_manager, None)
        await self._dispatcher.send(call, fn, args, kwargs, target, bound, copy=False)
        return await call.wait_or_cancel()

    async def start(
        self,
        fn: Runnable,
        /,
        *args: Any,
        target: Target = None,
        cancellation_manager: CancellationManager | None = None,
        done: Callable[[Call[Any]], object] | None = None,
        **kwargs: Any,
    ) -> Invocation:
        """As `run`, but copy the arguments and return a `Call` once it is queued.

        Every outcome comes through the call, bad arguments included, and `done(call)` runs once.
        """
        self._require_usable()
        await self._loop.checkpoint_if_cancelled()
        call = self._begin(fn, target, cancellation_manager, done, quiet=False)
        self._started.add(call)
        await self._dispatcher.send(call, fn, args, kwargs, target, None, copy=True)
        try:
            if call.permit is not None:
                await call.permit.wait()
            elif self._budget.left <= 0:
                await self._budget.pass_turn()
        except BaseException:
            call.cancel()
            raise
        return call

    async def instantiate(
        self,
        fn: str | FunctionObject | FunctionDef | FunctionRef,
        attrs: Mapping[str, Any] | None = None,
        options: InstantiateOptions | None = None,
    ) -> Handle:
        """Return a counted handle. Equal functions, attrs and options give the same one."""
        await self._enter()
        dispatcher, options = self._dispatcher, options or InstantiateOptions()
        if not (isinstance(options, InstantiateOptions) and isinstance(attrs or {}, Mapping)):
            raise InvalidArgumentError(
                "instantiate takes attrs such as {'T': np.int32}, then options such as "
                f"rp.InstantiateOptions(target='/cpu:1'), not {attrs!r:.80} and {options!r:.80}"
            )
        dispatcher.named.forget_edited()
        function: FunctionObject | None = None
        if isinstance(fn, str | FunctionDef | FunctionRef):
            ref = dispatcher.reference(fn, attrs)
            if isinstance(fn, FunctionDef) and options.overlay is None:
                options = options.replace(overlay=dispatcher.named.library_with(fn))
        else:
            function = dispatcher.function_of(fn)
            options = _options_for_object(function, dict(attrs or {}), options)
            if (concrete := function.only_concrete()) is None:
                return dispatcher.routes.hand_out_family(function, options)
            target = dispatcher.device_for(concrete, options.target)
            ref, options = concrete.ref, options.replace(overlay=concrete.library, target=target)
        reply = dispatcher.routes.instantiate(ref, options)
        try:
            handle = await reply.wait_or_cancel()
        except BaseException:
            if reply.exception() is None:  # The wait was cancelled just as the handle came.
                dispatcher.routes.give_back(reply.result())
            raise
        self._require_usable()
        if function is None:
            library = self.library if options.overlay is None else options.overlay
            function = InstantiatedFunction(library, handle.key.function, handle.input_dtypes)
        return dispatcher.routes.hand_out(handle, function)

    async def release(self, handle: Handle) -> None:
        """Count a handle down. Calls already accepted finish. This cannot be cancelled."""
        self._require_usable()
        if not isinstance(handle, Handle):
            raise InvalidArgumentError(f"Only a handle can be released, not {handle!r}")
        self._dispatcher.routes.release(handle)

    async def read(self, tree: Any) -> Any:
        """Return `tree` with each Variable replaced by a copy of its value."""
        await self._enter()
        leaves, structure = trees.flatten(tree)
        cells = [leaf.cell for leaf in leaves if _is_variable(leaf)]
        values = iter(await self._dispatcher.placement.read(cells))
        return trees.unflatten(
            structure, [next(values) if _is_variable(leaf) else leaf for leaf in leaves]
        )

    async def assign(self, variable: Variable, value: Any) -> None:
        """Give a Variable a copy of `value`, after the writers that are ahead."""
        await self._enter()
        if not _is_variable(variable):
            raise InvalidArgumentError(f"Only a Variable can be assigned, not {variable!r:.80}")
        (copy,) = await self._dispatcher.copies(Call(self._loop), [variable.checked(value)])
        copy.flags.writeable = False
        self._require_usable()
        await self._dispatcher.placement.assign(variable.cell, copy)

    def pool(self, pattern: str = "") -> Pool:
        """A target that picks the least-loaded live device whose name matches `pattern`."""
        return self._router.directory.pool(pattern)

    def statistics(self) -> Statistics:
        return Statistics(
            live_handles=self._dispatcher.routes.live_handles(),
            calls_in_flight=len(self._in_flight),
            devices=device_statistics(self._router.directory),
        )

    @contextlib.contextmanager
    def profile(self) -> Iterator[Profile]:
        """Record every call that any task begins during the `with` block."""
        if self._profile is not None:
            raise FailedPreconditionError("This runtime is already being profiled")
        self._profile = Profile()
        try:
            yield self._profile
        finally:
            self._profile = None

    def clone(self, *, copy_library: bool = True) -> Runtime:
        """A runtime on the same devices and variables, with its own library, handles and state.

        It closes with this one, or earlier if you use it in an `async with`.
        """
        self._require_usable()
        library = self.library.copy() if copy_library else FunctionLibrary()
        clone = Runtime(self._router.clone(library), self._grace, self)
        self._clones.add(clone)
        return clone

    async def aclose(self) -> None:
        """Refuse new calls, cancel the rest, and wait a bounded time for them to stop.

        It does all that even if the task that calls it is cancelled.
        """
        if not self._refusal:
            self._refuse("The runtime is closed")
            await run_to_the_end(self._shut_down)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        state = "closed" if self._refusal else f"calls_in_flight={len(self._in_flight)}"
        return f"<Runtime devices={len(self.devices)} {state}>"

    def _run_from_outside(self, fn: Any, args: tuple[Any, ...]) -> tuple[Any] | None:
        """For a blocking caller, on its own thread: the result, if it comes quicker than a hop."""
        function, key = (fn.function, fn) if type(fn) is Handle else (fn, self._token)
        is_plain = not self._refusal and self._profile is None and _get_settings() is None
        if is_plain and hasattr(function, "only_concrete") and (bound := function.lookup(args, {})):
            concrete, tensors = bound
            route = concrete.routes.get(key)
            if route is not None and route.item is not None and route.router is self._router:
                results = route.device.run_from_outside(route.item, tensors)
                return None if results is None else (concrete.pack(results),)
        return None

    def _begin(
        self,
        fn: Runnable,
        target: Target,
        manager: CancellationManager | None,
        done: Callable[[Call[Any]], object] | None,
        *,
        quiet: bool = True,
    ) -> Invocation:
        self._require_usable()
        if target is not None or manager is not None or done is not None:
            self._dispatcher.check_keywords(fn, target, manager, done)
        call = self._new_call(quiet)
        if done is not None:
            call.add_done_callback(done)
        if manager is not None:
            call.obey(manager)
        return call

    def _new_call(self, quiet: bool = True) -> Invocation:
        settings = _get_settings()
        if self._profile is not None and (settings is None or settings.events is None):
            settings = (settings or _DEFAULT_SETTINGS).recording_to(self._profile.events)
        options, events = settings or _DEFAULT_SETTINGS
        call = Invocation(self._loop, options, events, quiet=quiet)
        self._in_flight.add(call)
        call.when_stopped(self._in_flight.discard)
        return call

    async def _enter(self) -> None:
        """A method that may have nothing to wait for still yields, or polling it would starve."""
        self._require_usable()
        await self._loop.checkpoint()
        self._require_usable()

    def _require_usable(self) -> None:
        if self._refusal:
            raise FailedPreconditionError(self._refusal)
        if not self._loop.is_current():
            raise FailedPreconditionError(
                "A runtime can be used only from the event loop that opened it. Open one on this "
                "loop, or use rp.open_blocking_runtime, which any thread may call."
            )

    def _refuse(self, reason: str) -> None:
        self._refusal, self._thread = reason, None

    async def _shut_down(self) -> None:
        self._refuse("The runtime is closed")
        for call in list(self._in_flight):
            call.fail(CancelledError("The call was cancelled, as the runtime is closing"))
        self._dispatcher.routes.cancel_requests()
        for clone in list(self._clones):
            await clone._shut_down()
        with anyio.move_on_after(self._grace):
            for call in list(self._in_flight):
                await call.wait_until_stopped()
        with anyio.move_on_after(self._grace):
            for call in list(self._started):
                await call.wait_for_callbacks()
        for call in list(self._started):
            call.cancel_callback()
            call.log_if_unobserved()
        await self._dispatcher.close(self._grace, close_devices=self._parent is None)
        if self._parent is not None:
            self._parent._clones.discard(self)
        elif all(runtime._refusal for runtime in list(_open_runtimes)):
            with anyio.move_on_after(self._grace):
                await compiler_thread.rest()


def _is_variable(value: Any) -> bool:
    """Told by its cell, so that programs that only load models never import the tracer."""
    return isinstance(getattr(value, "cell", None), Cell)


def _may_skip(manager: CancellationManager, function: FunctionObject) -> bool:
    return (
        type(manager) is CancellationManager
        and not manager.requested
        and "cancellation_manager" not in function.parameters
    )


def _options_for_object(
    function: FunctionObject, attrs: dict[str, Any], options: InstantiateOptions
) -> InstantiateOptions:
    by_attr = attrs.pop("_executor", "")
    if attrs or options.overlay is not None:
        raise InvalidArgumentError(
            f"{function.name} is a function object, which takes no attrs and has its own library"
        )
    return options.replace(executor_type=options.executor_type or by_attr)


def _refuse_all_after_fork() -> None:
    for runtime in _open_runtimes:
        runtime._refuse("A runtime cannot be used after a fork: open a new one in this process")


os.register_at_fork(after_in_child=_refuse_all_after_fork)
