"""A second attempt at code that NumPy's dispatch cannot follow.

NumPy tells a traced array nothing about `np.array([a, b])`, `math.exp(x)`, `table[i]` or
`out[i] = x`, where `table` and `out` are plain. So the function runs as a copy that sees everything
outside it through a `Widener`: `np` makes traced arrays, plain arrays are traced constants, and
helpers, modules and objects are seen in the same way in their turn. The originals never change.
"""

from __future__ import annotations

import abc
import builtins
import functools
import operator
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from repertory.graph import trees
from repertory.tracer import routing
from repertory.tracer.array import fresh, read_only, traced
from repertory.tracer.bytecode import only_called, rebinds_outer_names
from repertory.tracer.trace import Trace, active_trace, current_trace, recording, refuse
from repertory.tracer.user_code import is_library, is_library_class

_MAX_DEPTH = 20
_MAX_ITEMS = 1000
_NOT_FORWARDED = frozenset(
    {"__new__", "__init__", "__getattribute__", "__setattr__", "__delattr__", "__del__"}
)
_ORIGINAL = "_repertory_original"


def widened(value: Any) -> Any:
    """`value` itself, unless this is the second attempt."""
    trace = current_trace()
    if trace is None or not trace.attempt.widened:
        return value
    if trace.attempt.widener is None:
        *_, root = trace.lineage()
        trace.attempt.widener = Widener(root)
    return trace.attempt.widener.widen(value)


def check_copies() -> None:
    """The code must not have changed a container, believing it to be the original."""
    if (widener := active_trace().attempt.widener) is not None and widener.has_changed_copy():
        raise refuse(
            "it changes a list or a dict from outside, which would not happen when the trace runs. "
            "Return the new value, or keep it in an rp.Variable"
        )


class Widener:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._copies: dict[int, tuple[Any, Any]] = {}  # With the original, so that its id lasts.
        self._containers: list[tuple[Any, list[Any]]] = []

    def widen(self, value: Any, depth: int = 0) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if depth > _MAX_DEPTH or (copy := self._copy(value, depth + 1)) is value:
            return value
        return self._remember(value, copy)

    def has_changed_copy(self) -> bool:
        return any(
            len(now := _contents(container)) != len(then) or not all(map(operator.is_, now, then))
            for container, then in self._containers
        )

    def _remember(self, original: Any, copy: Any) -> Any:
        self._copies[id(original)], self._copies[id(copy)] = (original, copy), (copy, copy)
        return copy

    def _copy(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is np.ndarray and value.dtype.kind in "biufc":
            with recording(self._trace):
                return read_only(fresh(traced(value)), routing.CAPTURED)
        if (routed := routing.routed(value)) is not value:
            return routed
        if kind is types.FunctionType:
            return self._function(value, depth)
        if kind is types.MethodType and not is_library_class(_class_of(value.__self__)):
            return types.MethodType(self.widen(value.__func__), self.widen(value.__self__))
        if kind is functools.partial:
            parts = [self.widen(part, depth) for part in (value.func, *value.args)]
            return functools.partial(*parts, **self.widen(value.keywords, depth))
        if kind in (tuple, list, dict) or trees.is_named(kind):
            return self._container(value, depth)
        if (kind is types.ModuleType and not is_library(vars(value))) or routing.has_routes(value):
            return _Namespace(value)
        return _twin(value) if _can_have_twin(kind) else value

    def _container(self, container: Any, depth: int) -> Any:
        if len(container) > _MAX_ITEMS:
            return container
        self._remember(container, container)  # It may contain itself.
        items = _contents(container)
        copies = [self.widen(item, depth) for item in items]
        if all(map(operator.is_, items, copies)):
            return container
        if type(container) is dict:
            copy = dict(zip(copies[: len(container)], copies[len(container) :], strict=True))
        else:
            copy = trees.assemble(trees.Branch(type(container), ()), list(copies))
        self._containers.append((copy, copies))
        return copy

    def _function(self, function: types.FunctionType, depth: int) -> Any:
        code, is_users = function.__code__, not is_library(function.__globals__)
        # A copy would lose an assignment to a global or to a closure's variable.
        if not (is_users or function.__closure__) or rebinds_outer_names(code):
            return function
        originals = function.__closure__ or ()
        cells = tuple(types.CellType() if _is_widened(c, is_users) else c for c in originals)
        namespace = _Globals(function.__globals__, code) if is_users else function.__globals__
        copy = types.FunctionType(code, namespace, function.__name__, None, cells)
        self._remember(function, copy)
        copy.__defaults__ = self.widen(function.__defaults__, depth)
        copy.__kwdefaults__ = self.widen(function.__kwdefaults__, depth)
        copy.__dict__ = function.__dict__
        for cell, original in zip(cells, originals, strict=True):
            if cell is not original:
                cell.cell_contents = self.widen(original.cell_contents, depth)
        return copy


def _class_of(owner: Any) -> type:
    return owner if isinstance(owner, type) else type(owner)


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if type(container) is dict else list(container)


def _is_widened(cell: types.CellType, is_users: bool) -> bool:
    return cell != types.CellType() and (is_users or callable(cell.cell_contents))


class _Globals(dict[str, Any]):
    """A live view of a module's globals."""

    def __init__(self, real: dict[str, Any], code: types.CodeType) -> None:
        super().__init__({name: real[name] for name in list(real) if name.startswith("__")})
        self._real = real
        self._called = only_called(code)

    def __missing__(self, name: str) -> Any:
        if name not in self._real and name in self._called and name in ("float", "int"):
            return routing.Routed(getattr(builtins, name), f"builtins.{name}")
        return widened(self._real[name])


class _Namespace:
    """A live view of a module, or of a library's object."""

    def __init__(self, real: Any) -> None:
        object.__setattr__(self, _ORIGINAL, real)

    def __getattribute__(self, name: str) -> Any:
        return widened(getattr(object.__getattribute__(self, _ORIGINAL), name))

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(object.__getattribute__(self, _ORIGINAL), name, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return object.__getattribute__(self, _ORIGINAL)(*args, **kwargs)


def _can_have_twin(kind: type) -> bool:
    """Whether all its state is in its `__dict__`, and a subclass of it goes unnoticed."""
    if type(kind) not in (type, abc.ABCMeta) or _ORIGINAL in vars(kind):
        return False
    return kind is types.SimpleNamespace or (
        kind.__dictoffset__ != 0
        and all(
            base is abc.ABC
            or not (
                is_library_class(base)
                or {"__slots__", "__init_subclass__", "__del__"} & {*vars(base)}
            )
            for base in kind.__mro__[:-1]
        )
    )


def _twin(instance: Any) -> Any:
    """An object with the very same attributes, which it widens as they are read."""
    if type(instance) is types.SimpleNamespace:
        return _Namespace(instance)
    twin = object.__new__(_twin_class(type(instance)))
    object.__setattr__(twin, "__dict__", vars(instance))
    object.__setattr__(twin, _ORIGINAL, instance)
    return twin


@functools.lru_cache(maxsize=64)
def _twin_class(kind: Any) -> Any:
    def get(self: Any, name: str) -> Any:
        if name.startswith("__") or name == _ORIGINAL:
            return kind if name == "__class__" else kind.__getattribute__(self, name)
        return widened(kind.__getattribute__(self, name))

    def original(self: Any) -> Any:
        return getattr(self, _ORIGINAL, self)

    members: dict[str, Any] = {
        "__slots__": (_ORIGINAL,),
        "__module__": kind.__module__,
        "__getattribute__": get,
        "__eq__": lambda self, other: kind.__eq__(original(self), original(other)),
        "__hash__": lambda self: kind.__hash__(original(self)),
    }
    for name in dir(kind):  # Python finds operators and properties on the class.
        member = getattr(kind, name, None)
        if type(member) is property and member.fget is not None:
            members[name] = member.getter(_forwarding(member.fget))
        elif type(member) is types.FunctionType and name[:2] == "__" and name not in _NOT_FORWARDED:
            members.setdefault(name, _forwarding(member))
    return type(kind)(kind.__name__, (kind,), members)


def _forwarding(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: widened(function)(*args, **kwargs)
