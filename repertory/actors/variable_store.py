"""A device's variables, and the locks that order their writers."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from repertory.graph.running import RunContext, Steps
from repertory.graph.tensors import Tensor, Variant, frozen
from repertory.graph.variables import Cell, is_owned


class VariableStore:
    """A writer joins the line of each of its variables at once, so writers cannot deadlock."""

    def __init__(self) -> None:
        self._cells: weakref.WeakValueDictionary[str, Cell] = weakref.WeakValueDictionary()
        self._unowned: list[Cell] = []
        self._lines: dict[str, collections.OrderedDict[Any, None]] = {}
        self._not_first_in: dict[Any, int] = {}

    @property
    def has_writers(self) -> bool:
        return bool(self._lines)

    def place(self, cell: Cell) -> None:
        self._cells[cell.key] = cell

    def snapshot(self, keys: Iterable[str]) -> dict[str, Tensor]:
        find = self._cells.get
        return {key: cell.stored for key in keys if (cell := find(key)) is not None}

    def commit(self, writes: Mapping[str, Tensor]) -> None:
        for key, value in writes.items():
            if (cell := self._cells.get(key)) is not None:
                cell.stored = value
            elif not is_owned(key):
                cell = self._cells[key] = Cell(value)
                self._unowned.append(cell)

    def lock(self, writer: Any, keys: Iterable[str]) -> bool:
        """False means that the writer is in line: some later `unlock` will return it."""
        behind = 0
        for key in keys:
            line = self._lines.setdefault(key, collections.OrderedDict())
            behind += bool(line)
            line[writer] = None
        self._not_first_in[writer] = behind
        return not behind

    def unlock(self, writer: Any, keys: Iterable[str]) -> list[Any]:
        """Leave every line, and return the writers that now hold all their variables."""
        ready: list[Any] = []
        if self._not_first_in.pop(writer, None) is None:
            return ready
        for key in keys:
            line = self._lines[key]
            was_first = next(iter(line)) is writer
            del line[writer]
            if not line:
                del self._lines[key]
            elif was_first:
                successor = next(iter(line))
                self._not_first_in[successor] -= 1
                if not self._not_first_in[successor]:
                    ready.append(successor)
        return ready


def read_variables(run: RunContext, handles: Sequence[Tensor]) -> Steps:
    values = [run.read(handle) for handle in handles]
    return [value if isinstance(value, Variant) else value.copy() for value in values]
    yield  # This makes it a generator.


def assign_variable(run: RunContext, args: Sequence[Tensor]) -> Steps:
    handle, value = args
    run.write(handle, frozen(value))
    return ()
    yield
