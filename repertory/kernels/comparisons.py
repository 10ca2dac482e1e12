"""Ops that make, combine or choose by booleans."""

from __future__ import annotations

from typing import Any, ClassVar

from repertory.errors import InvalidArgumentError
from repertory.graph.op import Op, register
from repertory.graph.tensors import BOOL, NUMERIC, PLAIN, REAL, Array, ArrayNamespace
from repertory.graph.value import Value, ops
from repertory.kernels.broadcasting import unbroadcast
from repertory.kernels.elementwise import Elementwise, broadcast_shapes, where
from repertory.kernels.layout import shape_of

_COMPARISON = "x: T, y: T -> z: bool"
_LOGICAL = "x: bool, y: bool -> z: bool"
_TEST = "x: T -> y: bool"
_SELECT = "condition: bool, t: T, e: T -> output: T"
_ORDERED = REAL | {BOOL}


class Predicate(Elementwise):
    differentiable = False


def _can_broadcast(x: Any, y: Any) -> bool:
    sizes = zip(x.shape[::-1], y.shape[::-1], strict=False)
    return all(a == b or 1 in (a, b) for a, b in sizes)


@register("Equal", _COMPARISON, T=PLAIN)
class Equal(Predicate):
    """Without `incompatible_shape_error`, shapes that do not broadcast give one scalar."""

    incompatible_shape_error: bool = True
    ufunc = "equal"
    commutative = True
    when_incompatible: ClassVar[bool] = False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if not self.incompatible_shape_error:
            self.override(ufunc=None)

    def infer(self, *inputs: Value) -> tuple[int, ...]:
        is_scalar = not (self.incompatible_shape_error or _can_broadcast(*inputs))
        return () if is_scalar else super().infer(*inputs)

    def simplify(self, x: Value, y: Value) -> Any:
        if self.incompatible_shape_error or not (x.spec.is_static and y.spec.is_static):
            return None
        if _can_broadcast(x, y):
            return x.builder.add(self.definition.name, x, y)
        return x.builder.constant(self.when_incompatible)

    def kernel(self, xp: ArrayNamespace, *inputs: Array) -> Array:
        if self.incompatible_shape_error or _can_broadcast(*inputs):
            return getattr(xp, type(self).ufunc)(*inputs)
        return xp.asarray(self.when_incompatible)


@register("NotEqual", _COMPARISON, T=PLAIN)
class NotEqual(Equal):
    ufunc = "not_equal"
    when_incompatible = True


@register("Less", _COMPARISON, T=_ORDERED)
class Less(Predicate):
    ufunc = "less"


@register("LessEqual", _COMPARISON, T=_ORDERED)
class LessEqual(Predicate):
    ufunc = "less_equal"


@register("Greater", _COMPARISON, T=_ORDERED)
class Greater(Predicate):
    ufunc = "greater"


@register("GreaterEqual", _COMPARISON, T=_ORDERED)
class GreaterEqual(Predicate):
    ufunc = "greater_equal"


@register("ApproximateEqual", _COMPARISON, T=REAL)
class ApproximateEqual(Predicate):
    tolerance: float = 1e-5

    def expand(self, x: Value, y: Value) -> Any:
        return ops.LessEqual(ops.Abs(x - y), self.tolerance)


@register("LogicalAnd", _LOGICAL)
class LogicalAnd(Predicate):
    ufunc = "logical_and"
    commutative = True


@register("LogicalOr", _LOGICAL)
class LogicalOr(Predicate):
    ufunc = "logical_or"
    commutative = True


@register("LogicalNot", "x: bool -> y: bool")
class LogicalNot(Predicate):
    ufunc = "logical_not"


@register("IsNan", _TEST, T=NUMERIC | {BOOL})
class IsNan(Predicate):
    ufunc = "isnan"


@register("IsInf", _TEST, T=NUMERIC | {BOOL})
class IsInf(Predicate):
    ufunc = "isinf"


@register("IsFinite", _TEST, T=NUMERIC | {BOOL})
class IsFinite(Predicate):
    ufunc = "isfinite"


@register("SelectV2", _SELECT, T=PLAIN)
class SelectV2(Elementwise):
    def simplify(self, condition: Value, t: Value, e: Value) -> Value | None:
        if condition.constant is None or condition.shape != ():
            return None
        taken, other = (t, e) if condition.constant else (e, t)
        fits = other.shape == () or (taken.spec.is_static and other.shape == taken.shape)
        return taken if fits else None

    def kernel(self, xp: ArrayNamespace, *inputs: Array) -> Array:
        return xp.where(*inputs)

    def gradient(self, dy: Value, y: Value, condition: Value, t: Value, e: Value) -> Any:
        to_t, to_e = where(condition, dy, 0), where(condition, 0, dy)
        return None, unbroadcast(to_t, t), unbroadcast(to_e, e)


@register("Select", _SELECT, T=PLAIN)
class Select(Op):
    """The choices have one shape. The condition has it too, or is a scalar, or picks rows."""

    fresh = True

    def infer(self, condition: Value, t: Value, e: Value) -> tuple[int, ...]:
        return broadcast_shapes(self._aligned_shape(condition, t, e), t.shape)

    def simplify(self, condition: Value, t: Value, e: Value) -> Value | None:
        if not all(value.spec.is_static for value in (condition, t, e)):
            return None
        try:
            shape = self._aligned_shape(condition, t, e)
        except InvalidArgumentError:
            return None
        return where(condition if shape == condition.shape else ops.Reshape(condition, shape), t, e)

    def kernel(self, xp: ArrayNamespace, condition: Array, t: Array, e: Array) -> Array:
        return xp.where(condition.reshape(self._aligned_shape(condition, t, e)), t, e)

    def gradient(self, dy: Value, y: Value, condition: Value, t: Value, e: Value) -> Any:
        zeros = ops.BroadcastTo(dy.builder.constant(0, dy.dtype), shape_of(dy))
        return None, ops.Select(condition, dy, zeros), ops.Select(condition, zeros, dy)

    def _aligned_shape(self, condition: Any, t: Any, e: Any) -> tuple[int, ...]:
        if t.shape != e.shape or condition.shape not in ((), t.shape[:1], t.shape):
            raise InvalidArgumentError(
                f"Select cannot choose between shapes {t.shape} and {e.shape} by a condition of "
                f"shape {condition.shape}; SelectV2 broadcasts"
            )
        trailing = len(t.shape) - len(condition.shape) if condition.shape else 0
        return (*condition.shape, *[1] * trailing)
