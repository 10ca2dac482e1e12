"""Ops that combine the elements along some axes into one."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.attrs import AttrDef
from repertory.graph.op import Op, register
from repertory.graph.tensors import (
    BOOL,
    FLOAT64,
    FLOATING,
    INDEX,
    INEXACT,
    INT32,
    INT64,
    INTEGER,
    NUMERIC,
    REAL,
    Array,
    ArrayNamespace,
    DType,
)
from repertory.graph.value import Value, ops
from repertory.kernels.elementwise import accumulator_dtype, cast, conj
from repertory.kernels.layout import index_type, read_axis, shape_of

_REDUCTION = "input: T, reduction_indices: Tidx -> output: T"
_LOGICAL_REDUCTION = "input: bool, reduction_indices: Tidx -> output: bool"
_TIDX = index_type("Tidx")
_WORTH_REARRANGING = 8192  # Elements.
_FEW_COLUMNS = 12
_LONG_LOOP = 512


def reduction_axes(indices: Array, rank: int) -> tuple[int, ...]:
    """Check the axes that a tensor lists, and return them non-negative and in order."""
    listed = indices.ravel().tolist()
    for axis in listed:
        if not -rank <= axis < rank:
            raise InvalidArgumentError(
                f"Invalid reduction dimension {axis} for input with {rank} dimension(s)"
            )
    axes = sorted({axis % rank for axis in listed})
    if len(axes) < len(listed):
        raise InvalidArgumentError(f"Axes {listed} contain a duplicate dimension")
    return tuple(axes)


def reduced_shape(shape: tuple[int, ...], axes: tuple[int, ...], keep_dims: bool) -> list[int]:
    if keep_dims:
        return [1 if axis in axes else size for axis, size in enumerate(shape)]
    return [size for axis, size in enumerate(shape) if axis not in axes]


def _reduce_narrow(combine: Any, x: Array, axes: tuple[int, ...]) -> Array | None:
    """NumPy is slow when its innermost loop is short, so give it a long one. None: no need."""
    if not axes or axes[-1] - axes[0] >= len(axes) or not x.flags.c_contiguous:
        return None
    outer, inner = math.prod(x.shape[: axes[0]]), math.prod(x.shape[axes[-1] + 1 :])
    x = x.reshape(outer, -1, inner)
    count = x.shape[1]
    if inner == 1 and 1 < count <= _FEW_COLUMNS:
        total = combine(x[:, 0], x[:, 1])
        for column in range(2, count):
            combine(total, x[:, column], out=total)
        return total
    abreast = _LONG_LOOP // inner
    if inner == 1 or abreast < 8 or count < 4 * abreast or outer * count < _LONG_LOOP:
        return None
    whole = count - count % abreast
    partial = combine.reduce(x[:, :whole].reshape(outer, -1, abreast * inner), 1, x.dtype)
    rest = np.concatenate([partial.reshape(outer, abreast, inner), x[:, whole:]], axis=1)
    return combine.reduce(rest, 1, x.dtype)


class Reduction(Op):
    keep_dims: bool = False
    static = ("reduction_indices",)
    fresh = True
    combiner: ClassVar[str]
    """The ufunc that combines two elements."""

    def infer(self, x: Value, indices: Value) -> list[int]:
        axes = reduction_axes(indices.constant, len(x.shape))
        return reduced_shape(x.shape, axes, self.keep_dims)

    def simplify(self, x: Value, indices: Value) -> Value | None:
        return x if indices.constant is not None and not indices.constant.size else None

    def kernel(self, xp: ArrayNamespace, x: Array, indices: Array) -> Array:
        return self.reduce(xp, x, reduction_axes(indices, x.ndim))

    def reduce(self, xp: ArrayNamespace, x: Array, axes: tuple[int, ...]) -> Array:
        wide = accumulator_dtype(x.dtype)
        result = getattr(xp, self.combiner).reduce(x, axes, wide, keepdims=self.keep_dims)
        return result.astype(x.dtype, copy=False)

    def prepare(self, context: Any) -> Callable[..., Any]:
        dtype, keep_dims = self.output_dtypes[0], self.keep_dims
        general = super().prepare(context)
        if accumulator_dtype(dtype) != dtype:
            return general
        combine = getattr(np, self.combiner)

        def kernel(x: Array, indices: Array) -> Array:
            if x.size >= _WORTH_REARRANGING:
                axes = reduction_axes(indices, x.ndim)
                if (result := _reduce_narrow(combine, x, axes)) is not None:
                    return result.reshape(reduced_shape(x.shape, axes, keep_dims))
            try:
                return combine.reduce(x, tuple(indices.ravel().tolist()), dtype, None, keep_dims)
            except ValueError:  # Bad axes, or the extreme of nothing.
                return general(x, indices)

        return kernel

    def aligned(self, reduced: Value, x: Value, indices: Value) -> Any:
        """Give something shaped like the result a shape that broadcasts against the input."""
        if self.keep_dims or reduced.shape == ():
            return reduced
        return ops.Reshape(reduced, ops._KeptShape(shape_of(x), indices))


@register("_KeptShape", "shape: int64, axes: Tidx -> kept: int64", Tidx=_TIDX)
class KeptShape(Op):
    """The shape that a reduction with `keep_dims` gives."""

    static = ("shape", "axes")
    differentiable = False

    def kernel(self, xp: ArrayNamespace, shape: Array, axes: Array) -> Array:
        kept = np.array(shape)
        kept[list(reduction_axes(axes, len(shape)))] = 1
        return kept


@register("_AxesLast", "shape: int64, axes: Tidx -> order: int64, inverse: int64, matrix: int64")
class AxesLast(Op):
    """How to transpose and reshape so that each row holds what a reduction combines."""

    static = ("shape", "axes")
    differentiable = False

    def kernel(self, xp: ArrayNamespace, shape: Array, axes: Array) -> list[Array]:
        reduced = list(reduction_axes(axes, len(shape)))
        kept = [axis for axis in range(len(shape)) if axis not in reduced]
        order = np.array(kept + reduced, INT64)
        return [order, order.argsort(), np.array([shape[kept].prod(), shape[reduced].prod()])]


@register("Sum", _REDUCTION, T=NUMERIC, Tidx=_TIDX)
class Sum(Reduction):
    combiner = "add"

    def gradient(self, dy: Value, y: Value, x: Value, indices: Value) -> tuple[Value]:
        return (ops.BroadcastTo(self.aligned(dy, x, indices), shape_of(x)),)


@register("Mean", _REDUCTION, T=NUMERIC, Tidx=_TIDX)
class Mean(Reduction):
    """The mean of integers rounds towards zero."""

    combiner = "add"

    def reduce(self, xp: ArrayNamespace, x: Array, axes: tuple[int, ...]) -> Array:
        count = math.prod([x.shape[axis] for axis in axes])
        if x.dtype in INEXACT:
            total = xp.add.reduce(x, axes, accumulator_dtype(x.dtype), keepdims=self.keep_dims)
            return (total / count).astype(x.dtype, copy=False)
        total = xp.add.reduce(x, axes, np.dtype(f"{x.dtype.kind}8"), keepdims=self.keep_dims)
        count = max(count, 1)
        return ((total - xp.fmod(total, count)) // count).astype(x.dtype)

    def prepare(self, context: Any) -> Callable[..., Any]:
        dtype = self.output_dtypes[0]
        if dtype not in INEXACT or accumulator_dtype(dtype) != dtype:
            return Op.prepare(self, context)
        add_up = super().prepare(context)

        def kernel(x: Array, indices: Array) -> Array:
            total = add_up(x, indices)
            return total / (x.size // (total.size or 1))

        return kernel

    def gradient(self, dy: Value, y: Value, x: Value, indices: Value) -> tuple[Value]:
        total, kept = ops.Prod(shape_of(x), 0), ops.Prod(shape_of(y), 0)
        count = ops.FloorDiv(total, ops.Maximum(kept, 1))
        wide = accumulator_dtype(x.dtype)
        share = cast(cast(dy, wide) / cast(count, wide), x.dtype)
        return (ops.BroadcastTo(self.aligned(share, x, indices), shape_of(x)),)


@register("Prod", _REDUCTION, T=NUMERIC, Tidx=_TIDX)
class Prod(Reduction):
    combiner = "multiply"

    def gradient(self, dy: Value, y: Value, x: Value, indices: Value) -> tuple[Value]:
        # y / x would fail at zeros, so multiply what comes before by what comes after.
        order, inverse, matrix = ops._AxesLast(shape_of(x), indices)
        moved = ops.Transpose(x, order)
        rows = ops.Reshape(moved, matrix)
        before = ops.Cumprod(rows, 1, exclusive=True)
        after = ops.Cumprod(rows, 1, exclusive=True, reverse=True)
        others = ops.Transpose(ops.Reshape(before * after, shape_of(moved)), inverse)
        return (self.aligned(dy, x, indices) * conj(others),)


def extremes_of(dtype: DType) -> tuple[Any, Any]:
    """The least and the greatest value of a dtype."""
    if dtype in INTEGER:
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype == BOOL else (-math.inf, math.inf)


class Extreme(Reduction):
    """NaN wins. Elements that tie share the gradient equally."""

    def reduce(self, xp: ArrayNamespace, x: Array, axes: tuple[int, ...]) -> Array:
        least, greatest = extremes_of(x.dtype)
        method, initial = (x.max, least) if self.combiner == "maximum" else (x.min, greatest)
        return method(axes, keepdims=self.keep_dims, initial=x.dtype.type(initial))

    def gradient(self, dy: Value, y: Value, x: Value, indices: Value) -> tuple[Value]:
        is_extreme = cast(ops.Equal(x, self.aligned(y, x, indices)), x.dtype)
        ties = ops.Sum(is_extreme, indices, keep_dims=True)
        return (is_extreme * (self.aligned(dy, x, indices) / ties),)


@register("Max", _REDUCTION, T=REAL | {BOOL}, Tidx=_TIDX)
class Max(Extreme):
    combiner = "maximum"


@register("Min", _REDUCTION, T=REAL | {BOOL}, Tidx=_TIDX)
class Min(Extreme):
    combiner = "minimum"


@register("All", _LOGICAL_REDUCTION, Tidx=_TIDX)
class All(Reduction):
    combiner = "logical_and"
    differentiable = False


@register("Any", _LOGICAL_REDUCTION, Tidx=_TIDX)
class AnyOf(Reduction):
    combiner = "logical_or"
    differentiable = False


@register("EuclideanNorm", _REDUCTION, T=NUMERIC, Tidx=_TIDX)
class EuclideanNorm(Op):
    keep_dims: bool = False
    static = ("reduction_indices",)

    def expand(self, x: Value, indices: Value) -> Any:
        squares = ops.Sum(x * conj(x), indices, keep_dims=self.keep_dims)
        return cast(ops.Sqrt(squares if x.dtype in INEXACT else cast(squares, FLOAT64)), x.dtype)


@register("L2Loss", "t: T -> output: T", T=FLOATING)
class L2Loss(Op):
    def expand(self, x: Value) -> Any:
        return ops.Sum(ops.Reshape(x * x, [-1]), 0) * 0.5

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (x * dy,)


_POSITION_TYPES = INDEX | {np.dtype("int16"), np.dtype("uint16")}


@register(
    "ArgMax ArgMin _ArgMax _ArgMin",
    "input: T, dimension: Tidx -> output: output_type",
    T=REAL | {BOOL},
    Tidx=AttrDef("Tidx", "type", INT32, _POSITION_TYPES),
    output_type=AttrDef("output_type", "type", INT64, _POSITION_TYPES),
)
class ArgExtreme(Op):
    """The first of equals wins. `ArgMax` passes over NaN; `_ArgMax`, like NumPy, picks it."""

    static = ("dimension",)
    fresh = True
    differentiable = False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.is_max = self.definition.name.endswith("Max")
        self.skips_nan = self.input_dtypes[0] in FLOATING and self.definition.name[0] != "_"

    def infer(self, x: Value, dimension: Value) -> Any:
        axis = self._axis(x.shape, dimension.constant)
        return x.shape[:axis] + x.shape[axis + 1 :]

    def kernel(self, xp: ArrayNamespace, x: Array, dimension: Array) -> Array:
        axis = self._axis(x.shape, dimension)
        if self.skips_nan:
            x = xp.fmax(x, -math.inf) if self.is_max else xp.fmin(x, math.inf)
        positions = x.argmax(axis) if self.is_max else x.argmin(axis)
        return positions.astype(self.output_dtypes[0], copy=False)

    def _axis(self, shape: tuple[int, ...], dimension: Array) -> int:
        axis = read_axis(dimension, len(shape))
        if not shape[axis]:
            raise InvalidArgumentError(f"Reduction axis {axis} is empty in shape {shape}")
        return axis
