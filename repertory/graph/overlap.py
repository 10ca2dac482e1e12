"""Lets independent remote calls run side by side: start each early, and wait for it late."""

from __future__ import annotations

import heapq
from collections import defaultdict

from repertory.graph.builder import Builder
from repertory.graph.graph import Graph, Node, map_functions
from repertory.graph.library import FunctionLibrary
from repertory.graph.rewrite import rebuild
from repertory.graph.value import Value


def overlap_remote_calls(graph: Graph, library: FunctionLibrary) -> Graph:
    """Split each RemoteCall of a linked graph. Calls to stateful functions keep their order."""
    if not any(node.kind == "RemoteCall" for node in graph.walk()):
        return graph
    unordered: set[str] = set()

    def visit(builder: Builder, node: Node, inputs: list[Value]) -> list[Value]:
        if node.kind != "RemoteCall":
            attrs = map_functions(
                node.attrs,
                lambda f: overlap_remote_calls(f, library) if isinstance(f, Graph) else f,
            )
            op = node.op.definition.bind(attrs)
            return builder.apply(op, inputs, name=node.name, specs=node.specs)
        callee = node.attrs["f"]
        ticket = builder.add("_RemoteStart", inputs[0], inputs[1:], f=callee, name=node.name)
        results = builder.add(
            "_RemoteWait", ticket, Tout=node.attrs["Tout"], function=callee.name, name=node.name
        )
        if not library.has_effects(callee):
            unordered.update((ticket.node.name, next(reversed(builder.nodes))))
        return list(results)

    split = rebuild(Builder(library, fold=False), graph, visit)
    return split.with_nodes(_waits_last(split, unordered))


def _waits_last(graph: Graph, unordered: set[str]) -> tuple[Node, ...]:
    """Reorder so that a wait runs only when nothing else can."""
    followers: defaultdict[str, list[int]] = defaultdict(list)
    missing = []
    last_effect: list[str] = []
    for position, node in enumerate(graph.nodes):
        needs = {edge.node for edge in node.inputs}
        if node.stateful and node.name not in unordered:
            needs.update(last_effect)
            last_effect = [node.name]
        missing.append(len(needs))
        for name in needs:
            followers[name].append(position)
    ready = [(False, position) for position, count in enumerate(missing) if not count]
    order = []
    while ready:
        node = graph.nodes[heapq.heappop(ready)[1]]
        order.append(node)
        for position in followers[node.name]:
            missing[position] -= 1
            if not missing[position]:
                heapq.heappush(ready, (graph.nodes[position].kind == "_RemoteWait", position))
    return tuple(order)
