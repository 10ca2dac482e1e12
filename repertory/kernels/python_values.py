"""A kernel's arguments and results. Within a process they may be anything; between two, data."""

from __future__ import annotations

import collections
import enum
import sys
from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph import trees
from repertory.graph.tensors import BOOL, NUMERIC, Array, Variant, as_tensor

_ATOMS = (type(None), bool, int, float, str, bytes)
_CONTAINERS = (tuple, list, dict, collections.OrderedDict)
_NUMBERS = NUMERIC | {BOOL}


class Slot(enum.Enum):
    """Marks the place of a tensor, and says what the kernel gets for it."""

    ARRAY, SCALAR, NUMBER = range(3)

    def filled(self, tensor: Array) -> Any:
        if self is not Slot.ARRAY:
            return tensor[()] if self is Slot.SCALAR else tensor.item()
        view = np.asarray(tensor).view()
        view.flags.writeable = False
        return view


class PythonTree(Variant):
    """Nested containers. Two are equal if they have the same `key`, and it is not None."""

    __slots__ = ("_key", "_opened", "_parts")

    def __init__(
        self, structure: trees.Structure, leaves: Sequence[Any], key: Hashable = None
    ) -> None:
        self._opened: Any = (structure, leaves)
        self._parts: Any = None
        self._key = key

    def __repr__(self) -> str:
        return "..."

    def __eq__(self, other: object) -> bool:
        is_keyed = type(other) is PythonTree and self._key is not None
        return self is other or (is_keyed and self._key == other._key)  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash(self._key)

    def opened(self) -> tuple[trees.Structure, Sequence[Any]]:
        """What a peer sent is read only now, when the kernel's module has been imported."""
        if self._opened is None:
            structure, leaves = self._parts
            self._opened = (_unpack_structure(structure), [_unpack(leaf) for leaf in leaves])
        return self._opened  # type: ignore[no-any-return]

    def filled(self, tensors: Sequence[Array] = ()) -> Any:
        """The Python value, with these in its slots."""
        (structure, leaves), remaining = self.opened(), iter(tensors)
        return trees.unflatten(
            structure, [x.filled(next(remaining)) if type(x) is Slot else x for x in leaves]
        )

    def flatten(self) -> Any:
        if self._parts is not None:
            return self._parts
        structure, leaves = self._opened
        return _pack_structure(structure), tuple([_pack(leaf) for leaf in leaves])

    @classmethod
    def unflatten(cls, parts: Any) -> Self:
        tree = cls(None, ())
        tree._opened, tree._parts = None, parts
        return tree


def member_of(module: Any, qualname: str) -> Any:
    """None if there is none. It runs no code, and passes through classes only."""
    first, *others = qualname.split(".")
    found = getattr(module, "__dict__", {}).get(first)
    for name in others:
        found = vars(found).get(name) if isinstance(found, type) else None
    return found.__func__ if type(found) is staticmethod else found


def _cannot_travel(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"A kernel in another process cannot take or return {what}, since nothing is pickled. Use "
        "arrays, numbers, strings and None, alone or in tuples, lists, dicts and dataclasses"
    )


def _pack(leaf: Any) -> Any:
    kind = type(leaf)
    if kind in _ATOMS:
        return leaf
    if kind is Slot:
        return ("slot", leaf.value)
    if kind is complex:
        return ("complex", leaf.real, leaf.imag)
    if kind is tuple:  # A dict's key.
        return ("tuple", *map(_pack, leaf))
    if isinstance(leaf, np.dtype) and leaf in _NUMBERS:
        return ("dtype", leaf)
    if kind is type and issubclass(leaf, np.number | np.bool_):
        return ("type", np.dtype(leaf))
    if kind is np.ndarray or isinstance(leaf, np.generic):
        try:
            tensor = as_tensor(leaf)
        except InvalidArgumentError:
            raise _cannot_travel(f"an array of {leaf.dtype}") from None
        is_text = leaf.dtype.kind == "U" or (leaf.size > 0 and type(leaf.flat[0]) is str)
        return ("array", tensor, is_text, leaf.dtype.kind, kind is np.ndarray)
    raise _cannot_travel(f"a {kind.__name__}")


def _unpack(packed: Any) -> Any:
    match packed:
        case ("slot", number):
            return Slot(number)
        case ("complex", real, imaginary):
            return complex(real, imaginary)
        case ("tuple", *items):
            return tuple(map(_unpack, items))
        case ("dtype", dtype):
            return dtype
        case ("type", dtype):
            return dtype.type
        case ("array", array, is_text, kind, is_array):
            array = array if array.base is None else array.copy()
            array.flags.writeable = True
            if is_text:
                array.flat = [item.decode() for item in array.flat]
            array = array.astype(kind) if kind in ("S", "U") else array
            return array if is_array else array[()]
    return packed


def _pack_structure(structure: trees.Structure) -> Any:
    if structure is None:
        return None
    kind = dict if structure.kind is collections.defaultdict else structure.kind
    if kind not in _CONTAINERS and (kind.__module__ == "__main__" or "<" in kind.__qualname__):
        raise _cannot_travel(f"a {kind.__name__}, whose class is not at the top of a module")
    name = _CONTAINERS.index(kind) if kind in _CONTAINERS else (kind.__module__, kind.__qualname__)
    return name, _pack(structure.labels), tuple(map(_pack_structure, structure.children))


def _unpack_structure(packed: Any) -> trees.Structure:
    if packed is None:
        return None
    name, labels, children = packed
    kind = _CONTAINERS[name] if type(name) is int else _record_class(*name)
    return trees.branch(kind, tuple(map(_unpack_structure, children)), _unpack(labels))


def _record_class(module: str, qualname: str) -> type:
    """A peer's word never causes an import here, nor a call."""
    found = member_of(sys.modules.get(module), qualname)
    if not isinstance(found, type) or not (trees.is_dataclass(found) or trees.is_named(found)):
        raise InvalidArgumentError(
            f"{module}.{qualname} is no dataclass or named tuple that both processes have "
            "imported. Import it beside the kernel, or use a dict"
        )
    return found
