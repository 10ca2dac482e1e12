"""Ops that hold a graph together and compute nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from repertory.errors import InvalidArgumentError
from repertory.graph.op import Op, register
from repertory.graph.running import BuildContext
from repertory.graph.tensors import Array, ArrayNamespace, Shape, TensorSpec, as_tensor
from repertory.graph.value import Value


@register("_Arg", "-> output: T")
class Arg(Op):
    index: int
    foldable = False


@register("Const", "-> output: dtype")
class Const(Op):
    value: Array
    differentiable = False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if self.value.dtype != self.output_dtypes[0]:
            raise InvalidArgumentError(
                f"A Const of {self.output_dtypes[0]} holds a value of {self.value.dtype}"
            )

    def infer(self) -> Shape:
        return tuple(self.value.shape)

    def kernel(self, xp: ArrayNamespace) -> Array:
        return self.value


@register("Placeholder", "-> output: dtype")
class Placeholder(Op):
    shape: Shape = None
    foldable = False

    def kernel(self, xp: ArrayNamespace) -> Array:
        raise InvalidArgumentError("You must feed a value for this placeholder")


@register("NoOp", "->")
class NoOp(Op):
    def kernel(self, xp: ArrayNamespace) -> tuple[()]:
        return ()


@register("Identity Snapshot", "input: T -> output: T")
class Identity(Op):
    infers_partially = True

    def infer(self, x: Value) -> TensorSpec:
        return x.spec

    def simplify(self, x: Value) -> Value:
        return x

    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        return x

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (dy,)


@register("StopGradient", "input: T -> output: T")
class StopGradient(Op):
    """Once gradients have been taken, lowering removes it."""

    differentiable = False

    def expand(self, x: Value) -> Value:
        return x


@register("IdentityN", "input: *T -> output: *T")
@register("_ListToArray", "input: *Tin -> output: N * T")
@register("_ArrayToList", "input: N * T -> output: *out_types")
class IdentityN(Op):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if self.input_dtypes != self.output_dtypes:
            raise InvalidArgumentError(f"{self.definition.name} cannot change dtypes or lengths")

    def infer(self, xs: list[Value]) -> list[TensorSpec]:
        return [x.spec for x in xs]

    def simplify(self, xs: list[Value]) -> list[Value]:
        return xs

    def kernel(self, xp: ArrayNamespace, xs: list[Array]) -> list[Array]:
        return xs

    def gradient(self, dys: list[Value], ys: list[Value], xs: list[Value]) -> tuple[list[Value]]:
        return (dys,)


@register("FindDeviceOp", "-> device_name: string")
class FindDevice(Op):
    """Its device's canonical name."""

    foldable = False
    portable = False

    def infer(self) -> Shape:
        return ()

    def prepare(self, context: BuildContext) -> Callable[[], Array]:
        return lambda: as_tensor(context.device)
