"""Moments, and the reductions that skip NaNs."""

from __future__ import annotations

from typing import Any

from repertory.tracer.array import TracedArray, cast, traced
from repertory.tracer.rules.table import (
    Like,
    axes_of,
    count_of,
    inexact,
    np,
    require,
    rule,
    spread_over,
)
from repertory.tracer.trace import active_trace


def squared_magnitude(x: Like) -> Any:
    return np.square(x.real) + np.square(x.imag) if x.dtype.kind == "c" else np.square(x)


def _spread(names: str, *, skips_nans: bool, is_root: bool) -> None:
    @rule(names)
    def spread(
        a: Like,
        axis: Any = None,
        dtype: Any = None,
        out: Like = None,
        ddof: Like = 0,
        keepdims: Any = False,
        *,
        where: Like = True,
        mean: Like = None,
        correction: Like = None,
    ) -> Any:
        x = inexact(a) if dtype is None else cast(a, dtype)
        if skips_nans:
            where = ~np.isnan(x) & where
            x = np.where(where, x, 0) if active_trace().is_differentiated else x
        mean = np.mean(x, axis, keepdims=True, where=where) if mean is None else mean
        total = np.sum(squared_magnitude(x - mean), axis, keepdims=keepdims, where=where)
        if where is True:
            count = count_of(x, axis)
        else:
            count = np.sum(spread_over(where, x), axis, keepdims=keepdims)
        freedom = np.maximum(count - (ddof if correction is None else correction), 0)
        if skips_nans and traced(a).dtype.kind in "fc":
            freedom = np.where(freedom > 0, freedom, np.nan)
        wide = np.promote_types(total.dtype, np.float32)  # A count may be too large for a half.
        variance = cast(cast(total, wide) / cast(freedom, wide), total.dtype)
        return np.sqrt(variance) if is_root else variance


_spread("var", skips_nans=False, is_root=False)
_spread("std", skips_nans=False, is_root=True)
_spread("nanvar", skips_nans=True, is_root=False)
_spread("nanstd", skips_nans=True, is_root=True)


@rule("average")
def average(
    a: Like,
    axis: Any = None,
    weights: Like = None,
    returned: bool = False,
    *,
    keepdims: Any = False,
) -> Any:
    x = traced(a)
    if weights is None:
        result = np.mean(x, axis, keepdims=keepdims)
        total = cast(count_of(x, axis), result.dtype)
    else:
        weights = _aligned(traced(weights), x, axis)
        dtype = np.result_type(x, weights, *[np.float64] * (x.dtype.kind in "biu"))
        total = np.sum(weights, axis, dtype, keepdims=keepdims)
        total = require(total, total != 0, "Weights sum to zero, can't be normalized")
        result = np.sum(cast(x, dtype) * weights, axis, keepdims=keepdims) / total
    if not returned:
        return result
    return result, np.broadcast_to(total, result.shape) if result.ndim else total


def _aligned(weights: TracedArray, x: TracedArray, axis: Any) -> Any:
    if weights.sizes == x.sizes:
        fits = weights.is_static or count_of(weights, None) == count_of(x, None)
        return weights if fits is True else require(weights, fits, "a and weights differ in shape")
    if axis is None:
        raise TypeError("Axis must be specified when shapes of a and weights differ.")
    axes = axes_of(axis, x.ndim)
    if weights.sizes != tuple(x.sizes[i] for i in axes) and weights.shape != tuple(
        x.shape[i] for i in axes
    ):
        raise ValueError("Shape of weights must be consistent with shape of a along the axis.")
    key = tuple(slice(None) if i in axes else None for i in range(x.ndim))
    return weights.transpose(np.argsort(axes))[key]


@rule("cov")
def cov(
    m: Like,
    y: Like = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Like = None,
    aweights: Like = None,
    *,
    dtype: Any = None,
) -> Any:
    given = [traced(part) for part in ([m] if y is None else [m, y])]
    if any(part.ndim > 2 for part in given):
        raise ValueError("np.cov takes arrays of at most 2 dimensions")
    dtype = np.result_type(*given, np.float64) if dtype is None else dtype
    turned = [not rowvar and part.ndim == 2 for part in given]
    turned[1:] = [turn and len(given[1]) != 1 for turn in turned[1:]]
    rows = [np.atleast_2d(p.T if turn else p) for p, turn in zip(given, turned, strict=True)]
    x = cast(np.concatenate(rows), dtype)
    ddof = int(not bias) if ddof is None else ddof
    factors = [cast(w, np.float64) for w in (fweights, aweights) if w is not None]
    if not factors:
        weighted = centred = x - x.mean(1, keepdims=True)
        freedom = cast(np.maximum(count_of(x, 1) - ddof, 0), np.finfo(x.dtype).dtype)
    else:
        weights = factors[0] * factors[1] if len(factors) == 2 else factors[0]
        weights = require(weights, np.min(np.stack(factors)) >= 0, "weights cannot be negative")
        centred = x - np.average(x, 1, weights, keepdims=True)
        weighted, total = centred * weights, weights.sum()
        lost = ddof if aweights is None else ddof * np.sum(weights * factors[-1]) / total
        freedom = np.maximum(total - lost, 0)
    return np.squeeze(cast(centred @ weighted.T.conj() / freedom, weighted.dtype))


@rule("corrcoef")
def corrcoef(x: Like, y: Like = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    moments = cov(x, y, rowvar, dtype=dtype)
    if not moments.ndim:
        return moments / moments
    deviations = np.sqrt(np.diagonal(moments).real)
    ratios = moments / deviations[:, None] / deviations
    return ratios if ratios.dtype.kind == "c" else np.clip(ratios, -1, 1)


def _without_nans(a: Like, filler: float) -> Any:
    x = traced(a)
    return np.where(np.isnan(x), filler, x) if x.dtype.kind in "fc" else x


def _with_nans_as(name: str, filler: int) -> None:
    @rule(f"nan{name}", keeps_aliases=True)
    def total(a: Like, *args: Any, **kwargs: Any) -> Any:
        return getattr(np, name)(_without_nans(a, filler), *args, **kwargs)


_with_nans_as("sum", 0)
_with_nans_as("cumsum", 0)
_with_nans_as("prod", 1)
_with_nans_as("cumprod", 1)


@rule("nanmean")
def nanmean(
    a: Like,
    axis: Any = None,
    dtype: Any = None,
    out: Like = None,
    keepdims: Any = False,
    *,
    where: Like = True,
) -> Any:
    return np.mean(a, axis, dtype, keepdims=keepdims, where=~np.isnan(a) & where)


def _extreme_without_nans(name: str, filler: float) -> None:
    @rule(f"nan{name}")
    def extreme(a: Like, axis: Any = None, out: Like = None, keepdims: Any = False) -> Any:
        result = getattr(np, name)(_without_nans(a, filler), axis, keepdims=keepdims)
        if result.dtype.kind != "f":
            return result
        return np.where(np.isnan(a).all(axis, keepdims=keepdims), np.nan, result)[()]

    @rule(f"nanarg{name}")
    def position(a: Like, axis: Any = None, out: Like = None, *, keepdims: Any = False) -> Any:
        result = getattr(np, f"arg{name}")(_without_nans(a, filler), axis, keepdims=keepdims)
        return require(result, ~np.isnan(a).all(axis), "All-NaN slice encountered")


_extreme_without_nans("max", -np.inf)
_extreme_without_nans("min", np.inf)
