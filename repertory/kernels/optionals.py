"""The ops on optionals, in which a branch hands its intermediates to its gradient."""

from __future__ import annotations

from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import register
from repertory.graph.tensors import VARIANT, Array, ArrayNamespace, Shape, Tensor, TensorSpec
from repertory.graph.value import Value, ops
from repertory.kernels.containers import Optional
from repertory.kernels.lists import ContainerOp


def _values(optional: Tensor) -> tuple[Tensor, ...] | None:
    if type(optional) is not Optional:
        raise InvalidArgumentError(f"Expected an optional, but got {optional!r}")
    return optional.values


@register("OptionalNone", "-> optional: variant")
class OptionalNone(ContainerOp):
    differentiable = False

    def infer(self) -> Shape:
        return ()

    def kernel(self, xp: ArrayNamespace) -> Optional:
        return Optional()


@register("OptionalFromValue", "components: *Toutput_types -> optional: variant")
class OptionalFromValue(ContainerOp):
    def infer(self, values: list[Value]) -> TensorSpec:
        return TensorSpec(VARIANT, (), values[0].spec if len(values) == 1 else None)

    def kernel(self, xp: ArrayNamespace, values: list[Tensor]) -> Optional:
        return Optional(tuple(values))

    def gradient(self, dy: Value, y: Value, values: list[Value]) -> Any:
        return (ops.OptionalGetValue(dy, output_types=self.input_dtypes),)


@register("OptionalHasValue", "optional: variant -> has_value: bool")
class OptionalHasValue(ContainerOp):
    differentiable = False

    def infer(self, optional: Value) -> Shape:
        return ()

    def kernel(self, xp: ArrayNamespace, optional: Tensor) -> Array:
        return np.bool_(_values(optional) is not None)


@register("OptionalGetValue", "optional: variant -> components: *output_types")
class OptionalGetValue(ContainerOp):
    def infer(self, optional: Value) -> Any:
        content = optional.spec.content
        is_known = content is not None and (content.dtype,) == self.output_dtypes
        return [content] if is_known else [None] * len(self.output_dtypes)

    def simplify(self, optional: Value) -> list[Value] | None:
        node = optional.node
        is_made_here = (
            node.kind == "OptionalFromValue" and node.op.input_dtypes == self.output_dtypes
        )
        return optional.operands if is_made_here else None

    def kernel(self, xp: ArrayNamespace, optional: Tensor) -> tuple[Tensor, ...]:
        if (values := _values(optional)) is None:
            raise InvalidArgumentError("The optional has no value")
        if (dtypes := tuple([value.dtype for value in values])) != self.output_dtypes:
            raise InvalidArgumentError(f"The optional holds {dtypes}, not {self.output_dtypes}")
        return values

    def gradient(self, dys: list[Value], ys: list[Value], optional: Value) -> tuple[Value]:
        pairs = zip(dys, ys, strict=True)
        return (ops.OptionalFromValue([ops.ZerosLike(y) if d is None else d for d, y in pairs]),)
