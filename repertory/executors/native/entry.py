"""Makes a program's main function a Python builtin, as a call through ctypes is far too slow.

The builtin takes a list of inputs. It returns a tuple of new arrays; or, if the program paused, a
list that resumes it when passed back. If the program fails, or an input is not of the expected
shape and dtype, it returns `replay(inputs)` instead.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from repertory.executors.native.ir import BYTE, POINTER, Code, Module, Register, Variable
from repertory.executors.native.jit import Library
from repertory.executors.native.support import call_api, permanent_memory, python_function
from repertory.executors.native.target import find_target
from repertory.graph.tensors import BOOL, INT32, INT64, TensorSpec

DONE, PAUSED, FAILED = range(3)

# A description is these words, then a record for each array: its dtype, rank and shape's address.
_MAIN, _CONSTANTS, _INPUTS, _RESULTS_END, _ARRAYS, _RELEASES_GIL, _RECORDS = range(7)
# Words of NumPy's array struct, after the object's header.
_DATA, _RANK, _SHAPE, _DTYPE, _FLAGS = 0, 1, 2, 5, 6
_HEADER_BYTES = object.__basicsize__
_CONTIGUOUS_AND_ALIGNED = 0x101
_METH_O = 8


class Description:
    """What the builtin needs to know of one program. It keeps all that it points to alive."""

    def __init__(
        self,
        library: Library,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        frame_bytes: int,
        constants: Sequence[Any],
        *,
        releases_gil: bool,
    ) -> None:
        specs = [*inputs, *outputs, *[TensorSpec(BYTE, (frame_bytes,))] * bool(frame_bytes)]
        shapes = [np.array(spec.shape, INT64) for spec in specs]
        dtypes = [np.dtype(spec.dtype.name) for spec in specs]
        table = np.array([constant.ctypes.data for constant in constants], np.uint64)
        self._kept = (library, shapes, dtypes, constants, table)
        words = [library.addresses["main"], table.ctypes.data, len(inputs)]
        words += [len(inputs) + len(outputs), len(specs), releases_gil]
        for dtype, shape in zip(dtypes, shapes, strict=True):
            words += [id(dtype), len(shape), shape.ctypes.data]
        self._words = struct.pack(f"{len(words)}Q", *words)
        self._method = _method()

    def builtin(self, replay: Callable[[list[Any]], Any]) -> Any:
        types = (ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        bound = (self._words, replay, self)
        return python_function("PyCFunction_NewEx", *types)(self._method, bound, None)


@functools.cache
def _method() -> int:
    """The address of a PyMethodDef."""
    module = Module(find_target())
    _EntryWriter(module).write()
    address = permanent_memory(64)
    function = Library(module, ["enter"], permanent=True).addresses["enter"]
    fields = struct.pack("4Q8s", address + 32, function, _METH_O, 0, b"native")
    ctypes.memmove(address, fields, len(fields))
    return address


class _EntryWriter:
    def __init__(self, module: Module) -> None:
        self._code = code = Code(module, [POINTER, POINTER], POINTER)
        self._null = code.constant(0, POINTER)
        words = self._api("PyTuple_GetItem", code.parameters[0], 0)
        self._description = self._api("PyBytes_AsString", words)
        count = self._word(_ARRAYS)
        self._objects = code.assign(f"alloca ptr, {count}", POINTER)
        self._data = code.assign(f"alloca ptr, {count}", POINTER)
        self._held = Variable(code.index(0))  # How many objects we have a reference to.
        self._result = Variable(self._null)
        self._finish, self._replay = code.label(), code.label()

    def _api(self, name: str, *operands: Any) -> Any:
        return call_api(self._code, name, operands, POINTER)

    def _word(self, index: Any, dtype: Any = INT64) -> Register:
        return self._code.load(self._description, dtype, index)

    def _record(self, number: Register) -> tuple[Register, Register, Register]:
        start = number * 3 + _RECORDS
        return self._word(start, POINTER), self._word(start + 1), self._word(start + 2, POINTER)

    def _field(self, array: Register, index: int, dtype: Any) -> Register:
        return self._code.load(self._code.offset(array, BYTE, _HEADER_BYTES + 8 * index), dtype)

    def _hold(self, number: Register, array: Register) -> None:
        """Take over a new reference. Null means that an exception is set."""
        code = self._code
        code.jump_if(array.equals(0), self._finish)
        code.store(array, self._objects, number)
        code.store(self._field(array, _DATA, POINTER), self._data, number)
        self._held.set(number + 1)

    def write(self) -> None:
        code = self._code
        bound, given = code.parameters
        count = call_api(code, "PySequence_Size", [given], INT64)
        code.jump_if(count < 0, self._finish)
        is_resuming = count > self._word(_INPUTS)
        expected = is_resuming.select(self._word(_ARRAYS), self._word(_INPUTS))
        code.jump_if(count.differs(expected), self._replay)
        with code.loop(0, count) as number:
            self._take(number, self._api("PySequence_GetItem", given, number))
        with code.loop(count, self._word(_ARRAYS)) as number:
            self._hold(number, self._allocate(number))
        status = self._run(is_resuming)
        with code.when(status.equals(DONE)):
            self._give("Tuple", self._word(_INPUTS), self._word(_RESULTS_END))
        with code.when(status.equals(PAUSED)):
            self._give("List", code.index(0), self._word(_ARRAYS))
        code.place(self._replay)
        self._result.set(
            self._api("PyObject_CallOneArg", self._api("PyTuple_GetItem", bound, 1), given)
        )
        code.place(self._finish)
        with code.loop(0, self._held.get()) as number:
            call_api(code, "Py_DecRef", [code.load(self._objects, POINTER, number)])
        code.leave(self._result.get())
        code.module.define(code, export="enter")

    def _take(self, number: Register, item: Register) -> None:
        """Hold an input as a contiguous, aligned array, which is a copy only if it has to be."""
        code = self._code
        dtype, rank, shape = self._record(number)
        code.jump_if(item.equals(0), self._finish)
        array, is_plain = Variable(item), Variable(code.constant(False, BOOL))
        kind = code.load(code.offset(item, BYTE, _HEADER_BYTES - 8), POINTER)
        with code.when(kind.equals(id(np.ndarray))):
            flags = self._field(item, _FLAGS, INT32) & _CONTIGUOUS_AND_ALIGNED
            is_same_dtype = self._field(item, _DTYPE, POINTER).equals(dtype)
            is_plain.set(flags.equals(_CONTIGUOUS_AND_ALIGNED) & is_same_dtype)
        with code.when(~is_plain.get()):
            call_api(code, "Py_IncRef", [dtype])
            options = [code.constant(option, INT32) for option in (0, 0, _CONTIGUOUS_AND_ALIGNED)]
            array.set(self._api("PyArray_FromAny", item, dtype, *options, self._null))
            call_api(code, "Py_DecRef", [item])
        self._hold(number, array.get())
        found_rank = self._field(array.get(), _RANK, INT32).convert(INT64)
        code.jump_if(found_rank.differs(rank), self._replay)
        with code.loop(0, rank) as axis:
            size = code.load(self._field(array.get(), _SHAPE, POINTER), INT64, axis)
            code.jump_if(size.differs(code.load(shape, INT64, axis)), self._replay)

    def _allocate(self, number: Register) -> Any:
        code, null = self._code, self._null
        dtype, rank, shape = self._record(number)
        call_api(code, "Py_IncRef", [dtype])
        kind, flags = code.constant(id(np.ndarray), POINTER), code.constant(0, INT32)
        layout = (rank.convert(INT32), shape, null, null, flags, null)
        return self._api("PyArray_NewFromDescr", kind, dtype, *layout)

    def _run(self, is_resuming: Register) -> Any:
        code = self._code
        thread = Variable(self._null)
        with code.when(self._word(_RELEASES_GIL).differs(0)):
            thread.set(self._api("PyEval_SaveThread"))
        operands = [self._data, self._word(_CONSTANTS, POINTER), is_resuming.convert(INT64)]
        status = code.call(self._word(_MAIN, POINTER), operands, INT64)
        with code.when(thread.get().differs(0)):
            call_api(code, "PyEval_RestoreThread", [thread.get()])
        return status

    def _give(self, kind: str, begin: Register, end: Register) -> None:
        code = self._code
        result = self._api(f"Py{kind}_New", end - begin)
        code.jump_if(result.equals(0), self._finish)
        with code.loop(begin, end) as number:
            array = code.load(self._objects, POINTER, number)
            call_api(code, "Py_IncRef", [array])
            call_api(code, f"Py{kind}_SetItem", [result, number - begin, array], INT32)
        self._result.set(result)
        code.jump(self._finish)
