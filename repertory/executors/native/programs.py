"""Compiles a region to a program, and defines the ops that run one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from repertory.executors.interpreter import interpret
from repertory.executors.native import jit
from repertory.executors.native.coalescing import coalesce
from repertory.executors.native.driver import Driver
from repertory.executors.native.entry import Description
from repertory.executors.native.fusion import fuse
from repertory.executors.native.ir import Module
from repertory.executors.native.plan import Plan
from repertory.executors.native.stages import form_stages
from repertory.executors.native.steps import Move
from repertory.executors.native.target import Target
from repertory.executors.native.updates import read_before_updates
from repertory.graph.graph import Graph
from repertory.graph.op import OPS, Op, register
from repertory.graph.running import PAUSE, BuildContext, RunContext, Steps
from repertory.graph.tensors import Tensor, Variant

_WORTH_RELEASING_GIL = 30_000  # Nanoseconds.
_SIGNATURE = "inputs: *Tin -> outputs: *Tout"


class NativeProgram(Variant):
    """`region` is the graph that it computes. When a run fails, that graph finds the error."""

    __slots__ = ("cost", "description", "is_brief", "region")

    def __init__(self, region: Graph, target: Target, threads: int) -> None:
        module, driver = write_program(region, target, threads)
        self.region = region
        self.cost = driver.cost
        self.is_brief = driver.is_brief
        self.description = Description(
            jit.load(module, ["main"]),
            region.input_specs,
            region.output_specs,
            driver.frame_bytes,
            [buffer.contents() for buffer in driver.constants if buffer.contents],
            releases_gil=driver.cost > _WORTH_RELEASING_GIL,
        )

    def __repr__(self) -> str:
        kinds = dict.fromkeys(node.kind for node in self.region.body if node.kind != "Const")
        return f"<{' '.join(kinds)}>"

    def as_op(self) -> Op:
        attrs = {
            "program": self,
            "Tin": tuple(spec.dtype for spec in self.region.input_specs),
            "Tout": tuple(spec.dtype for spec in self.region.output_specs),
        }
        return OPS["_Native" if self.is_brief else "_ResumableNative"].bind(attrs)


def write_program(region: Graph, target: Target, threads: int) -> tuple[Module, Driver]:
    plan = Plan(target, threads)
    arguments = [plan.new_like(spec) for spec in region.input_specs]
    results = plan.lower_graph(region, arguments)
    inputs = [view.buffer for view in arguments]
    outputs = [plan.new_like(spec).buffer for spec in region.output_specs]
    for result, output in zip(results, outputs, strict=True):
        plan.add(Move(plan.buffer_of(result), output))
    read_before_updates(plan.items)
    fuse(plan.items, set(outputs), target)
    coalesce(plan.items, outputs, target)
    form_stages(plan.items, outputs, threads)
    module = Module(target)
    return module, Driver(module, plan.items, inputs, outputs, threads)


@register("_Native", _SIGNATURE)
class Native(Op):
    program: NativeProgram
    fresh = True
    foldable = False
    portable = False

    def infer(self, inputs: Sequence[Any]) -> Any:
        return self.program.region.output_specs

    def prepare(self, context: BuildContext) -> Any:
        replay = functools.partial(_finish, _replayer(self.program.region, context))
        return self.program.description.builtin(replay)


@register("_ResumableNative", _SIGNATURE)
class ResumableNative(Native):
    resumable = True

    def prepare(self, context: BuildContext) -> Callable[..., Steps]:
        replay = _replayer(self.program.region, context)
        advance = self.program.description.builtin(lambda inputs: None)

        def steps(run: RunContext, inputs: list[Tensor]) -> Steps:
            state = advance(inputs)
            while type(state) is list:
                if perf_counter() > run.deadline:
                    yield PAUSE
                state = advance(state)
            return (yield from replay(run, inputs)) if state is None else state

        return steps


def _replayer(region: Graph, context: BuildContext) -> Callable[..., Steps]:
    """The interpreter gives the very error that the NumPy kernels would."""

    def replay(run: RunContext, inputs: list[Tensor]) -> Steps:
        results = yield from interpret(region, context).steps(run, *inputs)
        return tuple([result.copy() for result in results])

    return replay


def _finish(replay: Callable[..., Steps], inputs: list[Tensor]) -> Any:
    steps = replay(RunContext(), inputs)
    while True:
        try:
            next(steps)
        except StopIteration as stop:
            return stop.value
