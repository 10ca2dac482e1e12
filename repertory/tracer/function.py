"""`@rp.function`, and its cache of traces."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import logging
import threading
import types
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from repertory.errors import Error, InvalidArgumentError
from repertory.tracer.function_object import SLOW, Bound, FunctionObject, parameters_of
from repertory.tracer.methods import Method, bound_to
from repertory.tracer.trace import current_trace

# What tracing needs is imported with the first trace, so that decorating does not delay start-up.
if TYPE_CHECKING:
    from repertory.tracer.arguments import Arguments
    from repertory.tracer.recording import Recorded

MAX_TRACES = 64
MAX_TRACES_PER_SIGNATURE = 8  # These differ in what they read from outside.
_WARN_AFTER_TRACES = 200

_logger = logging.getLogger("repertory")
_clock = itertools.count()


class _Entry:
    __slots__ = ("check", "concrete", "key", "last_used", "match", "pinned")

    def __init__(self, arguments: Arguments, recorded: Recorded) -> None:
        self.key = arguments.key
        self.concrete, self.check, self.pinned, by_identity = recorded
        self.match = arguments.matcher(self.pinned, self.check.changed, by_identity=by_identity)
        self.last_used = next(_clock)


def _no_match(args: Any, kwargs: Any) -> None:
    return None


def _outline(args: tuple[Any, ...]) -> Hashable:
    return (*[x.shape if type(x) is np.ndarray else type(x) is int and x for x in args],)


def name_of(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", None) or getattr(function, "name", None)
    return name if isinstance(name, str) else type(function).__name__


def keywords_of(function: Callable[..., Any]) -> frozenset[str]:
    by_keyword = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return frozenset(p.name for p in parameters_of(function) if p.kind in by_keyword)


class TracedFunction(FunctionObject):
    """NumPy code that a runtime can run. Called directly, it is the code as written.

    With `traces_directly`, a direct call outside any trace evaluates a trace instead.
    """

    def __init__(
        self, function: Callable[..., Any], *, name: str = "", traces_directly: bool = False
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.name = name or name_of(function)
        self.parameters = keywords_of(function)
        self.traced_parts = (function,)
        self._function = function
        self._traces_directly = traces_directly
        # `lookup` reads these with no lock, so they are replaced and never changed.
        self._entries: dict[Hashable, tuple[_Entry, ...]] = {}
        self._latest: tuple[Callable[..., Any], Any] = (_no_match, None)
        self._by_outline: dict[Hashable, _Entry] = {}  # Only a guess, for `match` to confirm.
        self._lock = threading.RLock()
        self._trace_count = 0

    def __repr__(self) -> str:
        traces = sum(map(len, self._entries.values()))
        return f"<repertory function {self.name}, with {traces} trace{'s' * (traces != 1)}>"

    def __reduce__(self) -> str:
        """Like a plain function, it is pickled by name."""
        return getattr(self, "__qualname__", self.name)

    def __deepcopy__(self, memo: dict[int, Any]) -> TracedFunction:
        """A bound method follows its instance."""
        copied = copy.deepcopy(self._function, memo)
        if copied is self._function:
            return self
        return TracedFunction(copied, name=self.name, traces_directly=self._traces_directly)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if current_trace() is not None:
            from repertory.tracer.widening import widened

            return widened(self._function)(*args, **kwargs)
        if self._traces_directly:
            from repertory.tracer.calling import call_concrete

            return call_concrete(*self.resolve(args, kwargs))
        return self._function(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """Each instance has its own traces of a method, which go when it does."""
        if instance is None:
            return self
        if current_trace() is not None:
            return Method(self, instance)
        return bound_to(instance, self, self._of_method)

    def _of_method(self, instance: Any) -> TracedFunction:
        method = types.MethodType(self._function, instance)
        return TracedFunction(method, traces_directly=self._traces_directly)

    def lookup(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Bound | None:
        match, concrete = self._latest
        tensors = match(args, kwargs)
        if tensors is None:
            if not self._entries:
                return None
            entry = self._by_outline.get(outline := _outline(args))
            if (
                entry is None
                or entry.match is match
                or (tensors := entry.match(args, kwargs)) is None
            ):
                from repertory.tracer.arguments import Arguments

                try:
                    entry, tensors = self._search(Arguments(args, kwargs), args, kwargs, match)
                except Error:
                    return None  # `resolve` reports it.
                if entry is None:
                    return None
                self._by_outline[outline] = entry
            self._use(entry)
            concrete = entry.concrete
        return None if tensors is SLOW else (concrete, tensors)

    def resolve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Bound:
        from repertory.tracer.arguments import Arguments
        from repertory.tracer.recording import Recorder

        arguments = Arguments(args, kwargs)
        with self._lock:  # Calls that arrive together share one trace.
            entry, _ = self._search(arguments, args, kwargs)
            if entry is None:
                entry = _Entry(arguments, Recorder(self._function, self.name, arguments).record())
                self._add(entry)
            self._use(entry)
        return entry.concrete, arguments.tensors(entry.pinned)

    def _search(
        self, arguments: Arguments, args: Any, kwargs: Any, tried: Any = None
    ) -> tuple[_Entry | None, Any]:
        for entry in self._entries.get(arguments.key, ()):
            if entry.match is not tried and (tensors := entry.match(args, kwargs)) is not None:
                return entry, tensors
        return None, None

    def _use(self, entry: _Entry) -> None:
        entry.last_used = next(_clock)
        self._latest = (entry.match, entry.concrete)

    def _add(self, new: _Entry) -> None:
        self._count_trace(new)
        older = [entry for entries in self._entries.values() for entry in entries]
        older.sort(key=lambda entry: entry.last_used, reverse=True)
        kept: dict[Hashable, tuple[_Entry, ...]] = {new.key: (new,)}
        for entry in older[: MAX_TRACES - 1]:
            siblings = kept.get(entry.key, ())
            # A stale trace may be wanted again, but not at the price of keeping old weights.
            is_burden = not entry.check.heavy <= new.check.heavy and entry.check.changed()
            if len(siblings) < MAX_TRACES_PER_SIGNATURE and not is_burden:
                kept[entry.key] = (*siblings, entry)
        self._entries, self._by_outline = kept, {}

    def _count_trace(self, new: _Entry) -> None:
        self._trace_count += 1
        if self._trace_count == _WARN_AFTER_TRACES:
            changes = [entry.check.what_changed() for entry in self._entries.get(new.key, ())]
            cause = next(filter(None, changes), "a shape, or an argument that Python reads,")
            _logger.warning(
                "%s has been traced %d times, because %s keeps changing. Pass what changes as an "
                "array of a fixed shape, or keep it in an rp.Variable.",
                self.name,
                self._trace_count,
                cause,
            )


def function(python_function: Callable[..., Any], /) -> TracedFunction:
    """Make NumPy code something that `runtime.run` can run on any device.

    It is traced once for each combination of shapes, dtypes and static arguments, and again if
    anything that it reads from outside changes. Calling it directly runs it as plain NumPy.
    """
    if isinstance(python_function, TracedFunction):
        return python_function
    if not callable(python_function) or inspect.iscoroutinefunction(python_function):
        raise InvalidArgumentError(
            f"rp.function takes a plain function of arrays, not {python_function!r:.80}"
        )
    return TracedFunction(python_function)
