"""The variants that hold tensors: lists and optionals."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.tensors import (
    RESOURCE,
    STRING,
    VARIANT,
    Array,
    DType,
    Shape,
    Tensor,
    TensorSpec,
    Variant,
    describe_dtype,
)
from repertory.kernels.layout import Sizes, zero, zeros
from repertory.kernels.trie import Trie

MAX_LIST_SIZE = 2**31 - 1  # A length is an int32.
_MIXED: Any = "mixed"


def are_compatible(first: Shape, second: Shape) -> bool:
    if first is None or second is None:
        return True
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(a is None or b is None or a == b for a, b in pairs)


def merge_shapes(first: Shape, second: Shape) -> Shape:
    """All that either says."""
    if first is None or second is None or first == second:
        return second if first is None else first
    if not are_compatible(first, second):
        raise InvalidArgumentError(f"A list's items cannot have both shapes {first} and {second}")
    return tuple([b if a is None else a for a, b in zip(first, second, strict=True)])


def is_complete(shape: Shape) -> bool:
    return shape is not None and None not in shape


class VariantVector(Variant):
    """The one kind of variant that is not a scalar."""

    __slots__ = ("items",)

    def __init__(self, items: Iterable[Variant]) -> None:
        self.items = tuple(items)

    @property
    def shape(self) -> tuple[int]:  # type: ignore[override]
        return (len(self.items),)


def rows_of(tensor: Tensor) -> list[Tensor]:
    if type(tensor) is VariantVector:
        return list(tensor.items)
    if not tensor.shape:
        raise InvalidArgumentError("A scalar has no rows to make a list of")
    if tensor.ndim == 1 and tensor.dtype == STRING:  # Iterating would give bare `bytes`.
        return [tensor[row, ...] for row in range(len(tensor))]
    return list(tensor)


def _zeros_like(item: Tensor) -> Tensor:
    if isinstance(item, Variant):
        return item if item.dtype == RESOURCE else item.zeros_like()  # type: ignore[attr-defined]
    return np.broadcast_to(zero(item.dtype), item.shape)


def _add(first: Tensor, second: Tensor) -> Tensor:
    if first.shape != second.shape or first.dtype != second.dtype:
        raise InvalidArgumentError(
            f"Cannot add items {TensorSpec(first.dtype, first.shape)} and "
            f"{TensorSpec(second.dtype, second.shape)}"
        )
    return first if first.dtype in (RESOURCE, STRING) else first + second


def _check_tensors(items: Iterable[Any]) -> None:
    if not all(isinstance(item, np.ndarray | np.generic | Variant) for item in items):
        raise InvalidArgumentError("A list or an optional holds only tensors")


class TensorList(Variant):
    """An immutable list of tensors of one dtype. An item that was never set reads as zeros.

    Each change gives a new list, in time that hardly depends on the length.
    """

    __slots__ = ("_items", "_seen", "element_dtype", "element_shape", "max_size", "size")

    def __init__(
        self, element_dtype: DType, element_shape: Shape, size: int = 0, max_size: int = -1
    ) -> None:
        if not 0 <= size <= MAX_LIST_SIZE:
            raise InvalidArgumentError(f"A list cannot have {size} items")
        self.element_dtype = element_dtype
        self.element_shape = element_shape
        self.size = size
        self.max_size = max_size
        self._items = Trie()
        self._seen: Any = None  # The shape of every item so far, or _MIXED.

    @classmethod
    def of(cls, dtype: DType, element_shape: Shape, items: Sequence[Tensor]) -> Self:
        made = cls(dtype, element_shape, len(items))
        made._items = Trie.of(items)
        for shape in {item.shape for item in items}:
            made._see(shape)
        return made

    @classmethod
    def from_tensor(cls, tensor: Array, element_shape: Shape) -> Self:
        rows = rows_of(tensor)
        made = cls(tensor.dtype, element_shape, len(rows))
        made._items = Trie.of(rows)
        made._see(tensor.shape[1:])
        return made

    def __repr__(self) -> str:
        return f"<TensorList of {self.size} {TensorSpec(self.element_dtype, self.element_shape)}>"

    def _see(self, shape: Sizes) -> None:
        merge_shapes(self.element_shape, shape)
        self._seen = shape if self._seen in (None, shape) else _MIXED

    def _with(self, items: Trie, size: int) -> TensorList:
        made = TensorList.__new__(TensorList)
        made.element_dtype, made.element_shape = self.element_dtype, self.element_shape
        made.size, made.max_size = size, self.max_size
        made._items, made._seen = items, self._seen
        return made

    def check_index(self, index: int) -> None:
        if not 0 <= index < self.size:
            raise InvalidArgumentError(f"There is no item {index} in a list of {self.size}")

    def entries(self) -> list[tuple[int, Tensor]]:
        """The items that have been set, with their indices."""
        return list(self._items.entries())

    def item_shape(self, hint: Shape) -> Sizes:
        """The shape of an item that was never set."""
        shape: Any = merge_shapes(self.element_shape, hint)
        if not is_complete(shape):
            mixed = self._seen is _MIXED
            for seen in {item.shape for _, item in self.entries()} if mixed else (self._seen,):
                shape = merge_shapes(shape, seen)
        if not is_complete(shape):
            raise InvalidArgumentError(
                f"The shape of this list's items is known only as {shape}, and none has been set"
            )
        return tuple(shape)

    def find(self, index: int) -> Tensor | None:
        self.check_index(index)
        return self._items.get(index)

    def blank(self, hint: Shape) -> Tensor:
        if self.element_dtype in (VARIANT, RESOURCE):
            raise InvalidArgumentError("This item of the list was never set")
        return zeros(np, self.item_shape(hint), self.element_dtype)

    def set(self, index: int, item: Tensor, *, grow: bool = False) -> TensorList:
        size = self.size
        if not 0 <= index < size:
            if not (grow and 0 <= index < MAX_LIST_SIZE):
                self.check_index(index)
            size = index + 1
        made = self._with(self._items.set(index, item), size)
        if item.shape != made._seen:
            made._see(item.shape)
        return made

    def expecting(self, shape: Sizes) -> TensorList:
        made = self._with(self._items, self.size)
        made._see(shape)
        return made

    def without(self, indices: Iterable[int]) -> TensorList:
        """The list with these items unset."""
        items = self._items
        for index in indices:
            self.check_index(index)
            items = items.set(index, None)
        return self._with(items, self.size)

    def push(self, item: Tensor) -> TensorList:
        if 0 <= self.max_size <= self.size:
            raise InvalidArgumentError(f"This list is full: it takes {self.max_size} items")
        return self.set(self.size, item, grow=True)

    def resized(self, size: int) -> TensorList:
        if not 0 <= size <= MAX_LIST_SIZE:
            raise InvalidArgumentError(f"A list cannot have {size} items")
        if size >= self.size:
            return self._with(self._items, size)
        if size == self.size - 1:
            return self._with(self._items.set(size, None), size)
        cut = [index for index, _ in self.entries() if index >= size]
        return self._with(self.without(cut)._items, size)

    def stack(self, hint: Shape, indices: Sequence[int] | None = None) -> Array:
        if indices is None:
            count, entries = self.size, self.entries()
        else:
            found = enumerate(map(self.find, indices))
            count, entries = len(indices), [entry for entry in found if entry[1] is not None]
        if self.element_dtype in (VARIANT, RESOURCE):
            if self.element_dtype == RESOURCE or len(entries) < count:
                raise InvalidArgumentError("Cannot stack resources, or variants that were not set")
            return VariantVector(item for _, item in entries)
        for shape in {item.shape for _, item in entries}:
            hint = merge_shapes(hint, shape)
        shape = self.item_shape(hint)
        if entries and len(entries) == count and self.element_dtype != STRING:
            return np.array([item for _, item in entries])
        result = zeros(np, (count, *shape), self.element_dtype)
        for row, item in entries:
            result[row, ...] = item
        return result

    def zeros_like(self) -> TensorList:
        items = Trie()
        if self._seen is _MIXED or self.element_dtype in (VARIANT, RESOURCE):
            for index, item in self.entries():
                items = items.set(index, _zeros_like(item))
        return self._with(items, self.size)

    def __add__(self, other: object) -> TensorList:
        if not isinstance(other, TensorList):
            raise InvalidArgumentError(f"Cannot add {other!r} to a list")
        if (self.size, self.element_dtype) != (other.size, other.element_dtype):
            raise InvalidArgumentError(f"Cannot add {self!r} and {other!r}")
        made = self._with(self._items.merge(other._items, _add), self.size)
        made.element_shape = merge_shapes(self.element_shape, other.element_shape)
        if other._seen is not None:
            made._seen = other._seen if self._seen in (None, other._seen) else _MIXED
        return made

    def flatten(self) -> Any:
        seen = None if self._seen is _MIXED else self._seen
        header = (self.element_dtype, self.element_shape, self.size, self.max_size)
        return header, seen, tuple(self.entries())

    @classmethod
    def unflatten(cls, parts: Any) -> Self:
        (dtype, shape, size, max_size), seen, entries = parts
        made: Any = cls(np.dtype(dtype), _read_shape(shape), int(size), int(max_size))
        if is_complete(seen := _read_shape(seen)):
            made._see(seen)
        for index, item in entries:
            _check_tensors([item])
            made = list_of(made, item.dtype).set(int(index), item)
        return made  # type: ignore[no-any-return]


def _read_shape(sizes: Any) -> Shape:
    return None if sizes is None else tuple([None if n is None else int(n) for n in sizes])


def list_of(handle: Tensor, dtype: DType | None = None) -> TensorList:
    """Check that a variant is a list, and what it holds."""
    if type(handle) is not TensorList:
        raise InvalidArgumentError(f"Expected a tensor list, but got {handle!r}")
    if dtype is not None and dtype != handle.element_dtype:
        raise InvalidArgumentError(
            f"The list holds {describe_dtype(handle.element_dtype)}, not {describe_dtype(dtype)}"
        )
    return handle


class Optional(Variant):
    """Some tensors, or nothing."""

    __slots__ = ("values",)

    def __init__(self, values: tuple[Tensor, ...] | None = None) -> None:
        self.values = values

    def zeros_like(self) -> Optional:
        return self if self.values is None else Optional(tuple(map(_zeros_like, self.values)))

    def __add__(self, other: object) -> Optional:
        if not isinstance(other, Optional):
            raise InvalidArgumentError(f"Cannot add {other!r} to an optional")
        if self.values is None or other.values is None:
            return other if self.values is None else self
        return Optional(
            tuple([_add(*pair) for pair in zip(self.values, other.values, strict=True)])
        )

    def flatten(self) -> Any:
        return self.values

    @classmethod
    def unflatten(cls, parts: Any) -> Self:
        _check_tensors(parts or ())
        return cls(None if parts is None else tuple(parts))
