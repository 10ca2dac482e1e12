"""What a node does to one row, in words that are the same at every batch size.

Two graphs that keep rows apart may still differ: `x / len(x)` divides by another constant in each.
So every value gets a *term*, a number that stands for its op and its inputs' terms. Whatever only
moves elements about passes its input's term on, since a batch of one is simplified differently.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

from repertory.graph.attrs import attr_key
from repertory.graph.op import Op

Term: TypeAlias = int | str
"""A string describes the first node that has no counterpart in the graph for one row."""

MOVES = frozenset({"Reshape", "Transpose", "BroadcastTo", "Identity", "Snapshot", "EnsureShape"})
_PRODUCTS = frozenset({"MatMul", "BatchMatMul", "BatchMatMulV2"})
# Inputs and attrs that spell out a shape, and so hold the batch size.
_SHAPE_INPUTS = frozenset({"element_shape", "input_sizes", "shape"})
_SHAPE_ATTRS = frozenset({"shapes"})


class Terms:
    """Made for a batch of one row, and then only consulted for the other sizes."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self.is_closed = False

    def of(self, head: Hashable, parts: Sequence[Term], where: str) -> Term:
        key = (head, *parts)
        if not self.is_closed:
            return self._numbers.setdefault(key, len(self._numbers))
        if (number := self._numbers.get(key)) is not None:
            return number
        return next((part for part in parts if type(part) is str and part), where)


def telling_inputs(op: Op) -> list[int]:
    """The positions of the inputs that count towards a term."""
    pairs = zip(op.definition.signature.inputs, op.input_counts, strict=True)
    names = [arg.name for arg, count in pairs for _ in range(count)]
    return [position for position, name in enumerate(names) if name not in _SHAPE_INPUTS]


def head_of(op: Op, first_shape: Any) -> Hashable:
    """The op and those of its attrs that count."""
    kind, attrs = op.definition.name, op.attrs
    if kind in _PRODUCTS:
        return "product"
    if kind in ("_Slice", "_SliceUpdate", "_DynamicSlice") and first_shape is not None:
        ones = (1,) * len(first_shape)
        spans = zip(attrs.get("start", ones), attrs.get("step", ones), attrs["size"], strict=True)
        pairs = zip(spans, first_shape, strict=True)
        return kind, *[span for span, size in pairs if span[1:] != (1, size)]
    return kind, *[attr_key(value) for name, value in attrs.items() if name not in _SHAPE_ATTRS]


def transposes_in(op: Op, inputs: Sequence[Any]) -> list[tuple[int, Sequence[int]]]:
    """Each input whose axes the op reorders, and how. A product may have absorbed a transpose."""
    kind, attrs = op.definition.name, op.attrs
    if kind == "Transpose" and inputs[1].constant is not None:
        return [(0, inputs[1].constant.tolist())]
    flags = ("transpose_a", "transpose_b") if kind == "MatMul" else ("adj_x", "adj_y")
    return [(i, (-1, -2)) for i, flag in enumerate(flags) if kind in _PRODUCTS and attrs[flag]]
