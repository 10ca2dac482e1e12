"""Writing to the elements or slices that a tensor of indices names. Later writes win."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.attrs import AttrDef
from repertory.graph.op import Op, register
from repertory.graph.tensors import BOOL, INTEGER, NUMERIC, REAL, STRING, Array, ArrayNamespace
from repertory.graph.value import Value, ops
from repertory.kernels.elementwise import where
from repertory.kernels.gathering import Indexed, combine_rows, locate, slices_shape, take
from repertory.kernels.layout import Sizes, check_indices, read_sizes, shape_of, zero, zeros

_FEW_PARTITIONS = 4  # A pass for each of these beats sorting.
COMBINERS = {
    "Update": None,
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Min": np.minimum,
    "Max": np.maximum,
}


def write_rows(ufunc: np.ufunc | None, target: Array, rows: Array, updates: Array) -> None:
    """Change rows of a new C-ordered `target`. Without a ufunc, replace them."""
    if ufunc is None:
        target[rows.reshape(-1)] = updates.reshape((rows.size, *target.shape[1:]))
    else:
        combine_rows(ufunc, target, rows, updates)


def check_updates(shape: Sizes, indices: Sizes, updates: Sizes) -> None:
    if (wanted := slices_shape(shape, indices)) != updates:
        raise InvalidArgumentError(
            f"Indices of shape {list(indices)} into shape {list(shape)} need updates of shape "
            f"{list(wanted)}, not {list(updates)}"
        )


def scatter_nd(
    ufunc: np.ufunc | None, target: Array, indices: Array, updates: Array, policy: str
) -> Array:
    """Change a new C-ordered `target`, and return it."""
    check_updates(target.shape, indices.shape, updates.shape)
    depth = indices.shape[-1]
    matrix, is_good = locate(indices, target.shape, policy)
    outer, inner = target.shape[:depth], target.shape[depth:]
    if is_good is not None:
        updates = updates.reshape((len(is_good), *inner))[is_good]
    strides = np.array([math.prod(outer[axis + 1 :]) for axis in range(depth)], np.intp)
    rows = matrix[:, 0] if depth == 1 else matrix @ strides
    write_rows(ufunc, target.reshape((math.prod(outer), *inner)), rows, updates)
    return target


@register(
    "ScatterNd",
    "indices: Tindices, updates: T, shape: Tindices -> output: T",
    T=NUMERIC | {BOOL, STRING},
    Tindices=INTEGER,
)
class ScatterNd(Indexed):
    static = ("shape",)
    fresh = True

    def infer(self, indices: Value, updates: Value, shape: Value) -> Sizes:
        sizes = read_sizes(shape.constant, "shape")
        check_updates(sizes, indices.shape, updates.shape)
        return sizes

    def kernel(self, xp: ArrayNamespace, indices: Array, updates: Array, shape: Array) -> Array:
        target = zeros(np, read_sizes(shape, "shape"), updates.dtype)
        return scatter_nd(np.add, target, indices, updates, self.bad_indices_policy)

    def gradient(self, dy: Value, y: Value, indices: Value, updates: Value, shape: Value) -> Any:
        return None, ops.GatherNd(dy, indices, **self.policy)


_SCATTER = "tensor: T, indices: Tindices, updates: T -> output: T"


@register("TensorScatterUpdate", _SCATTER, Tindices=INTEGER)
@register("TensorScatterAdd TensorScatterSub", _SCATTER, T=NUMERIC | {BOOL}, Tindices=INTEGER)
@register("TensorScatterMin TensorScatterMax", _SCATTER, T=REAL | {BOOL}, Tindices=INTEGER)
class TensorScatter(Indexed):
    fresh = True

    @property
    def action(self) -> str:
        return self.definition.name.removeprefix("TensorScatter")

    def infer(self, x: Value, indices: Value, updates: Value) -> Any:
        check_updates(x.shape, indices.shape, updates.shape)
        return x.shape

    def kernel(self, xp: ArrayNamespace, x: Array, indices: Array, updates: Array) -> Array:
        target = np.array(x, order="C")
        return scatter_nd(COMBINERS[self.action], target, indices, updates, self.bad_indices_policy)

    def gradient(self, dy: Value, y: Value, x: Value, indices: Value, updates: Value) -> Any:
        policy = self.policy
        if self.action in ("Min", "Max"):  # Those that tie share the gradient.
            x_wins = ops.Cast(ops.Equal(x, y), DstT=x.dtype)
            wins = ops.Cast(ops.Equal(updates, ops.GatherNd(y, indices, **policy)), DstT=x.dtype)
            share = dy / ops.TensorScatterAdd(x_wins, indices, wins, **policy)
            return share * x_wins, None, ops.GatherNd(share, indices, **policy) * wins
        found = ops.GatherNd(dy, indices, **policy)
        if self.action == "Update":  # Only the last write to a place has a gradient.
            serials = ops.Reshape(ops.Range(0, ops.Size(updates), 1), shape_of(updates))
            nobody = ops.Fill(shape_of(x), np.array(-1, serials.dtype))
            writers = ops.TensorScatterUpdate(nobody, indices, serials, **policy)
            is_last = ops.Equal(ops.GatherNd(writers, indices, **policy), serials)
            return where(ops.Less(writers, 0), dy, 0), None, where(is_last, found, 0)
        return dy, None, found if self.action == "Add" else -found


@register("_DropOverwritten", "slices: T, indices: Tindices -> output: T", Tindices=INTEGER)
class DropOverwritten(Op):
    """Zero each slice whose index vector comes again later: its write had no effect."""

    portable = False

    def infer(self, slices: Value, indices: Value) -> Any:
        return slices.shape

    def simplify(self, slices: Value, indices: Value) -> Value | None:
        is_known = indices.constant is not None and indices.constant.ndim
        return slices if is_known and not self.overwritten(indices.constant).any() else None

    def overwritten(self, indices: Array) -> Array:
        count = math.prod(indices.shape[:-1])
        matrix = indices.reshape(count, indices.shape[-1])
        order = np.lexsort([np.arange(count), *matrix.T])
        comes_again = np.zeros(count, bool)
        comes_again[order[:-1]] = (matrix[order[:-1]] == matrix[order[1:]]).all(axis=1)
        return comes_again.reshape(indices.shape[:-1])

    def kernel(self, xp: ArrayNamespace, slices: Array, indices: Array) -> Array:
        result = np.array(slices)
        result[self.overwritten(indices)] = zero(slices.dtype)
        return result

    def gradient(self, dy: Value, y: Value, slices: Value, indices: Value) -> tuple[Value]:
        return (ops._DropOverwritten(dy, indices),)


@register(
    "DynamicStitch ParallelDynamicStitch",
    "indices: N * int32, data: N * T -> merged: T",
    N=AttrDef("N", "int", minimum=1),
)
class DynamicStitch(Op):
    static = ("indices",)
    portable = False
    fresh = True

    def _shape(self, indices: list[Array], data: list[Any]) -> Sizes:
        inner = data[0].shape[indices[0].ndim :]
        count = max(int(rows.max(initial=-1)) for rows in indices) + 1
        for rows, values in zip(indices, data, strict=True):
            if values.shape != rows.shape + inner:
                raise InvalidArgumentError(
                    f"Indices of shape {list(rows.shape)} need data of shape "
                    f"{list(rows.shape + inner)}, not {list(values.shape)}"
                )
            check_indices(rows, count)
        return (count, *inner)

    def infer(self, indices: list[Value], data: list[Value]) -> Sizes:
        return self._shape([rows.constant for rows in indices], data)

    def kernel(self, xp: ArrayNamespace, indices: list[Array], data: list[Array]) -> Array:
        result = zeros(np, self._shape(indices, data), data[0].dtype)
        for rows, values in zip(indices, data, strict=True):
            write_rows(None, result, rows, values)
        return result

    def gradient(self, dy: Value, y: Value, indices: list[Value], data: list[Value]) -> Any:
        rows = ops.ConcatV2([ops.Reshape(part, [-1]) for part in indices], 0)
        found = ops._DropOverwritten(ops.GatherV2(dy, rows, 0), ops.ExpandDims(rows, -1))
        sizes = ops.Pack([ops.Size(part) for part in indices])
        pairs = zip(ops.SplitV(found, sizes, 0, num_split=len(data)), data, strict=True)
        return None, [ops.Reshape(part, shape_of(values)) for part, values in pairs]


@register(
    "DynamicPartition",
    "data: T, partitions: int32 -> outputs: num_partitions * T",
    num_partitions=AttrDef("num_partitions", "int", minimum=1),
)
class DynamicPartition(Op):
    num_partitions: int
    static = ("partitions",)
    portable = False
    fresh = True

    def _check(self, data: Any, partitions: Array) -> None:
        if data.shape[: partitions.ndim] != partitions.shape:
            raise InvalidArgumentError(
                f"The shape of data {list(data.shape)} must start with that of partitions "
                f"{list(partitions.shape)}"
            )
        check_indices(partitions, self.num_partitions, "partitions")

    def _counts(self, partitions: Array) -> Array:
        return np.bincount(partitions.reshape(-1), minlength=self.num_partitions)

    def infer(self, data: Value, partitions: Value) -> list[Sizes]:
        self._check(data, numbers := partitions.constant)
        return [(count, *data.shape[numbers.ndim :]) for count in self._counts(numbers).tolist()]

    def kernel(self, xp: ArrayNamespace, data: Array, partitions: Array) -> list[Array]:
        self._check(data, partitions)
        if self.num_partitions <= _FEW_PARTITIONS:
            return [data[partitions == number] for number in range(self.num_partitions)]
        ends = self._counts(partitions).cumsum()
        rows = data.reshape(partitions.size, *data.shape[partitions.ndim :])
        # NumPy sorts narrow integers in linear time.
        order = np.ravel(partitions).astype(np.min_scalar_type(len(ends))).argsort(stable=True)
        return [take(rows, part) for part in np.split(order, ends[:-1])]

    def gradient(self, dys: list[Value], ys: list[Value], data: Value, partitions: Value) -> Any:
        places = ops.Reshape(ops.Range(0, ops.Size(partitions), 1), shape_of(partitions))
        rows = ops.DynamicPartition(places, partitions, num_partitions=self.num_partitions)
        return (ops.Reshape(ops.DynamicStitch(rows, dys), shape_of(data)),)
