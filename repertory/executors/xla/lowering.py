"""Traces a graph's kernels with `jax.numpy`.

XLA cannot raise, and it clamps a bad index. So the ops that check values have rules here, which
note whether the check held. If one did not, the interpreter runs the graph again for the error.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from repertory.executors.xla import namespace
from repertory.graph.control_flow import BRANCHINGS, branches_of
from repertory.graph.graph import Edge, Graph, Node
from repertory.graph.tensors import BOOL, NUMERIC, Array, TensorSpec
from repertory.kernels.division import Division
from repertory.kernels.layout import along, read_axis
from repertory.mailbox.breathing import breathe

Rule = TypeVar("Rule", bound=Callable[..., Any])
_RULES: dict[str, Callable[..., Any]] = {}


class Lowering:
    """One trace. `weights` stands in for the large constants, which arrive as arguments."""

    def __init__(self, weights: Mapping[Any, Array]) -> None:
        self.weights = weights
        self.is_valid: Any = True

    def require(self, condition: Array) -> None:
        self.is_valid = self.is_valid & jnp.all(condition)

    def position(self, index: Array, size: int, *, wraps: bool = False) -> Array:
        index = index.astype(np.int64)
        index = jnp.where(index < 0, index + size, index) if wraps else index
        self.require((index >= 0) & (index < size))
        return index

    def graph(self, graph: Graph, args: Sequence[Array]) -> list[Array]:
        values = {Edge(node.name): arg for node, arg in zip(graph.arguments, args, strict=True)}
        for node in graph.body:
            inputs = [values[edge] for edge in node.inputs]
            values.update(zip(node.outputs, self.node(node, graph, inputs), strict=True))
        return [values[edge] for edge in graph.outputs]

    def node(self, node: Node, graph: Graph, inputs: list[Array]) -> list[Array]:
        breathe()
        op = node.op
        if node.kind == "Const":
            weight = self.weights.get(op)
            return [jnp.asarray(node.attrs["value"]) if weight is None else weight]
        for position in op.static_positions():
            inputs[position] = graph.by_name[node.inputs[position].node].attrs["value"]
        if (rule := _rule_for(node)) is not None:
            results = rule(self, op, *op.group(inputs))
        else:
            results = op.kernel(namespace, *op.group(inputs))
        outputs = [jnp.asarray(result) for result in op.flatten(results)]
        for output, spec in zip(outputs, node.specs, strict=True):
            if (output.dtype, output.shape) != (spec.dtype, spec.shape):
                raise TypeError(f"{node} gave {output!r}")
        return [lax.convert_element_type(output, output.dtype) for output in outputs]  # Not weak.


def is_plain(spec: TensorSpec) -> bool:
    return spec.is_static and (spec.dtype in NUMERIC or spec.dtype == BOOL)


def placeholders(specs: Sequence[TensorSpec], sharding: Any = None) -> list[Any]:
    return [jax.ShapeDtypeStruct(spec.shape, spec.dtype, sharding=sharding) for spec in specs]


def can_lower(node: Node, graph: Graph) -> bool:
    """A kernel that fails on these shapes, or needs to see values, stays with NumPy."""
    op, specs = node.op, [graph.spec(edge) for edge in node.inputs]
    if not all(map(is_plain, [*specs, *node.specs])) or op.data_dependent:
        return False
    if node.kind == "Const":
        return True
    if node.kind in BRANCHINGS:
        branches = branches_of(op)
        if not branches or not all(map(can_lower_all, branches)):
            return False
    elif _rule_for(node) is None and (node.stateful or not op.portable):
        return False
    if any(graph.by_name[node.inputs[i].node].kind != "Const" for i in op.static_positions()):
        return False
    try:
        jax.eval_shape(lambda *args: Lowering({}).node(node, graph, [*args]), *placeholders(specs))
    except Exception:
        return False
    return True


def can_lower_all(graph: Graph) -> bool:
    return all(map(is_plain, graph.input_specs)) and all(can_lower(n, graph) for n in graph.body)


def _rule_for(node: Node) -> Callable[..., Any] | None:
    if isinstance(node.op, Division) and node.op.is_integer:
        return _integer_division
    if node.kind == "GatherV2" and node.attrs["batch_dims"]:
        return None
    return _RULES.get(node.kind)


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _integer_division(trace: Lowering, op: Division, x: Array, y: Array) -> Array:
    trace.require(y != 0)
    return op.divide(jnp, x, y)


@_rule("_Require")
def _require(trace: Lowering, op: Any, x: Array, condition: Array) -> Array:
    trace.require(condition)
    return x


@_rule("Assert")
def _assert(trace: Lowering, op: Any, condition: Array, data: list[Array]) -> tuple[()]:
    trace.require(condition & (condition.shape == ()))
    return ()


@_rule("_Index _Row")
def _index(trace: Lowering, op: Any, x: Array, index: Array) -> Array:
    axis, wraps = op.attrs.get("axis", 0), "axis" in op.attrs
    return x[along(axis, trace.position(index, x.shape[axis], wraps=wraps))]


@_rule("_IndexUpdate _SetRow")
def _update(trace: Lowering, op: Any, x: Array, index: Array, value: Array) -> Array:
    axis, wraps = op.attrs.get("axis", 0), "axis" in op.attrs
    return x.at[along(axis, trace.position(index, x.shape[axis], wraps=wraps))].set(value)


@_rule("_DynamicSlice")
def _slice(trace: Lowering, op: Any, x: Array, begin: Array) -> Array:
    trace.require((begin >= 0) & (begin <= np.subtract(x.shape, op.size)))
    return lax.dynamic_slice(x, begin, op.size)


@_rule("GatherV2")
def _gather(trace: Lowering, op: Any, params: Array, indices: Array, axis: Array) -> Array:
    position = read_axis(axis, params.ndim)
    return params[along(position, trace.position(indices, params.shape[position]))]


@_rule("GatherNd")
def _gather_nd(trace: Lowering, op: Any, params: Array, indices: Array) -> Array:
    columns = zip(jnp.moveaxis(indices, -1, 0), params.shape, strict=False)
    return params[tuple([trace.position(column, size) for column, size in columns])]


@_rule(" ".join(BRANCHINGS))
def _branch(trace: Lowering, op: Any, selector: Array, inputs: list[Array]) -> list[Array]:
    def run(branch: Graph) -> tuple[list[Array], Array]:
        inner = Lowering(trace.weights)
        return inner.graph(branch, inputs), jnp.asarray(inner.is_valid)

    branches = [functools.partial(run, branch) for branch in branches_of(op)]
    if "branches" in op.attrs:  # An index out of range takes the last.
        index = jnp.where(selector < 0, len(branches), selector)
    else:
        index = (selector == 0).astype(np.int32)
    results, is_valid = lax.switch(index, branches)
    trace.require(is_valid)
    return list(results)
