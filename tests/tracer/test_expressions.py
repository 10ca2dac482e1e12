"""Every function that can be traced, against NumPy."""

import ast
import math
import pathlib
import re

import numpy as np
import pytest

import repertory as rp
from repertory.tracer.rules.table import RULES
from repertory.tracer.rules.ufuncs import SCIPY_WAYS, numpy_ufuncs
from tests.tracer.comparing import assert_same, check, plainly

_rng = np.random.default_rng(0)
_square = _rng.normal(size=(3, 3))
VALUES = {
    "x": _rng.normal(size=(3, 4)).astype(np.float32),
    "d": _rng.normal(size=(3, 4)),
    "p": _rng.uniform(0.5, 2, (3, 4)),
    "c": _rng.normal(size=(2, 3, 4)),
    "v": _rng.normal(size=5),
    "a": _square @ _square.T + np.eye(3),
    "i": _rng.integers(-3, 4, (3, 4), np.int32),
    "j": np.array([3, -1, 0, 2]),
    "u": np.uint8([0, 1, 100, 255]),
    "m": np.array([[1, 0, 1, 1], [0, 0, 1, 0], [1, 1, 0, 1]], bool),
    "h": np.float16([0.5, -1, 2, 3]),
    "z": np.complex64([1 + 2j, -0.5j, 3, -1 - 1j]),
    "g": np.array([0.0, -0.0, np.nan, np.inf, -np.inf, 1.5, -2.5]),
    "k": np.float32([[1, np.nan, 3, np.nan], [4, np.nan, -6, 2], [0, np.nan, 1, 7]]),
    "e": np.zeros((0, 3)),
    "s": np.array(0.7),
    "t": 0.3,
    "n": np.int64(1),
}
_TEXT = (pathlib.Path(__file__).parent / "expressions.txt").read_text()
LINES = [line for line in _TEXT.splitlines() if not line.startswith("#")]


def as_function(expression):
    used = {node.id for node in ast.walk(ast.parse(expression)) if isinstance(node, ast.Name)}
    names = [name for name in VALUES if name in used]
    function = eval(f"lambda {', '.join(names)}: ({expression})", {"np": np, "math": math})
    return function, [VALUES[name] for name in names]


def short(line):
    return line[:30]


@pytest.mark.parametrize("line", LINES, ids=short)
def test_expressions(run, line):
    function, args = as_function(line)
    check(run, function, *args)


@pytest.mark.slow
@pytest.mark.parametrize("line", LINES, ids=short)
def test_expressions_once_compiled(run, line):
    function, args = as_function(line)
    check(run, function, *args, compiled=True)


@pytest.mark.parametrize(
    "expression",
    [
        "d.std() + np.median(d) + np.quantile(d, 0.3) + np.nanmean(d) + np.corrcoef(d)[0, 1]",
        "np.interp(d, [-1, 0, 3], d[0, :3]).sum() + np.gradient(d)[1].max() + np.diff(d).min()",
        "np.linalg.pinv(d).sum() + np.linalg.norm(d, 'nuc') + np.linalg.slogdet(d @ d.T)[1]",
        "abs(np.fft.rfft2(d)).sum() + np.fft.irfft(d).max() + np.convolve(d[0], d[1], 'same')[1]",
        "d[m].var() + d[d.argmax() % 3, n] + np.sort(d[m])[1] + np.bincount(j % 4, d[0], 4)[3]",
        "np.linalg.lstsq(d.T, d[0] ** 2)[0].prod() + np.polyfit(d[0], d.T, 2).sum()",
        "d[: j[3], j[1] :].prod() + np.logaddexp.accumulate(d)[2, 1] + np.delete(d, j[0]).var()",
        "((d + 1j * d**2).view(float) ** 3).sum() + abs((d * 2).view(complex)).sum()",
        "math.exp(d[0, 0]) + float(d.max()) + np.array([d[0], d[1] ** 2]).sum()",
    ],
    ids=short,
)
def test_gradients_agree_with_differences(run, expression):
    function, (d, *others) = as_function(expression)
    steps = np.eye(d.size).reshape(-1, *d.shape) * 1e-6
    slopes = [(function(d + step, *others) - function(d - step, *others)) / 2e-6 for step in steps]
    np.testing.assert_allclose(run(rp.grad(function), d, *others).ravel(), slopes, atol=1e-6)


def _strided(x):
    return np.repeat(x, 2, -1)[..., ::2] if x.ndim else x


def _read_only(x):
    return np.broadcast_to(x, x.shape)


def _big_endian(x):
    return x.astype(x.dtype.newbyteorder(">"))


def _unaligned(x):
    return np.ndarray(x.shape, x.dtype, bytearray(b" " + x.tobytes()), 1)


def _backwards(x):
    return np.flip(np.flip(x).copy()) if x.ndim else x


LAYOUTS = [
    lambda x: np.array(x, order="F"),
    _strided,
    _read_only,
    _big_endian,
    _unaligned,
    _backwards,
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_layout_of_an_argument_changes_nothing(run, layout):
    function, args = as_function(
        "x.reshape(-1), np.tanh(x) @ x.T, c.sum(1), x[:, j], np.sort(c), s + 1, e.sum(0), x, "
        "np.linalg.solve(a, d), x.astype(x.dtype), i // 2, np.fft.rfft(d), np.where(m, x, i)"
    )
    traced, odd = rp.function(function), [layout(x) for x in args]
    assert_same(run(traced, *odd), function(*args))
    with rp.run_options(compile_first=True):
        assert_same(run(traced, *odd), function(*args))


@pytest.mark.skipif(not hasattr(np, "matvec"), reason="NumPy 2.2 added these")
def test_products_with_stacks_of_vectors(run):
    function, args = as_function("np.matvec(c, x[:2]), np.vecmat(z[:3], c)")
    check(run, function, *args)


def test_every_function_with_a_rule_is_tested():
    texts = [path.read_text() for path in pathlib.Path(__file__).parent.glob("*.*")]
    called = set(re.findall(r"\.(\w+)\(", "".join(texts)))
    tested = {rule.apply for rule in RULES.values() if rule.name.split(".")[-1] in called}
    assert not [rule.name for rule in RULES.values() if rule.apply not in tested]


def _hard_numbers(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        return np.array([0, 1, 2, 7, -1, -5, np.iinfo(dtype).min, np.iinfo(dtype).max >> 1]).astype(
            dtype
        )
    reals = np.array([0.0, -0.0, 0.5, -1, 2.5, -3.25, 40, np.inf, -np.inf, np.nan])
    return (reals if dtype.kind == "f" else reals[:6] + 1j * reals[1:7]).astype(dtype)


@pytest.mark.parametrize(
    "names",
    [
        "? ?",
        "f4 f4",
        "i4 i4",
        *(
            pytest.param(names, marks=pytest.mark.slow)
            for names in ("u1 u1", "i1 u1", "i8 i8", "i8 u8", "f2 f2", "f8 f8", "f4 i8", "c8 f4")
        ),
    ],
)
def test_every_ufunc(run, names, request):
    x, y = (_hard_numbers(np.dtype(name)) for name in names.split())

    def apply(ufunc, x, y):
        return ufunc(x) if ufunc.nin == 1 else ufunc(x[:, None], y)

    def works(ufunc):
        try:
            return plainly(apply, ufunc, x, y) is not None
        except (TypeError, ValueError):
            return False

    ufuncs = tuple(filter(works, numpy_ufuncs()))
    is_slow = request.node.get_closest_marker("slow") is not None
    check(run, lambda x, y: {f.__name__: apply(f, x, y) for f in ufuncs}, x, y, compiled=is_slow)


@pytest.mark.extra
def test_scipy(run):
    special, stats = pytest.importorskip("scipy.special"), pytest.importorskip("scipy.stats")
    ufuncs = tuple(getattr(special, name) for name in [*SCIPY_WAYS, "gamma", "j0", "beta"])

    def function(x):
        normal = [stats.norm.cdf(x), stats.norm.sf(x, 1), stats.norm.pdf(x, scale=2)]
        sums = [special.logsumexp(x[:4]), special.softmax(x[:4]), special.log_softmax(x[:4], 0)]
        return {f.__name__: f(*[x] * f.nin) for f in ufuncs}, normal, sums, stats.norm.logpdf(x)

    for dtype in (np.float32, np.float64):
        check(run, function, np.array([0, 0.3, -0.9, 4, 1, -30, np.nan], dtype))
