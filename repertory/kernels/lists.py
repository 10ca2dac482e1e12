"""The ops on tensor lists. The gradient of a list is a list of the same length."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import Op, register
from repertory.graph.tensors import (
    INDEX,
    INT32,
    INT64,
    RESOURCE,
    VARIANT,
    Array,
    ArrayNamespace,
    DType,
    Shape,
    Tensor,
    TensorSpec,
)
from repertory.graph.value import Value, ops
from repertory.kernels import list_specs
from repertory.kernels.containers import TensorList, is_complete, list_of, merge_shapes, rows_of
from repertory.kernels.layout import index_types, read_scalar, read_sizes, read_vector, zeros
from repertory.kernels.list_specs import known_count, known_length, read_item_shape
from repertory.kernels.slicing import strided_slice

_READ = "input_handle: variant"
_MADE = "output_handle: variant"
_TENSOR = "tensor: element_dtype"
_SHAPE = "element_shape: shape_type"


class ContainerOp(Op):
    portable = False
    foldable = False
    infers_partially = True


class ListOp(ContainerOp):
    element_dtype: DType


def _row_shape(tensor: Value) -> Any:
    return strided_slice(ops.Shape(tensor), [slice(1, None)])


def _row_spec(tensor: Value) -> TensorSpec:
    return TensorSpec(tensor.dtype, tensor.shape[1:] if tensor.shape else None)


def _first_size(tensor: Value) -> int | None:
    size: int | None = tensor.shape[0] if tensor.shape else None
    return size


def _blank_like(item: Value) -> Any:
    return item if item.dtype == RESOURCE else ops.ZerosLike(item)


@register(
    "EmptyTensorList", f"{_SHAPE}, max_num_elements: int32 -> handle: variant", shape_type=INDEX
)
class EmptyList(ListOp):
    differentiable = False

    def infer(self, shape: Value, limit: Value) -> TensorSpec:
        return list_specs.new_list(self.element_dtype, 0, shape)

    def kernel(self, xp: ArrayNamespace, shape: Array, limit: Array) -> TensorList:
        max_size = read_scalar(limit, "max_num_elements")
        return TensorList(self.element_dtype, read_item_shape(shape), 0, max_size)


@register(
    "TensorListReserve", f"{_SHAPE}, num_elements: int32 -> handle: variant", shape_type=INDEX
)
class Reserve(ListOp):
    differentiable = False

    def infer(self, shape: Value, count: Value) -> TensorSpec:
        return list_specs.new_list(self.element_dtype, known_count(count), shape)

    def kernel(self, xp: ArrayNamespace, shape: Array, count: Array) -> TensorList:
        size = read_scalar(count, "num_elements")
        return TensorList(self.element_dtype, read_item_shape(shape), size)


@register("TensorListFromTensor", f"{_TENSOR}, {_SHAPE} -> {_MADE}", shape_type=INDEX)
class FromTensor(ListOp):
    def infer(self, tensor: Value, shape: Value) -> TensorSpec:
        return list_specs.list_spec(_first_size(tensor), _row_spec(tensor))

    def kernel(self, xp: ArrayNamespace, tensor: Array, shape: Array) -> TensorList:
        return TensorList.from_tensor(tensor, read_item_shape(shape))

    def gradient(self, dy: Value, y: Value, tensor: Value, shape: Value) -> tuple[Value]:
        return (ops.TensorListStack(dy, _row_shape(tensor), element_dtype=tensor.dtype),)


@register("TensorListStack", f"{_READ}, element_shape: int32 -> {_TENSOR}")
class Stack(ListOp):
    num_elements: int = -1
    fresh = True

    def infer(self, handle: Value, hint: Value) -> TensorSpec:
        length = known_length(handle) if self.num_elements < 0 else self.num_elements
        return list_specs.stacked_spec(handle, self.element_dtype, hint, length)

    def kernel(self, xp: ArrayNamespace, handle: Tensor, hint: Array) -> Array:
        items = list_of(handle, self.element_dtype)
        if self.num_elements not in (-1, items.size):
            raise InvalidArgumentError(f"Expected {self.num_elements} items, not {items.size}")
        return items.stack(read_item_shape(hint))

    def gradient(self, dy: Value, y: Value, handle: Value, hint: Value) -> tuple[Value]:
        return (ops.TensorListFromTensor(dy, np.int32(-1)),)


@register("TensorListLength", f"{_READ} -> length: int32")
class Length(ContainerOp):
    differentiable = False

    def infer(self, handle: Value) -> Shape:
        return ()

    def simplify(self, handle: Value) -> Value | None:
        length = known_length(handle)
        return None if length is None else handle.builder.constant(length, INT32)

    def kernel(self, xp: ArrayNamespace, handle: Tensor) -> Array:
        return np.int32(list_of(handle).size)


@register("TensorListElementShape", f"{_READ} -> {_SHAPE}", shape_type=INDEX)
class ElementShape(ContainerOp):
    differentiable = False
    data_dependent = True

    def kernel(self, xp: ArrayNamespace, handle: Tensor) -> Array:
        shape = list_of(handle).element_shape
        sizes = -1 if shape is None else [-1 if size is None else size for size in shape]
        return np.array(sizes, self.output_dtypes[0])


@register("TensorListResize", f"{_READ}, size: int32 -> {_MADE}")
class Resize(ContainerOp):
    def infer(self, handle: Value, size: Value) -> TensorSpec:
        return list_specs.with_length(handle, known_count(size))

    def kernel(self, xp: ArrayNamespace, handle: Tensor, size: Array) -> TensorList:
        return list_of(handle).resized(read_scalar(size, "size"))

    def gradient(self, dy: Value, y: Value, handle: Value, size: Value) -> tuple[Value]:
        return (ops.TensorListResize(dy, ops.TensorListLength(handle)),)


@register(
    "TensorListGetItem",
    f"{_READ}, index: int32, element_shape: Tshape -> item: element_dtype",
    **index_types("Tshape"),
)
class GetItem(ListOp):
    def infer(self, handle: Value, index: Value, hint: Value) -> TensorSpec:
        return list_specs.item_spec(handle, self.element_dtype, hint)

    def kernel(self, xp: ArrayNamespace, handle: Tensor, index: Array, hint: Array) -> Tensor:
        items = list_of(handle, self.element_dtype)
        item = items.find(read_scalar(index, "index"))
        return items.blank(read_item_shape(hint)) if item is None else item

    def gradient(self, dy: Value, y: Value, handle: Value, index: Value, hint: Value) -> Any:
        return (ops.TensorListSetItem(ops.ZerosLike(handle), index, dy),)


@register("TensorListSetItem", f"{_READ}, index: int32, item: element_dtype -> {_MADE}")
class SetItem(ListOp):
    resize_if_index_out_of_bounds: bool = False

    def infer(self, handle: Value, index: Value, item: Value) -> TensorSpec:
        length = None if self.resize_if_index_out_of_bounds else known_length(handle)
        return list_specs.with_item(handle, length, item.spec)

    def kernel(self, xp: ArrayNamespace, handle: Tensor, index: Array, item: Tensor) -> TensorList:
        items = list_of(handle, self.element_dtype)
        return items.set(read_scalar(index, "index"), item, grow=self.resize_if_index_out_of_bounds)

    def gradient(self, dy: Value, y: Value, handle: Value, index: Value, item: Value) -> Any:
        rest = ops._TensorListClear(dy, index)
        if self.resize_if_index_out_of_bounds:
            rest = ops.TensorListResize(rest, ops.TensorListLength(handle))
        found = ops.TensorListGetItem(dy, index, ops.Shape(item), element_dtype=item.dtype)
        return rest, None, found


@register("_TensorListClear", f"{_READ}, indices: int32 -> {_MADE}")
class Clear(ContainerOp):
    """Unset some items. They then read as zeros, of whatever shape the reader expects."""

    def infer(self, handle: Value, indices: Value) -> TensorSpec:
        return handle.spec

    def kernel(self, xp: ArrayNamespace, handle: Tensor, indices: Array) -> TensorList:
        return list_of(handle).without(indices.reshape(-1).tolist())

    def gradient(self, dy: Value, y: Value, handle: Value, indices: Value) -> tuple[Value]:
        return (ops._TensorListClear(dy, indices),)


@register("TensorListPushBack", f"{_READ}, {_TENSOR} -> {_MADE}")
class PushBack(ListOp):
    def infer(self, handle: Value, item: Value) -> TensorSpec:
        length = known_length(handle)
        return list_specs.with_item(handle, None if length is None else length + 1, item.spec)

    def kernel(self, xp: ArrayNamespace, handle: Tensor, item: Tensor) -> TensorList:
        return list_of(handle, self.element_dtype).push(item)

    def gradient(self, dy: Value, y: Value, handle: Value, item: Value) -> Any:
        return ops.TensorListPopBack(dy, ops.Shape(item), element_dtype=item.dtype)


@register("TensorListPopBack", f"{_READ}, element_shape: int32 -> {_MADE}, {_TENSOR}")
class PopBack(ListOp):
    def infer(self, handle: Value, hint: Value) -> tuple[TensorSpec, TensorSpec]:
        length = known_length(handle)
        rest = list_specs.with_length(handle, length - 1 if length else None)
        return rest, list_specs.item_spec(handle, self.element_dtype, hint)

    def kernel(self, xp: ArrayNamespace, handle: Tensor, hint: Array) -> tuple[Tensor, Tensor]:
        items = list_of(handle, self.element_dtype)
        if not items.size:
            raise InvalidArgumentError("Cannot pop from an empty list")
        if (item := items.find(items.size - 1)) is None:
            item = items.blank(read_item_shape(hint))
        return items.resized(items.size - 1), item

    def gradient(self, dys: list[Value], ys: list[Value], handle: Value, hint: Value) -> Any:
        return (ops.TensorListPushBack(dys[0], _blank_like(ys[1]) if dys[1] is None else dys[1]),)


@register(
    "TensorListGather", f"{_READ}, indices: int32, element_shape: int32 -> values: element_dtype"
)
class Gather(ListOp):
    fresh = True

    def infer(self, handle: Value, indices: Value, hint: Value) -> TensorSpec:
        count = _first_size(indices) if len(indices.shape or ()) == 1 else None
        return list_specs.stacked_spec(handle, self.element_dtype, hint, count)

    def kernel(self, xp: ArrayNamespace, handle: Tensor, indices: Array, hint: Array) -> Array:
        items = list_of(handle, self.element_dtype)
        return items.stack(read_item_shape(hint), indices.reshape(-1).tolist())

    def gradient(self, dy: Value, y: Value, handle: Value, indices: Value, hint: Value) -> Any:
        distinct, places = ops.Unique(ops.Reshape(indices, [-1]))
        sums = ops.UnsortedSegmentSum(dy, places, ops.Size(distinct))
        return (ops.TensorListScatterIntoExistingList(ops.ZerosLike(handle), sums, distinct),)


def _scatter(items: TensorList, tensor: Array, indices: Array) -> TensorList:
    rows, places = rows_of(tensor), read_vector(indices, "indices")
    if len(rows) != len(places):
        raise InvalidArgumentError(f"Cannot put {len(rows)} rows at {len(places)} indices")
    for index, row in zip(places, rows, strict=True):
        items = items.set(index, row, grow=True)
    return items


def _scattered_length(length: int | None, indices: Value) -> int | None:
    if length is None or indices.constant is None:
        return None
    return max(length, int(indices.constant.max(initial=-1)) + 1)


def _unscatter(dy: Value, tensor: Value, indices: Value) -> Any:
    rows = ops.TensorListGather(dy, indices, _row_shape(tensor), element_dtype=tensor.dtype)
    return ops._DropOverwritten(rows, ops.ExpandDims(indices, -1))


@register(
    "TensorListScatterV2",
    f"{_TENSOR}, indices: int32, {_SHAPE}, num_elements: int32 -> {_MADE}",
    shape_type=INDEX,
)
@register("TensorListScatter", f"{_TENSOR}, indices: int32, {_SHAPE} -> {_MADE}", shape_type=INDEX)
class Scatter(ListOp):
    def infer(self, tensor: Value, indices: Value, shape: Value, *count: Value) -> TensorSpec:
        if count and count[0].constant is None:
            length = None
        elif not count or (length := known_count(count[0])) is None:
            length = _scattered_length(0, indices)
        return list_specs.list_spec(length, _row_spec(tensor))

    def kernel(
        self, xp: ArrayNamespace, tensor: Array, indices: Array, shape: Array, *count: Array
    ) -> TensorList:
        size = read_scalar(count[0], "num_elements") if count else -1
        items = TensorList(self.element_dtype, read_item_shape(shape), 0 if size == -1 else size)
        if size >= 0 and indices.size:
            items.check_index(int(indices.max()))
        return _scatter(items.expecting(tensor.shape[1:]), tensor, indices)

    def gradient(self, dy: Value, y: Value, tensor: Value, indices: Value, *others: Value) -> Any:
        return (_unscatter(dy, tensor, indices),)


@register("TensorListScatterIntoExistingList", f"{_READ}, {_TENSOR}, indices: int32 -> {_MADE}")
class ScatterInto(ListOp):
    def infer(self, handle: Value, tensor: Value, indices: Value) -> TensorSpec:
        length = _scattered_length(known_length(handle), indices)
        return list_specs.with_item(handle, length, _row_spec(tensor))

    def kernel(self, xp: ArrayNamespace, handle: Tensor, tensor: Array, indices: Array) -> Any:
        items = list_of(handle, self.element_dtype).expecting(tensor.shape[1:])
        return _scatter(items, tensor, indices)

    def gradient(self, dy: Value, y: Value, handle: Value, tensor: Value, indices: Value) -> Any:
        rest = ops._TensorListClear(dy, indices)
        return ops.TensorListResize(rest, ops.TensorListLength(handle)), _unscatter(
            dy, tensor, indices
        )


def _tail(shape: Shape) -> Shape:
    if shape == ():
        raise InvalidArgumentError("A list of scalars has no axis to be split or joined along")
    return shape and shape[1:]


@register("TensorListSplit", f"{_TENSOR}, {_SHAPE}, lengths: int64 -> {_MADE}", shape_type=INDEX)
class Split(ListOp):
    def infer(self, tensor: Value, shape: Value, lengths: Value) -> TensorSpec:
        item = (None, *tensor.shape[1:]) if tensor.shape else None
        return list_specs.list_spec(_first_size(lengths), TensorSpec(tensor.dtype, item))

    def kernel(self, xp: ArrayNamespace, tensor: Array, shape: Array, lengths: Array) -> TensorList:
        declared, sizes = read_item_shape(shape), read_sizes(lengths, "lengths")
        merge_shapes(_tail(declared), _tail(tensor.shape))
        if sum(sizes) != len(tensor):
            raise InvalidArgumentError(f"lengths {list(sizes)} do not add up to {len(tensor)}")
        edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return TensorList.of(tensor.dtype, declared, [tensor[start:stop] for start, stop in edges])

    def gradient(self, dy: Value, y: Value, tensor: Value, shape: Value, lengths: Value) -> Any:
        hint = ops.ConcatV2([[-1], _row_shape(tensor)], 0)
        return (ops.TensorListConcatV2(dy, hint, lengths, element_dtype=tensor.dtype)[0],)


@register(
    "TensorListConcatV2",
    f"{_READ}, {_SHAPE}, leading_dims: int64 -> {_TENSOR}, lengths: int64",
    shape_type=INDEX,
)
class Concat(ListOp):
    data_dependent = True
    fresh = True

    def infer(self, handle: Value, hint: Value, leading: Value) -> tuple[Shape, Shape]:
        count = known_length(handle)
        shape = list_specs.item_spec(handle, self.element_dtype, hint).shape
        if not shape or leading.shape != (0,):
            return shape and (None, *shape[1:]), (count,)
        return (None if count is None or shape[0] is None else count * shape[0], *shape[1:]), (
            count,
        )

    def kernel(self, xp: ArrayNamespace, handle: Tensor, hint: Array, leading: Array) -> Any:
        items, hinted = list_of(handle, self.element_dtype), read_item_shape(hint)
        pieces, given = dict(items.entries()), leading.reshape(-1).tolist()
        tail: Any = merge_shapes(_tail(items.element_shape), _tail(hinted))
        for shape in {piece.shape for piece in pieces.values()}:
            tail = merge_shapes(tail, _tail(shape))
        if not is_complete(tail):
            tail = _tail(items.item_shape(hinted))
        lengths = np.empty(items.size, INT64)
        for index in range(items.size):
            if index in pieces:
                lengths[index] = len(pieces[index])
            else:
                first = given[index] if index < len(given) else None
                lengths[index] = items.item_shape((first, *tail))[0]
        result = zeros(np, (sum(read_sizes(lengths, "leading_dims")), *tail), self.element_dtype)
        ends = np.cumsum(lengths)
        for index, piece in pieces.items():
            result[ends[index] - len(piece) : ends[index]] = piece
        return result, lengths

    def gradient(self, dys: list[Value], ys: list[Value], *inputs: Value) -> tuple[Value]:
        return (ops.TensorListSplit(dys[0], np.int32(-1), ys[1]),)


@register("TensorListConcat", f"{_READ} -> {_TENSOR}, lengths: int64")
class OldConcat(ListOp):
    element_shape: Shape = None
    infers_partially = False

    def expand(self, handle: Value) -> Any:
        shape = self.element_shape
        hint = np.array(-1 if shape is None else [-1 if n is None else n for n in shape], INT64)
        return ops.TensorListConcatV2(
            handle, hint, np.zeros(0, INT64), element_dtype=self.element_dtype
        )


@register("TensorListConcatLists", "input_a: variant, input_b: variant -> output: variant")
class ConcatLists(ListOp):
    def infer(self, first: Value, second: Value) -> TensorSpec:
        return TensorSpec(VARIANT, (), TensorSpec(self.element_dtype))

    def kernel(self, xp: ArrayNamespace, first: Tensor, second: Tensor) -> TensorList:
        head, tail = list_of(first, self.element_dtype), list_of(second, self.element_dtype)
        merge_shapes(head.element_shape, tail.element_shape)
        joined = head.resized(head.size + tail.size)
        for index, item in tail.entries():
            joined = joined.set(head.size + index, item)
        return joined
