"""Reading and assigning variables, within the run's transaction."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from repertory.errors import InvalidArgumentError, UnimplementedError
from repertory.graph.op import Op, register
from repertory.graph.running import BuildContext, RunContext
from repertory.graph.tensors import (
    RESOURCE,
    DType,
    ResourceHandle,
    Shape,
    Tensor,
    TensorSpec,
    Variant,
    describe_dtype,
    frozen,
)
from repertory.graph.value import Value


@register("VarHandleOp", "-> resource: resource")
class VarHandle(Op):
    dtype: DType
    shape: Shape = None
    shared_name: str = ""
    foldable = False
    portable = False
    differentiable = False

    def infer(self) -> TensorSpec:
        return TensorSpec(RESOURCE, (), TensorSpec(self.dtype, self.shape))

    def prepare(self, context: BuildContext) -> Callable[[], ResourceHandle]:
        handle = ResourceHandle(self.shared_name)
        return lambda: handle


@register("Variable VariableV2", "-> ref: dtype")
class ReferenceVariable(Op):
    shape: Shape = None
    shared_name: str = ""
    stateful = True

    def prepare(self, context: BuildContext) -> Callable[..., Any]:
        raise UnimplementedError(
            "Reference variables run only in loaded models; in a FunctionDef, use VarHandleOp"
        )


class VariableOp(Op):
    """The base of ops that touch variables. They define `apply(run, *inputs)`."""

    stateful = True
    contextual = True
    portable = False
    apply: ClassVar[Callable[..., Any]]

    def prepare(self, context: BuildContext) -> Callable[..., Any]:
        kernel: Callable[..., Any] = self.apply
        return kernel

    def read(self, run: RunContext, handle: ResourceHandle) -> Tensor:
        """The variable's value, checked against this node's `dtype` or `T`."""
        value = run.read(handle)
        wanted = self.attrs["dtype" if "dtype" in self.attrs else "T"]
        if value.dtype != wanted:
            raise InvalidArgumentError(
                f"Variable {handle.key!r} holds {describe_dtype(value.dtype)}, not "
                f"{describe_dtype(wanted)}"
            )
        return value

    def store(self, run: RunContext, handle: ResourceHandle, new_array: Tensor) -> tuple[()]:
        """Assign an array that this kernel has just made, so that it needs no copy."""
        array = np.asarray(new_array)
        array.flags.writeable = False
        run.write(handle, array)
        return ()


@register("ReadVariableOp", "resource: resource -> value: dtype")
class ReadVariable(VariableOp):
    def infer(self, handle: Value) -> Shape:
        return handle.spec.content.shape if handle.spec.content else None

    def apply(self, run: RunContext, handle: ResourceHandle) -> Tensor:
        return self.read(run, handle)


@register("AssignVariableOp", "resource: resource, value: dtype ->")
class AssignVariable(VariableOp):
    writes_variables = True

    def apply(
        self, run: RunContext, handle: ResourceHandle, value: Tensor, out: Tensor | None = None
    ) -> tuple[()]:
        """`out` is the value again, if the executor knows that nothing else has it."""
        if out is not None:
            return self.store(run, handle, out)
        run.write(handle, value if isinstance(value, Variant) else frozen(value))
        return ()


@register("AssignAddVariableOp AssignSubVariableOp", "resource: resource, value: dtype ->")
class UpdateVariable(VariableOp):
    writes_variables = True

    def apply(self, run: RunContext, handle: ResourceHandle, change: Tensor) -> tuple[()]:
        value = self.read(run, handle)
        if value.shape != change.shape:
            raise InvalidArgumentError(
                f"Cannot update variable with shape {list(value.shape)} using a tensor with shape "
                f"{list(change.shape)}; the shapes must be equal"
            )
        is_add = self.definition.name == "AssignAddVariableOp"
        return self.store(run, handle, value + change if is_add else value - change)
