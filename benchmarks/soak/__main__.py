"""Makes mixed calls on both loops, and fails unless every call ends exactly once, every result is
right, nothing is logged as an error, and what the process holds is flat after warm-up.
"""

import argparse
import gc
import logging
import logging.handlers
import random
import statistics
import sys
import threading
import time
from typing import NamedTuple

import anyio
import psutil

import repertory as rp
from benchmarks import harness
from benchmarks.soak import calls

CALLERS = 48
MIN_ROUNDS = 9
MAX_ROUND_CALLS = 10_000
PATIENCE = 120  # Seconds, after which a call is taken to be lost.


class Gauges(NamedTuple):
    megabytes: float
    worker_megabytes: float
    objects: int
    threads: int
    descriptors: int
    handles: int


# Threads linger for a while, and caches and allocators settle in steps.
ALLOWED_GROWTH = Gauges(24, 24, 4000, 4, 4, 24)


async def until(condition, what):
    with anyio.move_on_after(PATIENCE):
        while not condition():
            await anyio.sleep(0.005)
        return
    raise AssertionError(f"Still waiting for {what}")


async def one_round(soak, count):
    kinds = soak.random.choices(list(calls.WEIGHTS), list(calls.WEIGHTS.values()), k=count)
    for kind in calls.ONCE_A_ROUND:
        kinds.insert(soak.random.randrange(count), kind)
    stuck = {}

    async def caller(number):
        while kinds:
            kind = stuck[number] = kinds.pop()
            soak.tally[kind.__name__] += 1
            made = await kind(soak)
            soak.tally["calls"] += 1 if made is None else made
        stuck.pop(number, None)

    with anyio.move_on_after(PATIENCE):
        async with anyio.create_task_group() as group:
            for number in range(CALLERS):
                group.start_soon(caller, number)
    assert not stuck, f"These never ended: {[kind.__name__ for kind in stuck.values()]}"


async def settle(soak):
    """Wait until nothing is going on, and read the gauges."""
    runtime = soak.runtime
    await until(lambda: not soak.unfinished, "done-callbacks")
    await until(lambda: not runtime.statistics().calls_in_flight, "work to stop")
    await until(
        lambda: all(
            d.state == "live" and not d.calls for d in runtime.statistics().devices.values()
        ),
        "every device to be live and idle",
    )
    assert not any(batcher.statistics().calls_in_flight for _, batcher in soak.batchers)
    assert await runtime.read(soak.total) == soak.expected_total
    return Gauges(
        calls.megabytes_held(),
        float(await runtime.run(calls.megabytes_held, target=calls.WORKERS[1])),
        len(gc.get_objects()),
        threading.active_count(),
        psutil.Process().num_fds(),
        runtime.statistics().live_handles,
    )


async def soak_one_loop(count, seed):
    rounds = max(MIN_ROUNDS, count // MAX_ROUND_CALLS)
    options = {"library": rp.testing.library(), "worker_options": rp.WorkerOptions(max_backoff=0.1)}
    async with rp.open_runtime(cpus=2, workers=2, **options) as runtime:
        pool = runtime.pool("/job:worker")
        async with (
            runtime.batcher(calls.look_up, max_batch_size=16) as near,
            runtime.batcher(calls.look_up, max_batch_size=16, target=pool) as far,
        ):
            soak = calls.Soak(runtime, [(None, near), (pool, far)], random.Random(seed))
            await calls.reload(soak)
            readings = []
            try:
                for _ in range(rounds):
                    await one_round(soak, -(-count // rounds))
                    readings.append(await settle(soak))
            finally:
                await soak.serving.aclose()
    return soak.tally, readings


def growth_in(readings):
    """The first third is warm-up. Returns the medians of the other two."""
    third = len(readings) // 3
    return [
        Gauges(*map(statistics.median, zip(*part, strict=True)))
        for part in (readings[third:-third], readings[-third:])
    ]


def main(count, seed, loops, verbose=False):
    """Return what went wrong."""
    logged = logging.handlers.BufferingHandler(sys.maxsize)
    logged.setLevel(logging.ERROR)
    logging.getLogger().addHandler(logged)
    faults = []
    print(harness.machine())
    harness.print_header("Loop", "Calls", "Time", *(n.replace("_", " ") for n in Gauges._fields))
    for loop in loops:
        began = time.perf_counter()
        tally, readings = harness.run_on(loop, soak_one_loop, count // len(loops), seed)
        pairs = list(zip(*growth_in(readings), strict=True))
        harness.print_row(
            loop,
            f"{tally['calls']:,}",
            harness.duration(time.perf_counter() - began),
            *(f"{before:,.0f} → {after:,.0f}" for before, after in pairs),
        )
        if verbose:
            print(dict(tally), *readings, sep="\n")
        faults += [
            f"Under {loop}, {name} grew from {before:.0f} to {after:.0f}"
            for name, (before, after), most in zip(
                Gauges._fields, pairs, ALLOWED_GROWTH, strict=True
            )
            if after - before > most
        ]
    logging.getLogger().removeHandler(logged)
    return faults + [logged.format(record) for record in logged.buffer[:10]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000, help="on all the loops together")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--loops", nargs="+", choices=harness.LOOPS, default=harness.LOOPS)
    parser.add_argument("--verbose", action="store_true", help="print every round's gauges")
    options = parser.parse_args()
    sys.exit("\n".join(main(options.calls, options.seed, options.loops, options.verbose)) or 0)
