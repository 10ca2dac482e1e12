"""Whole loops and branches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from repertory.executors.native.plan import Plan, UnsupportedError, rule
from repertory.executors.native.steps import Branch, Compound, Loop, Move
from repertory.executors.native.views import Buffer, View
from repertory.executors.trip_counts import bound_from
from repertory.graph.graph import Graph, Node
from repertory.graph.tensors import BOOL, INT32
from repertory.kernels.control_flow import invariants


def _call(plan: Plan, graph: Any, inputs: Sequence[View]) -> list[View]:
    if not isinstance(graph, Graph) or _kinds(inputs) != [s[:2] for s in graph.input_specs]:
        raise UnsupportedError
    return plan.lower_graph(graph, inputs)


def _kinds(views: Sequence[View]) -> list[Any]:
    return [(view.dtype, view.shape) for view in views]


def _truth(plan: Plan, tests: Sequence[View]) -> View:
    if len(tests) != 1 or tests[0].shape:
        raise UnsupportedError
    return plan.compute("Cast", tests[0], dtype=BOOL)


def _assign(plan: Plan, targets: Sequence[View], values: Sequence[View]) -> None:
    """All at once, as a value may be another of the targets."""
    if _kinds(targets) != _kinds(values):
        raise UnsupportedError
    overwritten = {target.buffer for target in targets}
    sources = [
        plan.buffer_of(plan.copy_of(value) if value.buffer in overwritten else value)
        for value in values
    ]
    for source, target in zip(sources, targets, strict=True):
        plan.add(Move(source, target.buffer))


@rule("While StatelessWhile", only_moves=True)
def _while(plan: Plan, node: Node, initial: list[View]) -> list[View]:
    if not isinstance(body := node.attrs["body"], Graph) or len(body.outputs) != len(initial):
        raise UnsupportedError
    fixed = invariants(body)
    changing = [position for position in range(len(initial)) if position not in fixed]
    state = [x if position in fixed else plan.copy_of(x) for position, x in enumerate(initial)]
    with plan.block() as testing:
        test = _truth(plan, _call(plan, node.attrs["cond"], state))
    with plan.block() as working:
        results = _call(plan, body, state)
        _assign(plan, [state[i] for i in changing], [results[i] for i in changing])
    variables = [state[position].buffer for position in changing]
    _hoist(plan, working, set(variables))
    loop = Loop(test.buffer, [testing, working], variables)
    loop.trips = bound_from(node, [None if x.shape else x.known() for x in initial])
    plan.add(loop)
    return state


def _hoist(plan: Plan, block: list[Any], varying: set[Buffer]) -> None:
    """Move work that is the same on every trip, such as packing weights, in front of the loop."""
    writers = Counter(buffer for item in block for buffer in set(item.writes()))
    items, block[:] = list(block), []
    for item in items:
        is_sole_writer = all(writers[buffer] == 1 for buffer in item.writes())
        is_pure = is_sole_writer and not item.may_fail and not isinstance(item, Compound)
        if is_pure and varying.isdisjoint(item.buffers()):
            plan.add(item)
        else:
            block.append(item)
            varying.update(item.writes())


@rule("If StatelessIf _ShortCutIf Case StatelessCase", only_moves=True)
def _branch(plan: Plan, node: Node, selector: View, inputs: list[View]) -> list[View]:
    op: Any = node.op
    if selector.shape:
        raise UnsupportedError
    if node.kind.endswith("If"):
        selector = plan.compute("LogicalNot", _truth(plan, [selector]))
    choice = plan.compute("Cast", selector, dtype=INT32)
    results, blocks = [plan.new_like(spec) for spec in node.specs], []
    for graph in op.options:
        with plan.block() as block:
            _assign(plan, results, _call(plan, graph, inputs))
        blocks.append(block)
    plan.add(Branch(choice.buffer, blocks, [result.buffer for result in results]))
    return results


@rule("Assert")
def _assert(plan: Plan, node: Node, condition: View, *data: Any) -> tuple[()]:
    plan.compute("require", _truth(plan, [condition]))
    return ()


@rule("_Require", only_moves=True)
def _require(plan: Plan, node: Node, x: View, condition: View) -> View:
    plan.compute("require", condition)
    return x


@rule("CheckNumerics CheckNumericsV2")
def _check_numerics(plan: Plan, node: Node, x: View) -> View:
    plan.compute("require", plan.compute("IsFinite", x, dtype=BOOL))
    return x
