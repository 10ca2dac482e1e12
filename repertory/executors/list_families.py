"""Finds which edges of a specialised graph carry versions of one list, and who uses them."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple, TypeAlias

from repertory.executors.trip_counts import trip_bound
from repertory.graph.control_flow import branches_of, loop_of
from repertory.graph.graph import Edge, Graph, Node
from repertory.graph.tensors import VARIANT, TensorSpec

Path: TypeAlias = tuple[tuple[str, int], ...]
"""The way to a held graph: for each level, the node's name and which of its graphs."""
Place: TypeAlias = tuple[Path, Edge]


class Use(NamedTuple):
    node: Node
    graph: Graph
    trips: tuple[float, ...]  # For each level of nesting, how often at most it runs.


class Family:
    """Lists that have to be stored alike. Tapes count as lists."""

    def __init__(self, place: Place, spec: TensorSpec) -> None:
        self.specs = {place: spec}
        self.uses: list[Use] = []
        self.escapes = False

    def most_runs(self, uses: Iterable[Use]) -> float:
        """How often these nodes can run while one of the lists lives."""
        depth = min(len(path) for path, _ in self.specs)
        return sum(math.prod(use.trips[depth:]) for use in uses if 0 not in use.trips)


class Families:
    """Any node whose op is not in `understood` lets its lists escape."""

    def __init__(self, graph: Graph, understood: Collection[str]) -> None:
        self._understood = understood
        self._by_place: dict[Place, Family] = {}
        self._visit(graph, (), ())
        self._escape((), [*graph.outputs, *_arguments(graph)])

    def all(self) -> list[Family]:
        return list(dict.fromkeys(self._by_place.values()))

    def _visit(self, graph: Graph, path: Path, trips: tuple[float, ...]) -> None:
        for node in graph.nodes:
            for edge, spec in zip(node.outputs, node.specs, strict=True):
                if spec.dtype == VARIANT:
                    self._by_place[path, edge] = Family((path, edge), spec)
            if loop := loop_of(node.op):
                bound = trip_bound(node, graph)
                self._loop(node, loop, path, (*trips, math.inf if bound is None else bound))
            elif branches := branches_of(node.op):
                self._branching(node, branches, path, (*trips, 1))
            elif node.kind in self._understood:
                places = [(path, edge) for edge in (*node.inputs, *node.outputs)]
                if family := self._unite(places):
                    family.uses.append(Use(node, graph, trips))
            elif node.kind != "_Arg":
                self._escape(path, [*node.inputs, *node.outputs])

    def _loop(
        self, node: Node, graphs: tuple[Graph, Graph], path: Path, trips: tuple[float, ...]
    ) -> None:
        (cond, body), in_cond, in_body = graphs, (*path, (node.name, 0)), (*path, (node.name, 1))
        self._visit(cond, in_cond, (*trips[:-1], trips[-1] + 1))
        self._visit(body, in_body, trips)
        self._escape(in_cond, cond.outputs)
        self._connect(path, node.inputs, in_cond, _arguments(cond))
        self._connect(path, node.inputs, in_body, _arguments(body))
        self._connect(path, node.inputs, in_body, body.outputs)
        self._connect(path, node.inputs, path, node.outputs)

    def _branching(
        self, node: Node, branches: tuple[Graph, ...], path: Path, trips: tuple[float, ...]
    ) -> None:
        self._escape(path, node.inputs[:1])
        for number, branch in enumerate(branches):
            inner = (*path, (node.name, number))
            self._visit(branch, inner, trips)
            self._connect(path, node.inputs[1:], inner, _arguments(branch))
            self._connect(path, node.outputs, inner, branch.outputs)

    def _connect(
        self, path: Path, edges: Iterable[Edge], there: Path, others: Iterable[Edge]
    ) -> None:
        for edge, other in zip(edges, others, strict=True):
            self._unite([(path, edge), (there, other)])

    def _unite(self, places: Iterable[Place]) -> Family | None:
        found = dict.fromkeys(self._by_place[p] for p in places if p in self._by_place)
        largest = max(found, key=lambda family: len(family.specs), default=None)
        for family in found:
            if largest is not None and family is not largest:
                largest.specs |= family.specs
                largest.uses += family.uses
                largest.escapes |= family.escapes
                self._by_place |= dict.fromkeys(family.specs, largest)
        return largest

    def _escape(self, path: Path, edges: Iterable[Edge]) -> None:
        for edge in edges:
            if family := self._by_place.get((path, edge)):
                family.escapes = True


def _arguments(graph: Graph) -> list[Edge]:
    return [Edge(node.name) for node in graph.arguments]
