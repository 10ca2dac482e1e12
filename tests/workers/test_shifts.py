"""A kernel that has been quick is answered from the device's thread, and nothing else changes."""

import functools
import platform

import anyio
import numpy as np
import pytest

from repertory import errors
from tests.workers import kernels
from tests.workers.leaks import until_quiet
from tests.workers.remote import WORKER, open_checked, quick_on, status


async def after_quick_calls(runtime, action, argument):
    run = functools.partial(runtime.run, kernels.maybe, target=WORKER)
    threads = {int(await run("", None)) for _ in range(20)}
    assert len(threads) == 1
    return await run(action, argument)


@quick_on("asyncio")
async def test_it_may_turn_slow_or_large_or_fail(tmp_path):
    gate = kernels.Gate(tmp_path)
    async with open_checked(workers=1) as runtime:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(after_quick_calls, runtime, "hold", gate.path)
            await gate.reach("entered")
            tasks.cancel_scope.cancel()
        await gate.reach("left")
        assert (await after_quick_calls(runtime, "fill", 1 << 20)).sum() == 1 << 20
        with pytest.raises(errors.Error, match=r"ZeroDivisionError[^$]*in node 'maybe'"):
            await after_quick_calls(runtime, "divide", 0)
        with pytest.raises(errors.InvalidArgumentError, match="surrogates"):
            await after_quick_calls(runtime, "", np.array(["\ud800"]))
        await until_quiet(runtime, handles=None)
        assert status(runtime).restarts == 0
        with pytest.raises(errors.UnavailableError, match="farewell"):
            await after_quick_calls(runtime, "crash", "farewell")


@quick_on("trio")
async def test_crowds_of_every_size_get_results_of_their_own():
    kept = []

    async def keep_calling(runtime, seed):
        for number, size in enumerate([3] * 20 + [9_000, 40_000, 300_000, 700_000] * 2):
            x = np.full(size, 100.0 * seed + number)
            doubled, same = await runtime.run(kernels.twice, x, target=WORKER)
            doubled -= same
            same[:] = 0
            kept.append((doubled, x[0]))

    async with open_checked(workers=1) as runtime:
        async with anyio.create_task_group() as tasks:
            for seed in range(8):
                tasks.start_soon(keep_calling, runtime, seed)
        assert len(kept) == 8 * 28 and all((array == value).all() for array, value in kept)
        kept.clear()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's malloc")
@quick_on("asyncio")
async def test_medium_messages_reuse_their_pages():
    x, faults = np.ones(8_000), []
    async with open_checked(workers=1) as runtime:
        for _ in range(3):
            for _ in range(100):
                await runtime.run(kernels.twice, x, target=WORKER)
            faults.append(await runtime.run(kernels.page_faults, target=WORKER))
    assert faults[2] - faults[1] < 1000


@quick_on("asyncio")
async def test_a_kernel_keeps_its_context_and_is_never_compiled():
    async with open_checked(workers=1) as runtime:
        await runtime.run(kernels.precision, 77, target=WORKER)
        for _ in range(100):
            assert await runtime.run(kernels.precision, None, target=WORKER) == 77
            assert not await runtime.run(kernels.has_imported, "llvmlite", target=WORKER)
