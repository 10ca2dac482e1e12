"""Matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import Op, register
from repertory.graph.tensors import BOOL, FLOAT32, NUMERIC, Array, ArrayNamespace
from repertory.graph.value import Value, ops
from repertory.kernels.broadcasting import unbroadcast
from repertory.kernels.elementwise import broadcast_shapes, cast, conj

_DTYPES = NUMERIC | {BOOL}


def matrix_product(xp: ArrayNamespace, a: Array, b: Array) -> Array:
    """`a @ b`, by the way that reaches BLAS in the fewest calls."""
    if a.dtype == np.float16:
        return matrix_product(xp, a.astype(FLOAT32), b.astype(FLOAT32)).astype(a.dtype)
    if a.ndim > 2 and b.ndim == 2:
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return xp.matmul(rows, b).reshape(*a.shape[:-1], b.shape[1])
    return xp.matmul(a, b)


def _product_shape(a: tuple[int, ...], b: tuple[int, ...], flip_a: bool, flip_b: bool) -> Any:
    if len(a) < 2 or len(b) < 2:
        raise InvalidArgumentError(f"Both inputs need at least two dimensions: {a} and {b}")
    rows, inner_a = a[:-3:-1] if flip_a else a[-2:]
    inner_b, columns = b[:-3:-1] if flip_b else b[-2:]
    if inner_a != inner_b:
        raise InvalidArgumentError(f"Matrix size-incompatible: In[0]: {a}, In[1]: {b}")
    return (*broadcast_shapes(a[:-2], b[:-2]), rows, columns)


def _untransposed(x: Value, flag: bool) -> tuple[Value, bool]:
    """If `x` is something with its last two axes swapped: that thing, and the opposite flag."""
    if x.node.kind == "Transpose" and not x.node.control_inputs:
        source, order = x.operands
        axes = [] if order.constant is None else order.constant.ravel().tolist()
        if axes == [*range(len(axes) - 2), len(axes) - 1, len(axes) - 2]:
            return source, not flag
    return x, flag


def _product_gradients(
    multiply: Callable[..., Value], dz: Value, a: Value, b: Value, flip_a: bool, flip_b: bool
) -> tuple[Value, Value]:
    """`multiply(a, b, flip_a, flip_b)` makes a product of the kind being differentiated."""
    da = multiply(b, dz, flip_b, True) if flip_a else multiply(dz, b, False, not flip_b)
    db = multiply(dz, a, True, flip_a) if flip_b else multiply(a, dz, not flip_a, False)
    return da, db


def _matmul(a: Value, b: Value, flip_a: bool, flip_b: bool) -> Value:
    product: Value = ops.MatMul(a, b, transpose_a=flip_a, transpose_b=flip_b)
    return product


def batch_matmul(a: Value, b: Value, adjoint_a: bool = False, adjoint_b: bool = False) -> Value:
    product: Value = ops.BatchMatMulV2(a, b, adj_x=adjoint_a, adj_y=adjoint_b)
    return product


@register("MatMul", "a: T, b: T -> product: T", T=_DTYPES)
class MatMul(Op):
    transpose_a: bool = False
    transpose_b: bool = False
    fresh = True

    def infer(self, a: Any, b: Any) -> Any:
        if len(a.shape) != 2 or len(b.shape) != 2:
            raise InvalidArgumentError(f"Both inputs must be matrices: {a.shape} and {b.shape}")
        return _product_shape(a.shape, b.shape, self.transpose_a, self.transpose_b)

    def simplify(self, a: Value, b: Value) -> Value | None:
        left, flip_a = _untransposed(a, self.transpose_a)
        right, flip_b = _untransposed(b, self.transpose_b)
        return None if left is a and right is b else _matmul(left, right, flip_a, flip_b)

    def kernel(self, xp: ArrayNamespace, a: Array, b: Array) -> Array:
        self.infer(a, b)
        return matrix_product(xp, a.T if self.transpose_a else a, b.T if self.transpose_b else b)

    def prepare(self, context: Any) -> Callable[..., Any]:
        general = super().prepare(context)
        if self.output_dtypes[0] == np.float16:
            return general
        flip_a, flip_b = self.transpose_a, self.transpose_b

        def kernel(a: Array, b: Array) -> Array:
            if a.ndim == 2 == b.ndim and a.shape[not flip_a] == b.shape[flip_b]:
                return (a.T if flip_a else a) @ (b.T if flip_b else b)
            return general(a, b)

        return kernel

    def gradient(self, dz: Value, z: Value, a: Value, b: Value) -> tuple[Value, Value]:
        return _product_gradients(_matmul, dz, conj(a), conj(b), self.transpose_a, self.transpose_b)


@register("BatchMatMul BatchMatMulV2", "x: T, y: T -> output: T", T=_DTYPES)
class BatchMatMul(Op):
    """The second version broadcasts the batch axes."""

    adj_x: bool = False
    adj_y: bool = False
    fresh = True

    def infer(self, x: Any, y: Any) -> Any:
        if self.definition.name == "BatchMatMul" and x.shape[:-2] != y.shape[:-2]:
            raise InvalidArgumentError(f"The batch axes of {x.shape} and {y.shape} differ")
        return _product_shape(x.shape, y.shape, self.adj_x, self.adj_y)

    def simplify(self, x: Value, y: Value) -> Any:
        if x.dtype.kind == "c" or not (x.spec.is_static and y.spec.is_static):
            return None
        try:
            shape = self.infer(x, y)
        except InvalidArgumentError:
            return None
        if len(shape) == 2:
            return _matmul(x, y, self.adj_x, self.adj_y)
        if len(y.shape) == 2 and not self.adj_x:
            rows = ops.Reshape(x, [math.prod(x.shape[:-1]), x.shape[-1]])
            return ops.Reshape(_matmul(rows, y, False, self.adj_y), shape)
        left, flip_x = _untransposed(x, self.adj_x)
        right, flip_y = _untransposed(y, self.adj_y)
        return None if left is x and right is y else batch_matmul(left, right, flip_x, flip_y)

    def kernel(self, xp: ArrayNamespace, x: Array, y: Array) -> Array:
        self.infer(x, y)
        x = x.conj().mT if self.adj_x else x
        return matrix_product(xp, x, y.conj().mT if self.adj_y else y)

    def gradient(self, dz: Value, z: Value, x: Value, y: Value) -> tuple[Value, Value]:
        dx, dy = _product_gradients(batch_matmul, dz, x, y, self.adj_x, self.adj_y)
        return unbroadcast(dx, x), unbroadcast(dy, y)


@register("BatchMatMulV3", "x: Ta, y: Tb -> output: Tout", Ta=NUMERIC, Tb=NUMERIC, Tout=NUMERIC)
class MixedBatchMatMul(Op):
    adj_x: bool = False
    adj_y: bool = False

    def expand(self, x: Value, y: Value) -> Value:
        dtype = self.output_dtypes[0]
        return batch_matmul(cast(x, dtype), cast(y, dtype), self.adj_x, self.adj_y)
