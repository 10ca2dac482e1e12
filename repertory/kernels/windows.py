"""The geometry of sliding windows, for convolutions and pools of any rank.

Arrays here are channels-last: [batch, *spatial, channels].
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import Op
from repertory.graph.tensors import Array, ArrayNamespace
from repertory.graph.value import Value, ops

Sizes = tuple[int, ...]
_CHANNELS_FIRST = ("NCHW", "NCDHW", "CHANNELS_FIRST")
_CHANNELS_LAST = ("NHWC", "NDHWC", "CHANNELS_LAST")


class Window(NamedTuple):
    """One entry for each spatial axis.

    Tap `k` of output `i` reads input `i * stride + k * dilation - pad_before`.
    """

    input: Sizes
    sizes: Sizes
    strides: Sizes
    dilations: Sizes
    pads: tuple[tuple[int, int], ...]
    output: Sizes

    @property
    def padded(self) -> Sizes:
        return tuple([size + sum(pad) for size, pad in zip(self.input, self.pads, strict=True)])

    @property
    def interior(self) -> tuple[slice, ...]:
        """Where the input is within its padded form."""
        pairs = zip(self.input, self.pads, strict=True)
        return (slice(None), *[slice(before, before + size) for size, (before, _) in pairs])

    def pad(self, xp: ArrayNamespace, x: Array, fill: Any = 0) -> Array:
        if self.padded == self.input:
            return x
        if xp is not np:
            return xp.pad(x, ((0, 0), *self.pads, (0, 0)), constant_values=fill)
        padded = np.full((len(x), *self.padded, x.shape[-1]), fill, x.dtype)  # np.pad is slow.
        padded[self.interior] = x
        return padded

    def along(self, axis: int, tap: int) -> slice:
        """What one tap reads of a padded axis."""
        start, stride = tap * self.dilations[axis], self.strides[axis]
        return slice(start, start + max((self.output[axis] - 1) * stride + 1, 0), stride)

    def taps(self) -> Iterator[tuple[Sizes, tuple[slice, ...]]]:
        """Each position in the window, with the index of what it reads of the padded input."""
        for tap in itertools.product(*map(range, self.sizes)):
            yield tap, (slice(None), *itertools.starmap(self.along, enumerate(tap)))


@functools.lru_cache(maxsize=1024)
def slide(
    input: Sizes, sizes: Sizes, strides: Sizes, dilations: Sizes, padding: str, explicit: Sizes = ()
) -> Window:
    """`explicit` has each axis's padding before and after, for `padding="EXPLICIT"`."""
    if min(*sizes, *strides, *dilations) < 1:
        raise InvalidArgumentError(
            f"Window sizes {list(sizes)}, strides {list(strides)} and dilations {list(dilations)} "
            "must all be positive"
        )
    pads, output = [], []
    for axis, (size, stride) in enumerate(zip(input, strides, strict=True)):
        reach = (sizes[axis] - 1) * dilations[axis] + 1
        if padding == "SAME":
            count = -(-size // stride)
            total = max((count - 1) * stride + reach - size, 0)
            pad = (total // 2, total - total // 2)
        else:
            pad = (explicit[2 * axis], explicit[2 * axis + 1]) if explicit else (0, 0)
            room = size + sum(pad) - reach + stride
            if room <= -stride:
                raise InvalidArgumentError(
                    f"Computed output size would be negative: a window of {reach} does not fit "
                    f"an input of {size + sum(pad)}"
                )
            count = max(room // stride, 0)
        pads.append(pad)
        output.append(count)
    return Window(input, sizes, strides, dilations, tuple(pads), tuple(output))


def add_at(xp: ArrayNamespace, total: Array, index: Any, addend: Array) -> Array:
    """Add to a slice of an array that the caller made."""
    if xp is not np:
        return total.at[index].add(addend)
    total[index] += addend
    return total


def check_gradient_shape(op: Op, given: Sequence[int], expected: Sequence[int]) -> None:
    if tuple(given) != tuple(expected):
        raise InvalidArgumentError(
            f"{op.definition.name} expected a gradient of shape {list(expected)}, "
            f"but got {list(given)}"
        )


class Windowed(Op):
    """An op with TensorFlow's attrs for windows. Every one of them takes explicit padding."""

    padding: str
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    explicit_paddings: tuple[int, ...] = ()
    data_format: str = "NHWC"
    fresh = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if self.data_format not in _CHANNELS_FIRST + _CHANNELS_LAST:
            raise InvalidArgumentError(f"data_format {self.data_format!r} is not supported")
        if self.padding not in ("SAME", "VALID", "EXPLICIT"):
            raise InvalidArgumentError(f"padding is SAME, VALID or EXPLICIT, not {self.padding!r}")
        if bool(self.explicit_paddings) != (self.padding == "EXPLICIT"):
            raise InvalidArgumentError(
                "explicit_paddings goes with padding='EXPLICIT', and only so"
            )
        if any(amount < 0 for amount in self.explicit_paddings):
            raise InvalidArgumentError("All elements of explicit_paddings must be nonnegative")
        self.channels_first = self.data_format in _CHANNELS_FIRST

    def to_last(self, sizes: Sequence[Any]) -> tuple[Any, ...]:
        """Reorder something that has one entry for each axis, such as a shape."""
        return (sizes[0], *sizes[2:], sizes[1]) if self.channels_first else tuple(sizes)

    def from_last(self, sizes: Sequence[Any]) -> tuple[Any, ...]:
        return (sizes[0], sizes[-1], *sizes[1:-1]) if self.channels_first else tuple(sizes)

    def enter(self, x: Array) -> Array:
        """Put the channels last, and halves in float32, where sums are accurate and quick."""
        x = x.transpose(self.to_last(range(x.ndim))) if self.channels_first else x
        return x.astype(np.float32) if x.dtype == np.float16 else x

    def leave(self, y: Array) -> Array:
        y = y.transpose(self.from_last(range(y.ndim))) if self.channels_first else y
        return y.astype(self.output_dtypes[0], copy=False)

    def spatial(self, name: str, values: Sequence[Any], rank: int, neutral: Any = 1) -> Any:
        """The spatial entries of an attr that has one for each axis."""
        if len(values) != rank:
            raise InvalidArgumentError(f"{name} must specify {rank} dimensions, not {len(values)}")
        batch, *middle, channels = self.to_last(values)
        if batch != neutral or channels != neutral:
            raise InvalidArgumentError(f"{name} in the batch and depth dimensions is not supported")
        return tuple(middle)

    def slide(self, shape: Sequence[int], sizes: Sizes, strides: Sequence[int] = ()) -> Window:
        """The window of these sizes over an input whose shape is in this op's own format."""
        rank = len(sizes) + 2
        if len(shape) != rank or len(self.data_format) in {4, 5} - {rank}:
            raise InvalidArgumentError(
                f"{self.definition.name} cannot slide a {rank - 2}-d window over a "
                f"{self.data_format} input of shape {list(shape)}"
            )
        explicit = self.explicit_paddings
        if explicit:
            pairs = [explicit[start : start + 2] for start in range(0, len(explicit), 2)]
            explicit = sum(self.spatial("explicit_paddings", pairs, rank, (0, 0)), ())
        return slide(
            self.to_last(shape)[1:-1],
            sizes,
            self.spatial("strides", strides or self.strides or (1,) * rank, rank),
            self.spatial("dilations", self.dilations or (1,) * rank, rank),
            self.padding,
            explicit,
        )

    def output_shape(self, shape: Sequence[int], window: Window, channels: int) -> Sizes:
        return self.from_last((shape[0], *window.output, channels))

    @property
    def is_canonical(self) -> bool:
        return self.padding == "EXPLICIT" and not self.channels_first

    def canonical(self, name: str, window: Window, x: Value, *others: Value, **attrs: Any) -> Value:
        """Build the op `name` over `x`, channels-last and with explicit padding."""
        axes = range(len(x.shape))
        x = ops.Transpose(x, self.to_last(axes)) if self.channels_first else x
        y: Value = x.builder.add(
            name,
            x,
            *others,
            strides=(1, *window.strides, 1),
            dilations=(1, *window.dilations, 1),
            padding="EXPLICIT",
            explicit_paddings=(0, 0, *itertools.chain(*window.pads), 0, 0),
            **attrs,
        )
        return ops.Transpose(y, self.from_last(axes)) if self.channels_first else y
