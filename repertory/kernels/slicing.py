"""TensorFlow's slices. Once their bounds are known they become the ops of `subarrays`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import Op, register
from repertory.graph.tensors import INDEX, INT64, Array, ArrayNamespace
from repertory.graph.value import Value, ops
from repertory.kernels.broadcasting import unbroadcast
from repertory.kernels.layout import (
    Canonical,
    Sizes,
    assign,
    read_sizes,
    read_vector,
    shape_of,
    zero,
    zeros,
)
from repertory.kernels.shapes import check_broadcast
from repertory.kernels.subarrays import Window, box, spell_out, unslice

BOUNDS = "begin: Index, end: Index, strides: Index"
_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


@register("Slice", "input: T, begin: Index, size: Index -> output: T", Index=INDEX)
class Slice(Op):
    static = ("begin", "size")

    def key(self, shape: Sizes, begin: Array, size: Array) -> tuple[slice, ...]:
        return box(shape, read_vector(begin, "begin"), read_vector(size, "size"))

    def simplify(self, x: Value, begin: Value, size: Value) -> Any:
        if size.constant is None or not x.spec.is_static:
            return None
        try:
            if begin.constant is None:
                sizes = read_sizes(size.constant, "size")
                box(x.shape, [0] * len(sizes), sizes)
                return ops._DynamicSlice(x, begin, size=sizes)
            return Window.of(self.key(x.shape, begin.constant, size.constant), x.shape).read(x)
        except InvalidArgumentError:
            return None

    def kernel(self, xp: ArrayNamespace, x: Array, begin: Array, size: Array) -> Array:
        return x[self.key(x.shape, begin, size)]

    def gradient(self, dy: Value, y: Value, x: Value, begin: Value, size: Value) -> tuple[Value]:
        return (unslice(dy, x, begin),)


class Strided(Op):
    """Three vectors and five masks that spell a NumPy basic index."""

    begin_mask: int = 0
    end_mask: int = 0
    ellipsis_mask: int = 0
    new_axis_mask: int = 0
    shrink_axis_mask: int = 0

    @functools.cached_property
    def masks(self) -> dict[str, int]:
        return {name: self.attrs[name] for name in _MASKS}

    def spell(self, begin: list[Any], end: list[Any], strides: list[int]) -> tuple[Any, ...]:
        if not len(begin) == len(end) == len(strides):
            raise InvalidArgumentError("begin, end and strides must have the same length")
        if self.ellipsis_mask & (self.ellipsis_mask - 1):
            raise InvalidArgumentError("A slice may have only one ellipsis")
        key: list[Any] = []
        bit = 1
        for start, stop, step in zip(begin, end, strides, strict=True):
            if self.ellipsis_mask & bit:
                key.append(Ellipsis)
            elif self.new_axis_mask & bit:
                key.append(None)
            elif step == 0 or (step < 0 and self.shrink_axis_mask & bit):
                raise InvalidArgumentError(f"strides[{len(key)}] cannot be {step}")
            elif self.shrink_axis_mask & bit:
                key.append(start)
            else:
                first = None if self.begin_mask & bit else start
                key.append(slice(first, None if self.end_mask & bit else stop, step))
            bit <<= 1
        return tuple(key)

    def key(self, begin: Array, end: Array, strides: Array) -> tuple[Any, ...]:
        return self.spell(
            read_vector(begin, "begin"), read_vector(end, "end"), read_vector(strides, "strides")
        )

    def known_key(self, begin: Value, end: Value, strides: Value) -> tuple[Any, ...] | None:
        """The key, if all of it is known but for single indices. Those are left as values."""
        if strides.constant is None or not begin.shape == end.shape == strides.shape:
            return None
        steps = read_vector(strides.constant, "strides")
        key = self.spell(_entries(begin), _entries(end), steps)
        bounds = [b for index in key if type(index) is slice for b in (index.start, index.stop)]
        return None if any(type(bound) is Value for bound in bounds) else key

    def updated(self, x: Array, key: tuple[Any, ...], value: Array) -> Array:
        result = np.array(x)
        check_broadcast(value.shape, np.shape(result[key]))
        return assign(np, result, key, value)


def _entries(vector: Value) -> list[Any]:
    """Each element of a vector of known length: an int where it is constant, or else a value."""
    if vector.constant is not None:
        return read_vector(vector.constant, "begin")
    items = [Window.of([i], vector.shape).read(vector) for i in range(vector.shape[0])]
    return [item if item.constant is None else int(item.constant) for item in items]


@register("StridedSlice", f"input: T, {BOUNDS} -> output: T", Index=INDEX | {np.dtype("int16")})
class StridedSlice(Strided):
    static = ("begin", "end", "strides")

    def simplify(self, *inputs: Any) -> Any:
        x, *bounds = inputs
        if not x.spec.is_static:
            return None
        try:
            key = self.known_key(*bounds)
            return None if key is None else _read(x, spell_out(key, len(x.shape)))
        except InvalidArgumentError:
            return None

    def kernel(self, xp: ArrayNamespace, x: Array, *bounds: Array) -> Array:
        return x[self.key(*bounds)]

    def gradient(self, dy: Value, y: Value, x: Value, *bounds: Value) -> tuple[Value]:
        return (ops.StridedSliceGrad(shape_of(x, bounds[0].dtype), *bounds, dy, **self.masks),)


def _read_shape(sizes: Sizes, key: Sequence[Any]) -> Sizes:
    return Window.of([0 if type(index) is Value else index for index in key], sizes).shape


def _read(x: Value, key: list[Any]) -> Any:
    """Take what is known as one window, then each index that is known only at run time."""
    window = Window.of([slice(None) if type(i) is Value else i for i in key], x.shape)
    result = window.read(x)
    axes = [index for index in key if type(index) is not int]
    for axis, index in reversed(list(enumerate(axes))):
        if type(index) is Value:
            result = ops._Index(result, index, axis=axis)
    return result


def _write(x: Value, key: list[Any], value: Value) -> Any:
    """None, unless all is known or else one run-time index is all that the key has."""
    unknown = [axis for axis, index in enumerate(key) if type(index) is Value]
    if not unknown:
        return Window.of(key, x.shape).write(x, value)
    others = [slice(None) if type(index) is Value else index for index in key]
    window = Window.of(others, x.shape)
    if len(unknown) > 1 or not window.is_whole(x.shape) or {*map(type, others)} != {slice}:
        return None
    check_broadcast(value.shape, _read_shape(x.shape, key))
    return ops._IndexUpdate(x, key[unknown[0]], value, axis=unknown[0])


@register("StridedSliceGrad", f"shape: Index, {BOUNDS}, dy: T -> output: T", Index=INDEX)
class StridedSliceGrad(Strided, Canonical):
    static = ("shape",)
    portable = False
    fresh = True

    def infer(self, shape: Value, *others: Value) -> Sizes:
        return read_sizes(shape.constant, "shape")

    def canonical(self, shape: Value, begin: Value, end: Value, strides: Value, dy: Value) -> Any:
        sizes = self.infer(shape)
        key = self.known_key(begin, end, strides)
        if key is None or _read_shape(sizes, key) != dy.shape:
            return None
        if not any(type(index) is Value for index in key):
            return Window.of(key, sizes).among_zeros(dy, sizes)
        return _write(ops.Fill(shape, zero(dy.dtype)), spell_out(key, len(sizes)), dy)

    def kernel(
        self, xp: ArrayNamespace, shape: Array, begin: Array, end: Array, strides: Array, dy: Array
    ) -> Array:
        result = zeros(np, read_sizes(shape, "shape"), dy.dtype)
        key = self.key(begin, end, strides)
        if (sliced := np.shape(result[key])) != dy.shape:
            raise InvalidArgumentError(f"dy has shape {list(dy.shape)}, not {list(sliced)}")
        return assign(np, result, key, dy)

    def gradient(self, dy: Value, y: Value, shape: Value, *others: Value) -> Any:
        return None, None, None, None, ops.StridedSlice(dy, *others[:3], **self.masks)


@register("TensorStridedSliceUpdate", f"input: T, {BOUNDS}, value: T -> output: T", Index=INDEX)
class StridedSliceUpdate(Strided, Canonical):
    portable = False
    fresh = True

    def infer(self, x: Value, begin: Value, end: Value, strides: Value, value: Value) -> Any:
        if all(bound.constant is not None for bound in (begin, end, strides)):
            key = self.key(begin.constant, end.constant, strides.constant)
            check_broadcast(value.shape, Window.of(key, x.shape).shape)
        return x.shape

    def canonical(self, x: Value, begin: Value, end: Value, strides: Value, value: Value) -> Any:
        key = self.known_key(begin, end, strides)
        return None if key is None else _write(x, spell_out(key, len(x.shape)), value)

    def kernel(
        self, xp: ArrayNamespace, x: Array, begin: Array, end: Array, strides: Array, value: Array
    ) -> Array:
        return self.updated(x, self.key(begin, end, strides), value)

    def gradient(self, dy: Value, y: Value, x: Value, *others: Value) -> Any:
        *bounds, value = others
        kept = ops.TensorStridedSliceUpdate(dy, *bounds, zero(dy.dtype), **self.masks)
        written = ops.StridedSlice(dy, *bounds, **self.masks)
        return kept, None, None, None, unbroadcast(written, value)


def strided_slice(x: Value, key: Sequence[Any]) -> Value:
    """`x[key]`, for a NumPy basic index. A scalar integer value may stand for any int."""
    bounds, masks = _encode(x, key)
    sliced: Value = ops.StridedSlice(x, *bounds, **masks)
    return sliced


def strided_slice_update(x: Value, key: Sequence[Any], value: Value) -> Value:
    """What `x` would hold after `x[key] = value`."""
    bounds, masks = _encode(x, key)
    updated: Value = ops.TensorStridedSliceUpdate(x, *bounds, value, **masks)
    return updated


def _encode(x: Value, key: Sequence[Any]) -> tuple[list[Value], dict[str, int]]:
    masks = dict.fromkeys(_MASKS, 0)
    columns: tuple[list[Any], ...] = ([], [], [])
    for position, index in enumerate(key):
        bit = 1 << position
        row = (0, 0, 1)
        if index is Ellipsis:
            masks["ellipsis_mask"] |= bit
        elif index is None:
            masks["new_axis_mask"] |= bit
        elif type(index) is slice:
            masks["begin_mask"] |= bit * (index.start is None)
            masks["end_mask"] |= bit * (index.stop is None)
            row = (index.start or 0, index.stop or 0, 1 if index.step is None else index.step)
        else:
            masks["shrink_axis_mask"] |= bit
            row = (index, 0, 1)
        for column, entry in zip(columns, row, strict=True):
            column.append(entry)
    return [_vector(x, column) for column in columns], masks


def _vector(x: Value, entries: list[Any]) -> Any:
    limit = np.iinfo(INT64).max  # Python allows any bound in a slice.
    entries = [
        ops.Cast(entry, DstT=INT64) if type(entry) is Value else max(-limit, min(int(entry), limit))
        for entry in entries
    ]
    if any(type(entry) is Value for entry in entries):
        return ops.Pack(entries)
    return x.builder.constant(np.array(entries, INT64))
