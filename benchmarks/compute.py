"""Races repertory against NumPy, jax.jit, tf.function and ONNX Runtime: NumPy arrays in and out.

The lead is the fastest awaited peer's time over the slower of our two, by handle and by function.
"""

import argparse
import json
import logging
import os

import numpy as np

import repertory as rp
from benchmarks import harness, namespaces
from benchmarks.harness import Blocking, against, duration
from benchmarks.peers import PEERS
from benchmarks.workloads import SUITES, floats

WORKER = "/job:worker/task:0"
NEVER_BELOW_NUMPY = 0.9
WITHIN_MATMULS = 1.3


def peers_for(workload, expected, chosen):
    """The peers that can express this workload. Each has to agree with NumPy."""
    peers = {}
    for name, build in PEERS.items():
        if name == "NumPy" or any(word in name.lower() for word in chosen):
            try:
                function = build(workload)
                result = function(*workload.args)
            except (AttributeError, TypeError):
                if workload.target is not None:
                    raise
                continue
            harness.require_agreement(name, result, expected)
            peers[name] = function
    return peers


async def our_contenders(runtime, workload, expected, on_worker):
    function, args = rp.function(workload.make(namespaces.Repertory())), workload.args
    handle = await runtime.instantiate(function)
    ours = {
        "by handle": lambda: runtime.run(handle, *args),
        "run(f, x)": lambda: runtime.run(function, *args),
    }
    if on_worker:
        ours["on a worker"] = lambda: runtime.run(function, *args, target=WORKER)
    for name, contender in ours.items():
        with rp.run_options(compile_first=True):
            harness.require_agreement(name, await contender(), expected)
    return ours


def matmuls_alone(workload):
    pairs = [(floats(*left), floats(*right)) for left, right in workload.matmuls]
    return lambda: [np.matmul(left, right) for left, right in pairs]


async def measure(loop, workload, peers, expected, options):
    async with rp.open_runtime(workers=int(options.worker)) as runtime:
        contenders = await our_contenders(runtime, workload, expected, options.worker)
        for name, function in peers.items():
            contenders[name] = harness.through_threads(loop, function, *workload.args)
            if workload.is_small:  # Only there is the hop to a thread most of a peer's time.
                contenders[f"{name}, blocking"] = Blocking(function, *workload.args)
        if workload.matmuls:
            contenders["matmuls alone"] = Blocking(matmuls_alone(workload))
        return await harness.race(contenders, rounds=options.rounds)


def report(loop, workload, peers, times):
    ours = max(times["by handle"], times["run(f, x)"])
    best = min(peers, key=times.get)
    notes = [f"on a worker {duration(times['on a worker'])}"] if "on a worker" in times else []
    if workload.matmuls:
        ratio = ours / times["matmuls alone"]
        notes.append(
            f"{ratio:.2f}x its matmuls alone{'' if ratio <= WITHIN_MATMULS else ', MISSED'}"
        )
    if blocking := [name for name in times if name.endswith("blocking")]:
        shown = dict.fromkeys([min(blocking, key=times.get), "jax.jit, blocking"])
        notes += [f"{name} {duration(times[name])}" for name in shown if name in times]
    harness.print_row(
        workload.name,
        loop,
        duration(times["by handle"]),
        duration(times["run(f, x)"]),
        f"{best} {duration(times[best])}",
        against(times[best] / ours, workload.target),
        against(times["NumPy"] / ours, NEVER_BELOW_NUMPY),
        "; ".join(notes),
    )
    return {"workload": workload.name, "loop": loop, "target": workload.target, "peer": best} | {
        "lead": times[best] / ours,
        "seconds": times,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=["small", "heavy"], help=", ".join(SUITES))
    parser.add_argument("--only", default="", help="just the workloads with this in their name")
    parser.add_argument("--loops", nargs="+", default=harness.LOOPS, choices=harness.LOOPS)
    parser.add_argument("--peers", nargs="*", default=["jax", "tf", "onnx"], help="besides NumPy")
    parser.add_argument("--worker", action="store_true", help="also run on a worker process")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", help="write every contender's time to this file")
    options = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    print(harness.machine())
    harness.print_header(
        "Workload",
        "Loop",
        "By handle",
        "run(f, x)",
        "Fastest awaited peer",
        "Lead",
        "Over NumPy",
        "Also",
    )
    records = []
    for workload in (each for suite in options.suites for each in SUITES[suite]()):
        if options.only.lower() in workload.name.lower():
            expected = workload.make(namespaces.Numpy())(*workload.args)
            peers = peers_for(workload, expected, options.peers)
            for loop in options.loops:
                times = harness.run_on(loop, measure, loop, workload, peers, expected, options)
                records.append(report(loop, workload, peers, times))
    if options.json:
        with open(options.json, "w", encoding="utf-8") as file:
            json.dump(records, file, indent=1)


if __name__ == "__main__":
    main()
