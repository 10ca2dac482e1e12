"""How the event loop fares while a device is saturated, and how soon a cancel stops the work."""

import functools
import statistics
import time

import anyio
import numpy as np

import repertory as rp
from benchmarks import harness, namespaces, workloads
from benchmarks.harness import duration

LAG_TARGET = 0.002
CANCEL_TARGET = 0.010
TICK = 0.001
CALLERS = 16


def chain_of_small_ops(x):
    """Sorting keeps it from being fused: these are NumPy calls that hold the GIL."""
    for _ in range(600):
        x = np.sort(x * 0.5 + 1)
    return x


def large_ops(x):
    return workloads.gelu(np, x @ x)


LOADS = {
    "tiny calls": (lambda x: x * 2 + 1, workloads.floats(4)),
    "small ops": (chain_of_small_ops, workloads.floats(64)),
    "large ops": (large_ops, workloads.floats(1000, 1000, scale=0.03)),
}


async def lags_beside(call, seconds):
    """How late a task that sleeps for a millisecond at a time is woken."""

    async def keep_calling():
        while True:
            await call()

    lags = []
    async with anyio.create_task_group() as group:
        for _ in range(CALLERS if call else 0):
            group.start_soon(keep_calling)
        end = time.perf_counter() + seconds
        while (began := time.perf_counter()) < end:
            await anyio.sleep(TICK)
            lags.append(time.perf_counter() - began - TICK)
        group.cancel_scope.cancel()
    return lags


async def measure_lag(loop):
    async with rp.open_runtime() as runtime:
        for name, (function, x) in LOADS.items():
            traced = rp.function(function)
            with rp.run_options(compile_first=True):
                harness.require_agreement(name, await runtime.run(traced, x), function(x))
            calls = {
                "ours": functools.partial(runtime.run, traced, x),
                "threads": harness.through_threads(loop, function, x),
                "idle": None,
            }
            lags = {contender: [] for contender in calls}
            for _ in range(4):
                for contender, call in calls.items():
                    await anyio.sleep(0.5)  # A thread pool's cancelled calls run on regardless.
                    lags[contender] += await lags_beside(call, 0.5)
            ours, *others = (float(np.quantile(each, 0.99)) for each in lags.values())
            missed = "" if ours < LAG_TARGET else ", MISSED"
            harness.print_row(name, loop, duration(ours) + missed, *map(duration, others))


@rp.function
def endless(x):
    return rp.while_loop(lambda x: x[0] < 2, np.cos, x)


@rp.function
def endless_elsewhere(x):
    return rp.remote_call("/cpu:1", endless, x)


@rp.function
def endless_on_a_worker(x):
    return rp.remote_call("/job:worker/task:0", endless, x)


async def measure_cancel(loop):
    x = workloads.floats(64, scale=0.1)
    tiny = rp.function(workloads.plain(lambda xp, x: x + 1)(namespaces.Repertory()))
    async with rp.open_runtime(cpus=2, workers=1) as runtime:
        for name, function, busy in (
            ("local", endless, "/cpu:0"),
            ("through a remote call", endless_elsewhere, "/cpu:1"),
            ("through a remote call to a worker", endless_on_a_worker, "/job:worker/task:0"),
        ):
            stops, short_calls = [], []
            for _ in range(40):
                call = await runtime.start(function, x)
                await anyio.sleep(0.03)
                began = time.perf_counter()
                await runtime.run(tiny, x, target=busy)
                short_calls.append(time.perf_counter() - began)
                began = time.perf_counter()
                call.cancel()
                await call.wait_until_stopped()
                stops.append(time.perf_counter() - began)
            cpu = time.process_time()
            await anyio.sleep(0.2)
            idle_use = (time.process_time() - cpu) / 0.2
            harness.print_row(
                name,
                loop,
                duration(statistics.median(stops)),
                duration(max(stops)) + ("" if max(stops) < CANCEL_TARGET else ", MISSED"),
                f"{idle_use:.1%}",
                duration(statistics.median(short_calls)),
            )


def main():
    print(harness.machine())
    harness.print_header(
        f"Loop lag at p99 under {CALLERS} callers",
        "Loop",
        "Ours (target 2 ms)",
        "Thread pool",
        "Idle",
    )
    for loop in harness.LOOPS:
        harness.run_on(loop, measure_lag, loop)
    harness.print_header(
        "Cancelling an endless loop",
        "Loop",
        "Stopped after, median",
        "Worst (target 10 ms)",
        "CPU use afterwards",
        "A short call beside it",
    )
    for loop in harness.LOOPS:
        harness.run_on(loop, measure_cancel, loop)


if __name__ == "__main__":
    main()
