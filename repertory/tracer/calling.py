"""Calls a library function from Python: as part of a trace, or else there and then."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from repertory.executors.evaluate import evaluate
from repertory.graph.function_def import referenced_names
from repertory.graph.graph import Graph
from repertory.graph.instantiate import instantiate
from repertory.graph.linking import Linker
from repertory.graph.value import Value
from repertory.tracer.array import TracedArray, unwrap
from repertory.tracer.function_object import ConcreteFunction
from repertory.tracer.trace import Trace, current_trace
from repertory.tracer.user_code import user_line
from repertory.tracer.variable import check_is_here


def call_concrete(concrete: ConcreteFunction, args: Sequence[Any]) -> Any:
    """`args` are flat, of the function's dtypes, and in a trace may be traced."""
    if (trace := current_trace()) is not None:
        values = inline(trace, concrete, [unwrap(arg) for arg in args])
        return concrete.pack([TracedArray(value) for value in values])
    for cell in concrete.variables:
        check_is_here(cell)
    return concrete.pack(evaluate(concrete.ref, args, concrete.library, cells=concrete.variables))


def inline(trace: Trace, concrete: ConcreteFunction, inputs: Sequence[Value]) -> list[Value]:
    """Add the function's body to the trace, so that its shapes are known."""
    library, builder = trace.attempt.library, trace.builder
    # Linked under its own library first, since two models may use the same function names.
    graph = instantiate(concrete.library, concrete.ref)
    graph = Linker(concrete.library).link(graph, lower=False)
    if uninlined := _names_called(graph):
        library.merge(concrete.library.reachable(uninlined))
    for cell, device in concrete.variables.items():
        trace.use_variable(cell, device)
    builder.source = user_line()
    with builder.scope(strict=False, prefix=f"{graph.name}/"):
        return Linker(library).inline(builder, graph, inputs)


def _names_called(graph: Graph) -> set[str]:
    return {name for node in graph.walk() for name in referenced_names(node.attrs.values())}
