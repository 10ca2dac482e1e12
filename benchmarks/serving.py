"""The example service under HTTP load, and the batcher, beside peers behind `run_in_executor`.

It needs TensorFlow, ONNX Runtime, FastAPI, uvicorn and `wrk`. Every service is the same
application; only the object that makes predictions differs.
"""

import argparse
import asyncio
import concurrent.futures
import contextlib
import functools
import itertools
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import types
import urllib.request
from pathlib import Path

import numpy as np

import repertory as rp
from benchmarks import harness, peers
from benchmarks.harness import against, duration

MODELS = {
    "53 kB MLP": (32, 128, 64, 10),
    "5 MB MLP": (256, 1024, 1024, 10),
    "34 MB MLP": (64, 2048, 2048, 2048, 10),
}
CALLERS = 64
OURS = "repertory"
CEILING = "No model at all"  # It answers at once, so it shows what HTTP and JSON alone cost.
POOL_SIZES = (1, 4)
WRK_SCRIPT = """
wrk.method, wrk.body = "POST", io.open(os.getenv("BODY")):read("*a")
done = function(summary, latency)
  local e = summary.errors
  local failed = e.connect + e.read + e.write + e.status + e.timeout
  local rate = summary.requests / summary.duration * 1e6
  print(string.format("%f %f %d", rate, latency:percentile(99) / 1e6, failed))
end
"""


def export(folder, sizes):
    """Write one MLP as a SavedModel and as ONNX."""
    import tensorflow as tf
    from onnx import TensorProto, helper, numpy_helper

    random = np.random.default_rng(0)
    layers = [
        (np.float32(random.normal(size=(a, b)) / a**0.5), np.float32(random.normal(size=b) / 10))
        for a, b in itertools.pairwise(sizes)
    ]
    module = tf.Module()
    module.layers = [[tf.Variable(w), tf.Variable(b)] for w, b in layers]

    @tf.function(input_signature=[tf.TensorSpec((None, sizes[0]), name="x")], autograph=False)
    def serve(x):
        for w, b in module.layers[:-1]:
            x = tf.nn.relu(x @ w + b)
        return {"y": tf.nn.softmax(x @ module.layers[-1][0] + module.layers[-1][1])}

    tf.saved_model.save(module, str(folder), signatures=serve)
    nodes, weights, x = [], [], "x"
    for i, (w, b) in enumerate(layers):
        weights += [numpy_helper.from_array(w, f"w{i}"), numpy_helper.from_array(b, f"b{i}")]
        nodes.append(helper.make_node("Gemm", [x, f"w{i}", f"b{i}"], [f"z{i}"]))
        kind, x = ("Softmax", "y") if i == len(layers) - 1 else ("Relu", f"h{i}")
        nodes.append(helper.make_node(kind, [f"z{i}"], [x]))
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", size])
        for name, size in (("x", sizes[0]), ("y", sizes[-1]))
    )
    graph = helper.make_graph(nodes, "mlp", [x], [y], weights)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    (folder / "model.onnx").write_bytes(model.SerializeToString())


def onnx_runtime(folder):
    session = peers.onnx_session(str(folder / "model.onnx"), threads=1)
    return lambda x: {"y": session.run(["y"], {"x": x})[0]}


def tensorflow(folder):
    import tensorflow as tf

    model = tf.saved_model.load(str(folder))
    return lambda x: {"y": model.signatures["serving_default"](x=tf.constant(x))["y"].numpy()}


PEERS = {"ONNX Runtime": onnx_runtime, "TensorFlow": tensorflow}


def in_executor(function, threads):
    pool = concurrent.futures.ThreadPoolExecutor(threads)
    run_in_executor = asyncio.get_running_loop().run_in_executor
    return lambda inputs: run_in_executor(pool, function, np.asarray(inputs["x"], np.float32))


def serve(name, threads, folder, port):
    from examples import service

    @contextlib.asynccontextmanager
    async def open_peer():
        yield types.SimpleNamespace(predict=in_executor(peer, threads) if peer else answer_at_once)

    async def answer_at_once(inputs):
        return answer

    answer = {"y": np.linspace(0, 1, 10, dtype=np.float32)[None]}
    peer = PEERS[name](folder) if name in PEERS else None
    model = service.open_model(folder) if name == OURS else open_peer()
    service.serve(service.create_app(model, 2.0), port, "warning")


@contextlib.contextmanager
def server(name, threads, folder):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    arguments = ["--serve", name, str(threads), str(folder), str(port)]
    with subprocess.Popen([sys.executable, "-m", "benchmarks.serving", *arguments]) as process:
        try:
            yield process, f"http://127.0.0.1:{port}/predict"
        finally:
            process.terminate()


def first_answer(process, url, body):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while process.poll() is None:
        with contextlib.suppress(urllib.error.URLError), opener.open(url, body) as reply:
            return np.array(json.load(reply)["y"])
        time.sleep(0.1)
    raise RuntimeError(f"The server for {url} has exited")


def load(url, folder):
    command = ["env", f"BODY={folder / 'body.json'}", "wrk", "-t1", f"-c{CALLERS}", "-d1s"]
    output = subprocess.check_output([*command, "-s", folder / "wrk.lua", url], text=True)
    rate, p99, failed = map(float, output.splitlines()[-1].split())
    assert not failed, f"{failed:.0f} requests to {url} failed"
    return rate, p99


def measure_http(label, folder, x, rounds, target):
    body = json.dumps({"x": x.round(4).tolist()}).encode()
    (folder / "body.json").write_bytes(body)
    (folder / "wrk.lua").write_text(WRK_SCRIPT)
    contenders = [(OURS, 0), (CEILING, 0), *itertools.product(PEERS, POOL_SIZES)]
    with contextlib.ExitStack() as stack:
        servers = {c: stack.enter_context(server(*c, folder)) for c in contenders}
        answers = {c: first_answer(*servers[c], body) for c in contenders}
        samples = {c: [] for c in contenders}
        del answers[CEILING, 0]
        for contender, answer in answers.items():
            harness.require_agreement(contender[0], answer, answers[OURS, 0])
        for _, contender in itertools.product(range(rounds), contenders):
            samples[contender].append(load(servers[contender][1], folder))
    medians = {c: np.median(figures, axis=0) for c, figures in samples.items()}
    ours = medians[OURS, 0]
    best = [max((medians[name, n] for n in POOL_SIZES), key=lambda m: m[0]) for name in PEERS]
    harness.print_row(
        label,
        *(f"{rate:,.0f}/s, {duration(p99)}" for rate, p99 in (ours, *best, medians[CEILING, 0])),
        against(ours[0] / max(rate for rate, _ in best), target),
        against(min(p99 for _, p99 in best) / ours[1], 1),
    )


async def closed_loop(call, seconds, latencies=None):
    """Calls a second, from callers that each make the next as soon as the last has ended."""

    async def caller():
        count = 0
        while (began := time.perf_counter()) < end:
            await call()
            count += 1
            if latencies is not None:
                latencies.append(time.perf_counter() - began)
        return count

    start = time.perf_counter()
    end = start + seconds
    counts = await asyncio.gather(*[caller() for _ in range(CALLERS)])
    return sum(counts) / (time.perf_counter() - start)


@contextlib.asynccontextmanager
async def warm_batcher(runtime, folder, x):
    model = await asyncio.to_thread(rp.load_saved_model, folder)
    async with runtime.batcher(model.signatures["serving_default"]) as batcher:
        await batcher.warm_up({"x": x})
        yield batcher


async def measure_batcher(label, folder, x, rounds, target):
    async with rp.open_runtime() as runtime, warm_batcher(runtime, folder, x) as batcher:
        calls = {(OURS, 0): batcher.run}
        for name, make in PEERS.items():
            function = make(folder)
            harness.require_agreement(name, function(x), await batcher.run({"x": x}))
            calls |= {(name, threads): in_executor(function, threads) for threads in POOL_SIZES}
        calls = {key: functools.partial(call, {"x": x}) for key, call in calls.items()}
        samples = {key: [] for key in calls}
        for _, key in itertools.product(range(rounds), calls):
            await harness.settle()
            samples[key].append(await closed_loop(calls[key], 0.15))
        lone = await harness.race(calls, rounds=3)
    rates = {key: statistics.median(figures) for key, figures in samples.items()}
    ours = rates.pop((OURS, 0))
    harness.print_row(
        label,
        f"{ours:,.0f}/s",
        *(f"{max(rates[name, n] for n in POOL_SIZES):,.0f}/s" for name in PEERS),
        against(ours / max(rates.values()), target),
        f"{duration(lone.pop((OURS, 0)))} against {duration(min(lone.values()))}",
    )


async def storm_of_timeouts(call, calls=2000):
    async def impatient():
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.005):
                await call()

    await asyncio.gather(*[impatient() for _ in range(calls)])


async def measure_storm(folder, x, rounds):
    """Throughput in the tenth of a second after a storm, as a share of what it was before."""
    async with rp.open_runtime() as runtime, warm_batcher(runtime, folder, x) as batcher:
        peer = in_executor(onnx_runtime(folder), POOL_SIZES[-1])
        for name, function in ((OURS, batcher.run), ("ONNX Runtime", peer)):
            call, figures = functools.partial(function, {"x": x}), []
            for _ in range(rounds):
                before = await closed_loop(call, 0.1)
                await storm_of_timeouts(call)
                figures.append((before, await closed_loop(call, 0.1)))
            before, after = np.median(figures, axis=0)
            harness.print_row(name, f"{before:,.0f}/s", f"{after:,.0f}/s", f"{after / before:.0%}")


async def measure_loading(serving, loading):
    folder, x = serving
    async with rp.open_runtime() as runtime, warm_batcher(runtime, folder, x) as batcher:
        idle = functools.partial(asyncio.sleep, 1)

        async def load_other():
            async with warm_batcher(runtime, *loading):
                pass

        for label, beside in (("nothing", idle), ("the largest loads", load_other)):
            task, latencies, began = asyncio.create_task(beside()), [], time.perf_counter()
            while not task.done():
                await closed_loop(lambda: batcher.run({"x": x}), 0.05, latencies)
            await task
            seconds = time.perf_counter() - began
            quantiles = map(duration, np.quantile(latencies, [0.5, 0.99, 1]))
            rate = f"{len(latencies) / seconds:,.0f}/s"
            harness.print_row(label, duration(seconds), rate, *quantiles)


def main(parts, rounds, scratch):
    print(harness.machine())
    random, cases = np.random.default_rng(1), []
    for label, sizes in MODELS.items():
        export(scratch / label, sizes)
        cases.append((label, scratch / label, np.float32(random.normal(size=(1, sizes[0])))))
    small, _, large = (case[1:] for case in cases)
    if "http" in parts:
        title = f"HTTP, {CALLERS} connections: requests, p99"
        harness.print_header(title, OURS, *PEERS, CEILING, "Lead in requests", "Lead in p99")
        for case in cases:
            measure_http(*case, rounds, target=2)
    if "batcher" in parts:
        harness.print_header(f"{CALLERS} callers", OURS, *PEERS, "Lead", "A lone caller")
        for case in cases:
            asyncio.run(measure_batcher(*case, rounds, target=3))
    if "storm" in parts:
        harness.print_header("2,000 calls time out at once", "Before", "Just after", "Share")
        asyncio.run(measure_storm(*large, rounds))
    if "loading" in parts:
        harness.print_header("Serving the smallest, while", "For", "Calls", "p50", "p99", "Slowest")
        asyncio.run(measure_loading(small, large))


if __name__ == "__main__":
    every_part = ["http", "batcher", "storm", "loading"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=every_part, default=every_part)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--serve", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        name, threads, folder, port = options.serve
        serve(name, int(threads), Path(folder), int(port))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(options.parts, options.rounds, Path(scratch))
