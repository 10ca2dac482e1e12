"""State that lasts between calls."""

from __future__ import annotations

from typing import Any

import numpy as np

from repertory import device_names
from repertory.errors import FailedPreconditionError, InvalidArgumentError
from repertory.graph.tensors import STRING, Array, DType, as_tensor, frozen
from repertory.graph.variables import Cell
from repertory.tracer.array import TracedArray, cast, holds_traced, is_weak, read_only, traced
from repertory.tracer.trace import Trace, current_trace, refuse

_USE_READ = "a Variable is not an array. Use its .read() and .assign() inside a function"


def check_is_here(cell: Cell) -> Array:
    if (value := cell.value) is None:
        raise FailedPreconditionError(
            f"Variable {cell.key!r} is not in this process, so a direct call cannot use it. Use "
            "`await runtime.read(variable)`, or run the function with `runtime.run`"
        )
    return value


class Variable:
    """An array of a fixed dtype and shape that functions read and assign.

    It has one copy, on `device` or else on the device that first uses it. The assignments of one
    call take effect together when it succeeds, or not at all.
    """

    __slots__ = ("__weakref__", "cell", "dtype", "shape")

    def __init__(self, value: Any, device: str | None = None, *, name: str = "variable") -> None:
        if holds_traced(value):
            raise refuse(
                "a Variable cannot start from a traced array. Make it outside the function"
            )
        device_names.parse(device or "")
        array = frozen(as_tensor(value))
        self.cell = Cell(array, name=name, device=device or "")
        self.dtype: DType = array.dtype
        self.shape: tuple[int, ...] = array.shape

    def __repr__(self) -> str:
        return f"<Variable {self.cell.key}: {self.dtype}{list(self.shape)}>"

    def __reduce__(self) -> Any:
        raise TypeError("A Variable has one copy. Make another from `await runtime.read(variable)`")

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        raise refuse(_USE_READ)

    def _as_operand(self, *others: Any) -> Any:
        raise refuse(_USE_READ)

    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __pow__ = __neg__ = _as_operand
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = _as_operand
    __getitem__ = __lt__ = __le__ = __gt__ = __ge__ = _as_operand

    def read(self) -> Any:
        """The present value, which is read-only. Later assignments do not change it."""
        if (trace := current_trace()) is None:
            return check_is_here(self.cell)
        value = trace.add("ReadVariableOp", self._handle(trace), dtype=self.dtype)
        return read_only(TracedArray(value), "what .read() gives is read-only. Use .assign()")

    def assign(self, value: Any) -> None:
        if (trace := current_trace()) is None:
            check_is_here(self.cell)
            self.cell.value = self.checked(value)
        else:
            trace.add("AssignVariableOp", self._handle(trace), self._converted(value).as_value())

    def assign_add(self, change: Any) -> None:
        """`change` is broadcast to the variable's shape."""
        self.assign(self.read() + change)

    def assign_sub(self, change: Any) -> None:
        self.assign(self.read() - change)

    def checked(self, value: Any) -> Array:
        """The tensor that assigning `value` stores: a read-only copy of this dtype and shape."""
        array = as_tensor(value, self.dtype)
        self._check(array.dtype, array.shape)
        return frozen(array.astype(self.dtype, copy=False))

    def _converted(self, value: Any) -> TracedArray:
        if not holds_traced(value):
            return traced(self.checked(value))
        array = traced(value)
        takes_any_dtype = is_weak(value) and array.dtype.kind == "i" and self.dtype.kind == "u"
        self._check(self.dtype if takes_any_dtype else array.dtype, array.shape)
        return cast(array, self.dtype)

    def _check(self, dtype: DType, shape: tuple[int, ...]) -> None:
        """The dtypes allowed are those of NumPy's `+=`."""
        fits = np.can_cast(dtype, self.dtype, "same_kind") and (dtype == STRING) == (
            self.dtype == STRING
        )
        if not fits or shape != self.shape:
            raise InvalidArgumentError(
                f"Cannot assign {dtype}{list(shape)} to {self!r}: a variable keeps its shape and "
                "its kind of dtype. Reshape or convert the value first"
            )

    def _handle(self, trace: Trace) -> Any:
        trace.use_variable(self.cell)
        return trace.add(
            "VarHandleOp", dtype=self.dtype, shape=self.shape, shared_name=self.cell.key
        )
