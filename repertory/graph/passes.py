"""Optimiser passes. Each keeps a graph's signature, results and effects."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from repertory.graph.builder import Builder
from repertory.graph.graph import Edge, Graph, Node
from repertory.graph.inlining import inline_calls as inline_calls
from repertory.graph.library import FunctionLibrary
from repertory.graph.promotion import promote_variables
from repertory.graph.pruning import prune as prune
from repertory.graph.rewrite import rebuild
from repertory.graph.tensors import Array, TensorSpec
from repertory.graph.value import Value
from repertory.mailbox.breathing import breathe

MAX_ROUNDS = 10
_CONVERTERS = ("_ListToArray", "_ArrayToList")
_KEEP_THEIR_IDENTITY = ("Variable", "VariableV2", "_Recv")


def _merge(graph: Graph, stand_in: Callable[[Node], Sequence[Edge] | None]) -> Graph:
    """Drop each node for which `stand_in` gives earlier edges, and use those edges instead."""
    edges: dict[Edge, Edge] = {}
    names: dict[str, str] = {}
    kept = []
    for node in graph.nodes:
        breathe()
        name, op, inputs, specs, waits, *rest = node
        if names and (waits or not edges.keys().isdisjoint(inputs)):
            inputs = tuple([edges.get(edge, edge) for edge in inputs])
            waits = waits and tuple(dict.fromkeys([names.get(wait, wait) for wait in waits]))
            node = Node._make((name, op, inputs, specs, waits, *rest))
        if replacement := stand_in(node):
            edges.update(zip(node.outputs, replacement, strict=True))
            names[name] = replacement[0].node
        else:
            kept.append(node)
    return Graph(
        graph.name,
        tuple(kept),
        tuple(edges.get(edge, edge) for edge in graph.outputs),
        tuple(dict.fromkeys(names.get(name, name) for name in graph.control_outputs)),
    )


def remove_identities(graph: Graph) -> Graph:
    used = {edge.node for edge in graph.outputs} | set(graph.control_outputs)
    for node in graph.nodes:
        used.update(node.control_inputs, [edge.node for edge in node.inputs])

    def producer(node: Node) -> Sequence[Edge] | None:
        if node.kind != "Identity" or node.control_inputs or node.name not in used:
            return None
        is_special = graph.by_name[node.inputs[0].node].kind in _KEEP_THEIR_IDENTITY
        return None if is_special else node.inputs

    return _merge(graph, producer)


def eliminate_common_subexpressions(graph: Graph) -> Graph:
    seen: dict[Hashable, Node] = {}

    def twin(node: Node) -> Sequence[Edge] | None:
        op = node.op
        if node.stateful or op.definition.name in ("_Arg", "Placeholder"):
            return None
        inputs = tuple(sorted(node.inputs)) if op.commutative else node.inputs
        waits = node.control_inputs and frozenset(node.control_inputs)
        first = seen.setdefault((op.fingerprint, inputs, waits, node.device), node)
        return None if first is node else first.outputs

    return _merge(graph, twin)


def remove_list_array_converters(graph: Graph) -> Graph:
    """Replace each converter with one Identity a tensor. Its control edges go through NoOps."""
    awaited = {name for node in graph.nodes for name in node.control_inputs}

    def visit(builder: Builder, node: Node, inputs: list[Value]) -> list[Value] | None:
        if node.kind not in _CONVERTERS:
            return None
        if builder.waits:
            builder.waits = (builder.barrier(f"{node.name}/before", builder.waits),)
        copies = [builder.add("Identity", value, name=f"{node.name}/item") for value in inputs]
        if node.name in awaited:
            builder.barrier(f"{node.name}/after", [value.node.name for value in copies])
        return copies

    return rebuild(Builder(fold=False), graph, visit)


def fold_constants(graph: Graph) -> Graph:
    """Evaluate what depends on constants alone, and apply each op's own simplifications."""
    return prune(rebuild(Builder(), graph))


def tidy(graph: Graph) -> Graph:
    return prune(eliminate_common_subexpressions(graph))


def narrow(
    graph: Graph,
    specs: Sequence[TensorSpec],
    constants: Sequence[Array | None] | None = None,
    *,
    lower: bool = False,
) -> Graph:
    """Narrow a graph to arguments of these shapes and, where given, values."""
    narrowed = rebuild(Builder(lower=lower), graph, specs=specs, constants=constants)
    return tidy(narrowed)


def specialize(
    graph: Graph,
    specs: Sequence[TensorSpec],
    constants: Sequence[Array | None] | None = None,
    *,
    lower: bool = False,
) -> Graph:
    """As `narrow`. With `lower`, which is for a graph about to be compiled, variables move too."""
    narrowed = narrow(graph, specs, constants, lower=lower)
    promoted = promote_variables(narrowed) if lower else narrowed
    return narrowed if promoted is narrowed else tidy(promoted)


def optimize(graph: Graph, library: FunctionLibrary, *, inline: bool = True) -> Graph:
    """Repeat every pass until nothing changes. Control edges are kept."""
    graph = prune(graph)
    for _ in range(MAX_ROUNDS):
        before = [(node.name, node.inputs) for node in graph.nodes]
        graph = remove_list_array_converters(graph)
        if inline:
            graph = remove_identities(prune(graph))
        graph = eliminate_common_subexpressions(fold_constants(graph))
        if inline:
            graph = inline_calls(graph, library)
        if before == [(node.name, node.inputs) for node in graph.nodes]:
            break
    return graph
