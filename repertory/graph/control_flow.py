"""How passes read and rewrite the nodes that hold branches and loop bodies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from repertory.errors import InvalidArgumentError
from repertory.graph.graph import Function, Graph, Node
from repertory.graph.op import Op
from repertory.graph.tensors import DType

MAX_NESTING = 32
LOOPS = frozenset({"While", "StatelessWhile"})
BRANCHINGS = frozenset({"If", "StatelessIf", "_ShortCutIf", "Case", "StatelessCase"})


def check_nesting(op: Op) -> None:
    """Passes recurse into the graphs that a node holds, so their depth has a limit."""
    for function in op.functions:
        if isinstance(function, Graph) and function.depth >= MAX_NESTING:
            raise InvalidArgumentError(
                f"Branches and loops are nested more than {MAX_NESTING} deep at {function.name!r}; "
                "join conditions with logical operators, or put them one after another"
            )


def has_dtypes(function: Function, inputs: Sequence[DType], outputs: Sequence[DType]) -> bool:
    """Whether `function` is a graph that takes and returns just these dtypes."""
    return (
        isinstance(function, Graph)
        and function.input_dtypes == tuple(inputs)
        and function.output_dtypes == tuple(outputs)
    )


def loop_of(op: Op) -> tuple[Graph, Graph] | None:
    """The condition and the body, if this is a loop that holds graphs of the right dtypes."""
    if op.definition.name not in LOOPS:
        return None
    cond, body, dtypes = op.attrs["cond"], op.attrs["body"], op.input_dtypes
    if isinstance(cond, Graph) and cond.input_dtypes == dtypes and has_dtypes(body, dtypes, dtypes):
        return cond, body
    return None


def branches_of(op: Op) -> tuple[Graph, ...]:
    """The branches, if this is an If or a Case that holds graphs of the right dtypes."""
    if op.definition.name not in BRANCHINGS:
        return ()
    attrs = op.attrs
    branches: tuple[Graph, ...] = (
        attrs["branches"] if "branches" in attrs else (attrs["then_branch"], attrs["else_branch"])
    )
    fit = all(has_dtypes(branch, op.input_dtypes[1:], op.output_dtypes) for branch in branches)
    return branches if fit else ()


def with_loop(op: Op, cond: Graph, body: Graph) -> Op:
    return op.definition.bind({"cond": cond, "body": body, "T": body.input_dtypes})


def with_branches(op: Op, branches: Sequence[Graph]) -> Op:
    attrs: dict[str, Any] = {"Tin": branches[0].input_dtypes, "Tout": branches[0].output_dtypes}
    if "branches" in op.attrs:
        attrs["branches"] = tuple(branches)
    else:
        attrs["then_branch"], attrs["else_branch"] = branches
    return op.definition.bind({**op.attrs, **attrs})


def holds_control_flow(node: Node) -> bool:
    return bool(node.op.functions) and bool(loop_of(node.op) or branches_of(node.op))


def invariants(body: Graph) -> set[int]:
    """The positions of the loop variables that the body passes on unchanged."""
    pairs = zip(body.arguments, body.outputs, strict=True)
    return {position for position, (node, edge) in enumerate(pairs) if edge.node == node.name}
