"""Holds traced code to what the same code does on plain arrays."""

import contextlib
import copy
import re
import warnings

import numpy as np
import pytest

import repertory as rp
from repertory.graph import trees

_TOLERANCES = {2: 2e-2, 4: 2e-4, 8: 1e-9}


def assert_same(actual, expected):
    got, structure = trees.flatten(actual)
    wanted, wanted_structure = trees.flatten(expected)
    assert structure == wanted_structure
    for a, b in zip(got, wanted, strict=True):
        if b is None or type(b) is str:
            assert a == b
            continue
        b = np.asarray(b)
        assert type(a) is np.ndarray and a.flags.writeable
        assert (a.dtype, a.shape) == (b.dtype.newbyteorder("="), b.shape)
        if a.dtype.kind in "fc":
            tolerance = _TOLERANCES[a.real.itemsize]
            np.testing.assert_allclose(a, b, tolerance, tolerance)
        else:
            np.testing.assert_array_equal(a, b)


def plainly(function, *args, **kwargs):
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        return function(*copy.deepcopy(args), **kwargs)


def check(run, function, *args, compiled=False, **kwargs):
    expected, traced = plainly(function, *args, **kwargs), rp.function(function)
    assert_same(run(traced, *args, **kwargs), expected)
    if compiled:
        with rp.run_options(compile_first=True):
            assert_same(run(traced, *args, **kwargs), expected)


@contextlib.contextmanager
def refused(*phrases, line=""):
    """The error has to say all of these, and quote that line."""
    with pytest.raises(rp.errors.Error) as caught:
        yield
    assert line in str(caught.value)
    message = re.sub(r"(\.py:\d+).*", r"\1", str(caught.value))  # The line may hold the phrase.
    for phrase in phrases:
        assert phrase in message
