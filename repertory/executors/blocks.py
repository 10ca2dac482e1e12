"""Runs chains of row-by-row ops on a few rows at a time, so that their temporaries stay small.

One NumPy function is often many ops here. Until they are compiled, each would make a whole array.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from repertory.errors import Error
from repertory.executors.buffers import reusable_inputs
from repertory.executors.interpreter import interpret, last_uses
from repertory.executors.replacing import cut_out, inputs_of, unused_name
from repertory.graph.graph import Edge, Graph, Node
from repertory.graph.op import OPS, Op, register
from repertory.graph.running import PAUSE, BuildContext, RunContext, Steps
from repertory.graph.tensors import Array, TensorSpec
from repertory.kernels.elementwise import Elementwise
from repertory.kernels.reductions import Reduction

_BLOCK_ELEMENTS = 2**15
_FEWEST_BLOCKS = 8
_WORTH_SAVING = 2**20  # Bytes.
_VIEWS = ("Const", "_Slice", "BroadcastTo", "Reshape", "Transpose", "_SlidingWindows")
_ALONG_AN_AXIS = ("ConcatV2", "Cumsum", "Cumprod", "_ArgMax", "_ArgMin", "GatherV2")


def in_blocks(graph: Graph) -> Graph:
    """The same results, with one node for each chain that takes less memory that way."""
    readers = Counter([*graph.outputs, *(edge for node in graph.body for edge in node.inputs)])
    reused, dead_after = reusable_inputs(graph), last_uses(graph)
    nodes: list[Node] = list(graph.arguments)
    moved: dict[Edge, Edge] = {}
    for piece in _pieces(graph):
        if isinstance(piece, Node):
            nodes.append(piece)
            continue
        members = list(piece.nodes.values())
        inner = Counter(edge for node in members for edge in node.inputs)
        outputs = [edge for node in members for edge in node.outputs if readers[edge] > inner[edge]]
        saved = _peak(graph, members, reused, dead_after) - _bytes(graph, outputs)
        if saved < _WORTH_SAVING or len(members) < 2 or piece.rows < _FEWEST_BLOCKS:
            nodes += members
        else:
            nodes.append(joined := piece.as_node(outputs))
            moved.update(zip(outputs, joined.outputs, strict=True))
    if not moved:
        return graph
    nodes = [node._replace(inputs=tuple([moved.get(e, e) for e in node.inputs])) for node in nodes]
    results = tuple([moved.get(edge, edge) for edge in graph.outputs])
    return Graph(graph.name, tuple(nodes), results, graph.control_outputs)


def _bytes(graph: Graph, edges: Sequence[Edge]) -> int:
    specs: Any = map(graph.spec, edges)
    return sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs)


def _peak(
    graph: Graph, nodes: list[Node], reused: dict[str, Edge], dead_after: dict[str, list[Edge]]
) -> int:
    """The most that these add to the memory in use, when they run one after another."""
    peak = live = 0
    for node in nodes:
        made = _bytes(graph, node.outputs)
        peak = max(peak, live + made * (node.name not in reused))
        dead = [e for e in dead_after.get(node.name, ()) if graph.by_name[e.node].op.fresh]
        live += made - _bytes(graph, dead)
    return peak


def _pieces(graph: Graph) -> Iterator[Node | _Chain]:
    """In running order. A view or a small tensor that a chain does not feed goes ahead of it."""
    chain = _Chain(graph)
    for node in graph.body:
        cut = _cut_inputs(node, graph)
        if cut and chain.take(node, cut):
            continue
        is_light = node.kind in _VIEWS or (
            all(spec.is_dense for spec in node.specs)
            and _bytes(graph, node.outputs) < _WORTH_SAVING // 4
            and not (cut and _bytes(graph, cut) >= _WORTH_SAVING // 4)
        )
        if node.stateful or not is_light or any(e.node in chain.nodes for e in node.inputs):
            yield chain
            chain = _Chain(graph)
            if cut and chain.take(node, cut):
                continue
        yield node
    yield chain


def _cut_inputs(node: Node, graph: Graph) -> list[Edge]:
    """The inputs of which some rows give the same rows of the result, or a part of a total."""
    specs: list[Any] = [*map(graph.spec, node.inputs), *node.specs]
    if node.name in graph.control_outputs or not all(spec.is_dense for spec in specs):
        return []
    op, inputs = node.op, list(node.inputs)
    if isinstance(op, Elementwise) or node.kind in ("_Ufunc", "_SmoothUfunc"):
        shape = specs[-1].shape
        pairs = zip(inputs, specs, strict=False)
        return [e for e, s in pairs if len(s.shape) == len(shape) and s.shape[:1] == shape[:1]]
    if node.kind == "Pack":
        return inputs if node.attrs["axis"] % len(specs[-1].shape) else []
    if node.kind == "GatherNd":
        return inputs[1:] if len(specs[1].shape) > 1 else []
    if node.kind == "_NumPy":
        is_search = node.attrs["function"] == "searchsorted" and node.attrs["places"] == (0, 1)
        return inputs[1:] if is_search and inputs[0] != inputs[1] else []
    if not (isinstance(op, Reduction) or node.kind in _ALONG_AN_AXIS):
        return []
    if (has_first := _names_first_axis(node, graph)) is None or node.attrs.get("batch_dims"):
        return []
    if node.kind == "GatherV2":
        return [inputs[has_first]] if inputs[0] != inputs[1] else []
    is_exact = node.kind != "Mean" or specs[0].dtype.kind in "fc"
    can_add_up = isinstance(op, Reduction) and specs[0].dtype != np.float16 and is_exact
    return inputs[:-1] if can_add_up or not has_first else []


def _names_first_axis(node: Node, graph: Graph) -> bool | None:
    """For an op whose last input is its axes. None if they are not known."""
    axes, shape = graph.by_name[node.inputs[-1].node], graph.spec(node.inputs[0]).shape
    if axes.kind != "Const" or not shape:
        return None
    return not (axes.attrs["value"] % len(shape)).all()


class _Chain:
    def __init__(self, graph: Graph) -> None:
        self.nodes: dict[str, Node] = {}
        self._graph = graph
        self.rows = 0
        self._is_cut: dict[Edge, bool] = {}
        self._totals: set[Edge] = set()

    def take(self, node: Node, cut: list[Edge]) -> bool:
        """Add the node, if it treats each tensor as the others do."""
        shape: Any = self._graph.spec(cut[0]).shape or (1,)
        fits = all(self._is_cut.get(edge, edge in cut) == (edge in cut) for edge in node.inputs)
        if not fits or shape[0] < 2 or not self._totals.isdisjoint(node.inputs):
            return False
        is_large = _bytes(self._graph, [*cut, *node.outputs]) >= _WORTH_SAVING // 4
        if not (shape[0] == self.rows if self.nodes else is_large):
            return False
        self.nodes[node.name], self.rows = node, shape[0]
        self._is_cut |= {edge: edge in cut for edge in node.inputs}
        self._is_cut |= dict.fromkeys(node.outputs, True)
        if isinstance(node.op, Reduction) and _names_first_axis(node, self._graph):
            self._totals.update(node.outputs)
        return True

    def as_node(self, outputs: list[Edge]) -> Node:
        graph, inputs = self._graph, inputs_of(self.nodes)
        cut = [edge for edge, is_cut in self._is_cut.items() if is_cut and edge not in self._totals]
        shapes: Any = [graph.spec(edge).shape for edge in cut]
        attrs = {
            "region": cut_out(self.nodes, outputs, graph),
            "rows": self.rows,
            "step": max(1, _BLOCK_ELEMENTS * self.rows // max(1, *map(math.prod, shapes))),
            "are_cut": tuple([self._is_cut[edge] for edge in inputs]),
            "are_totals": tuple([edge in self._totals for edge in outputs]),
            "Tin": tuple([graph.spec(edge).dtype for edge in inputs]),
            "Tout": tuple([graph.spec(edge).dtype for edge in outputs]),
        }
        name = unused_name(f"{next(reversed(self.nodes))}/blocks", graph)
        op = OPS["_InBlocks"].bind(attrs)
        return Node(name, op, tuple(inputs), tuple(map(graph.spec, outputs)))


@register("_InBlocks", "inputs: *Tin -> outputs: *Tout")
class InBlocks(Op):
    """Runs `region` on `step` rows at a time, of the inputs that `are_cut`."""

    region: Any
    rows: int
    step: int
    are_cut: Any
    are_totals: Any
    fresh = True
    resumable = True
    portable = False

    def prepare(self, context: BuildContext) -> Callable[..., Steps]:
        assert context.compile is not None
        block = context.compile(self._of_unknown_shapes(), context).steps

        def steps(run: RunContext, inputs: list[Array]) -> Steps:
            try:
                return (yield from self._in_blocks(block, run, inputs))
            except Error:  # A position in its message counts from the start of the block.
                yield from interpret(self.region, context).steps(run, *inputs)
                raise

        return steps

    def _of_unknown_shapes(self) -> Graph:
        region: Graph = self.region
        nodes = [
            node._replace(specs=tuple([TensorSpec(spec.dtype) for spec in node.specs]))
            for node in region.nodes
        ]
        return region.with_nodes(tuple(nodes))

    def _in_blocks(self, block: Any, run: RunContext, inputs: list[Array]) -> Steps:
        specs = self.region.output_specs
        kinds = zip(specs, self.are_totals, strict=True)
        results: list[Any] = [
            None if is_total else np.empty(s.shape, s.dtype) for s, is_total in kinds
        ]
        for start in range(0, self.rows, self.step):
            if perf_counter() > run.deadline:
                yield PAUSE
            rows = slice(start, min(start + self.step, self.rows))
            pairs = zip(inputs, self.are_cut, strict=True)
            parts = yield from block(run, *[x[rows] if is_cut else x for x, is_cut in pairs])
            for position, part in enumerate(parts):
                result = results[position]
                if self.are_totals[position]:
                    results[position] = self._added(position, result, part, rows)
                else:
                    result[rows] = part
        return [np.asarray(x, spec.dtype) for x, spec in zip(results, specs, strict=True)]

    def _added(self, position: int, total: Array, part: Array, rows: slice) -> Array:
        """Floats are gathered in double precision, so that many blocks lose nothing."""
        node = self.region.by_name[self.region.outputs[position].node]
        if part.dtype.kind in "fc":
            part = part.astype(np.promote_types(part.dtype, np.float64))
        if node.kind == "Mean":
            part = part * ((rows.stop - rows.start) / self.rows)
        return part if total is None else getattr(np, node.op.combiner)(total, part)
