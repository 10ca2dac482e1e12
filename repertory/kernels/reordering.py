"""Ops that reverse or rotate axes, or move blocks between them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.attrs import AttrDef
from repertory.graph.op import Op, register
from repertory.graph.tensors import INDEX, INT64, Array, ArrayNamespace
from repertory.graph.value import Value, ops
from repertory.kernels.layout import (
    Canonical,
    Sizes,
    along,
    check_indices,
    check_rank,
    index_types,
    interleave,
    read_vector,
    reshape,
    wrap_axis,
    zero,
)
from repertory.kernels.padding import pad, read_paddings
from repertory.kernels.subarrays import Window


@register("ReverseV2", "tensor: T, axis: Tidx -> output: T", **index_types("Tidx"))
class Reverse(Canonical):
    static = ("axis", "dims")

    def axes(self, rank: int, given: Array) -> list[int]:
        axes = [wrap_axis(axis, rank) for axis in read_vector(given, "axis")] if rank else []
        if len(set(axes)) != len(axes):
            raise InvalidArgumentError(f"axis {given.tolist()} names an axis more than once")
        return axes

    def key(self, rank: int, given: Array) -> tuple[slice, ...]:
        axes = self.axes(rank, given)
        return tuple([slice(None, None, -1 if axis in axes else 1) for axis in range(rank)])

    def canonical(self, x: Value, axes: Value) -> Any:
        return Window.of(self.key(len(x.shape), axes.constant), x.shape).read(x)

    def kernel(self, xp: ArrayNamespace, x: Array, axes: Array) -> Array:
        return x[self.key(x.ndim, axes)]

    def gradient(self, dy: Value, y: Value, x: Value, axes: Value) -> Any:
        return (dy.builder.add(self.definition.name, dy, axes),)


@register("Reverse", "tensor: T, dims: bool -> output: T")
class OldReverse(Reverse):
    def axes(self, rank: int, given: Array) -> list[int]:
        if rank and given.shape != (rank,):
            raise InvalidArgumentError(f"dims must have one flag for each of {rank} axes")
        return [axis for axis in range(rank) if given[axis]]


@register(
    "ReverseSequence",
    "input: T, seq_lengths: Tlen -> output: T",
    **index_types("Tlen", default=INT64),
)
class ReverseSequence(Op):
    seq_dim: int
    batch_dim: int = 0
    portable = False

    def infer(self, x: Any, lengths: Any) -> Sizes:
        shape: Sizes = x.shape
        axes = {self.batch_dim, self.seq_dim}
        if len(axes & {*range(len(shape))}) != 2 or lengths.shape != (shape[self.batch_dim],):
            raise InvalidArgumentError(
                f"Cannot reverse axis {self.seq_dim} of shape {list(shape)}, with lengths of shape "
                f"{list(lengths.shape)} for axis {self.batch_dim}"
            )
        return shape

    def kernel(self, xp: ArrayNamespace, x: Array, lengths: Array) -> Array:
        steps = np.arange(self.infer(x, lengths)[self.seq_dim])
        check_indices(lengths, len(steps) + 1, "seq_lengths")
        ends, axes = lengths[:, None], (self.batch_dim, self.seq_dim)
        sources = np.where(steps < ends, ends - 1 - steps, steps)
        reversed_first = np.moveaxis(x, axes, (0, 1))[np.arange(len(ends))[:, None], sources]
        return np.moveaxis(reversed_first, (0, 1), axes)

    def gradient(self, dy: Value, y: Value, x: Value, lengths: Value) -> tuple[Value]:
        return (ops.ReverseSequence(dy, lengths, **self.attrs),)


@register("Roll", "input: T, shift: Tshift, axis: Taxis -> output: T", Tshift=INDEX, Taxis=INDEX)
class Roll(Canonical):
    portable = False

    def halves(self, shape: Sizes, shift: Array, axes: Array) -> dict[int, list[tuple[Any, ...]]]:
        """For each axis that moves, the keys of its two parts, in their new order."""
        check_rank(shape, 1, "input")
        if shift.ndim > 1 or shift.shape != axes.shape:
            raise InvalidArgumentError("shift and axis must be scalars, or vectors of one length")
        cuts = [0] * len(shape)
        for amount, given in zip(shift.ravel().tolist(), axes.ravel().tolist(), strict=True):
            axis = wrap_axis(given, len(shape))
            cuts[axis] = (cuts[axis] - amount) % max(shape[axis], 1)
        return {
            axis: [along(axis, slice(cut, None)), along(axis, slice(cut))]
            for axis, cut in enumerate(cuts)
            if cut
        }

    def infer(self, x: Value, shift: Value, axes: Value) -> Any:
        return x.shape

    def canonical(self, x: Value, shift: Value, axes: Value) -> Value | None:
        if shift.constant is None or axes.constant is None:
            return None
        for axis, keys in self.halves(x.shape, shift.constant, axes.constant).items():
            x = ops.ConcatV2([Window.of(key, x.shape).read(x) for key in keys], axis)
        return x

    def kernel(self, xp: ArrayNamespace, x: Array, shift: Array, axes: Array) -> Array:
        for axis, keys in self.halves(x.shape, shift, axes).items():
            x = np.concatenate([x[key] for key in keys], axis)
        return x

    def gradient(self, dy: Value, y: Value, x: Value, shift: Value, axes: Value) -> tuple[Value]:
        return (ops.Roll(dy, -shift, axes),)


class Shuffle(NamedTuple):
    """A reshape, a transpose and another reshape."""

    split: Sizes
    perm: Sizes
    joined: Sizes

    def run(self, x: Array) -> Array:
        return x.reshape(self.split).transpose(self.perm).reshape(self.joined)

    def build(self, x: Value) -> Value:
        return reshape(ops.Transpose(reshape(x, self.split), self.perm), self.joined)


def _divide(size: int, block: int, what: str) -> int:
    if size % block:
        raise InvalidArgumentError(f"The {what}, {size}, is not divisible by {block}")
    return size // block


_BLOCK = AttrDef("block_size", "int", minimum=2)


@register(
    "DepthToSpace SpaceToDepth",
    "input: T -> output: T",
    block_size=_BLOCK,
    data_format={"NHWC", "NCHW"},
)
class DepthAndSpace(Canonical):
    block_size: int
    data_format: str = "NHWC"

    def plan(self, shape: Sizes) -> Shuffle:
        if len(shape) != 4:
            raise InvalidArgumentError(f"input must have 4 dimensions, not shape {list(shape)}")
        batch, height, width, depth = (shape[self.data_format.index(axis)] for axis in "NHWC")
        block = self.block_size
        # Each letter is an axis; y and x count within a block.
        packed = {"N": "N", "H": "H", "W": "W", "C": "yxC"}
        spread = {"N": "N", "H": "Hy", "W": "Wx", "C": "C"}
        if self.definition.name == "DepthToSpace":
            depth = _divide(depth, block * block, "depth")
            source, target = packed, spread
        else:
            height, width = _divide(height, block, "height"), _divide(width, block, "width")
            source, target = spread, packed
        sizes = {"N": batch, "H": height, "W": width, "C": depth, "y": block, "x": block}
        before = "".join(source[axis] for axis in self.data_format)
        after = [target[axis] for axis in self.data_format]
        return Shuffle(
            tuple([sizes[axis] for axis in before]),
            tuple([before.index(axis) for axis in "".join(after)]),
            tuple([math.prod(sizes[axis] for axis in group) for group in after]),
        )

    def canonical(self, x: Value) -> Value:
        return self.plan(x.shape).build(x)

    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        return self.plan(x.shape).run(x)

    def gradient(self, dy: Value, y: Value, x: Value) -> Any:
        inverse = "SpaceToDepth" if self.definition.name == "DepthToSpace" else "DepthToSpace"
        return (dy.builder.add(inverse, dy, **self.attrs),)


def _read_blocks(shape: Sizes, block_shape: Array) -> list[int]:
    blocks = read_vector(block_shape, "block_shape")
    check_rank(shape, 1 + len(blocks), "input")
    if min(blocks, default=1) < 1:
        raise InvalidArgumentError(f"block_shape must be positive, but is {blocks}")
    return blocks


@register(
    "SpaceToBatchND",
    "input: T, block_shape: Tblock_shape, paddings: Tpaddings -> output: T",
    **index_types("Tblock_shape", "Tpaddings"),
)
class SpaceToBatch(Canonical):
    static = ("block_shape", "paddings")

    def plan(self, shape: Sizes, block_shape: Array, paddings: Array) -> tuple[Any, Shuffle]:
        blocks = _read_blocks(shape, block_shape)
        count, pairs = len(blocks), read_paddings(paddings, len(blocks))
        rest = shape[count + 1 :]
        outer = [
            _divide(size + sum(pair), block, "padded size")
            for size, pair, block in zip(shape[1:], pairs, blocks, strict=False)
        ]
        last = 2 * count + 1
        shuffle = Shuffle(
            (shape[0], *interleave(outer, blocks), math.prod(rest)),
            (*range(2, last, 2), 0, *range(1, last, 2), last),
            (shape[0] * math.prod(blocks), *outer, *rest),
        )
        return [[0, 0], *pairs, *[[0, 0]] * len(rest)], shuffle

    def infer(self, x: Value, block_shape: Value, paddings: Value) -> Sizes:
        return self.plan(x.shape, block_shape.constant, paddings.constant)[1].joined

    def canonical(self, x: Value, block_shape: Value, paddings: Value) -> Value:
        pairs, shuffle = self.plan(x.shape, block_shape.constant, paddings.constant)
        return shuffle.build(ops.Pad(x, np.array(pairs)))

    def kernel(self, xp: ArrayNamespace, x: Array, block_shape: Array, paddings: Array) -> Array:
        pairs, shuffle = self.plan(x.shape, block_shape, paddings)
        return shuffle.run(pad(xp, x, pairs, zero(x.dtype)))

    def gradient(self, dy: Value, y: Value, x: Value, *arguments: Value) -> tuple[Value]:
        return (ops.BatchToSpaceND(dy, *arguments),)


@register(
    "BatchToSpaceND",
    "input: T, block_shape: Tblock_shape, crops: Tcrops -> output: T",
    **index_types("Tblock_shape", "Tcrops"),
)
class BatchToSpace(Canonical):
    static = ("block_shape", "crops")

    def plan(self, shape: Sizes, block_shape: Array, crops: Array) -> tuple[Shuffle, Any]:
        blocks = _read_blocks(shape, block_shape)
        count, pairs = len(blocks), read_paddings(crops, len(blocks), "crops")
        batch = _divide(shape[0], math.prod(blocks), "batch size")
        outer, rest = shape[1 : count + 1], shape[count + 1 :]
        sizes = [size * block for size, block in zip(outer, blocks, strict=True)]
        key = [slice(None)]
        for size, (before, after) in zip(sizes, pairs, strict=True):
            if before + after > size:
                raise InvalidArgumentError(f"crops {pairs} are too large for sizes {sizes}")
            key.append(slice(before, size - after))
        last = 2 * count + 1
        shuffle = Shuffle(
            (*blocks, batch, *outer, math.prod(rest)),
            (count, *interleave(range(count + 1, last), range(count)), last),
            (batch, *sizes, *rest),
        )
        return shuffle, tuple(key)

    def canonical(self, x: Value, block_shape: Value, crops: Value) -> Any:
        shuffle, key = self.plan(x.shape, block_shape.constant, crops.constant)
        return Window.of(key, shuffle.joined).read(shuffle.build(x))

    def kernel(self, xp: ArrayNamespace, x: Array, block_shape: Array, crops: Array) -> Array:
        shuffle, key = self.plan(x.shape, block_shape, crops)
        return shuffle.run(x)[key]

    def gradient(self, dy: Value, y: Value, x: Value, *arguments: Value) -> tuple[Value]:
        return (ops.SpaceToBatchND(dy, *arguments),)


@register(
    "SpaceToBatch",
    "input: T, paddings: Tpaddings -> output: T",
    block_size=_BLOCK,
    **index_types("Tpaddings"),
)
@register(
    "BatchToSpace", "input: T, crops: Tidx -> output: T", block_size=_BLOCK, **index_types("Tidx")
)
class SquareBlocks(Op):
    block_size: int

    def expand(self, x: Value, margins: Value) -> Any:
        images = ops.EnsureShape(x, shape=(None,) * 4)
        return x.builder.add(f"{self.definition.name}ND", images, [self.block_size] * 2, margins)
