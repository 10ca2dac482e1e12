"""Shorthands for tests of one remote device."""

import contextlib

import pytest

import repertory as rp
from tests import probes
from tests.loops import LOOPS, on_both_loops
from tests.workers.leaks import nothing_leaks, until_quiet

WORKER = "/job:worker/replica:0/task:0/device:CPU:0"


def quick_on(loop):
    """As `on_both_loops`, for a test that starts processes: its other turn is marked slow."""
    loops = [pytest.param(name, marks=[] if name == loop else pytest.mark.slow) for name in LOOPS]

    def decorate(test):
        run = on_both_loops(test)
        run.pytestmark.pop()
        return pytest.mark.parametrize("loop", loops)(run)

    return decorate


@contextlib.asynccontextmanager
async def open_checked(**options):
    """A runtime whose calls must all have stopped by the end, and that must leave nothing."""
    async with nothing_leaks(), rp.open_runtime(library=probes.library(), **options) as runtime:
        yield runtime
        await until_quiet(runtime, handles=None)


def status(runtime):
    return runtime.statistics().devices[WORKER]


async def instantiate(runtime, name, attrs=None, **options):
    return await runtime.instantiate(name, attrs, rp.InstantiateOptions(target=WORKER, **options))
