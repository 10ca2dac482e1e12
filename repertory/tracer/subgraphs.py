"""Traces a callable into a graph of its own, inside another trace."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from repertory.graph import trees
from repertory.graph.builder import Builder
from repertory.graph.graph import Graph
from repertory.graph.passes import prune
from repertory.graph.rewrite import splice
from repertory.graph.tensors import TensorSpec
from repertory.graph.value import Value
from repertory.tracer.array import TracedArray, read_only, stand_in, unwrap
from repertory.tracer.results import Results
from repertory.tracer.trace import Trace, active_trace, recording
from repertory.tracer.widening import widened

READ_ONLY_OPERAND = "arguments are never written to. Write to a .copy(), or use x = x + y"


class Subgraph(NamedTuple):
    graph: Graph
    """It takes the operands, then the values that it uses from the enclosing trace."""
    inputs: list[Value]
    """The enclosing trace's value for each of those."""
    leaves: list[Any]
    """What each of its outputs was returned as. They serve only to say what sort of thing it is."""
    results: Results

    @property
    def structure(self) -> trees.Structure:
        return self.results.structure

    def result(self, values: Sequence[Value]) -> Any:
        """What the callable returned, made of these values of the enclosing trace."""
        pairs = zip(values, self.leaves, strict=True)
        return self.results.rebuild([stand_in(value, leaf) for value, leaf in pairs])


@contextlib.contextmanager
def nested_trace() -> Iterator[Trace]:
    outer = active_trace()
    with contextlib.closing(Trace(outer.attempt, outer)) as trace, recording(trace):
        yield trace


def trace_subgraph(
    name: str,
    function: Callable[..., Any],
    operands: Sequence[Any] = (),
    *,
    are_writable: bool = False,
    placement: str = "",
) -> Subgraph:
    """Call `function` with a stand-in for each operand: an array, a number or a traced array."""
    inputs = [unwrap(operand) for operand in operands]
    with nested_trace() as trace:
        trace.placement = placement or trace.placement
        stand_ins: list[TracedArray] = [
            stand_in(trace.builder.argument("operand", value.spec), operand)
            for value, operand in zip(inputs, operands, strict=True)
        ]
        for array in () if are_writable else stand_ins:
            read_only(array, READ_ONLY_OPERAND)
        returned = widened(function)(*stand_ins)
        results = Results(returned)
        graph = prune(trace.builder.finish(name, results.values_of(returned)))
    inputs += trace.captured.values()
    return Subgraph(graph, inputs, results.leaves_of(returned), results)


def rearranged(
    graph: Graph,
    specs: Sequence[TensorSpec],
    positions: Sequence[int],
    finish: Callable[[list[Value], list[Value]], Sequence[Value]],
) -> Graph:
    """The same graph under another signature.

    It takes `specs`, and `positions` says which of those are the old arguments. `finish` gives its
    outputs, from the new arguments and the old outputs.
    """
    builder = Builder(active_trace().attempt.library, fold=False)
    arguments = [builder.argument("operand", spec) for spec in specs]
    outputs, must_run = splice(builder, graph, [arguments[position] for position in positions])
    return builder.finish(graph.name, finish(arguments, outputs), must_run)
