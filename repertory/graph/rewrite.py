"""Copying one graph into another, changing nodes on the way. Most passes are built on this."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from repertory.device_names import parse
from repertory.graph.attrs import FunctionRef
from repertory.graph.builder import Builder
from repertory.graph.graph import Graph, Node
from repertory.graph.tensors import Array, TensorSpec
from repertory.graph.value import Value

Visitor: TypeAlias = Callable[[Builder, Node, list[Value]], Sequence[Value] | None]
"""Builds a replacement for a node from its new inputs, or returns None to have it copied."""


class Spliced(NamedTuple):
    outputs: list[Value]
    control_outputs: list[str]


def copy_node(builder: Builder, node: Node, inputs: Sequence[Value]) -> list[Value]:
    """A static shape cannot get any narrower, but what a variant or a resource holds can."""
    specs = None if builder.strict else node.specs
    for dtype, shape, _ in node.specs:
        if shape is None or None in shape or dtype.names:
            specs = None
    return place_copy(builder, node, inputs, specs)


def place_copy(
    builder: Builder, node: Node, inputs: Sequence[Value], specs: tuple[TensorSpec, ...] | None
) -> list[Value]:
    """Without `specs`, they are inferred anew."""
    if node.stateful and node.op.functions:  # A pass may not have the library that says so.
        builder.stateful_functions.update(f for f in node.op.functions if type(f) is FunctionRef)
    results = builder.apply(node.op, inputs, name=node.name, specs=specs)
    if builder.nodes.get(node.name) == node:
        builder.nodes[node.name] = node  # Shared, so that the garbage collector has less to walk.
    return results


def splice(
    builder: Builder,
    graph: Graph,
    inputs: Sequence[Value],
    visit: Visitor | None = None,
    *,
    waits_of: Callable[[Node], tuple[str, ...]] | None = None,
    keep_waits: bool = True,
) -> Spliced:
    """Add the body of `graph` to `builder`, with `inputs` for its arguments.

    `waits_of` gives further control inputs for a node. Without `keep_waits`, its own are dropped.
    """
    values: dict[str, Sequence[Value]] = {}
    stand_ins: dict[str, tuple[str, ...]] = {}  # What to wait for, in place of an old node.
    awaited = set(graph.control_outputs)
    if keep_waits:
        awaited.update([name for node in graph.nodes for name in node.control_inputs])
    for argument, value in zip(graph.arguments, inputs, strict=True):
        values[argument.name] = (value,)
        stand_ins[argument.name] = (value.node.name,)
    last_readers: dict[str, Node | None] = {e[0]: node for node in graph.body for e in node.inputs}
    last_readers.update({name: None for name, _ in graph.outputs})
    device, source, outer_waits = builder.device, builder.source, builder.waits
    with builder.scope(device=device, source=source, waits=outer_waits):
        for node in graph.body:
            builder.waits = outer_waits
            if waits_of or (keep_waits and node.control_inputs):
                waits = [new for old in node.control_inputs for new in stand_ins[old]]
                waits += waits_of(node) if waits_of else ()
                builder.waits = tuple(dict.fromkeys([*outer_waits, *waits]))
            builder.device = _within(node.device, device) if node.device else device
            builder.source = node.source or source
            operands = [values[name][slot] for name, slot in node.inputs]
            for name, _ in node.inputs:
                if last_readers[name] is node:
                    values.pop(name, None)
            size = len(builder.nodes)
            results = visit(builder, node, operands) if visit else None
            if results is None:
                results = copy_node(builder, node, operands)
            values[node.name] = results
            if node.name in awaited:
                stand_ins[node.name] = _stand_ins(builder, results, builder.nodes_since(size))
    return Spliced(
        [values[name][slot] for name, slot in graph.outputs],
        [new for old in graph.control_outputs for new in stand_ins[old]],
    )


def _within(device: str, outer: str) -> str:
    """A callee's device names are relative to its caller's."""
    return str(parse(device).fill(parse(outer))) if outer else device


def _stand_ins(builder: Builder, results: Sequence[Value], added: list[Node]) -> tuple[str, ...]:
    if added and added[0].kind == "NoOp":  # The visitor ended on a barrier.
        return (added[0].name,)
    names = [value.node.name for value in results]
    names += [node.name for node in added if node.stateful or not node.specs]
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
