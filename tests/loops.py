"""Runs an async test under both event loops."""

import asyncio
import functools
import gc
import inspect

import anyio
import pytest
import trio

LOOPS = ("trio", "asyncio")


def run_on(loop, function):
    return trio.run(function) if loop == "trio" else asyncio.run(function())


def on_both_loops(test):
    """Decorate an async test, which should use anyio. It may take a `loop` parameter, the name."""
    signature = inspect.signature(test)
    wants_loop = "loop" in signature.parameters

    def run(*, loop, **fixtures):
        run_on(loop, functools.partial(test, **fixtures, **({"loop": loop} if wants_loop else {})))

    functools.update_wrapper(run, test)
    del run.__wrapped__
    extra = [] if wants_loop else [inspect.Parameter("loop", inspect.Parameter.KEYWORD_ONLY)]
    run.__signature__ = signature.replace(parameters=[*signature.parameters.values(), *extra])
    return pytest.mark.parametrize("loop", LOOPS)(run)


async def until(condition, timeout=30):
    """Wait for something that another thread or process does."""
    with anyio.fail_after(timeout):
        while not condition():
            await anyio.sleep(0.001)


async def until_collected(condition, timeout=30):
    """One collection may come too soon: the thread that did the work may not have let go yet."""
    with anyio.fail_after(timeout):
        while not condition():
            gc.collect()
            await anyio.sleep(0.001)
