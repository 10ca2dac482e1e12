"""Ops that make a tensor from a shape and a few numbers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.attrs import AttrDef
from repertory.graph.op import Op, register
from repertory.graph.tensors import (
    BOOL,
    FLOATING,
    INT32,
    INT64,
    INTEGER,
    NUMERIC,
    REAL,
    STRING,
    VARIANT,
    Array,
    ArrayNamespace,
    TensorSpec,
)
from repertory.graph.value import Value, ops
from repertory.kernels.layout import (
    Canonical,
    Sizes,
    index_types,
    read_scalar,
    read_sizes,
    reshape,
    shape_of,
    zero,
    zeros,
)


def sum_all(x: Value) -> Value:
    total: Value = ops.Sum(ops.Reshape(x, [-1]), 0)
    return total


@register("Fill", "dims: index_type, value: T -> output: T", **index_types("index_type"))
class Fill(Canonical):
    static = ("dims",)
    fresh = True

    def sizes(self, dims: Array, value_shape: Sizes) -> Sizes:
        if value_shape not in ((), (1,)):
            raise InvalidArgumentError(f"value must be a scalar, but has shape {list(value_shape)}")
        return read_sizes(dims if dims.ndim else dims.reshape(1), "dims")

    def infer(self, dims: Value, value: Value) -> Sizes:
        return self.sizes(dims.constant, value.shape)

    def canonical(self, dims: Value, value: Value) -> Any:
        return ops.BroadcastTo(reshape(value, ()), np.array(self.infer(dims, value), INT64))

    def kernel(self, xp: ArrayNamespace, dims: Array, value: Array) -> Array:
        return xp.full(self.sizes(dims, value.shape), value.reshape(()), value.dtype)

    def gradient(self, dy: Value, y: Value, dims: Value, value: Value) -> tuple[None, Value]:
        return None, ops.Reshape(sum_all(dy), shape_of(value))


@register("ZerosLike", "x: T -> y: T", T=NUMERIC | {BOOL, STRING, VARIANT})
class ZerosLike(Canonical):
    """A variant has zeros if it has a `zeros_like` method."""

    differentiable = False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.__dict__["portable"] = self.input_dtypes[0] != VARIANT

    def infer(self, x: Value) -> TensorSpec:
        return x.spec

    def canonical(self, x: Value) -> Any:
        return None if x.dtype == VARIANT else ops.Fill(shape_of(x), zero(x.dtype))

    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        return x.zeros_like() if x.dtype == VARIANT else zeros(xp, x.shape, x.dtype)


@register("OnesLike", "x: T -> y: T", T=NUMERIC | {BOOL})
class OnesLike(Canonical):
    differentiable = False
    fresh = True

    def infer(self, x: Value) -> TensorSpec:
        return x.spec

    def canonical(self, x: Value) -> Any:
        return ops.Fill(shape_of(x), np.ones((), x.dtype))

    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        return xp.ones(x.shape, x.dtype)


@register("Empty", "shape: int32 -> output: dtype")
class Empty(Op):
    """Always zeros, so that old memory never shows."""

    differentiable = False

    def expand(self, shape: Value) -> Any:
        return ops.Fill(shape, zero(self.output_dtypes[0]))


@register(
    "Range",
    "start: Tidx, limit: Tidx, delta: Tidx -> output: Tidx",
    Tidx=AttrDef("Tidx", "type", INT32, REAL),
)
class Range(Op):
    static = ("start", "limit", "delta")
    fresh = True

    def count(self, *bounds: Array) -> int:
        start, limit, delta = (
            read_scalar(bound.reshape(()) if bound.shape == (1,) else bound, name)
            for bound, name in zip(bounds, self.static, strict=True)
        )
        if delta == 0 or (start > limit if delta > 0 else start < limit):
            raise InvalidArgumentError(f"Steps of {delta} never lead from {start} to {limit}")
        if type(delta) is int:
            return len(range(start, limit, delta))
        steps = abs((bounds[1] - bounds[0]) / bounds[2]).item()  # Rounded as the dtype rounds.
        if not math.isfinite(steps):
            raise InvalidArgumentError(f"Cannot count from {start} to {limit} in steps of {delta}")
        return math.ceil(float(steps))

    def infer(self, *bounds: Value) -> Sizes:
        return (self.count(*(bound.constant for bound in bounds)),)

    def kernel(self, xp: ArrayNamespace, start: Array, limit: Array, delta: Array) -> Array:
        return xp.arange(self.count(start, limit, delta)).astype(start.dtype) * delta + start

    def gradient(self, dy: Value, y: Value, *bounds: Value) -> tuple[Value, None, Value]:
        steps = ops.Cast(ops.Range(0, ops.Size(y), 1), DstT=y.dtype)
        return sum_all(dy), None, sum_all(dy * steps)


@register(
    "LinSpace", "start: T, stop: T, num: Tidx -> output: T", T=FLOATING, **index_types("Tidx")
)
class LinSpace(Op):
    static = ("num",)
    fresh = True

    def count(self, start: Any, stop: Any, num: Array) -> int:
        if (count := read_scalar(num, "num")) <= 0 or start.shape or stop.shape:
            raise InvalidArgumentError("LinSpace takes two scalars and a positive count")
        return int(count)

    def infer(self, start: Value, stop: Value, num: Value) -> Sizes:
        return (self.count(start, stop, num.constant),)

    def kernel(self, xp: ArrayNamespace, start: Array, stop: Array, num: Array) -> Array:
        if (count := self.count(start, stop, num)) == 1:
            return xp.stack([start])
        steps = xp.arange(count - 1).astype(start.dtype) * ((stop - start) / (count - 1))
        return xp.concatenate([start + steps, stop.reshape(1)])

    def gradient(
        self, dy: Value, y: Value, start: Value, stop: Value, num: Value
    ) -> tuple[Value, Value]:
        weights = ops.LinSpace(zero(y.dtype), np.ones((), y.dtype), num)
        return sum_all(dy * (1 - weights)), sum_all(dy * weights)


@register(
    "OneHot",
    "indices: TI, depth: int32, on_value: T, off_value: T -> output: T",
    TI=AttrDef("TI", "type", INT64, INTEGER),
)
class OneHot(Canonical):
    axis: int = -1
    static = ("depth",)
    fresh = True

    def new_axis(self, indices: Any, depth: Array, on: Any, off: Any) -> tuple[int, int]:
        """Its place and its size."""
        shape, count = indices.shape, read_scalar(depth, "depth")
        if count < 0 or on.shape or off.shape:
            raise InvalidArgumentError("OneHot takes a depth of 0 or more, and two scalar values")
        if not -1 <= self.axis <= len(shape):
            raise InvalidArgumentError(f"axis must be in [-1, {len(shape)}], not {self.axis}")
        return len(shape) if self.axis == -1 else self.axis, count

    def plan(self, indices: Any, *others: Any) -> tuple[Sizes, Array]:
        """A shape for the indices, and the positions to compare them with."""
        shape, (axis, count) = indices.shape, self.new_axis(indices, *others)
        positions = np.arange(count).reshape((count,) + (1,) * (len(shape) - axis))
        return (*shape[:axis], 1, *shape[axis:]), positions

    def infer(self, indices: Value, depth: Value, on: Value, off: Value) -> Sizes:
        axis, count = self.new_axis(indices, depth.constant, on, off)
        return (*indices.shape[:axis], count, *indices.shape[axis:])

    def canonical(self, indices: Value, depth: Value, on: Value, off: Value) -> Any:
        shape, positions = self.plan(indices, depth.constant, on, off)
        is_on = ops.Equal(reshape(ops.Cast(indices, DstT=INT64), shape), positions)
        return ops.SelectV2(is_on, on, off)

    def kernel(self, xp: ArrayNamespace, indices: Array, depth: Array, *values: Array) -> Array:
        shape, positions = self.plan(indices, depth, *values)
        return xp.where(indices.reshape(shape) == positions, *values)

    def gradient(self, dy: Value, y: Value, indices: Value, depth: Value, *values: Value) -> Any:
        is_on = ops.OneHot(indices, depth, True, False, axis=self.axis)
        return None, None, sum_all(ops.SelectV2(is_on, dy, 0)), sum_all(ops.SelectV2(is_on, 0, dy))
