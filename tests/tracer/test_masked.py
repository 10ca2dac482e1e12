"""Assignments through a mask, of what was read through one."""

import numpy as np
import pytest

import repertory as rp
from tests.tracer.comparing import assert_same, check

X = np.array([[-2.0, 0.0, 3.0], [np.inf, 0.5, -1.0]])


def same_mask(x):
    z = x.copy()
    z[z < 0] = np.exp(z[z < 0]) - x[z < 0].mean()
    z[x > 1] *= 0.1
    return z


def other_mask(x):
    z = x.copy()
    z[x < 0] = 2 * x[x > 1]
    return z


def one_value_for_all(x):
    z = x.copy()
    z[x < 0] = x[x < 0] + x[x == 3]
    return z


def source_changed_meanwhile(x):
    z, mask = x.copy(), x < 0
    chosen = z[mask]
    z += 1
    chosen *= 2
    z[mask] = chosen + z[mask]
    return z


def mask_changed_meanwhile(x):
    z, mask = x.copy(), x < 0
    chosen = z[mask]
    mask[...] = x > 1
    z[mask] = chosen
    return z


def reordered(x):
    z = x.copy()
    z[x < 0] = x[x < 0][::-1] * 2
    return z


def integers_and_nothing_chosen(x):
    n = np.clip(x, -9, 9).astype(int)
    n[n > 0] = 2 ** n[n > 0]
    n[n > 999] = 2 ** n[n > 999]
    n[n < 0] += 1
    return n


@pytest.mark.parametrize(
    "function",
    [
        same_mask,
        other_mask,
        one_value_for_all,
        source_changed_meanwhile,
        mask_changed_meanwhile,
        reordered,
        integers_and_nothing_chosen,
    ],
)
def test_the_result_is_numpys(run, function):
    check(run, function, X)
    check(run, function, X.ravel())


def test_one_mask_needs_no_scatter():
    def function(x):
        z = x.copy()
        z[x < 0] = np.exp(x[x < 0]) - 1
        return z

    concrete, _ = rp.function(function).resolve((X,), {})
    assert not {node.op for f in concrete.library for node in f.nodes} & {
        "Where",
        "TensorScatterUpdate",
    }


@pytest.mark.parametrize("x", [np.array([-1.0, 0.0, 4.0]), np.array([0.0, -1.0, -4.0])])
def test_what_is_not_chosen_puts_no_nan_in_a_gradient(run, x):
    def total(x, scale):
        z = x.copy()
        z[x > 0] = scale * np.sqrt(x[x > 0])
        return z.sum()

    expected = np.where(x > 0, 0.75, 1), np.sqrt(x[x > 0]).sum()
    assert_same(run(rp.grad(total, (0, 1)), x, np.array(3.0)), expected)
