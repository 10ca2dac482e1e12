"""Random nests of loops, branches, indexing and remote calls, against finite differences."""

import random

import numpy as np
import pytest

import repertory as rp
from tests.gradients.checking import assert_matches_differences

SIZE = 9
GAIN = rp.Variable(np.linspace(0.5, 1, SIZE), "/cpu:0")


def written(h, at, value):
    h = h.copy()
    h[at] = value
    return h


STEPS = [
    lambda h, w, i: np.tanh(h @ w),
    lambda h, w, i: np.sin(h + w[i]),
    lambda h, w, i: h * np.cos(w[:, -i - 1]) + h[i],
    lambda h, w, i: h[::-1] - w[2] * w[3, 4] + h[1],
    lambda h, w, i: written(h, i, np.sin(w[i, i] * h[0])),
    lambda h, w, i: np.sin(h + w[np.stack([i, i, 2 * i])].sum(0)),
    lambda h, w, i: h / (1 + (h * h).max()) * GAIN.read(),
    lambda h, w, i: np.where(h > 0, h, np.sin(h * w[0])),
    lambda h, w, i: w[i],
    lambda h, w, i: h,
]


def random_block(rng, depth):
    """A function of a vector, a matrix and a small integer, that gives a new vector."""
    choice = rng.randrange(5) if depth else None
    if choice is None:
        return rng.choice(STEPS)
    first, second, trips = (
        random_block(rng, depth - 1),
        random_block(rng, rng.randrange(depth)),
        rng.randrange(4),
    )

    def loop(h, w, i):
        def step(state):
            return state[0] + 1, first(state[1], w, state[0])

        limit = trips if choice else i
        return second(rp.while_loop(lambda s: s[0] < limit, step, (np.int64(0), h))[1], w, i)

    def branch(h, w, i):
        return rp.cond(h[trips] > 0.01, first, second, h, w, i)

    def both(h, w, i):
        return second(first(h, w, i), w, i) + h

    def remote(h, w, i):
        return rp.remote_call("/cpu:0", both, h, w, i)

    return [loop, loop, branch, both, both if trips else remote][choice]


async def check(seed, compiled):
    block, rng = random_block(random.Random(seed), 3), np.random.default_rng(seed)
    args, index = (rng.normal(size=SIZE), rng.normal(size=(SIZE, SIZE)) / 2), np.array(2)

    def function(h, w, i=index):
        return block(h, w, i) @ np.arange(SIZE)

    async with rp.open_runtime() as runtime:
        with rp.run_options(compile_first=compiled):
            gradients = await runtime.run(rp.grad(function, (0, 1)), *args, index)
    assert_matches_differences(gradients, function, args)


@pytest.mark.parametrize("seed", range(8))
async def test_as_traced(seed):
    await check(seed, compiled=False)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8, 38))
async def test_compiled(seed):
    await check(seed, compiled=True)
