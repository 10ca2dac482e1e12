"""Attr values: their kinds, placeholders such as `$T`, and exact keys."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.tensors import (
    ANY_DTYPE,
    DTYPES_BY_NAME,
    STRING,
    Variant,
    as_dtype,
    as_tensor,
    dtype_name,
    frozen,
    spec_of,
)

Attrs: TypeAlias = Mapping[str, Any]
SYMBOLIC_GRADIENT = "SymbolicGradient"
_MAX_LIST_DEPTH = 32


class Required:
    """The default of an attr that has none."""


class Placeholder(NamedTuple):
    """Stands for the attr `name` of the function being instantiated."""

    name: str


class FunctionRef:
    """A function's name, with the attrs to instantiate it with."""

    __slots__ = ("attrs", "key", "name")

    def __init__(self, name: str, attrs: Attrs | None = None) -> None:
        require_text("The name of a function", name)
        self.name = name
        self.attrs: Attrs = normalize_attrs(attrs or {})
        self.key: Hashable = (name, attrs_key(self.attrs))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FunctionRef) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return self.name + format_attrs(self.attrs)

    @property
    def subject(self) -> FunctionRef:
        """The function itself or, for a SymbolicGradient, the one that is differentiated."""
        ref = self
        while ref.name == SYMBOLIC_GRADIENT and type(ref.attrs.get("f")) is FunctionRef:
            ref = ref.attrs["f"]
        return ref


class FunctionValue:
    """The base of `Graph`, which may take a `FunctionRef`'s place in a node."""

    __slots__ = ()
    name: str


class AttrDef(NamedTuple):
    """A declared attr.

    `kind` is type, int, float, bool, string, bytes, shape, tensor, func, any, or `list(kind)`.
    `minimum` bounds an int, or the length of a list.
    """

    name: str
    kind: str
    default: Any = Required
    allowed: frozenset[Any] | None = None
    minimum: int | None = None

    def check(self, value: Any) -> Any:
        """Return `value` in this kind's own form, or raise."""
        if _KINDS.get(type(value)) == self.kind and self.allowed is None and self.minimum is None:
            return value
        is_list = self.kind.startswith("list(")
        if is_list and type(value) is not tuple:
            raise self._mismatch(value)
        kind = self.kind[5:-1] if is_list else self.kind
        items = tuple([self._coerce(kind, item) for item in (value if is_list else (value,))])
        if self.allowed is not None:
            for item in items:
                if item not in self.allowed:
                    choices = ", ".join(sorted(map(format_attr, self.allowed)))
                    raise InvalidArgumentError(
                        f"Value for attr '{self.name}' of {format_attr(item)} is not in the list "
                        f"of allowed values: {choices}"
                    )
        if self.minimum is not None and (len(items) if is_list else value) < self.minimum:
            raise InvalidArgumentError(
                f"Value for attr '{self.name}' of {format_attr(value)} must be at least "
                f"minimum {self.minimum}"
            )
        return items if is_list else items[0]

    def _coerce(self, kind: str, value: Any) -> Any:
        found = kind_of(value)
        if found == kind or kind == "any":
            return value
        match kind, found:
            case "float", "int":
                return float(value)
            case "string", "bytes":
                return value.decode(errors="surrogateescape")
            case "bytes", "string":
                return value.encode(errors="surrogateescape")
            case "type", "string" if value in DTYPES_BY_NAME:
                return DTYPES_BY_NAME[value]
            case "func", "string":
                return FunctionRef(value)
            case "shape", "list" if all(n is None or type(n) is int for n in value):
                return tuple(None if n is None or n < 0 else n for n in value)
        raise self._mismatch(value)

    def _mismatch(self, value: Any) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"AttrValue had value with type '{kind_of(value)}' when '{self.kind}' expected "
            f"for attr '{self.name}'"
        )


_KINDS: dict[Any, str] = {
    bool: "bool",
    int: "int",
    float: "float",
    str: "string",
    bytes: "bytes",
    tuple: "list",
    type(None): "shape",
    np.ndarray: "tensor",
    FunctionRef: "func",
    Placeholder: "placeholder",
} | dict.fromkeys(map(type, ANY_DTYPE), "type")


def kind_of(value: Any) -> str:
    if kind := _KINDS.get(type(value)):
        return kind
    if isinstance(value, np.dtype):
        return "type"
    return "func" if isinstance(value, FunctionValue) else "any"


def require_text(what: str, *values: Any) -> None:
    for value in values:
        if not isinstance(value, str):
            raise InvalidArgumentError(f"{what} must be a string, not {value!r:.80}")


def normalize_attr(value: Any, depth: int = 0) -> Any:
    """Give a value its one immutable form: lists become tuples, and `np.float32` a dtype."""
    if type(value) in (tuple, list):
        if depth == _MAX_LIST_DEPTH:
            raise InvalidArgumentError(f"An attr's lists are nested more than {depth} deep")
        return tuple([normalize_attr(item, depth + 1) for item in value])
    if isinstance(value, np.dtype):
        return as_dtype(value)
    if isinstance(value, np.ndarray):
        return frozen(as_tensor(value))
    if type(value) in _KINDS or isinstance(value, Variant | FunctionValue):
        return value
    if isinstance(value, type):
        return as_dtype(value)
    if isinstance(value, np.generic):
        return value.item()
    hint = "; name a function of the library with rp.FunctionRef" * hasattr(value, "name")
    raise InvalidArgumentError(f"a {type(value).__name__} cannot be the value of an attr{hint}")


def normalize_attrs(attrs: Attrs) -> dict[str, Any]:
    if not hasattr(attrs, "items"):
        raise InvalidArgumentError(
            f"attrs must be a dict like {{'T': np.int32}}, not {attrs!r:.80}"
        )
    require_text("The name of an attr", *attrs)
    return {name: normalize_attr(value) for name, value in attrs.items()}


def substitute(value: Any, bindings: Attrs) -> Any:
    """Replace each placeholder in `value`, inside lists and function references too."""
    if type(value) is Placeholder:
        if value.name not in bindings:
            raise InvalidArgumentError(f"Failed to bind all placeholders: ${value.name} is unbound")
        return bindings[value.name]
    if type(value) is tuple:
        return tuple([substitute(item, bindings) for item in value])
    if type(value) is FunctionRef and value.attrs:
        return FunctionRef(value.name, {k: substitute(v, bindings) for k, v in value.attrs.items()})
    return value


def attr_key(value: Any) -> Hashable:
    """A key that is equal only for equal values: 1, 1.0 and True differ, as do 0.0 and -0.0."""
    kind = type(value)
    if kind is tuple:
        return tuple([attr_key(item) for item in value])
    if kind is np.ndarray:
        return (value.dtype, value.shape, _content_key(value))
    key: Any = (kind, value.hex() if kind is float else value)
    return key  # type: ignore[no-any-return]


_SIMPLE = frozenset({bool, int, str, bytes, type(None), type, *map(type, ANY_DTYPE)})


def small_key(values: tuple[Any, ...]) -> Hashable:
    """A quick key, as exact as `attr_key`. None if a cache should not keep these values alive."""
    kinds = tuple(map(type, values))
    if _SIMPLE.issuperset(kinds):
        return (kinds, values)
    keys = []
    for value in values:
        if type(value) is tuple:
            keys.append(small_key(value))
        elif type(value) is np.ndarray:
            keys.append(attr_key(value) if _is_small_and_fixed(value) else None)
        else:
            keys.append(attr_key(value) if type(value) in _SIMPLE or type(value) is float else None)
    return None if None in keys else tuple(keys)


def _is_small_and_fixed(array: Any) -> bool:
    memory = array.base
    size = array.nbytes if memory is None else len(memory) if type(memory) is bytes else None
    return size is not None and size <= 64 and not array.flags.writeable and array.dtype != STRING


def attrs_key(attrs: Attrs) -> Hashable:
    return frozenset([(name, attr_key(value)) for name, value in attrs.items()])


_MAX_HASHED_BYTES = 16 * 1024


class _LargeContent:
    """Hashes only a sample, so that a model's weights are read through only if two look alike."""

    __slots__ = ("_bytes", "_hash")

    def __init__(self, array: Any) -> None:
        flat = array.reshape(-1)
        self._bytes = np.ascontiguousarray(flat).view(np.uint8)
        self._hash = hash(flat[:: flat.size // 256 | 1].tobytes())

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _LargeContent):
            return False
        mine, theirs = self._bytes, other._bytes
        is_same = mine.ctypes.data == theirs.ctypes.data and mine.size == theirs.size
        return is_same or bool(np.array_equal(mine, theirs))


def _content_key(array: Any) -> Hashable:
    if array.dtype == STRING:
        return tuple(array.ravel().tolist())
    return bytes(array.tobytes()) if array.nbytes <= _MAX_HASHED_BYTES else _LargeContent(array)


def format_attr(value: Any) -> str:
    match kind_of(value):
        case "bool":
            return "true" if value else "false"
        case "type":
            return dtype_name(value)
        case "placeholder":
            return f"${value.name}"
        case "list":
            return "{" + ", ".join(map(format_attr, value)) + "}"
        case "tensor":
            return f"{spec_of(value)}" + (f" {value.tolist()}" if value.size <= 6 else "")
        case "shape":
            return "?"
    return f"<{value.name}>" if isinstance(value, FunctionValue) else repr(value)


def format_attrs(attrs: Attrs) -> str:
    entries = ",".join(f"{name}={format_attr(attrs[name])}" for name in sorted(attrs))
    return f"[{entries}]" if entries else ""
