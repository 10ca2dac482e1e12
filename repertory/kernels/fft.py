"""Discrete Fourier transforms over the last one, two or three axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.attrs import AttrDef
from repertory.graph.op import Op, register
from repertory.graph.tensors import COMPLEX, FLOAT32, FLOAT64, INT64, NUMERIC, Array, ArrayNamespace
from repertory.graph.value import Value, ops
from repertory.kernels.casts import real_dtype, real_part
from repertory.kernels.elementwise import cast, conj
from repertory.kernels.layout import shape_of

_COMPLEX = AttrDef("Tcomplex", "type", np.dtype("complex64"), COMPLEX)
_REAL = AttrDef("Treal", "type", FLOAT32, frozenset({FLOAT32, FLOAT64}))
_WORTH_SCALING = 4096


@register("_FitTrailing", "x: T, sizes: int64 -> y: T", T=NUMERIC)
class FitTrailing(Op):
    """Crops the last axes to these sizes, or pads their ends with zeros."""

    static = ("sizes",)

    def infer(self, x: Value, sizes: Value) -> Any:
        return (*x.shape[: len(x.shape) - len(sizes.constant)], *sizes.constant.tolist())

    def simplify(self, x: Value, sizes: Value) -> Value | None:
        is_known = x.spec.is_static and sizes.constant is not None
        return x if is_known and self.infer(x, sizes) == x.shape else None

    def kernel(self, xp: ArrayNamespace, x: Array, sizes: Array) -> Array:
        wanted = (*x.shape[: x.ndim - len(sizes)], *sizes.tolist())
        x = x[tuple(map(slice, wanted))]
        missing = [(0, size - held) for size, held in zip(wanted, x.shape, strict=True)]
        return x if x.shape == wanted else xp.pad(x, missing)

    def gradient(self, dy: Value, y: Value, x: Value, sizes: Value) -> tuple[Value]:
        return (ops._FitTrailing(dy, shape_of(x)),)


class Transform(Op):
    fresh = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.suffix = self.definition.name.partition("FFT")[2]
        self.rank = int(self.suffix[:1] or 1)
        self.axes = tuple(range(-self.rank, 0))
        source, target = self.input_dtypes[0], self.output_dtypes[0]
        if real_dtype(source) != real_dtype(target):
            raise InvalidArgumentError(f"{self.definition.name} cannot turn {source} into {target}")

    def batch_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if len(shape) < self.rank:
            raise InvalidArgumentError(f"Input must have rank of at least {self.rank}: {shape}")
        return shape[: -self.rank]

    def forward(self, xp: ArrayNamespace, transform: Any, x: Array, sizes: Sequence[int]) -> Array:
        """NumPy widens single precision to double, at a third of the speed, unless it scales."""
        if xp is not np or x.size < _WORTH_SCALING or real_dtype(x.dtype) != FLOAT32:
            return transform(x, sizes, self.axes)
        scaled = transform(x, sizes, self.axes, norm="forward")
        scaled[..., None].view(FLOAT32)[...] *= math.prod(sizes)
        return scaled

    def adjoint_of(self, name: str, x: Value) -> Value:
        """A transform's matrix is symmetric, so its adjoint is its conjugate."""
        return conj(x.builder.add(name + self.suffix, conj(x)))


@register(
    "FFT FFT2D FFT3D IFFT IFFT2D IFFT3D", "input: Tcomplex -> output: Tcomplex", Tcomplex=_COMPLEX
)
class ComplexTransform(Transform):
    def infer(self, x: Any) -> Any:
        self.batch_shape(x.shape)
        return x.shape

    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        if 0 in self.infer(x):
            return x.copy()
        if "IFFT" in self.definition.name:
            return xp.fft.ifftn(x, axes=self.axes)
        return self.forward(xp, xp.fft.fftn, x, x.shape[-self.rank :])

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (self.adjoint_of(self.definition.name.removesuffix(self.suffix), dy),)


@register("_RealFFT _RealIFFT", "input: Treal -> output: Tcomplex", Treal=_REAL, Tcomplex=_COMPLEX)
class WholeSpectrumOfReal(ComplexTransform):
    """Half of it is the other half's mirror image, which saves half the work."""

    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        if xp is not np or x.size < _WORTH_SCALING:
            return super().kernel(xp, x.astype(self.output_dtypes[0]))
        whole, size = np.empty(x.shape, self.output_dtypes[0]), x.shape[-1]
        half, rest = np.split(whole, [size // 2 + 1], -1)
        if "IFFT" in self.definition.name:
            np.fft.ihfft(x, out=half)
        else:
            half[...] = self.forward(np, np.fft.rfftn, x, [size])
        np.conjugate(half[..., (size - 1) // 2 : 0 : -1], out=rest)
        return whole

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (real_part(self.adjoint_of(self.definition.name.removeprefix("_Real"), dy)),)


def _half_spectrum(lengths: Sequence[int]) -> list[int]:
    return [*lengths[:-1], lengths[-1] // 2 + 1 if lengths[-1] else 0]


class RealTransform(Transform):
    """The input is cropped to suit `fft_length`. It is never padded."""

    static = ("fft_length",)

    def output_shape(self, shape: tuple[int, ...], lengths: Array) -> tuple[int, ...]:
        batch = self.batch_shape(shape)
        if lengths.shape != (self.rank,) or (lengths < 0).any():
            raise InvalidArgumentError(f"fft_length must hold {self.rank} sizes, not {lengths}")
        needed, made = lengths.tolist(), _half_spectrum(lengths.tolist())
        if self.input_dtypes[0] in COMPLEX:
            needed, made = made, needed
        if any(0 < size < least for size, least in zip(shape[-self.rank :], needed, strict=True)):
            raise InvalidArgumentError(f"An input of shape {shape} is too short for {lengths}")
        return (*batch, *made)

    def infer(self, x: Value, lengths: Value) -> tuple[int, ...]:
        return self.output_shape(x.shape, lengths.constant)

    def kernel(self, xp: ArrayNamespace, x: Array, lengths: Array) -> Array:
        if 0 in (shape := self.output_shape(x.shape, lengths)) or not x.size:
            return xp.zeros(shape, self.output_dtypes[0])
        if x.dtype in COMPLEX:
            return xp.fft.irfftn(x, lengths.tolist(), self.axes)
        return self.forward(xp, xp.fft.rfftn, x, lengths.tolist())


@register(
    "RFFT RFFT2D RFFT3D",
    "input: Treal, fft_length: int32 -> output: Tcomplex",
    Treal=_REAL,
    Tcomplex=_COMPLEX,
)
class FromReal(RealTransform):
    def gradient(self, dy: Value, y: Value, x: Value, lengths: Value) -> tuple[Value]:
        whole = self.adjoint_of("FFT", ops._FitTrailing(dy, cast(lengths, INT64)))
        return (ops._FitTrailing(real_part(whole), shape_of(x)),)


@register(
    "IRFFT IRFFT2D IRFFT3D",
    "input: Tcomplex, fft_length: int32 -> output: Treal",
    Treal=_REAL,
    Tcomplex=_COMPLEX,
)
class ToReal(RealTransform):
    def gradient(self, dy: Value, y: Value, x: Value, lengths: Value) -> tuple[Value]:
        spectrum = x.builder.add("RFFT" + self.suffix, dy, lengths, Tcomplex=x.dtype)
        weights = ops._HalfSpectrumWeights(lengths, T=x.dtype)
        return (ops._FitTrailing(spectrum * weights, shape_of(x)),)


@register("_HalfSpectrumWeights", "fft_length: int32 -> weights: T", T=COMPLEX)
class HalfSpectrumWeights(Op):
    """Each frequency's share in an inverse transform. Most stand for their mirror images too."""

    static = ("fft_length",)
    differentiable = False

    def kernel(self, xp: ArrayNamespace, lengths: Array) -> Array:
        sizes = lengths.tolist()
        weights = np.ones(_half_spectrum(sizes)[-1], self.output_dtypes[0])
        weights[1 : (sizes[-1] + 1) // 2] = 2
        return weights / math.prod(sizes)
