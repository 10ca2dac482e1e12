"""A first look: NumPy code on a thread and in another process, a gradient, and a cancel."""

import asyncio
import time

import numpy as np

import repertory as rp


@rp.function
def loss(w, x, y):
    return np.mean((np.tanh(x @ w) - y) ** 2)


@rp.function
def descend(w, x, y):
    return w - 0.5 * rp.grad(loss)(w, x, y)


@rp.function
def endless(x):
    return rp.while_loop(lambda x: x < 2, lambda x: np.sin(x) + 0.5, x)


async def main():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(64, 8))
    y = np.tanh(x @ rng.normal(size=8))
    w = np.zeros(8)

    async with rp.open_runtime(workers=1) as runtime:
        print(f"Loss at the start: {await runtime.run(loss, w, x, y):.5f}")

        began = time.perf_counter()
        for _ in range(5_000):
            w = await runtime.run(descend, w, x, y)
        print(f"5,000 awaited gradient steps took {time.perf_counter() - began:.2f} s")

        remote = await runtime.run(loss, w, x, y, target="/job:worker/task:0")
        print(f"Loss now, computed in a worker process: {remote:.5f}")

        try:
            async with asyncio.timeout(0.2):
                await runtime.run(endless, np.float64(0))
        except TimeoutError:
            await asyncio.sleep(0.05)
            left = runtime.statistics().calls_in_flight
            print(f"An endless loop timed out, and {left} calls are still running")


if __name__ == "__main__":
    asyncio.run(main())
