"""Cuts a graph into regions for a compiler, and the nodes that stay with NumPy.

Nodes keep roughly their order, so that no more large tensors are alive at once than before.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any

from repertory.graph.graph import Edge, Graph, Node

_MAX_NODES = 1_000
_SMALL_BYTES = 2**14
_LARGE_BYTES = 2**22

Region = dict[str, Node]


def _bytes(spec: Any) -> float:
    return math.prod(spec.shape) * spec.dtype.itemsize if spec.is_static else math.inf


def partition(
    graph: Graph, is_native: Callable[[Node], bool], view_ops: Collection[str]
) -> list[Node | Region]:
    """In running order. A view or a constant is repeated in each region that reads it."""
    cutter = _Cutter(graph, view_ops)
    for node in graph.body:
        if not is_native(node):
            cutter.add_other(node)
        elif cutter.can_float(node):
            cutter.floating[node.name] = node
        else:
            cutter.add_native(node)
    cutter.close()
    cutter.pieces += cutter.views_for(graph.outputs, cutter.placed)
    return cutter.pieces


def copied_views(graph: Graph, view_ops: Collection[str]) -> set[str]:
    """The large results that are only views, but that would have to be gathered into arrays."""

    def is_scattered(node: Node) -> bool:
        while node.kind == "Reshape":
            node = graph.by_name[node.inputs[0].node]
        return node.kind in view_ops and bool(node.inputs)

    results = [graph.by_name[edge.node] for edge in graph.outputs]
    return {n.name for n in results if is_scattered(n) and _bytes(n.specs[0]) >= 4 * _SMALL_BYTES}


class _Cutter:
    def __init__(self, graph: Graph, view_ops: Collection[str]) -> None:
        self.pieces: list[Node | Region] = []
        self.floating: dict[str, Node] = {}
        self.placed: set[str] = set()  # The floating nodes that NumPy runs.
        self._graph = graph
        self._view_ops = view_ops
        self._order = {node.name: number for number, node in enumerate(graph.nodes)}
        self._readers = Counter(edge for node in graph.body for edge in node.inputs)
        self._readers.update(graph.outputs)
        self._copied = copied_views(graph, view_ops)
        self._region: Region = {}
        self._deferred: dict[str, Node] = {}  # They run after the open region.
        self._has_effects = False  # In either of those two.
        self._pinned_bytes = 0.0

    def can_float(self, node: Node) -> bool:
        if node.kind not in self._view_ops or node.name in self._graph.control_outputs:
            return False
        if node.name in self._copied:
            return False
        if not any(map(self._is_computed_here, node.inputs)):
            return True
        is_renaming = node.kind == "Reshape" and self._readers[node.inputs[0]] == 1
        return not is_renaming and _bytes(node.specs[0]) > _SMALL_BYTES

    def _is_computed_here(self, edge: Edge) -> bool:
        return edge.node in self._region and edge.node not in self.floating

    def views_for(self, edges: Iterable[Edge], present: Any) -> list[Node]:
        """The floating nodes that these edges need, but for those already `present`."""
        found: dict[str, Node] = {}
        pending = list(edges)
        while pending:
            name = pending.pop().node
            if name in self.floating and name not in present and name not in found:
                found[name] = self.floating[name]
                pending += found[name].inputs
        return sorted(found.values(), key=lambda node: self._order[node.name])

    def add_native(self, node: Node) -> None:
        nodes = [*self.views_for(node.inputs, self._region), node]
        sources = {edge.node for member in nodes for edge in member.inputs}
        waits = any(name in self._deferred and name not in self.floating for name in sources)
        if waits or len(self._region) >= _MAX_NODES or (node.stateful and self._deferred):
            self.close()
            nodes = [*self.views_for(node.inputs, ()), node]
        for member in nodes:
            outer = [edge for edge in member.inputs if edge.node not in self._region]
            made = [edge for edge in outer if not self._is_given(edge)]
            self._pinned_bytes += sum(_bytes(self._graph.spec(edge)) for edge in made)
            self._region[member.name] = member
        self._has_effects |= node.stateful

    def _is_given(self, edge: Edge) -> bool:
        return self._graph.by_name[edge.node].kind in ("_Arg", "ReadVariableOp")

    def add_other(self, node: Node) -> None:
        nodes = [*self.views_for(node.inputs, self.placed), node]
        self.placed.update(member.name for member in nodes[:-1])
        edges = [edge for member in nodes for edge in member.inputs]
        depends = (node.stateful and self._has_effects) or any(
            self._is_computed_here(edge) or edge.node in self._deferred for edge in edges
        )
        is_variable_op = node.op.contextual and not node.op.resumable and not node.op.blocking
        if not depends:
            if self._pinned_bytes > _LARGE_BYTES and any(map(self._is_large, node.outputs)):
                self.close()
            self.pieces += nodes
        elif node.op.writes_variables or (
            (is_variable_op or not node.stateful) and not any(map(self._is_large, edges))
        ):
            self._deferred.update((member.name, member) for member in nodes)
            self._has_effects |= node.stateful
        else:
            self.close()
            self.pieces += nodes

    def _is_large(self, edge: Edge) -> bool:
        return _bytes(self._graph.spec(edge)) > _LARGE_BYTES / 16

    def close(self) -> None:
        self.pieces += [self._region] if self._region else []
        self.pieces += self._deferred.values()
        self._region, self._deferred = {}, {}
        self._has_effects, self._pinned_bytes = False, 0
