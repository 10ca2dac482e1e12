"""Complex numbers and halves."""

import numpy as np
import pytest

from repertory.executors.native.target import find_target
from repertory.graph.value import ops
from tests.native.compiling import assert_same, check, on_each_cpu, run
from tests.native.test_loops import repeat
from tests.native.test_regions import applying, floats

on_each_complex = pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
with_halves = pytest.mark.skipif(not find_target().converts_halves, reason="halves stay in NumPy")


def numbers(dtype, *shape):
    return floats(*shape, 2, dtype=np.finfo(dtype).dtype).view(dtype)[..., 0]


def parts(z):
    return np.asarray(z)[..., None].view(z.real.dtype)


@on_each_cpu
@on_each_complex
def test_complex_arithmetic(dtype, cpu):
    def function(z, w):
        size = ops.ComplexAbs(z, Tout=np.finfo(dtype).dtype)
        results = [*applying("AddV2 Sub Mul RealDiv", z, w), *applying("Neg Conj Exp", z)]
        results += [ops.SelectV2(ops.Less(size, 1), z, 1j), ops.Cast(size, DstT=z.dtype)]
        results += [ops.Cast(z, DstT=np.dtype(name)) for name in ("c8", "c16", "f4", "bool")]
        return [
            *results,
            ops.Mean(z, 0),
            ops.Mean(z, 1),
            ops.Cumsum(z, 0),
            ops.Transpose(z, [1, 0]) * 2,
        ]

    tolerance = 8 * np.finfo(dtype).eps
    check(function, *numbers(dtype, 2, 9, 701), cpu=cpu, rtol=tolerance, atol=tolerance)


@on_each_complex
def test_complex_special_values(dtype):
    values = np.array([0, -0.0, 1, -2, 2.0**100, np.inf, -np.inf, np.nan], np.finfo(dtype).dtype)
    z, w = np.stack(np.meshgrid(*[values] * 4), -1).reshape(-1, 4).view(dtype).T.copy()

    def function(z, w):
        return *applying("RealDiv Equal", z, w), ops.ComplexAbs(z, Tout=values.dtype)

    quotients, *_ = run(check(function, z, w, rtol=1e-6), z, w)
    with np.errstate(all="ignore"):
        assert_same([parts(quotients)], [parts(z / w)], rtol=1e-6)
        assert_same([parts(run(check(ops.Exp, z, rtol=1e-6), z)[0])], [parts(np.exp(z))], rtol=1e-6)


def test_a_loop_over_complex_numbers():
    c = numbers(np.complex128, 37) / 9
    check(lambda c: repeat(20, lambda i, z, c: [z * z + c, c], c, c), c, rtol=1e-12)


@with_halves
def test_halves_round_after_each_op():
    def function(x, y):
        results = [x * y + x, *applying("RealDiv Maximum FloorMod Less", x, y), ops.Sqrt(x)]
        results += [ops.Cast(x, DstT=np.dtype("f8")), ops.Max(ops.Reshape(y, [-1, 4]), 1)]
        return [*results, ops.Cast(ops.Cast(x, DstT=np.dtype("f4")) * 1.001, DstT=x.dtype)]

    every = np.arange(2**16).astype(np.uint16).view(np.float16)
    check(function, every, np.random.default_rng(0).permutation(every))


@with_halves
def test_sums_of_halves_are_wider_inside():
    check(lambda x: ops.Sum(x * 2, 0), np.ones(5000, np.float16))
