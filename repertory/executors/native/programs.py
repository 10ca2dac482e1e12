"""Compiles a region to a program, and defines the ops that run one."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Generator, Sequence
from time import perf_counter
from typing import Any

from repertory.executors.compiler_thread import abandoned_if, compiler
from repertory.executors.generated import generate
from repertory.executors.interpreter import interpret
from repertory.executors.native import jit
from repertory.executors.native.coalescing import coalesce
from repertory.executors.native.driver import Driver
from repertory.executors.native.entry import Description
from repertory.executors.native.fusion import fuse
from repertory.executors.native.layouts import NOT_WORTH_COPYING, Layout, is_awkward
from repertory.executors.native.modules import Module
from repertory.executors.native.moves import carry_out_moves
from repertory.executors.native.plan import Plan, UnsupportedError
from repertory.executors.native.stages import form_stages
from repertory.executors.native.steps import Move
from repertory.executors.native.target import Target
from repertory.executors.native.updates import read_before_updates
from repertory.executors.native.views import View
from repertory.graph.graph import Graph
from repertory.graph.op import OPS, Op, register
from repertory.graph.running import PAUSE, BuildContext, RunContext, Steps
from repertory.graph.tensors import Tensor, Variant

_WORTH_RELEASING_GIL = 30_000  # Nanoseconds.
_SIGNATURE = "inputs: *Tin -> outputs: *Tout"
_MAX_VARIANTS = 8
_MAX_COST_PER_COPIED = 10  # Nanoseconds an element. Beyond this, a copy is lost in the work.

Layouts = tuple[Layout | None, ...]


class NativeProgram(Variant):
    """`region` is the graph that it computes. When a run fails, that graph finds the error.

    An input that has a layout is passed as its span.
    """

    __slots__ = ("_compile", "_variants", "cost", "description", "is_brief", "region")

    def __init__(self, region: Graph, target: Target, threads: int, layouts: Layouts = ()) -> None:
        module, driver, inputs, outputs = write_program(region, target, threads, layouts)
        self.region = region
        self.cost = driver.cost
        self.is_brief = driver.is_brief
        self.description = Description(
            jit.load(module, ["main"]),
            inputs,
            outputs,
            driver.frame_bytes,
            [buffer.contents() for buffer in driver.constants if buffer.contents],
            releases_gil=driver.cost > _WORTH_RELEASING_GIL,
        )
        self._compile = functools.partial(NativeProgram, region, target, threads)
        self._variants: dict[Layouts, Any] = {}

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

    def builtin(self) -> Any:
        """It gives None if it could not run, or failed."""
        return self.description.builtin(lambda inputs: None)

    def variant_for(self, layouts: Layouts) -> Any:
        """The builtin for inputs that lie like this, once compiled, if that beats copying them."""
        if layouts not in self._variants and len(self._variants) < _MAX_VARIANTS:
            copied = sum(math.prod(layout.shape) for layout in layouts if layout)
            if copied * _MAX_COST_PER_COPIED > self.cost:
                self._variants[layouts] = None
                compiler.submit(self._add_variant, layouts)
        return self._variants.get(layouts)

    def _add_variant(self, layouts: Layouts) -> None:
        with abandoned_if(lambda: False), contextlib.suppress(UnsupportedError):
            self._variants[layouts] = self._compile(layouts).builtin()


def write_program(
    region: Graph, target: Target, threads: int, layouts: Layouts = ()
) -> tuple[Module, Driver, list[View], list[View]]:
    """The views are those of the arrays that it takes and gives."""
    plan = Plan(target, threads)
    pairs = list(itertools.zip_longest(region.input_specs, layouts))
    inputs = [plan.new_like(layout.span if layout else spec) for spec, layout in pairs]
    arguments = [
        layout.view(view.buffer) if layout else view
        for view, (_, layout) in zip(inputs, pairs, strict=True)
    ]
    outputs = [_output_for(plan, result) for result in plan.lower_graph(region, arguments)]
    buffers = [view.buffer for view in outputs]
    read_before_updates(plan.items)
    fuse(plan.items, set(buffers), target)
    coalesce(plan.items, buffers)
    carry_out_moves(plan, plan.items)
    form_stages(plan.items, buffers, threads)
    module = Module(target)
    driver = Driver(module, plan.items, [view.buffer for view in inputs], buffers, threads)
    return module, driver, inputs, outputs


def _output_for(plan: Plan, result: View) -> View:
    """A large result that was computed in another order than C's stays in that order."""
    order = result.memory_order
    if result.buffer.nbytes < NOT_WORTH_COPYING or not result.transpose(order).is_whole:
        order = sorted(order)
    result = result.transpose(order)
    output = plan.new(result.dtype, result.shape)
    plan.add(Move(plan.buffer_of(result), output.buffer))
    return output.untranspose(order)


@register("_Native", _SIGNATURE)
class Native(Op):
    program: NativeProgram
    fresh = True
    foldable = False
    portable = False

    def infer(self, inputs: Sequence[Any]) -> Any:
        return self.program.region.output_specs

    def prepare(self, context: BuildContext) -> Any:
        slow_path = functools.partial(_fall_back, self.program, context)
        return self.program.description.builtin(lambda xs: _finish(slow_path(RunContext(), xs)))


@register("_ResumableNative", _SIGNATURE)
class ResumableNative(Native):
    resumable = True

    def prepare(self, context: BuildContext) -> Callable[..., Steps]:
        program, advance = self.program, self.program.builtin()

        def steps(run: RunContext, inputs: list[Tensor]) -> Steps:
            results: Sequence[Tensor] | None = yield from _drive(advance, run, inputs)
            if results is None:
                results = yield from _fall_back(program, context, run, inputs)
            return results

        return steps


def _drive(advance: Any, run: RunContext, inputs: list[Any]) -> Generator[Any, Any, Any]:
    state = advance(inputs)
    while type(state) is list:
        if perf_counter() > run.deadline:
            yield PAUSE
        state = advance(state)
    return state


def _fall_back(
    program: NativeProgram, context: BuildContext, run: RunContext, inputs: list[Any]
) -> Steps:
    """For awkward inputs, and for failures: NumPy's kernel raises its own error."""
    results = None
    shapes = [spec.shape for spec in program.region.input_specs]
    if any(map(is_awkward, inputs)) and [x.shape for x in inputs] == shapes:
        layouts = tuple(map(Layout.of, inputs))
        variant = program.variant_for(layouts)
        if variant or not any(layout and layout.is_too_large_to_copy for layout in layouts):
            given = [
                layout.span_of(x) if variant and layout else x.copy() if is_awkward(x) else x
                for x, layout in zip(inputs, layouts, strict=True)
            ]
            results = yield from _drive(variant or program.builtin(), run, given)
    if results is None:
        executor = generate if program.region.depth else interpret  # A loop repays generating.
        results = yield from executor(program.region, context).steps(run, *inputs)
        results = [result.copy() for result in results]
    return tuple(results)


def _finish(steps: Steps) -> Any:
    while True:
        try:
            next(steps)
        except StopIteration as stop:
            return stop.value
