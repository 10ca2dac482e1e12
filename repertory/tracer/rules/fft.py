"""`np.fft`. A transform over several axes is one for each."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from repertory.tracer.array import TracedArray, cast, op, traced
from repertory.tracer.rules.table import Like, axes_of, inexact, integers, np, rule, vector

_OPPOSITE_NORMS = {None: "forward", "backward": "forward", "ortho": "ortho", "forward": "backward"}


def _fitted(x: TracedArray, size: int) -> Any:
    return op("_FitTrailing", x, vector([size]))


def _transform(name: str, a: Like, n: Any, axis: int, norm: Any) -> Any:
    x = np.moveaxis(inexact(a), axis, -1)
    complex_type = np.result_type(x.dtype, 1j)
    real_type = np.finfo(complex_type).dtype
    if n is None:
        n = 2 * (x.shape[-1] - 1) if name == "IRFFT" else x.shape[-1]
    if (n := operator.index(n)) < 1:
        raise ValueError(f"Invalid number of FFT data points ({n}) specified.")
    if norm not in _OPPOSITE_NORMS:
        raise ValueError(f'Invalid norm value {norm}; should be "backward", "ortho" or "forward".')
    if name == "RFFT":
        if x.dtype.kind == "c":
            raise TypeError("np.fft.rfft takes real numbers")
        y = op(name, _fitted(cast(x, real_type), n), np.int32([n]), Tcomplex=complex_type)
    elif name == "IRFFT":
        y = op(name, _fitted(cast(x, complex_type), n // 2 + 1), np.int32([n]), Treal=real_type)
        y = cast(y, np.finfo(x.dtype).dtype)
    else:
        y = op(name, _fitted(cast(x, complex_type), n))
    if norm in ("ortho", "forward"):
        scale = n**0.5 if norm == "ortho" else n
        y = y * scale if name[0] == "I" else y / scale
    return np.moveaxis(y, -1, axis)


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
        names = [name.replace("R", "")] * (len(axes) - 1) + [name]
        steps = list(zip(names, sizes, axes, strict=False))
        for step, size, axis in steps if name == "IRFFT" else reversed(steps):
            x = _transform(step, x, x.shape[axis] if size == -1 else size, axis, norm)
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
