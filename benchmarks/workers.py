"""One worker process against each peer's, other ways to call it, a shared link, and a router.

    python -m benchmarks.workers [--peers xoscar "Ray actor" ...] [--sections peers ways ...]

Run it where there is only loopback: Ray, Dask and TensorFlow probe outside addresses. Idle peers
spin, so each is raced against ours in a process of its own, and a lead is a ratio from that race.
It needs two idle cores: if a client and its worker have to share one, their times add up.
"""

import argparse
import contextlib
import itertools
import json
import signal
import statistics
import subprocess
import sys
import time

import anyio
import anyio.from_thread
import numpy as np
import psutil

from benchmarks import harness, worker_peers
from benchmarks.harness import LOOPS, against, duration, print_header, print_row
from benchmarks.worker_peers import CALLERS, PEERS

SMALL = np.arange(16, dtype=np.float32)
LARGE_SIZE = 16 << 20
ROUNDS = 7
ROUND_SECONDS = 0.1
START_SECONDS = 7
TLS_PEER = "TensorFlow gRPC"
START_PEERS = ("Ray actor", "Dask actor", "xoscar")


async def round_trip(worker, x=SMALL, at_least=20):
    times, deadline = [], time.perf_counter() + ROUND_SECONDS
    while (began := time.perf_counter()) < deadline or len(times) < at_least:
        await worker.call(x)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


async def crowd(worker, callers=CALLERS, clock=time.perf_counter):
    """Seconds for each call, while `callers` tasks all keep calling."""
    call, count = worker.call_among_many or worker.call, 0

    async def keep_calling():
        nonlocal count
        for _ in range(3):
            await call(SMALL)
        count += 3
        while time.perf_counter() < deadline:
            await call(SMALL)
            count += 1

    began, deadline = clock(), time.perf_counter() + ROUND_SECONDS
    async with anyio.create_task_group() as tasks:
        for _ in range(callers):
            tasks.start_soon(keep_calling)
    return (clock() - began) / count


async def large_trip(worker):
    return await round_trip(worker, np.ones(LARGE_SIZE, np.float32), at_least=1)


MEASURES = {"round trip": round_trip, "crowd": crowd, "64 MB": large_trip}


async def warm_up(worker):
    for size in (LARGE_SIZE, SMALL.size):
        x = np.arange(size, dtype=np.float32)
        assert np.array_equal(await worker.call(x), x + 1)
    for _ in range(3):
        await crowd(worker)


async def warm_up_compiled(worker):
    import repertory as rp

    with rp.run_options(compile_first=True):
        for size in (LARGE_SIZE, SMALL.size):
            await worker.call(np.ones(size, np.float32))
        await crowd(worker)  # It reaches every worker of a pool.
    await warm_up(worker)


@contextlib.contextmanager
def ours(loop, opening):
    """Give a function that runs `measure(worker)` on a loop of its own."""
    with (
        anyio.from_thread.start_blocking_portal(loop) as portal,
        portal.wrap_async_context_manager(opening) as worker,
    ):
        portal.call(warm_up_compiled, worker)
        yield lambda measure, *args: portal.call(measure, worker, *args)


@contextlib.contextmanager
def paused(processes):
    """An idle peer may spin, and take a core that it had to itself in its own turn."""

    def signal_all(number):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    try:
        signal_all(signal.SIGSTOP)
        yield
    finally:
        signal_all(signal.SIGCONT)


async def time_to_start(name):
    """From before the system's import. NumPy and the event loop have been imported for all."""
    began = time.perf_counter()
    async with PEERS.get(name, worker_peers.repertory)() as worker:
        await worker.call(SMALL)
        return time.perf_counter() - began


async def race(name):
    """The medians of one peer, and of ours on each loop."""
    async with contextlib.AsyncExitStack() as exits:
        peer = await exits.enter_async_context(PEERS[name]())
        await warm_up(peer)
        peer_processes = psutil.Process().children(recursive=True)
        kinds = {loop: (loop, worker_peers.repertory()) for loop in LOOPS}
        if name == TLS_PEER:
            kinds |= {f"{loop}, TLS": (loop, worker_peers.repertory_over_tls()) for loop in LOOPS}
        runners = {label: exits.enter_context(ours(*kind)) for label, kind in kinds.items()}
        figures = {}
        for row, measure in MEASURES.items():
            samples = {label: [] for label in (name, *runners)}
            for _ in range(ROUNDS):
                samples[name].append(await measure(peer))
                await anyio.sleep(harness.SETTLE_SECONDS)
                with paused(peer_processes):
                    for label, run in runners.items():
                        samples[label].append(run(measure))
                await anyio.sleep(harness.SETTLE_SECONDS)
            figures[row] = {label: statistics.median(times) for label, times in samples.items()}
        return figures


IN_NEW_PROCESS = {"race": race, "start": time_to_start}


def in_new_process(task, name):
    command = [sys.executable, "-m", "benchmarks.workers", "--task", task, name]
    ended = subprocess.run(command, capture_output=True, text=True)
    if ended.returncode:
        raise SystemExit(f"{name} failed:\n{ended.stderr}")
    return json.loads(next(line for line in ended.stdout.splitlines() if line[:2] == "= ")[2:])


def race_to_start(name):
    """Take turns, for as long as the peer's pace allows."""
    pairs, deadline = [], time.perf_counter() + START_SECONDS
    while time.perf_counter() < deadline:
        pairs.append([in_new_process("start", contender) for contender in (name, "repertory")])
    medians = map(statistics.median, zip(*pairs, strict=True))
    return dict(zip((name, "asyncio"), medians, strict=True))


def cells(figures, label):
    trip, each, large = (figures[row][label] for row in MEASURES)
    return duration(trip), f"{1 / each:,.0f}/s", duration(large)


def compare_with_peers(names):
    races = {}
    print_header("Race", "Contender", "Round trip", f"{CALLERS} callers", "64 MB", "Start")
    for name in names:
        figures = races[name] = in_new_process("race", name)
        starts = figures["start"] = race_to_start(name) if name in START_PEERS else {}
        for label in figures["round trip"]:
            contender = label if label == name else f"repertory, {label}"
            start = duration(starts[label]) if label in starts else ""
            print_row(name, contender, *cells(figures, label), start)

    def lead(row, label, target, among):
        ratios = {n: races[n][row][n] / races[n][row][label] for n in among if n in races}
        closest = min(ratios, key=ratios.get, default=None)
        return "not run" if closest is None else f"{against(ratios[closest], target)}, {closest}"

    print_header("Lead over the closest peer", *LOOPS)
    for title, row, suffix, target, among in [
        ("Round trip of a small call", "round trip", "", 3, PEERS),
        (f"Calls a second from {CALLERS} callers", "crowd", "", 5, PEERS),
        ("64 MB there and back", "64 MB", "", 3, PEERS),
        ("Small call with TLS, against one without", "round trip", ", TLS", 3, [TLS_PEER]),
    ]:
        print_row(title, *[lead(row, loop + suffix, target, among) for loop in LOOPS])
    print_row("Start to first result", lead("start", "asyncio", 5, START_PEERS), "")


async def mapped(worker, count=1000):
    began = time.perf_counter()
    results = await worker.map([SMALL] * count)
    seconds = time.perf_counter() - began
    assert np.array_equal(results, [SMALL + 1] * count)
    return seconds / count


def compare_other_ways():
    """ProcessPoolExecutor has an equal of each, and no peer's plain round trip is much quicker."""
    rows = [
        ("`@rp.kernel`, round trip", "kernel", round_trip),
        (f"`@rp.kernel`, {CALLERS} callers", "kernel", crowd),
        ("`@rp.kernel`, `map`", "kernel", mapped),
        ("`map`, an item at a time", "run", mapped),
        ("`start`, then await", "start", round_trip),
        ("With a cancellation manager", "manager", round_trip),
    ]
    for kilobytes in (10, 100, 1000, 4000):
        x = np.ones(kilobytes * 250, np.float32)
        rows.append((f"{kilobytes:,} KB there and back", "run", round_trip, x, 5))
    print_header("Each call", "ProcessPoolExecutor", *LOOPS, *[f"Lead, {loop}" for loop in LOOPS])
    with ours("asyncio", worker_peers.process_pool()) as peer:
        for way, group in itertools.groupby(rows, key=lambda row: row[1]):
            with contextlib.ExitStack() as exits:
                openings = [ours(loop, worker_peers.repertory(way=way)) for loop in LOOPS]
                runners = [peer, *map(exits.enter_context, openings)]
                for title, _, *measure in group:
                    rounds = [[run(*measure) for run in runners] for _ in range(ROUNDS)]
                    theirs, *times = map(statistics.median, zip(*rounds, strict=True))
                    leads = [against(theirs / seconds, 2) for seconds in times]
                    print_row(title, duration(theirs), *map(duration, times), *leads)


async def wait_behind_a_transfer(worker):
    """The times of a 64 MB call, of the small call right behind it, and of the slowest one."""
    large, waits, transfer = np.ones(LARGE_SIZE, np.float32), [], None

    async def send_large():
        nonlocal transfer
        began = time.perf_counter()
        await worker.call(large)
        transfer = time.perf_counter() - began

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(send_large)
        await anyio.lowlevel.checkpoint()
        while transfer is None:
            began = time.perf_counter()
            await worker.call(SMALL)
            waits.append(time.perf_counter() - began)
            await anyio.sleep(0.001)
    return transfer, waits[0], max(waits)


def share_a_link():
    print_header("Link", "64 MB call", "Small call behind it", "Slowest meanwhile", "Lead")
    links = {"process": worker_peers.repertory, "TLS": worker_peers.repertory_over_tls}
    for name, opening in links.items():
        for loop in LOOPS:
            with ours(loop, opening()) as run:
                samples = [run(wait_behind_a_transfer) for _ in range(ROUNDS)]
            transfer, first, worst = map(statistics.median, zip(*samples, strict=True))
            times = map(duration, (transfer, first, worst))
            print_row(f"{name}, {loop}", *times, against(transfer / worst, 5))


def weigh_the_router(counts=(1, 32)):
    """The processor time of the loop's thread, system calls included, for each call to a pool.

    Writes are coalesced for each link, so equal loads on each worker are what compare the router.
    A lone caller's figure includes its spinning, which is longer for a worker that has gone cold.
    """
    loads = {f"{each} a worker": [each * count for count in counts] for each in (4, 8)}
    loads |= {f"{total} in all": [total] * len(counts) for total in (1, CALLERS)}
    print_header("Loop", "Calls in flight", *[f"workers={count}" for count in counts], "Ratio")
    for loop in LOOPS:
        with contextlib.ExitStack() as exits:
            openings = [worker_peers.repertory("/job:worker", workers=count) for count in counts]
            runners = [exits.enter_context(ours(loop, opening)) for opening in openings]
            for title, callers in loads.items():
                rounds = [
                    [
                        run(crowd, n, time.thread_time)
                        for run, n in zip(runners, callers, strict=True)
                    ]
                    for _ in range(ROUNDS)
                ]
                few, many = map(statistics.median, zip(*rounds, strict=True))
                print_row(loop, title, duration(few), duration(many), f"{many / few:.2f}")


def main():
    sections = ("peers", "ways", "link", "router")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--sections", nargs="+", choices=sections, default=sections)
    parser.add_argument("--task", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.task:
        task, name = options.task
        print("\n=", json.dumps(harness.run_on("asyncio", IN_NEW_PROCESS[task], name)))
        return
    print(harness.machine())
    if "peers" in options.sections:
        compare_with_peers(options.peers)
    if "ways" in options.sections:
        compare_other_ways()
    if "link" in options.sections:
        share_a_link()
    if "router" in options.sections:
        weigh_the_router()


if __name__ == "__main__":
    main()
