"""A key gives the same samples, to the bit, before and after its function is compiled."""

import numpy as np
import pytest

from repertory.errors import InvalidArgumentError
from repertory.graph.value import ops
from tests.native.compiling import check, on_each_cpu, run

KEY = np.array([2**63 + 5], np.uint64)
COUNTER = np.array([2**64 - 9, 7], np.uint64)  # Its low half overflows.


@on_each_cpu
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_floats(dtype, cpu):
    def function(seed, key, counter):
        return (
            ops.StatelessRandomNormal([100_003], seed, dtype=np.dtype(dtype)),
            ops.StatelessRandomUniformV2([7, 10], key, counter, 1, dtype=np.dtype(dtype)),
        )

    check(function, np.array([-3, 4], np.int32), KEY, COUNTER, cpu=cpu)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integers(dtype):
    def function(seed, low, high):
        return (
            ops.StatelessRandomUniformFullInt([5], seed, dtype=np.dtype(dtype)),
            ops.StatelessRandomUniformInt([99], seed, low, high),
        )

    seed, (low, high) = np.array([1, -2]), np.array([-5, np.iinfo(dtype).max], dtype)
    graph = check(function, seed, low, high)
    with pytest.raises(InvalidArgumentError, match="minval < maxval"):
        run(graph, seed, high, low)
