"""NumPy's shared memory, on a graph whose values never change.

A write gives an array a new value, and carries it up to the array that it is a view of. Other
views of that one are worked out again when they are next read.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Self

from repertory.graph.value import Value
from repertory.tracer.trace import ESCAPED, Trace, active_trace, recording, refuse


class View(NamedTuple):
    take: Callable[[Value], Value]
    """The view's value, from its parent's."""
    put: Callable[[Value, Value], Value] | None
    """The parent's new value, from its old one and the view's new one. None: read-only."""


class Memory:
    """What an array and its aliases share."""

    __slots__ = ("in_c_order", "read_only", "trace", "writes")

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.writes = 0
        self.read_only = ""  # If not empty, why.
        self.in_c_order = False  # True only if that holds however the arguments are laid out.


class Aliased:
    __slots__ = ("_parent", "_trace", "_value", "_view", "_writes_seen", "memory")

    def __init__(self, value: Value) -> None:
        self._trace = active_trace()
        self._value = value
        self._parent: Aliased | None = None
        self._view: View | None = None
        self._writes_seen = 0
        self.memory = Memory(self._trace)

    @property
    def is_view(self) -> bool:
        return self._parent is not None

    def as_value(self) -> Value:
        """The present value, in the graph that is being recorded."""
        trace = active_trace()
        if not self._trace.is_open:
            raise refuse(ESCAPED)
        if self._writes_seen != self.memory.writes:
            self._catch_up()
        return trace.local(self._value)

    def _catch_up(self) -> None:
        behind: list[tuple[Aliased, Aliased, View]] = []
        array = self
        while array._writes_seen != self.memory.writes:
            if array._parent is None or array._view is None:
                raise refuse(
                    "this array may or may not share memory with one that has been written to: "
                    "in NumPy that depends on how the arguments are laid out. Call .copy() on "
                    "what reshape, ravel or the like gave, or write to the original first"
                )
            behind.append((array, array._parent, array._view))
            array = array._parent
        for array, parent, view in reversed(behind):
            with recording(array._trace):
                array._value = view.take(parent.as_value())
            array._writes_seen = self.memory.writes

    def write(self, value: Value) -> None:
        """Replace every element. `value` has this array's dtype and shape."""
        self.check_writable()
        changes: list[tuple[Aliased, Value]] = [(self, value)]
        array: Aliased = self
        while array._parent is not None and array._view is not None:
            if array._view.put is None:
                raise ValueError("assignment destination is read-only")
            value = array._view.put(array._parent.as_value(), value)
            array = array._parent
            changes.append((array, value))
        self.memory.writes += 1
        for array, value in changes:
            array._value, array._writes_seen = value, self.memory.writes

    def check_writable(self) -> None:
        if self.memory.read_only:
            raise refuse(self.memory.read_only)
        if self.memory.trace is not active_trace():
            raise refuse(
                "a branch, a loop body or a function under rp.grad cannot write to an array from "
                "outside it. Write to a .copy(), and return that"
            )

    def make_view_of(self, parent: Aliased, view: View | None) -> Self:
        """Without a `view`, it is unknown whether the two share memory."""
        self.memory = parent.memory
        self._writes_seen = parent.memory.writes
        if view is not None:
            self._parent, self._view = parent, view
        return self
