"""Running totals along one axis."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np

from repertory.graph.op import Op, register
from repertory.graph.tensors import FLOATING, INEXACT, NUMERIC, REAL, Array, ArrayNamespace
from repertory.graph.value import Value, ops
from repertory.kernels.elementwise import accumulator_dtype, conj, where
from repertory.kernels.layout import index_type, read_scalar, wrap_axis
from repertory.kernels.reductions import extremes_of

_SCAN = "x: T, axis: Tidx -> out: T"
_TIDX = index_type("Tidx")


def _scan_axis(axis: Array, rank: int) -> int:
    return wrap_axis(read_scalar(axis, "The axis"), rank)


class Scan(Op):
    """With `exclusive`, each result leaves out its own element."""

    exclusive: bool = False
    reverse: bool = False
    static = ("axis",)
    fresh = True
    neutral: ClassVar[float]

    def accumulate(self, xp: ArrayNamespace, x: Array, axis: int) -> Array:
        raise NotImplementedError

    def infer(self, x: Value, axis: Value) -> Any:
        _scan_axis(axis.constant, len(x.shape))
        return x.shape

    def kernel(self, xp: ArrayNamespace, x: Array, axis: Array) -> Array:
        along = _scan_axis(axis, x.ndim)
        leading = (slice(None),) * along
        backwards = (*leading, slice(None, None, -1))
        terms = x[backwards] if self.reverse else x
        if self.exclusive:
            first = xp.full_like(terms[(*leading, slice(1))], self.neutral)
            terms = xp.concatenate([first, terms[(*leading, slice(-1))]], along)
        totals = self.accumulate(xp, terms.astype(accumulator_dtype(x.dtype), copy=False), along)
        return (totals[backwards] if self.reverse else totals).astype(x.dtype, copy=False)

    def both_kinds(self, y: Value, x: Value, axis: Value) -> tuple[Value, Value]:
        """The exclusive result and the inclusive one, of which `y` is one."""
        other = x.builder.add(
            self.definition.name, x, axis, exclusive=not self.exclusive, reverse=self.reverse
        )
        return (y, other) if self.exclusive else (other, y)

    def adjoints(self, dy: Value, factors: Value, axis: Value) -> Any:
        """The gradient of each inclusive result, given its slope in the result before it."""
        terms = dy if self.exclusive else factors * dy
        later = ops._Recurrence(factors, terms, axis, reverse=not self.reverse)
        return later if self.exclusive else later + dy


@register("Cumsum", _SCAN, T=NUMERIC, Tidx=_TIDX)
class Cumsum(Scan):
    neutral = 0

    def accumulate(self, xp: ArrayNamespace, x: Array, axis: int) -> Array:
        return x.cumsum(axis, x.dtype)

    def gradient(self, dy: Value, y: Value, x: Value, axis: Value) -> tuple[Value]:
        return (ops.Cumsum(dy, axis, exclusive=self.exclusive, reverse=not self.reverse),)


@register("Cumprod", _SCAN, T=NUMERIC, Tidx=_TIDX)
class Cumprod(Scan):
    """The gradient never divides, so it is right at zeros too."""

    neutral = 1

    def accumulate(self, xp: ArrayNamespace, x: Array, axis: int) -> Array:
        return x.cumprod(axis, x.dtype)

    def gradient(self, dy: Value, y: Value, x: Value, axis: Value) -> tuple[Value]:
        before, _ = self.both_kinds(y, x, axis)
        return (self.adjoints(dy, conj(x), axis) * conj(before),)


@register("_Cummax _Cummin", _SCAN, T=REAL, Tidx=_TIDX)
class RunningExtreme(Scan):
    """At a tie, the gradient goes to the earlier element."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.is_max = self.definition.name == "_Cummax"
        least, greatest = extremes_of(self.output_dtypes[0])
        self.__dict__["neutral"] = least if self.is_max else greatest

    def accumulate(self, xp: ArrayNamespace, x: Array, axis: int) -> Array:
        return (xp.maximum if self.is_max else xp.minimum).accumulate(x, axis)

    def gradient(self, dy: Value, y: Value, x: Value, axis: Value) -> tuple[Value]:
        before, _ = self.both_kinds(y, x, axis)
        is_record = (ops.Greater if self.is_max else ops.Less)(x, before)
        keeps = ops.Cast(ops.LogicalNot(is_record), DstT=x.dtype)
        return (where(is_record, self.adjoints(dy, keeps, axis), 0),)


@register("CumulativeLogsumexp", _SCAN, T=FLOATING, Tidx=_TIDX)
class CumulativeLogsumexp(Scan):
    neutral = -math.inf
    portable = False

    def accumulate(self, xp: ArrayNamespace, x: Array, axis: int) -> Array:
        return np.logaddexp.accumulate(x, axis)

    def gradient(self, dy: Value, y: Value, x: Value, axis: Value) -> tuple[Value]:
        before, through = self.both_kinds(y, x, axis)
        through = ops.Maximum(through, float(np.finfo(x.dtype).min))  # Avoids inf - inf.
        return (self.adjoints(dy, ops.Exp(before - through), axis) * ops.Exp(x - through),)


@register("_Recurrence", "a: T, b: T, axis: Tidx -> h: T", T=INEXACT, Tidx=_TIDX)
class Recurrence(Op):
    """h[0] = 0 and h[i + 1] = a[i] * h[i] + b[i]. Its adjoint is the same thing in reverse."""

    reverse: bool = False
    static = ("axis",)
    fresh = True
    portable = False

    def infer(self, a: Value, b: Value, axis: Value) -> Any:
        return b.shape

    def kernel(self, xp: ArrayNamespace, a: Array, b: Array, axis: Array) -> Array:
        along, order = _scan_axis(axis, b.ndim), slice(None, None, -1 if self.reverse else 1)
        result = np.zeros(b.shape, b.dtype)
        factors = np.array(a.swapaxes(0, along)[order][:-1])
        totals = result.swapaxes(0, along)[order][1:]
        totals[...] = b.swapaxes(0, along)[order][:-1]
        span = 1
        while span < len(totals):  # Each pass doubles the number of terms in every total.
            totals[span:] += factors[span:] * totals[:-span]
            factors[span:] *= factors[:-span]
            span *= 2
        return result

    def gradient(self, dh: Value, h: Value, a: Value, b: Value, axis: Value) -> tuple[Value, Value]:
        db = ops._Recurrence(conj(a), dh, axis, reverse=not self.reverse)
        return db * conj(h), db
