"""`x[key]` and `x[key] = value`.

Slices and Python integers are applied first. The axes that arrays index are then gathered from, or
scattered to, with one array of coordinates.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from repertory.graph.value import Value
from repertory.kernels.slicing import strided_slice, strided_slice_update
from repertory.tracer.array import (
    TracedArray,
    cast,
    fresh,
    holds_traced,
    is_open,
    is_traced,
    is_weak,
    op,
    traced,
    view_of,
    with_sizes,
    wrap,
)
from repertory.tracer.given_dtypes import check_no_width_limit
from repertory.tracer.rules.masked import note_selection, spread
from repertory.tracer.rules.moving_windows import axes_taken, with_moving_windows
from repertory.tracer.rules.table import (
    UFUNC_METHODS,
    Like,
    broadcast_sizes,
    count_of,
    np,
    op_with_sizes,
    renewed,
    require,
    unsupported,
    writable,
)
from repertory.tracer.rules.ufuncs import checked_cast
from repertory.tracer.trace import active_trace
from repertory.tracer.user_code import user_line

_ALL = slice(None)
_PUT = "TensorScatterUpdate"
_NOT_AN_INDEX = (
    "only integers, slices (`:`), ellipsis (`...`), numpy.newaxis (`None`) and integer or boolean "
    "arrays are valid indices"
)


def _read_entry(entry: Any) -> Any:
    """An int, a slice, None, Ellipsis, a plain array or a traced one."""
    if entry is None or entry is Ellipsis:
        return entry
    if type(entry) is slice:
        step = None if entry.step is None else operator.index(entry.step)
        return slice(_read_bound(entry.start), _read_bound(entry.stop), step)
    if holds_traced(entry):
        array = renewed(traced(entry))  # Later writes to the index must not show.
        if array.dtype.kind not in "biu":
            raise IndexError(_NOT_AN_INDEX)
        if array.as_value().constant is None:
            return array
        entry = array.known("")
    if not isinstance(entry, bool | np.bool_ | np.ndarray) and hasattr(entry, "__index__"):
        return operator.index(entry)
    array = np.asarray(entry)
    if array.dtype.kind not in "biu":
        if array.size or isinstance(entry, np.ndarray):
            raise IndexError(_NOT_AN_INDEX)
        return array.astype(np.int64)
    return array


def _read_bound(bound: Any) -> Value | int | None:
    if is_open(bound) and bound.dtype.kind in "iu" and not bound.ndim:
        if bound.dtype == np.uint64:
            bound = np.minimum(bound, np.iinfo(np.int64).max)
        return cast(bound, np.int64).as_value()
    return None if bound is None else operator.index(bound)


def _length(entry: slice, size: int | None) -> int | None:
    is_known = size is not None and Value not in (type(entry.start), type(entry.stop))
    return len(range(size or 0)[entry]) if is_known else None


def _is_mask(entry: Any) -> bool:
    return hasattr(entry, "dtype") and entry.dtype.kind == "b"


class Index:
    """A key, checked against an array's shape."""

    def __init__(self, key: Any, x: TracedArray) -> None:
        self._x, shape = x, x.sizes
        entries = [_read_entry(entry) for entry in (key if type(key) is tuple else (key,))]
        ellipses = [position for position, entry in enumerate(entries) if entry is Ellipsis]
        spare = len(shape) - sum(map(axes_taken, entries))
        if len(ellipses) > 1:
            raise IndexError("an index can only have a single ellipsis ('...')")
        if spare < 0:
            raise IndexError(
                f"too many indices for array: array is {len(shape)}-dimensional, but "
                f"{len(shape) - spare} were indexed"
            )
        arrays = [entry for entry in entries if hasattr(entry, "dtype")]
        self.is_view = all(is_traced(a) and a.is_scalar and not _is_mask(a) for a in arrays)
        self.has_ellipsis = bool(ellipses)
        self.basic: list[Any] = []  # Leaves whole the axes that arrays index.
        self.axes: list[int] = []  # Those axes, after the basic index.
        self.coordinates: list[Any] = []
        self._sizes: list[Any] = []  # After the basic index.
        self._shape = shape
        self._axis = 0
        for entry in entries if ellipses else [*entries, Ellipsis]:
            for item in [_ALL] * spare if entry is Ellipsis else [entry]:
                self._add(item)
        # NumPy counts an integer among the arrays when it decides where their axes go.
        advanced = [i for i, e in enumerate(entries) if type(e) is int or hasattr(e, "dtype")]
        is_together = not advanced or advanced[-1] - advanced[0] + 1 == len(advanced)
        self.position = self.axes[0] if self.axes and is_together else 0
        """Where the arrays' broadcast shape goes in the result."""

    def _add(self, entry: Any) -> None:
        size = self._shape[self._axis] if axes_taken(entry) else 1
        if entry is None or type(entry) is slice:
            self.basic.append(entry)
            self._axis += entry is not None
            self._sizes.append(size if entry is None else _length(entry, size))
        elif type(entry) is int:
            self.basic.append(entry if size is None else int(self._in_range(np.asarray(entry))))
            self._axis += 1
        elif not _is_mask(entry):
            is_open = is_traced(entry) or size is None
            self._add_coordinates(entry if is_open else self._in_range(entry))
        elif not entry.ndim:
            self.basic.append(None)
            self.axes.append(len(self._sizes))
            self.coordinates.append(traced(np.nonzero(entry.reshape(1))[0]))
            self._sizes.append(1)
        else:
            covered = self._shape[self._axis : self._axis + entry.ndim]
            sizes = traced(entry).sizes
            for own, (size, wanted) in enumerate(zip(sizes, covered, strict=True)):
                if None in (size, wanted):
                    fits = count_of(traced(entry), own) == count_of(self._x, self._axis + own)
                    entry = require(traced(entry), fits, "boolean index did not match the array")
                elif size not in (0, wanted):
                    raise IndexError(f"boolean index of shape {sizes} did not match {covered}")
            for coordinates in np.nonzero(entry):
                self._add_coordinates(coordinates)

    def _add_coordinates(self, coordinates: Any) -> None:
        self.basic.append(_ALL)
        self.axes.append(len(self._sizes))
        self.coordinates.append(cast(coordinates, np.int64))
        self._sizes.append(self._shape[self._axis])
        self._axis += 1

    def _in_range(self, indices: Any) -> Any:
        size = self._shape[self._axis]
        if (outside := (indices < -size) | (indices >= size)).any():
            raise IndexError(
                f"index {indices[outside].flat[0]} is out of bounds for axis {self._axis} with "
                f"size {size}"
            )
        indices = indices.astype(np.int64)
        return np.where(indices < 0, indices + size, indices)

    @property
    def _is_whole(self) -> bool:
        return all(type(entry) is slice and entry == _ALL for entry in self.basic)

    def _window(self, x: TracedArray) -> TracedArray:
        if self._is_whole:
            return x
        return with_sizes(wrap(strided_slice(_located(x), self.basic)), self._sizes)

    def _with_window(self, x: TracedArray, window: TracedArray) -> TracedArray:
        return window if self._is_whole else self._updated(x, window)

    def _updated(self, x: TracedArray, value: TracedArray) -> TracedArray:
        updated = strided_slice_update(_located(x), self.basic, value.as_value())
        return with_sizes(wrap(updated), x.sizes)

    @property
    def _other_sizes(self) -> list[Any]:
        return [size for axis, size in enumerate(self._sizes) if axis not in self.axes]

    @property
    def _is_one_point(self) -> bool:
        return not any(coordinates.ndim for coordinates in self.coordinates)

    def _wrapped(self, window: TracedArray) -> list[TracedArray]:
        pairs = zip(self.coordinates, self.axes, strict=True)
        return [wrapped(coordinates, count_of(window, axis)) for coordinates, axis in pairs]

    def _narrowed(self, window: TracedArray) -> list[TracedArray]:
        """The window, and what is left of it after each scalar index, from the last."""
        stages = [window]
        for axis, place in zip(self.axes[::-1], self.coordinates[::-1], strict=True):
            sizes = stages[-1].sizes[:axis] + stages[-1].sizes[axis + 1 :]
            stages.append(op_with_sizes(sizes, "_Index", stages[-1], place, axis=axis))
        return stages

    def _stacked(self, window: TracedArray) -> TracedArray:
        arrays = self._wrapped(window)
        try:
            sizes = broadcast_sizes(*(array.sizes for array in arrays))
        except ValueError as error:
            raise IndexError(f"indexing arrays could not be broadcast together: {error}") from None
        if all(array.is_static for array in arrays):
            arrays = [np.broadcast_to(array, sizes) for array in arrays]
        elif len(arrays) > 1:
            zeros = sum(array * 0 for array in arrays)
            arrays = [array + zeros for array in arrays]
        return with_sizes(op("Pack", arrays, axis=-1), (*sizes, len(arrays)))

    def read(self, x: TracedArray) -> TracedArray:
        window = self._window(x)
        if self._is_one_point:
            return self._narrowed(window)[-1]
        if len(self.axes) == 1 and self.position == self.axes[0]:
            return gather(window, self._wrapped(window)[0], self.position)
        points, count = self._stacked(window), len(self.axes)
        front = np.moveaxis(window, self.axes, range(count))
        sizes = points.sizes[:-1] + front.sizes[count:]
        picked = op_with_sizes(sizes, "GatherNd", front, points)
        leading = range(points.ndim - 1)
        return traced(np.moveaxis(picked, leading, [self.position + i for i in leading]))

    def write(self, x: TracedArray, value: TracedArray, scatter: str = _PUT) -> TracedArray:
        """What `x` holds afterwards. `value` has its dtype."""
        window = self._window(x)
        if not (window.is_static or self.axes or scatter != _PUT):
            return self._updated(x, _without_spare_axes(value, window.ndim))
        if not window.is_static and (None in self._other_sizes or not self.axes):
            raise unsupported("this write to a part whose size depends on values", "Use np.where")
        if self._is_one_point:
            *stages, old = self._narrowed(window)
            value = fitted(value, old.shape)
            value = value if scatter == _PUT else _COMBINERS[scatter](old, value)
            for whole, axis, place in zip(stages[::-1], self.axes, self.coordinates, strict=True):
                value = op_with_sizes(whole.sizes, "_IndexUpdate", whole, place, value, axis=axis)
            return self._with_window(x, value)
        points, count = self._stacked(window), len(self.axes)
        front = np.moveaxis(window, self.axes, range(count))
        rest, leading = front.sizes[count:], range(points.ndim - 1)
        sizes = rest[: self.position] + points.sizes[:-1] + rest[self.position :]
        value = fitted(value, sizes, points)
        updates = np.moveaxis(value, [self.position + i for i in leading], leading)
        front = op_with_sizes(front.sizes, scatter, front, points, updates)
        return self._with_window(x, np.moveaxis(front, range(count), self.axes))


def _located(x: TracedArray) -> Value:
    """For ops that are added without `op`, which notes the user's line."""
    active_trace().builder.source = user_line()
    return x.as_value()


def wrapped(indices: TracedArray, size: Like) -> TracedArray:
    """TensorFlow refuses negative indices. One that is out of range stays so."""
    if _is_never_negative(indices.as_value()):
        return indices
    return traced(np.where((indices < 0) & (indices >= -size), indices + size, indices))


def _is_never_negative(value: Value) -> bool:
    if value.constant is not None:
        return bool((value.constant >= 0).all())
    source = value.operands[0] if value.node.kind in ("GatherV2", "StridedSlice") else value
    return source.node.kind in ("_ArgMax", "_ArgMin", "_ArgSort", "Where")


def gather(x: TracedArray, indices: TracedArray, axis: int) -> TracedArray:
    """`indices` are not negative."""
    sizes = x.sizes[:axis] + indices.sizes + x.sizes[axis + 1 :]
    return traced(op_with_sizes(sizes, "GatherV2", x, indices, axis))


def _without_spare_axes(value: TracedArray, ndim: int) -> TracedArray:
    while value.ndim > ndim and value.sizes[0] == 1:
        value = value[0]
    return value


def fitted(value: TracedArray, sizes: Sequence[Any], points: Like = None) -> TracedArray:
    """Broadcast what is assigned. A size that is None is the number of `points`."""
    value = _without_spare_axes(value, len(sizes))
    if None not in sizes:
        return traced(np.broadcast_to(value, sizes))
    count = op("GatherV2", op("Shape", points, out_type=np.int64), points.sizes.index(None), 0)
    wanted = op("Pack", [count if size is None else traced(size) for size in sizes])
    return traced(op_with_sizes(sizes, "BroadcastTo", value, wanted))


def _is_wide_mask(key: Any, x: TracedArray) -> bool:
    """Whether `key` is a mask of several leading axes, which is quicker to apply as one."""
    is_mask = is_traced(key) and _is_mask(key) and key.ndim > 1
    return is_mask and x.is_static and key.sizes == x.shape[: key.ndim]


def _merged(x: TracedArray, mask: TracedArray) -> Any:
    return np.reshape(x, (mask.size, *x.shape[mask.ndim :]), copy=True)


def get_item(x: TracedArray, key: Any) -> Any:
    if x.is_weak:
        raise TypeError(f"{x.__class__.__name__!r} object is not subscriptable")
    if is_traced(key) and _is_mask(key):
        whole, mask = (_merged(x, key), np.ravel(key)) if _is_wide_mask(key, x) else (x, key)
        chosen = fresh(Index(mask, whole).read(whole))
        note_selection(chosen, x, key)
        return chosen
    x, key = with_moving_windows(x, key)
    index = Index(key, x)
    result = view_of(x, index.read, index.write) if index.is_view else fresh(index.read(x))
    return result if result.ndim or index.has_ellipsis else wrap(result.as_value())


def assignable(value: Like, dtype: Any) -> TracedArray:
    """Assignment casts as `astype` does, except that a Python number has to fit."""
    if is_weak(value) and traced(value).dtype.kind == "c" and dtype.kind not in "bc":
        raise TypeError(f"a complex number cannot be assigned to an array of {dtype}")
    if dtype.kind == "O":
        check_no_width_limit()
    return checked_cast(value, dtype)


def set_item(x: TracedArray, key: Any, value: Like) -> None:
    x, key = with_moving_windows(writable(x), key)
    if type(key) is tuple and len(key) == 1:
        (key,) = key
    value = assignable(value, x.dtype)
    entries = key if type(key) is tuple else (key,)
    masks = [i for i, entry in enumerate(entries) if is_traced(entry) and _is_mask(entry)]
    others_are_whole = all(type(e) is slice and e == _ALL for e in entries if not is_traced(e))
    if len(masks) == 1 == sum(map(is_traced, entries)) and others_are_whole:
        mask, start = entries[masks[0]], masks[0]
        trailing = x.ndim - start - mask.ndim
        if mask.sizes == x.sizes[start : start + mask.ndim] and value.ndim <= trailing:
            # The value is the same at every place, so the shapes can stay fixed.
            value = fitted(value, x.sizes[x.ndim - value.ndim :])
            mask = mask[(..., *[None] * trailing)] if trailing else mask
            x.write(np.where(mask, value, x).as_value())
            return
        is_selection = mask.sizes == x.sizes and not start and not value.is_static
        if is_selection and (everywhere := spread(value, mask)) is not None:
            x.write(np.where(mask, everywhere, x).as_value())
            return
    if _is_wide_mask(key, x):
        merged = _merged(x, key)
        changed = Index(np.ravel(key), merged).write(merged, value).reshape(x.shape)
    else:
        changed = Index(key, x).write(x, value)
    x.write(changed.as_value())


SCATTERS = {
    np.add: "TensorScatterAdd",
    np.subtract: "TensorScatterSub",
    np.maximum: "TensorScatterMax",
    np.minimum: "TensorScatterMin",
}
_COMBINERS = {name: ufunc for ufunc, name in SCATTERS.items()}


def at(ufunc: Any, x: Like, key: Any, operand: Like = None) -> Any:
    if ufunc not in SCATTERS:
        return NotImplemented
    target = writable(x)
    dtype = np.result_type(target, operand)
    if target.dtype.kind == "b" or (dtype != target.dtype and dtype.kind != target.dtype.kind):
        raise unsupported(f"np.{ufunc.__name__}.at of {dtype} into {target.dtype}", "Use .astype()")
    updated = Index(key, x).write(x, assignable(operand, x.dtype), SCATTERS[ufunc])
    return target.write(updated.as_value())


UFUNC_METHODS["at"] = at
