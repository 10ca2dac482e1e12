"""Random NumPy programs, with views and writes, give what NumPy gives."""

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import repertory as rp
from tests.tracer.comparing import assert_same, plainly

# Every step is exact on these small whole numbers, so no rounding can tip a comparison.
STATEMENTS = [
    *(f"r = a {operator} b" for operator in ("+", "-", "*", "//", "%", "<", "==", "&", "^", "@")),
    *(f"r = a {operator} n" for operator in ("+", "*", "//", ">=", ">>")),
    *(f"r = np.{name}(a, b)" for name in ("maximum", "minimum", "outer", "dot", "append", "kron")),
    *(f"r = np.{name}(a)" for name in ("abs", "negative", "sign", "square", "floor", "ravel")),
    *(f"r = np.{name}(a)" for name in ("transpose", "copy", "squeeze", "tril", "diag", "diff")),
    *(f"r = np.{name}(a, axis)" for name in ("sum", "max", "min", "any", "argmax", "argmin")),
    *(f"r = np.{name}(a, axis)" for name in ("cumsum", "sort", "flip", "median", "count_nonzero")),
    "r = a.sum(axis, keepdims=True)",
    "r = np.argsort(a, axis, stable=True)",
    "r = np.where(a > n, a, b)",
    "r = np.where(a, n, 2.0)",
    "r = np.clip(a, n, 3)",
    "r = a.astype(b.dtype) if b.dtype.kind != 'u' else a",
    "r = a.reshape(-1, 2)",
    "r = np.concatenate([a, b], axis)",
    "r = np.stack([a, b], -1)",
    "r = np.roll(a, n, axis)",
    "r = np.pad(a, 1)",
    "r = np.repeat(a, 2, axis)",
    "r = np.einsum('...i,...i', a, b)",
    "r = np.array([a, a])",
    "r = a[a > n].sum()",
    "r = a[(b > 0).argmax() % 2]",
    "r = a[..., (b > 0).astype(int)]",
    *["r = a[key]"] * 8,
    *["a[key] = n", "a[key] = b", "a[key] += n", "a[a > n] = 0", "a[b > n] *= 2"] * 2,
    *["a += b", "a -= a[::-1]", "a[(b > 0).argmax() % 2] = n", "np.maximum(a, b, out=a)"] * 2,
]
DTYPES = ["?", "u1", "i1", "i4", "i8", "f4", "f8"]
SHAPES = [(), (1,), (3,), (0, 3), (2, 3), (3, 3), (3, 1), (2, 1, 3), (2, 3, 3)]
_LIMIT = 2**11

small = st.integers(-3, 3)
bound = st.none() | small
entries = st.one_of(
    st.builds(slice, bound, bound, st.sampled_from([None, 2, -1])),
    st.integers(-1, 1),
    st.sampled_from([None, ..., [0, -1], [[1], [0]], [True, False, True]]),
)
steps = st.fixed_dictionaries(
    {
        "statement": st.sampled_from(STATEMENTS),
        "operands": st.tuples(st.integers(0, 5), st.integers(0, 5)),
        "n": small | st.sampled_from([2.0, True]),
        "axis": st.sampled_from([None, 0, 1, -1]),
        "key": st.lists(entries, min_size=1, max_size=3).map(tuple),
    }
)
arguments = st.lists(
    st.tuples(st.sampled_from(DTYPES), st.sampled_from(SHAPES)), min_size=2, max_size=3
)


def as_function(program):
    lines, namespace = ["def function(*args):", "    seen = [x.copy() for x in args]"], {"np": np}
    for step in program:
        first, second = step["operands"]
        lines += [
            f"    r, a, b = None, seen[~({first} % len(seen))], seen[~({second} % len(seen))]",
            f"    n, axis, key = {step['n']}, {step['axis']}, {step['key']}",
            f"    {step['statement']}",
            "    seen += [] if r is None else [r]",
        ]
    exec("\n".join([*lines, "    return seen"]), namespace)
    return namespace["function"]


def is_sound(program, args):
    try:
        results = plainly(as_function(program), *args)
    except (ValueError, TypeError, IndexError, AttributeError, OverflowError):
        return False
    return all(
        x.size < 500 and x.dtype != "f2" and (abs(x * 1.0) < _LIMIT).all()
        for x in map(np.asarray, results)
    )


def check_program(run, specs, drawn):
    rng = np.random.default_rng(len(drawn))
    args = [np.asarray(rng.integers(-3, 4, shape)).astype(dtype) for dtype, shape in specs]
    program = []
    for step in drawn:
        program += [step] if is_sound([*program, step], args) else []
    function = as_function(program)
    try:
        results = run(rp.function(function), *args)
    except rp.errors.InvalidArgumentError as error:
        assert "may or may not share memory" in str(error)
    else:
        assert_same(results, plainly(function, *args))


def examples(count):
    return settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


@examples(30)
@given(arguments, st.lists(steps, min_size=10, max_size=20))
def test_before_compilation(runtime, specs, drawn):
    check_program(runtime.run, specs, drawn)


@pytest.mark.parametrize("count", [4, pytest.param(80, marks=pytest.mark.slow)])
def test_after_compilation(runtime, count):
    @examples(count)
    @given(arguments, st.lists(steps, min_size=10, max_size=20))
    def check(specs, drawn):
        with rp.run_options(compile_first=True):
            check_program(runtime.run, specs, drawn)

    check()
