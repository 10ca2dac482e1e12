"""`np.fft`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from repertory.tracer.array import cast, op, traced
from repertory.tracer.rules.table import Like, axes_of, inexact, integers, np, rule, vector

_MAX_RANK = 3
_OPPOSITE_NORMS = {None: "forward", "backward": "forward", "ortho": "ortho", "forward": "backward"}


def _transform(name: str, a: Like, n: Any, axis: int, norm: Any) -> Any:
    return _transform_together(name, a, [n], [axis], norm)


def _transform_together(name: str, a: Like, s: Any, axes: Sequence[int], norm: Any) -> Any:
    """One op, over up to three different axes."""
    rank, last = len(axes), range(-len(axes), 0)
    x = np.moveaxis(inexact(a), axes, last)
    complex_type = np.result_type(x.dtype, 1j)
    real_type = np.finfo(complex_type).dtype
    defaults = [*x.shape[-rank:-1], 2 * (x.shape[-1] - 1) if name == "IRFFT" else x.shape[-1]]
    sizes = [size if n is None else operator.index(n) for n, size in zip(s, defaults, strict=True)]
    if min(sizes) < 1:
        raise ValueError(f"Invalid number of FFT data points ({min(sizes)}) specified.")
    if norm not in _OPPOSITE_NORMS:
        raise ValueError(f'Invalid norm value {norm}; should be "backward", "ortho" or "forward".')
    if name == "RFFT" and x.dtype.kind == "c":
        raise TypeError("np.fft.rfft takes real numbers")
    held = [*sizes[:-1], sizes[-1] // 2 + 1] if name == "IRFFT" else sizes
    fitted = op("_FitTrailing", x, vector(held))
    kind = name + f"{rank}D" * (rank > 1)
    if name == "RFFT":
        y = op(kind, cast(fitted, real_type), np.int32(sizes), Tcomplex=complex_type)
    elif name == "IRFFT":
        y = op(kind, cast(fitted, complex_type), np.int32(sizes), Treal=real_type)
        y = cast(y, np.finfo(x.dtype).dtype) if rank == 1 else y
    elif rank == 1 and x.dtype.kind != "c":
        y = op(f"_Real{name}", cast(fitted, real_type), Tcomplex=complex_type)
    else:
        y = op(kind, cast(fitted, complex_type))
    if norm in ("ortho", "forward"):
        scale = math.prod(sizes) ** (0.5 if norm == "ortho" else 1)
        y = y * scale if name[0] == "I" else y / scale
    return np.moveaxis(y, last, axes)


def _one_axis(name: str) -> None:
    @rule(f"fft.{name.lower()}")
    def transform(
        a: Like, n: Any = None, axis: int = -1, norm: Any = None, out: Like = None
    ) -> Any:
        return _transform(name, a, n, axis, norm)


def _many_axes(name: str, suffix: str, default_axes: Any) -> None:
    @rule(f"fft.{name.lower()}{suffix}")
    def transform(
        a: Like, s: Any = None, axes: Any = default_axes, norm: Any = None, out: Like = None
    ) -> Any:
        x = traced(a)
        axes = integers(range(-(x.ndim if s is None else len(s)), 0) if axes is None else axes)
        sizes = [None] * len(axes) if s is None else s
        if len(sizes) != len(axes):
            raise ValueError("Shape and axes have different lengths.")
        sizes = [x.shape[axis] if n == -1 else n for n, axis in zip(sizes, axes, strict=True)]
        if 0 < len({axis % max(x.ndim, 1) for axis in axes}) == len(axes) <= _MAX_RANK:
            return _transform_together(name, x, sizes, axes, norm)
        names = [name.replace("R", "")] * (len(axes) - 1) + [name]
        steps = list(zip(names, sizes, axes, strict=False))
        for step, size, axis in steps if name == "IRFFT" else reversed(steps):
            x = _transform(step, x, size, axis, norm)
        return x


for _name in ("FFT", "IFFT", "RFFT", "IRFFT"):
    _one_axis(_name)
    _many_axes(_name, "2", (-2, -1))
    _many_axes(_name, "n", None)


@rule("fft.hfft")
def hfft(a: Like, n: Any = None, axis: int = -1, norm: Any = None, out: Like = None) -> Any:
    return _transform("IRFFT", np.conjugate(a), n, axis, _OPPOSITE_NORMS.get(norm, norm))


@rule("fft.ihfft")
def ihfft(a: Like, n: Any = None, axis: int = -1, norm: Any = None, out: Like = None) -> Any:
    return np.conjugate(_transform("RFFT", a, n, axis, _OPPOSITE_NORMS.get(norm, norm)))


def _shift(sign: int) -> Callable[..., Any]:
    def shift(x: Like, axes: Any = None) -> Any:
        axes = axes_of(axes, x.ndim)
        return np.roll(x, [sign * (x.shape[axis] // 2) for axis in axes], axes)

    return shift


rule("fft.fftshift")(_shift(1))
rule("fft.ifftshift")(_shift(-1))
