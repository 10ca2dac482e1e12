"""Which tensors lie on a differentiable path between some arguments and some results."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from repertory.graph.control_flow import branches_of, loop_of
from repertory.graph.graph import Edge, Graph, Node
from repertory.graph.tensors import INEXACT, INTEGER, RESOURCE, VARIANT, DType

DIFFERENTIABLE = INEXACT | {VARIANT}

# How a tensor depends on the chosen arguments, as bits. Only the first way carries a gradient.
ACTIVE = 1
THROUGH_INTEGER = 2
THROUGH_VARIABLE = 4
_WAYS = ACTIVE | THROUGH_INTEGER | THROUGH_VARIABLE  # On a resource, higher bits name variables.

_IGNORE_VALUES = frozenset(
    {"StopGradient", "Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike", "TensorListLength"}
)


class Reach(NamedTuple):
    ways: dict[Edge, int]
    written: int
    """The variables that may hold something that depends on the arguments."""

    def of(self, edges: Iterable[Edge]) -> tuple[int, ...]:
        return tuple([self.ways.get(edge, 0) for edge in edges])


class Activity:
    """Analyses linked graphs, and remembers the answers. Only `dtypes` carry gradients.

    `remote_body` gives the graph that a RemoteCall runs. Where it gives None, every result counts
    as depending on every argument.
    """

    def __init__(
        self, dtypes: frozenset[DType], remote_body: Callable[[Node], Graph | None]
    ) -> None:
        self._dtypes = dtypes
        self._remote_body = remote_body
        self._reaches: dict[tuple[Graph, tuple[int, ...], int], Reach] = {}
        self._needs: dict[tuple[Graph, frozenset[int]], set[Edge]] = {}
        self._variable_bits: dict[str, int] = {}

    def reach(self, graph: Graph, wrt: Iterable[int]) -> Reach:
        """How each tensor depends on the arguments in these positions."""
        return self._reach(graph, _marked(wrt, len(graph.arguments)), 0)

    def needed(self, graph: Graph, slots: Iterable[int]) -> set[Edge]:
        """The tensors that a gradient reaches from the results in these positions."""
        key = (graph, frozenset(slots))
        if key not in self._needs:
            needed = self._needs[key] = {graph.outputs[slot] for slot in key[1]}
            for node in reversed(graph.body):
                if wanted := [edge.slot for edge in node.outputs if edge in needed]:
                    needed.update(node.inputs[i] for i in self.needed_inputs(node, wanted))
        return self._needs[key]

    def needed_inputs(self, node: Node, slots: Iterable[int]) -> list[int]:
        if loop := loop_of(node.op):
            carried = set(slots)
            while more := self._needed_arguments(loop[1], carried) - carried:
                carried |= more
            return sorted(carried)
        if branches := self._options(node):
            found = {i for branch in branches for i in self._needed_arguments(branch, slots)}
            return [position + 1 for position in sorted(found)]
        if not node.op.differentiable:
            return []
        return [i for i, dtype in enumerate(node.op.input_dtypes) if dtype in self._dtypes]

    def active_variables(self, body: Graph, wrt: Iterable[int]) -> list[int]:
        """The loop variables that are active on some trip, if those in `wrt` start so."""
        ways, _ = self._around_loop(body, _marked(wrt, len(body.arguments)), 0)
        return [position for position, way in enumerate(ways) if way & ACTIVE]

    def _options(self, node: Node) -> Sequence[Graph]:
        """The graphs of which this node runs one, on all its inputs but the first."""
        body = self._remote_body(node) if node.kind == "RemoteCall" else None
        return branches_of(node.op) if body is None else (body,)

    def _needed_arguments(self, graph: Graph, slots: Iterable[int]) -> set[int]:
        needed = self.needed(graph, slots)
        return {i for i, node in enumerate(graph.arguments) if Edge(node.name) in needed}

    def _reach(self, graph: Graph, arguments: tuple[int, ...], written: int) -> Reach:
        key = (graph, arguments, written)
        if key not in self._reaches:
            pairs = zip(graph.arguments, arguments, strict=True)
            ways = {Edge(node.name): way for node, way in pairs}
            for node in graph.body:
                inputs = tuple([ways[edge] for edge in node.inputs])
                outputs, written = self._through(node, inputs, written)
                ways.update(zip(node.outputs, outputs, strict=True))
            self._reaches[key] = Reach(ways, written)
        return self._reaches[key]

    def _around_loop(
        self, body: Graph, ways: tuple[int, ...], written: int
    ) -> tuple[tuple[int, ...], int]:
        while True:
            trip = self._reach(body, ways, written)
            after = _either(ways, trip.of(body.outputs)), trip.written
            if after == (ways, written):
                return after
            ways, written = after

    def _through(
        self, node: Node, inputs: tuple[int, ...], written: int
    ) -> tuple[Sequence[int], int]:
        op = node.op
        if loop := loop_of(op):
            return self._around_loop(loop[1], inputs, written)
        if branches := self._options(node):
            outputs, before = (0,) * len(node.specs), written
            for branch in branches:
                taken = self._reach(branch, inputs[1:], before)
                outputs = _either(outputs, taken.of(branch.outputs))
                written |= taken.written
            return outputs, written
        if not inputs and op.output_dtypes == (RESOURCE,):
            bits = self._variable_bits
            name = node.attrs.get("shared_name", "")
            return [bits.setdefault(name, (_WAYS + 1) << len(bits))], written
        combined = 0
        for way in inputs:
            combined |= way
        ways, variables = combined & _WAYS, combined & ~_WAYS
        if op.writes_variables and ways & (ACTIVE | THROUGH_VARIABLE):
            written |= variables
        if variables & written:
            ways |= THROUGH_VARIABLE
        if node.kind in _IGNORE_VALUES:
            ways = 0
        passed_on = ways if op.differentiable else ways & THROUGH_INTEGER
        outputs = tuple(self._result(d, ways, passed_on, variables) for d in op.output_dtypes)
        return outputs, written

    def _result(self, dtype: DType, ways: int, passed_on: int, variables: int) -> int:
        if dtype in self._dtypes:
            return passed_on
        if dtype in INTEGER:
            return THROUGH_INTEGER if ways else 0
        return variables if dtype == RESOURCE else ways & THROUGH_INTEGER


def _marked(positions: Iterable[int], count: int) -> tuple[int, ...]:
    chosen = set(positions)
    return tuple([ACTIVE if position in chosen else 0 for position in range(count)])


def _either(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...]:
    return tuple([a | b for a, b in zip(first, second, strict=True)])
