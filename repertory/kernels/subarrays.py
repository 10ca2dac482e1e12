"""The canonical forms of slicing, whose bounds are worked out once and kept in attrs."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import Op, register
from repertory.graph.tensors import INDEX, INT64, NUMERIC, Array, ArrayNamespace
from repertory.graph.value import Value, ops
from repertory.kernels.broadcasting import unbroadcast
from repertory.kernels.layout import (
    Canonical,
    Sizes,
    along,
    assign,
    check_indices,
    read_vector,
    reshape,
    shape_of,
    with_size,
    zero,
)
from repertory.kernels.shapes import check_broadcast


class Window(NamedTuple):
    """Evenly spaced elements: `size` of them along each axis, `step` apart, from `start`.

    They are given `shape`, which is `size` with axes of one element dropped or added.
    """

    start: Sizes
    step: Sizes
    size: Sizes
    shape: Sizes

    @classmethod
    def of(cls, key: Sequence[Any], sizes: Sizes) -> Window:
        """What a NumPy basic index selects from an array of these sizes."""
        spans: list[range] = []
        shape = []
        for index in spell_out(key, len(sizes)):
            if index is None:
                shape.append(1)
            elif type(index) is slice:
                spans.append(range(sizes[len(spans)])[index])
                shape.append(len(spans[-1]))
            else:
                size = sizes[len(spans)]
                check_index(index, size, len(spans))
                spans.append(range(index % size, index % size + 1))
        return cls(
            tuple([span.start if span else 0 for span in spans]),
            tuple([span.step if len(span) > 1 else 1 for span in spans]),
            tuple([len(span) for span in spans]),
            tuple(shape),
        )

    def key(self) -> tuple[Any, ...]:
        key: list[Any] = []
        remaining = list(reversed(self.shape))
        for start, step, size in zip(self.start, self.step, self.size, strict=True):
            while size != 1 and remaining[-1] == 1:
                remaining.pop()
                key.append(None)
            if remaining and remaining[-1] == size:
                remaining.pop()
                stop = start + step * size
                key.append(slice(start, None if stop < 0 else stop, step))
            else:
                key.append(start)
        return (*key, *[None] * len(remaining))

    def is_whole(self, sizes: Sizes) -> bool:
        return self.size == sizes and all(step == 1 for step in self.step)

    def within(self, outer: Window) -> Window:
        """This window of `outer`'s result, as a window of `outer`'s input. Neither is empty."""
        start, step, size = list(outer.start), list(outer.step), list(outer.size)
        sources = [axis for axis, count in enumerate(outer.size) if count != 1]
        axes = [axis for axis, count in enumerate(outer.shape) if count != 1]
        for source, axis in zip(sources, axes, strict=True):
            start[source] += self.start[axis] * step[source]
            size[source] = self.size[axis]
            step[source] = 1 if size[source] == 1 else step[source] * self.step[axis]
        return Window(tuple(start), tuple(step), tuple(size), self.shape)

    def read(self, x: Value) -> Any:
        return ops._Slice(x, **self._asdict())

    def write(self, x: Value, value: Value) -> Any:
        check_broadcast(value.shape, self.shape)
        return ops._SliceUpdate(x, value, **self._asdict())

    def among_zeros(self, value: Value, sizes: Sizes) -> Any:
        """A tensor of these sizes that holds `value` in this window, and zeros elsewhere."""
        if any(step != 1 for step in self.step):
            blank = ops.Fill(value.builder.constant(np.array(sizes, INT64)), zero(value.dtype))
            return self.write(blank, value)
        bounds = zip(self.start, self.size, sizes, strict=True)
        paddings = [(start, total - start - size) for start, size, total in bounds]
        return ops.Pad(reshape(value, self.size), np.array(paddings, INT64).reshape(-1, 2))


def spell_out(key: Sequence[Any], rank: int) -> list[Any]:
    """Replace the ellipsis, written or implied, with whole slices."""
    missing = rank - sum(index is not None and index is not Ellipsis for index in key)
    if missing < 0:
        raise InvalidArgumentError(f"Too many indices for a tensor with {rank} dimensions")
    place = next((i for i, index in enumerate(key) if index is Ellipsis), len(key))
    return [*key[:place], *[slice(None)] * missing, *key[place + 1 :]]


def check_index(index: int, size: int, axis: int) -> None:
    if not -size <= index < size:
        raise InvalidArgumentError(
            f"Index {index} is out of bounds for axis {axis}, which has size {size}"
        )


class _Windowed(Op):
    start: tuple[int, ...]
    step: tuple[int, ...]
    size: tuple[int, ...]
    shape: tuple[int, ...]

    @functools.cached_property
    def window(self) -> Window:
        return Window(self.start, self.step, self.size, self.shape)

    @functools.cached_property
    def key(self) -> tuple[Any, ...]:
        return self.window.key()


@register("_Slice", "input: T -> output: T")
class WindowRead(_Windowed):
    def infer(self, x: Value) -> Sizes:
        return self.shape

    def simplify(self, x: Value) -> Any:
        if self.window.is_whole(x.shape):
            return reshape(x, self.shape)
        if isinstance(x.node.op, WindowRead) and 0 not in self.size:
            return self.window.within(x.node.op.window).read(x.operands[0])
        if x.node.kind == "Pack" and len(x.shape or ()) == 1 and self.size == (1,):
            return reshape(x.operands[self.start[0]], self.shape)
        return None

    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        return x[self.key]

    def prepare(self, context: Any) -> Callable[..., Any]:
        return operator.itemgetter(self.key)

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        if x.spec.is_static:
            return (self.window.among_zeros(dy, x.shape),)
        return (ops._SliceUpdate(ops.ZerosLike(x), dy, **self.attrs),)


@register("_SliceUpdate", "input: T, value: T -> output: T")
class WindowUpdate(_Windowed):
    fresh = True

    def infer(self, x: Value, value: Value) -> Any:
        return x.shape

    def simplify(self, x: Value, value: Value) -> Any:
        if isinstance(x.node.op, WindowUpdate) and x.node.op.window == self.window:
            return ops._SliceUpdate(x.operands[0], value, **self.attrs)  # As in `x[1:] += y`.
        if not self.window.is_whole(x.shape):
            return None
        return reshape(ops.BroadcastTo(value, np.array(self.shape, INT64)), x.shape)

    def kernel(self, xp: ArrayNamespace, x: Array, value: Array, out: Array = None) -> Array:
        return assign(xp, xp.array(x) if out is None else out, self.key, value)

    def gradient(self, dy: Value, y: Value, x: Value, value: Value) -> tuple[Value, Value]:
        kept = ops._SliceUpdate(dy, zero(dy.dtype), **self.attrs)
        return kept, unbroadcast(self.window.read(dy), value)


@register("_Index", "input: T, index: Tindex -> output: T", Tindex=INDEX)
class Index(Op):
    """One position along `axis`, known only at run time. A negative one counts from the end."""

    axis: int
    portable = False

    def infer(self, x: Value, index: Value) -> Sizes:
        return with_size(x.shape, self.axis)

    def simplify(self, x: Value, index: Value) -> Any:
        if index.constant is None or not x.spec.is_static:
            return None
        position, size = int(index.constant), x.shape[self.axis]
        is_valid = -size <= position < size
        return Window.of(along(self.axis, position), x.shape).read(x) if is_valid else None

    def kernel(self, xp: ArrayNamespace, x: Array, index: Array) -> Array:
        return x[along(self.axis, int(index))]

    def gradient(self, dy: Value, y: Value, x: Value, index: Value) -> tuple[Value]:
        return (ops._IndexUpdate(ops.ZerosLike(x), index, dy, axis=self.axis),)


@register("_IndexUpdate", "input: T, index: Tindex, value: T -> output: T", Tindex=INDEX)
class IndexUpdate(Op):
    """The input, with `value` broadcast into the place that `_Index` reads."""

    axis: int
    portable = False
    fresh = True

    def infer(self, x: Value, index: Value, value: Value) -> Any:
        return x.shape

    def kernel(
        self, xp: ArrayNamespace, x: Array, index: Array, value: Array, out: Array = None
    ) -> Array:
        return assign(np, np.array(x) if out is None else out, along(self.axis, int(index)), value)

    def gradient(self, dy: Value, y: Value, x: Value, index: Value, value: Value) -> Any:
        kept = ops._IndexUpdate(dy, index, zero(dy.dtype), axis=self.axis)
        return kept, None, unbroadcast(ops._Index(dy, index, axis=self.axis), value)


@register("_Row", "buffer: T, index: Tindex -> item: T", Tindex=INDEX)
class Row(Op):
    """An item of a list that is kept as one tensor. The index cannot be negative."""

    portable = False

    def infer(self, buffer: Value, index: Value) -> Any:
        return buffer.shape[1:]

    def kernel(self, xp: ArrayNamespace, buffer: Array, index: Array) -> Array:
        check_indices(index, len(buffer), "index")
        return buffer[int(index)]


@register("_SetRow", "buffer: T, index: Tindex, item: T -> output: T", Tindex=INDEX)
class SetRow(Op):
    portable = False
    fresh = True

    def infer(self, buffer: Value, index: Value, item: Value) -> Any:
        return buffer.shape

    def kernel(self, xp: ArrayNamespace, buffer: Array, index: Array, item: Array) -> Array:
        check_indices(index, len(buffer), "index")
        return assign(np, np.array(buffer), int(index), item)


def box(shape: Sizes, begin: Sequence[int], size: Sequence[int]) -> tuple[slice, ...]:
    """The key of a Slice. A size of -1 takes the rest of its axis."""
    if len(begin) == len(size) == len(shape):
        key = []
        for start, count, total in zip(begin, size, shape, strict=True):
            stop = total if count == -1 else start + count
            if not 0 <= start <= stop <= total:
                break
            key.append(slice(start, stop))
        else:
            return tuple(key)
    raise InvalidArgumentError(
        f"A slice of size {list(size)} from {list(begin)} does not fit shape {list(shape)}"
    )


def unslice(dy: Value, x: Value, begin: Value) -> Any:
    """The gradient of a Slice of `x`."""
    after = shape_of(x, begin.dtype) - shape_of(dy, begin.dtype) - begin
    return ops.Pad(dy, ops.Pack([begin, after], axis=1))


@register("_DynamicSlice", "input: T, begin: Index -> output: T", Index=INDEX)
class DynamicSlice(Op):
    """A Slice whose size is known, but whose place is not."""

    size: tuple[int, ...]
    portable = False

    def infer(self, x: Value, begin: Value) -> Sizes:
        return self.size

    def simplify(self, x: Value, begin: Value) -> Any:
        if begin.constant is None or not x.spec.is_static:
            return None
        return ops.Slice(x, begin, np.array(self.size, begin.dtype))

    def kernel(self, xp: ArrayNamespace, x: Array, begin: Array) -> Array:
        return x[box(x.shape, read_vector(begin, "begin"), self.size)]

    def gradient(self, dy: Value, y: Value, x: Value, begin: Value) -> tuple[Value]:
        return (unslice(dy, x, begin),)


@register("_SlidingWindows", "input: T -> output: T")
class SlidingWindows(Op):
    """A view of each run of `size` elements along `axis`. A new last axis goes along the run."""

    axis: int
    size: int

    def infer(self, x: Value) -> Sizes:
        return (*with_size(x.shape, self.axis, x.shape[self.axis] - self.size + 1), self.size)

    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        if xp is np:
            return np.lib.stride_tricks.sliding_window_view(x, self.size, self.axis)
        places = xp.arange(x.shape[self.axis] - self.size + 1)[:, None] + xp.arange(self.size)
        return xp.moveaxis(xp.take(x, places, self.axis), self.axis + 1, -1)

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (ops._OverlapAdd(dy, axis=self.axis, size=self.size),)


@register("_OverlapAdd", "input: T -> output: T", T=NUMERIC)
class OverlapAdd(Canonical):
    """Adds sliding windows up, each in its place."""

    axis: int
    size: int
    fresh = True
    portable = False

    def _shape(self, windows: Sizes) -> Sizes:
        return with_size(windows[:-1], self.axis, windows[self.axis] + self.size - 1)

    def infer(self, x: Value) -> Sizes:
        return self._shape(x.shape)

    def canonical(self, x: Value) -> Any:
        """Rows that are made one too long, and then cut again, each lie one place further on."""
        last, length = len(x.shape) - 1, self._shape(x.shape)[self.axis]
        others = [axis for axis in range(last) if axis != self.axis]
        sizes = [x.shape[axis] for axis in others]
        short, long = sorted([self.axis, last], key=lambda axis: x.shape[axis])
        rows = x.shape[short]
        paddings = np.array([*[(0, 0)] * last, (0, rows)], INT64)
        padded = ops.Pad(ops.Transpose(x, [*others, short, long]), paddings)
        flat = reshape(padded, [*sizes, rows * (length + 1)])
        cut = Window.of((..., slice(rows * length)), flat.shape).read(flat)
        total = ops.Sum(reshape(cut, [*sizes, rows, length]), last - 1)
        return ops.Transpose(total, np.argsort([*others, self.axis]))

    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        total, count = np.zeros(self._shape(x.shape), x.dtype), x.shape[self.axis]
        for start in range(self.size):
            total[along(self.axis, slice(start, start + count))] += x[..., start]
        return total

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (ops._SlidingWindows(dy, axis=self.axis, size=self.size),)
