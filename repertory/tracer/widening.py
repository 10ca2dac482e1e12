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
import inspect
import operator
import sys
import types
from collections.abc import Callable, Set
from typing import Any

import numpy as np

from repertory.graph import trees
from repertory.tracer import routing
from repertory.tracer.array import fresh, is_traced, read_only, traced
from repertory.tracer.bytecode import CALLED, rebound_names, with_calls_marked
from repertory.tracer.guards import is_plain
from repertory.tracer.trace import Trace, active_trace, current_trace, recording, refuse
from repertory.tracer.user_code import is_library, is_library_class

_MAX_DEPTH = 20
_MAX_ITEMS = 1000
_IS_TWIN = "_repertory_twin"
_NOT_FORWARDED = frozenset(
    {"__new__", "__init__", "__getattribute__", "__setattr__", "__delattr__", "__del__"}
)


def widened(value: Any) -> Any:
    """`value` itself, unless this is the second attempt."""
    trace = current_trace()
    if trace is None or not trace.attempt.widened:
        return value
    if trace.attempt.widener is None:
        *_, root = trace.lineage()
        trace.attempt.widener = Widener(root)
    return trace.attempt.widener.widen(value)


def original(value: Any) -> Any:
    """Undo `widened`, for a value that has to outlast the trace."""
    trace = current_trace()
    widener = trace.attempt.widener if trace else None
    return value if widener is None else widener.original(value)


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
        self.twin_class: Any = functools.cache(_twin_class)
        self._containers: list[tuple[Any, list[Any]]] = []

    def widen(self, value: Any, depth: int = 0) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if depth > _MAX_DEPTH or (copy := self._copy(value, depth + 1)) is value:
            return value
        return self._remember(value, copy)

    def original(self, value: Any) -> Any:
        return self._copies.get(id(value), (value,))[0]

    def has_changed_copy(self) -> bool:
        return any(
            len(now := _contents(container)) != len(then) or not all(map(operator.is_, now, then))
            for container, then in self._containers
        )

    def _remember(self, value: Any, copy: Any) -> Any:
        self._copies[id(value)] = self._copies[id(copy)] = (value, copy)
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
            function, *args = [self.widen(part, depth) for part in (value.func, *value.args)]
            return functools.partial(function, *args, **self.widen(value.keywords, depth))
        if kind in (tuple, list, dict) or trees.is_named(kind):
            return self._container(value, depth)
        if (kind is types.ModuleType and not is_library(vars(value))) or routing.has_routes(value):
            return _Namespace(value)
        if kind is types.SimpleNamespace:
            return _Namespace(value)
        return self._twin(value) if _can_have_twin(kind) else value

    def _twin(self, instance: Any) -> Any:
        """An object with the very same attributes, which it widens as they are read."""
        twin = object.__new__(self.twin_class(type(instance), widened))
        object.__setattr__(twin, "__dict__", vars(instance))
        return twin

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
        if not (is_users or function.__closure__):
            return function
        if (rebound := rebound_names(code)) - set(code.co_freevars):
            return function  # A copy would lose its assignment to a global.
        originals = function.__closure__ or ()
        cells = tuple(
            types.CellType() if name not in rebound and _is_widened(cell, is_users) else cell
            for name, cell in zip(code.co_freevars, originals, strict=True)
        )
        namespace = _Globals(function.__globals__) if is_users else function.__globals__
        code = with_calls_marked(code, _CALLEES) if is_users else code
        copy = types.FunctionType(code, namespace, function.__name__, None, cells)
        self._remember(function, copy)
        copy.__defaults__ = self.widen(function.__defaults__, depth)
        copy.__kwdefaults__ = self.widen(function.__kwdefaults__, depth)
        copy.__dict__ = function.__dict__
        for cell, old in zip(cells, originals, strict=True):
            if cell is not old:
                cell.cell_contents = self.widen(old.cell_contents, depth)
        return copy


def _class_of(owner: Any) -> type:
    return owner if isinstance(owner, type) else type(owner)


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if type(container) is dict else list(container)


def _is_widened(cell: types.CellType, is_users: bool) -> bool:
    if cell == types.CellType():  # It is empty.
        return False
    return not is_plain(cell.cell_contents) if is_users else callable(cell.cell_contents)


class _Globals(dict[str, Any]):
    """A live view of a module's globals."""

    def __init__(self, real: dict[str, Any]) -> None:
        super().__init__({name: real[name] for name in list(real) if name.startswith("__")})
        # A function that was defined inside a copy has such a view already.
        self._real: dict[str, Any] = real._real if isinstance(real, _Globals) else real

    def __missing__(self, name: str) -> Any:
        if name.endswith(CALLED):
            name = name.removesuffix(CALLED)
            value = self._real[name] if name in self._real else getattr(builtins, name)
            return _for_calling(value)
        return widened(self._real[name])


def _for_calling(value: Any) -> Any:
    """These have to stay themselves wherever they are not called, as many are also types."""
    if value is np:
        return _Namespace(np, _for_calling)
    if isinstance(value, type) and not is_library_class(value):
        return _Class(value)
    if type(value) in (type, types.BuiltinFunctionType):
        if value in _INSPECTORS:
            return _INSPECTORS[value]
        if value.__name__ in _CALLEES and value.__module__ in ("builtins", "numpy"):
            return routing.for_calling(value)
    return widened(value)


def _type(*args: Any, **kwargs: Any) -> Any:
    if len(args) != 1:
        return type(*args, **kwargs)
    (value,) = args
    stands_in = is_traced(value) or _IS_TWIN in vars(type(value))
    return value.__class__ if stands_in else type(original(value))


def _super(*args: Any) -> Any:
    if not args:
        frame = sys._getframe(1)
        args = (frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]])
    return _Namespace(super(*args))


_INSPECTORS: dict[Any, Any] = {
    type: _type,
    super: _super,
    hasattr: lambda x, name: hasattr(x.__class__ if is_traced(x) else x, name),
    isinstance: lambda x, kinds: (
        issubclass(x.__class__, kinds) if is_traced(x) else isinstance(x, kinds)
    ),
}
_CALLEES = routing.CALLEES | {inspector.__name__ for inspector in _INSPECTORS}


def would_notice_stand_ins(global_names: Set[str], names: Set[str]) -> bool:
    """Whether code that has these names could tell a traced array from the real thing."""
    return bool(
        global_names & {"type", "hasattr"}
        or names & {"Collection", "Container", "Hashable", "Iterable", "Sized"}
    )


class _Namespace:
    """A live view of a module, a class, or a library's object."""

    def __init__(self, real: Any, widen: Callable[[Any], Any] = widened) -> None:
        object.__setattr__(self, "real", real)
        object.__setattr__(self, "widen", widen)

    def __getattribute__(self, name: str) -> Any:
        widen = object.__getattribute__(self, "widen")
        return widen(getattr(object.__getattribute__(self, "real"), name))

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(object.__getattribute__(self, "real"), name, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return object.__getattribute__(self, "real")(*args, **kwargs)


class _Class(_Namespace):
    """An object that is made during the trace has widened methods, and its own attributes."""

    def __getitem__(self, key: Any) -> Any:
        return object.__getattribute__(self, "real")[key]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        kind, trace = object.__getattribute__(self, "real"), current_trace()
        is_plain_class = _can_have_twin(kind) and kind.__new__ is object.__new__
        if (
            trace is None
            or not is_plain_class
            or trees.is_dataclass(kind)
            or inspect.isabstract(kind)
        ):
            return kind(*args, **kwargs)
        instance = object.__new__(trace.attempt.widener.twin_class(kind, _if_method))
        widened(kind.__init__)(instance, *args, **kwargs)
        return instance


def _if_method(value: Any) -> Any:
    return widened(value) if type(value) is types.MethodType else value


def _can_have_twin(kind: type) -> bool:
    """Whether all its state is in its `__dict__`, and a subclass of it goes unnoticed."""
    if type(kind) not in (type, abc.ABCMeta) or _IS_TWIN in vars(kind):
        return False
    return kind.__dictoffset__ != 0 and all(
        base is abc.ABC
        or not (
            is_library_class(base) or {"__slots__", "__init_subclass__", "__del__"} & {*vars(base)}
        )
        for base in kind.__mro__[:-1]
    )


def _twin_class(kind: Any, widen: Callable[[Any], Any]) -> Any:
    def get(self: Any, name: str) -> Any:
        if name.startswith("__"):
            return kind if name == "__class__" else kind.__getattribute__(self, name)
        return widen(kind.__getattribute__(self, name))

    members: dict[str, Any] = {
        "__slots__": (),
        _IS_TWIN: True,
        "__module__": kind.__module__,
        "__getattribute__": get,
        "__eq__": lambda self, other: kind.__eq__(original(self), original(other)),
        "__hash__": lambda self: kind.__hash__(original(self)),
    }
    for name in dir(kind):  # Python finds operators and properties on the class.
        member = inspect.getattr_static(kind, name, None)
        if type(member) is property and member.fget is not None:
            members[name] = member.getter(_forwarding(member.fget))
        elif type(member) is types.FunctionType and name[:2] == "__" and name not in _NOT_FORWARDED:
            members.setdefault(name, _forwarding(member))
    return type(kind)(kind.__name__, (kind,), members)


def _forwarding(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: widened(function)(*args, **kwargs)
