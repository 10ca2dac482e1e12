"""The transcendental functions against higher precision, and on special values."""

import math
from fractions import Fraction

import numpy as np
import pytest
from scipy import special

from repertory.graph.value import ops
from tests.native.compiling import (
    assert_same,
    build,
    compiled,
    kinds,
    on_each_cpu,
    run,
    specialized,
)

MAX_ULP = 4
COUNT = 2**15
on_each_float = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def erfc(x):
    """SciPy's loses digits in the tail, and flushes denormals."""
    return np.array([math.erfc(value) for value in x.astype(np.float64)])


def sigmoid(x):
    small = np.exp(-abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


# The reference, and the range that matters most.
FUNCTIONS = {
    "Exp": (np.exp, 750),
    "Expm1": (np.expm1, 750),
    "Log": (np.log, 4),
    "Log1p": (np.log1p, 4),
    "Tanh": (np.tanh, 20),
    "Sigmoid": (sigmoid, 750),
    "Erf": (lambda x: special.erf(x.astype(np.float64)), 6),
    "Erfc": (erfc, 28),
    "Sin": (np.sin, 1e4),
    "Cos": (np.cos, 1e4),
    "Tan": (np.tan, 1e4),
    "Asin": (np.arcsin, 1),
    "Acos": (np.arccos, 1),
    "Atan": (np.arctan, 20),
    "Sinh": (np.sinh, 750),
    "Cosh": (np.cosh, 750),
    "Asinh": (np.arcsinh, 20),
    "Acosh": (np.arccosh, 20),
    "Atanh": (np.arctanh, 1),
    "exp2": (np.exp2, 1100),
    "log2": (np.log2, 4),
    "log10": (np.log10, 4),
}


def specials(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, info.eps, 0.5, 1, 2, 3, 1e10, info.max, np.inf]
    return np.array([*sizes, *(-size for size in map(float, sizes)), np.nan], dtype)


def any_bits(rng, dtype, count):
    return np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)


def samples(dtype, reach, count):
    rng = np.random.default_rng(0)
    spans = [rng.uniform(-span, span, count // 8) for span in (0.4, 1.5, reach / 7, reach)]
    right_angles = np.round(2 ** rng.uniform(0, 42, count // 8)) * (np.pi / 2)
    chosen = np.concatenate([*spans, right_angles, specials(dtype)]).astype(dtype)
    return np.concatenate([chosen, any_bits(rng, dtype, count - len(chosen))])


def ufunc(name, dtype=None):
    return lambda *xs: ops._Ufunc(list(xs), function=name, Tout=(np.dtype(dtype or xs[0].dtype),))[
        0
    ]


def native(name, cpu, *args):
    function = ufunc(name) if name.islower() else getattr(ops, name)
    graph = compiled(specialized(build(function, *args)), cpu)
    assert [kind.endswith("Native") for kind in kinds(graph)] == [True]
    return run(graph, *args)[0]


def ulp_errors(got, exact):
    rounded = exact.astype(got.dtype)
    np.testing.assert_array_equal(np.isnan(got), np.isnan(rounded))
    is_zero = (rounded == 0) & (got == 0)
    np.testing.assert_array_equal(np.signbit(got[is_zero]), np.signbit(rounded[is_zero]))
    spacing = np.spacing(np.minimum(abs(rounded), np.finfo(got.dtype).max / 2))
    return np.where((got == rounded) | np.isnan(got), 0, abs(got - exact) / spacing)


def assert_accurate(name, cpu, reference, *args):
    with np.errstate(all="ignore"):
        got = native(name, cpu, *args)
        errors = ulp_errors(got, reference(*[arg.astype(np.longdouble) for arg in args]))
    worst = errors.argmax()
    assert errors[worst] <= MAX_ULP, f"{name}{[arg[worst] for arg in args]} = {got[worst]}"
    return errors[worst]


@on_each_cpu
@on_each_float
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_within_four_ulp(name, dtype, cpu):
    reference, reach = FUNCTIONS[name]
    assert_accurate(name, cpu, reference, samples(dtype, reach, COUNT))


@on_each_cpu
@on_each_float
def test_exp_is_the_same_in_vectors_of_any_length(dtype, cpu):
    x, lengths = np.linspace(-9, 9, 70, dtype=dtype), [*range(1, 10), 15, 17, 18, 20, 34, 66]
    graph = build(lambda x: [ops.Exp(ops.Slice(x, [0], [n])) for n in lengths], x)
    whole = native("Exp", cpu, x)
    assert_same(run(compiled(specialized(graph), cpu), x), [whole[:n] for n in lengths])


def power_samples(dtype, count):
    rng = np.random.default_rng(1)
    bases = np.concatenate([abs(any_bits(rng, dtype, count)), rng.uniform(0.68, 1.45, count)])
    with np.errstate(all="ignore"):
        reach = 1.1 * math.log(np.finfo(dtype).max)
        exponents = rng.uniform(-reach, reach, 2 * count) / np.log(bases)
        small = rng.integers(-9, 9, (2, count)) / rng.integers(1, 3, (2, count))
        pairs = np.reshape(np.meshgrid(specials(dtype), specials(dtype)), (2, -1))
        return np.concatenate([[bases, exponents], small, pairs], axis=1).astype(dtype)


@on_each_cpu
@on_each_float
def test_power_is_within_four_ulp(dtype, cpu):
    with np.errstate(invalid="ignore"):
        assert_accurate("Pow", cpu, np.power, *power_samples(dtype, COUNT // 4))


@on_each_cpu
@on_each_float
def test_constant_powers_are_within_four_ulp(dtype, cpu):
    x, exponents = samples(dtype, 30, COUNT), [-32, -7, -6.5, -2, -1.5, -0.5, 1.5, 2.5, 5, 12, 31.5]
    graph = specialized(build(lambda x: [ops.Pow(x, dtype(y)) for y in exponents], x))
    with np.errstate(all="ignore"):
        for y, got in zip(exponents, run(compiled(graph, cpu), x), strict=True):
            assert ulp_errors(got, np.power(x.astype(np.longdouble), y)).max() <= MAX_ULP, y


@on_each_cpu
@on_each_float
@pytest.mark.parametrize(("name", "reference"), [("Atan2", np.arctan2), ("hypot", np.hypot)])
def test_functions_of_two_are_within_four_ulp(name, reference, dtype, cpu):
    x = samples(dtype, 10, COUNT)
    pairs = np.reshape(np.meshgrid(specials(dtype), specials(dtype)), (2, -1))
    assert_accurate(name, cpu, reference, *np.concatenate([[x, np.roll(x, 7)], pairs], axis=1))


@on_each_cpu
@on_each_float
def test_whole_logarithms_are_exact(dtype, cpu):
    exponents = np.arange(-30, 31)
    for name, base in ("log2", 2), ("log10", 10):
        powers = np.array([float(Fraction(base) ** n) for n in exponents.tolist()], dtype)
        np.testing.assert_array_equal(native(name, cpu, powers), exponents)
    np.testing.assert_array_equal(native("exp2", cpu, exponents.astype(dtype)), 2.0**exponents)


@on_each_float
def test_powers_that_can_be_exact_are(dtype):
    bases, exponents = np.reshape(np.meshgrid(np.arange(-10, 11), np.arange(8)), (2, -1))
    got = native("Pow", None, bases.astype(dtype), exponents.astype(dtype))
    np.testing.assert_array_equal(got, bases**exponents)


@on_each_float
@pytest.mark.parametrize(
    ("name", "x", "y"),
    [
        ("Exp", [0, -np.inf], [1, 0]),
        ("Log", [1], [0]),
        ("Cos", [0], [1]),
        ("Tanh", [30, -np.inf], [1, -1]),
        ("Sigmoid", [0, 50, -np.inf], [0.5, 1, 0]),
        ("Erf", [10, -np.inf], [1, -1]),
        ("Erfc", [0, -10, np.inf], [1, 2, 0]),
    ],
)
def test_landmarks_are_exact(name, x, y, dtype):
    assert native(name, None, np.array(x, dtype)).tolist() == y
