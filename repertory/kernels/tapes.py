"""The ops that backpropagation adds: tapes of forward values, and a gradient that is missing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import numpy as np

from repertory import errors
from repertory.errors import InvalidArgumentError
from repertory.graph.activity import DIFFERENTIABLE
from repertory.graph.op import Op, register
from repertory.graph.tensors import (
    NOTHING,
    VARIANT,
    ArrayNamespace,
    DType,
    Tensor,
    TensorSpec,
    Variant,
)
from repertory.graph.value import Value, ops


class Tape(Variant):
    """An immutable stack. Its gradient is a tape too, on which what is missing counts as zeros."""

    __slots__ = ("last", "rest")

    def __init__(self, last: Tensor = None, rest: Tape | None = None) -> None:
        self.last = last
        self.rest = rest

    @classmethod
    def of(cls, items: Iterable[Tensor]) -> Self:
        """Invert `items`."""
        tape = cls()
        for item in reversed(list(items)):
            tape = cls(item, tape)
        return tape

    def items(self) -> Iterator[Tensor]:
        """The last pushed comes first."""
        tape = self
        while tape.rest is not None:
            yield tape.last
            tape = tape.rest

    def zeros_like(self) -> Tape:
        return Tape()

    def __add__(self, other: Tape) -> Tape:
        if self.rest is None or other.rest is None:
            return other if self.rest is None else self
        short, long = sorted([list(self.items()), list(other.items())], key=len)
        return Tape.of([a + b for a, b in zip(short, long, strict=False)] + long[len(short) :])

    def flatten(self) -> tuple[Tensor, ...]:
        return tuple(x if isinstance(x, Variant) else np.asarray(x) for x in self.items())

    @classmethod
    def unflatten(cls, parts: Any) -> Self:
        if not all(isinstance(part, np.ndarray | Variant) for part in parts):
            raise InvalidArgumentError("A tape holds only tensors")
        return cls.of(parts)


def _check(tape: Tensor) -> None:
    if type(tape) is not Tape:
        raise InvalidArgumentError(f"Expected a tape, not a {type(tape).__name__}")


class _TapeOp(Op):
    portable = False
    infers_partially = True


@register("_EmptyTape", "-> tape: variant")
class EmptyTape(_TapeOp):
    differentiable = False

    def infer(self) -> TensorSpec:
        return TensorSpec(VARIANT, (), NOTHING)

    def kernel(self, xp: ArrayNamespace) -> Tape:
        return Tape()


@register("_TapePush", "tape: variant, item: T -> longer: variant")
class TapePush(_TapeOp):
    def infer(self, tape: Value, item: Value) -> TensorSpec:
        return tape.spec.join(TensorSpec(VARIANT, (), item.spec))._replace(shape=())

    def kernel(self, xp: ArrayNamespace, tape: Tape, item: Tensor) -> Tape:
        _check(tape)
        return Tape(item, tape)

    def gradient(self, dy: Value, y: Value, tape: Value, item: Value) -> Any:
        if item.dtype not in DIFFERENTIABLE:
            return (dy,)
        return ops._TapePopOr(dy, ops.ZerosLike(item))


@register("_TapePop", "tape: variant -> rest: variant, item: T")
class TapePop(_TapeOp):
    T: DType

    def infer(self, tape: Value) -> list[TensorSpec]:
        item = tape.spec.content
        is_known = item is not None and item != NOTHING and item.dtype == self.T
        return [tape.spec, item if item and is_known else TensorSpec(self.T)]

    def kernel(self, xp: ArrayNamespace, tape: Tape) -> tuple[Tensor, Tensor]:
        _check(tape)
        if tape.rest is None or tape.last.dtype != self.T:
            raise InvalidArgumentError("This tape was not made by the matching forward pass")
        return tape.rest, tape.last

    def gradient(self, dys: list[Value], ys: list[Value], tape: Value) -> tuple[Value]:
        return (ops._TapePush(*dys) if self.T in DIFFERENTIABLE else dys[0],)


@register("_TapePopOr", "tape: variant, zeros: T -> rest: variant, item: T")
class TapePopOr(TapePop):
    """Pops the gradient of a tape, which may have run out."""

    def infer(self, tape: Value, zeros: Value) -> list[TensorSpec]:  # type: ignore[override]
        return [TensorSpec(VARIANT, ()), TensorSpec(self.T, zeros.shape)]

    def kernel(  # type: ignore[override]
        self, xp: ArrayNamespace, tape: Tape, zeros: Tensor
    ) -> tuple[Tensor, Tensor]:
        _check(tape)
        return (tape, zeros) if tape.rest is None else super().kernel(xp, tape)

    def gradient(self, dys: list[Value], ys: list[Value], *inputs: Value) -> tuple[Value]:
        return (ops._TapePush(*dys),)


@register("_NoGradient", "dy: *Tin -> dx: *Tout")
class NoGradient(Op):
    """Holds back the error of a missing gradient, which does not matter if it is pruned."""

    code: int
    message: str
    foldable = False
    portable = False

    @property
    def error(self) -> errors.Error:
        return errors.from_code(self.code, self.message)

    def prepare(self, context: Any) -> Callable[..., Any]:
        raise self.error

    def gradient(self, *values: Any) -> Any:
        raise self.error
