"""Protobuf message classes from a schema of our own, with no compiler and no generated code."""

from __future__ import annotations

import re
import types
from typing import Any

_BLOCK = re.compile(r"(message|enum)\s+(\w+)\s*\{((?:[^{}]|\{[^{}]*\})*)\}")
_ONEOF = re.compile(r"oneof\s+(\w+)\s*\{([^{}]*)\}")
_FIELD = re.compile(r"(?:(repeated)\s+)?(?:map<(\w+),\s*(\w+)>|(\w+))\s+(\w+)\s*=\s*(\d+);")
_ENUM_VALUE = re.compile(r"(\w+)\s*=\s*(\d+);")


def message_classes(package: str, schema: str) -> Any:
    """Return a namespace with a class for each message of `schema`.

    The schema is proto3 text, limited to top-level messages and enums, `repeated`, `map` and
    `oneof`. It goes into a pool of its own, so it cannot clash with TensorFlow's.
    """
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(
        name=f"{package}.proto", package=package, syntax="proto3"
    )
    for kind, name, body in _BLOCK.findall(schema):
        if kind == "enum":
            enum = file.enum_type.add(name=name)
            for label, number in _ENUM_VALUE.findall(body):
                enum.value.add(name=label, number=int(number))
            continue
        message = file.message_type.add(name=name)
        _add_fields(message, _ONEOF.sub("", body))
        for index, (choice, fields) in enumerate(_ONEOF.findall(body)):
            message.oneof_decl.add(name=choice)
            _add_fields(message, fields, oneof_index=index)
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    messages = pool.FindFileByName(file.name).message_types_by_name
    return types.SimpleNamespace(
        **{name: message_factory.GetMessageClass(found) for name, found in messages.items()}
    )


def _add_fields(message: Any, body: str, **options: int) -> None:
    for repeated, key, value, kind, name, number in _FIELD.findall(body):
        field = message.field.add(name=name, number=int(number), **options)
        field.label = field.LABEL_REPEATED if repeated or key else field.LABEL_OPTIONAL
        if key:  # A map is a list of entries, whose type is named after the field.
            entry = message.nested_type.add(name=name.title().replace("_", "") + "Entry")
            entry.options.map_entry = True
            _add_fields(entry, f"{key} key = 1; {value} value = 2;")
            field.type_name = entry.name
        elif kind.islower():
            field.type = field.Type.Value(f"TYPE_{kind.upper()}")
        else:
            field.type_name = kind
