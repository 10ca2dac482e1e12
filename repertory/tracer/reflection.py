"""Questions about Python objects, answered without running their code."""

from __future__ import annotations

import inspect
import os
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from repertory.errors import InvalidArgumentError
from repertory.graph import trees
from repertory.tracer.array import TracedArray
from repertory.tracer.user_code import is_library_class

MISSING: Any = object()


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


def slots_of(instance: Any) -> set[str]:
    return {
        name
        for base in type(instance).__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType and hasattr(instance, name)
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
