import tracemalloc

import numpy as np
import pytest

from repertory.errors import InvalidArgumentError
from repertory.graph.tensors import as_tensor


def test_strings_keep_every_byte():
    assert as_tensor([["é", b"\xff\0"]]).tolist() == [["é".encode(), b"\xff\0"]]
    assert as_tensor(np.str_("a")).item() == b"a"


def test_one_long_string_does_not_widen_the_rest():
    strings = ["x" * 100_000, *["y"] * 1000]
    tracemalloc.start()
    try:
        as_tensor(strings)
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("value", [["a", 1], [1, "a"], [["a"], ["b", "c"]]])
def test_mixed_and_ragged_lists_are_refused(value):
    with pytest.raises(InvalidArgumentError):
        as_tensor(value)
