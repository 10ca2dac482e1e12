"""Ordering along an axis, in whole or in part."""

from __future__ import annotations

from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.attrs import AttrDef
from repertory.graph.op import Op, register
from repertory.graph.tensors import BOOL, INDEX, INT32, INT64, NUMERIC, REAL, Array, ArrayNamespace
from repertory.graph.value import Value, ops
from repertory.kernels.elementwise import cast
from repertory.kernels.layout import index_type, shape_of, wrap_axis

_COUNT_TYPES = INDEX | {np.dtype("int16")}
_SHORT_ROW = 64  # Sorting one of these whole is quicker than selecting from it first.
_CACHED_BYTES = 2**20


class AlongAxis(Op):
    axis: int = -1
    fresh = True

    def infer(self, x: Value) -> Any:
        wrap_axis(self.axis, len(x.shape))
        return x.shape


@register("_Sort", "x: T -> y: T", T=NUMERIC | {BOOL})
class Sort(AlongAxis):
    """Ascending, with NaN last."""

    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        return xp.sort(x, axis=self.axis)

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        order = ops._ArgSort(x, axis=self.axis)
        return (ops._Unpick(dy, order, shape_of(x), axis=self.axis),)


@register("_ArgSort", "x: T -> order: int64", T=NUMERIC | {BOOL})
class ArgSort(AlongAxis):
    """Equal elements keep their order."""

    differentiable = False

    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        wrap_axis(self.axis, x.ndim)  # NumPy would flatten a scalar.
        return xp.argsort(x, axis=self.axis, stable=True).astype(INT64, copy=False)


@register("_Pick", "x: T, places: int64 -> y: T", T=NUMERIC)
class Pick(Op):
    """Takes elements from distinct places along the axis."""

    axis: int = -1
    fresh = True

    def infer(self, x: Value, places: Value) -> Any:
        return places.shape

    def kernel(self, xp: ArrayNamespace, x: Array, places: Array) -> Array:
        return xp.take_along_axis(x, places, self.axis)

    def gradient(self, dy: Value, y: Value, x: Value, places: Value) -> tuple[Value]:
        return (ops._Unpick(dy, places, shape_of(x), axis=self.axis),)


@register("_Unpick", "x: T, places: int64, shape: int64 -> y: T", T=NUMERIC)
class Unpick(Op):
    """Puts picked elements back, among zeros."""

    axis: int = -1
    static = ("shape",)
    fresh = True
    portable = False

    def infer(self, x: Value, places: Value, shape: Value) -> Any:
        return shape.constant.tolist()

    def kernel(self, xp: ArrayNamespace, x: Array, places: Array, shape: Array) -> Array:
        result = np.zeros(shape.tolist(), x.dtype)
        np.put_along_axis(result, places, x, self.axis)
        return result

    def gradient(self, dy: Value, y: Value, x: Value, places: Value, shape: Value) -> tuple[Value]:
        return (ops._Pick(dy, places, axis=self.axis),)


def _reversed_order(x: Array) -> Array:
    return -x if x.dtype.kind == "f" else ~x


def _places_of_greatest(x: Array, count: int) -> Array:
    """The first `count` entries of a stable descending argsort along the last axis."""
    size = x.shape[-1]
    if size <= _SHORT_ROW or not 0 < count < size // 4 or not x.size:
        return _reversed_order(x).argsort(stable=True)[..., :count]
    rows, step = x.reshape(-1, size), max(1, _CACHED_BYTES // (size * x.itemsize))
    blocks = [_select(rows[start : start + step], count) for start in range(0, len(rows), step)]
    return np.concatenate(blocks).reshape(*x.shape[:-1], count)


def _select(x: Array, count: int) -> Array:
    """The maxima of some groups give a bound that few elements reach. Only those are sorted."""
    height, size = x.shape
    groups = max(4 * count, size // 8)
    maxima = np.fmax.reduce(x[:, : size - size % groups].reshape(height, -1, groups), axis=1)
    limit = _reversed_order(np.partition(_reversed_order(maxima), count - 1)[:, count - 1, None])
    if np.isnan(limit).any():
        return _reversed_order(x).argsort(stable=True)[:, :count]
    found = np.flatnonzero(x >= limit)
    splits = found.searchsorted(np.arange(height + 1) * size)
    lengths = np.diff(splits)
    # A shorter row is padded with its limit, which comes after all its own elements.
    candidates = limit.repeat(lengths.max(), axis=1)
    candidates[np.arange(candidates.shape[1]) < lengths[:, None]] = x.take(found)
    order = _reversed_order(candidates).argsort(stable=True)[:, :count]
    return found[splits[:-1, None] + order] % size


def _top_shape(shape: tuple[int, ...], count: Array) -> tuple[int, ...]:
    if count.ndim or not shape or not 0 <= count <= shape[-1]:
        raise InvalidArgumentError(f"Cannot take k = {count} from the last axis of shape {shape}")
    return (*shape[:-1], int(count))


@register(
    "TopKV2",
    "input: T, k: Tk -> values: T, indices: index_type",
    T=REAL,
    Tk=AttrDef("Tk", "type", INT32, _COUNT_TYPES),
    index_type=AttrDef("index_type", "type", INT32, _COUNT_TYPES),
)
class TopKV2(Op):
    """Of equal elements the earlier comes first. NaN comes last. The results are always sorted."""

    sorted: bool = True
    static = ("k",)
    fresh = True
    portable = False

    def infer(self, x: Value, count: Value) -> Any:
        return [_top_shape(x.shape, count.constant)] * 2

    def kernel(self, xp: ArrayNamespace, x: Array, count: Array) -> tuple[Array, Array]:
        shape = _top_shape(x.shape, count)
        places = _places_of_greatest(x, shape[-1])
        return np.take_along_axis(x, places, -1), places.astype(self.output_dtypes[1])

    def gradient(self, dys: list[Value], ys: list[Value], x: Value, count: Value) -> tuple[Value]:
        return (ops._Unpick(dys[0], cast(ys[1], INT64), shape_of(x)),)


@register("TopK", "input: T -> values: T, indices: int32", T=REAL)
class TopK(Op):
    k: int
    sorted: bool = True

    def expand(self, x: Value) -> Any:
        return ops.TopKV2(x, self.k)


@register("NthElement", "input: T, n: int32 -> values: T", T=REAL)
class NthElement(Op):
    """Elements that tie with it share the gradient equally."""

    reverse: bool = False
    static = ("n",)

    def infer(self, x: Value, n: Value) -> Any:
        return _top_shape(x.shape, n.constant + 1)[:-1]

    def kernel(self, xp: ArrayNamespace, x: Array, n: Array) -> Array:
        if (rank := _top_shape(x.shape, n + 1)[-1] - 1) < 0:
            raise InvalidArgumentError(f"n must not be negative, but is {n}")
        place = x.shape[-1] - 1 - rank if self.reverse else rank
        return xp.partition(x, place)[..., place]

    def gradient(self, dy: Value, y: Value, x: Value, n: Value) -> tuple[Value]:
        is_chosen = cast(ops.Equal(x, ops.ExpandDims(y, -1)), x.dtype)
        return (is_chosen * ops.ExpandDims(dy / ops.Sum(is_chosen, -1), -1),)


@register("InTopKV2", "predictions: float, targets: T, k: T -> precision: bool", T=index_type("T"))
class InTopKV2(Op):
    """Ties are in. A target that is out of range, or a row that is not finite, is not."""

    differentiable = False
    fresh = True

    def infer(self, scores: Any, targets: Any, count: Any) -> Any:
        if len(scores.shape) != 2 or targets.shape != scores.shape[:1] or count.shape:
            raise InvalidArgumentError(
                f"Expected shapes [batch, classes], [batch] and [], not {scores.shape}, "
                f"{targets.shape} and {count.shape}"
            )
        return targets.shape

    def kernel(self, xp: ArrayNamespace, scores: Array, targets: Array, count: Array) -> Array:
        self.infer(scores, targets, count)
        is_target = xp.arange(scores.shape[1]) == targets[:, None]
        own = xp.where(is_target, scores, 0).sum(axis=1, keepdims=True)
        is_ranked = is_target.any(axis=1) & xp.isfinite(scores).all(axis=1)
        return is_ranked & ((scores > own).sum(axis=1) < count)


@register("InTopK", "predictions: float, targets: T -> precision: bool", T=index_type("T"))
class InTopK(Op):
    k: int
    differentiable = False

    def expand(self, scores: Value, targets: Value) -> Any:
        return ops.InTopKV2(scores, targets, self.k)
