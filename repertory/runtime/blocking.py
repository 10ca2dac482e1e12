"""The runtime for scripts and notebooks: its own loop on its own thread, and methods that block."""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures
import contextlib
import inspect
import os
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

from repertory.errors import CancelledError, FailedPreconditionError, OutOfRangeError
from repertory.runtime.opening import open_runtime

if TYPE_CHECKING:  # `open_runtime` imports them, once it has started its workers.
    from repertory.actors.directory import Pool
    from repertory.actors.handles import Handle
    from repertory.graph.library import FunctionLibrary
    from repertory.mailbox.call import Call
    from repertory.runtime.core import Runtime
    from repertory.runtime.dispatch import Runnable
    from repertory.runtime.profile import Profile
    from repertory.runtime.statistics import Statistics


class _LoopThread:
    def __init__(self) -> None:
        self._pid = os.getpid()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="repertory-loop", daemon=True)
        self._lock = threading.Lock()
        self._calls: set[Any] = set()  # Their tasks.
        self.is_stopped = False
        self._thread.start()

    @property
    def is_inherited(self) -> bool:
        return os.getpid() != self._pid

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a sync or async function on the loop and wait. Ctrl-C cancels it."""
        if self.is_inherited:
            raise FailedPreconditionError(
                "A runtime cannot be used after a fork: open a new one in this process"
            )
        if threading.current_thread() is self._thread:
            raise FailedPreconditionError(
                "A blocking runtime cannot be called from its own callbacks, as it would wait for "
                "itself; hand the work to another thread"
            )

        async def on_loop() -> Any:
            self._calls.add(task := asyncio.current_task())
            try:
                result = function(*args, **kwargs)
                return await result if inspect.iscoroutine(result) else result
            finally:
                self._calls.discard(task)
                del task  # As with `future` below.

        with self._lock:
            if self.is_stopped:
                raise FailedPreconditionError("The runtime is closed")
            future = asyncio.run_coroutine_threadsafe(on_loop(), self._loop)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise FailedPreconditionError("The runtime was closed during the call") from None
        finally:
            future.cancel()
            del future  # It holds any error, whose traceback holds this frame and the arguments.

    @contextlib.contextmanager
    def entered(self, manager: contextlib.AbstractAsyncContextManager[Any]) -> Iterator[Any]:
        value = self.call(manager.__aenter__)
        outcome: tuple[Any, Any, Any] = (None, None, None)
        try:
            yield value
        except BaseException:
            # Not the exception itself: a KeyboardInterrupt would end the loop's thread.
            outcome = (CancelledError, CancelledError("The block was left by an exception"), None)
            raise
        finally:
            if not self.is_stopped:
                self.call(manager.__aexit__, *outcome)

    def stop(self) -> None:
        with self._lock:
            self.is_stopped = True
            # Twice removed, so that each task submitted so far has been created by then.
            self._loop.call_soon_threadsafe(self._loop.call_soon, self._loop.stop)
        self._thread.join()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.get_loop().run_forever()
            runner.run(self._end_calls())

    async def _end_calls(self) -> None:
        """An opening or a closing that Ctrl-C interrupted needs the other tasks to clear up."""
        for task in self._calls:
            task.cancel()
        if self._calls:
            await asyncio.wait(self._calls)


class BlockingCall:
    """A call that was started. Its callbacks run on the runtime's loop, and must not block."""

    def __init__(self, loop: _LoopThread, call: Call[Any]) -> None:
        self._loop = loop
        self._call = call
        self.done = call.done
        self.cancel = call.cancel
        self.cancelled = call.cancelled

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the result. A timeout or Ctrl-C ends the wait, and leaves the call running."""
        if self._loop.is_stopped:
            return self._call.result()
        return self._loop.call(asyncio.wait_for, self._call, timeout)

    def add_done_callback(self, callback: Callable[[Call[Any]], object]) -> None:
        self._loop.call(self._call.add_done_callback, callback)

    def __repr__(self) -> str:
        return repr(self._call)


class BlockingBatcher:
    """Joins the calls that several threads make."""

    def __init__(self, loop: _LoopThread, batcher: Any) -> None:
        self._loop = loop
        self._batcher = batcher

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self._loop.call(self._batcher.run, *args, **kwargs)

    def warm_up(self, *args: Any, **kwargs: Any) -> None:
        self._loop.call(self._batcher.warm_up, *args, **kwargs)

    def statistics(self) -> Any:
        return self._loop.call(self._batcher.statistics)

    def __repr__(self) -> str:
        return repr(self._batcher).replace("Batcher", "BlockingBatcher", 1)


class BlockingRuntime:
    """`Runtime`'s methods, without `await`. Any thread may call them.

    Ctrl-C cancels the call that it interrupts, and the runtime stays open.
    """

    def __init__(self, loop: _LoopThread, runtime: Runtime, close: Callable[[], None]) -> None:
        self._loop = loop
        self._runtime = runtime
        self._close = close

    @property
    def devices(self) -> list[str]:
        return self._runtime.devices

    @property
    def library(self) -> FunctionLibrary:
        return self._runtime.library

    def run(self, fn: Runnable, /, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and (done := self._runtime._run_from_outside(fn, args)) is not None:
            return done[0]
        return self._loop.call(self._runtime.run, fn, *args, **kwargs)

    def start(self, fn: Runnable, /, *args: Any, **kwargs: Any) -> BlockingCall:
        return BlockingCall(self._loop, self._loop.call(self._runtime.start, fn, *args, **kwargs))

    def instantiate(self, *args: Any, **kwargs: Any) -> Handle:
        handle: Handle = self._loop.call(self._runtime.instantiate, *args, **kwargs)
        return handle

    def release(self, handle: Handle) -> None:
        self._loop.call(self._runtime.release, handle)

    def read(self, tree: Any) -> Any:
        return self._loop.call(self._runtime.read, tree)

    def assign(self, variable: Any, value: Any) -> None:
        self._loop.call(self._runtime.assign, variable, value)

    def map(self, fn: Runnable, /, *iterables: Any, **options: Any) -> list[Any]:
        return list(self._loop.call(self._runtime.map, fn, *iterables, **options))

    def pool(self, pattern: str = "") -> Pool:
        pool: Pool = self._loop.call(self._runtime.pool, pattern)
        return pool

    def statistics(self) -> Statistics:
        runtime = self._runtime
        return (
            runtime.statistics() if self._loop.is_stopped else self._loop.call(runtime.statistics)
        )

    def profile(self) -> contextlib.AbstractContextManager[Profile]:
        return self._runtime.profile()

    @contextlib.contextmanager
    def prefetch(self, *args: Any, **options: Any) -> Iterator[Iterator[Any]]:
        def results(prefetcher: Any) -> Iterator[Any]:
            with contextlib.suppress(OutOfRangeError):
                while True:
                    yield self._loop.call(prefetcher.get)

        with self._loop.entered(self._runtime.prefetch(*args, **options)) as prefetcher:
            yield results(prefetcher)

    @contextlib.contextmanager
    def batcher(self, fn: Runnable, /, **options: Any) -> Iterator[BlockingBatcher]:
        with self._loop.entered(self._loop.call(self._runtime.batcher, fn, **options)) as batcher:
            yield BlockingBatcher(self._loop, batcher)

    def clone(self, *, copy_library: bool = True) -> BlockingRuntime:
        clone = self._loop.call(self._runtime.clone, copy_library=copy_library)
        return BlockingRuntime(self._loop, clone, lambda: self._loop.call(clone.aclose))

    def close(self) -> None:
        """Closing twice does nothing. A runtime that is left open is closed at exit."""
        atexit.unregister(self.close)
        if not self._loop.is_stopped and not self._loop.is_inherited:
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return repr(self._runtime).replace("Runtime", "BlockingRuntime", 1)


def open_blocking_runtime(**options: Any) -> BlockingRuntime:
    """Open a runtime with `open_runtime`'s options. Use it in a `with`, or call its `close`."""
    with contextlib.ExitStack() as stack:
        loop = _LoopThread()
        stack.callback(loop.stop)
        runtime = stack.enter_context(loop.entered(open_runtime(**options)))
        blocking = BlockingRuntime(loop, runtime, stack.pop_all().close)
    atexit.register(blocking.close)
    return blocking
