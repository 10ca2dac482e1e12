"""Gradients of NumPy code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph import trees
from repertory.graph.activity import ACTIVE, THROUGH_INTEGER, THROUGH_VARIABLE
from repertory.graph.backprop import Backprop
from repertory.graph.builder import Builder
from repertory.graph.graph import Edge, Graph
from repertory.graph.pruning import prune
from repertory.graph.pullbacks import or_zeros, placed, shaped_like
from repertory.graph.tensors import FLOATING, INEXACT
from repertory.graph.value import Value, ops
from repertory.kernels.tapes import NoGradient
from repertory.tracer.array import TracedArray, is_numeric, stand_in, unwrap, wrap
from repertory.tracer.function import TracedFunction, name_of
from repertory.tracer.subgraphs import Subgraph, trace_subgraph
from repertory.tracer.trace import active_trace, refuse
from repertory.tracer.user_code import user_line
from repertory.tracer.variable import Variable
from repertory.tracer.widening import widened

_CUT_IT = "If that is meant to count as a constant, say so with rp.stop_gradient"


def grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> TracedFunction:
    """A function that gives the gradient of `f`, which returns a real scalar.

    The gradient has the structure of the argument in position `argnums`, which may be nested
    tuples, lists and dicts of floating-point arrays. Several positions give a tuple of gradients.
    With `has_aux`, `f` returns `(scalar, anything)`, and this gives `(gradient, anything)`.
    """

    def pick(result: Any, gradients: Any) -> Any:
        return (gradients, result[1]) if has_aux else gradients

    return _transformed(f, argnums, has_aux, "grad", pick)


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> TracedFunction:
    """Like `grad`, but the function gives `(f(*args), gradient)`."""
    return _transformed(f, argnums, has_aux, "value_and_grad", lambda *both: both)


def stop_gradient(tree: Any) -> Any:
    """The same values, as new arrays that gradients treat as constants."""

    def stopped(leaf: Any) -> Any:
        if type(leaf) is TracedArray:
            return stand_in(ops.StopGradient(unwrap(leaf)), leaf)
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return trees.map_leaves(stopped, tree)


def _transformed(
    f: Callable[..., Any], argnums: Any, has_aux: bool, title: str, pick: Callable[[Any, Any], Any]
) -> TracedFunction:
    if not callable(f):
        raise InvalidArgumentError(f"rp.{title} takes a function, not {f!r:.80}")
    is_single = not isinstance(argnums, tuple | list | range)
    positions = (argnums,) if is_single else tuple(argnums)
    if not positions or any(type(position) is not int for position in positions):
        raise InvalidArgumentError(f"argnums must be an int or a tuple of ints, not {argnums!r}")
    name = name_of(f)

    @functools.wraps(f, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        result, gradients = _differentiate(f, name, positions, has_aux, args, kwargs)
        return pick(result, gradients[0] if is_single else gradients)

    return TracedFunction(differentiated, name=f"{title}_{name}", traces_directly=True)


def _differentiate(
    f: Callable[..., Any],
    name: str,
    argnums: Sequence[int],
    has_aux: bool,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> tuple[Any, tuple[Any, ...]]:
    positions = _positions(name, argnums, len(args))
    leaves, structure = trees.flatten(tuple(args[position] for position in positions))
    labels = [
        f"argument {position}{path.text}"
        for position in positions
        for path in trees.paths(trees.flatten(args[position])[1])
    ]
    pairs = zip(leaves, labels, strict=True)
    variables = {leaf.cell.key: label for leaf, label in pairs if isinstance(leaf, Variable)}
    leaves = [leaf.read() if isinstance(leaf, Variable) else leaf for leaf in leaves]
    present = [index for index, leaf in enumerate(leaves) if leaf is not None]
    for index in present:
        _check_argument(name, labels[index], leaves[index])

    def with_leaves(new: Sequence[Any]) -> Any:
        by_index = dict(zip(present, new, strict=True))
        return trees.unflatten(structure, [by_index.get(index) for index in range(len(leaves))])

    def call(*stand_ins: Any) -> Any:
        active_trace().is_differentiated = True
        replaced = dict(zip(positions, with_leaves(stand_ins), strict=True))
        result = widened(f)(*(replaced.get(i, arg) for i, arg in enumerate(args)), **kwargs)
        _check_result(name, result, has_aux)
        return result

    traced = trace_subgraph(name, call, [leaves[index] for index in present])
    _check_variables(traced.graph, variables)
    outputs = _add_gradient(traced, [labels[index] for index in present])
    count = len(traced.graph.outputs)
    return traced.result(outputs[:count]), with_leaves([wrap(dx) for dx in outputs[count:]])


def _positions(name: str, argnums: Sequence[int], count: int) -> list[int]:
    for position in argnums:
        if not -count <= position < count:
            raise refuse(
                f"the gradient of {name} is by argument {position}, but the call has {count} "
                "positional arguments. Pass that argument by position, or change argnums"
            )
    positions = [position % count for position in argnums]
    if len(set(positions)) < len(positions):
        raise refuse(f"argnums {tuple(argnums)} names an argument of {name} twice")
    return positions


def _check_argument(name: str, label: str, leaf: Any) -> None:
    dtype = unwrap(leaf).dtype if is_numeric(leaf) else None
    if dtype not in INEXACT:
        found = f"a {type(leaf).__name__}" if dtype is None else dtype
        raise refuse(
            f"the gradient of {name} needs floating-point arguments, but {label} is {found}. "
            "Convert it, as with 2.0 or .astype(float), or leave it out of argnums"
        )


def _check_variables(graph: Graph, labels: Mapping[str, str]) -> None:
    """The gradient would leave out whatever comes from such a read."""
    for node in graph.walk() if labels else ():
        if node.kind == "VarHandleOp" and (label := labels.get(node.attrs["shared_name"])):
            raise refuse(
                f"{label} is a Variable that {graph.name} also uses directly, at {node.source}, "
                f"and gradients do not pass through variables. Use the array that {graph.name} is "
                "given in its place, and assign outside it"
            )


def _check_result(name: str, result: Any, has_aux: bool) -> None:
    is_pair = type(result) in (tuple, list) and len(result) == 2
    if has_aux and not is_pair:
        raise refuse(f"with has_aux, {name} has to return (scalar, anything), not {result!r:.200}")
    hint = ", or pass has_aux=True to get the second result too" if is_pair and not has_aux else ""
    result = result[0] if has_aux else result
    spec = unwrap(result).spec if is_numeric(result) else None
    if spec is None or spec.shape != () or spec.dtype not in FLOATING:
        raise refuse(
            f"a gradient needs {name} to return one real floating-point scalar, not "
            f"{spec or 'a ' + type(result).__name__}. Reduce it, as with .sum() or .mean(){hint}"
        )


def _add_gradient(traced: Subgraph, labels: Sequence[str]) -> list[Value]:
    """Add the function and its backward pass to the trace. Gives its outputs, then gradients."""
    builder, wrt = active_trace().builder, range(len(labels))
    backprop = Backprop(builder.library, INEXACT)
    forward = traced.graph
    if any(node.op.functions for node in forward.nodes):
        forward = backprop.link(forward)
    _check_paths(backprop, forward, labels)
    size = len(builder.nodes)
    with builder.scope(strict=False, source=user_line()):
        outputs, pullback = backprop.record(builder, forward, traced.inputs, wrt, [0])
        seeds = placed([builder.constant(1, outputs[0].dtype)], [0], len(outputs))
        outputs += or_zeros(pullback(seeds), traced.inputs, wrt)
        specs = [*traced.graph.output_specs, *(traced.inputs[position].spec for position in wrt)]
        outputs = [shaped_like(output, spec) for output, spec in zip(outputs, specs, strict=True)]
    _check_rules(Graph(forward.name, tuple(builder.nodes_since(size)), ()), builder, outputs)
    return outputs


def _check_rules(added: Graph, builder: Builder, outputs: list[Value]) -> None:
    """Refuse a missing gradient now, unless nothing turns out to need it."""
    if any(isinstance(node.op, NoGradient) for node in added.walk()):
        for node in prune(builder.finish(added.name, outputs)).walk():
            if isinstance(node.op, NoGradient):
                where = f" (at {node.source})" if node.source else ""
                raise refuse(f"{node.op.message}{where}. {_CUT_IT}", type(node.op.error))


def _check_paths(backprop: Backprop, graph: Graph, labels: Sequence[str]) -> None:
    """Refuse the dependences that would otherwise pass for a gradient of zero."""

    def ways(wrt: Sequence[int]) -> int:
        return backprop.activity.reach(graph, wrt).of(graph.outputs)[0]

    if ways(range(len(labels))) & THROUGH_VARIABLE:
        raise refuse(
            f"the result of {graph.name} depends on its arguments through a Variable that it "
            f"assigns and then reads, and gradients do not pass through variables. Use the value "
            f"itself. {_CUT_IT}"
        )
    needed = backprop.activity.needed(graph, [0])
    cut_off = [i for i in range(len(labels)) if Edge(graph.arguments[i].name) not in needed]
    if cut_off and ways(cut_off) & (ACTIVE | THROUGH_INTEGER) == THROUGH_INTEGER:
        label = next(labels[i] for i in cut_off if ways([i]) & THROUGH_INTEGER)
        raise refuse(
            f"the result of {graph.name} depends on {label} only through an integer, which has "
            f"no gradient. Keep the values floating-point. {_CUT_IT}"
        )
