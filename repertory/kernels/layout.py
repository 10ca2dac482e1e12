"""What the ops that move data around share: reading axes and sizes, and canonical forms."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.attrs import AttrDef
from repertory.graph.op import Op
from repertory.graph.tensors import INDEX, INT32, INT64, STRING, Array, ArrayNamespace, DType
from repertory.graph.value import Value, ops

Sizes: TypeAlias = tuple[int, ...]


def index_type(name: str, default: DType = INT32) -> AttrDef:
    """Declare a type attr that is int32 or int64."""
    return AttrDef(name, "type", default, INDEX)


def index_types(*names: str, default: DType = INT32) -> dict[str, AttrDef]:
    return {name: index_type(name, default) for name in names}


def are_known(op: Op, inputs: Sequence[Any]) -> bool:
    """As `Op.has_static_inputs`, for inputs that are grouped as its methods take them."""
    flat = [value for group in inputs for value in (group if type(group) is list else [group])]
    return op.has_static_inputs(flat)


class Canonical(Op):
    """An op that has a cheaper form once its shapes and static inputs are known."""

    canonical: ClassVar[Callable[..., Any]]
    """`canonical(*values)` gives that form, or None if this is it."""

    def simplify(self, *inputs: Any) -> Any:
        if not are_known(self, inputs):
            return None
        try:
            return self.canonical(*inputs)
        except InvalidArgumentError:
            return None  # The node stays, and reports this if it ever runs.


def read_scalar(tensor: Array, name: str) -> Any:
    if tensor.shape != ():
        raise InvalidArgumentError(f"{name} must be a scalar, but has shape {list(tensor.shape)}")
    return tensor.item()


def read_vector(tensor: Array, name: str) -> list[int]:
    if tensor.ndim != 1:
        raise InvalidArgumentError(f"{name} must be a vector, but has shape {list(tensor.shape)}")
    values: list[int] = tensor.tolist()
    return values


def read_sizes(tensor: Array, name: str) -> Sizes:
    sizes = read_vector(tensor, name)
    if sizes and min(sizes) < 0:
        raise InvalidArgumentError(f"{name} must not be negative, but is {sizes}")
    return tuple(sizes)


def wrap_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidArgumentError(f"Expected an axis in [{-rank}, {rank}), but got {axis}")
    return axis + rank if axis < 0 else axis


def read_axis(tensor: Array, rank: int) -> int:
    """Old graphs hold an axis in a vector of one."""
    if tensor.size != 1:
        raise InvalidArgumentError(f"An axis is one number, not of shape {list(tensor.shape)}")
    return wrap_axis(tensor.item(), rank)


def check_rank(shape: Sizes, least: int, name: str) -> None:
    if len(shape) < least:
        raise InvalidArgumentError(
            f"{name} must have at least {least} dimensions, but has shape {list(shape)}"
        )


def check_indices(indices: Array, limit: int, name: str = "indices") -> None:
    """NumPy would count a negative index from the end, where TensorFlow refuses it."""
    if indices.size <= 32:
        values = indices.ravel().tolist()
        is_valid = not values or (min(values) >= 0 and max(values) < limit)
    else:
        is_valid = indices.min() >= 0 and indices.max() < limit
    if not is_valid:
        place = np.argwhere((indices < 0) | (indices >= limit))[0].tolist()
        bad = indices[tuple(place)]
        raise InvalidArgumentError(f"{name}{place or ''} = {bad} is not in [0, {limit})")


def with_size(shape: Sizes, axis: int, *sizes: int) -> Sizes:
    """`shape`, with `sizes` in the place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def interleave(first: Iterable[int], second: Iterable[int]) -> Sizes:
    return tuple([item for pair in zip(first, second, strict=True) for item in pair])


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """The key that applies `index` to one axis."""
    return (*(slice(None),) * axis, index)


def zero(dtype: DType) -> Array:
    return np.array(b"" if dtype == STRING else 0, dtype)


def zeros(xp: ArrayNamespace, shape: Sequence[int], dtype: DType) -> Array:
    return np.full(shape, zero(dtype)) if dtype == STRING else xp.zeros(shape, dtype)


def assign(xp: ArrayNamespace, new_array: Array, key: Any, value: Array) -> Array:
    """Write into an array that the kernel has just made."""
    if xp is not np:
        return new_array.at[key].set(value)
    new_array[key] = value if value.ndim else value[()]  # A string would go in as an array.
    return new_array


def shape_of(x: Value, dtype: DType = INT64) -> Value:
    if x.spec.is_static:
        return x.builder.constant(x.shape, dtype)
    shape: Value = ops.Shape(x, out_type=dtype)
    return shape


def reshape(x: Value, shape: Sequence[int]) -> Value:
    reshaped: Value = ops.Reshape(x, np.array(shape, INT64))
    return reshaped


def reshape_like(x: Value, like: Value) -> Value:
    reshaped: Value = ops.Reshape(x, shape_of(like))
    return reshaped


def size_along(x: Value, axis: Value | int, dtype: DType = INT64) -> Value:
    """One size of `x`, as a scalar. The axis may be negative."""
    index = ops.Reshape(axis, [1]) if isinstance(axis, Value) else [axis]
    size: Value = ops.StridedSlice(shape_of(x, dtype), index, index, [1], shrink_axis_mask=1)
    return size
