"""The graph that this thread's NumPy calls are being recorded into."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from repertory.errors import Error, InvalidArgumentError
from repertory.graph.builder import Builder
from repertory.graph.graph import Edge
from repertory.graph.library import FunctionLibrary
from repertory.graph.tensors import STRING, Array, DType
from repertory.graph.value import Value
from repertory.graph.variables import Cell
from repertory.tracer.constants import is_immutable
from repertory.tracer.user_code import user_line

ESCAPED = (
    "this traced array has outlived the function, branch or loop body that made it, or is used "
    "on another thread. Return it instead of storing it, and keep state in an rp.Variable"
)


class Attempt:
    """What the traces of one call share: the function's own, and its branches' and bodies'."""

    def __init__(
        self,
        *,
        widened: bool = False,
        tries_other_types: bool = False,
        tries_other_order: bool = False,
    ) -> None:
        self.library = FunctionLibrary()
        self.widened = widened
        self.open_type = ""
        """The first line whose type depends on values, as that of `max(x[0], 0)` does."""
        self.tries_other_types = tries_other_types
        self.foreign_dtypes: set[DType] = set()
        self.string_types: set[type] = set()
        self.open_order = ""
        """The first line that reads a dtype whose byte order is not known."""
        self.tries_other_order = tries_other_order
        self.has_python_bool = False
        self.checks = 0
        self.widener: Any = None
        self.variables: dict[Cell, str] = {}
        self.scalars: dict[str, int] = {}
        """For each argument whose value Python may ask for, its position among the leaves."""
        # Kept here as well as raised, since NumPy or the user's code may swallow an exception.
        self.refusal: tuple[type[Error], str, str] | None = None
        self.needed_values: set[int] = set()


class _Current(threading.local):
    trace: Trace | None = None


_current = _Current()


def current_trace() -> Trace | None:
    return _current.trace


def active_trace() -> Trace:
    if (trace := _current.trace) is None:
        raise InvalidArgumentError(ESCAPED)
    return trace


@contextlib.contextmanager
def recording(trace: Trace | None) -> Iterator[None]:
    previous, _current.trace = _current.trace, trace
    try:
        yield
    finally:
        _current.trace = previous


def refuse(message: str, kind: type[Error] = InvalidArgumentError, source: str = "") -> Error:
    """An error for code that would work on plain arrays. Catching it does not save the trace."""
    if (trace := _current.trace) is not None and trace.attempt.refusal is None:
        trace.attempt.refusal = (kind, message, source or user_line())
    return kind(message)


class Trace:
    """One graph. A value of an enclosing trace that it uses becomes a further argument."""

    def __init__(self, attempt: Attempt, parent: Trace | None = None) -> None:
        self.attempt = attempt
        self.parent = parent
        self.builder = Builder(attempt.library, strict=True, ordered=True)
        self.is_open = True
        self.is_differentiated: bool = parent is not None and parent.is_differentiated
        self.placement: str = parent.builder.device or parent.placement if parent else ""
        """Where the graph as a whole runs, if that is fixed."""
        self.captured: dict[str, Value] = {}  # The parent's values, by argument name.
        self.selections: dict[Edge, tuple[Value, Value]] = {}
        """For the result of each `x[mask]`, those two."""
        self._captures: dict[Edge, Value] = {}
        self._constants: dict[Hashable, tuple[Value, Array | None]] = {}

    def close(self) -> None:
        self.is_open = False
        self._constants.clear()
        if self.parent is None:
            self.attempt.widener = None  # It leads back here: a cycle would keep what it captured.

    def add(self, op_name: str, /, *inputs: Any, **attrs: Any) -> Any:
        self.builder.source = user_line()
        return self.builder.add(op_name, *inputs, **attrs)

    def local(self, value: Value) -> Value:
        """This graph's stand-in for a value of its own or of an enclosing trace."""
        if value.builder is self.builder:
            return value
        if self.parent is None:
            raise refuse(ESCAPED)
        if value.constant is not None:
            return self.constant(value.constant)
        outer = self.parent.local(value)
        if (inner := self._captures.get(outer.edge)) is None:
            inner = self._captures[outer.edge] = self.builder.argument("captured", outer.spec)
            self.captured[inner.node.name] = outer
        return inner

    def constant(self, array: Array) -> Value:
        """An array that is used again and again, as in a Python loop, is stored once."""
        if array.dtype == STRING:
            return self.builder.constant(array)
        # Addresses are used again at random, unless the array is kept. Two traces must agree.
        is_kept = array.nbytes > 64 and is_immutable(array)
        content: Any = (array.ctypes.data, array.strides) if is_kept else array.tobytes()
        key = (content, array.dtype, array.shape, self.builder.device)
        if key not in self._constants:
            array = array if is_kept else np.ndarray(array.shape, array.dtype, content)  # No copy.
            self._constants[key] = (self.builder.constant(array), array if is_kept else None)
        return self._constants[key][0]

    def use_variable(self, cell: Cell, device: str = "") -> None:
        wanted = device or self.builder.device or self.placement
        variables = self.attempt.variables
        if variables.get(cell, "") == "":
            variables[cell] = wanted

    def scalars_behind(self, value: Value) -> set[int] | None:
        """The scalar arguments that alone decide `value`, or None if anything else has a say."""
        found: set[int] = set()
        pending, seen = [value], set()
        owners = {trace.builder: trace for trace in self.lineage()}
        while pending:
            value = pending.pop()
            node, owner = value.node, owners[value.builder]
            if (owner, node.name) in seen:
                continue
            seen.add((owner, node.name))
            if node.name in owner.captured:
                pending.append(owner.captured[node.name])
            elif owner.parent is None and node.name in self.attempt.scalars:
                found.add(self.attempt.scalars[node.name])
            elif node.kind == "_Arg" or node.stateful:
                return None
            pending += value.operands
        return found or None

    def lineage(self) -> Iterator[Trace]:
        trace: Trace | None = self
        while trace is not None:
            yield trace
            trace = trace.parent
