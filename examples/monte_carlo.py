"""Prices an Asian call option by simulation, spread over worker processes.

Each chunk has its own random key, so the answer is the same however many workers there are.
"""

import asyncio

import numpy as np

import repertory as rp

SPOT, STRIKE, INTEREST, VOLATILITY = 100.0, 100.0, 0.05, 0.2
CHUNKS, PATHS, STEPS = 32, 4000, 52


@rp.function
def mean_payoff(key):
    drift = (INTEREST - VOLATILITY**2 / 2) / STEPS
    shocks = rp.random.normal(key, (PATHS, STEPS)) * VOLATILITY / STEPS**0.5
    prices = SPOT * np.exp(np.cumsum(drift + shocks, axis=1))
    return np.exp(-INTEREST) * np.maximum(prices.mean(axis=1) - STRIKE, 0).mean()


async def main():
    keys = rp.random.split(rp.random.key(0), CHUNKS)
    async with rp.open_runtime(workers=2) as runtime:
        means = await runtime.map(mean_payoff, keys, target=runtime.pool("/job:worker"))
    print(f"price {np.mean(means):.3f} ± {np.std(means, ddof=1) / CHUNKS**0.5:.3f}")


if __name__ == "__main__":
    asyncio.run(main())
