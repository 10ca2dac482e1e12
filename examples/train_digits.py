"""Trains a small network on scikit-learn's handwritten digits, then shows each way to cancel.

One device prepares batches while another trains. Run it with `python examples/train_digits.py`.
"""

import asyncio
import contextlib

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import repertory as rp

STEPS, BATCH_SIZE, RATE = 1000, 64, 0.3

pixels, digits = load_digits(return_X_y=True)
train_x, test_x, train_y, test_y = train_test_split(
    (pixels / 16).astype(np.float32), digits, random_state=0
)
train_x, train_y = rp.constant(train_x), rp.constant(train_y)

rng = np.random.default_rng(0)
shapes = {"w1": (64, 128), "b1": (128,), "w2": (128, 10), "b2": (10,)}
weights = {
    name: rp.Variable(0.1 * rng.standard_normal(shape, np.float32))
    for name, shape in shapes.items()
}


def scores(params, x):
    hidden = np.maximum(x @ params["w1"] + params["b1"], 0)
    return hidden @ params["w2"] + params["b2"]


def cross_entropy(params, x, y):
    logits = scores(params, x)
    logits = logits - logits.max(axis=1, keepdims=True)
    return np.mean(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(y)), y])


@rp.function
def noisy_batch(key):
    row_key, noise_key = rp.random.split(key)
    rows = rp.random.integers(row_key, 0, len(train_x), BATCH_SIZE)
    noise = rp.random.normal(noise_key, (BATCH_SIZE, 64), dtype=np.float32)
    return train_x[rows] + 0.1 * noise, train_y[rows]


@rp.function
def train_step(x, y):
    loss, gradients = rp.value_and_grad(cross_entropy)(weights, x, y)
    for name, variable in weights.items():
        variable.assign_sub(RATE * gradients[name])
    return loss


@rp.function
def accuracy(x, y):
    params = {name: variable.read() for name, variable in weights.items()}
    return np.mean(scores(params, x).argmax(axis=1) == y)


@rp.function
def train_forever(x, y):
    return rp.while_loop(lambda loss: loss >= 0, lambda loss: train_step(x, y), np.float32(1))


async def train(runtime):
    keys = rp.random.split(rp.random.key(0), STEPS)
    async with runtime.prefetch(noisy_batch, keys, target="/cpu:1") as batches:
        for step in range(STEPS):
            loss = await runtime.run(train_step, *await batches.get(), target="/cpu:0")
            if step % 200 == 0:
                print(f"step {step:4}: loss {loss:.3f}")
    print(f"test accuracy: {await runtime.run(accuracy, test_x, test_y):.1%}")


async def cancel_in_every_way(runtime):
    batch = train_x[:BATCH_SIZE], train_y[:BATCH_SIZE]
    before = await runtime.read(weights)

    # A timeout. Under trio, this is `with trio.move_on_after(0.1):`.
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(0.1):
            await runtime.run(train_forever, *batch)
    print("cancelled by a timeout")

    # The task that awaits the call.
    task = asyncio.create_task(runtime.run(train_forever, *batch))
    await asyncio.sleep(0.1)
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task
    print("cancelled with its task")

    # The call itself.
    call = await runtime.start(train_forever, *batch)
    await asyncio.sleep(0.1)
    call.cancel()
    with contextlib.suppress(rp.errors.CancelledError):
        await call
    print("cancelled by call.cancel()")

    # A manager, which any number of calls can share, and any thread can cancel.
    manager = rp.CancellationManager()
    asyncio.get_running_loop().call_later(0.1, manager.start_cancel)
    with contextlib.suppress(rp.errors.CancelledError):
        await runtime.run(train_forever, *batch, cancellation_manager=manager)
    print("cancelled by a manager")

    after = await runtime.read(weights)
    print("weights untouched:", all(np.array_equal(before[name], after[name]) for name in weights))


async def main():
    async with rp.open_runtime(cpus=2) as runtime:
        await train(runtime)
        await cancel_in_every_way(runtime)


if __name__ == "__main__":
    asyncio.run(main())
