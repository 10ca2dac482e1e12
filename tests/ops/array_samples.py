"""Arrays for the ops that move data around, whatever its dtype."""

import math

import numpy as np

from repertory.graph.tensors import string_array
from tests.ops.samples import draw

MOVABLE = (np.float32, np.float64, np.int64, np.bool_, np.complex64, object)


def filled(rng, shape, dtype=np.float32):
    if dtype is not object:
        return draw(rng, shape, dtype)
    words = (b"w%d\0" % number for number in rng.integers(0, 9, math.prod(shape)))
    return string_array(words).reshape(shape)


def any_shape(rng, rank=None, least=1):
    rank = rng.integers(0, 4) if rank is None else rank
    return tuple(rng.integers(least, 5, rank).tolist())


def i32(values):
    return np.array(values, np.int32)


def i64(values):
    return np.array(values, np.int64)
