import itertools

import numpy as np

from tests.ops.case import REFUSED, Case
from tests.ops.samples import COMPLEXES, FLOATS, draw, flags

LAPACK = (np.float64, np.float32, *COMPLEXES)
EQUATIONS = [
    ("ij,jk->ik", (2, 3), (3, 4)),
    ("ji,kj->ki", (3, 2), (4, 3)),
    ("abc,cde->abde", (2, 3, 4), (4, 2, 3)),
    ("aecd,abcd->acbe", (2, 3, 2, 4), (2, 5, 2, 4)),
    ("...ij,...jk->...ik", (2, 1, 2, 3), (4, 3, 2)),
    ("i...j,j...->...i", (2, 3, 1, 4), (4, 5)),
    ("...i,ij->...j", (2, 3, 4), (4, 2)),
    ("...i,...i->...", (3,), (3,)),
    ("i,j->ij", (2,), (3,)),
    ("ab,bc->", (2, 3), (3, 4)),
    ("ab,cd->ca", (2, 3), (4, 2)),
    (",a->a", (), (3,)),
    ("iij,jkk->ik", (2, 2, 3), (3, 4, 4)),
    ("ij,jk->ik", (2, 0), (0, 3)),
    ("ij->ji", (2, 3)),
    ("ii->", (3, 3)),
    ("iji->ij", (3, 2, 3)),
    ("ij->iji", (2, 3)),
    ("...ii->...i", (2, 3, 3)),
    ("a...b->...", (2, 3, 4)),
    ("ij,jk->ik", (2, 3), (1, 4)),
    ("ij,jk->ik", (2, 3, 1), (3, 4)),
    ("...i->i", (2, 3)),
    ("...i,...i->...", (2, 3), (4, 3)),
    ("ij,jk", (2, 3), (3, 4)),
]


def cases(rng):
    yield from products(rng)
    yield from einsums(rng)
    yield from systems(rng)
    yield from factors(rng)


def flipped(shape, flag):
    return (*shape[:-2], *shape[:-3:-1]) if flag else shape


def transposed_batches(ops, a, b):
    return ops.BatchMatMulV2(ops.Transpose(a, [0, 2, 1]), ops.Transpose(b, [0, 2, 1]), adj_y=True)


def transposed_matrices(ops, a, b):
    return ops.MatMul(ops.Transpose(a, [1, 0]), ops.Transpose(b, [1, 0]), transpose_a=True)


def products(rng):
    dtypes = itertools.cycle((*FLOATS, *COMPLEXES, np.int32, np.int64))
    for a, b in [((2, 3), (3, 4)), ((1, 5), (5, 1)), ((2, 0), (0, 3)), ((2, 3), (2, 3))]:
        for attrs, dtype in zip(flags("transpose_a", "transpose_b"), dtypes, strict=False):
            shapes = map(flipped, (a, b), attrs.values())
            yield Case("MatMul", [draw(rng, shape, dtype) for shape in shapes], attrs)
    for a, b in [((3,), (3, 2)), ((2, 2, 3), (3, 2))]:
        yield Case("MatMul", [draw(rng, a), draw(rng, b)])
    for name, (a, b) in itertools.product(
        ("BatchMatMul", "BatchMatMulV2"),
        [
            ((2, 2, 3), (2, 3, 4)),
            ((2, 3), (3, 4)),
            ((2, 5, 2, 3), (3, 4)),
            ((2, 1, 2, 3), (3, 3, 2)),
            ((0, 2, 3), (3, 4)),
            ((2, 2, 3), (3, 3, 4)),
        ],
    ):
        if name == "BatchMatMul" and a[:-2] != b[:-2]:
            yield Case(name, [draw(rng, a), draw(rng, b)], expected=REFUSED)
            continue
        for attrs, dtype in zip(flags("adj_x", "adj_y"), dtypes, strict=False):
            shapes = map(flipped, (a, b), attrs.values())
            yield Case(name, [draw(rng, shape, dtype) for shape in shapes], attrs)
    yield Case("BatchMatMulV2", [draw(rng, (3,)), draw(rng, (3, 2))])
    for source, target in ((np.int8, np.int32), (np.float32, np.float32)):
        operands = [draw(rng, (2, 2, 3), source, -9, 9), draw(rng, (3, 2), source, -9, 9)]
        yield Case("BatchMatMulV3", operands, {"Tout": target})
    for dtype in (np.float32, np.complex64):
        yield Case(transposed_batches, [draw(rng, (2, 3, 4), dtype), draw(rng, (2, 3, 5), dtype)])
        yield Case(transposed_matrices, [draw(rng, (2, 3), dtype), draw(rng, (4, 3), dtype)])
    for a, b in [((3,), (3,)), ((2, 3), (2, 3)), ((2, 2), (2, 2)), ((2, 3), (3,))]:
        yield Case("Cross", [draw(rng, a), draw(rng, b)])


def einsums(rng):
    for equation in ("ij->k", "i..j->i", "ij,j->i"):
        yield Case("Einsum", [[np.ones((2, 3))]], {"equation": equation}, expected=REFUSED)
    dtypes = itertools.cycle((np.float32, np.complex128, np.float64, np.int32))
    for equation, *shapes in EQUATIONS:
        for dtype in (np.float64, next(dtypes)):
            yield Case("Einsum", [[draw(rng, s, dtype) for s in shapes]], {"equation": equation})
    for equation, *shapes in [
        ("ab,cd,bc,d->a", (2, 3), (4, 2), (3, 4), (2,)),
        ("...a,...a,a->", (2, 3), (4, 1, 3), (3,)),
        ("a...->a", (2, 3, 4)),
    ]:
        for dtype in (np.float64, np.bool_):
            operands = [draw(rng, shape, dtype) for shape in shapes]
            whole = np.einsum(equation + "..." * ("..." in equation), *operands)
            summed = whole.sum(tuple(range(len(equation.partition("->")[2]), whole.ndim)), dtype)
            yield Case("_Einsum", [operands], {"equation": equation}, expected=summed)


def invertible(rng, shape, dtype):
    return (draw(rng, shape, dtype, -1, 1) + 1.5 * shape[-1] * np.eye(shape[-1])).astype(dtype)


def systems(rng):
    singular = np.float64([[1, 2], [2, 4]])
    for dtype, shape in zip(
        LAPACK * 2, [(3, 3), (2, 4, 4), (1, 1), (2, 3, 3), (0, 2, 2), (0, 0)], strict=False
    ):
        matrix, rhs = invertible(rng, shape, dtype), draw(rng, (*shape[:-1], 2), dtype)
        yield Case("MatrixDeterminant", [matrix / 3])
        yield Case("LogMatrixDeterminant", [-matrix])
        for attrs in flags("adjoint"):
            yield Case("MatrixInverse", [matrix], attrs)
            yield Case("MatrixSolve", [matrix, rhs], attrs)
        for attrs in flags("adjoint", "lower"):
            yield Case("MatrixTriangularSolve", [matrix, rhs], attrs)
    for name in ("MatrixInverse", "MatrixDeterminant", "LogMatrixDeterminant"):
        for x in (singular, np.ones((2, 3)), np.ones(2)):
            yield Case(name, [x], gradient=False)
    stack, rhs = invertible(rng, (2, 1, 3, 3), np.float64), draw(rng, (4, 3, 2), np.float64)
    for name in ("MatrixSolve", "MatrixTriangularSolve"):
        yield Case(name, [stack, rhs])
        yield Case(name, [np.eye(2), np.ones((3, 1))])
        yield Case(name, [np.float64([[1, 0], [1, 0]]), np.float64([[1], [2]])])
    yield Case("_MatrixSolve", [stack, rhs], expected=np.linalg.solve(stack, rhs))
    large = [invertible(rng, (2, 101, 101), np.float64), draw(rng, (101, 2), np.float64)]
    yield Case("MatrixTriangularSolve", large)


def gram(ops, x):
    return ops.BatchMatMulV2(x, x, adj_y=True)


def cholesky(ops, x):
    return ops.Cholesky(gram(ops, x))


def squared(ops, x):
    """The sign or phase of a factor's vectors is arbitrary, and this is free of it."""
    return ops.Mul(x, ops.Conj(x)) if "complex" in str(x.dtype) else ops.Mul(x, x)


def eigenpairs(ops, x):
    values, vectors = ops.SelfAdjointEigV2(gram(ops, x))
    return values, squared(ops, vectors), ops.SelfAdjointEigV2(gram(ops, x), compute_v=False)[0]


def qr(ops, x, **attrs):
    q, r = ops.Qr(x, **attrs)
    return squared(ops, q), squared(ops, r), ops.BatchMatMulV2(q, r)


def svd(ops, x, **attrs):
    s, u, v = ops.Svd(x, **attrs)
    nearest_unitary = ops.BatchMatMulV2(u, v, adj_y=True)
    return s, squared(ops, u), squared(ops, v), nearest_unitary, ops.Svd(x, compute_uv=False)[0]


def full_factors(ops, x):
    (q, r), (_, u, v) = ops.Qr(x, full_matrices=True), ops.Svd(x, full_matrices=True)
    return gram(ops, q), squared(ops, r), gram(ops, u), gram(ops, v)


def factors(rng):
    for dtype, shape in zip(LAPACK, [(3, 3), (2, 3, 3), (2, 2), (2, 3, 3)], strict=True):
        loose = {"rtol": 2e-4, "atol": 2e-4} if dtype in (np.float32, np.complex64) else {}
        yield Case(cholesky, [invertible(rng, shape, dtype)])
        yield Case(eigenpairs, [draw(rng, shape, dtype)], **loose)
        for function in (qr, svd):
            yield Case(function, [draw(rng, shape, dtype)], {"full_matrices": True}, **loose)
            yield Case(function, [draw(rng, (2, 4, 3), dtype)], **loose)
            yield Case(function, [draw(rng, (2, 4), dtype)], **loose)
    for shape in ((4, 2), (2, 2, 4)):
        yield Case(full_factors, [draw(rng, shape, np.float64)], gradient=False)
    lopsided = invertible(rng, (2, 3, 3), np.float64)
    indefinite = np.float64([[[1, 2], [2, 1]], [[4, 0], [2, 2]]])
    for x in (lopsided, np.ones((2, 3)), np.ones((0, 0))):
        yield Case("Cholesky", [x], gradient=False)
    # Above the diagonal of a matrix that fails, TensorFlow leaves memory unset.
    factors = np.float64([[[np.nan, 0], [np.nan, np.nan]], [[2, 0], [1, 1]]])
    yield Case("Cholesky", [indefinite], expected=factors, gradient=False)
    yield Case("_Cholesky", [lopsided], expected=np.linalg.cholesky(lopsided))
    yield Case("_Cholesky", [indefinite], expected=REFUSED)
    yield Case("_Eigh", [lopsided], expected=list(np.linalg.eigh(lopsided)))
    for name in ("SelfAdjointEigV2", "Qr", "Svd"):
        yield Case(name, [np.ones(3)])
        yield Case(name, [np.ones((0, 2, 2))])
