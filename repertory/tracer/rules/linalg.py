"""`np.linalg`."""

from __future__ import annotations

import math
import operator
from typing import Any

from repertory.tracer.array import TracedArray, cast, op, traced
from repertory.tracer.rules.delegated import delegate
from repertory.tracer.rules.statistics import squared_magnitude
from repertory.tracer.rules.table import Like, axes_of, inexact, np, require, rule, unsupported
from repertory.tracer.trace import active_trace

_RESULTS = np.linalg._linalg  # The named tuples have no public name.


def _matrices(a: Like) -> TracedArray:
    x = inexact(a)
    if x.dtype == np.float16:
        raise TypeError("array type float16 is unsupported in linalg")
    if x.ndim < 2:
        raise np.linalg.LinAlgError(f"{x.ndim}-dimensional array given, where matrices are needed")
    return x


def _adjoint(x: Like) -> Any:
    return x.conj().mT


@rule("linalg.inv")
def inv(a: Like) -> Any:
    return op("MatrixInverse", _matrices(a))


@rule("linalg.solve")
def solve(a: Like, b: Like) -> Any:
    matrix, right = _matrices(a), inexact(b)
    is_vector = right.ndim == 1
    right = _matrices(right[:, None] if is_vector else right)
    dtype = np.result_type(matrix, right)
    solution = op("_MatrixSolve", cast(matrix, dtype), cast(right, dtype))
    return solution[..., 0] if is_vector else solution


@rule("linalg.cholesky")
def cholesky(a: Like, /, *, upper: bool = False) -> Any:
    x = _matrices(a)
    return op("_Cholesky", x.mT).mT if upper else op("_Cholesky", x)


@rule("linalg.det")
def det(a: Like) -> Any:
    return op("MatrixDeterminant", _matrices(a))


@rule("linalg.slogdet")
def slogdet(a: Like) -> Any:
    sign, logarithm = op("LogMatrixDeterminant", _matrices(a))
    return _RESULTS.SlogdetResult(sign, logarithm.real)


def _reads_lower(uplo: str) -> bool:
    if uplo.upper() not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    return uplo.upper() == "L"


@rule("linalg.eigh")
def eigh(a: Like, UPLO: str = "L") -> Any:
    if not _reads_lower(UPLO):  # The vectors' signs would be different.
        return delegate("linalg.eigh", a, UPLO)
    values, vectors = op("_Eigh", _matrices(a))
    return _RESULTS.EighResult(values.real, vectors)


@rule("linalg.eigvalsh")
def eigvalsh(a: Like, UPLO: str = "L") -> Any:
    x = _matrices(a)
    return op("_Eigh", x if _reads_lower(UPLO) else x.mT, compute_v=False)[0].real


@rule("linalg.eig")
def eig(a: Like) -> Any:
    values, vectors = delegate("linalg.eig", a)
    if _keeps_complex(a):
        return _RESULTS.EigResult(values, vectors)
    return _RESULTS.EigResult(_if_real(values, values), _if_real(vectors, values))


@rule("linalg.eigvals")
def eigvals(a: Like) -> Any:
    values = delegate("linalg.eigvals", a)
    return values if _keeps_complex(a) else _if_real(values, values)


def _keeps_complex(a: Like) -> bool:
    return bool(np.iscomplexobj(np.linalg.eigvals(np.eye(1, dtype=traced(a).dtype))))


def _if_real(result: TracedArray, eigenvalues: TracedArray) -> TracedArray:
    return require(
        result.real,
        eigenvalues.imag == 0,
        "this real matrix has complex eigenvalues, and a traced result has one dtype. Give "
        "np.linalg.eig or eigvals a.astype(complex)",
    )


@rule("linalg.qr")
def qr(a: Like, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        raise unsupported(f"np.linalg.qr in mode {mode!r}")
    q, r = op("Qr", _matrices(a), full_matrices=mode == "complete")
    return r if mode == "r" else _RESULTS.QRResult(q, r)


@rule("linalg.svd")
def svd(
    a: Like, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    if hermitian:
        return delegate("linalg.svd", a, full_matrices, compute_uv, hermitian)
    s, u, v = op(
        "Svd", _matrices(a), compute_uv=bool(compute_uv), full_matrices=bool(full_matrices)
    )
    return _RESULTS.SVDResult(u, s.real, _adjoint(v)) if compute_uv else s.real


@rule("linalg.svdvals")
def svdvals(x: Like, /) -> Any:
    return svd(x, compute_uv=False)


@rule("linalg.pinv")
def pinv(a: Like, rcond: Like = None, hermitian: bool = False, **options: Any) -> Any:
    x = _matrices(a)
    if hermitian or options or not x.size:
        return delegate("linalg.pinv", x, rcond, hermitian, **options)
    u, s, vh = svd(x, full_matrices=False)
    is_kept = s > traced(1e-15 if rcond is None else rcond)[..., None] * s[..., :1]
    inverses = np.where(is_kept, 1 / np.where(is_kept, s, 1), 0)
    return _adjoint(vh) @ (inverses[..., None] * _adjoint(u))


@rule("linalg.lstsq")
def lstsq(a: Like, b: Like, rcond: Like = None) -> Any:
    """The solution has a gradient, by way of the pseudo-inverse."""
    solution, *others = delegate("linalg.lstsq", traced(a), traced(b), rcond)
    if active_trace().is_differentiated and rcond is None:
        matrix = cast(a, solution.dtype)
        solution = pinv(matrix, np.finfo(float).eps * max(matrix.shape)) @ cast(b, matrix.dtype)
    return solution, *others


@rule("polyfit")
def polyfit(x: Like, y: Like, deg: int, *args: Any, **options: Any) -> Any:
    fitted = delegate("polyfit", traced(x), traced(y), deg, *args, **options)
    if args or options or not active_trace().is_differentiated:
        return fitted
    powers = np.vander(cast(x, fitted.dtype), deg + 1)
    scale = norm(powers, axis=0)
    return (lstsq(powers / scale, y)[0].T / scale).T


@rule("linalg.matrix_power", keeps_aliases=True)
def matrix_power(a: Like, n: int) -> Any:
    x, n = traced(a), operator.index(n)
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise np.linalg.LinAlgError("Last 2 dimensions of the array must be square")
    if n == 0:
        return np.broadcast_to(traced(np.eye(x.shape[-1], dtype=x.dtype)), x.shape).copy()
    x = np.linalg.inv(x) if n < 0 else x
    result = x
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ x if bit == "1" else result @ result
    return result


def _vector_norm(x: TracedArray, order: Any, axes: tuple[int, ...], keepdims: bool) -> Any:
    if order is None or order == 2:
        return np.sqrt(np.sum(squared_magnitude(x), axes, keepdims=keepdims))
    if isinstance(order, str):
        raise ValueError(f"Invalid norm order '{order}' for vectors")
    sizes = np.abs(x)
    if order == math.inf:
        return np.max(sizes, axes, keepdims=keepdims, initial=0)
    if order == -math.inf:
        return np.min(sizes, axes, keepdims=keepdims)
    if order in (0, 1):
        return np.sum(sizes if order == 1 else sizes != 0, axes, sizes.dtype, keepdims=keepdims)
    order = cast(order, sizes.dtype)
    return np.sum(sizes**order, axes, keepdims=keepdims) ** (1 / order)


def _matrix_norm(x: TracedArray, order: Any, axes: tuple[int, ...], keepdims: bool) -> Any:
    if order in (None, "fro", "f"):
        return _vector_norm(x, None, axes, keepdims)
    x = np.moveaxis(x, axes, (-2, -1))
    if order in (2, -2, "nuc"):
        sizes = svdvals(x)
    elif order in (1, -1, math.inf, -math.inf):
        sizes = np.sum(np.abs(x), -2 if order in (1, -1) else -1)
    else:
        raise ValueError("Invalid norm order for matrices.")
    result = (
        sizes.sum(-1)
        if order == "nuc"
        else sizes.max(-1, initial=0)
        if order > 0
        else sizes.min(-1)
    )
    return np.expand_dims(result, axes) if keepdims else result


@rule("linalg.norm")
def norm(x: Like, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = inexact(x)
    axes = axes_of(axis, x.ndim)
    if len(axes) == 1 or (axis is None and ord is None):
        return _vector_norm(x, ord, axes, keepdims)
    if len(axes) != 2:
        raise ValueError("Improper number of dimensions to norm.")
    return _matrix_norm(x, ord, axes, keepdims)


@rule("linalg.vector_norm")
def vector_norm(x: Like, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    return _vector_norm(inexact(x), ord, axes_of(axis, x.ndim), keepdims)


@rule("linalg.matrix_norm")
def matrix_norm(x: Like, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return norm(x, ord, (-2, -1), keepdims)
