"""The msgpack form of a FunctionDef. The field order is part of the wire protocol."""

from __future__ import annotations

from typing import Any

import numpy as np

from repertory.formats.packing import MALFORMED, Packed, Packer, Unpacker, expect, malformed
from repertory.graph.attrs import AttrDef
from repertory.graph.function_def import FunctionDef, NodeDef
from repertory.graph.signature import ArgDef, Signature
from repertory.graph.tensors import DType, Shape, TensorSpec


def pack_function(packer: Packer, function: FunctionDef) -> Packed:
    inputs, outputs, declared = function.signature
    return (
        function.name,
        packer.value([_flatten_argument(argument) for argument in inputs]),
        packer.value([_flatten_argument(argument) for argument in outputs]),
        packer.value([_flatten_declaration(attr) for attr in declared]),
        [
            (node.name, node.op, node.inputs, packer.attrs(node.attrs), node.device, node.source)
            for node in function.nodes
        ],
        list(function.ret.items()),
        list(function.control_ret.items()),
        packer.attrs(function.attrs),
        bool(function.is_stateful),
    )


def _flatten_argument(argument: ArgDef) -> tuple[Any, ...]:
    return (*argument[:-1], _flatten_spec(argument.content))


def _flatten_spec(spec: TensorSpec | None) -> tuple[Any, ...] | None:
    return None if spec is None else (spec.dtype, spec.shape, _flatten_spec(spec.content))


def _flatten_declaration(attr: AttrDef) -> tuple[Any, ...]:
    allowed = None if attr.allowed is None else tuple(attr.allowed)
    return attr.name, attr.kind, attr.default, allowed, attr.minimum


def unpack_function(unpacker: Unpacker, packed: Packed) -> FunctionDef:
    """Only types are checked here. Instantiation checks the rest, as for any FunctionDef."""
    try:
        name, inputs, outputs, declared, nodes, ret, control_ret, attrs, is_stateful = packed
        signature = Signature(
            tuple([_argument(*fields) for fields in unpacker.value(inputs)]),
            tuple([_argument(*fields) for fields in unpacker.value(outputs)]),
            tuple([_declaration(*fields) for fields in unpacker.value(declared)]),
        )
        return FunctionDef(
            expect(str, name),
            signature,
            [_node(unpacker, *fields) for fields in nodes],
            unpack_names(ret),
            control_ret=unpack_names(control_ret),
            attrs=unpacker.attrs(attrs),
            is_stateful=expect(bool, is_stateful),
        )
    except MALFORMED as error:
        raise malformed("function", error) from None


def unpack_names(pairs: Packed) -> dict[str, str]:
    return {expect(str, name): expect(str, other) for name, other in pairs}


def _node(unpacker: Unpacker, name: Any, op: Any, inputs: Any, attrs: Any, *places: Any) -> NodeDef:
    device, source = places
    for text in (name, op, device, source, *expect(tuple, inputs)):
        expect(str, text)
    return NodeDef(name, op, inputs, unpacker.attrs(attrs), device, source)


def _argument(name: Any, dtype: Any, *fields: Any) -> ArgDef:
    type_attr, number_attr, type_list_attr, shape, content = fields
    return ArgDef(
        expect(str, name),
        None if dtype is None else _dtype(dtype),
        expect(str, type_attr),
        expect(str, number_attr),
        expect(str, type_list_attr),
        _shape(shape),
        _spec(content),
    )


def _declaration(name: Any, kind: Any, default: Any, allowed: Any, minimum: Any) -> AttrDef:
    return AttrDef(
        expect(str, name),
        expect(str, kind),
        default,
        None if allowed is None else frozenset(expect(tuple, allowed)),
        None if minimum is None else expect(int, minimum),
    )


def _spec(fields: Any) -> TensorSpec | None:
    if fields is None:
        return None
    dtype, shape, content = fields
    return TensorSpec(_dtype(dtype), _shape(shape), _spec(content))


def _dtype(value: Any) -> DType:
    if not isinstance(value, np.dtype):
        raise TypeError("a dtype was expected")
    return value


def _shape(value: Any) -> Shape:
    if value is None:
        return None
    return tuple([None if size is None else expect(int, size) for size in expect(tuple, value)])
