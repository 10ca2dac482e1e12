"""Convolutions and pools in native code: formats, whole networks, memory and special values."""

import tracemalloc

import numpy as np
import pytest

from repertory.executors.native.dense import winograd
from repertory.graph.value import ops
from tests.dense.random_cases import whole_numbers
from tests.native.compiling import (
    assert_same,
    build,
    check,
    compiled,
    on_each_cpu,
    run,
    specialized,
)

SAME = {"strides": [1, 1, 1, 1], "padding": "SAME"}


def test_channels_may_come_first():
    attrs = {"strides": [1, 1, 2, 1], "padding": "SAME", "data_format": "NCHW"}

    def function(x, filters):
        y = ops.Conv2D(x, filters, **attrs)
        pooled = ops.MaxPool(y, ksize=[1, 1, 2, 2], **attrs)
        return [
            ops.Conv2DBackpropInput(x.shape, filters, y, **attrs),
            ops.Conv2DBackpropFilter(x, filters.shape, y, **attrs),
            ops.MaxPoolGrad(y, pooled, pooled, ksize=[1, 1, 2, 2], **attrs),
        ]

    check(function, whole_numbers(2, 3, 9, 20), whole_numbers(3, 2, 3, 5))


@pytest.mark.parametrize("multiplier", [1, 3])
def test_depthwise_and_its_gradients(multiplier):
    def function(x, filters):
        y = ops.DepthwiseConv2dNative(x, filters, **SAME)
        return [
            y,
            ops.DepthwiseConv2dNativeBackpropInput(x.shape, filters, y, **SAME),
            ops.DepthwiseConv2dNativeBackpropFilter(x, filters.shape, y, **SAME),
        ]

    check(function, whole_numbers(2, 7, 9, 18), whole_numbers(3, 3, 18, multiplier))


@pytest.mark.parametrize("size", [28, 37])
def test_a_residual_network_is_one_call(size):
    def layer(x, *shape):
        y = ops.Conv2D(x, whole_numbers(*shape), **SAME)
        return ops.Relu6(y + whole_numbers(shape[-1]))

    def function(x):
        x = layer(x, 3, 3, 3, 24)
        y = layer(layer(layer(x, 1, 1, 24, 96), 3, 3, 1, 96), 1, 1, 96, 24)
        x = ops.MaxPool(x + y, ksize=[1, 3, 3, 1], strides=[1, 2, 2, 1], padding="SAME")
        return ops.Conv2D(layer(x, 3, 3, 24, 8), whole_numbers(5, 5, 8, 1), **SAME)

    check(function, whole_numbers(2, size, size, 3))


@on_each_cpu
@pytest.mark.parametrize(
    ("shape", "outputs", "padding", "dtype"),
    [
        ((1, 14, 14, 32), 128, "SAME", np.float32),
        ((3, 9, 12, 35), 41, "VALID", np.float32),
        ((2, 2, 31, 48), 32, "SAME", np.float64),
    ],
)
def test_three_by_three_with_many_channels(shape, outputs, padding, dtype, cpu):
    x = whole_numbers(*shape, dtype=dtype)
    filters = whole_numbers(3, 3, shape[-1], outputs, dtype=dtype) + 0.5
    assert winograd._keeps_accuracy(filters)

    def function(x):
        y = ops.Conv2D(x, filters, strides=[1, 1, 1, 1], padding=padding)
        return [y, ops.Conv2DBackpropInput(shape, filters, y, strides=[1] * 4, padding=padding)]

    native, graph = check(function, x, cpu=cpu), specialized(build(function, x))
    x[0, 1, 5, 3] = np.inf
    assert_same(run(native, x), run(graph, x))


def test_three_by_three_is_about_as_accurate_as_numpy():
    rng = np.random.default_rng(0)
    x, filters = rng.random((1, 12, 12, 256), "f4"), rng.standard_normal((3, 3, 256, 64), "f4")
    graph, precise = (
        specialized(build(lambda x: ops.Conv2D(x, filters.astype(x.dtype), **SAME), given))
        for given in (x, x.astype("f8"))
    )
    exact = run(precise, x.astype("f8"))[0]
    ours, numpys = (np.std(run(each, x)[0] - exact) for each in (compiled(graph), graph))
    assert winograd._keeps_accuracy(filters)
    assert ours < 3 * numpys


@pytest.mark.parametrize(
    "mask",
    [
        lambda rng: np.arange(9).reshape(3, 3, 1, 1) < 4,
        lambda rng: (np.arange(9).reshape(3, 3, 1, 1) < 4) | (np.arange(32) > 0),
        lambda rng: (np.arange(9).reshape(3, 3, 1, 1) == 4) * np.eye(32, dtype=bool),
        lambda rng: rng.random((3, 3, 32, 32)) < 0.1,
    ],
    ids=["causal", "one causal output", "diagonal", "pruned"],
)
def test_nothing_leaks_through_a_tap_that_is_zero(mask):
    rng = np.random.default_rng(0)
    filters = rng.random((3, 3, 32, 32), "f4") * mask(rng)
    x = np.exp(8 * rng.standard_normal((1, 8, 8, 32), "f4"))
    check(lambda x: ops.Conv2D(x, filters, **SAME), x, rtol=1e-5)


def test_sums_of_whole_numbers_are_exact():
    rng = np.random.default_rng(0)
    x, filters = (rng.integers(0, 256, s).astype("f4") for s in [(1, 8, 8, 64), (3, 3, 64, 32)])
    check(lambda x: ops.Conv2D(x, filters, **SAME), x)


def test_windows_are_not_copied():
    x, filters = whole_numbers(1, 100, 100, 8), whole_numbers(9, 9, 8, 8)
    native = compiled(specialized(build(lambda x: ops.Conv2D(x, filters, **SAME), x)))
    tracemalloc.start()
    try:
        run(native, x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5 * x.nbytes


def test_nan_reaches_only_the_windows_that_hold_it():
    x = whole_numbers(1, 12, 40, 4)
    x[0, 5, 20, 1] = np.nan
    native = check(lambda x: ops.Conv2D(x, whole_numbers(3, 5, 4, 2), **SAME), x)
    assert np.isnan(run(native, x)[0]).sum() == 3 * 5 * 2


@pytest.mark.parametrize("is_constant", [False, True])
def test_an_infinite_tap_of_a_transposed_filter_meets_no_padding(is_constant):
    filters, dy = whole_numbers(3, 3, 2, 2), np.ones((1, 4, 4, 2), np.float32)
    filters[0, 0, 0, 0] = np.inf

    def function(dy, given):
        return ops.Conv2DBackpropInput([1, 4, 4, 2], filters if is_constant else given, dy, **SAME)

    native = check(function, dy, filters, whole=not is_constant)
    assert np.isfinite(run(native, dy, filters)[0][0, -1, -1]).all()


def test_padding_never_takes_the_gradient_of_a_maximum():
    x, dy = np.full((1, 3, 3, 1), -np.inf, np.float32), np.ones((1, 3, 3, 1), np.float32)
    native = check(lambda x, dy: ops.MaxPoolGrad(x, x, dy, ksize=[1, 3, 3, 1], **SAME), x, dy)
    assert run(native, x, dy)[0].sum() == 9


def test_pooling_channels_stays_with_numpy():
    attrs = {"ksize": [1, 1, 1, 2], "strides": [1, 1, 1, 2], "padding": "VALID"}
    check(lambda x: ops.MaxPool(x, **attrs) + 1, whole_numbers(1, 3, 3, 4), whole=False)
