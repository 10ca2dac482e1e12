"""What is known about a tensor list beforehand.

A list's spec has, as its `content`, the spec that the list would have if it were stacked. The item
shape there covers every item that has been set, and agrees with the shape the list was made with.
"""

from __future__ import annotations

from typing import Any

from repertory.errors import InvalidArgumentError
from repertory.graph.tensors import VARIANT, Array, DType, Shape, TensorSpec
from repertory.graph.value import Value
from repertory.kernels.containers import are_compatible, is_complete, merge_shapes


class Vacant(TensorSpec):
    """The content of a list in which nothing has been set, and whose item shape is still open.

    Joined with a list that has items, it takes their shape. That keeps shapes static through a
    loop that fills a list. Code that takes it for a plain spec merely knows less.
    """

    length: int | None = None

    @classmethod
    def of(cls, dtype: DType, length: int | None, declared: Shape) -> Vacant:
        made = cls(dtype, None if declared is None else (length, *declared))
        made.length = length
        return made

    def join(self, other: TensorSpec) -> TensorSpec:
        length = self.length if self.length == length_of(other) else None
        mine, theirs = item_of(self), item_of(other)
        if type(other) is Vacant and mine == theirs:
            return Vacant.of(self.dtype, length, mine.shape)
        if type(other) is not Vacant and are_compatible(mine.shape, theirs.shape):
            return _stacked(length, theirs)
        return super().join(other)

    def __eq__(self, other: object) -> bool:
        return type(other) is Vacant and (*self, self.length) == (*other, other.length)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = TensorSpec.__hash__


def length_of(content: TensorSpec) -> int | None:
    if type(content) is Vacant:
        return content.length
    return content.shape[0] if content.shape else None


def item_of(content: TensorSpec) -> TensorSpec:
    return TensorSpec(content.dtype, content.shape[1:] if content.shape else None, content.content)


def _stacked(length: int | None, item: TensorSpec) -> TensorSpec:
    return item._replace(shape=None if item.shape is None else (length, *item.shape))


def _content(handle: Value, dtype: DType) -> TensorSpec:
    content = handle.spec.content
    return content if content is not None and content.dtype == dtype else TensorSpec(dtype)


def read_item_shape(tensor: Array) -> Shape:
    """A vector in which -1 is an unknown size, or the scalar -1 for an unknown rank."""
    sizes: Any = tensor.tolist()
    if tensor.ndim == 1 and min(sizes, default=0) >= -1:
        return tuple([None if size < 0 else size for size in sizes])
    if sizes != -1:
        raise InvalidArgumentError(f"element_shape must be a vector of sizes, or -1, not {sizes}")
    return None


def known_length(handle: Value) -> int | None:
    return None if handle.spec.content is None else length_of(handle.spec.content)


def known_count(count: Value) -> int | None:
    is_known = count.constant is not None and count.shape == () and count.constant >= 0
    return int(count.constant) if is_known else None


def list_spec(length: int | None, item: TensorSpec) -> TensorSpec:
    return TensorSpec(VARIANT, (), _stacked(length, item))


def new_list(dtype: DType, length: int | None, element_shape: Value) -> TensorSpec:
    """A list in which nothing has been set."""
    if element_shape.constant is None:
        rank = element_shape.shape[0] if element_shape.shape else None
        return list_spec(length, TensorSpec(dtype, None if rank is None else (None,) * rank))
    declared = read_item_shape(element_shape.constant)
    if is_complete(declared) and dtype != VARIANT:
        return list_spec(length, TensorSpec(dtype, declared))
    return TensorSpec(VARIANT, (), Vacant.of(dtype, length, declared))


def with_item(handle: Value, length: int | None, item: TensorSpec) -> TensorSpec:
    """The list once `item` has been put into it."""
    content = _content(handle, item.dtype)
    if type(content) is Vacant:
        shape = merge_shapes(item_of(content).shape, item.shape)
        return list_spec(length, item._replace(shape=shape))
    return list_spec(length, item_of(content).join(item))


def with_length(handle: Value, length: int | None) -> TensorSpec:
    if (content := handle.spec.content) is None:
        return TensorSpec(VARIANT)
    if type(content) is Vacant:
        return TensorSpec(VARIANT, (), Vacant.of(content.dtype, length, item_of(content).shape))
    return list_spec(length, item_of(content))


def item_spec(handle: Value, dtype: DType, hint: Value) -> TensorSpec:
    """What reading one item gives. If it was never set, `hint` has a say in its shape."""
    item = item_of(_content(handle, dtype))
    if hint.constant is None or not are_compatible(item.shape, read_item_shape(hint.constant)):
        return TensorSpec(dtype)
    if type(handle.spec.content) is Vacant:
        return item._replace(shape=merge_shapes(item.shape, read_item_shape(hint.constant)))
    return item


def stacked_spec(handle: Value, dtype: DType, hint: Value, length: int | None) -> TensorSpec:
    """What stacking gives. All of its items have to agree with `hint`."""
    item = item_spec(handle, dtype, hint)
    if hint.constant is not None:
        item = item._replace(shape=merge_shapes(item.shape, read_item_shape(hint.constant)))
    return _stacked(length, item)
