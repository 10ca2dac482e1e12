"""Random samples from a Philox stream. They are those of the NumPy kernels, to the bit."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from repertory.executors.native.ir import Code, Index, Register
from repertory.executors.native.steps import Access, Span, Step
from repertory.executors.native.tiles import concatenate
from repertory.executors.native.views import View
from repertory.graph.tensors import FLOAT64, DType
from repertory.kernels import philox

UINT32, UINT64 = np.dtype("uint32"), np.dtype("uint64")

Sampler = Callable[[Sequence[Register], DType], list[Any]]
"""From the four words of each lane's block to its samples, of which there are four or two."""


def bits(words: Sequence[Register], dtype: DType) -> list[Any]:
    if dtype.itemsize == 8:
        return [(words[i] | words[i + 1] << 32).convert(dtype) for i in (0, 2)]
    return [word.convert(dtype) for word in words]


def _with_exponent_of(number: float, pattern: Register, dtype: DType) -> Register:
    exponent = np.array(number, dtype).view(pattern.dtype).item()
    joined: Register = pattern & (2 ** np.finfo(dtype).nmant - 1) | exponent
    return joined.reinterpret(dtype)


def uniform(words: Sequence[Register], dtype: DType) -> list[Any]:
    ordered = [words[i ^ 1] for i in range(4)] if dtype == FLOAT64 else words
    patterns = bits(ordered, np.dtype(f"u{dtype.itemsize}"))
    return [_with_exponent_of(1, pattern, dtype) - 1 for pattern in patterns]


def normal(words: Sequence[Register], dtype: DType) -> list[Any]:
    uniforms, form, samples = uniform(words, dtype), np.finfo(dtype), []
    for first, second in zip(uniforms[::2], uniforms[1::2], strict=True):
        pattern = first.at_least(philox.LEAST_UNIFORM).reinterpret(np.dtype(f"i{dtype.itemsize}"))
        exponent = ((pattern >> form.nmant) + form.minexp).convert(dtype)
        square = philox.squared_radius(_with_exponent_of(0.5, pattern, dtype), exponent)
        angle = (second.convert(FLOAT64) * (2 * math.pi)).convert(dtype)
        samples += [square.intrinsic("sqrt") * side for side in philox.sine_and_cosine(angle)]
    return samples


class Draw(Step):
    """A row is one block. `source` has two seeds, or a key and the halves of a counter."""

    def __init__(self, sampler: Sampler, source: Sequence[View], samples: View, lanes: int) -> None:
        self._sampler = sampler
        self._dtype = samples.dtype
        self.extent = samples.buffer.nbytes // 16
        self.grain = min(lanes, self.extent)
        self.cost = 30 + self.extent * (100 if sampler is normal else 40) / lanes
        self.accesses = [*map(Access, source), Access(samples, writes=True, by_rows=True)]

    def emit(self, code: Code, span: Span) -> None:
        *source, samples = span.pointers
        stream = [code.load(pointer, UINT64) for pointer in source]
        if len(stream) == 2:
            key, high = bits(philox.encrypt(philox.SEEDING_KEY, stream[0], stream[1]), UINT64)
            stream = [key, code.constant(0, UINT64), high]
        with code.loop(span.begin, span.end - (self.grain - 1), self.grain) as block:
            self._emit_blocks(stream, samples, block, self.grain)
        if left_over := self.extent % self.grain:
            with code.when(code.index(span.end).equals(self.extent)):
                self._emit_blocks(stream, samples, self.extent - left_over, left_over)

    def _emit_blocks(self, stream: list[Any], samples: Register, first: Index, lanes: int) -> None:
        code = samples.code
        key, start, high = (word.splat(lanes) for word in stream)
        low = start + code.index(first).convert(UINT64).splat(lanes)
        low += code.vector(range(lanes), UINT64)
        words = philox.encrypt(key, low, high + (low < start).convert(UINT64))
        columns = self._sampler(words, self._dtype)
        picks = [column * lanes + lane for lane in range(lanes) for column in range(len(columns))]
        code.store(concatenate(columns).shuffle(picks), samples, first * len(columns))
