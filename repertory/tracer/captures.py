"""Finds all that a function can read from outside, and writes a guard for each thing.

It starts from the globals and closure cells that the bytecode names. A chain such as `config.rate`
is followed exactly. Any other object might be passed anywhere, so it is watched under every
attribute name that any of the code found so far reads, and its methods are code found in turn.
"""

from __future__ import annotations

import collections
import contextvars
import functools
import operator
import os
import sys
import threading
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph import trees
from repertory.tracer.array import TracedArray
from repertory.tracer.bytecode import ATTRIBUTE_FUNCTIONS, Chain, fields_in, reads_of, texts_in
from repertory.tracer.guards import MAX_CHECKED_ITEMS, Found, Guards, is_plain
from repertory.tracer.reflection import (
    MISSING,
    generator_of,
    has_library_methods,
    has_library_repr,
    holds_escaped,
    is_library_part,
    is_own_attribute,
    item_or_missing,
    modules_meant_by,
    packages_of,
    reader_of_contents,
    refiller,
    slots_of,
)
from repertory.tracer.text_flow import uses_text
from repertory.tracer.user_code import OUTPUT_PACKAGES, is_library, is_library_class

_SEQUENCES = (list, tuple, collections.deque)
_MAPPINGS = (dict, types.MappingProxyType)
_DATA = (*_SEQUENCES, *_MAPPINGS, set, frozenset, np.ndarray)
_INERT = (np.ufunc, type(np.sum), types.CodeType, types.MemberDescriptorType)
_LAYOUT = ("shape", "dtype", "ndim", "size", "__len__")
_READS_ANY_ATTRIBUTE = {*ATTRIBUTE_FUNCTIONS, "vars", "__dict__", "__getattribute__"}
_READS_ANY_ATTRIBUTE |= {"asdict", "astuple", "attrgetter", "methodcaller", "dumps"}
_CONSTRUCTORS = frozenset({"__init__", "__post_init__", "__new__"})
_NEVER_CALLED = frozenset({"__del__", "__init_subclass__", "__annotate_func__"})
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}


class _Watched:
    """An instance, class, module or function, and which of its attributes are guarded so far."""

    def __init__(self, found: Found) -> None:
        self.found = found
        self.done: dict[str, bool] = {}  # Whether it was only as a tally.
        self.is_constructed = False
        self.namespace: Found | None = None


class Captures:
    def __init__(self, roots: Iterable[tuple[str, Any]], leaves: Iterable[Any]) -> None:
        self.guards = Guards()
        self.names: set[str] = set()
        """Every global and attribute name that the code reads."""
        self.globals: set[str] = set()
        self.compared_by_identity: set[type] = set()
        self.context_vars: list[str] = []
        self.files: set[str] = set()
        self.texts = texts_in(leaves)
        """The strings within its reach."""
        self.generators: dict[str, Any] = {}
        """The random generators and the iterators within its reach."""
        self._attributes: set[str] = set()
        self._tallied: set[str] = set()
        self._uses_text = False
        self._places: list[tuple[Callable[[], Any], Callable[[Any], None], Any, str]] = []
        self._namespaces: list[tuple[dict[str, Any], set[str], str]] = []
        self._fetched: dict[Any, Found] = {}
        self._visited: set[tuple[str, bool]] = set()
        self._seen: dict[tuple[int, bool], Found] = {}
        self._watched: dict[int, _Watched] = {}
        self._pending = [(self.guards.fixed(value, path), False) for path, value in roots]
        while self._pending and len(self._visited) <= 4 * MAX_CHECKED_ITEMS:
            while self._pending:
                self._visit(*self._pending.pop())
            if self.names & {"format", "format_map", "vformat"}:
                self._attributes.update(*map(fields_in, self.texts))
            for watched in list(self._watched.values()):
                self._watch_attributes(watched)
        for watched in self._watched.values():
            self._guard_absent_attributes(watched)

    def restore(self) -> list[str]:
        """Put back each value that a traced array has replaced, and say where that was."""
        restored = []
        for get, put, original, path in self._places:
            if holds_escaped(get()) and not holds_escaped(original):
                put(original)
                restored.append(path)
        for namespace, names, path in self._namespaces:
            for name in namespace.keys() - names:
                if holds_escaped(namespace[name]):
                    del namespace[name]
                    restored.append(f"{path}.{name}")
        return restored

    def _follow(self, found: Found, is_tally: bool = False) -> None:
        self._pending.append((found, is_tally))

    def _item(self, container: Found, key: Any, path: str) -> Found:
        if (found := self._fetched.get((container.code, trees.exact_key(key)))) is None:
            owner = container.value
            found = self._fetched[container.code, trees.exact_key(key)] = self.guards.fetch(
                owner[key], f"{container.code}[{self.guards.source.constant(key)}]", path
            )
            if isinstance(owner, dict | list):
                get = functools.partial(item_or_missing, owner, key)
                put = functools.partial(owner.__setitem__, key)
                self._places.append((get, put, found.value, path))
        return found

    def _attribute(self, owner: Found, name: str, path: str = "") -> Found:
        if (found := self._fetched.get((owner.code, ".", name))) is None:
            expression = f"getattr({owner.code}, {self.guards.source.constant(name)})"
            found = self._fetched[owner.code, ".", name] = self.guards.fetch(
                getattr(owner.value, name), expression, path or f"{owner.path}.{name}"
            )
            get = functools.partial(getattr, owner.value, name, MISSING)
            put = functools.partial(setattr, owner.value, name)
            self._places.append((get, put, found.value, found.path))
        return found

    def _visit(self, found: Found, is_tally: bool) -> None:
        value, kind = found.value, type(found.value)
        if (found.code, is_tally) in self._visited or kind is TracedArray:
            return  # The function stored that itself, and never reads what was there before.
        self._visited.add((found.code, is_tally))
        if is_plain(value):
            self.texts |= texts_in([value])
            if not is_tally:
                self.guards.equal(found)
        elif (first := self._seen.setdefault((id(value), is_tally), found)) is not found:
            self.guards.fail_if(f"{found.code} is not {first.code}", found.path)
        elif kind in _PARTS:
            self._visit_parts(found)
        else:
            if (read := reader_of_contents(value)) is not None:
                expression = f"{self.guards.source.constant(read)}({found.code})"
                self._follow(self.guards.fetch(read(value), expression, found.path), is_tally)
            if not issubclass(kind, _DATA):
                self._visit_object(found)
                return
            self._visit_data(found, is_tally)
            if not is_library_class(kind):
                self._watch(found)

    def _visit_data(self, found: Found, is_tally: bool) -> None:
        value, guards = found.value, self.guards
        if isinstance(value, (*_SEQUENCES, *_MAPPINGS)):
            self._visit_container(found, is_tally)
        elif is_tally:
            return
        elif isinstance(value, np.ndarray):
            guards.same_array(found)
            if hasattr(value, "mask"):
                self._follow(self._attribute(found, "mask"))
            self._follow_members(found, value.flat if value.dtype.kind == "O" else ())
        else:
            guards.same_length(found)
            guards.same_items(found, found.code, value)
            self._follow_members(found, value)

    def _follow_members(self, found: Found, members: Iterable[Any]) -> None:
        for member in members:
            if not is_plain(member):
                self._follow(self.guards.fixed(member, f"a member of {found.path}"))

    def _visit_container(self, found: Found, is_tally: bool) -> None:
        value, guards = found.value, self.guards
        is_mapping = isinstance(value, _MAPPINGS)
        items = dict(value.items() if is_mapping else enumerate(value))
        if not is_tally:
            guards.same_type(found)
            guards.same_length(found)
            if is_mapping:
                guards.same_items(found, found.code, items)
                self._follow_members(found, items)
            if len(items) > MAX_CHECKED_ITEMS or all(map(is_plain, items.values())):
                guards.same_items(found, found.code + ".values()" * is_mapping, items.values())
                self.texts |= texts_in(items.values())
                if isinstance(value, dict | list):
                    self._places.append((lambda: value, refiller(value), value.copy(), found.path))
                return
        for key, item in items.items():
            if not (is_tally and (is_plain(item) or isinstance(item, np.ndarray))):
                self._follow(self._item(found, key, f"{found.path}[{key!r}]"), is_tally)

    def _visit_parts(self, found: Found) -> None:
        """These are immutable, and are often made anew on each look-up."""
        self.guards.same_type(found)
        if type(found.value) is types.BuiltinMethodType:
            self.guards.fail_if(
                f"{found.code} != {self.guards.source.constant(found.value)}", found.path
            )
            self.names.add(found.value.__name__)
            if isinstance(found.value.__self__, types.ModuleType):
                return
        for part in _PARTS[type(found.value)]:
            path = found.path.rpartition(".")[0] or "self" if part == "__self__" else found.path
            self._follow(self._attribute(found, part, path))

    def _visit_object(self, found: Found) -> None:
        value, kind, guards = found.value, type(found.value), self.guards
        guards.identical(found)
        packages = packages_of(kind)
        if isinstance(value, _INERT) or packages & OUTPUT_PACKAGES:
            return
        if (generator := generator_of(value)) is not None:
            self.generators[found.path] = generator
        elif kind is types.FunctionType:
            self._visit_function(found)
        elif isinstance(value, type):
            for watched in self._watch_classes(value):
                watched.is_constructed = True
        elif "repertory" in packages:
            guards.heavy.add(id(value))
            for part in getattr(value, "traced_parts", ()):
                self._follow(guards.fixed(part, found.path))
        elif isinstance(value, contextvars.ContextVar):
            self.context_vars.append(found.path)
        elif kind in (operator.attrgetter, operator.methodcaller):
            self.names.add(kind.__name__)
        elif isinstance(value, threading.local):
            raise InvalidArgumentError(
                f"it reads {found.path}, which is local to a thread, and tracing has a thread of "
                "its own. Pass the value as an argument, or use a ContextVar"
            )
        elif not (isinstance(value, types.ModuleType) and is_library(vars(value))):
            self._watch(found)

    def _watch(self, found: Found) -> _Watched:
        if (watched := self._watched.get(id(found.value))) is None:
            watched = self._watched[id(found.value)] = _Watched(found)
            if self._watch_classes(type(found.value)):
                self.guards.same_type(found)
        return watched

    def _watch_classes(self, kind: type) -> list[_Watched]:
        own = (base for base in kind.__mro__ if not is_library_class(base))
        return [self._watch(self.guards.fixed(base, base.__name__)) for base in own]

    def _visit_function(self, found: Found) -> None:
        function, guards = found.value, self.guards
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if is_library(function.__globals__):  # It may be a wrapper around the user's.
            if function is os.getenv:
                self._follow(guards.fixed(os.environ, "os.environ"))
            for cell in cells.values():
                if (content := self._content(cell, found.path)) and callable(content.value):
                    self._follow(content)
            return
        guards.identical(guards.fetch(code, f"{found.code}.__code__", f"the code of {found.path}"))
        for defaults in ("__defaults__", "__kwdefaults__"):
            if getattr(function, defaults):
                self._follow(self._attribute(found, defaults))
        self._watch(found)
        reads = reads_of(code)
        self.files.add(code.co_filename)
        self.texts |= reads.texts
        self._uses_text = self._uses_text or uses_text(code)
        self._attributes |= reads.attributes
        self._tallied |= reads.tallied
        self.compared_by_identity |= reads.compared_by_identity
        self.names |= reads.attributes | {c.name for c in reads.chains} - ATTRIBUTE_FUNCTIONS
        self.globals |= {chain.name for chain in reads.chains if chain.is_global}
        for name in reads.imports:
            for module in modules_meant_by(name, function.__globals__):
                self._follow(guards.fixed(module, module.__name__))
        for chain in reads.chains:
            if not chain.is_global:
                root = self._content(cells[chain.name], chain.name)
            else:
                root = self._global(function.__globals__, chain.name)
            if root is not None:
                self._follow_chain(root, chain)
        if "globals" in self.names or "eval" in self.names:
            self._follow(guards.fixed(sys.modules.get(function.__module__), "globals()"))

    def _content(self, cell: types.CellType, path: str) -> Found | None:
        if cell == types.CellType():  # It is empty.
            return None
        if (found := self._fetched.get(id(cell))) is None:
            holder = self.guards.source.constant(cell)
            found = self.guards.fetch(cell.cell_contents, f"{holder}.cell_contents", path)
            self._fetched[id(cell)] = found
            put = functools.partial(setattr, cell, "cell_contents")
            self._places.append((lambda: cell.cell_contents, put, found.value, path))
        return found

    def _global(self, namespace: dict[str, Any], name: str) -> Found | None:
        if (module := self._fetched.get(id(namespace))) is None:
            module = self._fetched[id(namespace)] = self.guards.fixed(namespace, "")
        if name in namespace:
            return self._item(module, name, name)
        self.guards.fail_if(f"{self.guards.source.constant(name)} in {module.code}", name)
        return None

    def _follow_chain(self, found: Found, chain: Chain) -> None:
        for is_item, key in chain.steps:
            value = found.value
            if is_item and type(value) in (dict, list, tuple):
                if item_or_missing(value, key) is MISSING:
                    break
                found = self._item(found, key, f"{found.path}[{key!r}]")
            elif is_item:
                break
            elif type(value) is np.ndarray and key in _LAYOUT:
                self.guards.same_layout(found)
                return
            elif isinstance(value, types.ModuleType) and is_library(vars(value)):
                self._visit(found, False)
                member = vars(value).get(key)
                if is_plain(member) or isinstance(member, _INERT):
                    return
                found = self.guards.fixed(member, f"{found.path}.{key}")
                if is_library_part(member):
                    self._visited |= {(found.code, False), (found.code, True)}
            elif is_own_attribute(value, key):
                found = self._attribute(found, key)
            else:
                break
        self._follow(found, chain.is_tally)

    def _watch_attributes(self, watched: _Watched) -> None:
        found = watched.found
        own = getattr(found.value, "__dict__", {})
        slots = {} if isinstance(found.value, type) else slots_of(found.value)
        is_open = bool(self.names & _READS_ANY_ATTRIBUTE) or has_library_methods(found.value)
        is_open |= self._uses_text and has_library_repr(found.value)
        for name in [*own, *filter(slots.get, slots)]:
            if not self._may_read(watched, name, is_open):
                continue
            is_tally = name in self._tallied and name not in self._attributes and not is_open
            if watched.done.get(name) in (False, is_tally):
                continue
            watched.done[name] = is_tally
            if name in slots:
                self._follow(self._attribute(found, name), is_tally)
            else:
                path = f"{found.path}.{name}"
                self._follow(self._item(self._namespace(watched), name, path), is_tally)

    def _may_read(self, watched: _Watched, name: Any, is_open: bool) -> bool:
        value = watched.found.value
        if type(name) is not str or name == trees.BOUND_METHODS or name.startswith("_abc_"):
            return False
        if name.startswith("__") and name.endswith("__"):
            if not isinstance(value, type | types.ModuleType):
                return name == "__wrapped__"
            if name == "__repr__":
                return self._uses_text
            if name in _CONSTRUCTORS:
                return watched.is_constructed or bool(self.names & {"type", "__class__", "replace"})
            return (
                name not in _NEVER_CALLED and callable(getattr(value, name)) and name != "__class__"
            )
        return is_open or name in self._attributes or name in self._tallied

    def _namespace(self, watched: _Watched) -> Found:
        if watched.namespace is None:
            found = watched.found
            own = found.value.__dict__
            watched.namespace = self.guards.fetch(own, f"{found.code}.__dict__", found.path)
        return watched.namespace

    def _guard_absent_attributes(self, watched: _Watched) -> None:
        """A new attribute might hide one of the class, or be one that the code looks for."""
        found = watched.found
        reads_any, value = bool(self.names & _READS_ANY_ATTRIBUTE), found.value
        may_ask = reads_any or bool(self.globals & ATTRIBUTE_FUNCTIONS)
        for name, is_set in slots_of(value).items() if may_ask else ():
            if not is_set:
                name = self.guards.source.constant(name)
                self.guards.fail_if(f"hasattr({found.code}, {name})", found.path)
        is_bare_function = type(value) is types.FunctionType and not (vars(value) or may_ask)
        if is_bare_function or not hasattr(value, "__dict__"):
            return
        namespace = self._namespace(watched)
        if type(namespace.value) is dict:
            self._namespaces.append((namespace.value, set(namespace.value), found.path))
        if reads_any or "argparse" in packages_of(type(value)):  # Its namespace has `in`.
            self.guards.same_length(namespace)
        elif absent := frozenset(self._attributes - namespace.value.keys()):
            names = self.guards.source.constant(absent)
            self.guards.fail_if(f"not {names}.isdisjoint({namespace.code})", found.path)
