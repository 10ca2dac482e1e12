"""Old, internal and special-purpose ops that are other ops under another name."""

from __future__ import annotations

from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import Op, register
from repertory.graph.tensors import (
    BOOL,
    FLOAT32,
    FLOATING,
    INDEX,
    NUMERIC,
    PLAIN,
    Array,
    ArrayNamespace,
    DType,
    Shape,
    Tensor,
)
from repertory.graph.value import Value, ops
from repertory.kernels.containers import Optional
from repertory.kernels.control_flow import is_true
from repertory.kernels.gathering import Indexed
from repertory.kernels.layout import index_types, shape_of, zeros


@register("ToBool", "input: T -> output: bool")
class ToBool(Op):
    differentiable = False
    portable = False

    def infer(self, x: Value) -> tuple[()]:
        return ()

    def simplify(self, x: Value) -> Value | None:
        return x if x.spec == (self.output_dtypes[0], (), None) else None

    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        return np.bool_(is_true(x))


@register("FakeParam", "-> output: dtype")
class FakeParam(Op):
    """What a branch returns in the place of a value that only the other branch makes."""

    dtype: DType
    shape: Shape
    differentiable = False
    portable = False

    def kernel(self, xp: ArrayNamespace) -> Tensor:
        if self.dtype not in PLAIN:
            return Optional()
        return zeros(np, [size or 0 for size in self.shape or ()], self.dtype)


@register("SparseMatMul", "a: Ta, b: Tb -> product: float", Ta=FLOAT32, Tb=FLOAT32)
class MostlyZeroMatMul(Op):
    transpose_a: bool = False
    transpose_b: bool = False

    def expand(self, a: Value, b: Value) -> Any:
        return ops.MatMul(a, b, **self.attrs)


@register(
    "ScatterNdNonAliasingAdd",
    "input: T, indices: Tindices, updates: T -> output: T",
    T=NUMERIC | {BOOL},
    Tindices=INDEX,
)
class ScatterAdd(Indexed):
    def expand(self, x: Value, indices: Value, updates: Value) -> Any:
        return ops.TensorScatterAdd(x, indices, updates, **self.policy)


@register("InplaceUpdate InplaceAdd InplaceSub", "x: T, i: int32, v: T -> y: T")
class UpdateRows(Op):
    """Rows wrap around. The input is left as it was."""

    def expand(self, x: Value, rows: Value, updates: Value) -> Any:
        rows = ops.FloorMod(rows, ops.GatherV2(ops.Shape(x), 0, 0))
        name = self.definition.name.replace("Inplace", "TensorScatter")
        return x.builder.add(name, x, ops.ExpandDims(rows, -1), updates)


def _clamped(x: Value, start: Value, size: Value) -> Any:
    """XLA moves a window back inside the tensor."""
    return ops.Maximum(ops.Minimum(start, shape_of(x, start.dtype) - size), 0)


@register(
    "XlaDynamicSlice",
    "input: T, start_indices: Tindices, size_indices: Tindices -> output: T",
    Tindices=INDEX,
)
class ClampedSlice(Op):
    def expand(self, x: Value, start: Value, size: Value) -> Any:
        return ops.Slice(x, _clamped(x, start, size), size)


@register(
    "XlaDynamicUpdateSlice", "input: T, update: T, indices: Tindices -> output: T", Tindices=INDEX
)
class ClampedSliceUpdate(Op):
    def expand(self, x: Value, update: Value, start: Value) -> Any:
        size = shape_of(update, start.dtype)
        start = _clamped(x, start, size)
        return ops.TensorStridedSliceUpdate(x, start, start + size, ops.OnesLike(start), update)


@register("ParallelConcat", "values: N * T -> output: T")
class ParallelConcat(Op):
    shape: Shape

    def expand(self, rows: list[Value]) -> Any:
        return ops.EnsureShape(ops.ConcatV2(rows, 0), shape=self.shape)


@register("ApproxTopK", "input: T -> values: T, indices: int32", T=FLOATING)
class ApproximateTopK(Op):
    """It is exact."""

    k: int
    reduction_dimension: int = -1
    is_max_k: bool = True

    def expand(self, x: Value) -> list[Value]:
        rank = ops.Rank(x)
        axes, axis = ops.Range(0, rank, 1), ops.FloorMod(self.reduction_dimension, rank)
        swap = ops.SelectV2(ops.Equal(axes, rank - 1), axis, axes)
        swap = ops.SelectV2(ops.Equal(axes, axis), rank - 1, swap)
        values, places = ops.TopKV2(ops.Transpose(x if self.is_max_k else -x, swap), self.k)
        return [ops.Transpose(y, swap) for y in (values if self.is_max_k else -values, places)]


class _Relabelling(Op):
    src_format: str = "NHWC"
    dst_format: str = "NCHW"
    differentiable = False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        source, target = self.src_format, self.dst_format
        if len(set(source)) not in {4, 5} & {len(source)} or sorted(source) != sorted(target):
            raise InvalidArgumentError(f"{target!r} is no permutation of the format {source!r}")


@register("DataFormatDimMap", "x: T -> y: T", **index_types("T"))
class MapAxes(_Relabelling):
    def expand(self, axes: Value) -> Any:
        places = np.array([*map(self.dst_format.index, self.src_format)], axes.dtype)
        return ops.GatherV2(places, ops.FloorMod(axes, len(places)), 0)


@register("DataFormatVecPermute", "x: T -> y: T", **index_types("T"))
class PermuteSizes(_Relabelling):
    """The input has an entry for each axis, or for each spatial one."""

    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        source = self.src_format
        if x.shape[:1] != (len(source),):
            source = source.replace("N", "").replace("C", "")
        if x.shape not in ((len(source),), (len(source), 2)):
            raise InvalidArgumentError(f"Shape {x.shape} does not suit {self.src_format}")
        return x[np.array([source.index(axis) for axis in self.dst_format if axis in source])]
