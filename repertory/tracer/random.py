"""Random numbers from explicit keys. A key gives the same numbers on every device, traced or not.

    key, other = rp.random.split(rp.random.key(0))
    noise = rp.random.normal(other, (3, 4))

A key is a plain array of two int64. Use each one once, and `split` it for more. Wherever a key is
taken, an integer seed will do.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.builder import Builder, run_kernel
from repertory.graph.tensors import FLOATING, INT64, INTEGER, as_dtype, as_tensor
from repertory.tracer.array import holds_traced, is_traced, op, traced
from repertory.tracer.trace import current_trace

__all__ = [
    "bernoulli",
    "categorical",
    "choice",
    "exponential",
    "fold_in",
    "integers",
    "key",
    "normal",
    "permutation",
    "split",
    "truncated_normal",
    "uniform",
]

# New keys come from streams of their own, so that they tell nothing of a key's samples.
_SPLITTING = np.array([0x1F83D9AB_FB41BD6B, 0x5BE0CD19_137E2179])
_FOLDING = np.array([0x510E527F_ADE682D1, 0x3C6EF372_FE94F82B])


def key(seed: Any) -> Any:
    """The key for an integer, which may be traced."""
    if type(seed) is int:
        seed = (seed + 2**63) % 2**64 - 2**63
    seed = _array(seed)
    if seed.dtype not in INTEGER or seed.shape != ():
        raise InvalidArgumentError(f"A seed is one integer, not {seed.dtype}{list(seed.shape)}")
    return seed.astype(INT64) * np.array([0, 1])


def split(key: Any, num: int = 2) -> Any:
    """`num` new, independent keys, one in each row."""
    return _bits(_checked(key) ^ _SPLITTING, (operator.index(num), 2))


def fold_in(key: Any, number: Any) -> Any:
    """A new key for each integer, such as the number of a step."""
    return _bits(_bits(_checked(key) ^ _FOLDING, (2,)) ^ _key_of(number), (2,))


def uniform(
    key: Any, shape: Any = (), dtype: Any = np.float64, *, low: Any = 0.0, high: Any = 1.0
) -> Any:
    """Samples from `low` up to `high`."""
    return _scaled(_draw("StatelessRandomUniform", key, shape, dtype), low, high - low)


def normal(
    key: Any, shape: Any = (), dtype: Any = np.float64, *, loc: Any = 0.0, scale: Any = 1.0
) -> Any:
    """Samples with the mean `loc` and the standard deviation `scale`."""
    return _scaled(_draw("StatelessRandomNormal", key, shape, dtype), loc, scale)


def truncated_normal(key: Any, shape: Any = (), dtype: Any = np.float64) -> Any:
    """Standard normal samples, less those that are two or more from zero."""
    return _draw("StatelessTruncatedNormal", key, shape, dtype)


def exponential(key: Any, shape: Any = (), dtype: Any = np.float64, *, scale: Any = 1.0) -> Any:
    """Samples with the mean `scale`."""
    return _scaled(-np.log1p(-uniform(key, shape, dtype)), 0.0, scale)


def bernoulli(key: Any, p: Any = 0.5, shape: Any = None) -> Any:
    """True with probability `p`, whose shape is the default."""
    return uniform(key, np.shape(p) if shape is None else shape) < p


def integers(key: Any, low: Any, high: Any = None, shape: Any = (), dtype: Any = np.int64) -> Any:
    """Integers from `low` to `high - 1`, or without `high` from 0 to `low - 1`."""
    low, high = (_array(bound) for bound in ((0, low) if high is None else (low, high)))
    if not INTEGER.issuperset({low.dtype, high.dtype, as_dtype(dtype)}):
        raise InvalidArgumentError("rp.random.integers takes integer bounds and an integer dtype")
    limits = np.iinfo(dtype)
    if not (is_traced(low) or is_traced(high)) and not limits.min <= low < high <= limits.max + 1:
        raise InvalidArgumentError(f"{low} up to {high} is no range of {limits.dtype}")
    bounds = low.astype(INT64), high.astype(INT64)
    return _run("StatelessRandomUniformInt", _sizes(shape), _checked(key), *bounds).astype(dtype)


def permutation(key: Any, x: Any) -> Any:
    """The rows of `x` in a random order, or for an integer, the numbers below it."""
    if np.ndim(x) == 0:
        return np.argsort(_bits(_checked(key), (operator.index(x),)), kind="stable")
    return np.take(_array(x), permutation(key, len(x)), axis=0)


def categorical(key: Any, logits: Any, shape: Any = None) -> Any:
    """Indices into the last axis of `logits`, which holds log-probabilities up to a constant."""
    logits = _array(logits)
    sizes = logits.shape[:-1] if shape is None else tuple(_sizes(shape).tolist())
    return np.argmax(logits - np.log(exponential(key, (*sizes, logits.shape[-1]))), axis=-1)


def choice(key: Any, a: Any, shape: Any = (), replace: bool = True, p: Any = None) -> Any:
    """Rows of `a`, or numbers below it, each with a probability in proportion to `p`."""
    count = operator.index(a) if np.ndim(a) == 0 else len(a)
    sizes = tuple(_sizes(shape).tolist())
    if p is not None and (p := _array(p)).shape != (count,):
        raise InvalidArgumentError(f"p needs one entry for each of {count} choices, not {p.shape}")
    if p is not None:
        is_valid = (p >= 0).all() & (np.count_nonzero(p) >= (1 if replace else math.prod(sizes)))
        p = _required(p, is_valid, "p has a negative entry, or too few that are above zero")
    if replace and p is None:
        chosen = integers(key, count, shape=sizes)
    elif replace:
        totals = np.cumsum(p)
        chosen = np.searchsorted(totals, uniform(key, sizes) * totals[-1], side="right")
    elif math.prod(sizes) > count:
        raise InvalidArgumentError(f"Cannot choose {sizes} from {count} without replacement")
    else:
        with np.errstate(divide="ignore"):
            arrivals = exponential(key, count) / (1.0 if p is None else p)
        chosen = np.argsort(arrivals, kind="stable")[: math.prod(sizes)].reshape(sizes)
    return chosen if np.ndim(a) == 0 else np.take(_array(a), chosen, axis=0)


_key_of = key  # The parameter `key` hides the function.


def _array(value: Any) -> Any:
    return traced(value) if holds_traced(value) else as_tensor(value)


def _checked(key: Any) -> Any:
    if np.ndim(key) == 0:
        return _key_of(key)
    key = _array(key)
    if key.shape != (2,) or key.dtype != INT64:
        raise InvalidArgumentError(
            f"A key comes from rp.random.key, or is one row of rp.random.split. This is "
            f"{key.dtype}{list(key.shape)}"
        )
    return key


def _required(array: Any, condition: Any, message: str) -> Any:
    return _run("_Require", array, condition, message=message)


def _sizes(shape: Any) -> Any:
    sizes = [operator.index(size) for size in (shape if np.iterable(shape) else [shape])]
    if min(sizes, default=0) < 0:
        raise InvalidArgumentError(f"A shape has no negative sizes: {shape}")
    return np.array(sizes, INT64)


def _bits(key: Any, shape: tuple[int, ...]) -> Any:
    return _run("StatelessRandomUniformFullInt", _sizes(shape), key, dtype=INT64)


def _draw(name: str, key: Any, shape: Any, dtype: Any) -> Any:
    if not isinstance(dtype, type | str | np.dtype) or as_dtype(dtype) not in FLOATING:
        raise InvalidArgumentError(f"These samples need a floating-point dtype, not {dtype!r:.80}")
    return _run(name, _sizes(shape), _checked(key), dtype=as_dtype(dtype))


def _scaled(samples: Any, offset: Any, scale: Any) -> Any:
    if type(offset) is float and type(scale) is float and (offset, scale) == (0, 1):
        return samples
    return (samples * scale + offset).astype(samples.dtype)


def _run(name: str, *inputs: Any, **attrs: Any) -> Any:
    if current_trace() is not None:
        return op(name, *inputs, **attrs)
    bound = Builder(fold=False).add(name, *inputs, **attrs).node.op
    return run_kernel(bound, inputs)[0][()]
