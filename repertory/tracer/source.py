"""Writes the small Python functions that run on every call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Source:
    """A function's body. Users' names and values never enter its text: they are its constants."""

    def __init__(self, **helpers: Any) -> None:
        self.lines: list[str] = []
        self._namespace = helpers
        self._count = 0

    def constant(self, value: Any) -> str:
        self._count += 1
        self._namespace[f"c{self._count}"] = value
        return f"c{self._count}"

    def variable(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def assign(self, expression: str) -> str:
        variable = self.variable()
        self.lines.append(f"{variable} = {expression}")
        return variable

    def compile(self, name: str, parameters: str = "") -> Callable[..., Any]:
        body = "".join(f"    {line}\n" for line in self.lines)
        code = compile(f"def {name}({parameters}):\n{body}", f"<repertory {name}>", "exec")
        defined: dict[str, Callable[..., Any]] = {}  # Kept out of its globals: that is a cycle.
        exec(code, self._namespace, defined)
        return defined[name]
