"""One SGD step of the digits MLP at batch 64, against tf.function and jax.jit, all awaited.

Each contender keeps its weights where it likes; a batch goes in and the loss comes out as NumPy.
Also larger models against jax.jit, and how the time to trace and optimise grows with size.
"""

import argparse
import functools
import os
import statistics
import time

import numpy as np

import repertory as rp
from benchmarks import harness, workloads
from benchmarks.harness import against, duration
from benchmarks.learners import LEARNERS, adam
from repertory.graph.instantiate import instantiate
from repertory.graph.linking import link
from repertory.graph.passes import specialize

MAX_GROWTH = 12
SIZES = (64, 128, 10)
RATE = 0.05
TARGETS = {"tf.function": 2, "tf.function, XLA": 2, "jax.jit": 1}
WEIGHTS = [array for layer in workloads.mlp_weights(SIZES) for array in layer]


def cross_entropy(xp, weights, x, labels):
    w1, b1, w2, b2 = weights
    logits = xp.maximum(x @ w1 + b1, 0) @ w2 + b2
    logits = logits - xp.max(logits, axis=1, keepdims=True)
    log_probabilities = logits - xp.log(xp.sum(xp.exp(logits), axis=1, keepdims=True))
    return -xp.mean(xp.sum(labels * log_probabilities, axis=1))


def our_step():
    variables = [rp.Variable(array) for array in WEIGHTS]
    loss_and_gradients = rp.value_and_grad(lambda *args: cross_entropy(np, *args))

    @rp.function
    def step(x, labels):
        loss, gradients = loss_and_gradients([v.read() for v in variables], x, labels)
        for variable, gradient in zip(variables, gradients, strict=True):
            variable.assign_add(-RATE * gradient)
        return loss

    return step


def jax_step():
    import jax

    weights = [jax.numpy.array(array) for array in WEIGHTS]

    @functools.partial(jax.jit, donate_argnums=0)
    def update(weights, x, labels):
        loss, gradients = jax.value_and_grad(cross_entropy, 1)(jax.numpy, weights, x, labels)
        return loss, [w - RATE * g for w, g in zip(weights, gradients, strict=True)]

    def step(x, labels):
        loss, weights[:] = update(weights, x, labels)
        return np.asarray(loss)

    return step


def tensorflow_step(xla):
    import tensorflow as tf

    variables = [tf.Variable(array) for array in WEIGHTS]

    @tf.function(jit_compile=xla, autograph=False)
    def update(x, labels):
        w1, b1, w2, b2 = variables
        with tf.GradientTape() as tape:
            logits = tf.nn.relu(x @ w1 + b1) @ w2 + b2
            loss = tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(labels, logits))
        for variable, gradient in zip(variables, tape.gradient(loss, variables), strict=True):
            variable.assign_sub(RATE * gradient)
        return loss

    return lambda x, labels: update(x, labels).numpy()


def our_adam_step(loss, weights):
    slots = [[rp.Variable(array) for array in (w, 0 * w, 0 * w)] for w in weights]

    def repeat(count, step, state):
        return rp.while_loop(lambda s: s[0] < count, lambda s: (s[0] + 1, step(*s)), (0, state))[1]

    @rp.function
    def step(*batch):
        function = functools.partial(loss, np, repeat)
        value, gradients = rp.value_and_grad(function)([slot[0] for slot in slots], *batch)
        for slot, gradient in zip(slots, gradients, strict=True):
            updated = adam(np, *(variable.read() for variable in slot), gradient)
            for variable, array in zip(slot, updated, strict=True):
                variable.assign(array)
        return value

    return step


def jax_adam_step(loss, weights):
    import jax

    slots = [[jax.numpy.array(array) for array in (w, 0 * w, 0 * w)] for w in weights]
    function = functools.partial(loss, jax.numpy, functools.partial(jax.lax.fori_loop, 0))

    @functools.partial(jax.jit, donate_argnums=0)
    def update(slots, batch):
        value, gradients = jax.value_and_grad(function)([slot[0] for slot in slots], *batch)
        pairs = zip(slots, gradients, strict=True)
        return value, [list(adam(jax.numpy, *slot, gradient)) for slot, gradient in pairs]

    def step(*batch):
        value, slots[:] = update(slots, batch)
        return np.asarray(value)

    return step


async def measure_larger():
    harness.print_header("Adam step, asyncio", "Ours", "jax.jit", "Lead")
    async with rp.open_runtime() as runtime:
        for name, (loss, weights, batch) in LEARNERS.items():
            step, peer = our_adam_step(loss, weights), jax_adam_step(loss, weights)
            with rp.run_options(compile_first=True):
                losses = [await runtime.run(step, *batch) for _ in range(5)]
            harness.require_agreement(name, [peer(*batch) for _ in range(5)], losses)
            contenders = {
                "ours": functools.partial(runtime.run, step, *batch),
                "jax": harness.through_threads("asyncio", peer, *batch),
            }
            ours, theirs = (await harness.race(contenders)).values()
            harness.print_row(name, duration(ours), duration(theirs), against(theirs / ours, None))


def chain(links):
    def function(x):
        y = x
        for number in range(links):
            y = np.tanh(y * x + (number + 0.5)) - y
        return y.sum()

    return function


def prepare(transform, links):
    """From Python code to the optimised graph that the compiler is given."""
    concrete, _ = transform(chain(links)).resolve((workloads.floats(8),), {})
    graph = link(instantiate(concrete.library, concrete.ref), concrete.library)
    return specialize(graph, graph.input_specs, lower=True)


def measure_scaling():
    """A round handles as many nodes of each size, so both pay for their garbage collections.

    The nodes counted are those of the function itself, not of its gradient.
    """
    harness.print_header("Traced and optimised", "1,000 nodes", "10,000 nodes", "Growth")
    links = round(1000 / (len(prepare(rp.function, 100).nodes) / 100))  # For 1,000 nodes.
    for name, transform, rounds in (("A function", rp.function, 7), ("Its gradient", rp.grad, 3)):
        samples = {1: [], 10: []}
        for scale in [1, 10] * rounds:
            began = time.perf_counter()
            for _ in range(10 // scale):
                prepare(transform, scale * links)
            samples[scale].append((time.perf_counter() - began) / (10 // scale))
        small, large = map(statistics.median, samples.values())
        verdict = "" if large / small <= MAX_GROWTH else ", MISSED"
        growth = f"{large / small:.1f}x (target at most {MAX_GROWTH}x{verdict})"
        harness.print_row(name, duration(small), duration(large), growth)


async def measure(loop):
    x = workloads.floats(64, SIZES[0])
    labels = np.eye(SIZES[-1], dtype=np.float32)[np.arange(64) % SIZES[-1]]
    peers = dict(
        zip(TARGETS, [tensorflow_step(False), tensorflow_step(True), jax_step()], strict=True)
    )
    async with rp.open_runtime() as runtime:
        step = our_step()
        with rp.run_options(compile_first=True):
            losses = [await runtime.run(step, x, labels) for _ in range(5)]
        contenders = {"ours": lambda: runtime.run(step, x, labels)}
        for name, peer in peers.items():
            harness.require_agreement(name, [peer(x, labels) for _ in range(5)], losses)
            contenders[name] = harness.through_threads(loop, peer, x, labels)
        times = await harness.race(contenders, rounds=11)
    leads = [
        f"{duration(times[name])}, {against(times[name] / times['ours'], target)}"
        for name, target in TARGETS.items()
    ]
    harness.print_row(loop, duration(times["ours"]), *leads)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", choices=["scaling", "step", "larger"])
    only = parser.parse_args().only
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    print(harness.machine())
    if only in (None, "scaling"):
        measure_scaling()
    if only in (None, "step"):
        harness.print_header("Loop", "Ours", *TARGETS)
        for loop in harness.LOOPS:
            harness.run_on(loop, measure, loop)
    if only in (None, "larger"):
        harness.run_on("asyncio", measure_larger)


if __name__ == "__main__":
    main()
