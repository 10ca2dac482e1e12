"""Gamma and Poisson samples by rejection, and the state of `tf.random.Generator`.

Each sample has a stretch of the stream to itself, as in TensorFlow, so all are drawn abreast.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.attrs import AttrDef
from repertory.graph.op import register
from repertory.graph.running import RunContext
from repertory.graph.tensors import (
    FLOAT64,
    FLOATING,
    INT64,
    REAL,
    Array,
    DType,
    ResourceHandle,
)
from repertory.graph.value import Value, ops
from repertory.kernels import philox
from repertory.kernels.broadcasting import unbroadcast
from repertory.kernels.layout import index_type, read_scalar
from repertory.kernels.philox import Stream
from repertory.kernels.random import (
    KEYED,
    SEEDED_TYPES,
    Distribution,
    Stateful,
    Stateless,
    check_algorithm,
)
from repertory.kernels.special import log_gamma
from repertory.kernels.variables import VariableOp
from repertory.mailbox.breathing import breathe

_SMALL_RATE = 10
_PER_BLOCK = 2


class _Stretches:
    """Where each sample is in its own stretch."""

    def __init__(self, stream: Stream, count: int) -> None:
        self._stream = stream
        self._next = np.arange(count) * philox.WORDS_RESERVED_PER_SAMPLE

    def source(self, convert: Callable[[Array, DType], Array]) -> Callable[[Array], Array]:
        """A function that draws for the samples that it is given, from the end of their blocks."""
        held, left = np.empty((len(self._next), _PER_BLOCK)), np.zeros(len(self._next), np.intp)

        def draw(samples: Array) -> Array:
            breathe()
            spent = samples[left[samples] == 0]
            held[spent], left[spent] = (
                convert(self._stream.blocks(self._next[spent]), FLOAT64),
                _PER_BLOCK,
            )
            self._next[spent] += 1
            left[samples] -= 1
            return held[samples, left[samples]]

        return draw


def _gamma(stream: Stream, alpha: Array) -> Array:
    """Marsaglia and Tsang's method."""
    stretches = _Stretches(stream, len(alpha))
    normal = stretches.source(philox.box_muller)
    uniform = stretches.source(philox.unit_interval)
    samples = np.full(len(alpha), np.nan)
    is_exponential = np.abs(alpha - 1) < np.finfo(FLOAT64).eps
    samples[is_exponential] = -np.log(1 - uniform(np.flatnonzero(is_exponential)))
    centre = alpha + np.where(alpha < 1, 2 / 3, -1 / 3)
    is_pending = ~is_exponential & (alpha >= 0) & (alpha < np.inf)
    while len(pending := np.flatnonzero(is_pending)):
        x = normal(pending)
        v = (1 + x / 3 / np.sqrt(centre[pending])) ** 3
        pending, x, v = pending[v > 0], x[v > 0], v[v > 0]
        u, d = uniform(pending), centre[pending]
        is_taken = (u < 1 - 0.0331 * x**4) | (np.log(u) < x * x / 2 + d * (1 - v + np.log(v)))
        samples[pending[is_taken]], is_pending[pending[is_taken]] = (d * v)[is_taken], False
    small = np.flatnonzero((alpha < 1) & ~is_exponential)
    samples[small] *= uniform(small) ** (1 / alpha[small])
    return samples


def _poisson(stream: Stream, rates: Array) -> Array:
    """Knuth's method for small rates, and Hörmann's transformed rejection for the others."""
    uniform = _Stretches(stream, len(rates)).source(philox.unit_interval)
    samples, products = np.where(rates < _SMALL_RATE, 0, rates), np.ones_like(rates)
    pending = np.flatnonzero(rates < _SMALL_RATE)
    while len(pending):
        products[pending] *= uniform(pending)
        pending = pending[products[pending] > np.exp(-rates[pending])]
        samples[pending] += 1
    pending = np.flatnonzero((rates >= _SMALL_RATE) & (rates < np.inf))
    while len(pending):
        rate, u, v = rates[pending], uniform(pending) - 0.5, uniform(pending)
        b = 0.931 + 2.53 * np.sqrt(rate)
        a, margin = 0.02483 * b - 0.059, 0.5 - np.abs(u)
        k = np.floor((2 * a / margin + b) * u + rate + 0.43)
        bound = np.log(v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (margin * margin) + b))
        density = k * np.log(rate) - rate - log_gamma(k + 1)
        is_possible = (k >= 0) & ~((margin < 0.013) & (v > margin))
        is_sure = (margin >= 0.07) & (v <= 0.9277 - 3.6224 / (b - 2))
        is_taken = is_sure | (is_possible & (bound <= density))
        samples[pending[is_taken]] = k[is_taken]
        pending = pending[~is_taken]
    return samples


class _Parametric(Distribution):
    """A stateful op's `shape` is that of the samples for one parameter; a stateless op's is all."""

    static = ("shape",)

    def shape(self, *inputs: Any) -> tuple[int, ...]:
        sizes, inner = super().shape(*inputs), tuple(inputs[1].shape)
        if self.stateful:
            return sizes + inner
        if sizes[max(len(sizes) - len(inner), 0) :] != inner:
            raise InvalidArgumentError(f"Shape {list(sizes)} must end with {list(inner)}")
        return sizes

    def draw(self, stream: Stream, shape: tuple[int, ...], *inputs: Array) -> Array:
        parameters = inputs[1].reshape(-1)
        each = math.prod(shape) // max(len(parameters), 1)
        samples = self.draw_each(stream, np.repeat(parameters, each))
        return samples.reshape(len(parameters), each).T.astype(self.output_dtypes[0], order="C")

    def draw_each(self, stream: Stream, parameters: Array) -> Array:
        raise NotImplementedError


class _Gamma(_Parametric):
    differentiable = True

    def draw_each(self, stream: Stream, parameters: Array) -> Array:
        return _gamma(stream, parameters.astype(FLOAT64))

    def gradient(self, dy: Value, y: Value, *inputs: Value) -> Any:
        *others, alpha = inputs
        return *[None for _ in others], unbroadcast(dy * ops.RandomGammaGrad(alpha, y), alpha)


class _Poisson(_Parametric):
    def draw_each(self, stream: Stream, parameters: Array) -> Array:
        return _poisson(stream, parameters.astype(FLOAT64))


@register("RandomGamma", "shape: S, alpha: T -> output: T", S=index_type("S"), T=FLOATING)
class RandomGamma(Stateful, _Gamma):
    pass


@register(
    "StatelessRandomGammaV2",
    "shape: T, seed: Tseed, alpha: dtype -> output: dtype",
    dtype=FLOATING,
    **SEEDED_TYPES,
)
@register(
    "StatelessRandomGammaV3",
    f"shape: shape_dtype, {KEYED}, alpha: dtype -> output: dtype",
    dtype=FLOATING,
    shape_dtype=index_type("shape_dtype"),
)
class StatelessGamma(Stateless, _Gamma):
    pass


@register(
    "RandomPoisson", "shape: S, rate: dtype -> output: dtype", S=index_type("S"), dtype=FLOATING
)
@register(
    "RandomPoissonV2",
    "shape: S, rate: R -> output: dtype",
    S=index_type("S"),
    R=AttrDef("R", "type", FLOAT64, REAL),
    dtype=AttrDef("dtype", "type", INT64, REAL),
)
class RandomPoisson(Stateful, _Poisson):
    pass


@register(
    "StatelessRandomPoisson",
    "shape: T, seed: Tseed, lam: Rtype -> output: dtype",
    Rtype=REAL,
    dtype=REAL,
    **SEEDED_TYPES,
)
class StatelessPoisson(Stateless, _Poisson):
    pass


@register("RngReadAndSkip", "resource: resource, alg: int32, delta: uint64 -> value: int64")
class ReadAndSkip(VariableOp):
    """The variable holds the two halves of a counter, and then a key."""

    writes_variables = True
    differentiable = False

    def infer(self, *inputs: Value) -> tuple[int]:
        return (3,)

    def apply(self, run: RunContext, handle: ResourceHandle, alg: Array, delta: Array) -> Array:
        check_algorithm(alg)
        state = run.read(handle)
        if state.dtype != INT64 or state.ndim != 1 or len(state) < 3:
            raise InvalidArgumentError("A generator's state must be a vector of three int64")
        words = state.astype(np.uint64)
        stream = Stream(0, int(words[0]) | int(words[1]) << 64)
        words[:2] = stream.skip(
            read_scalar(delta, "delta") * philox.WORDS_RESERVED_PER_SAMPLE
        ).halves
        self.store(run, handle, words.astype(INT64))
        return state[:3]
