"""Ops that read a tensor's shape, or give the same elements another one."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError, UnimplementedError
from repertory.graph.op import Op, register
from repertory.graph.tensors import (
    COMPLEX,
    Array,
    ArrayNamespace,
    Shape,
    TensorSpec,
)
from repertory.graph.value import Value, ops
from repertory.kernels.broadcasting import unbroadcast
from repertory.kernels.elementwise import broadcast_shapes
from repertory.kernels.layout import (
    Canonical,
    Sizes,
    index_types,
    read_axis,
    read_sizes,
    read_vector,
    reshape,
    reshape_like,
    wrap_axis,
)


class _Measure(Op):
    differentiable = False

    def measure(self, shape: Any) -> Any:
        raise NotImplementedError

    def is_known(self, spec: TensorSpec) -> bool:
        return spec.is_static

    def infer(self, x: Value) -> Sizes:
        return tuple(np.shape(self.measure(x.shape)))

    def simplify(self, x: Value) -> Value | None:
        if not self.is_known(x.spec):
            return None
        try:
            return x.builder.constant(self.kernel(np, x))
        except OverflowError:
            return None

    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        return np.array(self.measure(x.shape), self.output_dtypes[0])


@register("Shape", "input: T -> output: out_type", **index_types("out_type"))
class ShapeOf(_Measure):
    def measure(self, shape: Any) -> Any:
        return shape


@register("Size", "input: T -> output: out_type", **index_types("out_type"))
class Size(_Measure):
    def measure(self, shape: Any) -> Any:
        return math.prod(shape)


@register("Rank", "input: T -> output: int32")
class Rank(_Measure):
    def measure(self, shape: Any) -> Any:
        return len(shape)

    def is_known(self, spec: TensorSpec) -> bool:
        return spec.shape is not None


@register("ShapeN", "input: N * T -> output: N * out_type", **index_types("out_type"))
class ShapeN(Op):
    differentiable = False

    def expand(self, xs: list[Value]) -> list[Value]:
        return [ops.Shape(x, out_type=self.attrs["out_type"]) for x in xs]

    simplify = expand


def _without_ones(shape: Sizes) -> list[int]:
    return [size for size in shape if size != 1]


class _Reshaping(Canonical):
    def target(self, shape: Sizes, *arguments: Array) -> Sizes:
        raise NotImplementedError

    def infer(self, x: Value, *arguments: Value) -> Sizes:
        return self.target(x.shape, *(value.constant for value in arguments))

    def canonical(self, x: Value, *arguments: Value) -> Value | None:
        return reshape(x, self.infer(x, *arguments))

    def kernel(self, xp: ArrayNamespace, x: Array, *arguments: Array) -> Array:
        return x.reshape(self.target(x.shape, *arguments))

    def gradient(self, dy: Value, y: Value, x: Value, *arguments: Value) -> tuple[Value]:
        return (reshape_like(dy, x),)


@register("Reshape", "tensor: T, shape: Tshape -> output: T", **index_types("Tshape"))
class Reshape(_Reshaping):
    static = ("shape",)

    def target(self, shape: Sizes, *arguments: Array) -> Sizes:
        (wanted,) = arguments
        sizes = read_vector(wanted if wanted.ndim else wanted.reshape(1), "shape")
        count = math.prod(shape)
        if -1 in sizes:
            # Sizes of zero are left out on both sides, so that an empty tensor has an answer too.
            given = math.prod([size for size in shape if size]) if 0 in sizes else count
            known = math.prod([size for size in sizes if size > 0])
            sizes[sizes.index(-1)] = given // known
        if math.prod(sizes) != count or (sizes and min(sizes) < 0):
            raise InvalidArgumentError(
                f"Cannot reshape a tensor of shape {list(shape)}, which has {count} values, to "
                f"{wanted.tolist()}"
            )
        return tuple(sizes)

    def canonical(self, x: Value, *arguments: Value) -> Value | None:
        shape = self.infer(x, *arguments)
        if shape == x.shape:
            return x
        if x.node.kind == "Reshape" and x.operands[0].spec.is_static:
            return reshape(x.operands[0], shape)
        if x.node.kind == "_Slice" and _without_ones(shape) == _without_ones(x.shape):
            sliced: Value = ops._Slice(*x.operands, **{**x.node.attrs, "shape": shape})
            return sliced
        return None if arguments[0].constant.tolist() == list(shape) else reshape(x, shape)

    def kernel(self, xp: ArrayNamespace, x: Array, *arguments: Array) -> Array:
        (wanted,) = arguments
        if wanted.ndim == 1:
            sizes = wanted.tolist()
            if math.prod(sizes) == x.size and (not sizes or min(sizes) >= 0):
                return x.reshape(sizes)
        return x.reshape(self.target(x.shape, wanted))


@register("ExpandDims", "input: T, dim: Tdim -> output: T", **index_types("Tdim"))
class ExpandDims(_Reshaping):
    static = ("dim",)

    def target(self, shape: Sizes, *arguments: Array) -> Sizes:
        axis = read_axis(arguments[0], len(shape) + 1)
        return (*shape[:axis], 1, *shape[axis:])


@register("Squeeze", "input: T -> output: T")
class Squeeze(_Reshaping):
    squeeze_dims: tuple[int, ...] = ()

    def target(self, shape: Sizes, *arguments: Array) -> Sizes:
        if not self.squeeze_dims:
            return tuple(_without_ones(shape))
        axes = [wrap_axis(axis, len(shape)) for axis in self.squeeze_dims]
        for axis in axes:
            if shape[axis] != 1:
                raise InvalidArgumentError(
                    f"Cannot squeeze axis {axis} of shape {list(shape)}: its size is not 1"
                )
        return tuple([size for axis, size in enumerate(shape) if axis not in axes])


def _read_permutation(perm: Array, rank: int) -> list[int]:
    axes = [axis + rank if axis < 0 else axis for axis in read_vector(perm, "perm")]
    if sorted(axes) != list(range(rank)):
        raise InvalidArgumentError(f"perm {perm.tolist()} is not a permutation of {rank} axes")
    return axes


@register("Transpose", "x: T, perm: Tperm -> y: T", **index_types("Tperm"))
class Transpose(Canonical):
    static = ("perm",)

    def infer(self, x: Value, perm: Value) -> Sizes:
        return tuple([x.shape[axis] for axis in _read_permutation(perm.constant, len(x.shape))])

    def canonical(self, x: Value, perm: Value) -> Any:
        axes = _read_permutation(perm.constant, len(x.shape))
        moved = [axis for axis in axes if x.shape[axis] != 1]
        if moved == sorted(moved):
            return reshape(x, self.infer(x, perm))
        if x.node.kind == "Transpose" and (inner := x.operands[1].constant) is not None:
            first = _read_permutation(inner, len(axes))
            return ops.Transpose(x.operands[0], [first[axis] for axis in axes])
        return None if axes == perm.constant.tolist() else ops.Transpose(x, axes)

    def kernel(self, xp: ArrayNamespace, x: Array, perm: Array) -> Array:
        return x.transpose(read_vector(perm, "perm"))

    def gradient(self, dy: Value, y: Value, x: Value, perm: Value) -> tuple[Value]:
        axes = ops.FloorMod(perm, ops.Size(perm, out_type=perm.dtype))
        return (ops.Transpose(dy, ops.InvertPermutation(axes)),)


@register("ConjugateTranspose", "x: T, perm: Tperm -> y: T", **index_types("Tperm"))
class ConjugateTranspose(Op):
    def expand(self, x: Value, perm: Value) -> Any:
        return ops.Transpose(ops.Conj(x) if x.dtype in COMPLEX else x, perm)

    simplify = expand


@register("InvertPermutation", "x: T -> y: T", **index_types("T"))
class InvertPermutation(Op):
    differentiable = False
    portable = False

    def infer(self, x: Value) -> Shape:
        return tuple(x.shape)

    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        if x.ndim != 1 or not np.array_equal(np.sort(x), np.arange(x.size)):
            raise InvalidArgumentError(f"{x} is not a vector that holds each of its indices once")
        return np.argsort(x).astype(x.dtype)


def check_broadcast(shape: Sizes, target: Sizes) -> None:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(size not in (1, wanted) for size, wanted in pairs):
        raise InvalidArgumentError(f"Cannot broadcast shape {list(shape)} to {list(target)}")


@register("BroadcastTo", "input: T, shape: Tidx -> output: T", **index_types("Tidx"))
class BroadcastTo(Canonical):
    static = ("shape",)

    def infer(self, x: Value, shape: Value) -> Sizes:
        sizes = read_sizes(shape.constant, "shape")
        check_broadcast(x.shape, sizes)
        return sizes

    def canonical(self, x: Value, shape: Value) -> Any:
        sizes = self.infer(x, shape)
        if math.prod(sizes) == math.prod(x.shape) != 0 or sizes == x.shape:
            return reshape(x, sizes)
        return ops.BroadcastTo(x.operands[0], shape) if x.node.kind == "BroadcastTo" else None

    def kernel(self, xp: ArrayNamespace, x: Array, shape: Array) -> Array:
        return xp.broadcast_to(x, read_sizes(shape, "shape"))

    def gradient(self, dy: Value, y: Value, x: Value, shape: Value) -> tuple[Value]:
        return (unbroadcast(dy, x),)


@register("BroadcastArgs", "s0: T, s1: T -> r0: T", **index_types("T"))
class BroadcastArgs(Op):
    differentiable = False
    portable = False

    def infer(self, first: Value, second: Value) -> Sizes:
        return (max(*first.shape, *second.shape),)

    def kernel(self, xp: ArrayNamespace, first: Array, second: Array) -> Array:
        shape = broadcast_shapes(read_sizes(first, "s0"), read_sizes(second, "s1"))
        return np.array(shape, first.dtype)


@register("EnsureShape", "input: T -> output: T")
class EnsureShape(Canonical):
    shape: Shape
    infers_partially = True

    def infer(self, x: Value) -> TensorSpec:
        if x.spec.is_static:
            return self.canonical(x).spec
        return x.spec if self.shape is None else x.spec._replace(shape=self.shape)

    def canonical(self, x: Value) -> Value:
        self.kernel(np, x)
        return x

    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        wanted = TensorSpec(x.dtype, self.shape)
        if not wanted.admits(x.shape):
            raise InvalidArgumentError(f"Expected {wanted}, but got shape {list(x.shape)}")
        return x

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (dy,)


@register("PlaceholderWithDefault", "input: dtype -> output: dtype")
@register(
    "GuaranteeConst Copy CopyHost DebugGradientIdentity DebugIdentity DebugIdentityV2",
    "input: T -> output: T",
)
@register("DeepCopy", "x: T -> y: T")
class PassThrough(Op):
    def expand(self, x: Value) -> Value:
        return x

    simplify = expand

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (dy,)


@register("PreventGradient", "input: T -> output: T")
class PreventGradient(Op):
    message: str = ""

    def expand(self, x: Value) -> Value:
        return x

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        raise UnimplementedError(f"The graph forbids a gradient here: {self.message}")
