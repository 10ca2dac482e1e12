import numpy as np
import pytest

import repertory as rp
from repertory.tracer import random
from tests.tracer.comparing import assert_same, refused

KEY = random.key(5)
N = 20_000


def draws(seed, p):
    a, b, c = random.split(random.fold_in(random.key(seed), seed + 1), 3)
    return (
        random.uniform(a, (2, 3), np.float32, low=-1, high=p[0]),
        random.normal(b, 3, scale=p),
        random.normal(seed),
        random.truncated_normal(c, 4),
        random.exponential(a, 2),
        random.bernoulli(b, p),
        random.integers(c, seed + 9, shape=5, dtype=np.int16),
        random.permutation(a, p),
        random.categorical(b, np.log(p), 4),
        random.choice(c, p, (2, 2), p=p),
        random.choice(c, 9, 4, replace=False),
    )


def test_a_key_gives_the_same_numbers_everywhere(run):
    p, function = np.array([0.2, 0.3, 0.5]), rp.function(draws)
    for seed in (np.int64(1), np.int64(2), 1):
        assert_same(run(function, seed, p), draws(seed, p))
    with rp.run_options(compile_first=True):
        assert_same(run(function, np.int64(1), p, target="/cpu:1"), draws(1, p))


def test_keys_are_distinct():
    keys = [*random.split(KEY, 50), *(random.fold_in(KEY, i) for i in range(50)), KEY]
    assert len({float(random.uniform(key)) for key in keys}) == len(keys)


@pytest.mark.parametrize(
    ("draw", "mean", "variance"),
    [
        (lambda: random.uniform(KEY, N, low=1, high=3), 2, 1 / 3),
        (lambda: random.normal(KEY, N, np.float32, loc=1, scale=2), 1, 4),
        (lambda: random.truncated_normal(KEY, N), 0, 0.774),
        (lambda: random.exponential(KEY, N, scale=2), 2, 4),
        (lambda: random.bernoulli(KEY, 0.2, N), 0.2, 0.16),
        (lambda: random.integers(KEY, -2, 4, N), 0.5, 35 / 12),
        (lambda: random.categorical(KEY, np.log([2, 6]), N), 0.75, 0.1875),
        (lambda: random.choice(KEY, [0, 5, 1], N, p=[0.25, 0, 0.75]), 0.75, 0.1875),
    ],
)
def test_distributions(draw, mean, variance):
    samples = draw()
    assert samples.mean() == pytest.approx(mean, abs=0.05)
    assert samples.var() == pytest.approx(variance, rel=0.06)


def test_permutations_and_choices_without_replacement_repeat_nothing():
    order = random.permutation(KEY, 50)
    assert sorted(order) == list(range(50)) != list(order)
    assert sorted(random.choice(KEY, 4, 3, replace=False, p=[1, 0, 1, 1])) == [0, 2, 3]


@pytest.mark.parametrize(
    ("draw", "phrase"),
    [
        (lambda: random.key(0.5), "one integer"),
        (lambda: random.normal(random.split(KEY)), "one row"),
        (lambda: random.normal(KEY, -1), "negative"),
        (lambda: random.uniform(KEY, 3, 0.0), "floating-point dtype"),
        (lambda: random.integers(KEY, 300, dtype=np.uint8), "no range"),
        (lambda: random.choice(KEY, 2, 3, replace=False), "without replacement"),
        (lambda: random.choice(KEY, 2, p=[-1, 2]), "negative"),
    ],
)
def test_misuse(draw, phrase):
    with refused(phrase):
        draw()
