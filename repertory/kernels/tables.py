"""Lookup tables. A table is a variable whose value is an immutable `Table`."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np

from repertory.errors import FailedPreconditionError, InvalidArgumentError, UnimplementedError
from repertory.graph.op import OPS, Op, OpClass, register
from repertory.graph.running import BuildContext, RunContext
from repertory.graph.tensors import (
    INT64,
    RESOURCE,
    VARIANT,
    Array,
    ArrayNamespace,
    DType,
    ResourceHandle,
    Shape,
    TensorSpec,
    Variant,
    dtype_name,
    frozen,
)
from repertory.graph.value import Value
from repertory.graph.variables import is_owned
from repertory.kernels.variables import VarHandle, VariableOp

_FROZEN_OPS = {
    f"LookupTable{verb}{version}": f"_Table{verb}"
    for verb in ("Find", "Size", "Export")
    for version in ("", "V2")
}


class Table(Variant):
    """`values` has one row for each of `keys`. Of equal keys, the last one counts.

    A dense table's checkpoint lists every bucket, with a `reserved` key in those that are free.
    """

    __slots__ = ("_rows", "keys", "reserved", "values")

    def __init__(self, keys: Array, values: Array, *reserved: Array) -> None:
        if any(key.size != 1 for key in reserved):
            raise UnimplementedError("A dense table whose keys are vectors is not supported")
        self.reserved = tuple([frozen(np.asarray(key)) for key in reserved])
        if keys.ndim != 1 or values.shape[:1] != keys.shape:
            raise InvalidArgumentError(
                f"A table needs a vector of keys and a value for each, but got shapes "
                f"{list(keys.shape)} and {list(values.shape)}"
            )
        self._rows = _number(keys)
        if len(self._rows) < len(keys):
            kept = list(self._rows.values())
            keys, values = keys[kept], values[kept]
            self._rows = _number(keys)
        self.keys, self.values = frozen(keys), frozen(values)

    @classmethod
    def empty(cls, key_dtype: DType, value_dtype: DType, value_shape: Any = ()) -> Self:
        return cls(np.empty(0, key_dtype), np.empty((0, *value_shape), value_dtype))

    def __repr__(self) -> str:
        return f"<Table of {len(self.keys)} keys>"

    def flatten(self) -> tuple[Array, ...]:
        return self.keys, self.values, *self.reserved

    @classmethod
    def unflatten(cls, parts: Any) -> Self:
        return cls(*map(np.asarray, parts))

    def reserving(self, *reserved: Array) -> Table:
        return Table(self.keys, self.values, *reserved)

    def check(self, key_dtype: DType, value_dtype: DType) -> Self:
        if (key_dtype, value_dtype) != (self.keys.dtype, self.values.dtype):
            raise InvalidArgumentError(
                f"The table maps {dtype_name(self.keys.dtype)} to {dtype_name(self.values.dtype)}, "
                f"not {dtype_name(key_dtype)} to {dtype_name(value_dtype)}"
            )
        return self

    def rows_of(self, keys: Array) -> Array:
        """A flat array, with -1 for each key that is absent."""
        rows = map(self._rows.get, keys.ravel().tolist(), itertools.repeat(-1))
        return np.fromiter(rows, np.intp, keys.size)

    def holds(self, key: Any) -> bool:
        return key in self._rows

    def find(self, keys: Array, default: Array) -> Array:
        self.check(keys.dtype, default.dtype)
        value_shape = self.values.shape[1:]
        shape = keys.shape + value_shape
        if default.shape not in (value_shape, shape):
            raise InvalidArgumentError(
                f"Expected shape {list(value_shape)} or {list(shape)} for the default value, "
                f"got {list(default.shape)}"
            )
        rows = self.rows_of(keys)
        if not len(self.values):
            return np.array(np.broadcast_to(default, shape))
        result = self.values.take(rows, axis=0).reshape(shape)
        np.copyto(result, default, where=(rows < 0).reshape(keys.shape + (1,) * len(value_shape)))
        return result

    def entries(self, keys: Array, values: Array) -> tuple[Array, Array]:
        """Check new entries against this table's dtypes and shape, and give one a row."""
        self.check(keys.dtype, values.dtype)
        value_shape = self.values.shape[1:]
        if values.shape != keys.shape + value_shape:
            raise InvalidArgumentError(
                f"Expected shape {list(keys.shape + value_shape)} for the values, "
                f"got {list(values.shape)}"
            )
        return keys.reshape(-1), values.reshape(keys.size, *value_shape)


def _number(keys: Array) -> dict[Any, int]:
    return dict(zip(keys.tolist(), range(len(keys)), strict=True))


class TableReference(ResourceHandle):
    """It knows what its table holds until something is written. A static one has to be filled."""

    __slots__ = ("empty", "is_static")

    def __init__(self, key: str, empty: Table | None = None, *, is_static: bool = False) -> None:
        super().__init__(key)
        self.empty = empty
        self.is_static = is_static


@register(
    "HashTable HashTableV2 MutableHashTable MutableHashTableV2 "
    "MutableHashTableOfTensors MutableHashTableOfTensorsV2 "
    "AnonymousHashTable AnonymousMutableHashTable AnonymousMutableHashTableOfTensors",
    "-> table_handle: resource",
)
class TableHandle(VarHandle):
    key_dtype: DType
    value_dtype: DType
    value_shape: Shape = ()
    dtype = VARIANT
    shape = ()

    def infer(self, *reserved: Value) -> TensorSpec:
        row = TensorSpec(self.value_dtype, self.value_shape)
        return TensorSpec(RESOURCE, (), TensorSpec(VARIANT, (), row))

    def prepare(self, context: BuildContext) -> Callable[[], ResourceHandle]:
        empty = Table.empty(self.key_dtype, self.value_dtype, self.value_shape or ())
        is_static = "Mutable" not in self.definition.name
        handle = TableReference(self.shared_name, empty, is_static=is_static)
        return lambda: handle


@register(
    "MutableDenseHashTableV2 AnonymousMutableDenseHashTable",
    "empty_key: key_dtype, deleted_key: key_dtype -> table_handle: resource",
)
class DenseTableHandle(TableHandle):
    def prepare(self, context: BuildContext) -> Callable[..., ResourceHandle]:
        empty = Table.empty(self.key_dtype, self.value_dtype, self.value_shape or ())
        return lambda *reserved: TableReference(self.shared_name, empty.reserving(*reserved))


class TableOp(VariableOp):
    differentiable = False

    def table(self, run: RunContext, handle: ResourceHandle) -> Table:
        is_unwritten = handle.key not in run.variables and not is_owned(handle.key)
        empty = handle.empty if is_unwritten and isinstance(handle, TableReference) else None
        table = empty or run.read(handle)
        if not isinstance(table, Table):
            raise InvalidArgumentError(f"{handle.key!r} is a variable, not a lookup table")
        return table


class _FrozenTableOp(Op):
    table: Table
    portable = False
    differentiable = False


class TableReader(Op):
    """It defines `consult(table, *inputs)`, which takes every input but the table's handle."""

    data_dependent = True
    consult: ClassVar[Callable[..., Any]]


class _LiveReader(TableReader, TableOp):
    def apply(self, run: RunContext, *inputs: Any) -> Any:
        place = self.input_dtypes.index(RESOURCE)
        return self.consult(self.table(run, inputs[place]), *inputs[:place], *inputs[place + 1 :])


class _FrozenReader(TableReader, _FrozenTableOp):
    def kernel(self, xp: ArrayNamespace, *inputs: Array) -> Any:
        return self.consult(self.table, *inputs)


def register_reader(name: str, signature: str, **declared: Any) -> Callable[[OpClass], OpClass]:
    """Register the op, and as `_NAME` its twin for a table that never changes."""

    def decorate(kind: OpClass) -> OpClass:
        without_handle = re.sub(r"\w+: resource, |(, )?\w+: resource", "", signature)
        for label, text, base in (
            (name, signature, _LiveReader),
            (f"_{name}", without_handle, _FrozenReader),
        ):
            twin = type(kind.__name__, (kind, base), {"__module__": kind.__module__})
            register(label, text, **declared)(twin)
        return kind

    return decorate


def frozen_op(name: str) -> str | None:
    """For an op that only reads a table, the one that has a `table` attr in place of the handle."""
    return f"_{name}" if issubclass(OPS[name].kind, _LiveReader) else _FROZEN_OPS.get(name)


_FIND = "keys: Tin, default_value: Tout -> values: Tout"
_EXPORT = "-> keys: Tkeys, values: Tvalues"
_WRITE = "table_handle: resource, keys: Tin, values: Tout ->"


@register("LookupTableFind LookupTableFindV2", f"table_handle: resource, {_FIND}")
class Find(TableOp):
    def infer(self, handle: Value, keys: Value, default: Value) -> Any:
        row = handle.spec.content and handle.spec.content.content
        return keys.shape + row.shape if row and row.is_static else None

    def apply(self, run: RunContext, handle: ResourceHandle, keys: Array, default: Array) -> Array:
        table = self.table(run, handle)
        if isinstance(handle, TableReference) and handle.is_static and table is handle.empty:
            raise FailedPreconditionError(
                "The lookup table is not initialised. Export the model with its table initializer "
                "(when freezing, name init_all_tables among the outputs)"
            )
        return table.find(keys, default)


@register("_TableFind", _FIND)
class FrozenFind(_FrozenTableOp):
    fresh = True

    def infer(self, keys: Value, default: Value) -> Any:
        return keys.shape + self.table.values.shape[1:]

    def kernel(self, xp: ArrayNamespace, keys: Array, default: Array) -> Array:
        return self.table.find(keys, default)


@register("LookupTableSize LookupTableSizeV2", "table_handle: resource -> size: int64")
class Size(TableOp):
    def infer(self, handle: Value) -> Shape:
        return ()

    def apply(self, run: RunContext, handle: ResourceHandle) -> Array:
        return np.array(len(self.table(run, handle).keys), INT64)


@register("_TableSize", "-> size: int64")
class FrozenSize(_FrozenTableOp):
    def kernel(self, xp: ArrayNamespace) -> Array:
        return np.array(len(self.table.keys), INT64)


@register("LookupTableExport LookupTableExportV2", f"table_handle: resource {_EXPORT}")
class Export(TableOp):
    def apply(self, run: RunContext, handle: ResourceHandle) -> tuple[Array, ...]:
        return self.table(run, handle).check(*self.output_dtypes).flatten()[:2]


@register("_TableExport", _EXPORT)
class FrozenExport(_FrozenTableOp):
    def kernel(self, xp: ArrayNamespace) -> tuple[Array, ...]:
        return self.table.check(*self.output_dtypes).flatten()[:2]


class _TableUpdate(TableOp):
    writes_variables = True
    update: ClassVar[Callable[..., Table]]

    def apply(self, run: RunContext, handle: ResourceHandle, *inputs: Array) -> tuple[()]:
        run.write(handle, self.update(self.table(run, handle), *inputs))
        return ()


@register("LookupTableImport LookupTableImportV2", _WRITE)
class Import(_TableUpdate):
    def update(self, table: Table, keys: Array, values: Array) -> Table:
        if table.reserved:
            keys, values = keys.reshape(-1), values.reshape(-1, *table.values.shape[1:])
        keys, values = table.entries(keys, values)
        for key in table.reserved:
            is_used = keys != key.reshape(())
            keys, values = keys[is_used], values[is_used]
        return Table(keys, values, *table.reserved)


@register(
    "InitializeTable InitializeTableV2", "table_handle: resource, keys: Tkey, values: Tval ->"
)
class Initialize(_TableUpdate):
    def update(self, table: Table, keys: Array, values: Array) -> Table:
        filled = Table(*table.entries(keys, values))
        if len(filled.keys) < keys.size and (filled.find(keys, values) != values).any():
            raise FailedPreconditionError("HashTable has different values for the same key")
        if len(table.keys) not in (0, len(filled.keys)):
            raise FailedPreconditionError("Table was already initialized with different data")
        return table if len(table.keys) else filled


@register("LookupTableInsert LookupTableInsertV2", _WRITE)
class Insert(_TableUpdate):
    def update(self, table: Table, keys: Array, values: Array) -> Table:
        keys, values = table.entries(keys, values)
        kept = _without(table, keys)
        return Table(
            np.concatenate([kept[0], keys]), np.concatenate([kept[1], values]), *table.reserved
        )


@register("LookupTableRemoveV2", "table_handle: resource, keys: Tin ->")
class Remove(_TableUpdate):
    def update(self, table: Table, keys: Array) -> Table:
        return Table(*_without(table.check(keys.dtype, table.values.dtype), keys), *table.reserved)


def _without(table: Table, keys: Array) -> tuple[Array, Array]:
    rows = table.rows_of(keys)
    rows = rows[rows >= 0]
    return np.delete(table.keys, rows), np.delete(table.values, rows, axis=0)
