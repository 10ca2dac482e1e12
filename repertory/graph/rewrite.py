"""Copying one graph into another, changing nodes on the way. Most passes are built on this."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from repertory.graph.builder import Builder
from repertory.graph.graph import Edge, Graph, Node
from repertory.graph.tensors import Array, TensorSpec
from repertory.graph.value import Value

Visitor: TypeAlias = Callable[[Builder, Node, list[Value]], Sequence[Value] | None]
"""Builds a replacement for a node from its new inputs, or returns None to have it copied."""


class Spliced(NamedTuple):
    outputs: list[Value]
    control_outputs: list[str]


def copy_node(builder: Builder, node: Node, inputs: Sequence[Value]) -> list[Value]:
    settled = all(spec.is_static and spec.dtype.names is None for spec in node.specs)
    specs = node.specs if settled and not builder.strict else None
    return builder.apply(node.op, inputs, name=node.name, specs=specs)


def splice(
    builder: Builder,
    graph: Graph,
    inputs: Sequence[Value],
    visit: Visitor | None = None,
    *,
    waits_of: Callable[[Node], tuple[str, ...]] | None = None,
) -> Spliced:
    """Add the body of `graph` to `builder`, with `inputs` for its arguments.

    `waits_of` gives further control inputs for a node.
    """
    values: dict[Edge, Value] = {}
    stand_ins: dict[str, tuple[str, ...]] = {}  # What to wait for, in place of an old node.
    awaited = {name for node in graph.nodes for name in node.control_inputs}
    awaited.update(graph.control_outputs)
    for argument, value in zip(graph.arguments, inputs, strict=True):
        values[Edge(argument.name)] = value
        stand_ins[argument.name] = (value.node.name,)
    device, source, outer_waits = builder.device, builder.source, builder.waits
    with builder.scope(device=device, source=source, waits=outer_waits):
        for node in graph.body:
            waits = [*outer_waits, *(new for old in node.control_inputs for new in stand_ins[old])]
            waits += waits_of(node) if waits_of else ()
            builder.waits = tuple(dict.fromkeys(waits))
            builder.device, builder.source = node.device or device, node.source or source
            operands = [values[edge] for edge in node.inputs]
            size = len(builder.nodes)
            results = visit(builder, node, operands) if visit else None
            if results is None:
                results = copy_node(builder, node, operands)
            values.update(zip(node.outputs, results, strict=True))
            if node.name in awaited:
                stand_ins[node.name] = _stand_ins(builder, results, len(builder.nodes) - size)
    return Spliced(
        [values[edge] for edge in graph.outputs],
        [new for old in graph.control_outputs for new in stand_ins[old]],
    )


def _stand_ins(builder: Builder, results: Sequence[Value], added: int) -> tuple[str, ...]:
    new_nodes = list(itertools.islice(reversed(builder.nodes.values()), added))
    if new_nodes and new_nodes[0].kind == "NoOp":  # The visitor ended on a barrier.
        return (new_nodes[0].name,)
    names = [value.node.name for value in results]
    names += [node.name for node in new_nodes if node.stateful or not node.specs]
    return tuple(dict.fromkeys(names or builder.waits))


def rebuild(
    builder: Builder,
    graph: Graph,
    visit: Visitor | None = None,
    *,
    specs: Sequence[TensorSpec] | None = None,
    constants: Sequence[Array | None] | None = None,
) -> Graph:
    """Pass a whole graph through an empty builder.

    `specs` narrows the arguments' shapes. An argument with an entry in `constants` stays in the
    signature, but the body reads that constant.
    """
    pairs = zip(graph.arguments, graph.input_specs if specs is None else specs, strict=True)
    inputs = [builder.argument(node.name, spec) for node, spec in pairs]
    for position, constant in enumerate(constants or ()):
        if constant is not None:
            inputs[position] = builder.constant(constant)
    return builder.finish(graph.name, *splice(builder, graph, inputs, visit))
