"""Keeps a peer's copies of our libraries up to date, sending each function and constant once.

An *update* is `(token, constants, functions, bindings, gradients, dropped)`. It defines numbered
constants and functions, binds names in the library `token` to function numbers (None removes one),
replaces that library's gradients, and drops the numbers that nothing uses any more. Gradients of
None remove the whole library.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from repertory.formats.packing import MALFORMED, Packed, Packer, Unpacker, expect, malformed
from repertory.formats.packing_functions import pack_function, unpack_function, unpack_names
from repertory.graph.function_def import FunctionDef
from repertory.graph.library import FunctionLibrary
from repertory.graph.tensors import STRING, Array
from repertory.mailbox.wire import Bytes

_SHARED_CONSTANT_BYTES = 1024

T = TypeVar("T")


class _Definition:
    """A function or a constant that the peer has. Holding it keeps its `id` from being reused."""

    __slots__ = ("constants", "number", "thing", "users")

    def __init__(self, number: int, thing: Any) -> None:
        self.number = number
        self.thing = thing
        self.users = 0
        self.constants: dict[int, _Definition] = {}


class _Mirror:
    def __init__(self) -> None:
        self.functions: dict[str, _Definition] = {}
        self.version = -1
        self.users: set[int] = set()


class Exporter:
    """The sender's record of what one peer has. It belongs to one thread at a time."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._definitions: dict[int, _Definition] = {}
        self._mirrors: dict[int, _Mirror] = {}

    def __len__(self) -> int:
        return len(self._definitions)

    def export(
        self,
        user: int,
        library: FunctionLibrary,
        needed: FunctionLibrary,
        packer: Packer,
        seal: Callable[[Packed], T],
    ) -> T:
        """Return `seal(update)`, where the update brings over `needed`, a part of `library`.

        If packing or `seal` raises, the record is as it was.
        """
        mirror = self._mirrors.get(library.token) or _Mirror()
        version = library.version
        changes: dict[str, FunctionDef | None] = {}
        if mirror.version != version:
            bound = mirror.functions.items()
            changes = {name: None for name, old in bound if library.find(name) is not old.thing}
        for function in needed:
            if (old := mirror.functions.get(function.name)) is None or old.thing is not function:
                changes[function.name] = function
        batch = _Batch(self._definitions, self._numbers, packer)
        bindings = {
            name: None if new is None else batch.function(new) for name, new in changes.items()
        }
        replaced = [mirror.functions[name] for name in bindings if name in mirror.functions]
        gains = [definition for definition in bindings.values() if definition is not None]
        counts = _count_users(gains, replaced)
        numbers = [(name, new and new.number) for name, new in bindings.items()]
        gradients = list(library.gradients.items())
        sealed = seal(
            (library.token, batch.constants, batch.functions, numbers, gradients, _unused(counts))
        )
        self._record(counts)
        for name, definition in bindings.items():
            if definition is None:
                del mirror.functions[name]
            else:
                mirror.functions[name] = definition
        mirror.version = version
        mirror.users.add(user)
        self._mirrors[library.token] = mirror
        return sealed

    def release(self, user: int, token: int) -> Packed | None:
        """The update that removes a library, if this was the last user of it."""
        if (mirror := self._mirrors.get(token)) is None:
            return None
        mirror.users.discard(user)
        if mirror.users:
            return None
        del self._mirrors[token]
        counts = _count_users([], list(mirror.functions.values()))
        self._record(counts)
        return token, (), (), (), None, _unused(counts)

    def _record(self, counts: Mapping[_Definition, int]) -> None:
        for definition, users in counts.items():
            definition.users = users
            if users:
                self._definitions[id(definition.thing)] = definition
            else:
                del self._definitions[id(definition.thing)]


def _count_users(gains: list[_Definition], losses: list[_Definition]) -> dict[_Definition, int]:
    """The new counts. A function is used by libraries, and a constant by functions in use."""
    counts: dict[_Definition, int] = {}
    for functions, change in ((gains, 1), (losses, -1)):
        for function in functions:
            before = counts.get(function, function.users)
            counts[function] = before + change
            if not before or not counts[function]:
                for constant in function.constants.values():
                    counts[constant] = counts.get(constant, constant.users) + change
    return counts


def _unused(counts: Mapping[_Definition, int]) -> list[int]:
    return [definition.number for definition, users in counts.items() if not users]


class _Batch:
    """The definitions that one update adds."""

    def __init__(
        self, known: dict[int, _Definition], numbers: itertools.count[int], packer: Packer
    ) -> None:
        self.constants: list[tuple[int, Packed]] = []
        self.functions: list[tuple[int, Packed]] = []
        self._known = collections.ChainMap({}, known)
        self._numbers = numbers
        self._packer = packer

    def function(self, function: FunctionDef) -> _Definition:
        if (definition := self._known.get(id(function))) is None:
            definition = self._known[id(function)] = _Definition(next(self._numbers), function)
            constants = definition.constants
            self._packer.name_constant = lambda array: self._constant(array, constants)
            self.functions.append((definition.number, pack_function(self._packer, function)))
            self._packer.name_constant = None
        return definition

    def _constant(self, array: Array, used: dict[int, _Definition]) -> int | None:
        if array.nbytes < _SHARED_CONSTANT_BYTES and array.dtype != STRING:
            return None
        if (definition := self._known.get(id(array))) is None:
            definition = self._known[id(array)] = _Definition(next(self._numbers), array)
            naming, self._packer.name_constant = self._packer.name_constant, None
            self.constants.append((definition.number, self._packer.value(array)))
            self._packer.name_constant = naming
        used[definition.number] = definition
        return definition.number


class Importer:
    """The receiver's side. `libraries` are live objects, by the sender's tokens."""

    def __init__(self) -> None:
        self.libraries: dict[int, FunctionLibrary] = {}
        self._definitions: dict[int, Any] = {}

    def __len__(self) -> int:
        return len(self._definitions)

    def apply(self, update: Packed, body: Bytes | None) -> FunctionLibrary | None:
        """Return the library that was updated, unless it was removed."""
        unpacker = Unpacker(body)
        definitions = unpacker.constants = self._definitions
        try:
            token, constants, functions, bindings, gradients, dropped = update
            for number, packed in constants:
                definitions[expect(int, number)] = unpacker.value(packed)
            for number, packed in functions:
                definitions[expect(int, number)] = unpack_function(unpacker, packed)
            if gradients is None:
                del self.libraries[token]
            else:
                library = self.libraries.setdefault(expect(int, token), FunctionLibrary())
                self._bind(library, bindings)
                _set_gradients(library, unpack_names(gradients))
            for number in dropped:
                del definitions[number]
        except MALFORMED as error:
            raise malformed("library", error) from None
        return self.libraries.get(token)

    def _bind(self, library: FunctionLibrary, bindings: Packed) -> None:
        for name, number in bindings:
            if number is None:
                library.remove(name)
            else:
                function = expect(FunctionDef, self._definitions[number])
                (library.replace if function.name in library else library.add)(function)


def _set_gradients(library: FunctionLibrary, gradients: dict[str, str]) -> None:
    old = library.gradients
    for name in old.keys() - gradients.keys():
        library.remove_gradient(name)
    for name, gradient in gradients.items():
        if name not in old:
            library.add_gradient(name, gradient)
        elif old[name] != gradient:
            library.replace_gradient(name, gradient)
