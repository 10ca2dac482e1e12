"""Padding with a constant, or with a mirror image."""

from __future__ import annotations

from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import Op, register
from repertory.graph.tensors import Array, ArrayNamespace
from repertory.graph.value import Value, ops
from repertory.kernels.filling import sum_all
from repertory.kernels.layout import Canonical, Sizes, along, assign, index_types, shape_of, zero
from repertory.kernels.slicing import strided_slice

_PAD = "input: T, paddings: Tpaddings -> output: T"
_TYPES = index_types("Tpaddings")


def read_paddings(paddings: Array, rank: int, name: str = "paddings") -> list[list[int]]:
    if paddings.shape != (rank, 2):
        raise InvalidArgumentError(
            f"{name} must have shape [{rank}, 2], not {list(paddings.shape)}"
        )
    pairs: list[list[int]] = paddings.tolist()
    for before, after in pairs:
        if before < 0 or after < 0:
            raise InvalidArgumentError(f"{name} must not be negative, but is {pairs}")
    return pairs


def pad(xp: ArrayNamespace, x: Array, pairs: list[list[int]], value: Array) -> Array:
    """`np.pad` takes many times as long to start. Without a value, the margins are left unset."""
    sizes, key = [], []
    for size, (before, after) in zip(x.shape, pairs, strict=True):
        sizes.append(before + size + after)
        key.append(slice(before, before + size))
    blank = xp.empty(sizes, x.dtype) if value is None else xp.full(sizes, value, x.dtype)
    return assign(xp, blank, tuple(key), x)


@register("PadV2", "input: T, paddings: Tpaddings, constant_values: T -> output: T", **_TYPES)
class PadV2(Canonical):
    static = ("paddings",)
    fresh = True

    def pairs(self, x: Any, paddings: Array, value: Any) -> list[list[int]]:
        if value.shape:
            raise InvalidArgumentError(f"constant_values must be a scalar, not {list(value.shape)}")
        return read_paddings(paddings, len(x.shape))

    def infer(self, x: Value, paddings: Value, value: Value) -> Sizes:
        pairs = self.pairs(x, paddings.constant, value)
        return tuple([size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True)])

    def canonical(self, x: Value, paddings: Value, value: Value) -> Value | None:
        return x if self.infer(x, paddings, value) == x.shape else None

    def kernel(self, xp: ArrayNamespace, x: Array, paddings: Array, value: Array) -> Array:
        return pad(xp, x, self.pairs(x, paddings, value), value)

    def gradient(self, dy: Value, y: Value, x: Value, paddings: Value, value: Value) -> Any:
        inner = ops.Slice(dy, strided_slice(paddings, (..., 0)), shape_of(x, paddings.dtype))
        is_border = ops.PadV2(ops.Fill(shape_of(x), False), paddings, True)
        return inner, None, sum_all(ops.SelectV2(is_border, dy, 0))


@register("Pad", _PAD, **_TYPES)
class Pad(Op):
    def expand(self, x: Value, paddings: Value) -> Any:
        return ops.PadV2(x, paddings, zero(x.dtype))

    simplify = expand

    def gradient(self, dy: Value, y: Value, x: Value, paddings: Value) -> tuple[Value]:
        return (ops.Slice(dy, strided_slice(paddings, (..., 0)), shape_of(x, paddings.dtype)),)


class _Mirroring(Op):
    mode: str
    static = ("paddings",)

    def mirrors(self, size: int, before: int, after: int) -> tuple[slice, slice]:
        """The parts of an axis whose images pad it."""
        edge = int(self.mode == "REFLECT")
        if max(before, after) > max(size - edge, 0):
            raise InvalidArgumentError(
                f"Cannot pad an axis of size {size} by {before} and {after} in {self.mode} mode"
            )
        return slice(edge, edge + before), slice(size - edge - after, size - edge)

    def resized(self, shape: Sizes, paddings: Array) -> Sizes:
        """The result's shape, once the paddings have been checked."""
        sign = 1 if self.definition.name == "MirrorPad" else -1
        sizes = []
        for size, pair in zip(shape, read_paddings(paddings, len(shape)), strict=True):
            sizes.append(size + sign * sum(pair))
            self.mirrors(min(size, sizes[-1]), *pair)
        return tuple(sizes)

    def infer(self, x: Value, paddings: Value) -> Sizes:
        return self.resized(x.shape, paddings.constant)


@register("MirrorPad", _PAD, mode={"REFLECT", "SYMMETRIC"}, **_TYPES)
class MirrorPad(_Mirroring):
    fresh = True

    def kernel(self, xp: ArrayNamespace, x: Array, paddings: Array) -> Array:
        self.resized(x.shape, paddings)
        pairs = read_paddings(paddings, x.ndim)
        padded = pad(xp, x, pairs, None)
        for axis, (before, after) in enumerate(pairs):
            size = x.shape[axis]
            margins = slice(before), slice(before + size, None)
            for margin, part in zip(margins, self.mirrors(size, before, after), strict=True):
                source = along(axis, slice(part.start + before, part.stop + before))
                padded = assign(xp, padded, along(axis, margin), xp.flip(padded[source], axis))
        return padded

    def gradient(self, dy: Value, y: Value, x: Value, paddings: Value) -> tuple[Value]:
        return (ops.MirrorPadGrad(dy, paddings, mode=self.mode),)


@register("MirrorPadGrad", _PAD, mode={"REFLECT", "SYMMETRIC"}, **_TYPES)
class MirrorPadGrad(_Mirroring):
    portable = False

    def kernel(self, xp: ArrayNamespace, x: Array, paddings: Array) -> Array:
        for axis, (before, after) in enumerate(read_paddings(paddings, x.ndim)):
            if before or after:
                size = x.shape[axis] - before - after
                mirrors = self.mirrors(size, before, after)
                head, inner, tail = np.split(x, [before, before + size], axis)
                x = inner.copy()
                for part, image in zip(mirrors, (head, tail), strict=True):
                    x[along(axis, part)] += np.flip(image, axis)
        return x

    def gradient(self, dy: Value, y: Value, x: Value, paddings: Value) -> tuple[Value]:
        return (ops.MirrorPad(dy, paddings, mode=self.mode),)
