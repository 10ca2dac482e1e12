"""What the native code that every program shares is built from: atomics, and CPython's C API."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from repertory.executors.native.ir import POINTER, Code, Index, Register
from repertory.graph.tensors import BOOL, INT64, DType

_NUMPY_SLOTS = {"PyArray_FromAny": 69, "PyArray_NewFromDescr": 94, "PyDataMem_SetHandler": 304}


def python_function(name: str, result: Any, *parameters: Any) -> Any:
    """With a prototype of our own, as other libraries set those of `ctypes.pythonapi`."""
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def capsule_contents(capsule: Any, name: bytes | None = None) -> int:
    types = (ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return int(python_function("PyCapsule_GetPointer", *types)(capsule, name))


def numpy_slot(number: int) -> int:
    table = capsule_contents(np._core._multiarray_umath._ARRAY_API)  # type: ignore[attr-defined]
    return ctypes.c_size_t.from_address(table + 8 * number).value


def call_api(code: Code, name: str, operands: Sequence[Index], result: DType | None = None) -> Any:
    """Call a function of CPython or NumPy."""
    if name in _NUMPY_SLOTS:
        return code.call(numpy_slot(_NUMPY_SLOTS[name]), operands, result)
    address = ctypes.cast(python_function(name, None), ctypes.c_void_p).value
    return code.call(int(address or 0), operands, result)


def permanent_memory(size: int) -> int:
    """Zeroed and aligned to a cache line. It outlasts the interpreter, as our threads may."""
    types = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
    return int(-(-python_function("PyMem_RawCalloc", *types)(size + 64, 1) // 64) * 64)


class Word:
    """An int64 that threads share. Every access is sequentially consistent."""

    def __init__(self, code: Code, base: int | Register, index: Index = 0) -> None:
        self._code = code
        self._address = code.offset(code.index(base).convert(POINTER), INT64, index)

    def get(self) -> Register:
        return self._code.assign(f"load atomic i64, {self._address} seq_cst, align 8", INT64)

    def update(self, operation: str, operand: Index) -> Register:
        """Apply `add`, `and`, `xchg` or the like, and give the value from before."""
        text = f"atomicrmw {operation} {self._address}, {self._code.index(operand)} seq_cst"
        return self._code.assign(text, INT64)

    def set(self, value: Index) -> None:
        self.update("xchg", value)

    def replace(self, old: Index, new: Index) -> Register:
        """Whether it held `old`, and so now holds `new`."""
        code = self._code
        text = f"cmpxchg {self._address}, {code.index(old)}, {code.index(new)} seq_cst seq_cst"
        return code.assign(f"extractvalue {{i64, i1}} {code.assign(text, INT64).name}, 1", BOOL)
