"""Races warm models against TensorFlow at its best, all awaited, with NumPy arrays in and out.

A case is a folder with a model, `case.json` and `arrays.npz`. Each model is timed on the largest
of its recorded calls. TensorFlow runs it as a function, through XLA, and in a Session.
"""

import argparse
import functools
import json
import logging
import os
import statistics
import time
from pathlib import Path

import repertory as rp
from benchmarks import harness
from benchmarks.harness import against, duration
from tests.models.cases import Case

WORKER = "/job:worker/task:0"
MEAN_TARGET = 2
TARGETS = {"thai_lstm": 1.5, "fsrcnn_x2": 1.5, "basic_pitch": 1.5}


class Model:
    def __init__(self, folder):
        self.case = case = Case(folder)
        self.name = folder.name
        self.path = str(folder / case.settings["model"])
        sizes = [self._size(call) for call in case.calls]
        self.number = sizes.index(max(sizes))
        call = case.calls[self.number]
        self.inputs = case.arrays(call["inputs"])
        self.signature = call.get("signature", case.settings.get("signature"))

    def _size(self, call):
        arrays = self.case.arrays(call["inputs"]).values()
        return -1 if "error" in call else sum(array.size for array in arrays)

    def graph_def(self):
        import tensorflow as tf

        return tf.compat.v1.GraphDef.FromString(Path(self.path).read_bytes())


def function_peer(model, *, xla):
    import tensorflow as tf

    if model.signature is None:
        graph = tf.compat.v1.wrap_function(
            lambda: tf.compat.v1.import_graph_def(model.graph_def(), name=""), []
        )
        outputs = {name: name for name in model.case.settings["outputs"]}
        function, owner = graph.prune(list(model.inputs), outputs), graph

        def apply(*tensors):
            return function(*tensors)
    else:
        owner = tf.saved_model.load(model.path)
        function = owner.signatures[model.signature]

        def apply(*tensors):
            return function(**dict(zip(model.inputs, tensors, strict=True)))

    if xla:
        traced = tf.function(apply, jit_compile=True, autograph=False)
        apply = traced.get_concrete_function(*map(tf.constant, model.inputs.values()))

    def call(inputs):
        results = apply(*map(tf.constant, inputs.values()))
        return {name: tensor.numpy() for name, tensor in results.items()}

    call.owner = owner  # A signature does not keep its variables alive.
    return call


def session_peer(model):
    import tensorflow as tf

    session = tf.compat.v1.Session(graph=tf.Graph())
    with session.graph.as_default():
        if model.signature is None:
            tf.compat.v1.import_graph_def(model.graph_def(), name="")
            feeds = list(model.inputs)
            fetches = {name: name for name in model.case.settings["outputs"]}
        else:
            loaded = tf.compat.v1.saved_model.load(session, ["serve"], model.path)
            signature = loaded.signature_def[model.signature]
            feeds = [signature.inputs[name].name for name in model.inputs]
            fetches = {name: info.name for name, info in signature.outputs.items()}
    run = session.make_callable(fetches, feeds)
    return lambda inputs: run(*inputs.values())


PEERS = {
    "function": functools.partial(function_peer, xla=False),
    "XLA": functools.partial(function_peer, xla=True),
    "Session": session_peer,
}


def peers_for(model, expected):
    """The ways in which TensorFlow can run this model. Each has to agree with us."""
    import tensorflow as tf

    peers = {}
    for name, build in PEERS.items():
        try:
            peer = build(model)
            results = peer(model.inputs)
        except tf.errors.OpError:  # XLA lacks some ops, and functions lack reference variables.
            continue
        harness.require_agreement(name, results, expected)
        peers[name] = peer
    return peers


async def measure(loop, model, options):
    async with rp.open_runtime(workers=int(options.worker)) as runtime:

        def ours(target):
            function = model.case.load()[model.number]
            return lambda: runtime.run(function, model.inputs, target=target)

        contenders = {"local": ours(None)} | ({"worker": ours(WORKER)} if options.worker else {})
        began = time.perf_counter()
        with rp.run_options(compile_first=True):
            expected = await contenders["local"]()
            compiling = time.perf_counter() - began
            if options.worker:
                harness.require_agreement("The worker", await contenders["worker"](), expected)
        peers = peers_for(model, expected)
        for name, peer in peers.items():
            contenders[name] = harness.through_threads(loop, peer, model.inputs)
        times = await harness.race(contenders, rounds=options.rounds)
    best = min(peers, key=times.get)
    return {"model": model.name, "loop": loop, "peer": best, "compiling": compiling} | {
        "lead": times[best] / times["local"],
        "seconds": times,
    }


def report(model, record):
    times, best = record["seconds"], record["peer"]
    on_worker = times.get("worker")
    harness.print_row(
        model.name,
        ", ".join("x".join(map(str, array.shape)) or "1" for array in model.inputs.values()),
        record["loop"],
        duration(times["local"]),
        f"{best} {duration(times[best])}",
        against(record["lead"], TARGETS.get(model.name)),
        f"{duration(on_worker)}, {against(times[best] / on_worker, None)}" if on_worker else "",
        duration(record["compiling"]),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", type=Path, help="by default, all in ../shared/models")
    parser.add_argument("--loops", nargs="+", default=harness.LOOPS, choices=harness.LOOPS)
    parser.add_argument("--worker", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", help="write every contender's time to this file")
    options = parser.parse_args()
    found = sorted(file.parent for file in harness.SHARED.glob("models/*/case.json"))
    if not (folders := options.cases or found):
        parser.error(f"there are no cases in {harness.SHARED / 'models'}; name their folders")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logging.disable(logging.WARNING)
    print(harness.machine())
    harness.print_header(
        "Model", "Inputs", "Loop", "Ours", "Fastest TensorFlow", "Lead", "On a worker", "Compiling"
    )
    records = []
    for model in map(Model, folders):
        for loop in options.loops:
            records.append(harness.run_on(loop, measure, loop, model, options))
            report(model, records[-1])
    mean = statistics.geometric_mean(record["lead"] for record in records)
    print(f"\nGeometric mean of the leads: {against(mean, MEAN_TARGET)}")
    if options.json:
        Path(options.json).write_text(json.dumps(records, indent=1), encoding="utf-8")


if __name__ == "__main__":
    main()
