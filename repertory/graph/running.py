"""What a kernel can ask of whoever builds and runs it: two contexts, and the effects it yields."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from repertory.errors import CancelledError, FailedPreconditionError
from repertory.graph.attrs import FunctionRef
from repertory.graph.graph import Graph, Node
from repertory.graph.tensors import ResourceHandle, Tensor
from repertory.graph.variables import Resident, is_owned
from repertory.mailbox.cancellation import Flag


class Pause:
    """Yield `PAUSE` once the clock passes `context.deadline`. The run may be cancelled there."""


PAUSE = Pause()


class Call(NamedTuple):
    """Run a callee on this device, in this transaction. The answer is its results."""

    callee: Callee
    args: Sequence[Tensor]


class StartRemote(NamedTuple):
    """Start a function on `target`, which may be partial. The answer is a ticket for `Wait`."""

    target: str
    function: FunctionRef
    args: Sequence[Tensor]


class Wait(NamedTuple):
    """The answer is the results of a `StartRemote`."""

    ticket: Any


class Send(NamedTuple):
    key: str
    tensor: Tensor


class Recv(NamedTuple):
    key: str


Effect: TypeAlias = Pause | Call | StartRemote | Wait | Send | Recv
Steps: TypeAlias = Generator[Effect, Any, Sequence[Tensor]]


class RunOptions(NamedTuple):
    """Nested and remote calls inherit these."""

    collect_stats: bool = False
    check_numerics: bool = False
    run_all_kernels_inline: bool = False
    compile_first: bool = False
    """The run waits until its signature has been compiled."""


Observer: TypeAlias = Callable[[Graph, Node, Sequence[Tensor], Sequence[Tensor], float], None]
"""Called after each node with its graph, its inputs, its outputs and the time it began."""


class RunContext:
    """One run's view of the world. Variable writes stay here until the device commits them."""

    __slots__ = ("cancellation", "deadline", "observer", "options", "variables", "writes")

    def __init__(
        self,
        cancellation: Flag | None = None,
        options: RunOptions = RunOptions(),  # noqa: B008 (immutable)
        observer: Observer | None = None,
    ) -> None:
        self.cancellation = cancellation
        self.options = options
        self.observer = observer
        self.deadline = float("inf")  # On the clock of `time.perf_counter`.
        self.variables: dict[str, Tensor] = {}
        self.writes: dict[str, Tensor] = {}

    def check_cancelled(self) -> None:
        if self.cancellation is not None and self.cancellation.requested:
            raise CancelledError("The call was cancelled")

    def read(self, handle: ResourceHandle) -> Tensor:
        """The value is read-only."""
        if (value := self.variables.get(handle.key)) is None:
            raise _absent(handle)
        return value.on_host() if type(value) is Resident else value

    def write(self, handle: ResourceHandle, value: Tensor) -> None:
        """Nothing else may ever write to `value`."""
        if is_owned(handle.key) and handle.key not in self.variables:
            raise _absent(handle)
        self.variables[handle.key] = self.writes[handle.key] = value


def _absent(handle: ResourceHandle) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"Variable {handle.key!r} is not on this device, or was never given a value. "
        "A variable has one copy: run the code that uses it on the device that holds it."
    )


class Program(NamedTuple):
    """A graph that is ready to run. Its results may alias its arguments or constants.

    Both callables take a `RunContext`, then the arguments. `direct`, where there is one, does the
    same work without ever yielding, and is known to be brief.
    """

    steps: Callable[..., Steps]
    direct: Callable[..., Sequence[Tensor]] | None = None


class Callee(Protocol):
    """A library function that was not inlined, instantiated on this device."""

    @property
    def graph(self) -> Graph: ...

    def steps(self, context: RunContext, args: Sequence[Tensor]) -> Steps: ...


class BuildContext(NamedTuple):
    """Given to executor factories and to `Op.prepare`."""

    device: str
    metadata: Mapping[str, Any]
    """What the runtime was opened with, such as a name and a version."""
    callee: Callable[[FunctionRef], Callee]
    states: dict[str, dict[str, Any]]
    """Kernel state by node. It lasts as long as the handle, however often kernels are rebuilt."""
    path: str = ""
    """The node being prepared, under the nodes that hold its graph."""
    compile: Callable[[Graph, BuildContext], Program] | None = None

    @property
    def state(self) -> dict[str, Any]:
        """This node's own state. An op that uses it sets `keeps_state`."""
        return self.states.setdefault(self.path, {})

    def program(self, graph: Graph) -> Program:
        """Prepare a branch or a loop body with the executor that is preparing this node."""
        assert self.compile is not None
        return self.compile(graph, self._replace(path=f"{self.path}/{graph.name}/"))
