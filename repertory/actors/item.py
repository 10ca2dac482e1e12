"""An instantiated function on one device: its body, its kernel state and its plans."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from repertory import errors
from repertory.actors.plans import Code, Plan, signature_of
from repertory.errors import InvalidArgumentError
from repertory.executors.compiler_thread import abandoned_if, compiler
from repertory.executors.generated import is_one_kernel
from repertory.executors.registry import Executor
from repertory.graph.attrs import FunctionRef
from repertory.graph.graph import Graph
from repertory.graph.library import FunctionLibrary
from repertory.graph.passes import specialize
from repertory.graph.running import BuildContext, RunContext, Steps
from repertory.graph.tensors import Tensor, TensorSpec, describe_dtype
from repertory.mailbox.loop import logger

MAX_PLANS = 256
_HOT_RUNS = 8
_HOT_SECONDS = 0.002
_FREE_COMPILES = 4
_SECONDS_PER_COMPILE = 0.01


class ItemKey(NamedTuple):
    library: int
    function: FunctionRef
    executor_type: str = ""
    state_handle: str = ""


class Built(NamedTuple):
    executor: Executor
    context: BuildContext
    code: Code
    callees: dict[FunctionRef, Item]


class Needs(NamedTuple):
    """What a run of an item may do, through its callees too."""

    variables: frozenset[str]
    writes_variables: bool
    blocks: bool


class Item:
    def __init__(self, key: ItemKey, library: FunctionLibrary, graph: Graph) -> None:
        self.key = key
        self.library = library
        self.graph = graph
        self.built: Built | None = None
        self.needs: Needs | None = None
        """Set once this item and all that it calls are built."""
        self.plans: dict[Hashable, Plan] = {}
        self.is_freed = False
        self._compiles = 0

    def plan_for(self, args: Sequence[Tensor]) -> Plan:
        """Arguments are checked the first time that their signature is seen."""
        signature = signature_of(args)
        if (plan := self.plans.get(signature)) is None:
            assert self.built is not None
            self._check(args)
            is_final = self.built.executor.accelerate is None or is_one_kernel(self.graph)
            plan = Plan(self.built.code, is_final=is_final)
            if len(self.plans) >= MAX_PLANS:
                self._forget_cold_plans()
            self.plans[signature] = plan
        elif plan.compiling is None and not plan.is_final and self._is_hot(plan):
            self.compile(plan, args)
        return plan

    def plain_plan(self, args: Sequence[Tensor]) -> Plan | None:
        """The plan, if it is one brief call that needs nothing of the device but its thread."""
        if (needs := self.needs) is None or needs.variables or needs.writes_variables:
            return None
        plan = self.plan_for(args)
        return None if plan.plain is None or plan.is_long else plan

    def steps(self, context: RunContext, args: Sequence[Tensor]) -> Steps:
        """Run as another function's callee."""
        plan = self.plan_for(args)
        plan.runs += 1
        return self.code_for(plan, context).steps(context, args)

    def code_for(self, plan: Plan, context: RunContext) -> Code:
        assert self.built is not None
        # Fused code would hide the node at which a NaN first appears.
        return self.built.code if context.options.check_numerics else plan.code

    def compile(self, plan: Plan, args: Sequence[Tensor]) -> Future[None]:
        """Have the plan specialised in the background. Until then it runs as it is."""
        if plan.compiling is None:
            self._compiles += 1
            plan.compiling = Future()
            specs = [
                TensorSpec(arg.dtype, arg.shape, declared.content)
                for arg, declared in zip(args, self.graph.input_specs, strict=True)
            ]
            compiler.submit(self._specialize, plan, specs)
        future: Future[None] = plan.compiling
        return future

    def _is_hot(self, plan: Plan) -> bool:
        """Each further signature has to earn its compile, so varying shapes cause no storm."""
        if self._compiles < _FREE_COMPILES:
            return plan.runs >= _HOT_RUNS or plan.seconds >= _HOT_SECONDS
        return plan.runs >= _HOT_RUNS and plan.seconds >= _SECONDS_PER_COMPILE * self._compiles

    def _specialize(self, plan: Plan, specs: Sequence[TensorSpec]) -> None:
        assert self.built is not None
        executor, context, generic, _ = self.built
        try:
            if executor.accelerate is not None and not self.is_freed:
                with abandoned_if(lambda: self.is_freed):
                    narrow = specialize(generic.graph, specs, lower=True)
                    graph = executor.accelerate(narrow, context.device)
                    code = Code(graph, executor.compile(graph, context), context)
                    plan.adopt(code, is_final=True)
        except Exception as exception:
            logger.exception("Could not compile %r, so it stays on NumPy", self.key.function)
            plan.adopt(generic, is_final=True)
            plan.compiling.set_exception(errors.from_exception(exception))
        else:
            plan.compiling.set_result(None)

    def _forget_cold_plans(self) -> None:
        ranked = sorted(self.plans.copy().items(), key=lambda entry: entry[1].runs)
        for signature, _ in ranked[: MAX_PLANS // 2]:
            self.plans.pop(signature, None)

    def _check(self, args: Sequence[Tensor]) -> None:
        graph = self.graph
        if len(args) != len(graph.arguments):
            names = ", ".join(node.name for node in graph.arguments)
            raise InvalidArgumentError(
                f"Expects {len(graph.arguments)} arguments, but {len(args)} were provided, in a "
                f"call of {graph.name}({names})"
            )
        for position, (arg, node) in enumerate(zip(args, graph.arguments, strict=True)):
            (spec,) = node.specs
            if arg.dtype != spec.dtype:
                wanted, found = describe_dtype(spec.dtype), describe_dtype(arg.dtype)
            elif not spec.admits(arg.shape):
                wanted, found = str(spec), f"shape {arg.shape}"
            else:
                continue
            raise InvalidArgumentError(
                f"Expects arg[{position}] to be {wanted} but {found} is provided, for argument "
                f"{node.name!r} of function {graph.name!r}"
            )
