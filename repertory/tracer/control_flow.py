"""Branches and loops that depend on traced values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from repertory.graph import trees
from repertory.graph.builder import find_op
from repertory.graph.graph import Edge
from repertory.graph.tensors import BOOL, TensorSpec
from repertory.graph.value import Value, ops
from repertory.tracer.array import (
    TracedArray,
    cast,
    is_numeric,
    is_traced,
    is_weak,
    stand_in,
    traced,
    unwrap,
)
from repertory.tracer.subgraphs import Subgraph, rearranged, trace_subgraph
from repertory.tracer.trace import active_trace, current_trace, refuse
from repertory.tracer.user_code import user_line
from repertory.tracer.widening import widened

_WEAK_SAMPLES = {"b": False, "i": 0, "f": 0.0, "c": 0j}


def cond(pred: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *args: Any) -> Any:
    """`if_true(*args) if pred else if_false(*args)`, where `pred` may be traced.

    Only the branch taken runs. Both have to return the same structure, shapes and dtypes. The
    results are new arrays.
    """
    return _branch("If", pred, if_true, if_false, args)


def short_cut(is_quicker: Any, quick: Callable[[], Any], usual: Callable[[], Any]) -> Any:
    """A `cond` whose branches give the same results, so that a batcher may follow just one."""
    return _branch("_ShortCutIf", is_quicker, quick, usual, ())


def _branch(
    op_name: str, pred: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], args: Any
) -> Any:
    if not is_traced(pred) or pred.as_value().constant is not None:
        branch = if_true if pred else if_false
        return copied((branch if current_trace() is None else widened(branch))(*args))
    selector = _as_condition(pred, "the condition of rp.cond")
    first = trace_subgraph("if_true", lambda: widened(if_true)(*args))
    second = trace_subgraph(
        "if_false", lambda: trees.reorder_like(widened(if_false)(*args), first.structure)
    )
    specs, models = _join_branches(first, second)
    inputs, positions = _union(first.inputs, second.inputs)

    def converted(arguments: list[Value], outputs: list[Value]) -> list[Value]:
        pairs = zip(outputs, specs, strict=True)
        return [x if x.dtype == spec.dtype else ops.Cast(x, DstT=spec.dtype) for x, spec in pairs]

    then_branch, else_branch = (
        rearranged(branch.graph, [value.spec for value in inputs], own, converted)
        for branch, own in zip((first, second), positions, strict=True)
    )
    outputs = add_with_specs(
        op_name,
        [selector.as_value(), *inputs],
        specs,
        Tcond=BOOL,
        Tin=tuple(value.dtype for value in inputs),
        Tout=tuple(spec.dtype for spec in specs),
        then_branch=then_branch,
        else_branch=else_branch,
    )
    return first._replace(leaves=models).result(outputs)


def while_loop(cond: Callable[[Any], Any], body: Callable[[Any], Any], state: Any) -> Any:
    """`while cond(state): state = body(state)`, where the condition may be traced.

    `state` is an array or a tree of arrays and numbers. `body` has to keep its structure, shapes
    and dtypes. It gets its own copy of the state, and may write to it.
    """
    if current_trace() is None:
        structure = trees.flatten(state)[1]
        while cond(state):
            state = trees.reorder_like(body(copied(state)), structure)
        return copied(state)
    leaves, structure = trees.flatten(state)
    moving = [position for position, leaf in enumerate(leaves) if is_numeric(leaf)]

    def as_state(arrays: Sequence[Any]) -> Any:
        replaced = dict(zip(moving, arrays, strict=True))
        return trees.unflatten(structure, [replaced.get(i, leaf) for i, leaf in enumerate(leaves)])

    def step(*arrays: Any) -> list[Any]:
        returned = trees.reorder_like(widened(body)(as_state(arrays)), structure)
        new_leaves, new_structure = trees.flatten(returned)
        if new_structure != structure or not all(map(_is_like, leaves, new_leaves)):
            raise refuse(
                f"the body of rp.while_loop has to return what it is given, with new numbers: it "
                f"was given {state!r:.200} and returned {returned!r:.200}"
            )
        return [new_leaves[position] for position in moving]

    def test(*arrays: Any) -> TracedArray:
        return _as_condition(widened(cond)(as_state(arrays)), "the condition of rp.while_loop")

    names = [f"state{path.text}" for path in trees.paths(structure)]
    operands = [leaves[position] for position in moving]
    operands, stepped = _settle(step, operands, [names[position] for position in moving])
    outputs = _add_loop(trace_subgraph("loop_condition", test, operands), stepped, len(operands))
    return as_state([stand_in(*pair) for pair in zip(outputs, operands, strict=True)])


def copied(tree: Any) -> Any:
    return trees.map_leaves(
        lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, tree
    )


def _is_like(old: Any, new: Any) -> bool:
    return is_numeric(new) if is_numeric(old) else type(old) is type(new) and old == new


def _as_condition(value: Any, what: str) -> TracedArray:
    array = traced(value)
    if array.size != 1:
        raise refuse(
            f"{what} has shape {array.shape}, not one element. Use .any() or .all(), or np.where "
            "to choose element by element"
        )
    return cast(np.reshape(array, ()), BOOL)


def _adopts(leaf: Any, spec: TensorSpec, other: TensorSpec) -> bool:
    """Whether `leaf` is a Python number that would take the other's dtype in arithmetic."""
    return (
        is_weak(leaf) and np.result_type(_WEAK_SAMPLES[spec.dtype.kind], other.dtype) == other.dtype
    )


def _join_branches(first: Subgraph, second: Subgraph) -> tuple[list[TensorSpec], list[Any]]:
    """Each result's spec, and the leaf that says what sort of thing it is."""
    if first.results.form != second.results.form:
        returned = [branch.results.rebuild(branch.leaves) for branch in (first, second)]
        raise refuse(
            f"the branches of rp.cond have to return the same structure, not {returned[0]!r:.200} "
            f"and {returned[1]!r:.200}"
        )
    specs, models = [], []
    for position, path in enumerate(first.results.paths):
        leaf, other_leaf = first.leaves[position], second.leaves[position]
        spec, other = first.graph.output_specs[position], second.graph.output_specs[position]
        if _adopts(leaf, spec, other):
            leaf, spec = other_leaf, spec._replace(dtype=other.dtype)
        elif _adopts(other_leaf, other, spec):
            other = other._replace(dtype=spec.dtype)
        if spec != other:
            raise refuse(
                f"the branches of rp.cond have to return the same shapes and dtypes, but {path} "
                f"is {spec} in one and {other} in the other. Use .astype() or np.broadcast_to"
            )
        specs.append(spec)
        models.append(leaf)
    return specs, models


def _settle(
    step: Callable[..., Any], operands: list[Any], names: Sequence[str]
) -> tuple[list[Any], Subgraph]:
    """Trace the body until each Python number in the state has the dtype that the body gives it."""
    while True:
        stepped = trace_subgraph("loop_body", step, operands, are_writable=True)
        settled = list(operands)
        for position, new in enumerate(stepped.graph.output_specs):
            operand, old = operands[position], stepped.inputs[position].spec
            stays_weak = is_weak(stepped.leaves[position])
            if _adopts(operand, old, new) and not (stays_weak and old == new):
                value = np.broadcast_to(cast(operand, new.dtype), new.shape or ())  # type: ignore[arg-type]
                settled[position] = stand_in(unwrap(value), stepped.leaves[position])
            elif old != new and not (_adopts(stepped.leaves[position], new, old) and not old.shape):
                raise refuse(
                    f"the body of rp.while_loop has to keep shapes and dtypes, but it makes "
                    f"{names[position]} {new} from {old}. Start from {new}, or use .astype()"
                )
        if all(a is b for a, b in zip(settled, operands, strict=True)):
            return operands, stepped
        operands = settled


def _add_loop(test: Subgraph, stepped: Subgraph, count: int) -> list[Value]:
    """What either graph captures goes round the loop unchanged, after the state."""
    captured, positions = _union(test.inputs[count:], stepped.inputs[count:])
    inputs = stepped.inputs[:count] + captured
    specs = [value.spec for value in inputs]
    test_positions, body_positions = (
        [*range(count), *(count + position for position in own)] for own in positions
    )

    def next_state(arguments: list[Value], outputs: list[Value]) -> list[Value]:
        pairs = zip(outputs, specs, strict=False)
        state = [x if x.dtype == spec.dtype else ops.Cast(x, DstT=spec.dtype) for x, spec in pairs]
        return state + arguments[count:]

    outputs = add_with_specs(
        "While",
        inputs,
        specs,
        T=tuple(spec.dtype for spec in specs),
        cond=rearranged(test.graph, specs, test_positions, lambda arguments, outputs: outputs),
        body=rearranged(stepped.graph, specs, body_positions, next_state),
    )
    return outputs[:count]


def _union(*groups: Sequence[Value]) -> tuple[list[Value], list[list[int]]]:
    """The distinct values, and where each group's are among them."""
    values = {value.edge: value for group in groups for value in group}
    places: dict[Edge, int] = {edge: position for position, edge in enumerate(values)}
    return list(values.values()), [[places[value.edge] for value in group] for group in groups]


def add_with_specs(
    op_name: str, inputs: Sequence[Value], specs: Sequence[TensorSpec], **attrs: Any
) -> list[Value]:
    """Add a node that holds graphs, whose results are already known."""
    builder = active_trace().builder
    with builder.scope(fold=False, source=user_line()):
        return builder.apply(find_op(op_name).bind(attrs), inputs, specs=tuple(specs))
