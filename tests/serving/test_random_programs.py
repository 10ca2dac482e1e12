"""Random chains of array operations, along any axis: whatever is accepted must be right."""

import random

import numpy as np
import pytest

import repertory as rp
from repertory.runtime.batching.arguments import cut
from repertory.runtime.batching.forms import Forms

SHARED = rp.Variable(0.5)
STEPS = {
    "sum": lambda x, a, b: x + x.sum(a, keepdims=True),
    "max": lambda x, a, b: x.max(a)[..., None] * [1, 2],
    "swap": lambda x, a, b: x.swapaxes(a, b),
    "flip": lambda x, a, b: np.flip(x, a),
    "roll": lambda x, a, b: np.roll(x, 1, a),
    "scan": lambda x, a, b: np.cumsum(x, a),
    "sort": lambda x, a, b: np.sort(x, a),
    "join": lambda x, a, b: np.concatenate([x, np.sin(x)], a),
    "stack": lambda x, a, b: np.stack([x, np.ones(x.shape)], a).sum(b),
    "repeat": lambda x, a, b: np.repeat(x, 2, a),
    "first": lambda x, a, b: x - np.take(x, [0], a),
    "ramp": lambda x, a, b: x + np.indices(x.shape)[a],
    "count": lambda x, a, b: x * x.shape[a],
    "pad": lambda x, a, b: np.pad(x, [(0, axis == a) for axis in range(3)]),
    "merged": lambda x, a, b: np.cumsum(x.reshape(-1, x.shape[2]), a % 2).reshape(x.shape),
    "ravel": lambda x, a, b: x.reshape(len(x), -1, 1),
    "refold": lambda x, a, b: x.swapaxes(a, b).reshape(x.shape),
    "gram": lambda x, a, b: np.tanh(x @ x.swapaxes(1, 2)),
    "weights": lambda x, a, b: x @ np.cos(np.arange(x.shape[2] * 2.0)).reshape(-1, 2),
    "einsum": lambda x, a, b: np.einsum(f"ijk,ijk->{'ijk'[a]}", x, x)[:, None, None] / 9,
    "pick": lambda x, a, b: np.take_along_axis(x, x.argmax(a, keepdims=True), a),
    "copies": lambda x, a, b: x * np.broadcast_to(SHARED.read(), x.shape).sum(a, keepdims=True),
    "spread": lambda x, a, b: x + np.cumsum(np.broadcast_to(SHARED.read(), x.shape), a),
    "flipped back": lambda x, a, b: np.tanh(x.swapaxes(a, b)).swapaxes(a, b),
}
COUNTS = [1, 2, 1]


def verdict(seed):
    chance = random.Random(seed)
    steps = [
        (chance.choice(list(STEPS)), chance.choice([0, 1, 1, 2, 2]), chance.choice([0, 1, 2, 2]))
        for _ in range(chance.randint(1, 4))
    ]

    def program(x):
        for name, a, b in steps:
            x = STEPS[name](x, a, b)
        return x

    # Sizes that are also batch sizes give the analysis every chance to confuse two axes.
    x = np.random.default_rng(seed).normal(
        size=(4, chance.choice([1, 2, 4]), chance.choice([2, 4]))
    )
    alone = [program(part) for part in np.split(x, np.cumsum(COUNTS)[:-1])]
    try:
        form, _ = Forms(rp.function(program), 4, is_trusted=False).admit((x[:1],), {})
    except rp.errors.InvalidArgumentError as error:
        assert "Cannot batch" in str(error), steps
        return steps, str(error)
    for got, wanted in zip(cut([program(x)], form.prove([x], [4]), COUNTS), alone, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-9, err_msg=str(steps), strict=True)
    return steps, ""


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 400), marks=pytest.mark.slow)])
def test_an_accepted_program_gives_each_row_its_own_result(seeds):
    refusals = [verdict(seed)[1] for seed in seeds]
    assert 0.2 < refusals.count("") / len(refusals) < 0.8
