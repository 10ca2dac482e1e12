"""Races contenders in many short interleaved rounds, and reports ratios of medians.

One measurement can move twofold between runs, so only figures from the same race are compared.
"""

import asyncio
import concurrent.futures
import os
import platform
import statistics
import time
from pathlib import Path

import anyio
import numpy as np
import trio

SHARED = Path(__file__).resolve().parents[2] / "shared"
LOOPS = ("asyncio", "trio")
# Thread pools of BLAS and ONNX Runtime spin after their work, and would slow the next contender.
SETTLE_SECONDS = 0.04

_pool = concurrent.futures.ThreadPoolExecutor()


def run_on(loop, function, *args):
    return trio.run(function, *args) if loop == "trio" else asyncio.run(function(*args))


def through_threads(loop, function, *args):
    """`function(*args)` as an async program has to call it: awaited through a thread pool."""
    if loop == "trio":
        return lambda: trio.to_thread.run_sync(function, *args)
    run_in_executor = asyncio.get_running_loop().run_in_executor
    return lambda: run_in_executor(_pool, function, *args)


class Blocking:
    """Marks a contender that is called, not awaited."""

    def __init__(self, function, *args):
        self.function, self.args = function, args


async def seconds_per_call(contender, calls):
    if isinstance(contender, Blocking):
        function, args = contender.function, contender.args
        began = time.perf_counter()
        for _ in range(calls):
            function(*args)
    else:
        began = time.perf_counter()
        for _ in range(calls):
            await contender()
    return (time.perf_counter() - began) / calls


async def settle():
    """Wait until the last contender's threads have stopped spinning."""
    for _ in range(10):
        before = time.process_time()
        await anyio.sleep(SETTLE_SECONDS)
        if time.process_time() - before < SETTLE_SECONDS / 10:
            return


async def race(contenders, *, rounds=7, seconds=0.04):
    """Return each contender's median seconds a call. A round gives each about `seconds`."""
    calls, samples = {}, {name: [] for name in contenders}
    for name, contender in contenders.items():
        estimate = await seconds_per_call(contender, 2)
        if estimate < seconds / 20:
            estimate = await seconds_per_call(contender, 20)
        calls[name] = max(2, round(seconds / estimate))
    for _ in range(rounds):
        for name, contender in contenders.items():
            await settle()
            await seconds_per_call(contender, max(1, calls[name] // 4))
            samples[name].append(await seconds_per_call(contender, calls[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def leaves(tree):
    if isinstance(tree, dict):
        return [leaf for key in sorted(tree) for leaf in leaves(tree[key])]
    if isinstance(tree, list | tuple):
        return [leaf for item in tree for leaf in leaves(item)]
    return [np.asarray(tree)]


def require_agreement(name, result, expected, *, rtol=2e-3, atol=2e-4):
    for got, wanted in zip(leaves(result), leaves(expected), strict=True):
        scale = max(1.0, float(np.abs(wanted).max(initial=0)))
        np.testing.assert_allclose(got, wanted, rtol, atol * scale, err_msg=f"{name} disagrees")


def duration(seconds):
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size or unit == "µs":
            value = seconds / size
            return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def against(ratio, target):
    """A lead, beside the target for it."""
    if target is None:
        return f"{ratio:.2f}x"
    return f"{ratio:.2f}x (target {target:g}x{'' if ratio >= target else ', MISSED'})"


def machine():
    cpu, info = platform.processor() or platform.machine(), Path("/proc/cpuinfo")
    if info.exists():
        names = [line for line in info.read_text().splitlines() if line.startswith("model name")]
        cpu = names[0].partition(": ")[2] if names else cpu
    return (
        f"{cpu}, {os.cpu_count()} cores, Python {platform.python_version()}, NumPy {np.__version__}"
    )


def print_header(*columns):
    """Tables are Markdown, so that they go into the docs as they are."""
    print()
    print_row(*columns)
    print("|" + "---|" * len(columns))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
