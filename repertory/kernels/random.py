"""Random numbers. For the same seeds, these ops give the numbers that TensorFlow does on a CPU.

Each distribution comes in up to three forms: stateful, with seeds for attrs; stateless, with a
`seed` input; and stateless with a `key`, a `counter` and an `alg`.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError, UnimplementedError
from repertory.graph.attrs import AttrDef
from repertory.graph.op import Op, register
from repertory.graph.running import BuildContext
from repertory.graph.tensors import (
    FLOAT32,
    FLOATING,
    INT32,
    INT64,
    INTEGER,
    REAL,
    Array,
    ArrayNamespace,
)
from repertory.graph.value import Value
from repertory.kernels import philox
from repertory.kernels.layout import index_type
from repertory.kernels.philox import Stream

_PHILOX, _AUTO_SELECT = 1, 3
KEYED = "key: uint64, counter: uint64, alg: int32"
_BOUNDS = "minval: dtype, maxval: dtype"
_FLOAT = AttrDef("dtype", "type", FLOAT32, FLOATING)
_BITS = AttrDef("dtype", "type", np.dtype("uint64"), INTEGER)
_SEED = index_type("Tseed", INT64)
SEEDED_TYPES = {"T": index_type("T"), "Tseed": _SEED}
_SHAPE = index_type("Tshape")
_CLASSES = index_type("output_dtype", INT64)


class Distribution(Op):
    """What to draw. Its methods take the op's inputs other than those that locate the stream."""

    differentiable = False
    portable = False
    fresh = True

    def shape(self, *inputs: Any) -> tuple[int, ...]:
        """An input is a `Value` here if it is not static."""
        sizes = inputs[0]
        if sizes.ndim > 1 or (sizes < 0).any():
            raise InvalidArgumentError(f"A shape is a vector of sizes, not {sizes.tolist()}")
        return tuple(sizes.ravel().tolist())

    def draw(self, stream: Stream, shape: tuple[int, ...], *inputs: Array) -> Array:
        raise NotImplementedError

    def blocks_reserved(self, shape: tuple[int, ...]) -> int:
        """How far a stateful op moves its counter for one result."""
        return math.prod(shape) * philox.WORDS_RESERVED_PER_SAMPLE

    def sample(self, stream: Stream, *inputs: Array) -> Array:
        shape = self.shape(*inputs)
        return self.draw(stream, shape, *inputs).reshape(shape)

    def split(self, inputs: Any) -> tuple[list[Any], list[Any]]:
        """The inputs that locate the stream, and the others."""
        locating: list[Any] = []
        others: list[Any] = []
        for arg, item in zip(self.definition.signature.inputs, inputs, strict=True):
            (locating if arg.name in ("seed", "key", "counter", "alg") else others).append(item)
        return locating, others

    def infer(self, *inputs: Value) -> tuple[int, ...]:
        _, others = self.split(inputs)
        return self.shape(*[x if x.constant is None else x.constant for x in others])


class Uniform(Distribution):
    static = ("shape",)

    def draw(self, stream: Stream, shape: tuple[int, ...], *inputs: Array) -> Array:
        return philox.uniform(stream, math.prod(shape), self.output_dtypes[0])


class Normal(Uniform):
    def draw(self, stream: Stream, shape: tuple[int, ...], *inputs: Array) -> Array:
        return philox.normal(stream, math.prod(shape), self.output_dtypes[0])


class Truncated(Uniform):
    def draw(self, stream: Stream, shape: tuple[int, ...], *inputs: Array) -> Array:
        return philox.truncated_normal(stream, math.prod(shape), self.output_dtypes[0])


class Bits(Uniform):
    def draw(self, stream: Stream, shape: tuple[int, ...], *inputs: Array) -> Array:
        return philox.full_integers(stream, math.prod(shape), self.output_dtypes[0])


class Integers(Uniform):
    def draw(self, stream: Stream, shape: tuple[int, ...], *inputs: Array) -> Array:
        _, low, high = inputs
        if low.ndim or high.ndim:
            raise InvalidArgumentError("minval and maxval must be scalars")
        if 0 in shape:
            return np.empty(shape, low.dtype)
        if low >= high:
            raise InvalidArgumentError(f"Need minval < maxval, got {low} >= {high}")
        return philox.integers(stream, math.prod(shape), low.dtype, int(low), int(high))


class Classes(Distribution):
    static = ("num_samples",)

    def shape(self, *inputs: Any) -> tuple[int, ...]:
        logits, count = inputs
        if len(logits.shape) != 2 or not logits.shape[1]:
            raise InvalidArgumentError(f"logits must be [batch, classes], not {logits.shape}")
        if count.ndim or count < 0:
            raise InvalidArgumentError(f"num_samples must be a scalar and not negative: {count}")
        return logits.shape[0], int(count)

    def draw(self, stream: Stream, shape: tuple[int, ...], *inputs: Array) -> Array:
        return philox.categorical(stream, inputs[0], shape[1]).astype(self.output_dtypes[0])

    def blocks_reserved(self, shape: tuple[int, ...]) -> int:
        return super().blocks_reserved((shape[0], -(-shape[1] // 4) * 8))


class Shuffled(Distribution):
    def shape(self, *inputs: Any) -> tuple[int, ...]:
        return tuple(inputs[0].shape)

    def draw(self, stream: Stream, shape: tuple[int, ...], *inputs: Array) -> Array:
        return inputs[0][philox.permutation(stream, shape[0])] if shape else np.array(inputs[0])

    def blocks_reserved(self, shape: tuple[int, ...]) -> int:
        return (shape[0] + 2) // 4 if shape and math.prod(shape) > 1 else 0


class Stateful(Distribution):
    """If both seeds are zero, the operating system supplies them."""

    seed: int = 0
    seed2: int = 0
    stateful = True
    keeps_state = True

    def prepare(self, context: BuildContext) -> Callable[..., Any]:
        state = context.state
        if "stream" not in state:
            seeds = [self.seed, self.seed2]
            if not any(seeds):
                seeds = [int.from_bytes(os.urandom(8)) for _ in seeds]
            state["stream"] = Stream.from_seeds(*seeds)

        def kernel(*inputs: Array) -> Array:
            stream = state["stream"]
            result = self.sample(stream, *inputs)
            state["stream"] = stream.skip(self.blocks_reserved(result.shape))
            return result

        return kernel


def _seeded_stream(seed: Array) -> Stream:
    if seed.shape != (2,):
        raise InvalidArgumentError(f"seed must have shape [2], not {list(seed.shape)}")
    return Stream.from_scrambled_seeds(*seed.tolist())


def check_algorithm(algorithm: Array) -> None:
    if algorithm.tolist() not in (_PHILOX, _AUTO_SELECT):
        raise UnimplementedError(f"Random algorithm {algorithm} is not supported; use Philox (1)")


def _keyed_stream(key: Array, counter: Array, algorithm: Array) -> Stream:
    if key.shape != (1,) or counter.ndim != 1 or counter.size < 2:
        raise InvalidArgumentError("Philox takes a key of shape [1] and a counter of shape [2]")
    check_algorithm(algorithm)
    return Stream(int(key[0]), int(counter[0]) | int(counter[1]) << 64)


class Stateless(Distribution):
    def kernel(self, xp: ArrayNamespace, *inputs: Array) -> Array:
        locating, others = self.split(inputs)
        stream = _seeded_stream(*locating) if len(locating) == 1 else _keyed_stream(*locating)
        return self.sample(stream, *others)


def _define(name: str, form: type, distribution: type, signature: str, **declared: Any) -> None:
    kind = type(name, (form, distribution), {"__annotations__": {}, "__module__": __name__})
    register(name, signature, **declared)(kind)


for _stateful, _stateless, _distribution, _dtype in (
    ("RandomUniform", "StatelessRandomUniform", Uniform, _FLOAT),
    ("RandomStandardNormal", "StatelessRandomNormal", Normal, _FLOAT),
    ("TruncatedNormal", "StatelessTruncatedNormal", Truncated, _FLOAT),
    ("", "StatelessRandomUniformFullInt", Bits, _BITS),
):
    if _stateful:
        _text = "shape: T -> output: dtype"
        _define(_stateful, Stateful, _distribution, _text, T=index_type("T"), dtype=FLOATING)
    _text = "shape: T, seed: Tseed -> output: dtype"
    _define(_stateless, Stateless, _distribution, _text, dtype=_dtype, **SEEDED_TYPES)
    _text = f"shape: Tshape, {KEYED} -> output: dtype"
    _define(f"{_stateless}V2", Stateless, _distribution, _text, dtype=_dtype, Tshape=_SHAPE)


@register(
    "RandomUniformInt",
    "shape: T, minval: Tout, maxval: Tout -> output: Tout",
    T=index_type("T"),
    Tout=INTEGER,
)
class RandomUniformInt(Stateful, Integers):
    pass


@register(
    "StatelessRandomUniformInt",
    f"shape: T, seed: Tseed, {_BOUNDS} -> output: dtype",
    dtype=INTEGER,
    **SEEDED_TYPES,
)
@register(
    "StatelessRandomUniformIntV2",
    f"shape: Tshape, {KEYED}, {_BOUNDS} -> output: dtype",
    dtype=INTEGER,
    Tshape=_SHAPE,
)
class StatelessRandomUniformInt(Stateless, Integers):
    pass


@register(
    "Multinomial",
    "logits: T, num_samples: int32 -> output: output_dtype",
    T=REAL,
    output_dtype=_CLASSES,
)
class Multinomial(Stateful, Classes):
    pass


@register(
    "StatelessMultinomial",
    "logits: T, num_samples: int32, seed: Tseed -> output: output_dtype",
    T=REAL,
    Tseed=_SEED,
    output_dtype=_CLASSES,
)
class StatelessMultinomial(Stateless, Classes):
    pass


@register("RandomShuffle", "value: T -> output: T")
class RandomShuffle(Stateful, Shuffled):
    pass


@register("StatelessShuffle", f"value: T, {KEYED} -> output: T")
class StatelessShuffle(Stateless, Shuffled):
    pass


@register("StatelessRandomGetAlg", "-> alg: int32")
class GetAlgorithm(Op):
    differentiable = False

    def kernel(self, xp: ArrayNamespace) -> Array:
        return np.asarray(_PHILOX, INT32)


@register("StatelessRandomGetKeyCounterAlg", f"seed: Tseed -> {KEYED}", Tseed=_SEED)
@register(
    "StatelessRandomGetKeyCounter", "seed: Tseed -> key: uint64, counter: uint64", Tseed=_SEED
)
class GetKeyCounter(Op):
    differentiable = False
    portable = False

    def kernel(self, xp: ArrayNamespace, seed: Array) -> list[Array]:
        stream = _seeded_stream(seed)
        key, counter = np.array([stream.key], np.uint64), np.array(stream.halves, np.uint64)
        return [key, counter, np.asarray(_PHILOX, INT32)][: len(self.output_dtypes)]
