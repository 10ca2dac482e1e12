"""Backpropagation through loops, branches, and calls that are not inlined.

Each becomes two nodes of its own kind. The first runs the forward half and saves residuals on
tapes. The second runs the backward half, which pops them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from repertory.graph.attrs import SYMBOLIC_GRADIENT, FunctionRef
from repertory.graph.builder import Builder
from repertory.graph.control_flow import branches_of, with_branches, with_loop
from repertory.graph.graph import Function, Graph, Node
from repertory.graph.halves import Halves, empty_tape, pop, pop_each, push
from repertory.graph.inlining import callee_of
from repertory.graph.library import FunctionLibrary
from repertory.graph.pullbacks import Recorded, or_zeros, placed, shaped_like
from repertory.graph.rewrite import splice
from repertory.graph.tensors import INT64, VARIANT, TensorSpec
from repertory.graph.value import Value, ops

_COUNTER = TensorSpec(INT64, ())


def _begin(outer: Builder, *groups: Sequence[TensorSpec]) -> tuple[Builder, list[list[Value]]]:
    """Start a graph that takes these groups of arguments."""
    builder = Builder(outer.library, fold=False)
    return builder, [[builder.argument("arg", spec) for spec in group] for group in groups]


def record_loop(
    outer: Builder, node: Node, inputs: list[Value], body: Halves, carried: list[int]
) -> Recorded:
    """`carried` are the loop variables whose gradients go round the backward loop."""
    results = outer.apply(
        with_loop(node.op, *_taping_loop(outer, node, body)),
        [*inputs, outer.constant(0, INT64), *(empty_tape(outer) for _ in body.residual_specs)],
        name=node.name,
    )
    outputs, trips_and_tapes = results[: len(inputs)], results[len(inputs) :]

    def pullback(seeds: Sequence[Value | None]) -> list[Value | None]:
        state = or_zeros(seeds, outputs, carried)
        state += [*trips_and_tapes, *(inputs[position] for position in body.shared)]
        op = with_loop(node.op, *_backward_loop(outer, node, body))
        return placed(outer.apply(op, state)[: len(carried)], carried, len(inputs))

    return Recorded(outputs, pullback)


def _taping_loop(outer: Builder, node: Node, body: Halves) -> tuple[Graph, Graph]:
    """The loop, counting its trips and pushing its residuals."""
    old_cond, old_body = node.attrs["cond"], node.attrs["body"]
    layout = (old_body.input_specs, [_COUNTER], body.tape_specs)
    builder, (state, _, _) = _begin(outer, *layout)
    cond = builder.finish(old_cond.name, *splice(builder, old_cond, state))

    builder, (state, (trips,), tapes) = _begin(outer, *layout)
    state, residuals = body.forward(builder, state)
    tapes = [push(tape, residual) for tape, residual in zip(tapes, residuals, strict=True)]
    return cond, builder.finish(old_body.name, [*state, trips + 1, *tapes])


def _backward_loop(outer: Builder, node: Node, body: Halves) -> tuple[Graph, Graph]:
    old_body = node.attrs["body"]
    shared_specs = [old_body.input_specs[position] for position in body.shared]
    layout = (body.seed_specs, [_COUNTER], body.tape_specs, shared_specs)
    builder, (_, (trips,), _, _) = _begin(outer, *layout)
    cond = builder.finish(f"{old_body.name}_trips_left", [builder.add("Greater", trips, 0)])

    builder, (seeds, (trips,), tapes, shared) = _begin(outer, *layout)
    tapes, residuals = pop_each(tapes, body)
    gradients = body.backward(builder, shared, residuals, seeds)
    state = [*gradients, trips - 1, *tapes, *shared]
    return cond, builder.finish(f"{old_body.name}_backward", state)


def record_branching(
    outer: Builder,
    node: Node,
    inputs: list[Value],
    branches: list[Halves],
    wrt: list[int],
    seeded: list[int],
) -> Recorded:
    """Each residual of each branch is a further result, which is blank unless that branch ran."""
    originals = branches_of(node.op)
    taping = []
    for original, branch in zip(originals, branches, strict=True):
        builder, (arguments,) = _begin(outer, original.input_specs)
        results, residuals = branch.forward(builder, arguments)
        for other in branches:
            if other is branch:
                results += map(_wrapped, residuals, branch.residual_specs)
            else:
                results += [_blank(builder, spec) for spec in other.residual_specs]
        taping.append(builder.finish(original.name, results))
    results = outer.apply(with_branches(node.op, taping), inputs, name=node.name)
    outputs, all_saved = results[: len(node.specs)], results[len(node.specs) :]

    def pullback(seeds: Sequence[Value | None]) -> list[Value | None]:
        backward: list[Graph] = []
        saved_specs = [[*map(_wrapped_spec, branch.residual_specs)] for branch in branches]
        for original, branch in zip(originals, branches, strict=True):
            layout = (original.input_specs, branch.seed_specs, *saved_specs)
            builder, (arguments, dys, *saved) = _begin(outer, *layout)
            residuals = [*map(_unwrapped, saved[len(backward)], branch.residual_specs)]
            shared = [arguments[position] for position in branch.shared]
            gradients = branch.backward(builder, shared, residuals, dys)
            backward.append(builder.finish(f"{original.name}_backward", gradients))
        operands = [*inputs, *or_zeros(seeds, outputs, seeded), *all_saved]
        gradients = outer.apply(with_branches(node.op, backward), operands)
        return [None, *placed(gradients, wrt, len(inputs) - 1)]

    return Recorded(outputs, pullback)


def _wrapped_spec(spec: TensorSpec) -> TensorSpec:
    """A residual leaves its branch as it is, which compiles, if zeros can stand in for it."""
    return spec if spec.is_dense else TensorSpec(VARIANT, (), spec)


def _wrapped(residual: Value, spec: TensorSpec) -> Value:
    return residual if spec.is_dense else push(empty_tape(residual.builder), residual)


def _unwrapped(saved: Value, spec: TensorSpec) -> Value:
    return saved if spec.is_dense else pop(saved, spec)[1]


def _blank(builder: Builder, spec: TensorSpec) -> Value:
    if not spec.is_dense:
        return empty_tape(builder)
    zeros: Value = ops.BroadcastTo(
        builder.constant(0, spec.dtype), builder.constant(spec.shape, INT64)
    )
    return zeros


def record_call(
    builder: Builder,
    node: Node,
    inputs: list[Value],
    wrt: list[int],
    seeded: list[int],
    body: Halves | None = None,
) -> Recorded:
    """`wrt` counts among the callee's arguments.

    Without `body` the halves go by name, so whoever runs them builds them, and recursion ends.
    """
    target = inputs[:1] if node.kind == "RemoteCall" else []
    arguments = inputs[len(target) :]
    function: Any = node.attrs["f"] if target else callee_of(node)
    shared = range(len(arguments)) if body is None else body.shared

    def call(half: str, operands: list[Value], dtypes: Sequence[Any], name: str) -> list[Value]:
        callee: Function
        if body is None:
            attrs = {"f": function, "half": half, "wrt": wrt, "seeded": seeded}
            callee = FunctionRef(SYMBOLIC_GRADIENT, attrs)
        else:
            callee = half_of_call(builder.library, function, body, half, shared)
        kind = "RemoteCall" if target else "_Call"
        return list(builder.add(kind, *target, operands, f=callee, Tout=dtypes, name=name))

    *outputs, tape = call("forward", arguments, [*node.op.output_dtypes, VARIANT], node.name)
    outputs = [shaped_like(y, spec) for y, spec in zip(outputs, node.specs, strict=True)]

    def pullback(seeds: Sequence[Value | None]) -> list[Value | None]:
        operands = [*(arguments[i] for i in shared), tape, *or_zeros(seeds, outputs, seeded)]
        gradients = call("backward", operands, [arguments[i].dtype for i in wrt], "backward")
        return [None] * len(target) + placed(gradients, wrt, len(arguments))

    return Recorded(outputs, pullback)


def half_of_call(
    library: FunctionLibrary, callee: Graph, halves: Halves, half: str, shared: Sequence[int]
) -> Graph:
    """The "forward" half takes `(x...)` and returns `(y..., tape)`.

    The "backward" half takes `(shared x..., tape, dy...)` and returns `(dx...)`.
    """
    builder = Builder(library, fold=False)
    if half == "forward":
        outputs, residuals = halves.forward(builder, builder.arguments_like(callee))
        tape = empty_tape(builder)
        for residual in reversed(residuals):
            tape = push(tape, residual)
        return builder.finish(callee.name, [*outputs, tape])
    arguments = {i: builder.argument("x", callee.input_specs[i]) for i in shared}
    tape = builder.argument("tape", TensorSpec(VARIANT, ()))
    seeds = [builder.argument("dy", spec) for spec in halves.seed_specs]
    residuals = []
    for spec in halves.residual_specs:
        tape, residual = pop(tape, spec)
        residuals.append(shaped_like(residual, spec))
    given = [arguments[position] for position in halves.shared]
    return builder.finish(
        f"{callee.name}_backward", halves.backward(builder, given, residuals, seeds)
    )
