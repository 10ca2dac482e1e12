"""Rebuilds a graph with one node for each region that a compiler takes."""

from __future__ import annotations

import abc
from collections import Counter
from collections.abc import Collection

from repertory.executors.dense_lists import densify_lists
from repertory.executors.regions import Region, partition
from repertory.graph.graph import Edge, Graph, Node, map_functions
from repertory.graph.op import OPS, Op
from repertory.graph.passes import prune


class RegionCompiler(abc.ABC):
    view_ops: Collection[str] = ("Const",)
    """Ops that cost it nothing, so that each region may have its own copy."""

    @abc.abstractmethod
    def can_lower(self, node: Node, graph: Graph) -> bool: ...

    @abc.abstractmethod
    def compile_region(self, region: Graph) -> Op | None:
        """An op that computes `region`, or None to leave it to NumPy."""

    def compile_function(self, graph: Graph) -> Graph:
        """`graph` is linked and specialised."""
        if graph.depth and (densified := densify_lists(graph)) is not graph:
            compiled = self.compile(densified)
            if not _copies_lists(compiled):
                return compiled
        return self.compile(graph)

    def compile(self, graph: Graph) -> Graph:
        pieces = partition(graph, lambda node: self.can_lower(node, graph), self.view_ops)
        readers = Counter(graph.outputs)
        for piece in pieces:
            readers.update(piece.inputs if isinstance(piece, Node) else inputs_of(piece))
        # NumPy makes these views, even if a region has them too.
        repeated = {piece.name for piece in pieces if isinstance(piece, Node)}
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
        if (op := self.compile_region(cut_out(region, outputs, graph))) is None:
            return [self._with_compiled_graphs(node) for node in region.values()]
        name = unused_name(f"{next(reversed(region))}/compiled", graph)
        moved.update({edge: Edge(name, slot) for slot, edge in enumerate(outputs)})
        specs = tuple(map(graph.spec, outputs))
        stateful = any(node.stateful for node in region.values())
        return [Node(name, op, tuple(inputs_of(region)), specs, stateful=stateful)]


def _copies_lists(graph: Graph) -> bool:
    """Only a loop that is compiled as a whole updates a list's tensor in place."""
    for held in graph.graphs()[1:]:
        regions = [node.attrs["program"].region for node in held.body if "program" in node.attrs]
        if any(node.kind == "_SetRow" for part in (held, *regions) for node in part.body):
            return True
    return False


def inputs_of(region: Region) -> list[Edge]:
    edges = [edge for node in region.values() for edge in node.inputs if edge.node not in region]
    return list(dict.fromkeys(edges))


def unused_name(name: str, graph: Graph) -> str:
    while name in graph.by_name:
        name += "_"
    return name


def cut_out(region: Region, outputs: list[Edge], graph: Graph) -> Graph:
    """The region as a function of its own. It keeps every name, for the sake of errors."""
    arguments = {}
    for index, edge in enumerate(inputs_of(region)):
        spec = graph.spec(edge)
        op = OPS["_Arg"].bind({"T": spec.dtype, "index": index})
        arguments[edge] = Node(unused_name(f"input {index}", graph), op, (), (spec,))
    names = {edge: Edge(node.name) for edge, node in arguments.items()}
    body = [
        node._replace(inputs=tuple([names.get(edge, edge) for edge in node.inputs]))
        for node in region.values()
    ]
    return Graph(graph.name, (*arguments.values(), *body), tuple(outputs))
