"""Undoing a broadcast, which is what the gradient of a broadcasting op has to do."""

from __future__ import annotations

import itertools

from repertory.errors import InvalidArgumentError
from repertory.graph.op import Op, register
from repertory.graph.tensors import NUMERIC, Array, ArrayNamespace
from repertory.graph.value import Value, ops
from repertory.kernels.elementwise import add_up, broadcast_shapes
from repertory.kernels.layout import index_type, shape_of


def unbroadcast(gradient: Value, like: Value) -> Value:
    """Sum `gradient` over the axes along which `like` was broadcast, giving `like`'s shape."""
    if like.spec.is_static and gradient.shape == like.shape:
        return gradient
    summed: Value = ops._SumToShape(gradient, shape_of(like))
    return summed


def _stretched_axes(wide: tuple[int, ...], narrow: tuple[int, ...]) -> tuple[int, ...]:
    if broadcast_shapes(wide, narrow) != wide:
        raise InvalidArgumentError(f"A gradient of shape {wide} does not fit an input of {narrow}")
    padded = (1,) * (len(wide) - len(narrow)) + narrow
    return tuple([axis for axis, size in enumerate(padded) if size != wide[axis]])


@register("_SumToShape", "x: T, shape: int64 -> y: T", T=NUMERIC)
class SumToShape(Op):
    static = ("shape",)

    def infer(self, x: Value, shape: Value) -> tuple[int, ...]:
        return tuple(shape.constant.tolist())

    def simplify(self, x: Value, shape: Value) -> Value | None:
        if shape.constant is None or not x.spec.is_static:
            return None
        wanted = self.infer(x, shape)
        try:
            axes = _stretched_axes(x.shape, wanted)
        except InvalidArgumentError:
            return None
        if axes:
            x = ops.Sum(x, axes, keep_dims=len(wanted) == len(x.shape))
        return x if x.shape == wanted else ops.Reshape(x, shape)

    def kernel(self, xp: ArrayNamespace, x: Array, shape: Array) -> Array:
        wanted = tuple(shape.tolist())
        if x.shape == wanted:
            return x
        return add_up(x, _stretched_axes(x.shape, wanted)).reshape(wanted)

    def gradient(self, dy: Value, y: Value, x: Value, shape: Value) -> tuple[Value]:
        return (ops.BroadcastTo(dy, shape_of(x)),)


@register("BroadcastGradientArgs", "s0: T, s1: T -> r0: T, r1: T", T=index_type("T"))
class BroadcastGradientArgs(Op):
    """For each of two shapes, the axes of their broadcast along which it has size one."""

    static = ("s0", "s1")
    differentiable = False

    def kernel(self, xp: ArrayNamespace, first: Array, second: Array) -> list[Array]:
        if first.ndim != 1 or second.ndim != 1:
            raise InvalidArgumentError("Both shapes must be vectors")
        shapes = tuple(first.tolist()), tuple(second.tolist())
        rank = len(broadcast_shapes(*shapes)) if shapes[0] != shapes[1] else 0
        results = []
        for shape in shapes:
            sizes = itertools.chain([1] * (rank - len(shape)), shape) if rank else ()
            axes = [axis for axis, size in enumerate(sizes) if size == 1]
            results.append(xp.asarray(axes, first.dtype))
        return results
