"""Reverse-mode differentiation of a graph.

One sweep copies the graph and notes a *pullback* for each node on a differentiable path. A second
sweep calls them in reverse. What comes out is an ordinary graph, which can be differentiated again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

from repertory.errors import Error, NotFoundError
from repertory.graph.accumulation import added, added_where_read
from repertory.graph.activity import ACTIVE, DIFFERENTIABLE, Activity
from repertory.graph.attrs import SYMBOLIC_GRADIENT, FunctionRef
from repertory.graph.builder import Builder
from repertory.graph.callees import Callees
from repertory.graph.control_flow import branches_of, invariants, loop_of
from repertory.graph.control_gradients import record_branching, record_call, record_loop
from repertory.graph.graph import Edge, Graph, Node
from repertory.graph.halves import Halves
from repertory.graph.inlining import callee_of
from repertory.graph.library import FunctionLibrary
from repertory.graph.op import Op
from repertory.graph.passes import tidy
from repertory.graph.pullbacks import Pullback, Recorded, or_zeros, placed, shaped_like, zeros_like
from repertory.graph.rewrite import copy_node, splice
from repertory.graph.tensors import INTEGER, DType, TensorSpec
from repertory.graph.value import Value

_Step: TypeAlias = tuple[Node, str, str, list[Value], Pullback]
"""A node, the device and the source of its copy, that copy's inputs, and its pullback."""


def vjp(
    graph: Graph,
    library: FunctionLibrary | None = None,
    wrt: Sequence[int] | None = None,
    seeded: Sequence[int] | None = None,
) -> Graph:
    """A graph from `(arguments..., dys...)` to `(results..., dxs...)`.

    There is a dy for each result position in `seeded`, and a dx for each argument position in
    `wrt`. Both default to all the positions whose dtypes are differentiable.
    """
    wrt = _differentiable(graph.input_dtypes) if wrt is None else wrt
    seeded = _differentiable(graph.output_dtypes) if seeded is None else seeded
    backprop = Backprop(library or FunctionLibrary(), [graph.input_dtypes[i] for i in wrt])
    return backprop.differentiate(backprop.link(graph), wrt, seeded)


def _differentiable(dtypes: Sequence[DType]) -> list[int]:
    return [position for position, dtype in enumerate(dtypes) if dtype in DIFFERENTIABLE]


class Backprop:
    """`dtypes` are those of the arguments to differentiate by.

    Integers are indices and sizes, which carry no gradient, unless there is nothing else.
    """

    def __init__(self, library: FunctionLibrary, dtypes: Collection[DType]) -> None:
        self.library = library
        self._dtypes = INTEGER if DIFFERENTIABLE.isdisjoint(dtypes) else DIFFERENTIABLE
        self._callees = Callees(library)
        self.link = self._callees.link
        self.activity = Activity(self._dtypes, self._callees.remote_body)

    def differentiate(self, graph: Graph, wrt: Sequence[int], seeded: Sequence[int]) -> Graph:
        """As `vjp`. The forward pass comes before the first dy argument, and the rest after it."""
        builder = Builder(self.library)
        inputs = builder.arguments_like(graph)
        outputs, pullback = self.record(builder, graph, inputs, wrt, seeded)
        specs = [outputs[slot].spec for slot in seeded]
        seeds = [builder.argument("dy", TensorSpec(spec.dtype, spec.shape)) for spec in specs]
        gradients = pullback(placed(seeds, seeded, len(outputs)))
        dxs = or_zeros(gradients, inputs, wrt)
        return tidy(builder.finish(f"{graph.name}_gradient", [*outputs, *dxs]))

    def halves(
        self,
        graph: Graph,
        wrt: Sequence[int],
        seeded: Sequence[int],
        loop_invariants: Collection[int] | None = None,
    ) -> Halves:
        """What follows from a loop's invariants is not worth saving on every trip."""
        whole = self.differentiate(graph, wrt, seeded)
        if loop_invariants is None:
            return Halves(graph, whole, range(len(graph.arguments)), recompute=False)
        return Halves(graph, whole, loop_invariants, recompute=True)

    def record(
        self,
        builder: Builder,
        graph: Graph,
        inputs: Sequence[Value],
        wrt: Sequence[int],
        seeded: Sequence[int],
    ) -> Recorded:
        """Add the forward pass of `graph` to `builder`. Call the pullback once, for the rest."""
        wrt = [position for position in wrt if graph.input_dtypes[position] in self._dtypes]
        ways = self.activity.reach(graph, wrt).ways
        needed = self.activity.needed(graph, seeded)
        steps: list[_Step] = []

        def visit(builder: Builder, node: Node, operands: list[Value]) -> list[Value] | None:
            slots = [e.slot for e in node.outputs if ways[e] & ACTIVE and e in needed]
            if not slots:
                return None
            active = [i for i, edge in enumerate(node.inputs) if ways[edge] & ACTIVE]
            results, pullback = self._record_node(builder, node, operands, active, slots)
            steps.append((node, builder.device, builder.source, operands, pullback))
            return results

        outputs, must_run = splice(builder, graph, inputs, visit)
        builder.must_run += must_run
        return Recorded(outputs, functools.partial(_sweep_back, builder, graph, ways, steps))

    def _record_node(
        self, builder: Builder, node: Node, inputs: list[Value], wrt: list[int], slots: list[int]
    ) -> Recorded:
        op = node.op
        if op.functions:
            if loop := loop_of(op):
                reached = self.activity.needed_inputs(node, slots)
                carried = sorted({*reached} & {*self.activity.active_variables(loop[1], wrt)})
                body = self.halves(loop[1], carried, carried, invariants(loop[1]))
                return record_loop(builder, node, inputs, body, carried)
            if branches := branches_of(op):
                reached = self.activity.needed_inputs(node, slots)
                wrt = [position - 1 for position in sorted({*reached} & {*wrt})]
                split = [self.halves(branch, wrt, slots) for branch in branches]
                return record_branching(builder, node, inputs, split, wrt, slots)
        callee = callee_of(node)
        if isinstance(callee, Graph):
            return self._record_inside(builder, node, callee, inputs, wrt, slots)
        if callee is not None and self._callees.has_own_gradient(callee):
            return _record_symbolic(builder, node, inputs, callee)
        if callee is not None:
            return record_call(builder, node, inputs, wrt, slots)
        if node.kind == "RemoteCall":
            return self._record_remote(builder, node, inputs, wrt, slots)
        if self.library.find_gradient(node.kind):
            return _record_symbolic(builder, node, inputs, FunctionRef(node.kind, node.attrs))
        if hasattr(op, "expand") and not hasattr(op, "gradient"):
            expansion = self.link(_expansion(builder, op, inputs, wrt))
            return self._record_inside(builder, node, expansion, inputs, wrt, slots)
        outputs = copy_node(builder, node, inputs)
        return Recorded(outputs, functools.partial(_apply_rule, builder, op, inputs, outputs))

    def _record_remote(
        self, builder: Builder, node: Node, inputs: list[Value], wrt: list[int], slots: list[int]
    ) -> Recorded:
        """A traced callee is differentiated here, where the gradients of its kernels are known."""
        wrt = [position - 1 for position in wrt]
        body = self._callees.remote_body(node) if isinstance(node.attrs["f"], Graph) else None
        halves = None if body is None else self.halves(body, wrt, slots)
        return record_call(builder, node, inputs, wrt, slots, halves)

    def _record_inside(
        self,
        builder: Builder,
        node: Node,
        body: Graph,
        inputs: list[Value],
        wrt: list[int],
        slots: list[int],
    ) -> Recorded:
        with builder.scope(prefix=f"{builder.prefix}{node.name}/"):
            return self.record(builder, body, inputs, wrt, slots)


def _sweep_back(
    builder: Builder,
    graph: Graph,
    ways: dict[Edge, int],
    steps: list[_Step],
    seeds: Sequence[Value | None],
) -> list[Value | None]:
    totals: dict[Edge, Value] = {}
    for edge, seed in zip(graph.outputs, seeds, strict=True):
        if seed is not None and ways[edge] & ACTIVE:
            totals[edge] = added(totals.get(edge), seed)
    outer = builder.prefix or "gradient/"
    while steps:  # Each goes as soon as it is done, which keeps a large graph's heap small.
        node, device, source, inputs, pullback = steps.pop()
        dys = [totals.pop(edge, None) for edge in node.outputs]
        if all(dy is None for dy in dys):
            continue
        with builder.scope(prefix=f"{outer}{node.name}/", device=device, source=source):
            total = None if builder.library.find_gradient(node.kind) else totals.get(node.inputs[0])
            if total and dys[0] and (total := added_where_read(total, node, inputs, dys[0])):
                totals[node.inputs[0]] = total
                continue
            for edge, x, dx in zip(node.inputs, inputs, pullback(dys), strict=False):
                if dx is not None and ways[edge] & ACTIVE:
                    totals[edge] = added(totals.get(edge), shaped_like(dx, x.spec))
    return [totals.get(Edge(node.name)) for node in graph.arguments]


def _apply_rule(
    builder: Builder,
    op: Op,
    inputs: list[Value],
    outputs: list[Value],
    seeds: Sequence[Value | None],
) -> list[Value | None]:
    """The op's own gradient. If it has none, a node stands in that fails unless it is pruned."""
    dys = [zeros_like(y) if dy is None else dy for dy, y in zip(seeds, outputs, strict=True)]
    try:
        if not hasattr(op, "gradient"):
            raise NotFoundError(f"No gradient defined for op: {op.definition.name}")
        groups = op.gradient(op.unflatten(dys), op.unflatten(outputs), *op.group(inputs))
    except Error as error:
        given = [dy for dy in seeds if dy is not None]
        code, dtypes = int(error.code), op.input_dtypes
        return list(builder.add("_NoGradient", given, code=code, message=str(error), Tout=dtypes))
    flat: list[Value | None] = []
    for position, count in enumerate(op.input_counts):
        group = groups[position] if position < len(groups) else None
        flat += group if isinstance(group, list | tuple) else [group] * count
    return flat


def _record_symbolic(
    builder: Builder, node: Node, inputs: list[Value], function: FunctionRef
) -> Recorded:
    """For a function or an op whose gradient is a function of the library."""
    outputs = copy_node(builder, node, inputs)

    def pullback(seeds: Sequence[Value | None]) -> Sequence[Value | None]:
        dys = or_zeros(seeds, outputs, range(len(outputs)))
        dtypes = node.op.input_dtypes
        return list(builder.add(SYMBOLIC_GRADIENT, [*inputs, *dys], f=function, Tout=dtypes))

    return Recorded(outputs, pullback)


def _expansion(outer: Builder, op: Op, inputs: list[Value], wrt: list[int]) -> Graph:
    builder = Builder(outer.library)
    operands = [builder.argument("x", value.spec) for value in inputs]
    for position, value in enumerate(inputs):
        if value.constant is not None and position not in wrt:
            operands[position] = builder.constant(value.constant)
    expand: Callable[..., object] = op.expand
    return builder.finish(op.definition.name, op.flatten(expand(*op.group(operands))))
