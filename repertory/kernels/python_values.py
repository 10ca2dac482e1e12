"""A kernel's arguments and results. Within a process they may be anything; between two, data."""

from __future__ import annotations

import collections
import enum
import functools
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
_ARRAY_SLOT = ()
_MAX_BRIEF_LEAVES = 32
_MAX_BRIEF_BYTES = 512


class Slot(enum.Enum):
    """Marks the place of a tensor, and says what the kernel gets for it."""

    ARRAY, SCALAR, NUMBER = range(3)

    def filled(self, tensor: Array) -> Any:
        if self is not Slot.ARRAY:
            return tensor[()] if self is Slot.SCALAR else tensor.item()
        view = np.asarray(tensor).view()
        view.setflags(write=False)
        return view


class PythonTree(Variant):
    """Nested containers. Two are equal if they have the same `key`, and it is not None."""

    __slots__ = ("_key", "_opened", "_parts")
    is_handed_over = True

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
            structure, *leaves = self._parts
            unpack = _unpack_brief if type(structure) is bytes else _unpack_structure
            self._opened = (unpack(structure), [_unpack(leaf) for leaf in leaves])
        return self._opened  # type: ignore[no-any-return]

    def filled(self, tensors: Sequence[Array] = ()) -> Any:
        """The Python value, with these in its slots."""
        (structure, leaves), remaining = self.opened(), iter(tensors)
        values = [x.filled(next(remaining)) if type(x) is Slot else x for x in leaves]
        if structure is None:
            return values[0]
        if structure == positional(len(values)):
            return tuple(values), {}
        return trees.unflatten(structure, values)

    def flatten(self) -> Any:
        if self._parts is not None:
            return self._parts
        structure, leaves = self._opened
        brief = _pack_brief(structure) if len(leaves) <= _MAX_BRIEF_LEAVES else None
        return (brief or _pack_structure(structure), *map(_pack, leaves))

    @classmethod
    def unflatten(cls, parts: Any) -> Self:
        tree = cls(None, ())
        tree._opened, tree._parts = None, parts
        return tree


@functools.lru_cache(64)
def positional(count: int) -> trees.Structure:
    """The structure of `(args, kwargs)` in the commonest call: only leaves, and no keywords."""
    return trees.flatten(((None,) * count, {}))[1]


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
    if kind in _ATOMS or (kind is np.ndarray and leaf.dtype in _NUMBERS):
        return leaf
    if kind is Slot:
        return _ARRAY_SLOT if leaf is Slot.ARRAY else ("slot", leaf.value)
    if kind is complex:
        return ("complex", leaf.real, leaf.imag)
    if kind is tuple:  # A dict's key.
        return ("tuple", *map(_pack, leaf))
    if isinstance(leaf, np.dtype) and leaf in _NUMBERS:
        return ("dtype", leaf)
    if kind is type and issubclass(leaf, np.number | np.bool_):
        return ("type", np.dtype(leaf))
    if kind is range or kind is slice:
        return (kind.__name__, *map(_pack, (leaf.start, leaf.stop, leaf.step)))
    if kind is np.ndarray or isinstance(leaf, np.generic):
        if leaf.dtype.kind in "mM":
            return ("time", np.asarray(leaf).astype(np.int64), leaf.dtype.str, kind is np.ndarray)
        try:
            tensor = as_tensor(leaf)
        except InvalidArgumentError:
            raise _cannot_travel(f"an array of {leaf.dtype}") from None
        is_text = leaf.dtype.kind == "U" or (leaf.size > 0 and type(leaf.flat[0]) is str)
        return ("array", tensor, is_text, leaf.dtype.kind, kind is np.ndarray)
    raise _cannot_travel(f"a {kind.__name__}")


def _unpack(packed: Any) -> Any:
    if type(packed) is np.ndarray:
        return _writable(packed)
    match packed:
        case ():
            return Slot.ARRAY
        case ("slot", number):
            return Slot(number)
        case ("complex", real, imaginary):
            return complex(real, imaginary)
        case ("tuple", *items):
            return tuple(map(_unpack, items))
        case ("range" | "slice" as name, start, stop, step):
            return (range if name == "range" else slice)(*map(_unpack, (start, stop, step)))
        case ("time", ticks, dtype, is_array) if dtype[1] in "mM":
            times = ticks.astype(dtype)
            return times if is_array else times[()]
        case ("dtype", dtype):
            return dtype
        case ("type", dtype):
            return dtype.type
        case ("array", array, is_text, kind, is_array):
            array = _writable(array)
            if is_text:
                array.flat = [item.decode() for item in array.flat]
            array = array.astype(kind) if kind in ("S", "U") else array
            return array if is_array else array[()]
    return packed


def _writable(array: Array) -> Array:
    return array if array.flags.writeable else array.copy()


@functools.lru_cache(256)
def _pack_brief(structure: trees.Structure) -> bytes | None:
    """Most calls repeat a few small structures, and bytes are quick to send and to look up."""
    import msgpack

    if not set(trees.kinds(structure)) <= set(_CONTAINERS):  # A class may be defined again.
        return None
    try:
        brief: bytes = msgpack.packb(_pack_structure(structure))
    except (TypeError, ValueError, OverflowError):  # It has unusual keys.
        return None
    return brief if len(brief) <= _MAX_BRIEF_BYTES else None


@functools.lru_cache(256)
def _unpack_brief(brief: bytes) -> trees.Structure:
    import msgpack

    if len(brief) > _MAX_BRIEF_BYTES:
        raise InvalidArgumentError("The peer sent a malformed structure")
    return _unpack_structure(msgpack.unpackb(brief, use_list=False, max_map_len=0, max_ext_len=0))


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
