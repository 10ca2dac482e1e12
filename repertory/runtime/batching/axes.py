"""Along which axes an op treats each position by itself, written as einsum would write it.

A rule labels the axes of a node's inputs and outputs. Axes with one label go in step: position `i`
of an output depends only on position `i` of the inputs, and in the same way for every `i`. None
marks an axis that the op works across. An op with no rule may work across all of them.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from repertory.graph.op import Op
from repertory.kernels.elementwise import Elementwise
from repertory.kernels.strings import StringMap

Labels: TypeAlias = Sequence[Hashable]
Operand: TypeAlias = Any  # It has a `shape`, a `rank`, and a `constant` that may be None.


class Axes(NamedTuple):
    """Inputs and axes that are left out, at the end, have no labels."""

    inputs: Sequence[Labels]
    output: Labels


Rule: TypeAlias = Callable[..., Axes | None]
"""`rule(op, *inputs)`. All of an op's outputs have the same labels."""

_RULES: dict[str, Rule] = {}


def axes_of(op: Op, inputs: Sequence[Operand]) -> Axes | None:
    """None if the op has no rule, or if its rule needs a rank or a constant that is not known."""
    is_elementwise = isinstance(op, Elementwise | StringMap)
    rule = _elementwise if is_elementwise else _RULES.get(op.definition.name)
    if rule is None or any(inputs[i].constant is None for i in _constant_inputs(op)):
        return None
    try:
        return rule(op, *inputs)
    except UnknownRank:
        return None


class UnknownRank(Exception):
    """Raised by an operand's `rank`."""


def _constant_inputs(op: Op) -> Sequence[int]:
    return (3,) if op.definition.name == "StridedSlice" else op.static_positions()


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _aligned_right(rank: int) -> Labels:
    return range(-rank, 0)


def _all_but(rank: int, axes: Any) -> list[int | None]:
    across = {int(axis) % rank for axis in axes} if rank else set()
    return [None if axis in across else axis for axis in range(rank)]


def _without_none(labels: Labels) -> Labels:
    return [label for label in labels if label is not None]


@_rule("_Ufunc _SmoothUfunc AddN AccumulateNV2 BiasAdd BiasAddV1")
def _elementwise(op: Op, *inputs: Operand) -> Axes:
    ranks = [x.rank for x in inputs]
    return Axes([_aligned_right(rank) for rank in ranks], _aligned_right(max(ranks)))


@_rule("BroadcastTo")
def _broadcast(op: Op, x: Operand, shape: Operand) -> Axes:
    return Axes([_aligned_right(x.rank)], _aligned_right(shape.constant.size))


@_rule("Select")
def _select(op: Op, *inputs: Operand) -> Axes:
    return Axes([range(x.rank) for x in inputs], range(inputs[1].rank))


@_rule("CheckNumerics CheckNumericsV2 Bucketize ZerosLike OnesLike _TableFind UnicodeTranscode")
@_rule("EnsureShape Identity Snapshot")
def _each_element(op: Op, x: Operand, *others: Operand) -> Axes:
    return Axes([range(x.rank)], range(x.rank))


@_rule("LookupTableFind LookupTableFindV2")
def _table_find(op: Op, table: Operand, keys: Operand, default: Operand) -> Axes:
    return Axes([(), range(keys.rank)], range(keys.rank))


@_rule("Transpose")
def _transpose(op: Op, x: Operand, perm: Operand) -> Axes:
    return Axes([range(x.rank)], [axis % x.rank for axis in perm.constant.tolist()])


@_rule("Sum Mean Prod Max Min All Any ReduceJoin ArgMax ArgMin _ArgMax _ArgMin")
def _reduction(op: Op, x: Operand, axes: Operand) -> Axes:
    labels = _all_but(x.rank, axes.constant.flat)
    return Axes([labels], labels if op.attrs.get("keep_dims") else _without_none(labels))


@_rule("Cumsum Cumprod CumulativeLogsumexp _Cummax _Cummin ReverseV2 _Recurrence ConcatV2")
def _along_last_input(op: Op, *inputs: Operand) -> Axes:
    *xs, axes = inputs
    labels = _all_but(xs[0].rank, axes.constant.flat)
    return Axes([labels] * len(xs), labels)


@_rule("_Sort _ArgSort _Pick _Unpick")
def _along_attr(op: Op, x: Operand, *others: Operand) -> Axes:
    labels = _all_but(x.rank, [op.attrs["axis"]])
    return Axes([labels, labels], labels)


@_rule("Roll")
def _roll(op: Op, x: Operand, shift: Operand, axes: Operand) -> Axes:
    labels = _all_but(x.rank, range(x.rank) if axes.constant is None else axes.constant.flat)
    return Axes([labels], labels)


@_rule("PadV2 MirrorPad")
def _pad(op: Op, x: Operand, paddings: Operand, *value: Operand) -> Axes:
    labels = _all_but(x.rank, paddings.constant.any(axis=-1).nonzero()[0])
    return Axes([labels], labels)


@_rule("Pack")
def _pack(op: Op, *xs: Operand) -> Axes:
    labels = range(xs[0].rank)
    axis = op.attrs["axis"] % (len(labels) + 1)
    return Axes([labels] * len(xs), [*labels[:axis], None, *labels[axis:]])


@_rule("OneHot")
def _one_hot(op: Op, indices: Operand, *others: Operand) -> Axes | None:
    return _pack(op, indices)


@_rule("ReverseSequence")
def _reverse_sequence(op: Op, x: Operand, lengths: Operand) -> Axes:
    labels = _all_but(x.rank, [op.attrs["seq_dim"]])
    return Axes([labels, [op.attrs["batch_dim"] % x.rank]], labels)


def _trailing(names: str, *counts: int) -> None:
    """These ops work on so many trailing axes of each input, and are batched over the rest."""

    def rule(op: Op, *inputs: Operand) -> Axes:
        leading = [x.rank - count for x, count in zip(inputs, counts, strict=False)]
        return Axes([_aligned_right(rank) for rank in leading], _aligned_right(max(leading)))

    _rule(names)(rule)


_trailing("TopKV2 NthElement FFT IFFT RFFT IRFFT _RealFFT _RealIFFT _NeighbourSum Bitcast", 1)
_trailing("MatrixDiagV2 MatrixDiagV3", 1)
_trailing("Cross UpperBound LowerBound", 1, 1)
_trailing("_LabelMask InTopKV2", 1, 0)
_trailing("FFT2D IFFT2D RFFT2D IRFFT2D MatrixBandPart MatrixDiagPartV2 MatrixDiagPartV3", 2)
_trailing("MatrixInverse MatrixDeterminant LogMatrixDeterminant Cholesky _Cholesky", 2)
_trailing("SelfAdjointEigV2 _Eigh Qr Svd", 2)
_trailing("MatrixSolve _MatrixSolve MatrixTriangularSolve", 2, 2)
_trailing("FFT3D IFFT3D RFFT3D IRFFT3D", 3)


@_rule("Conv Conv2D Conv3D DepthwiseConv2dNative Dilation2D ExtractImagePatches")
@_rule("MaxPool MaxPoolV2 MaxPool3D AvgPool AvgPool3D ExtractVolumePatches ScaleAndTranslate")
@_rule("ResizeNearestNeighbor ResizeBilinear ResizeBicubic ResizeArea DepthToSpace SpaceToDepth")
def _each_image(op: Op, images: Operand, *others: Operand) -> Axes:
    return Axes([[0]], [0])


@_rule("_ConvBackpropInput Conv2DBackpropInput Conv3DBackpropInputV2")
@_rule("DepthwiseConv2dNativeBackpropInput")
def _transposed_convolution(op: Op, *inputs: Operand) -> Axes:
    return Axes([(), (), [0]], [0])


@_rule("MatMul BatchMatMul BatchMatMulV2")
def _product(op: Op, a: Operand, b: Operand) -> Axes:
    attrs = op.attrs
    left = [None, "m"] if attrs.get("transpose_a") or attrs.get("adj_x") else ["m", None]
    right = ["n", None] if attrs.get("transpose_b") or attrs.get("adj_y") else [None, "n"]
    return Axes(
        [[*_aligned_right(a.rank - 2), *left], [*_aligned_right(b.rank - 2), *right]],
        [*_aligned_right(max(a.rank, b.rank) - 2), "m", "n"],
    )


# The position of each one's `axis` parameter, and its default.
_NUMPY_SORTS = {"argsort": (1, -1), "partition": (2, -1), "argpartition": (2, -1)}
_NUMPY_REDUCTIONS = {"median": (1, None), "nanmedian": (1, None)}
_NUMPY_REDUCTIONS |= dict.fromkeys(
    ["quantile", "percentile", "nanquantile", "nanpercentile"], (2, None)
)
_NUMPY_LOOKUPS = {"interp": 0, "isin": 0, "digitize": 0, "i0": 0, "searchsorted": 1}


@_rule("_NumPy")
def _numpy(op: Op, *inputs: Operand) -> Axes | None:
    function, places, options = op.attrs["function"], op.attrs["places"], dict(op.attrs["options"])
    if (queries := _NUMPY_LOOKUPS.get(function)) is not None and queries in places:
        labels: Labels = range(inputs[places.index(queries)].rank)
        return Axes([labels if place == queries else () for place in places], labels)
    if places != (0,) or (found := (_NUMPY_SORTS | _NUMPY_REDUCTIONS).get(function)) is None:
        return None
    rank, axis = inputs[0].rank, options.get(found[0], options.get("axis", found[1]))
    labels = _all_but(rank, range(rank) if axis is None else np.ravel(axis))
    (shape,) = op.attrs["shapes"]
    if function in _NUMPY_SORTS:
        return Axes([labels], labels)
    if np.ndim(options.get(1, options.get("q", 0))) and "median" not in function:
        return None
    return Axes([labels], labels if len(shape) == rank else _without_none(labels))


@_rule("GatherV2")
def _gather(op: Op, params: Operand, indices: Operand, axis: Operand) -> Axes:
    position = axis.constant.item() % params.rank
    batch = op.attrs["batch_dims"] + (indices.rank if op.attrs["batch_dims"] < 0 else 0)
    labels = _all_but(params.rank, [position])
    picks = [("index", axis) for axis in range(batch, indices.rank)]
    return Axes(
        [labels, [*range(batch), *picks]], [*labels[:position], *picks, *labels[position + 1 :]]
    )


@_rule("GatherNd")
def _gather_points(op: Op, params: Operand, points: Operand) -> Axes:
    depth = points.shape[points.rank - 1] or params.rank
    picks = [("index", axis) for axis in range(points.rank - 1)]
    rest = range(depth, params.rank)
    return Axes([[*[None] * depth, *rest], picks], [*picks, *rest])


def _window_axes(op: Op, x: Operand) -> tuple[Labels, Labels]:
    """The labels of the array, and of the window that is cut from it."""
    size, step = op.attrs["size"], op.attrs["step"]
    whole = [
        axis if (size[axis], step[axis]) == (x.shape[axis], 1) else None for axis in range(x.rank)
    ]
    kept = iter([label for label, count in zip(whole, size, strict=True) if count != 1])
    return whole, [None if count == 1 else next(kept) for count in op.attrs["shape"]]


@_rule("_Slice")
def _slice(op: Op, x: Operand) -> Axes:
    whole, window = _window_axes(op, x)
    return Axes([whole], window)


@_rule("_SliceUpdate")
def _slice_update(op: Op, x: Operand, value: Operand) -> Axes:
    whole, window = _window_axes(op, x)
    return Axes([whole, window[len(window) - value.rank :]], whole)


@_rule("_DynamicSlice")
def _dynamic_slice(op: Op, x: Operand, begin: Operand) -> Axes:
    labels = _all_but(x.rank, [a for a in range(x.rank) if op.attrs["size"][a] != x.shape[a]])
    return Axes([labels], labels)


@_rule("_SlidingWindows")
def _sliding_windows(op: Op, x: Operand) -> Axes:
    labels = _all_but(x.rank, [op.attrs["axis"]])
    return Axes([labels], [*labels, None])


@_rule("StridedSlice")
def _strided_slice(op: Op, x: Operand, *bounds: Operand) -> Axes:
    """Only slices whose bounds are computed are left as this op."""
    strides, attrs = bounds[2].constant.tolist(), op.attrs
    takes_an_axis = ~(attrs["ellipsis_mask"] | attrs["new_axis_mask"])
    spare = x.rank - sum(takes_an_axis >> entry & 1 for entry in range(len(strides)))
    labels: list[Hashable] = []
    output: list[Hashable] = []
    for entry, stride in enumerate(strides):
        bit = 1 << entry
        if attrs["ellipsis_mask"] & bit:
            added: Labels = range(len(labels), len(labels) + spare)
        elif attrs["new_axis_mask"] & bit:
            output.append(None)
            continue
        elif attrs["shrink_axis_mask"] & bit:
            labels.append(None)
            continue
        else:
            is_whole = attrs["begin_mask"] & attrs["end_mask"] & bit and stride == 1
            added = [len(labels) if is_whole else None]
        labels += added
        output += added
    rest = range(len(labels), x.rank)
    return Axes([[*labels, *rest]], [*output, *rest])


@_rule("_Index")
def _index(op: Op, x: Operand, index: Operand) -> Axes:
    labels = _all_but(x.rank, [op.attrs["axis"]])
    return Axes([labels], _without_none(labels))


@_rule("_IndexUpdate")
def _index_update(op: Op, x: Operand, index: Operand, value: Operand) -> Axes:
    labels = _all_but(x.rank, [op.attrs["axis"]])
    return Axes([labels, (), _without_none(labels)[x.rank - 1 - value.rank :]], labels)


# A list has the axes of the tensor that stacking it would give.


@_rule("TensorListFromTensor TensorListStack TensorListGather TensorListResize")
@_rule("TensorListScatter TensorListScatterV2")
def _whole_list(op: Op, x: Operand, *others: Operand) -> Axes:
    labels = _all_but(x.rank, [0])
    return Axes([labels], labels)


@_rule("TensorListGetItem")
def _list_item(op: Op, items: Operand, *others: Operand) -> Axes:
    labels = _all_but(items.rank, [0])
    return Axes([labels], labels[1:])


@_rule("TensorListSetItem TensorListPushBack")
def _list_update(op: Op, items: Operand, *others: Operand) -> Axes:
    labels = _all_but(others[-1].rank + 1, [0])
    return Axes([labels, *[()] * (len(others) - 1), labels[1:]], labels)
