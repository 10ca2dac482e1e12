"""Cuts a differentiated graph in two, for when the backward pass runs somewhere else or later.

The forward half also returns its *residuals*: the forward values that the backward half reads.
They travel on tapes, so the forward half, with its side effects, runs only once.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from repertory.graph.builder import Builder
from repertory.graph.graph import Edge, Graph, Node
from repertory.graph.pruning import prune
from repertory.graph.rewrite import splice
from repertory.graph.tensors import VARIANT, TensorSpec
from repertory.graph.value import Value


class Halves:
    """`whole` is as `Backprop.differentiate` makes it from `original`.

    The backward half is given the arguments in the positions `shared` again. With `recompute`, it
    also works out for itself what follows from those alone.
    """

    def __init__(
        self, original: Graph, whole: Graph, shared: Collection[int], *, recompute: bool
    ) -> None:
        inputs, outputs = len(original.arguments), len(original.outputs)
        self._arguments, self._seeds = whole.arguments[:inputs], whole.arguments[inputs:]
        self._gradients = whole.outputs[outputs:]
        names = [node.name for node in whole.nodes]
        boundary = names.index(self._seeds[0].name)
        forward, backward = whole.nodes[:boundary], whole.nodes[boundary:]

        at_hand = {self._arguments[position].name for position in shared}
        for node in forward:
            is_plain = not (node.stateful or node.op.functions or node.kind == "_Arg")
            is_cheap = recompute or not node.inputs
            if is_plain and is_cheap and all(edge.node in at_hand for edge in node.inputs):
                at_hand.add(node.name)

        read = {*self._gradients, *(edge for node in backward for edge in node.inputs)}
        repeated: list[Node] = []
        self._residuals: list[Edge] = []
        for node in reversed(forward):
            edges = [edge for edge in node.outputs if edge in read]
            if node.name not in at_hand:
                self._residuals += edges
            elif edges:
                repeated.append(node)
                read.update(node.inputs)
        self._backward = [n for n in (*reversed(repeated), *backward) if n.kind != "_Arg"]
        self.residual_specs = [whole.spec(edge) for edge in self._residuals]
        self.shared = [i for i in sorted(shared) if Edge(self._arguments[i].name) in read]
        """The shared positions that the backward half does read."""
        in_forward = set(names[:boundary])
        must_run = tuple(name for name in whole.control_outputs if name in in_forward)
        results = (*whole.outputs[:outputs], *self._residuals)
        self._forward = prune(Graph(whole.name, forward, results, must_run))
        self._output_count = outputs

    @property
    def tape_specs(self) -> list[TensorSpec]:
        """Those of one tape for each residual."""
        return [TensorSpec(VARIANT, (), spec) for spec in self.residual_specs]

    @property
    def seed_specs(self) -> list[TensorSpec]:
        return [node.specs[0] for node in self._seeds]

    def forward(self, builder: Builder, inputs: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        """Add the forward half to `builder`. Returns the results and the residuals."""
        outputs, must_run = splice(builder, self._forward, inputs)
        builder.must_run += must_run
        return outputs[: self._output_count], outputs[self._output_count :]

    def backward(
        self,
        builder: Builder,
        shared: Sequence[Value],
        residuals: Sequence[Value],
        seeds: Sequence[Value],
    ) -> list[Value]:
        """Add the backward half to `builder`. `shared` has a value for each of `self.shared`."""
        given = [self._arguments[position] for position in self.shared] + list(self._seeds)
        pairs = zip(given, [*shared, *seeds], strict=True)
        values = {Edge(node.name): value for node, value in pairs}
        values.update(zip(self._residuals, residuals, strict=True))
        for node in self._backward:
            with builder.scope(device=node.device, source=node.source):
                inputs = [values[edge] for edge in node.inputs]
                results = builder.apply(node.op, inputs, name=node.name, specs=node.specs)
            values.update(zip(node.outputs, results, strict=True))
        return [values[edge] for edge in self._gradients]


def empty_tape(builder: Builder) -> Value:
    tape: Value = builder.add("_EmptyTape")
    return tape


def push(tape: Value, item: Value) -> Value:
    longer: Value = tape.builder.add("_TapePush", tape, item)
    return longer


def pop(tape: Value, spec: TensorSpec) -> tuple[Value, Value]:
    """The rest of the tape, and its last item."""
    rest, item = tape.builder.add("_TapePop", tape, T=spec.dtype)
    return rest, item


def pop_each(tapes: Sequence[Value], halves: Halves) -> tuple[list[Value], list[Value]]:
    """Pop one tape for each residual. Returns the rest of each, and the residuals."""
    pairs = [pop(tape, spec) for tape, spec in zip(tapes, halves.residual_specs, strict=True)]
    return [rest for rest, _ in pairs], [item for _, item in pairs]
