"""Rebuilds a graph with one node for each region that is worth compiling."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from repertory.executors.native import rules  # noqa: F401 (it registers them)
from repertory.executors.native.plan import RULES, VIEW_OPS, Plan, UnsupportedError
from repertory.executors.native.programs import NativeProgram
from repertory.executors.native.regions import Region, partition
from repertory.executors.native.target import find_target, thread_count
from repertory.graph.graph import Edge, Graph, Node, functions_in, map_functions
from repertory.graph.op import OPS
from repertory.graph.passes import prune

_NUMPY_IS_AS_QUICK = 2**15  # Elements, for a lone ufunc.


def compile_graph(graph: Graph, cpu: str | None = None) -> Graph:
    """`graph` is linked and specialised. `cpu` names a lesser processor than this one."""
    return _Compiler(cpu).compile(graph)


class _Compiler:
    def __init__(self, cpu: str | None) -> None:
        self._target = find_target(cpu)
        self._threads = thread_count()

    def can_lower(self, node: Node, graph: Graph) -> bool:
        if node.kind not in RULES:
            return node.kind == "Const"
        plan, inputs = Plan(self._target, self._threads), []
        try:
            for edge in node.inputs:
                producer = graph.by_name[edge.node]
                if producer.kind == "Const":
                    inputs.append(plan.constant(producer.attrs["value"]))
                else:
                    inputs.append(plan.new_like(graph.spec(edge)))
            plan.lower_node(node, inputs)
        except UnsupportedError:
            return False
        return True

    def compile(self, graph: Graph) -> Graph:
        pieces = partition(graph, lambda node: self.can_lower(node, graph))
        readers = Counter(graph.outputs)
        for piece in pieces:
            if isinstance(piece, Node):
                readers.update(piece.inputs)
            else:
                readers.update(_inputs_of(piece))
        repeated = _repeated(pieces)
        nodes = {node.name: node for node in graph.arguments}
        moved: dict[Edge, Edge] = {}
        must_run = list(graph.control_outputs)
        for piece in pieces:
            if isinstance(piece, Node):
                new = [self._with_compiled_graphs(piece)]
            else:
                own = [node for node in piece.values() if node.name not in repeated]
                outputs = [edge for node in own for edge in node.outputs if readers[edge]]
                new = self._replace(piece, outputs, graph, moved)
                if new[-1].name not in piece:
                    must_run = [new[-1].name if name in piece else name for name in must_run]
            for node in new:
                inputs = tuple([moved.get(edge, edge) for edge in node.inputs])
                nodes.setdefault(node.name, node._replace(inputs=inputs))
        results = tuple(moved.get(edge, edge) for edge in graph.outputs)
        return prune(Graph(graph.name, tuple(nodes.values()), results, tuple(set(must_run))))

    def _with_compiled_graphs(self, node: Node) -> Node:
        if not any(isinstance(function, Graph) for function in node.op.functions):
            return node
        attrs = map_functions(node.attrs, lambda f: self.compile(f) if isinstance(f, Graph) else f)
        return node._replace(op=node.op.definition.bind(attrs))

    def _replace(
        self, region: Region, outputs: list[Edge], graph: Graph, moved: dict[Edge, Edge]
    ) -> list[Node]:
        if not _is_worth_compiling(region):
            return list(region.values())
        inputs = _inputs_of(region)
        try:
            program = NativeProgram(_cut_out(region, outputs, graph), self._target, self._threads)
        except UnsupportedError:  # A rule may refuse a layout that its trial did not have.
            return [self._with_compiled_graphs(node) for node in region.values()]
        name = _unused(f"{next(reversed(region))}/native", graph)
        moved.update({edge: Edge(name, slot) for slot, edge in enumerate(outputs)})
        specs = tuple(map(graph.spec, outputs))
        stateful = any(node.stateful for node in region.values())
        return [Node(name, program.as_op(), tuple(inputs), specs, stateful=stateful)]


def _repeated(pieces: list[Any]) -> set[str]:
    """The views that NumPy makes, even if a region has them too."""
    return {piece.name for piece in pieces if isinstance(piece, Node)}


def _inputs_of(region: Region) -> list[Edge]:
    edges = [edge for node in region.values() for edge in node.inputs if edge.node not in region]
    return list(dict.fromkeys(edges))


def _is_worth_compiling(region: Region) -> bool:
    work = [node for node in region.values() if node.kind not in VIEW_OPS]
    if len(work) != 1 or getattr(work[0].op, "ufunc", None) is None:
        return bool(work)
    shape: Any = work[0].specs[0].shape
    has_views = any(node.inputs for node in region.values() if node is not work[0])
    return has_views or math.prod(shape) >= _NUMPY_IS_AS_QUICK


def _unused(name: str, graph: Graph) -> str:
    while name in graph.by_name:
        name += "_"
    return name


def _cut_out(region: Region, outputs: list[Edge], graph: Graph) -> Graph:
    """The region as a function of its own. It keeps every name, for the sake of errors."""
    arguments = {}
    for index, edge in enumerate(_inputs_of(region)):
        spec = graph.spec(edge)
        op = OPS["_Arg"].bind({"T": spec.dtype, "index": index})
        arguments[edge] = Node(_unused(f"input {index}", graph), op, (), (spec,))
    names = {edge: Edge(node.name) for edge, node in arguments.items()}
    body = [
        node._replace(inputs=tuple([names.get(edge, edge) for edge in node.inputs]))
        for node in region.values()
    ]
    return Graph(graph.name, (*arguments.values(), *body), tuple(outputs))
