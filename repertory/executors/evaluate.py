"""Runs a function to its end on the calling thread, with no runtime and no other devices.

Loading a model does this for its initialisers, and a direct call does it for library functions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from repertory.errors import FailedPreconditionError
from repertory.executors.interpreter import interpret
from repertory.graph.attrs import FunctionRef
from repertory.graph.graph import Function, Graph
from repertory.graph.instantiate import instantiate
from repertory.graph.library import FunctionLibrary
from repertory.graph.linking import link
from repertory.graph.running import BuildContext, Call, Pause, Program, RunContext, Steps
from repertory.graph.tensors import Tensor, Variant
from repertory.graph.variables import Cell

DEVICE = "/job:localhost/replica:0/task:0/device:CPU:0"


def evaluate(
    function: Function,
    args: Sequence[Tensor],
    library: FunctionLibrary | None = None,
    *,
    cells: Iterable[Cell] = (),
    compile: Callable[[Graph, BuildContext], Program] = interpret,
) -> list[Tensor]:
    """Return copies of the results. Writes to `cells` are committed if the run succeeds."""
    functions = FunctionLibrary() if library is None else library
    callees: dict[Function, _Callee] = {}

    def callee(called: Function) -> _Callee:
        if called not in callees:
            graph = instantiate(functions, called) if isinstance(called, FunctionRef) else called
            callees[called] = entry = _Callee(link(graph, functions))
            entry.program = compile(entry.graph, BuildContext(DEVICE, {}, callee, {}))
        return callees[called]

    cells = list(cells)
    run = RunContext()
    run.variables = {cell.key: cell.value for cell in cells}
    with np.errstate(all="ignore"):
        results = _finish(callee(function).steps(run, args), run)
    for cell in cells:
        cell.value = run.writes.get(cell.key, cell.value)
    return [result if isinstance(result, Variant) else np.array(result) for result in results]


class _Callee:
    program: Program

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def steps(self, context: RunContext, args: Sequence[Tensor]) -> Steps:
        return self.program.steps(context, *args)


def _finish(steps: Steps, run: RunContext) -> Sequence[Tensor]:
    answer: Any = None
    while True:
        try:
            effect = steps.send(answer)
        except StopIteration as stop:
            results: Sequence[Tensor] = stop.value
            return results
        if isinstance(effect, Call):
            answer = _finish(effect.callee.steps(run, effect.args), run)
        elif not isinstance(effect, Pause):
            raise FailedPreconditionError("This function uses other devices: call runtime.run")
