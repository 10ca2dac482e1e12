"""Large arrays take other ways through a first call: by blocks of rows, and on shrunken samples."""

import tracemalloc

import numpy as np
import pytest

import repertory as rp
from tests.tracer.comparing import assert_same, check, refused
from tests.tracer.test_expressions import short

_rng = np.random.default_rng(0)
SIDE = 601
VALUES = {
    "a": _rng.normal(size=(SIDE, SIDE)),
    "f": np.asfortranarray(_rng.uniform(size=(SIDE, SIDE)).astype(np.float32)),
    "i": _rng.integers(-SIDE, SIDE, (SIDE, SIDE)),
    "t": np.sort(_rng.normal(size=SIDE)),
}


def as_function(expression):
    return eval(f"lambda a, f, i, t: ({expression})", {"np": np})


def peak_of(function, *args):
    tracemalloc.start()
    try:
        return function(*args), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "expression",
    [
        "np.interp(a, t, t * t)",
        "np.insert(a, [3, 0], t[:2], 1)",
        "np.delete(a.ravel(), -5)",
        "np.pad(a.ravel(), (2, 5), 'wrap')",
        "np.trunc(a)",
        "np.repeat(a, 2, 1)",
        "a[i, i.T]",
        "np.linalg.norm(a), i.mean(0), (a > 0).sum(), np.nanmax(a, 0), f.sum(dtype=float)",
        "np.linalg.multi_dot([a, a, t])",
        "np.bitwise_xor.reduce(i, None)",
        "np.argsort(a)",
    ],
    ids=short,
)
def test_a_first_call_takes_no_more_memory_than_numpy(run, expression):
    function = as_function(expression)
    run(rp.function(function), *[x[..., :9][:9] % 3 for x in VALUES.values()])  # For imports.
    expected, numpys = peak_of(function, *VALUES.values())
    found, ours = peak_of(run, rp.function(function), *VALUES.values())
    assert_same(found, expected)
    assert ours < numpys + 2 * 10**6


@pytest.mark.parametrize(
    "expression",
    [
        "(h := np.exp(-a * a) * t + t[:, None]), (h > 0).all(), (h * f).mean(), abs(h).argmax(1)",
        "a[i, i.T] * 2 + t[i], a[:, i[0]] * a.sum(1, keepdims=True) + np.cumsum(f * f, 1)",
        "(f * f).sum(0), (f + 1).min(), ((i % 3 + 1) ** 2).prod(0), (i * i).max(0, keepdims=True)",
        "np.stack([a + 1, a * a], -1).sum(2), np.hstack([a - 1, np.hypot(a, f)]).max(1)",
        "(a * a + 1)[i[0]] * (a - a.mean()) / a.std()",
        "np.partition(a, 300)[:, 300], np.digitize(a, t), np.unique(i, return_counts=True)",
        "np.packbits(i > 0), np.histogram(a, t), np.isin(i, i[0, :20]), np.nanmedian(a[:, :40], 0)",
    ],
    ids=short,
)
def test_results_are_numpys(run, expression):
    check(run, as_function(expression), *VALUES.values())


def test_an_error_in_a_block_gives_its_place_in_the_whole(run):
    places = np.zeros((SIDE, SIDE), int)
    places[500, 7] = SIDE
    with refused("[500, 7]", "test_large_inputs.py"):
        run(rp.function(lambda t, i: t[i] * 2 + t[i // 2]), VALUES["t"], places)


def test_a_long_table_of_knots(run):
    knots = np.linspace(0, 1, 100)
    for x in (np.linspace(-1, 2, 70_000), _rng.uniform(size=70_000)):
        check(run, np.interp, x, knots, knots**2, compiled=True)
        slopes = run(rp.grad(lambda x: np.interp(x, knots, 3 * knots).sum()), x)
        assert_same(slopes, 3.0 * ((x >= 0) & (x < 1)))
