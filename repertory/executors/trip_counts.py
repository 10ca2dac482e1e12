"""How many times a loop can run, where its counter shows that."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from repertory.graph.graph import Edge, Graph, Node
from repertory.graph.tensors import Array

_MIRRORED = {
    "Less": "Greater",
    "LessEqual": "GreaterEqual",
    "Greater": "Less",
    "GreaterEqual": "LessEqual",
}


def trip_bound(node: Node, graph: Graph) -> int | None:
    """The most iterations that a While node of a specialised graph can make, if that is known."""
    return bound_from(node, [constant_of(graph, edge) for edge in node.inputs])


def constant_of(graph: Graph, edge: Edge) -> Array | None:
    producer = graph.by_name[edge.node]
    return producer.attrs["value"] if producer.kind == "Const" else None


def bound_from(node: Node, initial: Sequence[Array | None]) -> int | None:
    """As `trip_bound`, given the initial value of each loop variable that is a constant."""
    cond, body = node.attrs["cond"], node.attrs["body"]
    positions = {argument.name: position for position, argument in enumerate(cond.arguments)}
    bounds, pending, seen = [], [cond.outputs[0]], set()
    while pending:
        test = cond.by_name[pending.pop().node]
        if test.name in seen or test.specs[0].shape != ():
            continue
        seen.add(test.name)
        if test.kind == "LogicalAnd":
            pending += test.inputs
        elif test.kind in _MIRRORED:
            left, right = test.inputs
            for kind, counter, edge in (
                (test.kind, left, right),
                (_MIRRORED[test.kind], right, left),
            ):
                if (position := positions.get(counter.node)) is not None:
                    step = _step(body, position)
                    bounds.append(_count(kind, initial[position], step, constant_of(cond, edge)))
    return min((bound for bound in bounds if bound is not None), default=None)


def _step(body: Graph, position: int) -> Array | None:
    """The constant that each iteration adds to a loop variable."""
    update, counter = body.by_name[body.outputs[position].node], Edge(body.arguments[position].name)
    if update.kind in ("Add", "AddV2") and counter in update.inputs:
        return constant_of(body, update.inputs[update.inputs[0] == counter])
    if update.kind == "Sub" and update.inputs[0] == counter:
        amount = constant_of(body, update.inputs[1])
        return None if amount is None or amount.dtype.kind != "i" else -amount.astype(np.int64)
    return None


def _count(kind: str, start: Array | None, step: Array | None, limit: Array | None) -> int | None:
    if start is None or step is None or limit is None or start.dtype.kind not in "iu" or step.ndim:
        return None
    direction = 1 if kind.startswith("Less") else -1
    stride = int(step) * direction
    if stride <= 0:
        return None
    distance = (int(limit) - int(start)) * direction + kind.endswith("Equal")
    count = max(0, -(-distance // stride))
    extremes = np.iinfo(start.dtype)  # A counter that wraps round never reaches its limit.
    return count if extremes.min <= int(start) + count * int(step) <= extremes.max else None
