"""Replacing a call with its callee's body."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from repertory.errors import Error
from repertory.graph.attrs import SYMBOLIC_GRADIENT, FunctionRef
from repertory.graph.builder import Builder
from repertory.graph.control_flow import has_dtypes
from repertory.graph.graph import Function, Graph, Node
from repertory.graph.library import FunctionLibrary
from repertory.graph.rewrite import rebuild, splice
from repertory.graph.value import Value

CALLS = frozenset({"_Call", "PartitionedCall", "StatefulPartitionedCall", SYMBOLIC_GRADIENT})


def callee_of(node: Node) -> Function | None:
    """The function that this node calls on its own device, if it is a call."""
    if node.kind == SYMBOLIC_GRADIENT:
        return FunctionRef(SYMBOLIC_GRADIENT, {"f": node.attrs["f"]})
    return node.attrs["f"] if node.kind in CALLS else None


def inlinable_body(builder: Builder, function: Function) -> Graph | None:
    """None if the callee forbids inlining or fails to instantiate. A Run reports such a failure."""
    if isinstance(function, FunctionRef):
        definition = builder.library.definition_behind(function)
        if definition and definition.attrs.get("_noinline"):
            return None
    try:
        return builder.graph_of(function)
    except Error:
        return None


def fits(node: Node, body: Graph) -> bool:
    """Whether a call node's dtypes are its callee's."""
    return has_dtypes(body, node.op.input_dtypes, node.op.output_dtypes)


def inline_calls(
    graph: Graph, library: FunctionLibrary, chosen: Callable[[Node], bool] = lambda node: True
) -> Graph:
    """Inline one level of the `chosen` calls, keeping every control dependency."""
    awaited = {name for node in graph.nodes for name in node.control_inputs}
    awaited.update(graph.control_outputs)

    def visit(builder: Builder, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        callee = callee_of(node)
        body = inlinable_body(builder, callee) if callee and chosen(node) else None
        if body is None or not fits(node, body):
            return None
        before = (builder.barrier(f"{node.name}/before", builder.waits),) if builder.waits else ()

        def entry_waits(inner: Node) -> tuple[str, ...]:
            is_free_call = inner.kind in CALLS and not inner.control_inputs
            return before if is_free_call or not inner.inputs else ()

        with builder.scope(prefix=f"{node.name}/", waits=before):
            arguments = [builder.add("Identity", value, name="input") for value in inputs]
            builder.waits = ()
            size = len(builder.nodes)
            outputs, must_run = splice(builder, body, arguments, waits_of=entry_waits)
            results = [builder.add("Identity", value, name="output") for value in outputs]
            builder.must_run += must_run
            if node.name in awaited:
                effects = [inner.name for inner in builder.nodes_since(size) if inner.stateful]
                builder.barrier("after", [*(y.node.name for y in results), *must_run, *effects])
        return results

    return rebuild(Builder(library, fold=False), graph, visit)
