"""What a traced function returned: which parts are the graph's outputs, and how to rebuild it."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from repertory.graph import trees
from repertory.graph.tensors import Tensor
from repertory.graph.value import Value
from repertory.tracer.array import PYTHON_NUMBERS, is_numeric, unwrap
from repertory.tracer.guards import is_plain
from repertory.tracer.source import Source
from repertory.tracer.trace import refuse

_OUTPUT: Any = object()


class Results:
    """Arrays and numbers are outputs. None, strings and the like are given back as they are."""

    def __init__(self, returned: Any) -> None:
        leaves, self.structure = trees.flatten(returned)
        self._template = []
        self.paths: list[str] = []
        for leaf, path in zip(leaves, trees.paths(self.structure), strict=True):
            is_setting = path.frozen and type(leaf) in PYTHON_NUMBERS
            if is_numeric(leaf) and not is_setting and not isinstance(leaf, enum.Enum):
                self._template.append(_OUTPUT)
                self.paths.append(f"result{path.text}")
            elif is_plain(leaf) or isinstance(leaf, enum.Enum):
                self._template.append(leaf)
            else:
                raise refuse(
                    f"result{path.text} is a {type(leaf).__name__}. Return arrays, numbers, "
                    "strings or None, alone or in tuples, lists, dicts and dataclasses"
                )

    @property
    def form(self) -> Any:
        """Equal for two results that differ only in their outputs."""
        return self.structure, trees.exact_key(tuple(self._template))

    def leaves_of(self, returned: Any) -> list[Any]:
        pairs = zip(trees.flatten(returned)[0], self._template, strict=True)
        return [leaf for leaf, entry in pairs if entry is _OUTPUT]

    def values_of(self, returned: Any) -> list[Value]:
        return [unwrap(leaf) for leaf in self.leaves_of(returned)]

    def rebuild(self, outputs: Iterable[Any]) -> Any:
        remaining = iter(outputs)
        leaves = [next(remaining) if entry is _OUTPUT else entry for entry in self._template]
        return trees.unflatten(self.structure, leaves)

    def packer(self) -> Callable[[Sequence[Tensor]], Any]:
        """A quick `rebuild`."""
        if self.structure is None and self.paths:
            return operator.itemgetter(0)
        source = Source(assemble=trees.assemble)
        positions = iter(range(len(self.paths)))
        leaves = (
            f"results[{next(positions)}]" if entry is _OUTPUT else source.constant(entry)
            for entry in self._template
        )
        source.lines.append(f"return {_expression(source, self.structure, leaves)}")
        return source.compile("pack", "results")


def _expression(source: Source, structure: trees.Structure, leaves: Iterator[str]) -> str:
    if structure is None:
        return next(leaves)
    children = [_expression(source, child, leaves) for child in structure.children]
    if structure.kind is dict:
        pairs = zip(structure.labels, children, strict=True)
        return source.assign("{" + "".join(f"{source.constant(k)}: {v}, " for k, v in pairs) + "}")
    items = "".join(f"{child}, " for child in children)
    if structure.kind is tuple:
        return source.assign(f"({items})")
    if structure.kind is list:
        return source.assign(f"[{items}]")
    return source.assign(f"assemble({source.constant(structure)}, [{items}])")
