"""Adding one more gradient to a tensor's running total.

The gradient of reading a few elements is nearly all zeros. Adding only to those elements keeps a
loop over the rows of an array, or over embeddings, from touching the whole of it on every trip.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from repertory.graph.graph import Node
from repertory.graph.tensors import INT64, VARIANT
from repertory.graph.value import Value, ops

_SMALL_SHARE = 1 / 8  # Adding a larger slice, padded with zeros, fuses with what comes before.


def added(total: Value | None, gradient: Value) -> Any:
    if total is None:
        return gradient
    return ops.AddN([total, gradient]) if gradient.dtype == VARIANT else total + gradient


def added_where_read(total: Value, node: Node, inputs: Sequence[Value], dy: Value) -> Any:
    """`total` plus the gradient of the first input, or None unless the node indexes that."""
    attrs = node.attrs
    if not (total.spec.is_dense and dy.spec.is_dense):
        return None
    match node.kind:
        case "_Index":
            row = ops._Index(total, inputs[1], axis=attrs["axis"])
            return ops._IndexUpdate(total, inputs[1], row + dy, axis=attrs["axis"])
        case "_Slice" if math.prod(dy.shape) <= _SMALL_SHARE * math.prod(total.shape):
            return ops._SliceUpdate(total, ops._Slice(total, **attrs) + dy, **attrs)
        case "GatherV2" if inputs[2].constant == 0 and not attrs["batch_dims"]:
            vectors = ops.ExpandDims(ops.Cast(inputs[1], DstT=INT64), -1)
            return ops.TensorScatterAdd(total, vectors, dy)
        case "GatherNd":
            policy = attrs["bad_indices_policy"]
            return ops.TensorScatterAdd(total, inputs[1], dy, bad_indices_policy=policy)
    return None
