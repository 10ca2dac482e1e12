"""Graphs from Python functions of values."""

import repertory.kernels  # noqa: F401 (registers the ops)
from repertory.graph.builder import Builder
from repertory.graph.library import FunctionLibrary
from repertory.graph.linking import link
from repertory.graph.passes import specialize
from repertory.graph.tensors import TensorSpec, spec_of


def graph_of(function, *args):
    """Only the dtypes of `args` count. The function gives a value, or a sequence of them."""
    builder = Builder(ordered=True)
    results = function(*(builder.argument("x", TensorSpec(arg.dtype)) for arg in args))
    return builder.finish(
        function.__name__, results if isinstance(results, list | tuple) else [results]
    )


def narrowed(graph, *args):
    return specialize(link(graph, FunctionLibrary()), list(map(spec_of, args)), lower=True)


def kinds(graph):
    return [node.kind for node in graph.walk() if node.kind not in ("_Arg", "Const")]


def repeat(count, step, *state):
    """Apply `step(index, *state)` for each index below `count`, which is an int32 value."""

    def cond(index, limit, *state):
        return index.builder.add("Less", index, limit)

    def body(index, limit, *state):
        return [index + 1, limit, *step(index, *state)]

    builder = count.builder
    inputs = [builder.constant(0, count.dtype), count, *state]
    graphs = {"cond": graph_of(cond, *inputs), "body": graph_of(body, *inputs)}
    return builder.add("While", inputs, **graphs)[2:]
