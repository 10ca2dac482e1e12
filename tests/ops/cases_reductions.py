import itertools

import numpy as np

from tests.ops.case import Case
from tests.ops.samples import FLOATS, draw, flags

AXES = [0, -1, [1], [0, 2], [2, -3, 1], []]
REAL = (*FLOATS, np.int8, np.int32, np.int64)


def cases(rng):
    yield from reductions(rng)
    yield from positions(rng)


def reductions(rng):
    for names, dtypes in [
        ("Sum Mean Prod", (*REAL, np.complex64)),
        ("Max Min", REAL),
        ("All Any", (np.bool_,)),
        ("EuclideanNorm", (np.float32, np.float64, np.complex128)),
    ]:
        for name in names.split():
            kinds = itertools.cycle(dtypes)
            for axes, attrs in itertools.product(AXES[:-1], flags("keep_dims")):
                yield Case(name, [draw(rng, (2, 3, 4), next(kinds)), np.int32(axes)], attrs)
            if name != "EuclideanNorm":
                yield Case(name, [draw(rng, (2, 3), dtypes[0]), np.int64([])])
                yield Case(name, [draw(rng, (), dtypes[0]), np.int64([])])
            for dtype, axis in itertools.product(dtypes[1::3] or dtypes, (0, 1)):
                yield Case(name, [np.zeros((0, 2), dtype), np.int64(axis)])
            for shape, axes in [((2, 3), 2), ((2, 3), -3), ((2, 3), [1, -1]), ((), 0)]:
                yield Case(name, [draw(rng, shape, dtypes[0]), np.int32(axes)])
    for name, dtype in [("Sum", np.float64), ("Mean", np.float32), ("Max", np.int8), ("Any", bool)]:
        for shape, axes in [
            ((3000, 3), 1),
            ((3001, 3), 0),
            ((2, 41, 43, 5), [1, 2]),
            ((99, 2, 99), [0, 2]),
        ]:
            yield Case(name, [draw(rng, shape, dtype), np.int32(axes)], gradient=False)
    unusual = np.float32([[1, np.nan, 2], [np.inf, 0, -np.inf], [3, 3, 1]])
    for name in ("Sum", "Mean", "Prod", "Max", "Min"):
        yield Case(name, [unusual, np.int32(1)])
    with_zeros = np.float64([[2, 0, 3], [0, 0, 5], [1, 4, 2]])
    for axis in (0, 1):
        yield Case("Prod", [with_zeros, np.int32(axis)])
    yield Case("Mean", [np.int8([[127, 127, 126], [-7, 0, 0]]), np.int32(1)])
    ones = np.ones((5000, 2), np.float16)
    yield Case("Sum", [ones, np.int32(0)], expected=np.float16([5000, 5000]))
    yield Case("Mean", [ones * 100, np.int32(0)], expected=np.float16([100, 100]))
    for shape, dtype in zip([(), (2, 3), (0,), (4,)], (*FLOATS, np.float32), strict=True):
        yield Case("L2Loss", [draw(rng, shape, dtype)])


def positions(rng):
    with_nan = np.float32([[1, np.nan, 2], [np.nan, 3, -1], [np.nan] * 3, [np.inf, 0, -np.inf]])
    for name in ("ArgMax", "ArgMin"):
        for dtype, axis in zip((*REAL, np.bool_), itertools.cycle((0, 1, -1))):
            yield Case(name, [draw(rng, (3, 4, 5), dtype, -0.5, 0.5), np.int32(axis)])
        yield Case(name, [draw(rng, (5,)), np.int64(0)], {"output_type": np.int32})
        yield Case(name, [with_nan, np.int32(1)])
        for shape, axis in [((0, 2), 0), ((0, 2), 1), ((2,), 1), ((), 0)]:
            yield Case(name, [draw(rng, shape), np.int32(axis)])
    yield Case("_ArgMax", [with_nan, np.int32(1)], expected=with_nan.argmax(1))
    yield Case("_ArgMin", [with_nan, np.int32(0)], expected=with_nan.argmin(0))
