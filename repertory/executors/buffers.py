"""Who else can see a buffer: that decides what may be overwritten, and what must be copied."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from repertory.graph.graph import Edge, Graph, Node
from repertory.graph.tensors import Tensor, Variant

_UPDATES = ("_SliceUpdate", "_IndexUpdate")


def _escapes(graph: Graph) -> Counter[Edge]:
    """How many results and kernels may keep each tensor, or a view of it."""
    escapes = Counter(graph.outputs)
    for node in graph.body:
        if not node.op.fresh and not node.op.writes_variables:  # Assignment takes a copy.
            escapes.update(node.inputs)
    return escapes


def reusable_inputs(graph: Graph) -> dict[str, Edge]:
    """For each node that can work in place, an input that nothing will look at again."""
    owners: dict[Edge, Edge] = {}  # For a view, the tensor whose buffer it shows.
    last_reader: dict[Edge, str] = {}
    kept: set[Edge] = set()
    for node in graph.body:
        buffers = [owners.get(edge, edge) for edge in node.inputs]
        last_reader.update(dict.fromkeys(buffers, node.name))
        if node.op.fresh or node.op.writes_variables:
            continue
        if (viewed := _viewed_input(node)) is None:
            kept.update(buffers)
        else:
            owners[Edge(node.name)] = owners.get(viewed, viewed)
            kept.update([owners.get(edge, edge) for edge in node.inputs if edge != viewed])
    kept.update([owners.get(edge, edge) for edge in graph.outputs])
    return {
        node.name: edge
        for node in graph.body
        for edge in _could_hold_result(node, graph)
        if graph.by_name[edge.node].op.fresh and edge not in kept and last_reader[edge] == node.name
    }


def _could_hold_result(node: Node, graph: Graph) -> list[Edge]:
    """Such a kernel takes the input again as `out`."""
    if node.kind == "AssignVariableOp":
        edges = [node.inputs[1]]
    elif node.kind in _UPDATES:
        edges = [node.inputs[0]]
    elif getattr(node.op, "ufunc", None) is not None and len(node.specs) == 1:
        edges = [edge for edge in node.inputs if graph.spec(edge) == node.specs[0]]
    else:
        return []
    specs = map(graph.spec, edges)
    pairs = zip(edges, specs, strict=True)
    return [e for e, spec in pairs if spec.is_static and spec.shape and not spec.dtype.hasobject]


def _copy(tensor: Tensor) -> Tensor:
    return tensor if isinstance(tensor, Variant) else np.array(tensor, order="C")


def _copy_if_awkward(tensor: Tensor) -> Tensor:
    """Keep a view of a private buffer, unless it is strided or pins far more than itself."""
    if type(tensor) is np.ndarray and tensor.flags.writeable and tensor.flags.c_contiguous:
        base: Any = tensor.base
        if type(base) is not np.ndarray or base.nbytes <= 2 * tensor.nbytes:
            return tensor
    return _copy(tensor)


def _as_array(tensor: Tensor) -> Tensor:
    return tensor if isinstance(tensor, Variant) else np.asarray(tensor)


def _viewed_input(node: Node) -> Edge | None:
    """The only input that this node's only result can be a view of."""
    op = node.op
    if len(node.specs) != 1 or node.stateful or op.resumable or op.contextual or not op.portable:
        return None
    static = op.static_positions()
    data = [edge for position, edge in enumerate(node.inputs) if position not in static]
    return data[0] if len(data) == 1 else None


def result_fixer(
    graph: Graph, *, trusted: bool
) -> Callable[[Sequence[Tensor]], Sequence[Tensor]] | None:
    """What makes a graph's results arrays that the caller owns, or None if they already are.

    `trusted` says that the results really come from the nodes' own kernels.
    """
    escapes = _escapes(graph)

    def fix_for(result: Edge) -> Callable[[Tensor], Tensor] | None:
        edge: Edge | None = result
        while trusted and edge is not None and escapes[edge] == 1:
            node = graph.by_name[edge.node]
            if node.op.fresh:
                if edge != result:
                    return _copy_if_awkward
                return None if graph.spec(edge).shape else _as_array
            if node.kind == "BroadcastTo":  # It is read-only, unless a Reshape had to copy it.
                return _copy_if_awkward
            edge = _viewed_input(node)
        return _copy

    fixes = [(i, fix) for i, fix in enumerate(map(fix_for, graph.outputs)) if fix is not None]

    def fix_results(results: Sequence[Tensor]) -> Sequence[Tensor]:
        owned = list(results)
        for position, fix in fixes:
            owned[position] = fix(owned[position])
        return owned

    return fix_results if fixes else None
