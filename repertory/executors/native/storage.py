"""Decides where a program's temporary buffers live. Those that are never alive together share."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from repertory.executors.native.stages import aligned
from repertory.executors.native.steps import Compound, Loop
from repertory.executors.native.views import Buffer

_REGISTER_BYTES = 128
_WORTH_LODGING = 2**18


class Storage:
    """A temporary buffer is in `locals`, has an `offset` in the frame, or lodges in an output.

    Locals are the small buffers of loops. They are on the stack, for LLVM to keep in registers, and
    their place in the frame is used only during a pause.
    """

    def __init__(
        self, block: Sequence[Any], inputs: Collection[Buffer], outputs: Collection[Buffer]
    ) -> None:
        self.times: dict[Any, tuple[int, int]] = {}  # When each item starts and ends.
        self._lives: dict[Buffer, tuple[int, int]] = {}
        self._in_loops: set[Buffer] = set()
        self._clock = 0
        self._trace(block, None)
        given = {*inputs, *outputs}
        temporaries = [b for b in self._lives if b.contents is None and b not in given]
        self.locals = [
            b for b in temporaries if b in self._in_loops and b.nbytes <= _REGISTER_BYTES
        ]
        self.hosts = self._lodge(temporaries, outputs)
        self.offsets: dict[Buffer, int] = {}
        self.size = self._pack([buffer for buffer in temporaries if buffer not in self.hosts])

    def alive_across(self, start: int, end: int) -> list[Buffer]:
        """The locals that may hold a value at some time in this span."""
        return [b for b in self.locals if self._lives[b][0] <= end and self._lives[b][1] >= start]

    def _trace(self, block: Sequence[Any], loop: Loop | None) -> None:
        for item in block:
            exchanged = (
                [*item.exchange.partners] if isinstance(item, Loop) and item.exchange else []
            )
            self._use(exchanged, loop)  # Either's memory may hold the state at any time.
            self._clock += 1
            start = self._clock
            if isinstance(item, Compound):
                innermost = item if isinstance(item, Loop) else loop
                for number, inner in enumerate(item.blocks):
                    if number == isinstance(item, Loop):
                        self._use([item.test], innermost)
                    self._trace(inner, innermost)
                self._clock += 1
            else:
                self._use([b for b in item.buffers() if b.home not in item.private], loop)
            if isinstance(item, Loop):  # The next trip needs whatever came from outside.
                older = [b for b, (born, last) in self._lives.items() if born < start <= last]
                self._use(older, None)
            self.times[item] = (start, self._clock)

    def _use(self, buffers: Sequence[Buffer], loop: Loop | None) -> None:
        for home in (buffer.home for buffer in buffers):
            self._lives[home] = (self._lives.get(home, (self._clock,))[0], self._clock)
            if loop is not None:
                self._in_loops.add(home)

    def _lodge(
        self, temporaries: list[Buffer], outputs: Collection[Buffer]
    ) -> dict[Buffer, Buffer]:
        """An output is idle until it is first written, so large temporaries can use it."""
        idle_until = {b: self._lives[b][0] for b in outputs if b.nbytes >= _WORTH_LODGING}
        hosts = {}
        large = [b for b in temporaries if b.nbytes >= max(_WORTH_LODGING, _REGISTER_BYTES + 1)]
        for buffer in sorted(large, key=lambda buffer: -self._lives[buffer][1]):
            born, last = self._lives[buffer]
            for host, limit in idle_until.items():
                if last < limit and buffer.nbytes <= host.nbytes:
                    hosts[buffer], idle_until[host] = host, born
                    break
        return hosts

    def _pack(self, buffers: list[Buffer]) -> int:
        """Largest first, each in the lowest gap among the buffers that are alive with it."""
        placed = np.zeros((4, len(buffers)), np.int64)
        for count, buffer in enumerate(sorted(buffers, key=lambda buffer: -buffer.nbytes)):
            (born, last), size = self._lives[buffer], aligned(buffer.nbytes)
            births, deaths, starts, ends = placed[:, :count]
            rivals = np.flatnonzero((births <= last) & (deaths >= born))
            rivals = rivals[starts[rivals].argsort()]
            gaps = np.maximum.accumulate(np.append(0, ends[rivals]))
            offset = int(gaps[np.append(gaps[:-1] + size <= starts[rivals], True).argmax()])
            self.offsets[buffer] = offset
            placed[:, count] = born, last, offset, offset + size
        return int(placed[3].max(initial=0))
