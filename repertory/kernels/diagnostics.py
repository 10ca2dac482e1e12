"""Assertions, the time, and printing. What a graph prints goes to the `repertory` logger."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import Op, register
from repertory.graph.running import BuildContext
from repertory.graph.tensors import Array, ArrayNamespace, Tensor, TensorSpec, Variant
from repertory.graph.value import Value
from repertory.kernels.layout import read_scalar

_logger = logging.getLogger("repertory")


def _text(item: Any) -> str:
    return item.decode(errors="backslashreplace") if type(item) is bytes else str(item)


def _summary(tensors: Sequence[Tensor], limit: int) -> str:
    """The first `limit` elements of each tensor, or all of them if it is negative."""
    parts = []
    for tensor in tensors:
        if isinstance(tensor, Variant):
            parts.append(f"[{tensor!r}]")
            continue
        shown = tensor.flat[: None if limit < 0 else limit]
        parts.append(f"[{' '.join(map(_text, shown))}{'...' * (len(shown) < tensor.size)}]")
    return " ".join(parts)


class _Effect(Op):
    stateful = True
    portable = False


@register("Assert", "condition: bool, data: *T ->")
class Assert(_Effect):
    summarize: int = 3

    def simplify(self, condition: Value, data: list[Value]) -> tuple[()] | None:
        holds = condition.constant is not None and condition.shape == () and condition.constant
        return () if holds else None

    def kernel(self, xp: ArrayNamespace, condition: Array, data: list[Tensor]) -> tuple[()]:
        if not read_scalar(condition, "condition"):
            raise InvalidArgumentError(f"assertion failed: {_summary(data, self.summarize)}")
        return ()


@register("Print", "input: T, data: *U -> output: T")
class Print(_Effect):
    message: str = ""
    first_n: int = -1
    summarize: int = 3
    blocking = True  # A log handler may do anything.

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.__dict__["keeps_state"] = self.first_n >= 0

    def infer(self, x: Value, data: list[Value]) -> TensorSpec:
        return x.spec

    def prepare(self, context: BuildContext) -> Callable[..., Tensor]:
        state = context.state if self.keeps_state else {}

        def log(x: Tensor, data: list[Tensor]) -> Tensor:
            state["count"] = count = state.get("count", 0) + 1
            if self.first_n < 0 or count <= self.first_n:
                _logger.info("%s%s", self.message, _summary(data, self.summarize))
            return x

        return log

    def gradient(self, dy: Value, y: Value, x: Value, data: list[Value]) -> tuple[Value]:
        return (dy,)


@register("Timestamp", "-> ts: double")
class Timestamp(_Effect):
    differentiable = False

    def infer(self) -> tuple[()]:
        return ()

    def kernel(self, xp: ArrayNamespace) -> Array:
        return np.float64(time.time())


@register("PrintV2", "input: string ->")
class PrintV2(_Effect):
    blocking = True

    def kernel(self, xp: ArrayNamespace, text: Array) -> tuple[()]:
        _logger.info("%s", _text(read_scalar(text, "input")))
        return ()
