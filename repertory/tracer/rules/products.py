"""Matrix and tensor products."""

from __future__ import annotations

import functools
import math
import operator
import string
from typing import Any

from repertory.tracer.array import TracedArray, cast, fresh, op, perhaps_view_of, traced
from repertory.tracer.rules.shapes import reshaped
from repertory.tracer.rules.table import (
    Like,
    axes_of,
    np,
    op_with_sizes,
    promoted,
    renewed,
    rule,
)

_FEW_TAPS = 8


def _strong(*values: Like) -> list[TracedArray]:
    return promoted(*map(traced, values))


@rule("matmul linalg.matmul")
def matmul(x1: Like, x2: Like, /) -> Any:
    a, b = _strong(x1, x2)
    if not a.ndim or not b.ndim:
        raise ValueError("matmul: an operand has no axes; use * to multiply by a scalar")
    if max(a.ndim, b.ndim) <= 2 and None in a.sizes + b.sizes:
        left, right = a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]
        product = op_with_sizes((left.sizes[0], right.sizes[1]), "MatMul", left, right)
        return product[tuple(slice(None) if x.ndim > 1 else 0 for x in (a, b))]
    left = a if a.ndim > 1 else reshaped(a, (1, *a.shape))
    right = b if b.ndim > 1 else reshaped(b, (*b.shape, 1))
    if left.shape[-1] != right.shape[-2]:
        raise ValueError(f"matmul: shapes {a.shape} and {b.shape} are not aligned")
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    if right.ndim == 2:  # One large product is quicker than a batch of small ones.
        product = op("MatMul", reshaped(left, (math.prod(left.shape[:-1]), len(right))), right)
    else:
        product = op("BatchMatMulV2", left, right)
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()
    return reshaped(product, batch + rows + columns)


@rule("dot")
def dot(a: Like, b: Like, out: Like = None) -> Any:
    a, b = _strong(a, b)
    if not a.ndim or not b.ndim:
        return a * b
    return matmul(a, b) if b.ndim <= 2 else tensordot(a, b, (-1, -2))


@rule("inner")
def inner(a: Like, b: Like, /) -> Any:
    a, b = _strong(a, b)
    return tensordot(a, b, (-1, -1))[()] if a.ndim and b.ndim else a * b


@rule("vdot")
def vdot(a: Like, b: Like, /) -> Any:
    return matmul(np.ravel(traced(a).conj()), np.ravel(b))


@rule("vecdot linalg.vecdot")
def vecdot(x1: Like, x2: Like, /, *, axis: int = -1) -> Any:
    a, b = (np.moveaxis(x, axis, -1) for x in _strong(x1, x2))
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"vecdot: vectors of {a.shape[-1]} and {b.shape[-1]} elements")
    return np.sum(a.conj() * b, -1, a.dtype)


@rule("matvec")
def matvec(x1: Like, x2: Like, /) -> Any:
    return matmul(x1, traced(x2)[..., None])[..., 0]


@rule("vecmat")
def vecmat(x1: Like, x2: Like, /) -> Any:
    return matmul(traced(x1).conj()[..., None, :], x2)[..., 0, :]


@rule("outer linalg.outer")
def outer(a: Like, b: Like, out: Like = None) -> Any:
    return np.ravel(traced(a))[:, None] * np.ravel(traced(b))


@rule("tensordot linalg.tensordot")
def tensordot(a: Like, b: Like, axes: Any = 2) -> Any:
    a, b = _strong(a, b)
    left, right = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    left, right = axes_of(left, a.ndim), axes_of(right, b.ndim)
    summed = [a.shape[axis] for axis in left]
    if summed != [b.shape[axis] for axis in right]:
        raise ValueError(f"shape-mismatch for sum: {a.shape} and {b.shape}")
    a = np.moveaxis(a, left, range(a.ndim - len(left), a.ndim))
    b = np.moveaxis(b, right, range(len(right)))
    rows, columns, depth = a.shape[: a.ndim - len(left)], b.shape[len(right) :], math.prod(summed)
    product = matmul(
        reshaped(a, (math.prod(rows), depth)), reshaped(b, (depth, math.prod(columns)))
    )
    return fresh(reshaped(product, rows + columns))


@rule("kron")
def kron(a: Like, b: Like) -> Any:
    a, b = _strong(a, b)
    left, right = ((1,) * (max(a.ndim, b.ndim) - x.ndim) + x.shape for x in (a, b))
    a = reshaped(a, [n for size in left for n in (size, 1)])
    b = reshaped(b, [n for size in right for n in (1, size)])
    return reshaped(a * b, list(map(operator.mul, left, right)))


@rule("trace")
def trace(
    a: Like, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Like = None
) -> Any:
    return np.sum(np.diagonal(a, offset, axis1, axis2), -1, dtype)


@rule("linalg.trace")
def last_trace(x: Like, /, *, offset: int = 0, dtype: Any = None) -> Any:
    return trace(x, offset, -2, -1, dtype)


@rule("cross linalg.cross")
def cross(
    a: Like, b: Like, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: Any = None
) -> Any:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = _strong(a, b)
    u, v = list(np.moveaxis(a, axisa, 0)), list(np.moveaxis(b, axisb, 0))
    if len(u) == len(v) == 2:
        return fresh(u[0] * v[1] - u[1] * v[0])
    if len(u) != 3 or len(v) != 3:
        raise ValueError("the vectors of a cross product must both have three elements")
    return np.stack([u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2] for i in range(3)], axisc)


@rule("linalg.multi_dot")
def multi_dot(arrays: Any, *, out: Like = None) -> Any:
    """The products are taken in the order that needs the fewest multiplications."""
    factors = [traced(x) for x in arrays]
    if len(factors) < 2 or any(x.ndim != 2 for x in factors[1:-1]):
        raise ValueError("multi_dot takes two or more arrays, and the inner ones are matrices")
    sizes = [math.prod(factors[0].shape[:-1]), *(len(x) for x in factors[1:])]
    sizes.append(math.prod(factors[-1].shape[1:]))

    @functools.cache
    def cheapest(start: int, stop: int) -> tuple[int, int]:
        """The cost of these factors' product, and where it is cut in two."""
        outer = sizes[start] * sizes[stop]
        options = [
            (cheapest(start, cut)[0] + cheapest(cut, stop)[0] + outer * sizes[cut], cut)
            for cut in range(start + 1, stop)
        ]
        return min(options, default=(0, start))

    def product(start: int, stop: int) -> Any:
        cut = cheapest(start, stop)[1]
        return factors[start] if cut == start else dot(product(start, cut), product(cut, stop))

    return product(0, len(factors))


@rule("einsum", keeps_aliases=True)
def einsum(*operands: Any, out: Like = None, dtype: Any = None, optimize: Any = False) -> Any:
    equation, *given = operands if isinstance(operands[0], str) else _with_letters(operands)
    arrays = _strong(*given) if dtype is None else [cast(x, dtype) for x in given]
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    # NumPy checks the equation, on arrays too small to take any time.
    np.einsum(equation, *(np.zeros((1,) * x.ndim) for x in arrays))
    if not arrow:
        once = sorted(label for label in set(inputs) - set(".,") if inputs.count(label) == 1)
        output = "..." * ("..." in inputs) + "".join(once)
    terms = inputs.split(",")
    labels = [_labels(term, x.ndim) for term, x in zip(terms, arrays, strict=True)]
    arrays = _with_labels_broadcast(arrays, labels)
    is_boolean = arrays[0].dtype.kind == "b"
    arrays = [cast(x, np.int64) for x in arrays] if is_boolean else arrays
    result = op("_Einsum", arrays, equation=f"{inputs}->{output}")
    result = result != 0 if is_boolean else result
    if len(given) == 1 and result.ndim and set(inputs) <= set(output):
        return perhaps_view_of(traced(given[0]), result)
    return renewed(result)


def _with_letters(operands: Any) -> list[Any]:
    """Turn `a, [0, 1], b, [1]` into an equation and the arrays."""
    letters = string.ascii_uppercase + string.ascii_lowercase

    def term(numbers: Any) -> str:
        return "".join("..." if n is Ellipsis else letters[n] for n in numbers)

    count = len(operands) // 2
    output = f"->{term(operands[-1])}" if len(operands) % 2 else ""
    return [",".join(map(term, operands[1::2])) + output, *operands[0::2][:count]]


def _labels(term: str, ndim: int) -> str:
    return term.replace("...", "." * (ndim - len(term) + 3))


def _with_labels_broadcast(arrays: list[TracedArray], labels: list[str]) -> list[TracedArray]:
    """In NumPy an axis of size 1 stretches to the size that its label has elsewhere."""
    sizes = {
        label: size
        for x, own in zip(arrays, labels, strict=True)
        for label, size in zip(own, x.shape, strict=True)
        if size != 1 and label != "."
    }
    return [
        np.broadcast_to(
            x, [sizes.get(c, n) if n == 1 else n for c, n in zip(own, x.shape, strict=True)]
        )
        for x, own in zip(arrays, labels, strict=True)
    ]


@rule("convolve")
def convolve(a: Like, v: Like, mode: str = "full") -> Any:
    signal, taps = sorted((np.atleast_1d(x) for x in _strong(a, v)), key=len, reverse=True)
    if signal.ndim != 1 or taps.ndim != 1 or not len(taps):
        raise ValueError("np.convolve takes two 1-d arrays that are not empty")
    long, short = len(signal), len(taps)
    starts = {"full": 0, "same": (short - 1) // 2, "valid": short - 1}
    if mode not in starts:
        raise ValueError(f"mode must be one of 'valid', 'same', or 'full' (got {mode!r})")
    if short <= _FEW_TAPS and signal.dtype.kind in "fc" and mode == "valid":
        terms = (taps[i] * signal[short - 1 - i : long - i] for i in range(short))
        return functools.reduce(np.add, terms)  # These fuse with their neighbours.
    result = op("_Convolve", signal, taps, is_full=mode != "valid")
    return result[starts[mode] : starts[mode] + long] if mode == "same" else result


@rule("correlate")
def correlate(a: Like, v: Like, mode: str = "valid") -> Any:
    a, v = _strong(a, v)
    if len(v) > len(a):
        return convolve(v.conj(), a[::-1], mode)[::-1]
    return convolve(a, v.conj()[::-1], mode)
