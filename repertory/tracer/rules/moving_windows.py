"""Slices such as `x[i : i + 3]` and `x[i * n : (i + 1) * n]`: the place is traced, the size not."""

from __future__ import annotations

from typing import Any, NamedTuple

from repertory.graph.graph import Edge
from repertory.graph.value import Value
from repertory.tracer.array import TracedArray, cast, is_traced, traced, view_of
from repertory.tracer.rules.table import np, require
from repertory.tracer.trace import active_trace

_MAX_STEPS = 8


class _Line(NamedTuple):
    """`unknown * scale + offset`"""

    unknown: Edge
    scale: int = 1
    offset: int = 0


def _as_line(value: Value, steps: int = _MAX_STEPS) -> _Line:
    kind, operands = value.node.kind, value.operands
    if steps and kind == "_Require":
        return _as_line(operands[0], steps - 1)
    if steps and kind in ("AddV2", "Sub", "Mul") and value.dtype.kind == "i":
        left, right = operands
        if left.constant is not None and kind != "Sub":
            left, right = right, left
        if right.constant is not None:
            (unknown, scale, offset), n = _as_line(left, steps - 1), int(right.constant)
            if kind == "Mul":
                return _Line(unknown, scale * n, offset * n)
            return _Line(unknown, scale, offset + (n if kind == "AddV2" else -n))
    return _Line(value.edge)


def _size_of(entry: Any) -> int | None:
    """None unless this is such a slice, and tracing again for a scalar's value would not do."""
    if type(entry) is not slice or entry.step is not None:
        return None
    bounds = (entry.start, entry.stop)
    if not all(is_traced(x) and x.dtype.kind == "i" and not x.ndim for x in bounds):
        return None
    start, stop = (_as_line(bound.as_value()) for bound in bounds)
    if start[:2] != stop[:2] or stop.offset <= start.offset:
        return None
    return (
        None
        if active_trace().scalars_behind(entry.start.as_value())
        else stop.offset - start.offset
    )


def with_moving_windows(x: TracedArray, key: Any) -> tuple[TracedArray, Any]:
    """A view of `x` through each such slice, and the key that is left to apply."""
    entries = list(key) if type(key) is tuple else [key]
    for position, entry in enumerate(entries):
        if (size := _size_of(entry)) is not None:
            is_after_dots = any(other is Ellipsis for other in entries[:position])
            if is_after_dots:
                axis = x.ndim - sum(map(axes_taken, entries[position:]))
            else:
                axis = sum(map(axes_taken, entries[:position]))
            x = _window(x, axis, cast(entry.start, np.int64), size)
            entries[position] = slice(None)
            key = tuple(entries)
    return x, key


def axes_taken(entry: Any) -> int:
    if entry is None or entry is Ellipsis:
        return 0
    if type(entry) in (list, bool):
        entry = traced(entry)
    return int(entry.ndim) if hasattr(entry, "dtype") and entry.dtype.kind == "b" else 1


def _window(x: TracedArray, axis: int, start: TracedArray, size: int) -> TracedArray:
    fits = (start >= 0) & (start <= x.shape[axis] - size)
    message = "A slice with traced bounds has to lie inside the array, from 0 up. Pad the array"
    key = (*[slice(None)] * axis, require(traced(start), fits, message) + np.arange(size))

    def put(whole: TracedArray, part: TracedArray) -> Any:
        changed = np.copy(whole)
        changed[key] = part
        return changed

    return view_of(x, lambda whole: whole[key], put)
