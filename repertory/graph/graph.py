"""A concrete graph: typed nodes in the order in which they run."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from repertory.graph.attrs import Attrs, FunctionRef, FunctionValue, format_attrs
from repertory.graph.op import Op
from repertory.graph.tensors import DType, TensorSpec


class Edge(NamedTuple):
    """Output number `slot` of the node named `node`."""

    node: str
    slot: int = 0

    def __str__(self) -> str:
        return f"{self.node}:{self.slot}" if self.slot else self.node


class Node(NamedTuple):
    name: str
    op: Op
    inputs: tuple[Edge, ...]
    specs: tuple[TensorSpec, ...]
    control_inputs: tuple[str, ...] = ()
    stateful: bool = False  # For a call, a branch or a loop, this covers what it runs.
    device: str = ""
    source: str = ""  # Where the user wrote it, for errors.

    @property
    def kind(self) -> str:
        """The op's registered name."""
        return self.op.definition.name

    @property
    def attrs(self) -> Attrs:
        return self.op.attrs

    @property
    def outputs(self) -> list[Edge]:
        return [tuple.__new__(Edge, (self.name, slot)) for slot in range(len(self.specs))]

    def describe(self, function: str) -> str:
        callee = self.attrs["f"].name if self.kind == "_Call" else self.kind
        where = f", {self.source}" if self.source else ""
        return f"node {self.name!r} ({callee}) of function {function!r}{where}"

    def __str__(self) -> str:
        attrs = {k: v for k, v in self.attrs.items() if k not in ("Tin", "Tout")}
        head = repr(attrs["f"]) if self.kind == "_Call" else self.kind + format_attrs(attrs)
        inputs = [*map(str, self.inputs), *(f"^{name}" for name in self.control_inputs)]
        specs = f": {', '.join(map(str, self.specs))}" if self.specs else ""
        device = f" @ {self.device}" if self.device else ""
        return f"{self.name}{specs} = {head}({', '.join(inputs)}){device}"


class Graph(FunctionValue):
    """An instantiated function. It is immutable: a pass returns a new one.

    `nodes` is in topological order and includes one `_Arg` for each argument, in argument order.
    Executors keep that order. `control_outputs` names nodes that must run.
    """

    def __init__(
        self,
        name: str,
        nodes: tuple[Node, ...],
        outputs: tuple[Edge, ...],
        control_outputs: tuple[str, ...] = (),
    ) -> None:
        self.name = name
        self.nodes = nodes
        self.outputs = outputs
        self.control_outputs = control_outputs

    def with_nodes(self, nodes: tuple[Node, ...]) -> Graph:
        return Graph(self.name, nodes, self.outputs, self.control_outputs)

    @functools.cached_property
    def by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    @functools.cached_property
    def arguments(self) -> tuple[Node, ...]:
        return tuple([node for node in self.nodes if node.op.definition.name == "_Arg"])

    @functools.cached_property
    def body(self) -> tuple[Node, ...]:
        return tuple([node for node in self.nodes if node.op.definition.name != "_Arg"])

    @functools.cached_property
    def stateful(self) -> bool:
        return any(node.stateful for node in self.nodes)

    @functools.cached_property
    def input_specs(self) -> tuple[TensorSpec, ...]:
        return tuple(node.specs[0] for node in self.arguments)

    @functools.cached_property
    def output_specs(self) -> tuple[TensorSpec, ...]:
        return tuple(self.spec(edge) for edge in self.outputs)

    @functools.cached_property
    def input_dtypes(self) -> tuple[DType, ...]:
        return tuple(spec.dtype for spec in self.input_specs)

    @functools.cached_property
    def output_dtypes(self) -> tuple[DType, ...]:
        return tuple(spec.dtype for spec in self.output_specs)

    @functools.cached_property
    def depth(self) -> int:
        """How many levels of graphs it holds, one inside another."""
        held = (f for node in self.nodes for f in node.op.functions if isinstance(f, Graph))
        return max((graph.depth + 1 for graph in held), default=0)

    def spec(self, edge: Edge) -> TensorSpec:
        return self.by_name[edge.node].specs[edge.slot]

    def graphs(self) -> list[Graph]:
        """This graph, then every graph that its attrs hold, at any depth, each once."""
        found, seen = [self], {self}
        for graph in found:
            for node in graph.nodes:
                for function in node.op.functions:
                    if isinstance(function, Graph) and function not in seen:
                        seen.add(function)
                        found.append(function)
        return found

    def walk(self) -> Iterator[Node]:
        """Every node, including those of branches and loop bodies."""
        return (node for graph in self.graphs() for node in graph.nodes)

    def _text(self) -> str:
        arguments = ", ".join(f"{node.name}: {node.specs[0]}" for node in self.arguments)
        results = [*map(str, self.outputs), *(f"^{name}" for name in self.control_outputs)]
        lines = [
            f"{self.name}({arguments}) -> ({', '.join(map(str, self.output_specs))}) {{",
            *(f"  {node}" for node in self.body),
            f"  return {', '.join(results)}".rstrip(),
            "}",
        ]
        return "\n".join(lines)

    def __str__(self) -> str:
        return "\n\n".join(graph._text() for graph in self.graphs())

    def __repr__(self) -> str:
        return f"<Graph {self.name!r} of {len(self.body)} nodes>"


Function: TypeAlias = FunctionRef | Graph
"""The value of a `func` attr. Executors see graphs, except where a call was not inlined."""
_FUNCTIONS = (FunctionValue, FunctionRef)


def functions_in(attrs: Attrs) -> Iterator[Function]:
    for value in attrs.values():
        for item in value if type(value) is tuple else (value,):
            if isinstance(item, _FUNCTIONS):
                yield item  # type: ignore[misc]


def map_functions(attrs: Attrs, change: Any) -> dict[str, Any]:
    """Copy `attrs`, with each function `f` in them replaced by `change(f)`."""
    return {name: _mapped(value, change) for name, value in attrs.items()}


def _mapped(value: Any, change: Any) -> Any:
    if type(value) is tuple:
        return tuple([_mapped(item, change) for item in value])
    return change(value) if isinstance(value, _FUNCTIONS) else value
