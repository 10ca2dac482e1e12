"""`z[mask] = f(x[mask])` for an elementwise `f`, as `np.where(mask, f(x), z)`.

That has fixed shapes and no gather or scatter, so it compiles into one loop. Where the mask is
false, `f` is given one of the chosen elements, so that it makes no NaN that the user's would not.
"""

from __future__ import annotations

import functools

from repertory.graph.graph import Edge
from repertory.graph.value import Value
from repertory.kernels.elementwise import Elementwise
from repertory.tracer.array import TracedArray, op, traced, wrap
from repertory.tracer.rules.table import np
from repertory.tracer.trace import active_trace

_MAX_NODES = 100
_SAFE_FOR_INTEGERS = frozenset({"AddV2", "Sub", "Mul", "Neg", "Abs", "Maximum", "Minimum", "Cast"})


def note_selection(chosen: TracedArray, x: TracedArray, mask: TracedArray) -> None:
    """`chosen` is `x[mask]`."""
    if x.is_static and x.size and mask.sizes == x.sizes:
        active_trace().selections[chosen.as_value().edge] = (x.as_value(), mask.as_value())


def spread(value: TracedArray, mask: TracedArray) -> TracedArray | None:
    """An array whose selection by `mask` is `value`, if that is easy to make."""
    trace, root = active_trace(), value.as_value()
    if (values := _elementwise_part(root, mask.as_value())) is None:
        return None
    first = np.argmax(mask)

    @functools.cache
    def widened(edge: Edge) -> Value:
        old = values[edge]
        if old.constant is not None:
            return old
        if edge in trace.selections:
            whole = wrap(trace.selections[edge][0])
            filler = np.ravel(whole)[first]
        elif old.shape == ():
            whole = filler = wrap(old)
        else:
            inputs = [widened(operand.edge) for operand in old.operands]
            with trace.builder.scope(source=old.node.source, device=old.node.device):
                return trace.builder.apply(old.node.op, inputs)[0]
        return traced(np.where(mask, whole, op("StopGradient", filler))).as_value()

    return wrap(widened(root.edge))


def _elementwise_part(root: Value, mask: Value) -> dict[Edge, Value] | None:
    """The values behind `root`, if they all come from scalars and selections by `mask`."""
    selections = active_trace().selections
    found: dict[Edge, Value] = {}
    pending = [root]
    while pending and len(found) < _MAX_NODES:
        if (value := pending.pop()).edge in found:
            continue
        found[value.edge] = value
        if value.edge in selections:
            if not _is_same(selections[value.edge][1], mask):
                return None
        elif value.shape != ():
            if value.spec.is_static or not _cannot_fail(value):
                return None
            pending += value.operands
    return None if pending else found


def _cannot_fail(value: Value) -> bool:
    is_safe = value.dtype.kind in "bfc" or value.node.kind in _SAFE_FOR_INTEGERS
    return is_safe and isinstance(value.node.op, Elementwise)


def _is_same(a: Value, b: Value, depth: int = 4) -> bool:
    """Code often works its mask out twice, as in `z[z < 0] = f(z[z < 0])`."""
    if a.edge == b.edge:
        return True
    if not depth or (a.node.kind, a.spec) != (b.node.kind, b.spec):
        return False
    return (
        isinstance(a.node.op, Elementwise)
        and a.node.op.attrs == b.node.op.attrs
        and all(_is_same(p, q, depth - 1) for p, q in zip(a.operands, b.operands, strict=True))
    )
