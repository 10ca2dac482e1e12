"""Ops that only the model loaders write."""

from __future__ import annotations

from typing import Any

import numpy as np

from repertory.graph.op import Op, register
from repertory.graph.tensors import Array, ArrayNamespace, Shape
from repertory.graph.value import Value


@register("_CustomGradient", "input: *T -> output: *T")
class CustomGradient(Op):
    """Passes its inputs on. Their gradients are what `rule`, a `GradientRule`, says."""

    label: str  # Rules compare equal, so this tells them apart.
    rule: Any

    def expand(self, xs: list[Value]) -> list[Value]:
        return xs

    def gradient(self, dys: list[Value], ys: list[Value], xs: list[Value]) -> tuple[list[Any]]:
        return (self.rule.apply(dys, ys, xs),)


@register("_RoundToBfloat16", "x: float -> y: float")
class RoundToBfloat16(Op):
    """Keeps the upper half of each float32, rounding ties to even."""

    fresh = True
    portable = False

    def infer(self, x: Value) -> Shape:
        return x.spec.shape

    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        bits = np.asarray(x).view(np.uint32)
        rounded = np.asarray((bits + (0x7FFF + (bits >> 16 & 1))) & 0xFFFF0000)
        return np.where(np.isnan(x), x, rounded.view(np.float32))

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (dy,)
