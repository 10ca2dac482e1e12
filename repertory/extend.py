"""What it takes to look at graphs, add an op, or write an executor."""

from __future__ import annotations

from typing import Any

from repertory.errors import InvalidArgumentError
from repertory.executors.interpreter import interpret
from repertory.graph import passes
from repertory.graph.builder import find_op
from repertory.graph.graph import Graph, Node
from repertory.graph.instantiate import instantiate
from repertory.graph.linking import Linker, link
from repertory.graph.op import Op
from repertory.graph.op import register as register_op
from repertory.graph.running import BuildContext, Program
from repertory.graph.tensors import FLOATING, INTEGER, NUMERIC, TensorSpec
from repertory.graph.value import Value, ops
from repertory.tracer import array
from repertory.tracer.function import TracedFunction
from repertory.tracer.function_object import FunctionObject

__all__ = [
    "FLOATING",
    "INTEGER",
    "NUMERIC",
    "BuildContext",
    "Graph",
    "Node",
    "Op",
    "Program",
    "TensorSpec",
    "Value",
    "graph_of",
    "instantiate",
    "interpret",
    "link",
    "op_function",
    "ops",
    "passes",
    "register_op",
]


def graph_of(function: FunctionObject, /, *args: Any, **kwargs: Any) -> Graph:
    """The graph behind a call with these example arguments, with its calls inlined.

    A model's signature needs no arguments, but gets their shapes if it is given some.
    """
    if not isinstance(function, FunctionObject):
        raise InvalidArgumentError(
            f"graph_of takes an rp.function or a model's signature, not {function!r:.80}"
        )
    tensors = None
    if args or kwargs or (concrete := function.only_concrete()) is None:
        concrete, tensors = function.resolve(args, kwargs)
    library = concrete.library
    graph = Linker(library).link(instantiate(library, concrete.ref), lower=False)
    if tensors is None:
        return graph
    pairs = zip(tensors, graph.input_specs, strict=True)
    return passes.narrow(graph, [TensorSpec(x.dtype, x.shape, spec.content) for x, spec in pairs])


def op_function(name: str, /, **attrs: Any) -> TracedFunction:
    """A registered op as a function of its inputs: to run, to call, or to use in traced code."""
    find_op(name).check_spelling(attrs)

    def apply(*inputs: Any) -> Any:
        return array.op(name, *inputs, **attrs)

    return TracedFunction(apply, name=name, traces_directly=True)
