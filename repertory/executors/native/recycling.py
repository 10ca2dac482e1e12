"""A NumPy allocator that keeps large blocks for a moment after their arrays have gone.

Fresh pages cost more than most arithmetic on them. An array from here owns its data like any
other. A thread that never takes the GIL frees the blocks that have waited for a second.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from repertory.executors.native.ir import BYTE, LINE_BYTES, POINTER, Code, Index, Register, Variable
from repertory.executors.native.jit import Library
from repertory.executors.native.modules import Module
from repertory.executors.native.pool import NEVER, now
from repertory.executors.native.support import Word, call_api, permanent_memory, python_function
from repertory.executors.native.target import find_target
from repertory.graph.tensors import INT32, INT64

WORTH_RECYCLING = 2**16  # Bytes.
_MAX_BYTES = 2**29
_MAX_BYTES_AFTER_A_MISS = 2**26  # So blocks of the wrong size add little to a peak.
_KEPT_NANOSECONDS = 1_000_000_000
_SWEEP_MICROSECONDS = 250_000
_HUGE_PAGE = 2**21

_LOCKED, _HAS_SWEEPER, _ALARM, _BYTES, _COUNT, _BLOCKS = range(6)  # The words of the state.
_ADDRESS, _SIZE, _TIME = range(3)  # The words of a block's record. The oldest record is first.
_MAX_BLOCKS = 64
_EXPORTS = ["allocate", "allocate_zeros", "reallocate", "release", "empty"]


class _Allocator(NamedTuple):
    capsule: Any
    state: Any
    empty: Any


def handler() -> Any:
    """What `PyDataMem_SetHandler` takes. It lasts as long as the process."""
    return _allocator().capsule


def kept_bytes() -> int:
    return int(_allocator().state[_BYTES])


def empty() -> None:
    """Free every block now, and so end the thread."""
    if _allocator.cache_info().currsize:
        _allocator().empty()


@functools.cache
def _allocator() -> _Allocator:
    words = _BLOCKS + 3 * _MAX_BLOCKS
    state = (ctypes.c_int64 * words).from_address(permanent_memory(8 * words))
    module = Module(find_target())
    _Writer(module, ctypes.addressof(state)).write()
    *functions, free_all = Library(module, _EXPORTS, permanent=True).addresses.values()
    fields = struct.pack("127sB5Q12s", b"repertory", 1, 0, *functions, b"mem_handler")
    address = permanent_memory(len(fields))
    ctypes.memmove(address, fields, len(fields))
    new_capsule = python_function("PyCapsule_New", ctypes.py_object, *[ctypes.c_void_p] * 3)
    capsule = new_capsule(address, address + len(fields) - 12, None)
    python_function("Py_IncRef", None, ctypes.py_object)(capsule)

    def start_afresh() -> None:
        if state[_LOCKED]:  # The fork caught the records in mid-change.
            state[_BYTES] = state[_COUNT] = 0
        state[_LOCKED] = state[_HAS_SWEEPER] = state[_ALARM] = 0
        empty()

    os.register_at_fork(after_in_child=start_afresh)
    return _Allocator(capsule, state, ctypes.CFUNCTYPE(None)(free_all))


def _aligned_within(start: Register, alignment: Index) -> Register:
    """`start` has `alignment` bytes to spare. The word before the result says how many it skips.

    Older glibc seldom reuses what `posix_memalign` gave, so each call would fault in fresh pages.
    """
    code = start.code
    with code.when(start.equals(0)):
        code.leave(start)
    skipped = alignment - (start.convert(INT64) & (alignment - 1))
    address = code.offset(start, BYTE, skipped)
    code.store(skipped, address, -1)
    return address


def _skipped(address: Register) -> Register:
    return address.code.load(address, INT64, -1)


def _start_of(address: Register) -> Register:
    return address.code.offset(address, BYTE, -_skipped(address))


class _Writer:
    def __init__(self, module: Module, state: int) -> None:
        self._module = module
        self._state = state

    def _begin(self, parameters: list[Any], result: Any = None) -> Code:
        self._code = Code(self._module, parameters, result)
        return self._code

    def _word(self, index: Index) -> Word:
        return Word(self._code, self._state, index)

    def _field(self, block: Index, field: int) -> Word:
        return self._word(block * 3 + (_BLOCKS + field))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with self._code.repeat() as acquired:
            self._code.jump_if(self._word(_LOCKED).replace(0, 1), acquired)
            self._code.call("sched_yield", [], INT32)
        yield
        self._word(_LOCKED).set(0)

    def write(self) -> None:
        trim = self._define_trim()
        self._define_allocate(trim)
        self._define_release(trim, self._define_sweeper(trim))
        code = self._begin([POINTER, INT64, INT64], POINTER)
        size = code.parameters[1] * code.parameters[2] + LINE_BYTES
        code.leave(_aligned_within(code.call("calloc", [size, 1], POINTER), LINE_BYTES))
        self._module.define(code, export="allocate_zeros")
        code = self._begin([POINTER, POINTER, INT64], POINTER)
        _, address, size = code.parameters
        skipped = _skipped(address)
        start = code.call("realloc", [_start_of(address), size + skipped], POINTER)
        code.leave(start.equals(0).select(start, code.offset(start, BYTE, skipped)))
        self._module.define(code, export="reallocate")
        code = self._begin([])
        code.call(trim, [0, NEVER])
        with self._locked(), code.when(self._word(_HAS_SWEEPER).get().differs(0)):
            call_api(code, "PyThread_acquire_lock", [self._word(_ALARM).get(), self._no], INT32)
            call_api(code, "PyThread_release_lock", [self._word(_ALARM).get()])
        self._module.define(code, export="empty")

    @property
    def _no(self) -> Register:
        return self._code.constant(0, INT32)

    def _remove(self, block: Index) -> Register:
        """Drop a record, and give its address."""
        code, address = self._code, self._field(block, _ADDRESS).get()
        self._word(_BYTES).update("sub", self._field(block, _SIZE).get())
        count = self._word(_COUNT).update("sub", 1) - 1
        records = code.constant(self._state + 8 * _BLOCKS, POINTER)
        with code.loop(code.index(block * 3), count * 3) as word:
            code.store(code.load(records, INT64, word + 3), records, word)
        return address.convert(POINTER)

    def _define_trim(self) -> str:
        """Free the oldest blocks, until few enough bytes are left and none is older than a time."""
        code = self._begin([INT64, INT64])
        most, earliest = code.parameters
        with code.repeat() as done:
            doomed = Variable(code.constant(0, POINTER))
            with self._locked():
                count = self._word(_COUNT).get()
                is_too_much = (self._word(_BYTES).get() > most) | count.equals(_MAX_BLOCKS)
                is_stale = self._field(0, _TIME).get() < earliest
                with code.when((count > 0) & (is_too_much | is_stale)):
                    doomed.set(self._remove(0))
            code.jump_if(doomed.get().equals(0), done)
            code.call("free", [_start_of(doomed.get())])
        return self._module.define(code)

    def _define_allocate(self, trim: str) -> None:
        code = self._begin([POINTER, INT64], POINTER)
        size, found = code.parameters[1], code.allocate("ptr")
        code.store(code.constant(0, POINTER), found)
        with code.when(size >= WORTH_RECYCLING):
            with self._locked():
                count, searched = self._word(_COUNT).get(), code.label()
                with code.loop(0, count) as age:  # The newest is likeliest to be in the cache.
                    block = count - 1 - age
                    with code.when(self._field(block, _SIZE).get().equals(size)):
                        code.store(self._remove(block), found)
                        code.jump(searched)
                code.place(searched)
            with code.when(code.load(found, POINTER).differs(0)):
                code.leave(code.load(found, POINTER))
            code.call(trim, [_MAX_BYTES_AFTER_A_MISS, 0])
        is_huge = size >= 2 * _HUGE_PAGE
        alignment = is_huge.select(code.index(_HUGE_PAGE), LINE_BYTES)
        address = _aligned_within(code.call("malloc", [size + alignment], POINTER), alignment)
        if hasattr(mmap, "MADV_HUGEPAGE") and np._core.multiarray._get_madvise_hugepage():  # type: ignore[attr-defined]
            with code.when(is_huge):
                code.call(
                    "madvise", [address, size, code.constant(mmap.MADV_HUGEPAGE, INT32)], INT32
                )
        code.leave(address)
        self._module.define(code, export="allocate")

    def _define_release(self, trim: str, sweeper: str) -> None:
        code = self._begin([POINTER, POINTER, INT64])
        _, address, size = code.parameters
        doomed = Variable(address)
        is_aligned = (address.convert(INT64) & 63).equals(0)  # Resizing may have moved it.
        with code.when(is_aligned & (size >= WORTH_RECYCLING) & (size <= _MAX_BYTES)):
            code.call(trim, [_MAX_BYTES - size, 0])
            with self._locked():
                count = self._word(_COUNT).get()
                with code.when(self._start(sweeper) & (count < _MAX_BLOCKS)):
                    for field, value in enumerate([address.convert(INT64), size, now(code)]):
                        self._field(count, field).set(value)
                    self._word(_COUNT).set(count + 1)
                    self._word(_BYTES).update("add", size)
                    doomed.set(0)
        with code.when(doomed.get().differs(0)):
            code.call("free", [_start_of(address)])
        self._module.define(code, export="release")

    def _start(self, sweeper: str) -> Any:
        """Give whether the thread is running. Without it, nothing may be kept."""
        code, alarm, running = self._code, self._word(_ALARM), self._word(_HAS_SWEEPER)
        with code.when(alarm.get().equals(0)):
            alarm.set(call_api(code, "PyThread_allocate_lock", [], INT64))
        with code.when(running.get().equals(0) & alarm.get().differs(0)):
            thread = call_api(
                code, "PyThread_start_new_thread", [code.address_of(sweeper), 0], INT64
            )
            running.set(thread.differs(-1).convert(INT64))
        return running.get().differs(0)

    def _define_sweeper(self, trim: str) -> str:
        code = self._begin([INT64])
        with code.repeat() as done:
            waiting = [self._word(_ALARM).get(), _SWEEP_MICROSECONDS, self._no]
            call_api(code, "PyThread_acquire_lock_timed", waiting, INT32)
            code.call(trim, [_MAX_BYTES, now(code) - _KEPT_NANOSECONDS])
            with self._locked():
                is_needed = self._word(_COUNT).get() > 0
                self._word(_HAS_SWEEPER).set(is_needed.convert(INT64))
            code.jump_if(~is_needed, done)
        return self._module.define(code)
