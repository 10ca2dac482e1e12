"""Threads that help whoever is running a large stage. They are native, and never take the GIL.

There is one job at a time; a caller that finds the pool busy works alone. Each thread takes chunks
from its own portion of the rows, which its cache may still hold from the last job, and then from
the others', so one that is late or absent costs nothing. A helper starts when first wanted, spins
briefly after each job, then sleeps, and ends when it has slept for a second.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import time
from typing import Any, NamedTuple

from repertory.executors.native.ir import BYTE, POINTER, Code, Index, Register, Variable
from repertory.executors.native.jit import Library
from repertory.executors.native.modules import Module
from repertory.executors.native.support import Word, call_api, permanent_memory
from repertory.executors.native.target import MAX_THREADS, find_target
from repertory.graph.tensors import BOOL, INT32, INT64

NEVER = 2**63 - 1
_SPIN_NANOSECONDS = 150_000
_TURN_NANOSECONDS = 300_000  # Then a helper offers its processor, which an event loop may want.
_LINGER_MICROSECONDS = 1_000_000

# The pool's words. Those that different threads write have a cache line each.
_OWNED, _IS_DISMISSED, _SERIAL, _INSIDE, _JOB, _HELPERS = 0, 1, 8, 16, 24, 32
_WORDS = _HELPERS + 8 * MAX_THREADS
_OPEN = 1 << 32  # Added to the count of helpers inside while they may still join.
_ABSENT, _AWAKE, _ASLEEP = range(3)  # A helper's first word. Its second is the lock it sleeps on.
_THREAD_ID, _AVOIDED = 2, 3  # Its next: 0 while absent, and 1 + the processor that it keeps off.
_MASK_WORDS = 16
# A job's words are the parameters of `share`, and then a line for each portion, with its next row.
_FUNCTION, _CONTEXT, _SCRATCH, _SCRATCH_BYTES = range(4)
_FIRST, _END, _CHUNK, _PORTION, _DEADLINE, _THREADS, _PARAMETERS = range(4, 11)
_CURSORS = 16


def now(code: Code) -> Any:
    """Nanoseconds on a monotonic clock."""
    moment = code.allocate("[2 x i64]")
    code.call("clock_gettime", [code.constant(time.CLOCK_MONOTONIC, INT32), moment], INT32)
    return code.load(moment, INT64) * 10**9 + code.load(moment, INT64, 1)


def share(code: Code, *job: Index) -> Any:
    """Call `function(context, scratch, begin, end)` on chunks of rows, until done or out of time.

    `job` is: function, context, scratch, its bytes a thread, first row, end, rows a chunk, rows a
    portion, deadline and threads. This gives the first row that was not done. There may be as many
    portions as threads, but only one if there is a deadline.
    """
    return code.call(
        _pool().addresses["share"], [code.index(word).convert(INT64) for word in job], INT64
    )


def helper_count() -> int:
    words = (ctypes.c_int64 * _WORDS).from_address(_pool().state)
    return sum(state != _ABSENT for state in words[_HELPERS::8])


def dismiss_helpers() -> None:
    """Have them end as soon as they have no work. The next job starts new ones."""
    if _pool.cache_info().currsize:
        ctypes.CFUNCTYPE(None)(_pool().addresses["dismiss"])()


class _Pool(NamedTuple):
    addresses: dict[str, int]
    state: int


@functools.cache
def _pool() -> _Pool:
    state = permanent_memory(8 * _WORDS)
    os.register_at_fork(after_in_child=lambda: ctypes.memset(state, 0, 8 * _WORDS))
    module = Module(find_target())
    work = _define_work(module)
    _define_share(module, state, work, _define_helper(module, state, work))
    code = Code(module, [])
    Word(code, state, _IS_DISMISSED).set(1)
    with code.loop(1, MAX_THREADS) as thread:
        _wake(code, state, thread)
    module.define(code, export="dismiss")
    return _Pool(Library(module, ["share", "dismiss"], permanent=True).addresses, state)


def _define_work(module: Module) -> str:
    """It gives whether it stopped only because the time `until` had passed."""
    code = Code(module, [POINTER, INT64, INT64], BOOL)
    job, thread, until = code.parameters
    function, context, scratch = (
        code.load(job, POINTER, i) for i in (_FUNCTION, _CONTEXT, _SCRATCH)
    )
    first, end, chunk, rows, deadline = (code.load(job, INT64, i) for i in range(_FIRST, _THREADS))
    scratch = code.offset(scratch, BYTE, code.load(job, INT64, _SCRATCH_BYTES) * thread)
    portions = _count_portions(code, job)
    with code.loop(thread, thread + portions) as turn, code.repeat() as done:
        portion = turn % portions
        cursor, limit = _cursor(code, job, portion), (first + (portion + 1) * rows).at_most(end)
        code.jump_if(cursor.get() >= limit, done)  # Looking leaves the line in its owner's cache.
        begin = cursor.update("add", chunk)
        code.jump_if(begin >= limit, done)
        code.call(function, [context, scratch, begin, (begin + chunk).at_most(limit)])
        with code.when(deadline.at_most(until).differs(NEVER)):
            code.jump_if((moment := now(code)) > deadline, done)
            with code.when(moment > until):
                code.leave(True)
    code.leave(False)
    return module.define(code)


def _count_portions(code: Code, job: Register) -> Any:
    first, end, rows = (code.load(job, INT64, i) for i in (_FIRST, _END, _PORTION))
    return (end - first + rows - 1) / rows


def _cursor(code: Code, job: Register, portion: Register) -> Word:
    return Word(code, job, portion * 8 + _CURSORS)


def _relax(code: Code, turns: Variable) -> None:
    """One turn of a spin. It often offers the processor, which the awaited thread may need."""
    turns.set(turns.get() + 1)
    if code.target.triple.startswith("x86_64"):
        code.call("llvm.x86.sse2.pause", [])
    with code.when((turns.get() & 63).equals(0)):
        code.call("sched_yield", [], INT32)


def _define_helper(module: Module, state: int, work: str) -> str:
    code = Code(module, [INT64])
    (thread,) = code.parameters
    serial, inside = Word(code, state, _SERIAL), Word(code, state, _INSIDE)
    turns = Variable(code.index(0))
    _word_of(code, state, thread, _AVOIDED).set(0)
    identity = call_api(code, "PyThread_get_thread_native_id", [], INT64)
    with code.repeat():
        _word_of(code, state, thread, _THREAD_ID).set(identity)
        seen = serial.get()
        with code.repeat() as finished:
            count = inside.get()
            code.jump_if(count < _OPEN, finished)
            with code.when(inside.replace(count, count + 1)):
                job = Word(code, state, _JOB).get().convert(POINTER)
                has_more = Variable(code.constant(False, BOOL))
                with code.when(thread < code.load(job, INT64, _THREADS)):
                    until = now(code) + _TURN_NANOSECONDS
                    has_more.set(code.call(work, [job, thread, until], BOOL))
                inside.update("sub", 1)
                code.jump_if(~has_more.get(), finished)
                code.call("sched_yield", [], INT32)  # From outside, so that nobody waits for us.
        tired = now(code) + _SPIN_NANOSECONDS
        with code.repeat() as wanted:
            code.jump_if(serial.get().differs(seen), wanted)
            _relax(code, turns)
            with code.when(now(code) > tired):
                _sleep(code, state, thread)
                code.jump(wanted)
    return module.define(code)


def _sleep(code: Code, state: int, thread: Register) -> None:
    """Whoever changes the status from asleep to awake releases the lock, once."""
    status, lock = _status_and_lock(code, state, thread)
    status.set(_ASLEEP)
    with code.repeat() as woken:
        stays = Word(code, state, _IS_DISMISSED).get().equals(0)
        waiting = [
            lock.get(),
            stays.select(code.index(_LINGER_MICROSECONDS), 0),
            code.constant(0, INT32),
        ]
        code.jump_if(call_api(code, "PyThread_acquire_lock_timed", waiting, INT32).equals(1), woken)
        _word_of(code, state, thread, _THREAD_ID).set(0)
        with code.when(status.replace(_ASLEEP, _ABSENT)):
            code.leave()


def _define_share(module: Module, state: int, work: str, helper: str) -> None:
    code = Code(module, [INT64] * _PARAMETERS, INT64)
    job = code.allocate(f"[{_CURSORS + 8 * MAX_THREADS} x i64]")
    for number, word in enumerate(code.parameters):
        code.store(word, job, number)
    first, end, rows, threads = (code.parameters[i] for i in (_FIRST, _END, _PORTION, _THREADS))
    portions = _count_portions(code, job)
    with code.loop(0, portions) as portion:
        code.store(first + portion * rows, job, portion * 8 + _CURSORS)
    owned, inside = Word(code, state, _OWNED), Word(code, state, _INSIDE)
    finished = code.label()
    with code.when(threads > 1), code.when(owned.replace(0, 1)):
        Word(code, state, _JOB).set(job.convert(INT64))
        Word(code, state, _IS_DISMISSED).set(0)
        inside.set(_OPEN)
        Word(code, state, _SERIAL).update("add", 1)
        with code.loop(1, threads) as thread:
            if sys.platform == "linux":
                _keep_apart(code, state, thread)
            _wake(code, state, thread)
            _start(code, state, thread, helper)
        with code.repeat() as done:
            code.jump_if(~code.call(work, [job, 0, now(code) + _TURN_NANOSECONDS], BOOL), done)
            code.call("sched_yield", [], INT32)
        inside.update("sub", _OPEN)
        turns = Variable(code.index(0))
        with code.repeat() as alone:
            code.jump_if(inside.get().equals(0), alone)
            _relax(code, turns)
        owned.set(0)
        code.jump(finished)
    code.call(work, [job, 0, NEVER], BOOL)
    code.place(finished)
    code.leave(_cursor(code, job, portions - 1).get().at_most(end))
    module.define(code, export="share")


def _word_of(code: Code, state: int, thread: Register, word: int) -> Word:
    return Word(code, state, thread * 8 + (_HELPERS + word))


def _status_and_lock(code: Code, state: int, thread: Register) -> list[Word]:
    return [_word_of(code, state, thread, word) for word in (0, 1)]


def _keep_apart(code: Code, state: int, thread: Register) -> None:
    """Let a helper run wherever the caller may, but for where the caller is.

    Linux often wakes a thread on its waker's processor, and is slow to move one that then spins.
    """
    identity, avoided = (_word_of(code, state, thread, word) for word in (_THREAD_ID, _AVOIDED))
    here, helper = code.call("sched_getcpu", [], INT32).convert(INT64), identity.get()
    is_in_mask = (here >= 0) & (here < 64 * _MASK_WORDS)
    with code.when(avoided.get().differs(here + 1) & helper.differs(0) & is_in_mask):
        avoided.set(here + 1)
        mask, size = code.allocate(f"[{_MASK_WORDS} x i64]"), 8 * _MASK_WORDS
        status = code.call("sched_getaffinity", [code.constant(0, INT32), size, mask], INT32)
        with code.when(status.equals(0)):
            others = ~(code.index(1) << (here & 63))
            code.store(code.load(mask, INT64, here >> 6) & others, mask, here >> 6)
            code.call("sched_setaffinity", [helper.convert(INT32), size, mask], INT32)


def _wake(code: Code, state: int, thread: Register) -> None:
    status, lock = _status_and_lock(code, state, thread)
    with code.when(status.replace(_ASLEEP, _AWAKE)):
        call_api(code, "PyThread_release_lock", [lock.get()])


def _start(code: Code, state: int, thread: Register, helper: str) -> None:
    status, lock = _status_and_lock(code, state, thread)
    with code.when(status.get().equals(_ABSENT)):
        with code.when(lock.get().equals(0)):
            lock.set(call_api(code, "PyThread_allocate_lock", [], INT64))
        with code.when(lock.get().differs(0)):
            call_api(code, "PyThread_acquire_lock", [lock.get(), code.constant(0, INT32)], INT32)
            status.set(_AWAKE)
            start = [code.address_of(helper), thread]
            with code.when(call_api(code, "PyThread_start_new_thread", start, INT64).equals(-1)):
                status.set(_ABSENT)
