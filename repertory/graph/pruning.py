"""Dropping what nothing needs: nodes, results of branches, and loop variables."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from repertory.graph.control_flow import (
    branches_of,
    holds_control_flow,
    loop_of,
    with_branches,
    with_loop,
)
from repertory.graph.graph import Edge, Graph, Node


def prune(graph: Graph) -> Graph:
    """Drop the nodes that no result, effect or control output needs. Arguments stay."""
    used = set(graph.outputs)
    live = {edge.node for edge in used}.union(graph.control_outputs)
    moved: dict[Edge, Edge] = {}
    kept = []
    for node in reversed(graph.nodes):
        if not (node.name in live or node.stateful or node.kind == "_Arg"):
            continue
        if holds_control_flow(node):
            node, slots = _trimmed(node, [edge.slot for edge in node.outputs if edge in used])
            moved |= {Edge(node.name, old): Edge(node.name, new) for new, old in enumerate(slots)}
        kept.append(node)
        used.update(node.inputs)
        live.update(node.control_inputs, [edge[0] for edge in node.inputs])
    kept.reverse()
    outputs = graph.outputs
    if moved := {old: new for old, new in moved.items() if old != new}:
        kept = [n._replace(inputs=tuple([moved.get(e, e) for e in n.inputs])) for n in kept]
        outputs = tuple([moved.get(edge, edge) for edge in outputs])
    return Graph(graph.name, tuple(kept), outputs, graph.control_outputs)


def _trimmed(node: Node, slots: list[int]) -> tuple[Node, list[int]]:
    """A branching or a loop that gives little more than `slots`, and the slots that it gives."""
    if loop := loop_of(node.op):
        cond, body = loop
        wanted = {*slots, *_arguments_read(cond, range(len(cond.outputs)))}
        slots = positions = sorted(wanted | _arguments_read(body, wanted, feeds_back=True))
        if len(slots) == len(node.specs):
            return node, slots
        cond = _restricted(cond, positions, range(len(cond.outputs)))
        op = with_loop(node.op, cond, _restricted(body, positions, slots))
        inputs = [node.inputs[position] for position in positions]
    else:
        branches = branches_of(node.op)
        positions = sorted({p for branch in branches for p in _arguments_read(branch, slots)})
        if len(slots) == len(node.specs) and len(positions) == len(node.inputs) - 1:
            return node, slots
        op = with_branches(node.op, [_restricted(branch, positions, slots) for branch in branches])
        inputs = [node.inputs[0], *(node.inputs[position + 1] for position in positions)]
    specs = tuple(node.specs[slot] for slot in slots)
    return node._replace(op=op, inputs=tuple(inputs), specs=specs), slots


def _arguments_read(graph: Graph, slots: Iterable[int], *, feeds_back: bool = False) -> set[int]:
    """The arguments behind these results and the graph's effects.

    With `feeds_back`, an argument that is read makes the result in its position needed too.
    """
    positions = {node.name: position for position, node in enumerate(graph.arguments)}
    pending = [graph.outputs[slot].node for slot in slots]
    pending += [*graph.control_outputs, *(node.name for node in graph.nodes if node.stateful)]
    seen: set[str] = set()
    while pending:
        if (name := pending.pop()) not in seen:
            seen.add(name)
            node = graph.by_name[name]
            pending += [edge[0] for edge in node.inputs]
            pending += node.control_inputs
            if feeds_back and name in positions:
                pending.append(graph.outputs[positions[name]].node)
    return {position for name, position in positions.items() if name in seen}


def _restricted(graph: Graph, positions: Sequence[int], slots: Iterable[int]) -> Graph:
    """Keep only these arguments and results."""
    outputs = tuple(graph.outputs[slot] for slot in slots)
    pruned = prune(Graph(graph.name, graph.nodes, outputs, graph.control_outputs))
    arguments = [
        node._replace(op=node.op.definition.bind({**node.attrs, "index": index}))
        for index, node in enumerate(graph.arguments[position] for position in positions)
    ]
    return pruned.with_nodes((*arguments, *pruned.body))
