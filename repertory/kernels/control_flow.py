"""Branches and loops. Their gradients are in `graph`, beside backpropagation."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import reduce
from time import perf_counter
from typing import Any, NamedTuple, cast

from repertory.errors import InvalidArgumentError
from repertory.graph import passes
from repertory.graph.control_flow import branches_of, loop_of, with_branches, with_loop
from repertory.graph.control_flow import invariants as invariants
from repertory.graph.graph import Edge, Function, Graph
from repertory.graph.op import Op, register
from repertory.graph.rewrite import splice
from repertory.graph.running import PAUSE, BuildContext, Program, RunContext, Steps
from repertory.graph.tensors import DType, Tensor, TensorSpec
from repertory.graph.value import Value
from repertory.kernels.calls import Resumable, check_dtypes

_PATIENT_ROUNDS = 8


def is_true(tensor: Tensor) -> bool:
    """A scalar is true unless zero or empty; any other tensor is true unless it has no elements."""
    return bool(tensor) if tensor.shape == () else bool(tensor.size)


class _Narrowing(NamedTuple):
    key: Any
    op: Op | None  # None: the op that remembers this.
    specs: tuple[TensorSpec, ...]


class _HoldsGraphs(Resumable):
    """After linking, `simplify` narrows the held graphs to the shapes of the node's inputs."""

    _last = cast(_Narrowing | None, None)  # An annotation would make it an attr.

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

    def narrow(self, inputs: Sequence[Value]) -> tuple[_HoldsGraphs, Sequence[TensorSpec]]:
        """This op with its graphs specialised for `inputs`, and the specs of its results."""
        raise NotImplementedError

    def narrowed(self, inputs: Sequence[Value]) -> list[Value]:
        """Add the narrowed node.

        The last narrowing is remembered. Without that, each level of nesting would double the work.
        """
        builder = inputs[0].builder
        constants = [x.constant is not None and x.node.op.fingerprint for x in inputs]
        key = ([x.spec for x in inputs], constants, builder.lower)
        last = self._last
        if last is None or last.key != key:
            narrow, specs = self.narrow(inputs)
            narrow._last = _Narrowing(key, None, tuple(specs))
            last = self._last = _Narrowing(key, narrow, tuple(specs))
        # Keep the node's name, under which its bodies' kernel state is filed.
        prefix, _, name = builder.prefix[:-1].rpartition("/")
        with builder.scope(fold=False, prefix=prefix and f"{prefix}/"):
            return builder.apply(last.op or self, inputs, name=name, specs=last.specs)


def _gives_new_arrays(graph: Graph) -> bool:
    """Whether nothing else can see its results: not an argument, a view or another result."""
    seen = {edge for node in graph.body if not node.op.fresh for edge in node.inputs}
    return (
        not graph.stateful
        and len(set(graph.outputs) - seen) == len(graph.outputs)
        and all(graph.by_name[e.node].op.fresh and graph.spec(e).is_dense for e in graph.outputs)
    )


class Branching(_HoldsGraphs):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        branches = branches_of(self)
        self.__dict__["fresh"] = bool(branches) and all(map(_gives_new_arrays, branches))

    @property
    def options(self) -> Sequence[Any]:
        raise NotImplementedError

    def choose(self, selector: Tensor) -> int:
        raise NotImplementedError

    def simplify(self, selector: Value, inputs: list[Value]) -> list[Value] | None:
        if not branches_of(self):
            return None
        builder = selector.builder
        if selector.constant is not None and selector.shape == ():
            taken = self.options[self.choose(selector.constant)]
            if not any(node.op.keeps_state for node in taken.walk()):
                outputs, must_run = splice(builder, taken, inputs)
                builder.must_run += must_run
                return outputs
        return self.narrowed([selector, *inputs])

    def narrow(self, inputs: Sequence[Value]) -> tuple[Any, Sequence[TensorSpec]]:
        specs, constants = [x.spec for x in inputs[1:]], [x.constant for x in inputs[1:]]
        lower = inputs[0].builder.lower
        graphs = [passes.narrow(f, specs, constants, lower=lower) for f in self.options]
        results = zip(*(graph.output_specs for graph in graphs), strict=True)
        return with_branches(self, graphs), [reduce(TensorSpec.join, each) for each in results]

    def prepare(self, context: BuildContext) -> Callable[..., Steps]:
        programs = [
            self.program(context, function, self.input_dtypes[1:], self.output_dtypes)
            for function in self.options
        ]
        choose = self.choose
        return lambda run, selector, inputs: programs[choose(selector)].steps(run, *inputs)


@register("If StatelessIf _ShortCutIf", "cond: Tcond, input: *Tin -> output: *Tout")
class If(Branching):
    """The first branch of a _ShortCutIf only gives the second one's results sooner."""

    then_branch: Function
    else_branch: Function

    @property
    def options(self) -> Sequence[Any]:
        return (self.then_branch, self.else_branch)

    def choose(self, selector: Tensor) -> int:
        return 0 if is_true(selector) else 1


@register("Case StatelessCase", "branch_index: int32, input: *Tin -> output: *Tout")
class Case(Branching):
    """An index out of range takes the last branch."""

    branches: tuple[Function, ...]

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if not self.branches:
            raise InvalidArgumentError("A Case needs at least one branch")

    @property
    def options(self) -> Sequence[Any]:
        return self.branches

    def choose(self, selector: Tensor) -> int:
        if selector.shape != ():
            raise InvalidArgumentError(f"branch_index must be a scalar, not {selector.shape}")
        return int(selector) if 0 <= selector < len(self.branches) else len(self.branches) - 1


@register("While StatelessWhile", "input: *T -> output: *T")
class While(_HoldsGraphs):
    cond: Function
    body: Function

    def simplify(self, inputs: list[Value]) -> list[Value] | None:
        if (loop := loop_of(self)) is None:
            return None
        invariant = invariants(loop[1])
        return [inputs[i] if i in invariant else y for i, y in enumerate(self.narrowed(inputs))]

    def narrow(self, inputs: Sequence[Value]) -> tuple[Any, Sequence[TensorSpec]]:
        cond, body = self.attrs["cond"], self.attrs["body"]
        lower = inputs[0].builder.lower
        invariant = invariants(body)
        constants = [x.constant if i in invariant else None for i, x in enumerate(inputs)]
        specs = [x.spec for x in inputs]
        for rounds in itertools.count():  # Each one forgets the sizes that a trip changes.
            if rounds == _PATIENT_ROUNDS:
                specs = [s if i in invariant else TensorSpec(s.dtype) for i, s in enumerate(specs)]
            narrow = passes.narrow(body, specs, constants, lower=lower)
            joined = [a.join(b) for a, b in zip(specs, narrow.output_specs, strict=True)]
            if joined == specs:
                break
            specs = joined
        passed_on = [
            Edge(narrow.arguments[i].name) if i in invariant else edge
            for i, edge in enumerate(narrow.outputs)
        ]
        narrow = Graph(body.name, narrow.nodes, tuple(passed_on), narrow.control_outputs)
        return with_loop(self, passes.narrow(cond, specs, constants, lower=lower), narrow), specs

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
