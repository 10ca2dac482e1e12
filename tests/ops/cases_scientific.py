"""The ops that stand on SciPy, the rarer matrix functions, and sampling by rejection."""

import itertools

import numpy as np

from tests.ops.case import Case
from tests.ops.cases_updates import on_variables
from tests.ops.samples import SPECIAL, draw, flags

OF_ONE_NUMBER = [
    *("Dawsn", "Expint", "FresnelSin", "FresnelCos", "Spence"),
    *(f"Bessel{kind}{order}{scaled}" for kind in "IK" for order in "01" for scaled in ("", "e")),
    *(f"Bessel{kind}{order}" for kind in "JY" for order in "01"),
]


def functions(rng):
    for name in OF_ONE_NUMBER:
        for dtype in (np.float32, np.float64):
            yield Case(name, [draw(rng, (9,), dtype, 0.1, 9)])
        yield Case(name, [np.float64(SPECIAL[:4])], gradient=False)
    for dtype in (np.float32, np.float64):
        a, b, x = (draw(rng, shape, dtype, 0.2, 9) for shape in [(4, 1), (4, 5), (4, 5)])
        for name in ("Igamma", "Igammac"):
            yield Case(name, [a, x])
        for name in ("IgammaGradA", "RandomGammaGrad"):
            yield Case(name, [a, x], rtol=1e-4 if dtype == np.float32 else 1e-8)
        for first in (b[::-1], a[0, 0], a):
            yield Case("Betainc", [first, b, x / 9], gradient=(2,))
    edges = np.float64([0, 1, -1, np.nan, 0.5])
    for name in ("Igamma", "Igammac"):
        yield Case(name, [edges[:, None], edges], gradient=False)
    yield Case("Betainc", [np.float64(2), np.float64(3), edges], gradient=False)
    yield Case("Betainc", [edges, np.float64(3), np.float64(0.5)], gradient=False)


def matrices(rng):
    for dtype in (np.float32, np.float64, np.complex128):
        options = {"gradient": False} | ({"atol": 2e-4} if dtype == np.float32 else {"atol": 1e-9})
        for shape, mode, ridge in itertools.product([(2, 6, 3), (3, 5)], flags("fast"), (0, 0.3)):
            inputs = [
                draw(rng, shape, dtype),
                draw(rng, (*shape[:-1], 2), dtype),
                np.float64(ridge),
            ]
            yield Case("MatrixSolveLs", inputs, mode, **options)
        x, rhs = draw(rng, (2, 4, 4), dtype), draw(rng, (2, 4, 2), dtype)
        positive = x + np.eye(4, dtype=dtype) * 6
        for given in (x, x[0, :1, :1], x[:0], x * 0, x[..., :3]):
            yield Case("Lu", [given], **options)
        yield Case("MatrixSquareRoot", [positive], **options)
        yield Case("MatrixLogarithm", [positive.astype(np.complex128)], **options)
        complex_dtype = np.result_type(dtype, np.complex64).type
        triangular = np.triu(x) if dtype != np.complex128 else x  # Then the order is defined.
        yield Case(eigenvalues, [triangular], {"Tout": complex_dtype}, **options)
        yield Case(eigen_residual, [x], {"Tout": complex_dtype}, **options)
        bands = x[:, :3] + np.array([[0], [5], [0]], dtype)
        yield Case("TridiagonalSolve", [bands, rhs], **options)
        yield Case("TridiagonalMatMul", [x[:, :1], x[:, 1:2], x[:, 2:3], rhs])
        for mode in flags("lower", "adjoint"):
            yield Case("BandedTriangularSolve", [x[0, :3] + 4, rhs], mode, **options)
    yield Case("MatrixSolveLs", [np.ones((3, 2)), np.ones((3, 1)), np.float64(0)], {"fast": False})
    yield Case("MatrixSolveLs", [np.zeros((3, 2)), np.ones((3, 1)), np.float64(0)])
    yield Case("TridiagonalSolve", [x, rhs])
    yield Case("TridiagonalSolve", [np.zeros((3, 4)), np.ones((4, 1))])


def eigenvalues(ops, x, **attrs):
    return ops.Eig(x, compute_v=False, **attrs)[0]


def eigen_residual(ops, x, Tout):
    values, vectors = ops.Eig(x, Tout=Tout)
    mapped = ops.BatchMatMulV2(ops.Cast(x, DstT=Tout), vectors)
    scaled = ops.Mul(vectors, ops.ExpandDims(values, -2))
    return ops.Sub(mapped, scaled), ops.EuclideanNorm(vectors, -2)


def sampling(rng):
    seed, shape = np.int64([3, -8]), np.int32([5, 2, 3])
    keyed = [np.uint64([77]), np.uint64([5, 9]), np.int32(1)]
    for number, dtype in enumerate((np.float32, np.float64)):
        alpha = np.array([[0.3, 1, 1.01], [2.5, 40, 0.9]], dtype)
        rates = np.array([[0, 0.4, 9.5], [10, 37.5, 900]], dtype)
        seeds = {"seed": 100 + number, "seed2": 4}
        yield Case("RandomGamma", [shape[:1], alpha], seeds, gradient=False)
        yield Case("StatelessRandomGammaV2", [shape, seed, alpha], gradient=False)
        yield Case("StatelessRandomGammaV3", [shape, *keyed, alpha], gradient=False)
        yield Case("RandomPoissonV2", [shape[:1], rates], seeds)
        yield Case("StatelessRandomPoisson", [shape, seed, rates], {"dtype": np.int32})
    yield Case(
        "StatelessRandomPoisson", [shape, seed, np.int32([2, 20, 200])], {"dtype": np.float32}
    )
    yield Case("StatelessRandomGammaV2", [shape[:2], seed, alpha], gradient=False)
    yield Case("RandomPoisson", [shape[:1], np.float32([0])], expected=np.zeros((5, 1), np.float32))
    yield Case("RandomGamma", [np.int32([0]), alpha], gradient=False)
    for state in ([5, 6, 7], [-3, 0, 9], [1, 2]):
        yield on_variables("RngReadAndSkip", [np.int64(state), np.int32(1), np.uint64(3)])


def cases(rng):
    for family in (functions, matrices, sampling):
        yield from family(rng)
