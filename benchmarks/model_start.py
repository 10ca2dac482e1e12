"""From process start to a model's first result, beside TensorFlow: time and peak memory (Linux).

    python -m benchmarks.model_start [CASE_FOLDER...]

It also reports how late an event loop runs while another thread loads the model.
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import harness
from benchmarks.harness import against, duration
from tests.models.cases import FIXTURES, Case

TIME_TARGET, MEMORY_TARGET = 10, 4

PROGRAM = """
import json, sys
import numpy as np
case = json.loads(sys.argv[1])
with np.load(case["arrays"]) as arrays:
    inputs = {{name: arrays[key] for name, key in case["call"]["inputs"].items()}}

def report(outputs):
    print(next(line for line in open("/proc/self/status") if "VmHWM" in line), end="", flush=True)
    np.savez(case["results"], *[outputs[name] for name in case["call"]["outputs"]])
{}
"""
OURS = """
import asyncio
import repertory as rp

async def main():
    if "outputs" in case:
        function = rp.load_graph_def(case["model"], case["inputs"], case["outputs"])
    else:
        function = rp.load_saved_model(case["model"]).signatures[case["signature"]]
    async with rp.open_runtime() as runtime:
        report(await runtime.run(function, inputs))

asyncio.run(main())
"""
# A session runs models of any age, and is spared tf.saved_model.load's rebuilding of objects.
# TensorFlow would also import these packages, if they happened to be installed.
TENSORFLOW = """
sys.modules.update(dict.fromkeys(["jax", "IPython", "matplotlib", "pandas", "scipy", "sklearn"]))
import tensorflow.compat.v1 as tf

with tf.Graph().as_default(), tf.Session() as session:
    if "outputs" in case:
        tf.import_graph_def(tf.GraphDef.FromString(open(case["model"], "rb").read()), name="")
        fetches = {name: name for name in case["outputs"]}
    else:
        graph = tf.saved_model.load(session, ["serve"], case["model"])
        signature = graph.signature_def[case["signature"]]
        fetches = {key: tensor.name for key, tensor in signature.outputs.items()}
        inputs = {signature.inputs[key].name: value for key, value in inputs.items()}
    report(session.run(fetches, inputs))
"""


def first_result(body, case, scratch):
    """Seconds and peak bytes of a fresh process, whose answer is then checked."""
    call, results = case.calls[0], scratch / "results.npz"
    settings = case.settings | {
        "model": str(case.folder / case.settings["model"]),
        "signature": call.get("signature", case.settings.get("signature")),
        "arrays": str(case.folder / "arrays.npz"),
        "results": str(results),
        "call": call,
    }
    # Both sides start from cached bytecode, as installed packages do.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    environment.setdefault("PYTHONPYCACHEPREFIX", str(scratch / "bytecode"))
    command = [sys.executable, "-c", PROGRAM.format(body), json.dumps(settings)]
    with (scratch / "log").open("w") as log:
        began = time.perf_counter()
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, env=environment
        ) as child:
            memory = child.stdout.readline()
            seconds = time.perf_counter() - began
    if child.returncode:
        sys.exit((scratch / "log").read_text())
    with np.load(results, allow_pickle=True) as saved:
        case.check(call, dict(zip(call["outputs"], saved.values(), strict=True)))
    return seconds, int(memory.split()[1]) * 1024


async def lateness_while_loading(case):
    """The 99th percentile of a 1 ms timer's delay."""
    delays = []
    while len(delays) < 200:
        loading = asyncio.ensure_future(asyncio.to_thread(case.load))
        while not loading.done():
            due = time.perf_counter() + 0.001
            await asyncio.sleep(0.001)
            delays.append(time.perf_counter() - due)
        await loading
    return np.percentile(delays, 99)


def compare(case, rounds, scratch):
    samples = [
        [*first_result(OURS, case, scratch), *first_result(TENSORFLOW, case, scratch)]
        for _ in range(rounds)
    ]
    seconds, memory, their_seconds, their_memory = map(
        statistics.median, zip(*samples, strict=True)
    )
    case.load()  # The first load imports.
    harness.print_row(
        case.folder.name,
        duration(seconds),
        duration(their_seconds),
        against(their_seconds / seconds, TIME_TARGET),
        f"{memory / 2**20:.0f} MiB",
        f"{their_memory / 2**20:.0f} MiB",
        against(their_memory / memory, MEMORY_TARGET),
        duration(asyncio.run(lateness_while_loading(case))),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folders", nargs="*", type=Path, metavar="CASE_FOLDER")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    shared = sorted(file.parent for file in harness.SHARED.glob("models/*/case.json"))
    cases = [Case(folder) for folder in arguments.folders or shared or [FIXTURES / "dense"]]
    print(harness.machine())
    harness.print_header(
        *("Model", "Time", "TensorFlow", "Lead", "Peak memory", "TensorFlow", "Lead"),
        "Loop delay while loading (p99)",
    )
    with tempfile.TemporaryDirectory() as scratch:
        for body in (OURS, TENSORFLOW):  # Fills the caches of files and of bytecode.
            first_result(body, cases[0], Path(scratch))
        for case in cases:
            compare(case, arguments.rounds, Path(scratch))


if __name__ == "__main__":
    main()
