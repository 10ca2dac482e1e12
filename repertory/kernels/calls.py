"""Calls on this device and on others, and the two ends of an edge between devices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from repertory.errors import InvalidArgumentError
from repertory.graph import running
from repertory.graph.attrs import FunctionRef
from repertory.graph.graph import Function, Graph
from repertory.graph.instantiate import SYMBOLIC_GRADIENT
from repertory.graph.op import Op, register
from repertory.graph.running import BuildContext, RunContext, Steps
from repertory.graph.tensors import DType, Shape, Tensor, Variant, dtype_name


def check_dtypes(what: str, found: Sequence[Any], wanted: Sequence[DType]) -> None:
    """`found` holds tensors or specs."""
    dtypes = tuple([item.dtype for item in found])
    if dtypes != tuple(wanted):
        raise InvalidArgumentError(
            f"{what} ({', '.join(map(dtype_name, dtypes))}), but the node expects "
            f"({', '.join(map(dtype_name, wanted))})"
        )


class Resumable(Op):
    resumable = True
    portable = False


@register("_Call PartitionedCall StatefulPartitionedCall", "args: *Tin -> output: *Tout")
class Call(Resumable):
    """Most calls are inlined, so only the rest ever reach this kernel."""

    f: Function

    def callee(self) -> Function:
        return self.f

    def check(self, callee: Graph) -> None:
        check_dtypes(f"Function {self.f.name} takes", callee.input_specs, self.input_dtypes)
        check_dtypes(f"Function {self.f.name} returns", callee.output_specs, self.output_dtypes)

    def prepare(self, context: BuildContext) -> Callable[..., Steps]:
        function = self.callee()
        if isinstance(function, Graph):
            self.check(function)
            steps = context.program(function).steps
            return lambda run, args: steps(run, *args)
        callee = context.callee(function)
        self.check(callee.graph)

        def call(run: RunContext, args: list[Tensor]) -> Steps:
            results: Sequence[Tensor] = yield running.Call(callee, args)
            return results

        return call


@register(SYMBOLIC_GRADIENT, "input: *Tin -> output: *Tout")
class SymbolicGradient(Call):
    """For `f(x...) -> (y...)`, takes `(x..., dy...)` and returns `(dx...)`."""

    def callee(self) -> Function:
        return FunctionRef(SYMBOLIC_GRADIENT, {"f": self.f})

    def check(self, callee: Graph) -> None:
        if len(callee.outputs) != len(self.output_dtypes):
            raise InvalidArgumentError(
                f"SymGrad expects to return {len(self.output_dtypes)} tensor(s), but the gradient "
                f"of {self.f.name} has {len(callee.outputs)}"
            )
        super().check(callee)


@register("RemoteCall", "target: string, args: *Tin -> output: *Tout")
class RemoteCall(Resumable):
    """Before it runs, `graph.overlap` splits it in two, so that independent calls overlap."""

    f: Function
    stateful = True


class _Ticket(Variant):
    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


@register("_RemoteStart", "target: string, args: *Tin -> ticket: variant")
class RemoteStart(Resumable):
    f: Function
    stateful = True

    def prepare(self, context: BuildContext) -> Callable[..., Any]:
        function = self.f
        assert isinstance(function, FunctionRef)

        def start(run: RunContext, target: Tensor, args: list[Tensor]) -> Any:
            if target.shape != ():
                raise InvalidArgumentError(f"The target must be a scalar, not {target.shape}")
            name = target.item().decode(errors="replace")
            return _Ticket((yield running.StartRemote(name, function, args)))

        return start


@register("_RemoteWait", "ticket: variant -> output: *Tout")
class RemoteWait(Resumable):
    function: str
    stateful = True

    def prepare(self, context: BuildContext) -> Callable[..., Steps]:
        def wait(run: RunContext, ticket: _Ticket) -> Steps:
            results: Sequence[Tensor] = yield running.Wait(ticket.value)
            check_dtypes(f"Function {self.function} returned", results, self.output_dtypes)
            return results

        return wait


@register("_Send", "tensor: T ->")
class Send(Resumable):
    key: str
    stateful = True

    def prepare(self, context: BuildContext) -> Callable[..., Steps]:
        def send(run: RunContext, tensor: Tensor) -> Steps:
            yield running.Send(self.key, tensor)
            return ()

        return send


@register("_Recv", "-> tensor: tensor_type")
class Recv(Resumable):
    key: str
    shape: Shape = None
    stateful = True

    def infer(self) -> Shape:
        return self.shape

    def prepare(self, context: BuildContext) -> Callable[..., Any]:
        def receive(run: RunContext) -> Any:
            return (yield running.Recv(self.key))

        return receive
