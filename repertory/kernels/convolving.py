"""The arithmetic of grouped convolution and of its two adjoints, for any rank.

Inputs are [batch, *spatial, channels], and filters [*window, channels in a group, outputs].
"""

from __future__ import annotations

import math
import string
from collections.abc import Iterator
from typing import Any

import numpy as np

from repertory.graph.tensors import Array, ArrayNamespace
from repertory.kernels.windows import Window, add_at
from repertory.mailbox.breathing import breathe

_BAND_BYTES = 2**21  # Patches stay in the cache, and BLAS's threads are woken only a few times.
_MIN_BAND_PIXELS = 128  # With fewer, BLAS spends its time packing the filter.
_SHORT_RUN = 24  # NumPy copies runs shorter than this slowly.


def convolve(xp: ArrayNamespace, x: Array, filters: Array, window: Window) -> Array:
    shape = (len(x), *window.output, filters.shape[-1])
    if not (x.size and math.prod(shape)):
        return xp.zeros(shape, x.dtype)
    if xp is not np:
        return xp.convolve_windows(x, filters, window)
    groups = x.shape[-1] // filters.shape[-2]
    padded = window.pad(xp, x)
    if groups == 1 and math.prod(window.sizes) == 1:
        ((tap, index),) = window.taps()
        return _mix(padded[index], filters[tap], groups)
    result = np.empty(shape, x.dtype)
    if groups > 1 and filters.shape[-2] == 1:
        _convolve_depthwise(padded, filters, window, result)
    else:
        _convolve_patches(padded, filters, window, result)
    return result


def input_gradient(
    xp: ArrayNamespace, dy: Array, filters: Array, window: Window, channels: int
) -> Array:
    total = xp.zeros((len(dy), *window.padded, channels), dy.dtype)
    if dy.size and total.size:
        if xp is not np:
            shape = (len(dy), *window.input, channels)
            return xp.pull_back(lambda x: xp.convolve_windows(x, filters, window), shape, dy)
        groups = channels // filters.shape[-2]
        split = filters.reshape(*filters.shape[:-1], groups, -1).swapaxes(-1, -3)
        transposed = split.reshape(*window.sizes, -1, channels)
        for batch in _batches(dy):
            for tap, index in window.taps():
                share = _mix(dy[batch], transposed[tap], groups)
                total = add_at(xp, total, (batch, *index[1:]), share)
    return total[window.interior]


def filter_gradient(xp: ArrayNamespace, x: Array, dy: Array, window: Window, depth: int) -> Array:
    """`depth` is the number of channels in a group."""
    total = xp.zeros((*window.sizes, depth, dy.shape[-1]), x.dtype)
    if not (x.size and dy.size):
        return total
    if xp is not np:
        return xp.pull_back(lambda f: xp.convolve_windows(x, f, window), total.shape, dy)
    groups = x.shape[-1] // depth
    for batch in _batches(dy):
        padded = window.pad(xp, x[batch])
        right = dy[batch].reshape(-1, groups, dy.shape[-1] // groups)
        for tap, index in window.taps():
            left = padded[index].reshape(-1, groups, depth)
            if depth == 1 and groups > 1:
                share = xp.einsum("pgi,pgo->igo", left, right)
            else:
                share = (left.transpose(1, 2, 0) @ right.swapaxes(0, 1)).swapaxes(0, 1)
            total = add_at(xp, total, tap, share.reshape(depth, -1))
    return total


def _mix(x: Array, weights: Array, groups: int) -> Array:
    """Apply one tap's weights, [channels in a group, outputs], to every pixel."""
    depth, outputs = weights.shape
    if depth == 1:
        mixed = x[..., None] * weights.reshape(groups, -1)
    elif groups == 1:
        mixed = x.reshape(-1, depth) @ weights
    else:
        rows = x.reshape(-1, groups, depth).swapaxes(0, 1)
        mixed = (rows @ weights.reshape(depth, groups, -1).swapaxes(0, 1)).swapaxes(0, 1)
    return mixed.reshape(*x.shape[:-1], outputs)


def _batches(x: Array) -> Iterator[slice]:
    step = max(_BAND_BYTES * len(x) // x.nbytes, 1)
    for start in range(0, len(x), step):
        breathe()
        yield slice(start, start + step)


def _bands(pixels: tuple[int, ...], pixel_bytes: int) -> Iterator[tuple[slice, ...]]:
    """Cut [batch, *spatial] into contiguous pieces of bounded size."""
    room = max(_BAND_BYTES // pixel_bytes, _MIN_BAND_PIXELS)
    axis = len(pixels) - 1
    while axis and pixels[axis] <= room:
        room //= pixels[axis]
        axis -= 1
    step = math.ceil(pixels[axis] / math.ceil(pixels[axis] / room))
    for outer in np.ndindex(pixels[:axis]):
        for start in range(0, pixels[axis], step):
            breathe()
            yield (*[slice(i, i + 1) for i in outer], slice(start, start + step))


def _patches(padded: Array, window: Window) -> Array:
    """A view of every window: [batch, *output, *window, channels]."""
    batch, *spatial, channel = padded.strides
    return np.lib.stride_tricks.as_strided(
        padded,
        (len(padded), *window.output, *window.sizes, padded.shape[-1]),
        (
            batch,
            *[size * step for size, step in zip(spatial, window.strides, strict=True)],
            *[size * step for size, step in zip(spatial, window.dilations, strict=True)],
            channel,
        ),
        writeable=False,
    )


def _convolve_depthwise(padded: Array, filters: Array, window: Window, result: Array) -> None:
    channels, outputs = padded.shape[-1], result.shape[-1]
    spread = padded if outputs == channels else np.repeat(padded, outputs // channels, axis=-1)
    patches = _patches(np.ascontiguousarray(spread), window)
    weights = filters.reshape(*window.sizes, outputs)
    rank = len(window.sizes)
    if window.strides[-1] == 1 and rank > 1:  # Whole rows make NumPy's inner loops long.
        rows = np.moveaxis(patches, rank, -2)
        patches = rows.reshape(*rows.shape[:-2], -1)
        weights = np.tile(weights, window.output[-1])
        result = result.reshape(*result.shape[:-2], -1)
    taps = string.ascii_uppercase[:rank]
    for band in _bands(result.shape[:-1], result.shape[-1] * result.itemsize):
        np.einsum(f"...{taps}c,{taps}c->...c", patches[band], weights, out=result[band])


def _convolve_patches(padded: Array, filters: Array, window: Window, result: Array) -> None:
    """Copy a band's windows into the rows of a matrix, and multiply that by the filters."""
    depth, outputs = filters.shape[-2:]
    rank, groups = len(window.sizes), padded.shape[-1] // depth
    run = depth * (window.sizes[-1] if window.dilations[-1] == groups == 1 else 1)
    by_column = run < min(_SHORT_RUN, window.output[-1])
    if by_column:  # With few channels, the long runs are along the image's rows.
        padded = np.moveaxis(np.ascontiguousarray(np.moveaxis(padded, -1, 0)), 0, -1)
    patches = _patches(padded if by_column else np.ascontiguousarray(padded), window)
    matrix = filters.reshape(-1, outputs)
    taps_first = (*range(rank + 1, patches.ndim), *range(rank + 1))
    for band in _bands(result.shape[:-1], len(matrix) * result.itemsize):
        target: Any = result[band].reshape(-1, outputs)
        for group in range(groups):
            piece = patches[band][..., group * depth : (group + 1) * depth]
            if by_column:
                rows = np.ascontiguousarray(piece.transpose(taps_first)).reshape(len(matrix), -1).T
            else:
                rows = np.ascontiguousarray(piece).reshape(-1, len(matrix))
            own = slice(group * outputs // groups, (group + 1) * outputs // groups)
            np.matmul(rows, matrix[:, own], out=target[:, own])
            del rows  # Before the next band's are made.
