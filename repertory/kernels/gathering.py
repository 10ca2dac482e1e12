"""Reading the elements or slices that a tensor of indices names."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import Op, register
from repertory.graph.tensors import INDEX, INT64, INTEGER, Array, ArrayNamespace
from repertory.graph.value import Value, ops
from repertory.kernels.layout import (
    Canonical,
    Sizes,
    along,
    check_indices,
    check_rank,
    read_axis,
    read_sizes,
    reshape,
    shape_of,
    zeros,
)
from repertory.kernels.subarrays import Window
from repertory.mailbox.breathing import breathe

POLICIES = {"", "DEFAULT", "ERROR", "IGNORE"}
_BATCH_ELEMENTS = 2**16


def take(params: Array, indices: Array, axis: int = 0) -> Array:
    """A new array. The indices have been checked."""
    if params.flags.c_contiguous and params.flags.aligned:
        return params.take(indices, axis)
    return params[along(axis, np.asarray(indices)[None])][along(axis, 0)]  # `take` would copy.


def batches_of_rows(count: int, width: int) -> Iterator[slice]:
    """A few rows at a time, so that what is made for each element stays small."""
    step = max(_BATCH_ELEMENTS // max(width, 1), 1)
    for start in range(0, count, step):
        breathe()
        yield slice(start, start + step)


def combine_rows(ufunc: np.ufunc, target: Array, rows: Array, updates: Array) -> None:
    """Fold each of `updates` into its row of a new C-ordered `target`, in order."""
    width = math.prod(target.shape[1:])
    rows = rows.reshape(-1).astype(np.intp, copy=False)
    matrix, updates = target.reshape(len(target), width), updates.reshape(len(rows), width)
    for part in batches_of_rows(len(rows), width):
        if width >= 512:
            for row, update in zip(rows[part].tolist(), updates[part], strict=True):
                ufunc(matrix[row], update, out=matrix[row])
        else:  # `at` is quick only on vectors.
            places = rows[part] if width == 1 else rows[part, None] * width + np.arange(width)
            ufunc.at(matrix.reshape(-1), places.reshape(-1), updates[part].reshape(-1))


def gather_plan(params: Sizes, indices: Sizes, axis: int, batch_dims: int) -> tuple[int, Sizes]:
    """The number of batch axes and the result's shape."""
    batch = batch_dims + len(indices) if batch_dims < 0 else batch_dims
    if not 0 <= batch <= min(axis, len(indices)):
        raise InvalidArgumentError(
            f"Cannot gather from shape {list(params)} along axis {axis}, with indices of shape "
            f"{list(indices)} and batch_dims={batch_dims}"
        )
    if params[:batch] != indices[:batch]:
        raise InvalidArgumentError(
            f"The first {batch} sizes of params {list(params)} and indices {list(indices)} differ"
        )
    return batch, params[:axis] + indices[batch:] + params[axis + 1 :]


def _rows(params: Sizes, indices: Array, axis: int, batch: int) -> Array:
    """Each index as a row of the params, with their axes up to `axis` flattened."""
    count, outer = math.prod(params[:batch]), math.prod(params[batch:axis])
    starts = np.arange(count * outer).reshape(count, outer, 1) * params[axis]
    return starts + indices.reshape(count, 1, math.prod(indices.shape[batch:])).astype(np.intp)


def gather(params: Array, indices: Array, axis: int, batch_dims: int) -> Array:
    if not batch_dims:
        check_indices(indices, params.shape[axis])
        return take(params, indices, axis)
    batch, shape = gather_plan(params.shape, indices.shape, axis, batch_dims)
    check_indices(indices, params.shape[axis])
    table = params.reshape((math.prod(params.shape[: axis + 1]), *params.shape[axis + 1 :]))
    return take(table, _rows(params.shape, indices, axis, batch)).reshape(shape)


@register(
    "GatherV2",
    "params: Tparams, indices: Tindices, axis: Taxis -> output: Tparams",
    Tindices=INTEGER,
    Taxis=INDEX,
)
class Gather(Canonical):
    batch_dims: int = 0
    static = ("axis",)
    portable = False
    fresh = True

    def plan(self, params: Value, indices: Value, axis: Value) -> tuple[int, int, Sizes]:
        position = read_axis(axis.constant, len(params.shape))
        return position, *gather_plan(params.shape, indices.shape, position, self.batch_dims)

    def infer(self, params: Value, indices: Value, axis: Value) -> Sizes:
        return self.plan(params, indices, axis)[2]

    def canonical(self, params: Value, indices: Value, axis: Value) -> Any:
        position, batch, shape = self.plan(params, indices, axis)
        if not batch and (span := _as_slice(indices.constant)):
            check_indices(indices.constant, params.shape[position])
            return reshape(Window.of(along(position, span), params.shape).read(params), shape)
        if (position, batch) == (axis.constant.tolist(), self.batch_dims):
            return None
        return ops.GatherV2(params, indices, position, batch_dims=batch)

    def kernel(self, xp: ArrayNamespace, params: Array, indices: Array, axis: Array) -> Array:
        return gather(params, indices, read_axis(axis, params.ndim), self.batch_dims)

    def gradient(self, dy: Value, y: Value, params: Value, indices: Value, axis: Value) -> Any:
        return (ops._GatherGrad(dy, indices, axis, shape_of(params), batch_dims=self.batch_dims),)


def _as_slice(indices: Array | None) -> slice | None:
    """The slice that does the same, if the indices are known and consecutive."""
    if indices is None or not indices.size:
        return None
    flat = indices.reshape(-1).astype(INT64)
    return slice(int(flat[0]), int(flat[-1]) + 1) if (np.diff(flat) == 1).all() else None


@register("Gather", "params: Tparams, indices: Tindices -> output: Tparams", Tindices=INDEX)
class OldGather(Op):
    def expand(self, params: Value, indices: Value) -> Any:
        return ops.GatherV2(params, indices, 0)

    simplify = expand


@register("_GatherGrad", "dy: T, indices: Tindices, axis: Taxis, shape: int64 -> output: T")
class GatherGrad(Op):
    """Add each slice of `dy` to the place in zeros of `shape` that GatherV2 took it from."""

    batch_dims: int = 0
    static = ("axis", "shape")
    portable = False
    fresh = True

    def infer(self, dy: Value, indices: Value, axis: Value, shape: Value) -> Sizes:
        return read_sizes(shape.constant, "shape")

    def kernel(
        self, xp: ArrayNamespace, dy: Array, indices: Array, axis: Array, shape: Array
    ) -> Array:
        sizes = read_sizes(shape, "shape")
        position = read_axis(axis, len(sizes))
        batch, _ = gather_plan(sizes, indices.shape, position, self.batch_dims)
        check_indices(indices, sizes[position])
        result = np.zeros(sizes, dy.dtype)
        table = result.reshape(math.prod(sizes[: position + 1]), math.prod(sizes[position + 1 :]))
        combine_rows(np.add, table, _rows(sizes, indices, position, batch), dy)
        return result

    def gradient(self, dy: Value, y: Value, x: Value, indices: Value, *others: Value) -> Any:
        return (ops.GatherV2(dy, indices, others[0], batch_dims=self.batch_dims),)


def slices_shape(shape: Sizes, indices: Sizes) -> Sizes:
    """The shape of what the index vectors along the last axis of `indices` select."""
    check_rank(shape, 1, "The tensor")
    check_rank(indices, 1, "indices")
    if indices[-1] > len(shape):
        raise InvalidArgumentError(
            f"Index vectors of length {indices[-1]} are too long for shape {list(shape)}"
        )
    return indices[:-1] + shape[indices[-1] :]


def locate(indices: Array, shape: Sizes, policy: str) -> tuple[Array, Array | None]:
    """Index vectors as a matrix. If bad ones are to be ignored: the rest, and which those are."""
    depth = indices.shape[-1]
    matrix = indices.reshape(math.prod(indices.shape[:-1]), depth).astype(np.intp, copy=False)
    is_bad = matrix.view(np.uintp) >= np.array(shape[:depth], np.uintp)
    if not is_bad.any():
        return matrix, None
    is_good = ~is_bad.any(axis=1)
    if policy != "IGNORE":
        first = int(is_good.argmin())
        place = [int(i) for i in np.unravel_index(first, indices.shape[:-1])]
        raise InvalidArgumentError(
            f"indices{place or ''} = {matrix[first].tolist()} does not index into shape "
            f"{list(shape)}"
        )
    return matrix[is_good], is_good


def gather_nd(params: Array, indices: Array, policy: str = "") -> Array:
    shape = slices_shape(params.shape, indices.shape)
    if not indices.shape[-1]:
        return np.broadcast_to(params, shape).copy()
    matrix, is_good = locate(indices, params.shape, policy)
    found = params[tuple(matrix.T)]
    if is_good is None:
        return found.reshape(shape)
    result = zeros(np, (len(is_good), *found.shape[1:]), params.dtype)
    result[is_good] = found
    return result.reshape(shape)


class Indexed(Op):
    """The base of the ops that take index vectors."""

    bad_indices_policy: str = ""
    portable = False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if self.bad_indices_policy not in POLICIES:
            raise InvalidArgumentError(
                f"bad_indices_policy must be ERROR or IGNORE, not {self.bad_indices_policy!r}"
            )

    @property
    def policy(self) -> dict[str, str]:
        return {"bad_indices_policy": self.bad_indices_policy}


@register("GatherNd", "params: Tparams, indices: Tindices -> output: Tparams", Tindices=INTEGER)
class GatherNd(Indexed):
    fresh = True

    def infer(self, params: Value, indices: Value) -> Sizes:
        return slices_shape(params.shape, indices.shape)

    def kernel(self, xp: ArrayNamespace, params: Array, indices: Array) -> Array:
        return gather_nd(params, indices, self.bad_indices_policy)

    def gradient(self, dy: Value, y: Value, params: Value, indices: Value) -> tuple[Value]:
        return (ops.ScatterNd(ops.Cast(indices, DstT=INT64), dy, shape_of(params), **self.policy),)
