"""Ops that join tensors, cut them apart, or repeat them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.attrs import AttrDef
from repertory.graph.op import Op, register
from repertory.graph.tensors import INT32, INT64, INTEGER, STRING, Array, ArrayNamespace
from repertory.graph.value import Value, ops
from repertory.kernels.layout import (
    Canonical,
    Sizes,
    along,
    index_types,
    interleave,
    read_axis,
    read_sizes,
    read_vector,
    reshape,
    shape_of,
    size_along,
    with_size,
    wrap_axis,
)
from repertory.kernels.subarrays import Window

_SEVERAL = AttrDef("N", "int", minimum=1)
_PIECES = AttrDef("num_split", "int", minimum=1)


def joined_shape(shapes: Sequence[Sizes], axis: int) -> Sizes:
    first = shapes[0]
    for shape in shapes:
        if len(shape) != len(first) or with_size(shape, axis) != with_size(first, axis):
            raise InvalidArgumentError(
                f"Cannot join shapes {list(first)} and {list(shape)} along axis {axis}"
            )
    return with_size(first, axis, sum(shape[axis] for shape in shapes))


@register("ConcatV2", "values: N * T, axis: Tidx -> output: T", N=_SEVERAL, **index_types("Tidx"))
class Concat(Canonical):
    static = ("axis",)
    fresh = True

    def infer(self, xs: list[Value], axis: Value) -> Sizes:
        return joined_shape([x.shape for x in xs], read_axis(axis.constant, len(xs[0].shape)))

    def canonical(self, xs: list[Value], axis: Value) -> Any:
        self.infer(xs, axis)
        position = read_axis(axis.constant, len(xs[0].shape))
        kept = [x for x in xs if x.shape[position]] or xs[:1]
        if len(kept) == 1:
            return kept[0]
        is_canonical = len(kept) == len(xs) and axis.constant.tolist() == position
        return None if is_canonical else ops.ConcatV2(kept, position)

    def kernel(self, xp: ArrayNamespace, xs: list[Array], axis: Array) -> Array:
        return xp.concatenate(xs, axis.item())

    def gradient(self, dy: Value, y: Value, xs: list[Value], axis: Value) -> tuple[list[Value]]:
        sizes = ops.Pack([size_along(x, axis) for x in xs])
        return (ops.SplitV(dy, sizes, ops.Cast(axis, DstT=INT32), num_split=len(xs)),)


@register("Concat", "concat_dim: int32, values: N * T -> output: T", N=_SEVERAL)
class OldConcat(Op):
    def expand(self, axis: Value, xs: list[Value]) -> Any:
        return ops.ConcatV2(xs, axis)

    simplify = expand


@register(
    "ConcatOffset",
    "concat_dim: int32, shape: N * shape_type -> offset: N * shape_type",
    N=_SEVERAL,
    **index_types("shape_type"),
)
class ConcatOffset(Op):
    differentiable = False
    portable = False

    def infer(self, axis: Value, shapes: list[Value]) -> list[Sizes]:
        return [shape.shape for shape in shapes]

    def kernel(self, xp: ArrayNamespace, axis: Array, shapes: list[Array]) -> list[Array]:
        sizes = [read_sizes(shape, "shape") for shape in shapes]
        position = read_axis(axis, len(sizes[0]))
        joined_shape(sizes, position)
        offsets = np.zeros((len(sizes), len(sizes[0])), shapes[0].dtype)
        offsets[1:, position] = np.cumsum([shape[position] for shape in sizes[:-1]])
        return list(offsets)


def stack(items: Sequence[Array]) -> Array:
    """`np.stack`, without its overhead for each item."""
    if items[0].dtype == STRING:  # `np.array` would keep 0-d arrays as objects.
        return np.stack(items)
    return np.array(items)


@register("Pack", "values: N * T -> output: T", N=_SEVERAL)
class Pack(Canonical):
    axis: int = 0
    fresh = True

    def infer(self, xs: list[Any]) -> Sizes:
        shape = xs[0].shape
        for x in xs:
            if x.shape != shape:
                raise InvalidArgumentError(f"Cannot stack shapes {list(shape)} and {list(x.shape)}")
        axis = wrap_axis(self.axis, len(shape) + 1)
        return (*shape[:axis], len(xs), *shape[axis:])

    def canonical(self, xs: list[Value]) -> Any:
        shape = self.infer(xs)
        if len(xs) == 1:
            return reshape(xs[0], shape)
        return ops.Pack(xs, axis=self.axis + len(shape)) if self.axis < 0 else None

    def kernel(self, xp: ArrayNamespace, xs: list[Array]) -> Array:
        self.infer(xs)
        return stack(xs) if xp is np and self.axis == 0 else xp.stack(xs, self.axis)

    def gradient(self, dy: Value, y: Value, xs: list[Value]) -> tuple[list[Value]]:
        return (ops.Unpack(dy, num=len(xs), axis=self.axis),)


class _Cutting(Canonical):
    """It stays one node until lowering: its gradient is one join, and a slice's is a whole pad."""

    def keys(self, shape: Sizes, *arguments: Array) -> list[tuple[Any, ...]]:
        raise NotImplementedError

    def arrange(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """The inputs, with the tensor to cut first."""
        return inputs

    def windows(self, inputs: Sequence[Value]) -> list[Window]:
        x, *arguments = self.arrange(inputs)
        keys = self.keys(x.shape, *(value.constant for value in arguments))
        return [Window.of(key, x.shape) for key in keys]

    def infer(self, *inputs: Value) -> list[Sizes]:
        return [window.shape for window in self.windows(inputs)]

    def canonical(self, *inputs: Value) -> list[Value] | None:
        x = self.arrange(inputs)[0]
        return [window.read(x) for window in self.windows(inputs)] if x.builder.lower else None

    def kernel(self, xp: ArrayNamespace, *inputs: Array) -> list[Array]:
        x, *arguments = self.arrange(inputs)
        return [x[key] for key in self.keys(x.shape, *arguments)]


@register("Unpack", "value: T -> output: num * T")
class Unpack(_Cutting):
    num: int
    axis: int = 0

    def keys(self, shape: Sizes, *arguments: Array) -> list[tuple[Any, ...]]:
        axis = wrap_axis(self.axis, len(shape))
        if shape[axis] != self.num:
            raise InvalidArgumentError(
                f"Cannot unpack axis {axis} of shape {list(shape)} into {self.num} tensors"
            )
        return [along(axis, index) for index in range(self.num)]

    def gradient(self, dys: list[Value], ys: list[Value], x: Value) -> tuple[Value]:
        return (ops.Pack(dys, axis=self.axis),)


def _pieces(axis: int, sizes: Sequence[int]) -> list[tuple[Any, ...]]:
    edges = itertools.accumulate(sizes, initial=0)
    return [along(axis, slice(start, stop)) for start, stop in itertools.pairwise(edges)]


@register("Split", "split_dim: int32, value: T -> output: num_split * T", num_split=_PIECES)
class Split(_Cutting):
    num_split: int
    static = ("split_dim",)

    def arrange(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return inputs[::-1]

    def keys(self, shape: Sizes, *arguments: Array) -> list[tuple[Any, ...]]:
        axis = read_axis(arguments[0], len(shape))
        size, rest = divmod(shape[axis], self.num_split)
        if rest:
            raise InvalidArgumentError(
                f"Cannot split axis {axis} of shape {list(shape)} evenly into {self.num_split}"
            )
        return _pieces(axis, [size] * self.num_split)

    def gradient(self, dys: list[Value], ys: list[Value], axis: Value, x: Value) -> Any:
        return None, ops.ConcatV2(dys, axis)


@register(
    "SplitV",
    "value: T, size_splits: Tlen, split_dim: int32 -> output: num_split * T",
    num_split=_PIECES,
    Tlen=AttrDef("Tlen", "type", INT64, INTEGER),
)
class SplitV(_Cutting):
    num_split: int
    static = ("size_splits", "split_dim")

    def keys(self, shape: Sizes, *arguments: Array) -> list[tuple[Any, ...]]:
        sizes, axis = read_vector(arguments[0], "size_splits"), read_axis(arguments[1], len(shape))
        if sizes.count(-1) == 1:
            sizes[sizes.index(-1)] = shape[axis] - sum(sizes) - 1
        if len(sizes) != self.num_split or min(sizes) < 0 or sum(sizes) != shape[axis]:
            raise InvalidArgumentError(
                f"Cannot split axis {axis} of shape {list(shape)} into {self.num_split} pieces of "
                f"sizes {arguments[0].tolist()}"
            )
        return _pieces(axis, sizes)

    def gradient(self, dys: list[Value], ys: list[Value], *inputs: Value) -> tuple[Value]:
        return (ops.ConcatV2(dys, inputs[2]),)


@register("Tile", "input: T, multiples: Tmultiples -> output: T", **index_types("Tmultiples"))
class Tile(Canonical):
    fresh = True
    static = ("multiples",)

    def counts(self, shape: Sizes, multiples: Array) -> Sizes:
        counts = read_sizes(multiples, "multiples")
        if len(counts) != len(shape):
            raise InvalidArgumentError(
                f"multiples {list(counts)} must have one entry for each axis of {list(shape)}"
            )
        return counts

    def infer(self, x: Value, multiples: Value) -> Sizes:
        counts = self.counts(x.shape, multiples.constant)
        return tuple([count * size for count, size in zip(counts, x.shape, strict=True)])

    def canonical(self, x: Value, multiples: Value) -> Any:
        counts, shape = self.counts(x.shape, multiples.constant), self.infer(x, multiples)
        if all(1 in pair for pair in zip(counts, x.shape, strict=True)):
            return ops.BroadcastTo(x, np.array(shape, INT64))
        spread = reshape(x, interleave([1] * len(counts), x.shape))
        return reshape(ops.BroadcastTo(spread, np.array(interleave(counts, x.shape))), shape)

    def kernel(self, xp: ArrayNamespace, x: Array, multiples: Array) -> Array:
        return xp.tile(x, self.counts(x.shape, multiples))

    def gradient(self, dy: Value, y: Value, x: Value, multiples: Value) -> tuple[Value]:
        sizes = ops.Reshape(ops.Pack([multiples, shape_of(x, multiples.dtype)], axis=1), [-1])
        return (ops.Sum(ops.Reshape(dy, sizes), ops.Range(0, ops.Size(sizes), 2)),)
