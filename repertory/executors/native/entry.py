"""Makes a program's main function a Python builtin, as a call through ctypes is far too slow.

The builtin takes a list of inputs. It returns a tuple of new arrays; or, if the program paused, a
list that resumes it when passed back. If the program fails, or an input is not of the expected
shape, or is large and not in C order, it returns `fall_back(inputs)` instead.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from repertory.executors.native import recycling
from repertory.executors.native.ir import BYTE, POINTER, Code, Register, Variable
from repertory.executors.native.jit import Library
from repertory.executors.native.layouts import NOT_WORTH_COPYING
from repertory.executors.native.modules import Module
from repertory.executors.native.support import call_api, permanent_memory, python_function
from repertory.executors.native.target import find_target
from repertory.executors.native.views import Buffer, View, whole
from repertory.graph.tensors import BOOL, INT32, INT64

DONE, PAUSED, FAILED = range(3)

# A description is these words, then a record for each array: its dtype, its rank, the address of
# its shape and strides, and whether it is too large to copy.
_MAIN, _CONSTANTS, _INPUTS, _RESULTS_END, _ARRAYS, _RELEASES_GIL, _ALLOCATOR, _RECORDS = range(8)
# Words of NumPy's array struct, after the object's header.
_DATA, _RANK, _SHAPE, _DTYPE, _FLAGS = 0, 1, 2, 5, 6
_HEADER_BYTES = object.__basicsize__
_CONTIGUOUS, _CONTIGUOUS_AND_ALIGNED = 0x1, 0x101
_METH_O = 8


class Description:
    """What the builtin needs to know of one program. It keeps all that it points to alive."""

    def __init__(
        self,
        library: Library,
        inputs: Sequence[View],
        outputs: Sequence[View],
        frame_bytes: int,
        constants: Sequence[Any],
        *,
        releases_gil: bool,
    ) -> None:
        frame = [whole(Buffer(BYTE, frame_bytes), [frame_bytes])] if frame_bytes else []
        views = [*inputs, *outputs, *frame]
        shapes = [np.array([*view.shape, *_byte_strides(view)], INT64) for view in views]
        dtypes = [np.dtype(view.dtype.name) for view in views]
        table = np.array([constant.ctypes.data for constant in constants], np.uint64)
        self._kept = (library, shapes, dtypes, constants, table)
        words = [library.addresses["main"], table.ctypes.data, len(inputs)]
        recycles = any(v.buffer.nbytes >= recycling.WORTH_RECYCLING for v in (*outputs, *frame))
        words += [len(inputs) + len(outputs), len(views), releases_gil]
        words.append(id(recycling.handler()) if recycles else 0)
        for dtype, shape, view in zip(dtypes, shapes, views, strict=True):
            is_large = view.buffer.nbytes >= NOT_WORTH_COPYING
            words += [id(dtype), len(view.shape), shape.ctypes.data, is_large]
        self._words = struct.pack(f"{len(words)}Q", *words)
        self._method = _method()

    def builtin(self, fall_back: Callable[[list[Any]], Any]) -> Any:
        types = (ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        bound = (self._words, fall_back, self)
        return python_function("PyCFunction_NewEx", *types)(self._method, bound, None)


def _byte_strides(view: View) -> list[int]:
    """NumPy's own, as an axis of size 1 should not look like a broadcast."""
    strides, inner = [], view.dtype.itemsize
    for size, stride in zip(view.shape[::-1], view.strides[::-1], strict=True):
        strides.append(stride * view.dtype.itemsize or inner)
        inner = strides[-1] * size
    return strides[::-1]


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
        self._usual = Variable(self._null)  # NumPy's allocator, while ours stands in for it.
        self._finish, self._replay = code.label(), code.label()

    def _api(self, name: str, *operands: Any) -> Any:
        return call_api(self._code, name, operands, POINTER)

    def _word(self, index: Any, dtype: Any = INT64) -> Register:
        return self._code.load(self._description, dtype, index)

    def _record(self, number: Register) -> list[Register]:
        dtypes = (POINTER, INT64, POINTER, INT64)
        return [self._word(number * 4 + (_RECORDS + i), dtype) for i, dtype in enumerate(dtypes)]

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
            item = self._api("PySequence_GetItem", given, number)
            code.jump_if(item.equals(0), self._finish)
            self._take(number, item, is_resuming)
        with code.when(self._word(_ALLOCATOR).differs(0) & ~is_resuming):
            self._usual.set(self._api("PyDataMem_SetHandler", self._word(_ALLOCATOR, POINTER)))
            code.jump_if(self._usual.get().equals(0), self._finish)
        with code.loop(count, self._word(_ARRAYS)) as number:
            self._hold(number, self._allocate(number))
        self._restore_allocator()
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
        self._restore_allocator()
        with code.loop(0, self._held.get()) as number:
            call_api(code, "Py_DecRef", [code.load(self._objects, POINTER, number)])
        code.leave(self._result.get())
        code.module.define(code, export="enter")

    def _restore_allocator(self) -> None:
        code = self._code
        with code.when(self._usual.get().differs(0)):
            call_api(code, "Py_DecRef", [self._api("PyDataMem_SetHandler", self._usual.get())])
            call_api(code, "Py_DecRef", [self._usual.get()])
            self._usual.set(self._null)

    def _take(self, number: Register, item: Register, is_resuming: Register) -> None:
        """Hold an input as a contiguous, aligned array, which is a copy only if it has to be."""
        code = self._code
        dtype, rank, shape, is_large = self._record(number)
        array, is_plain = Variable(item), Variable(code.constant(False, BOOL))
        kind = code.load(code.offset(item, BYTE, _HEADER_BYTES - 8), POINTER)
        with code.when(kind.equals(id(np.ndarray))):
            flags = self._field(item, _FLAGS, INT32) & _CONTIGUOUS_AND_ALIGNED
            is_same_dtype = self._field(item, _DTYPE, POINTER).equals(dtype)
            is_ours = is_resuming & (number >= self._word(_INPUTS))
            is_plain.set(is_ours | (flags.equals(_CONTIGUOUS_AND_ALIGNED) & is_same_dtype))
            with code.when(is_large.differs(0) & (flags & _CONTIGUOUS).equals(0) & ~is_ours):
                self._hold(number, item)
                code.jump(self._replay)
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
        dtype, rank, shape, _ = self._record(number)
        call_api(code, "Py_IncRef", [dtype])
        kind, flags = code.constant(id(np.ndarray), POINTER), code.constant(0, INT32)
        layout = (rank.convert(INT32), shape, code.offset(shape, INT64, rank), null, flags, null)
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
