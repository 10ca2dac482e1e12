"""Executors by name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from repertory.errors import AlreadyExistsError, InternalError, NotFoundError
from repertory.executors.generated import generate
from repertory.executors.interpreter import interpret
from repertory.graph.graph import Graph
from repertory.graph.running import BuildContext, Program, RunContext, Steps
from repertory.graph.tensors import Tensor, as_tensor

Factory: TypeAlias = Callable[[Graph, BuildContext], Program | Callable[..., Sequence[Tensor]]]


class Executor(NamedTuple):
    compile: Callable[[Graph, BuildContext], Program]
    accelerate: Callable[[Graph, str], Graph] | None = None
    """Rewrites a graph of known shapes for a device. It runs on the compiler thread, once hot."""
    blocks: bool = False
    """Its programs may wait for anything, so they never run on the event loop."""
    is_ours: bool = True
    """The results of other people's executors are copied."""


def _compile_natively(graph: Graph, device: str) -> Graph:
    from repertory.executors.native import compile_graph

    return compile_graph(graph)


def _generate_for_xla(graph: Graph, context: BuildContext) -> Program:
    from repertory.executors.xla.devices import require_jax

    require_jax()
    return generate(graph, context)


def _compile_with_xla(graph: Graph, device: str) -> Graph:
    from repertory.executors.xla.compiling import compile_graph

    return compile_graph(graph, device)


_executors = {
    "DEFAULT": Executor(generate, _compile_natively),
    "SINGLE_THREADED_EXECUTOR": Executor(interpret),
    "XLA": Executor(_generate_for_xla, _compile_with_xla, blocks=True),
}


def register_executor(name: str, factory: Factory) -> None:
    """Offer `factory` as an `executor_type`, in this process.

    `factory(graph, context)` is called off the event loop, once for each instantiated function. It
    returns a function from the arguments to a sequence of results or, to be able to pause, call
    other functions and use variables, a `Program`.
    """
    if not name or name in _executors:
        raise AlreadyExistsError(f"An executor named {name!r} is already registered")

    def compile(graph: Graph, context: BuildContext) -> Program:
        made = factory(graph, context)
        if isinstance(made, Program):
            return made

        def steps(run: RunContext, *args: Tensor) -> Steps:
            results = [as_tensor(result) for result in made(*args)]
            if len(results) != len(graph.outputs):
                raise InternalError(
                    f"Executor {name} gave {len(results)} results for the {len(graph.outputs)} of "
                    f"function {graph.name!r}, so a Retval does not have value"
                )
            return results
            yield  # This makes it a generator.

        return Program(steps)

    _executors[name] = Executor(compile, blocks=True, is_ours=False)


def find_executor(name: str) -> Executor:
    if (executor := _executors.get(name or "DEFAULT")) is None:
        raise NotFoundError(
            f"No executor factory registered for the given executor type: {name}. "
            f"Registered factories are {', '.join(sorted(_executors))}."
        )
    return executor
