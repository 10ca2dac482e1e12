"""Collects functions into the text of one LLVM module."""

from __future__ import annotations

from collections.abc import Sequence

from repertory.executors.native.ir import Code, type_name
from repertory.executors.native.target import Target


class Module:
    """Functions that are compiled together. Those with the same text are defined once."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._declarations: dict[str, str] = {}
        self._definitions: dict[str, str] = {}
        self._names: dict[tuple[str, str, bool], str] = {}

    def declare(self, name: str, result: str, parameters: Sequence[str]) -> None:
        if name not in self._definitions and name not in self._declarations:
            self._declarations[name] = f"declare {result} @{name}({', '.join(parameters)})"

    def define(self, code: Code, *, export: str = "", inline: bool = False) -> str:
        """Return the function's name."""
        parameters, body = ", ".join(map(str, code.parameters)), code.text()
        name = export or self._names.setdefault(
            (parameters, body, inline), f"f{len(self._definitions)}"
        )
        head = f"{'' if export else 'internal '}{type_name(code.result)} @{name}({parameters})"
        inlining = "alwaysinline" if inline else "noinline"
        self._definitions[name] = f"define {head} {inlining} #0 {{\n{body}\n}}"
        return name

    def text(self) -> str:
        bits = 8 * self.target.vector_bytes
        attributes = f'nounwind "prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
        return "\n".join(
            [
                f'target triple = "{self.target.triple}"',
                *self._declarations.values(),
                *self._definitions.values(),
                f"attributes #0 = {{ {attributes} }}",
            ]
        )
