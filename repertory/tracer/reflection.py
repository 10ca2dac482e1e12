"""Questions about Python objects, answered without running their code."""

from __future__ import annotations

import collections
import contextvars
import gc
import inspect
import operator
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph import trees
from repertory.tracer.array import TracedArray
from repertory.tracer.user_code import is_library_class

MISSING: Any = object()

_VIEWS: Any = (type({}.keys()), type({}.values()), type({}.items()))
_WITH_OWN_ARRAYS = frozenset({"keras", "pandas", "polars", "tensorflow", "torch", "xarray"})


def packages_of(kind: type) -> set[str]:
    return {str(base.__module__).partition(".")[0] for base in kind.__mro__}


def reader_of_contents(value: Any) -> Callable[[Any], Any] | None:
    """How to see what this object holds where no attribute shows it."""
    kind = type(value)
    if issubclass(kind, weakref.ref):
        return operator.call
    if kind is contextvars.ContextVar:
        return operator.methodcaller("get", MISSING)
    if issubclass(kind, _VIEWS):
        return operator.attrgetter("mapping")
    if issubclass(kind, collections.defaultdict):
        return operator.attrgetter("default_factory")
    if kind is types.FunctionType and {"dispatch", "registry"} <= vars(value).keys():
        return operator.attrgetter("registry")
    if kind is np.ufunc and value.__name__.endswith("(vectorized)"):
        return gc.get_referents
    if hasattr(kind, "__array__") and packages_of(kind) & _WITH_OWN_ARRAYS:
        return _as_arrays
    return _as_bytes if not issubclass(kind, np.ndarray) and _has_buffer(value) else None


def _as_arrays(value: Any) -> list[Any]:
    if hasattr(type(value), "detach"):
        value = value.detach().cpu()
    columns = [column for _, column in value.items()] if _is_table(value) else [value]
    labels = value.axes if hasattr(type(value), "axes") else ()
    return [np.array(part) for part in (*columns, *labels)]


def _is_table(value: Any) -> bool:
    return hasattr(type(value), "columns") and hasattr(type(value), "items")


def _has_buffer(value: Any) -> bool:
    try:
        with memoryview(value):
            return "jaxlib" not in packages_of(type(value))  # Its arrays never change.
    except (TypeError, ValueError, BufferError):
        return False


def _as_bytes(value: Any) -> Any:
    return np.frombuffer(bytearray(memoryview(value)), np.uint8)


def generator_of(value: Any) -> Any:
    """The random generator or the built-in iterator that this is, or is a method of."""
    if isinstance(value, Iterator) and is_library_class(type(value)):
        return value
    for candidate in (
        value,
        getattr(value, "__self__", None) if inspect.isroutine(value) else None,
    ):
        modules = {base.__module__ for base in type(candidate).__mro__}
        if any(name == "_random" or str(name).startswith("numpy.random.") for name in modules):
            return candidate
    return None


def is_library_part(member: Any) -> bool:
    """Whether this member of a library's module has no state that a function could read."""
    if type(member) is types.FunctionType:
        return member is not os.getenv
    return isinstance(member, type | types.ModuleType)


def has_library_methods(value: Any) -> bool:
    """Their code is not searched, so they may read any of its attributes."""
    return not isinstance(value, type | types.ModuleType | types.FunctionType) and any(
        is_library_class(base) and base.__module__ not in ("builtins", "abc", "typing", "argparse")
        for base in type(value).__mro__
        if base is not types.SimpleNamespace
    )


def has_library_repr(value: Any) -> bool:
    """Whether it is a plain namespace, which shows all its attributes."""
    return isinstance(value, types.SimpleNamespace) or "argparse" in packages_of(type(value))


def is_own_attribute(value: Any, name: str) -> bool:
    """Whether reading it runs no code."""
    kind = type(value)
    if kind is TracedArray or isinstance(value, type | threading.local):
        return False
    is_intercepted = any(
        "__getattribute__" in vars(k) and not is_library_class(k) for k in kind.__mro__
    )
    in_class = inspect.getattr_static(kind, name, None)
    return (
        name in getattr(value, "__dict__", ())
        and not hasattr(type(in_class), "__set__")
        and not is_intercepted
    )


def slots_of(instance: Any) -> dict[str, bool]:
    """Whether each is set."""
    return {
        name: hasattr(instance, name)
        for base in type(instance).__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType
    }


def modules_meant_by(name: str, namespace: Mapping[str, Any]) -> list[types.ModuleType]:
    """The modules that an `import` inside a function may mean."""
    package = namespace.get("__package__") or ""
    names = [name, name.partition(".")[0]]
    while package:
        names.append(f"{package}.{name}".rstrip("."))
        package = package.rpartition(".")[0]
    return [sys.modules[candidate] for candidate in names if sys.modules.get(candidate)]


def item_or_missing(container: Any, key: Any) -> Any:
    if isinstance(container, dict):
        return container.get(key, MISSING)
    is_there = type(key) is int and -len(container) <= key < len(container)
    return container[key] if is_there else MISSING


def refiller(container: Any) -> Callable[[Any], None]:
    def put(original: Any) -> None:
        container.clear()
        (container.update if isinstance(container, dict) else container.extend)(original)

    return put


def holds_escaped(value: Any) -> bool:
    try:
        return any(type(leaf) is TracedArray for leaf in trees.flatten(value)[0])
    except InvalidArgumentError:  # It contains itself.
        return False
