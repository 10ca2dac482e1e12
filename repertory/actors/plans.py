"""How a function runs for one signature of its arguments, and how long that has been taking."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from repertory.executors.buffers import result_fixer
from repertory.executors.interpreter import interpret
from repertory.graph.graph import Graph
from repertory.graph.running import BuildContext, Program, RunContext, Steps
from repertory.graph.tensors import RESOURCE, Tensor

HOP_SECONDS = 250e-6
"""About what it costs to hand a run to another thread and get its result back."""
OVERRUN_SECONDS = 600e-6
_QUICK_RUNS_NEEDED = 2
_LONG_SECONDS = 0.005
_shape_and_dtype = operator.attrgetter("shape", "dtype")


def signature_of(args: Sequence[Tensor]) -> Hashable:
    return tuple(map(_shape_and_dtype, args))


class Code:
    """A graph and its program, with results that the caller owns."""

    def __init__(
        self, graph: Graph, program: Program, context: BuildContext, *, trusted: bool = True
    ) -> None:
        self.graph = graph
        self.program = program
        self.is_trusted = trusted
        self.fix_results = result_fixer(graph, trusted=trusted)
        self.is_contextual = any(node.op.contextual for node in graph.nodes)
        self._context = context
        self._interpreted: Program | None = None

    def steps(self, run: RunContext, args: Sequence[Tensor]) -> Steps:
        if run.observer is None:
            return self.program.steps(run, *args)
        if self._interpreted is None:  # Only the interpreter reports each node.
            self._interpreted = interpret(self.graph, self._context)
        return self._interpreted.steps(run, *args)

    def plain_function(self) -> Callable[..., Sequence[Tensor]] | None:
        """The same as one call, if it is brief and takes no variable as an argument."""
        direct, fix = self.program.direct, self.fix_results
        if direct is None or RESOURCE in self.graph.input_dtypes:
            return None
        return direct if fix is None else lambda *args: fix(direct(*args))


class Plan:
    """The loop and the device's thread both update the figures, which need not be exact."""

    __slots__ = (
        "code",
        "compiling",
        "direct",
        "is_final",
        "is_long",
        "plain",
        "quick_runs",
        "runs",
        "seconds",
    )

    def __init__(self, code: Code, *, is_final: bool) -> None:
        self.runs = 0
        self.seconds = 0.0
        self.quick_runs = 0
        self.is_long = False
        self.compiling: Any = None  # A future, once compiling has been asked for.
        self.direct: Callable[..., Sequence[Tensor]] | None = None
        """Set while a caller may skip the queue altogether, and call this."""
        self.adopt(code, is_final=is_final)

    def adopt(self, code: Code, *, is_final: bool) -> None:
        self.plain = code.plain_function() if is_final else None
        self.code = code
        self.is_final = is_final

    @property
    def is_quick(self) -> bool:
        return self.quick_runs >= _QUICK_RUNS_NEEDED

    def record(self, seconds: float) -> None:
        self.runs += 1
        self.seconds += seconds
        self.is_long = seconds > _LONG_SECONDS
        if seconds < HOP_SECONDS:
            self.quick_runs += 1
        elif seconds > OVERRUN_SECONDS or not self.is_quick:
            self.quick_runs = 0
        self.direct = self.plain if self.is_quick else None
