"""What a runtime and its wrappers have in common: all that can be built from `start`."""

from __future__ import annotations

import abc
import contextlib
import itertools
import operator
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Sized
from time import perf_counter
from typing import TYPE_CHECKING, Any

from repertory.actors.directory import Pool
from repertory.actors.invocation import Invocation
from repertory.actors.plans import HOP_SECONDS
from repertory.actors.prefetcher import Prefetcher
from repertory.errors import InvalidArgumentError
from repertory.mailbox.call import Call
from repertory.mailbox.cancellation import CancellationManager
from repertory.mailbox.loop import Wake, current_loop, wake_all
from repertory.runtime.dispatch import Runnable, Target

if TYPE_CHECKING:
    from repertory.runtime.batching import Batcher

_CALLS_PER_DEVICE = 4  # Enough that a device never waits for its next item.


class RuntimeInterface(abc.ABC):
    _quick_calls = _CALLS_PER_DEVICE
    """How many quick calls a `map` may give each device at once."""

    @abc.abstractmethod
    async def start(
        self,
        fn: Runnable,
        /,
        *args: Any,
        target: Target = None,
        cancellation_manager: CancellationManager | None = None,
        done: Callable[[Call[Any]], object] | None = None,
        **kwargs: Any,
    ) -> Invocation: ...

    async def map(
        self,
        fn: Runnable,
        /,
        *iterables: Iterable[Any],
        target: Target = None,
        limit: int | None = None,
        progress: bool | Callable[[], object] = False,
        cancellation_manager: CancellationManager | None = None,
    ) -> list[Any]:
        """Call `fn` with one item from each iterable, and return all the results in order.

        At most `limit` calls are under way at once, and items are drawn only as they are needed.
        The first error, or a cancel, stops the rest. `progress` shows a bar, or else is a function
        to call for each finished item.
        """
        devices = len(target.devices) if isinstance(target, Pool) else 1
        if (limit is not None and limit < 1) or not iterables:
            raise InvalidArgumentError("map needs at least one iterable, and a limit of at least 1")
        limits = (
            _default_limits(devices, max(map(operator.length_hint, iterables)), self._quick_calls)
            if limit is None
            else itertools.repeat(limit)
        )
        results: list[Any] = []
        running: dict[Call[Any], int] = {}
        ended: list[Call[Any]] = []
        wakes: list[Wake] = []

        def note_end(call: Call[Any]) -> None:
            call.exception()  # Only the first error is raised; the rest need no logging.
            ended.append(call)
            wake_all(wakes)

        async def collect_until(at_most: int) -> None:
            while ended or len(running) > at_most:
                if not ended:
                    await current_loop().park(wakes)
                call = ended.pop(0)
                results[running.pop(call)] = call.take_result()
                advance()

        with _progress(progress, iterables[0]) as advance:
            try:
                for args in zip(*iterables, strict=True):
                    call = await self.start(
                        fn, *args, target=target, cancellation_manager=cancellation_manager
                    )
                    running[call] = len(results)
                    results.append(None)
                    call.add_done_callback(note_end)
                    await collect_until(next(limits) - 1)
                await collect_until(0)
            finally:
                for unfinished in list(running):
                    unfinished.cancel()
                    unfinished.when_settled(Call.take_exception)
        return results

    def prefetch(
        self,
        fn: Runnable,
        args_iterable: Iterable[Any] | AsyncIterable[Any] | None = None,
        /,
        *,
        target: Target = None,
        buffer_size: int = 2,
    ) -> Prefetcher:
        """Compute results ahead of an `async for`, in order. Use it in an `async with`.

        An item that is a tuple is the call's arguments; any other item is its only argument. With
        no iterable, `fn` is called with none until it raises OutOfRangeError.
        """
        return Prefetcher(
            lambda *args: self.start(fn, *args, target=target), args_iterable, buffer_size
        )

    def batcher(
        self,
        fn: Runnable,
        /,
        *,
        max_batch_size: int = 64,
        max_delay: float = 0.001,
        target: Target = None,
        assume_independent: bool = False,
    ) -> Batcher:
        """Join concurrent calls of `fn` along axis 0. Use it in an `async with`.

        A function that is stateful or mixes rows is refused. Nobody can tell whether a `@kernel`
        does, so that needs your word: `assume_independent=True`.
        """
        from repertory.runtime.batching import Batcher

        return Batcher(
            self,
            fn,
            max_batch_size=max_batch_size,
            max_delay=max_delay,
            target=target,
            assume_independent=assume_independent,
        )


def _default_limits(devices: int, total: int, quick_calls: int) -> Iterator[int]:
    """How many calls a map may have under way, after each item that it draws."""
    depth, left = _CALLS_PER_DEVICE, total
    while True:
        began, count = perf_counter(), 2 * depth * devices
        for _ in range(count):
            left -= 1
            if devices > 1 and left >= 0:
                # The last items go to whichever device is free, and not behind a slow item.
                yield max(devices, min(depth * devices, left // _CALLS_PER_DEVICE))
            else:
                yield depth * devices
        is_quick = perf_counter() - began < count * HOP_SECONDS  # Then they share system calls.
        depth = max(_CALLS_PER_DEVICE, quick_calls if is_quick else 0)


@contextlib.contextmanager
def _progress(
    progress: bool | Callable[[], object], items: Iterable[Any]
) -> Iterator[Callable[[], object]]:
    if progress is not True:
        yield progress or (lambda: None)
        return
    from tqdm.auto import tqdm

    with tqdm(total=len(items) if isinstance(items, Sized) else None) as bar:
        yield bar.update
