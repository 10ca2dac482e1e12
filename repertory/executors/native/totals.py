"""A vector of running totals. A long sum of floats carries its rounding errors along."""

from __future__ import annotations

import math
from typing import Any

from repertory.executors.native.ir import Code, Register, Variable
from repertory.executors.native.primitives import PRIMITIVES
from repertory.graph.tensors import DType
from repertory.kernels.reductions import extremes_of

_PLAIN_ADDITIONS = 16  # In a row, as at the leaves of NumPy's pairwise sums.


def identity_of(primitive: str, dtype: DType) -> Any:
    """The operand that leaves a reduction's total as it was."""
    if primitive in ("Maximum", "Minimum"):
        return extremes_of(dtype)[primitive == "Minimum"]
    return int(primitive in ("Mul", "LogicalAnd"))


class Total:
    """About `terms` vectors will be added to it."""

    def __init__(self, code: Code, primitive: str, dtype: DType, lanes: int, terms: int) -> None:
        self.lanes = lanes
        self.identity = identity_of(primitive, dtype)
        self._combine = PRIMITIVES[primitive].apply
        start = code.constant(self.identity, dtype, lanes)
        self._recent = Variable(start)
        self._is_long = primitive == "AddV2" and dtype.kind in "fc" and terms > _PLAIN_ADDITIONS
        if self._is_long:
            self._earlier, self._error = Variable(start), Variable(start)
            self._count = Variable(code.index(0))

    def add(self, value: Register) -> None:
        self._recent.set(self._combine(value, self._recent.get()))
        if not self._is_long:
            return
        self._count.set(self._count.get() + 1)
        with value.code.when((self._count.get() % _PLAIN_ADDITIONS).equals(0), rarely=True):
            earlier, recent = self._earlier.get(), self._recent.get()
            rounded = earlier + recent
            taken = rounded - earlier
            self._error.set(self._error.get() + ((earlier - (rounded - taken)) + (recent - taken)))
            self._earlier.set(rounded)
            self._recent.set(0)

    def get(self) -> Any:
        if not self._is_long:
            return self._recent.get()
        error = self._error.get()  # It is NaN once the sum is infinite.
        finite = (abs(error.flat) < math.inf).select(error.flat, 0).paired(error.dtype)
        return self._earlier.get() + (self._recent.get() + finite)
