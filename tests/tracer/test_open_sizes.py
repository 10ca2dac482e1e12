"""Sizes and places that depend on values, at the ends of their ranges."""

import numpy as np
import pytest

import repertory as rp
from tests.tracer.comparing import assert_same, check, plainly, refused

X = np.arange(30.0) - 4


def _assigned(x, n):
    y = x.copy()
    y[:n] = x[None, :1]
    return y


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: np.polyadd(x[:n], np.ones(20)).size,
        lambda x, n: np.polyder(x[:n], 20).size,
        lambda x, n: np.packbits(x[:n] > 0).size,
        lambda x, n: np.linalg.lstsq(x.reshape(-1, 3)[:n], x[:10][:n])[3].size,
        lambda x, n: x[n.astype(np.uint64) :],
        lambda x, n: np.eye(n, 2),
        lambda x, n: np.linspace(0, 1, n),
        lambda x, n: np.average(x[:25], weights=x[:25]) + np.average(x[:n], weights=x[:n][:1]),
        lambda x, n: np.delete(x, n > 0),
        lambda x, n: np.insert(x, [[1, 2]], n),
        _assigned,
    ],
)
def test_the_result_is_numpys_or_both_fail(run, function):
    traced = rp.function(function)
    for n in map(np.array, (1, 6, 25, -2)):
        try:
            expected = plainly(function, X, n)
        except (TypeError, ValueError):
            with refused("test_open_sizes.py"):
                run(traced, X, n)
        else:
            assert_same(run(traced, X, n), expected)


def test_a_long_polynomial_loses_as_many_terms_as_its_order(run):
    check(run, lambda x: np.polyder(x, 40).size, np.zeros(20_000))
