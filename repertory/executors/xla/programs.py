"""Regions and loops as XLA executables, and the ops that run them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from repertory.executors.interpreter import interpret
from repertory.executors.xla.lowering import Lowering, placeholders
from repertory.executors.xla.memory import on_device
from repertory.graph.control_flow import invariants
from repertory.graph.graph import Graph
from repertory.graph.op import OPS, Op, register
from repertory.graph.running import PAUSE, BuildContext, RunContext, Steps
from repertory.graph.tensors import INT64, Array, TensorSpec, Variant

_MAX_INLINE_ELEMENTS = 256
_SECONDS_PER_STRETCH = 0.002
_SIGNATURE = "inputs: *Tin -> outputs: *Tout"


class XlaProgram(Variant):
    """`region` is the graph that it computes. When a check fails, that graph finds the error."""

    __slots__ = ("_executable", "_weights", "device", "region")

    def __init__(
        self,
        region: Graph,
        device: Any,
        function: Callable[[Lowering, Sequence[Array]], Any],
        specs: Sequence[TensorSpec],
    ) -> None:
        self.region = region
        self.device = device
        constants = [node.op for node in region.walk() if node.kind == "Const"]
        large = [op for op in constants if op.attrs["value"].size > _MAX_INLINE_ELEMENTS]
        self._weights = [on_device(op.attrs["value"], device) for op in large]

        def traced(weights: Sequence[Array], *args: Array) -> Any:
            lowering = Lowering(dict(zip(large, weights, strict=True)))
            results = function(lowering, args)
            return results, None if lowering.is_valid is True else lowering.is_valid

        sharding = jax.sharding.SingleDeviceSharding(device)
        jitted = jax.jit(traced, out_shardings=sharding)
        self._executable = jitted.lower(self._weights, *placeholders(specs, sharding)).compile()

    def __call__(self, *args: Array) -> Any:
        """The results, or None if a check failed. It waits, as the arguments are only borrowed."""
        with jax.enable_x64(True):
            results, is_valid = self._executable(self._weights, *args)
        for result in results:
            result.block_until_ready()
        return results if is_valid is None or is_valid else None

    def replay(self, context: BuildContext, run: RunContext, args: Sequence[Array]) -> Steps:
        results = yield from interpret(self.region, context).steps(run, *map(np.asarray, args))
        with jax.enable_x64(True):
            return [jax.device_put(np.array(result), self.device) for result in results]

    def __repr__(self) -> str:
        kinds = dict.fromkeys(node.kind for node in self.region.body if node.kind != "Const")
        return f"<{' '.join(kinds)}>"

    def as_op(self, name: str) -> Op:
        region = self.region
        attrs = {"program": self, "Tin": region.input_dtypes, "Tout": region.output_dtypes}
        return OPS[name].bind(attrs)


def compile_region(region: Graph, device: Any) -> Op:
    def compute(lowering: Lowering, args: Sequence[Array]) -> list[Array]:
        return lowering.graph(region, args)

    return XlaProgram(region, device, compute, region.input_specs).as_op("_Xla")


def compile_loop(region: Graph, cond: Graph, body: Graph, device: Any) -> Op:
    """`region` holds just the loop. Its program takes a limit on trips, and tells if it is done."""
    changing = _changing(body)

    def stretch(lowering: Lowering, args: Sequence[Array]) -> list[Array]:
        limit, *initial = args

        def carry(trips: Array, trace: Lowering, state: Sequence[Array]) -> Any:
            (more,) = trace.graph(cond, state)
            return trips, more != 0, jnp.asarray(trace.is_valid), [state[i] for i in changing]

        def trip(carried: Any) -> Any:
            trace, state = Lowering(lowering.weights), _updated(initial, changing, carried[3])
            return carry(carried[0] + 1, trace, trace.graph(body, state))

        first = carry(jnp.zeros_like(limit), Lowering(lowering.weights), initial)
        _, more, is_valid, state = lax.while_loop(
            lambda c: (c[0] < limit) & c[1] & c[2], trip, first
        )
        lowering.require(is_valid)
        return [more, *state]

    specs = [TensorSpec(INT64, ()), *region.input_specs]
    return XlaProgram(region, device, stretch, specs).as_op("_XlaLoop")


def _changing(body: Graph) -> list[int]:
    return sorted(set(range(len(body.arguments))) - invariants(body))


def _updated(state: Sequence[Array], positions: list[int], values: Sequence[Array]) -> list[Array]:
    changed = dict(zip(positions, values, strict=True))
    return [changed.get(position, value) for position, value in enumerate(state)]


@register("_Xla", _SIGNATURE)
class XlaRegion(Op):
    program: XlaProgram
    foldable = False
    portable = False
    resumable = True

    def prepare(self, context: BuildContext) -> Callable[..., Steps]:
        program = self.program

        def steps(run: RunContext, inputs: list[Array]) -> Steps:
            results = program(*inputs)
            return (yield from program.replay(context, run, inputs)) if results is None else results

        return steps


@register("_XlaLoop", _SIGNATURE)
class XlaLoop(XlaRegion):
    """It runs in stretches of a few milliseconds, between which it can pause or be cancelled."""

    def prepare(self, context: BuildContext) -> Callable[..., Steps]:
        program = self.program
        changing = _changing(program.region.body[0].attrs["body"])
        trips = 1

        def steps(run: RunContext, inputs: list[Array]) -> Steps:
            nonlocal trips
            with jax.enable_x64(True):
                state = jax.device_put(inputs, program.device, may_alias=False)
            while True:
                began = perf_counter()
                if (results := program(np.int64(trips), *state)) is None:
                    return (yield from program.replay(context, run, state))
                state = _updated(state, changing, results[1:])
                if not results[0]:
                    return state
                fitting = trips * _SECONDS_PER_STRETCH / (perf_counter() - began)
                trips = max(1, min(4 * trips, int(fitting)))
                yield PAUSE

        return steps
