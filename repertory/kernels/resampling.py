"""Which source pixels each resized pixel mixes, along one axis.

Coordinates are worked out in float32, in TensorFlow's order, so that they round to the same pixels.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.tensors import Array, ArrayNamespace

_CUBIC_STEPS = 1024  # TensorFlow reads its cubic from a table of this many entries.


class Taps(NamedTuple):
    """Both are [taps, resized length]. Without weights, there is one tap."""

    sources: Array
    weights: Array | None = None

    def _weight(self, tap: int, axis: int, like: Array) -> Array:
        assert self.weights is not None
        return self.weights[tap].astype(like.dtype).reshape(-1, *[1] * (like.ndim - 1 - axis))

    def resample(self, xp: ArrayNamespace, x: Array, axis: int) -> Array:
        if self.weights is None:
            return xp.take(x, self.sources[0], axis)
        total = None
        for tap, sources in enumerate(self.sources):
            term = xp.take(x, sources, axis).astype(np.float32, copy=False)
            term *= self._weight(tap, axis, term)
            total = term if total is None else total + term
        return total

    def scatter(self, dy: Array, axis: int, length: int) -> Array:
        """The adjoint of `resample`. Sources ascend, so equal ones are summed as runs."""
        total = np.zeros((*dy.shape[:axis], length, *dy.shape[axis + 1 :]), dy.dtype)
        for tap, sources in enumerate(self.sources):
            term = dy if self.weights is None else dy * self._weight(tap, axis, dy)
            targets, starts = np.unique(sources, return_index=True)
            total[(slice(None),) * axis + (targets,)] += np.add.reduceat(term, starts, axis)
        return total


def _taps(sources: Array, weights: Array, length: int) -> Taps:
    return Taps(np.clip(sources, 0, length - 1).astype(np.intp), weights.astype(np.float32))


def _cubic(distance: Array, a: float) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = ((distance - 5) * distance + 8) * distance * a - 4 * a
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))


@functools.lru_cache(maxsize=64)
def resize_taps(method: str, length: int, resized: int, corners: bool, centres: bool) -> Taps:
    trimmed = int(corners and resized > 1)
    scale = np.float32(length - trimmed) / np.float32(resized - trimmed)
    positions = (np.arange(resized, dtype=np.float32) + 0.5 * centres) * scale
    if method == "NearestNeighbor":
        nearest = np.floor(positions.astype(np.float64) + 0.5 * corners).astype(np.intp)
        return Taps(np.minimum(nearest, length - 1)[None])
    if method == "Area":
        ends = np.arange(1, resized + 1, dtype=np.float32) * scale
        sources = np.floor(positions) + np.arange(int(np.ceil(scale)) + 1)[:, None]
        overlaps = np.minimum(sources + 1, ends) - np.maximum(sources, positions)
        return _taps(sources, np.maximum(overlaps, 0) / scale, length)
    positions -= 0.5 * centres
    floors = np.floor(positions)
    fractions = positions - floors
    if method == "Bilinear":
        sources = np.stack([floors, np.ceil(positions)])
        return _taps(sources, np.stack([1 - fractions, fractions]), length)
    offsets = np.arange(-1, 3)[:, None]
    sources = floors + offsets
    distances = np.abs(np.rint(fractions * _CUBIC_STEPS) / _CUBIC_STEPS - offsets)
    if not centres:
        return _taps(sources, _cubic(distances, -0.75), length)
    weights = _cubic(distances, -0.5) * ((sources >= 0) & (sources < length))
    return _taps(sources, weights / weights.sum(axis=0), length)


def _lanczos(radius: int) -> tuple[float, Callable[[Array], Array]]:
    return radius, lambda x: np.sinc(x) * np.sinc(x / radius) * (x <= radius)


def _mitchell(x: Array) -> Array:
    near = (7 / 6 * x - 2) * x * x + 8 / 9
    far = ((-7 / 18 * x + 2) * x - 10 / 3) * x + 16 / 9
    return np.where(x < 1, near, np.where(x < 2, far, 0))


_FILTERS: dict[str, tuple[float, Callable[[Array], Array]]] = {
    "lanczos1": _lanczos(1),
    "lanczos3": _lanczos(3),
    "lanczos5": _lanczos(5),
    "gaussian": (1.5, lambda x: np.exp(-2 * x * x) * (x < 1.5)),
    "box": (1, lambda x: (np.sign(0.5 - x) + 1) / 2),
    "triangle": (1, lambda x: np.maximum(1 - x, 0)),
    "keyscubic": (2, lambda x: _cubic(x, -0.5)),
    "mitchellcubic": (2, _mitchell),
}


def filter_taps(
    name: str, length: int, resized: int, scale: Array, translation: Array, antialias: bool
) -> Taps:
    if name.lower() not in _FILTERS:
        raise InvalidArgumentError(f"kernel_type is one of {', '.join(_FILTERS)}, not {name!r}")
    if not (0 < scale < np.inf and np.isfinite(translation)):
        raise InvalidArgumentError(f"Cannot scale by {scale} and translate by {translation}")
    radius, response = _FILTERS[name.lower()]
    step = np.float32(1) / scale
    width = max(step, np.float32(1)) if antialias else np.float32(1)
    centres = (np.arange(resized, dtype=np.float32) + 0.5) * step - step * translation
    first = np.clip(np.ceil(centres - radius * width - 0.5), 0, length - 1)
    count = int(min(2 * np.ceil(radius * width) + 1, length))
    sources = first + np.arange(count, dtype=np.float32)[:, None]
    weights = response(np.abs((sources + 0.5 - centres) * (1 / width)))
    weights = weights * ((sources < length) & (centres >= 0) & (centres <= length))
    totals = weights.sum(axis=0)
    return _taps(sources, weights / np.where(totals == 0, 1, totals), length)
