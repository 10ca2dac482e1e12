"""Branches and loops. Their gradients are in `graph`, beside backpropagation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from repertory.errors import InvalidArgumentError
from repertory.graph.graph import Edge, Function, Graph
from repertory.graph.op import register
from repertory.graph.passes import specialize
from repertory.graph.rewrite import splice
from repertory.graph.running import PAUSE, BuildContext, Program, RunContext, Steps
from repertory.graph.tensors import DType, Tensor, TensorSpec
from repertory.graph.value import Value
from repertory.kernels.calls import Resumable, check_dtypes


def is_true(tensor: Tensor) -> bool:
    """A scalar is true unless zero or empty; any other tensor is true unless it has no elements."""
    return bool(tensor) if tensor.shape == () else bool(tensor.size)


class _HoldsGraphs(Resumable):
    """After linking, `simplify` narrows the held graphs to the shapes of the node's inputs."""

    def program(
        self,
        context: BuildContext,
        function: Function,
        inputs: Sequence[DType],
        outputs: Sequence[DType] | None,
    ) -> Program:
        assert isinstance(function, Graph)
        check_dtypes(f"Function {function.name} takes", function.input_specs, inputs)
        if outputs is not None:
            check_dtypes(f"Function {function.name} returns", function.output_specs, outputs)
        return context.program(function)

    def narrowed(
        self, inputs: Sequence[Value], specs: Sequence[TensorSpec], **functions: Any
    ) -> list[Value]:
        builder = inputs[0].builder
        op = self.definition.bind({**self.attrs, **functions})
        # Keep the node's name, under which its bodies' kernel state is filed.
        prefix, _, name = builder.prefix[:-1].rpartition("/")
        with builder.scope(fold=False, prefix=prefix and f"{prefix}/"):
            return builder.apply(op, inputs, name=name, specs=tuple(specs))


def _is_linked(function: Function, inputs: Sequence[DType], outputs: Sequence[DType]) -> bool:
    return (
        isinstance(function, Graph)
        and [spec.dtype for spec in function.input_specs] == list(inputs)
        and [spec.dtype for spec in function.output_specs] == list(outputs)
    )


class Branching(_HoldsGraphs):
    @property
    def options(self) -> Sequence[Any]:
        raise NotImplementedError

    def with_options(self, graphs: Sequence[Graph]) -> dict[str, Any]:
        raise NotImplementedError

    def choose(self, selector: Tensor) -> int:
        raise NotImplementedError

    def simplify(self, selector: Value, inputs: list[Value]) -> list[Value] | None:
        if not all(_is_linked(f, self.input_dtypes[1:], self.output_dtypes) for f in self.options):
            return None
        builder = selector.builder
        if selector.constant is not None and selector.shape == ():
            taken = self.options[self.choose(selector.constant)]
            if not any(node.op.keeps_state for node in taken.walk()):
                outputs, must_run = splice(builder, taken, inputs)
                builder.must_run += must_run
                return outputs
        specs, constants = [x.spec for x in inputs], [x.constant for x in inputs]
        graphs = [specialize(f, specs, constants, lower=builder.lower) for f in self.options]
        joined = graphs[0].output_specs
        for graph in graphs[1:]:
            joined = tuple(a.join(b) for a, b in zip(joined, graph.output_specs, strict=True))
        return self.narrowed([selector, *inputs], joined, **self.with_options(graphs))

    def prepare(self, context: BuildContext) -> Callable[..., Steps]:
        programs = [
            self.program(context, function, self.input_dtypes[1:], self.output_dtypes)
            for function in self.options
        ]
        choose = self.choose
        return lambda run, selector, inputs: programs[choose(selector)].steps(run, *inputs)


@register("If StatelessIf", "cond: Tcond, input: *Tin -> output: *Tout")
class If(Branching):
    then_branch: Function
    else_branch: Function

    @property
    def options(self) -> Sequence[Any]:
        return (self.then_branch, self.else_branch)

    def with_options(self, graphs: Sequence[Graph]) -> dict[str, Any]:
        return {"then_branch": graphs[0], "else_branch": graphs[1]}

    def choose(self, selector: Tensor) -> int:
        return 0 if is_true(selector) else 1


@register("Case StatelessCase", "branch_index: int32, input: *Tin -> output: *Tout")
class Case(Branching):
    """An index out of range takes the last branch."""

    branches: tuple[Function, ...]

    @property
    def options(self) -> Sequence[Any]:
        return self.branches

    def with_options(self, graphs: Sequence[Graph]) -> dict[str, Any]:
        return {"branches": tuple(graphs)}

    def choose(self, selector: Tensor) -> int:
        if selector.shape != ():
            raise InvalidArgumentError(f"branch_index must be a scalar, not {selector.shape}")
        return int(selector) if 0 <= selector < len(self.branches) else len(self.branches) - 1


@register("While StatelessWhile", "input: *T -> output: *T")
class While(_HoldsGraphs):
    cond: Function
    body: Function

    def simplify(self, inputs: list[Value]) -> list[Value] | None:
        cond, body, dtypes = self.cond, self.body, self.input_dtypes
        if not (inputs and isinstance(cond, Graph) and isinstance(body, Graph)):
            return None
        if not _is_linked(body, dtypes, dtypes) or not _is_linked(
            cond, dtypes, [spec.dtype for spec in cond.output_specs]
        ):
            return None
        lower = inputs[0].builder.lower
        invariant = invariants(body)
        constants = [x.constant if i in invariant else None for i, x in enumerate(inputs)]
        specs = [x.spec for x in inputs]
        while True:  # Each round forgets a size, so it ends.
            narrow_body = specialize(body, specs, constants, lower=lower)
            joined = [a.join(b) for a, b in zip(specs, narrow_body.output_specs, strict=True)]
            if joined == specs:
                break
            specs = joined
        passed_on = [
            Edge(narrow_body.arguments[i].name) if i in invariant else edge
            for i, edge in enumerate(narrow_body.outputs)
        ]
        narrow_body = Graph(
            body.name, narrow_body.nodes, tuple(passed_on), narrow_body.control_outputs
        )
        narrow_cond = specialize(cond, specs, constants, lower=lower)
        results = self.narrowed(inputs, specs, cond=narrow_cond, body=narrow_body)
        return [inputs[i] if i in invariant else result for i, result in enumerate(results)]

    def prepare(self, context: BuildContext) -> Callable[..., Steps]:
        cond, quick_cond = self.program(context, self.cond, self.input_dtypes, None)
        body, quick_body = self.program(context, self.body, self.input_dtypes, self.input_dtypes)
        if isinstance(self.cond, Graph) and len(self.cond.outputs) != 1:
            raise InvalidArgumentError(f"Loop condition {self.cond.name} must return one tensor")

        def loop(run: RunContext, state: Sequence[Tensor]) -> Steps:
            while True:
                (more,) = quick_cond(run, *state) if quick_cond else (yield from cond(run, *state))
                if not is_true(more):
                    return state
                state = quick_body(run, *state) if quick_body else (yield from body(run, *state))
                if perf_counter() > run.deadline:
                    yield PAUSE

        return loop


def invariants(body: Graph) -> set[int]:
    """The positions of the loop variables that the body passes on unchanged."""
    pairs = zip(body.arguments, body.outputs, strict=True)
    return {position for position, (node, edge) in enumerate(pairs) if edge.node == node.name}
