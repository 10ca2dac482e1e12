"""Writes a program's main function, which calls its stages in order and can stop between them.

    i64 main(ptr arrays, ptr constants, i64 resuming)

`arrays` has the data of the inputs, the outputs and the frame. A paused run keeps all its state in
the frame, so any thread may resume it.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

from repertory.executors.native import pool
from repertory.executors.native.entry import DONE, FAILED, PAUSED
from repertory.executors.native.ir import BYTE, LINE_BYTES, POINTER, Code, Index, Register, Variable
from repertory.executors.native.modules import Module
from repertory.executors.native.stages import ALIGNMENT, Stage, stages_in
from repertory.executors.native.steps import Branch, Exchange, Loop, Span, Step, cost_of
from repertory.executors.native.storage import Storage
from repertory.executors.native.views import Buffer, View
from repertory.graph.tensors import BOOL, INT32, INT64
from repertory.mailbox.breathing import breathe

# All in nanoseconds.
BRIEF = 1_000_000
SLICE = 1_000_000
_BETWEEN_CLOCK_READS = 50_000
_WORTH_WAKING_THREADS = 60_000  # For a whole program, to have two.
_WORTH_SHARING = 8_000  # For a stage, once they are awake.
_LONGEST_CHUNK = 50_000
_WORTH_PAUSING = 400_000  # For each thread's part of a stage.

_STACK_FRAME_BYTES = 2**15
_RESUME_POINT, _CURSOR = 0, 1  # The frame's first words.


class Driver:
    def __init__(
        self,
        module: Module,
        block: Sequence[Any],
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        threads: int,
    ) -> None:
        self.cost = cost_of(block)
        self.is_brief = self.cost <= BRIEF
        self.constants: dict[Buffer, int] = {}
        stages = list(stages_in(block))
        # Each thread takes time to wake, so the best number grows as the root of the work.
        self._threads = int(min(threads, 2 * math.sqrt(self.cost / _WORTH_WAKING_THREADS)))
        self._storage = storage = Storage(block, inputs, outputs)
        self._arrays = {buffer: number for number, buffer in enumerate([*inputs, *outputs])}
        scratch = max((stage.scratch * self._threads_for(stage) for stage in stages), default=0)
        frame_bytes = ALIGNMENT + storage.size + scratch
        self._code = code = Code(module, [POINTER, POINTER, INT64], INT64)
        if self.is_brief and frame_bytes <= _STACK_FRAME_BYTES:
            self.frame_bytes, self._frame = 0, code.allocate(f"[{frame_bytes} x i8]")
        else:
            self.frame_bytes = frame_bytes + ALIGNMENT
            start = code.load(code.parameters[0], POINTER, len(self._arrays))
            self._frame = code.offset(start, BYTE, -start.convert(INT64) & (ALIGNMENT - 1))
        self._scratch = code.offset(self._frame, BYTE, ALIGNMENT + storage.size)
        self._locals = {b: code.allocate(f"[{b.nbytes} x i8]") for b in storage.locals}
        self._fault = code.allocate("i8")
        self._fuel = Variable(code.index(_BETWEEN_CLOCK_READS))
        self._deadline = code.index(pool.NEVER) if self.is_brief else pool.now(code) + SLICE
        self._resume_points: list[tuple[str, list[Buffer]]] = []
        self._exchanges: dict[Buffer, Exchange] = {}  # Those of the loops that are being written.
        self._write(block)
        module.define(code, export="main")

    def _write(self, block: Sequence[Any]) -> None:
        code = self._code
        resume = code.label()
        code.store(code.constant(False, BOOL), self._fault)
        code.jump_if(code.parameters[2].differs(0), resume)
        self._block(block, in_loop=False)
        self._leave(DONE)
        code.place(resume)
        for number, (label, saved) in enumerate(self._resume_points):
            with code.when(code.load(self._frame, INT64, _RESUME_POINT).equals(number)):
                for buffer in saved:
                    code.copy(self._locals[buffer], self._in_frame(buffer), buffer.nbytes)
                code.jump(label)

    def _leave(self, status: int) -> None:
        code = self._code
        code.leave(code.load(self._fault, BOOL).select(FAILED, code.index(status)))

    def _pause(self, label: str, saved: list[Buffer]) -> None:
        code = self._code
        for buffer in saved:
            code.copy(self._in_frame(buffer), self._locals[buffer], buffer.nbytes)
        code.store(code.index(len(self._resume_points)), self._frame, _RESUME_POINT)
        self._resume_points.append((label, saved))
        self._leave(PAUSED)

    def _checkpoint(self, cost: float, label: str, time: int) -> None:
        """Count work done, and pause if the slice is over. The run then resumes at `label`."""
        code = self._code
        if self.is_brief:
            return
        self._fuel.set(self._fuel.get() - int(cost + 1))
        with code.when(self._fuel.get() < 0, rarely=True):
            self._fuel.set(_BETWEEN_CLOCK_READS)
            with code.when(pool.now(code) > self._deadline):
                self._pause(label, self._storage.alive_across(time, time))

    def _block(self, block: Sequence[Any], *, in_loop: bool) -> float:
        """Return the cost of what ran since the last checkpoint."""
        unchecked = 0.0
        for item in block:
            breathe()
            if isinstance(item, Loop):
                self._loop(item)
            elif isinstance(item, Branch):
                unchecked += self._branch(item, in_loop=in_loop)
            else:
                self._stage(item, in_loop=in_loop)
                unchecked += item.cost
            if unchecked > 4 * _BETWEEN_CLOCK_READS and item is not block[-1]:
                onward = self._code.label()
                self._checkpoint(unchecked, onward, self._storage.times[item][1])
                self._code.place(onward)
                unchecked = 0
        return min(unchecked, BRIEF)

    def _loop(self, loop: Loop) -> None:
        code = self._code
        top, done = code.label(), code.label()
        code.place(top)
        outer = self._exchanges
        if loop.exchange:
            self._exchanges = outer | dict.fromkeys(loop.exchange.partners, loop.exchange)
        cost = self._block(loop.blocks[0], in_loop=True)
        code.jump_if(~code.load(self._base(loop.test), BOOL), done)
        cost += self._block(loop.blocks[1], in_loop=True)
        if loop.exchange:
            flag = self._base(loop.exchange.flag)
            code.store(code.load(flag, INT32) ^ 1, flag)
        self._checkpoint(cost, top, self._storage.times[loop][1])
        self._exchanges = outer
        code.jump(top)
        code.place(done)

    def _branch(self, branch: Branch, *, in_loop: bool) -> float:
        code, costs = self._code, []
        choice, done = code.load(self._base(branch.test), INT32), code.label()
        for number, block in enumerate(branch.blocks[:-1]):
            with code.when(choice.equals(number)):
                costs.append(self._block(block, in_loop=in_loop))
                code.jump(done)
        costs.append(self._block(branch.blocks[-1], in_loop=in_loop))
        code.place(done)
        return max(costs)

    def _in_frame(self, buffer: Buffer) -> Register:
        return self._code.offset(self._frame, BYTE, ALIGNMENT + self._storage.offsets[buffer])

    def _base(self, buffer: Buffer) -> Register:
        if (exchange := self._exchanges.get(home := buffer.home)) is None:
            return self._memory_of(home)
        is_exchanged: Register = self._code.load(self._base(exchange.flag), INT32).differs(0)
        return is_exchanged.select(self._memory_of(exchange.partners[home]), self._memory_of(home))

    def _memory_of(self, home: Buffer) -> Register:
        code, home = self._code, self._storage.hosts.get(home, home)
        if home in self._arrays:
            return code.load(code.parameters[0], POINTER, self._arrays[home])
        if home.contents is not None:
            number = self.constants.setdefault(home, len(self.constants))
            return code.load(code.parameters[1], POINTER, number)
        return self._locals[home] if home in self._locals else self._in_frame(home)

    def _address(self, view: View) -> Register:
        offset: Index = view.offset
        for buffer, stride in view.shifts:
            offset = self._code.load(self._base(buffer), INT64) * stride + offset
        return self._code.offset(self._base(view.buffer), view.dtype, offset)

    def _threads_for(self, stage: Stage) -> int:
        if any(step.is_ordered for step in stage.steps):
            return 1
        blocks = -(-stage.extent // stage.block)
        return max(1, min(self._threads, blocks, int(2 * stage.cost / _WORTH_SHARING)))

    def _stage(self, stage: Stage, *, in_loop: bool) -> None:
        code, threads = self._code, self._threads_for(stage)
        if len(stage.steps) == 1 and threads == 1 and stage.cost < _LONGEST_CHUNK:
            (step,) = stage.steps
            name = _define_step(code.module, step, step.extent, inline=step.inline and in_loop)
            pointers = [self._address(access.view) for access in step.accesses]
            code.call(name, [*pointers, 0, step.extent, self._scratch, self._fault_for(step)])
            return
        function = _define_stage(code.module, stage)
        again = code.label()
        code.store(code.index(0), self._frame, _CURSOR)
        code.place(again)
        context = code.allocate(f"[{len(stage.accesses) + 1} x ptr]")
        code.store(self._fault_for(stage), context)
        for number, access in enumerate(stage.accesses, 1):
            if access.view.buffer.home not in stage.private:
                code.store(self._address(access.view), context, number)
        cost = min(_LONGEST_CHUNK, stage.cost / (4 * threads))
        chunk = stage.block * max(1, int(cost / stage.cost * stage.extent / stage.block))
        can_pause = not self.is_brief and stage.cost > _WORTH_PAUSING * threads
        portion = stage.block * -(-stage.extent // (stage.block * (1 if can_pause else threads)))
        rows = (code.load(self._frame, INT64, _CURSOR), stage.extent, chunk, portion)
        job = (code.address_of(function), context, self._scratch, stage.scratch)
        reached = pool.share(
            code, *job, *rows, self._deadline if can_pause else pool.NEVER, threads
        )
        if can_pause:
            with code.when(reached < stage.extent):
                code.store(reached, self._frame, _CURSOR)
                self._pause(again, self._storage.alive_across(*self._storage.times[stage]))

    def _fault_for(self, item: Step | Stage) -> Register:
        """While no call takes its address, the flag can stay in a register."""
        return self._fault if item.may_fail else self._code.constant(0, POINTER)


def _define_step(
    module: Module,
    step: Step,
    block: int,
    rates: Sequence[float] = (),
    streamed: Collection[Buffer] = (),
    *,
    inline: bool = False,
) -> str:
    count = len(step.accesses)
    code = Code(module, [*[POINTER] * (count + len(rates)), INT64, INT64, POINTER, POINTER])
    *pointers, begin, end, scratch, fault = code.parameters
    first, last = (0, step.extent) if block >= step.extent else (begin, end)
    upcoming = list(zip(pointers[count:], rates, strict=True))
    step.emit(code, Span(pointers[:count], first, last, block, scratch, fault, upcoming, streamed))
    return module.define(code, inline=inline)


def _define_stage(module: Module, stage: Stage) -> str:
    """The function that the pool calls on a range of rows."""
    code = Code(module, [POINTER, POINTER, INT64, INT64])
    context, scratch, begin, end = code.parameters
    slowest, streams = stage.streams()
    with code.loop(begin, end, stage.block) as first:
        last = (first + stage.block).at_most(end)
        number, outgoing = 0, []
        places = stage.private | stage.outboxes
        for step in stage.steps:
            breathe()
            pointers = []
            for view in (access.view for access in step.accesses):
                number += 1
                if (home := view.buffer.home) in places:
                    start = code.offset(scratch, BYTE, places[home])
                    before = first * (home.size // stage.extent)
                    pointers.append(code.offset(start, view.dtype, view.offset - before))
                    if home in stage.outboxes:
                        given = code.load(context, POINTER, number)
                        destination = code.offset(given, view.dtype, before - view.offset)
                        size = (last - first) * (home.nbytes // stage.extent)
                        code.prefetch(code.offset(destination, BYTE, size))  # Its last part line.
                        outgoing.append((destination, start, size))
                else:
                    pointers.append(code.load(context, POINTER, number))
            ratio, rates = stage.ratio(step), []
            for access, is_next in streams if step is slowest else ():
                row_bytes = stage.accesses[access].view.buffer.nbytes // stage.extent
                start = code.load(context, POINTER, access + 1)
                pointers.append(code.offset(start, BYTE, (last if is_next else first) * row_bytes))
                rates.append(row_bytes / ratio)
            name = _define_step(
                module, step, stage.block * ratio, rates, stage.streamed - stage.outboxes.keys()
            )
            rest = [first * ratio, last * ratio, scratch, code.load(context, POINTER)]
            code.call(name, [*pointers, *rest])
        for each in outgoing:
            _stream_out(code, *each)
    if stage.streamed:
        code.emit("fence seq_cst")
    return module.define(code)


def _stream_out(code: Code, destination: Register, source: Register, size: Register) -> None:
    """Copy bytes. The whole lines among them go past the cache."""
    head = (-destination.convert(INT64) & (LINE_BYTES - 1)).at_most(size)
    tail = size - ((size - head) & (LINE_BYTES - 1))
    code.copy(destination, source, head)
    with code.loop(head, tail, LINE_BYTES) as at:
        code.stream(
            code.load(source, BYTE, at, lanes=LINE_BYTES), code.offset(destination, BYTE, at)
        )
    code.copy(code.offset(destination, BYTE, tail), code.offset(source, BYTE, tail), size - tail)
