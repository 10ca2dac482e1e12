"""What the rules of backpropagation share. A gradient of None is one that is zero."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from repertory.graph.tensors import NUMERIC, RESOURCE, TensorSpec
from repertory.graph.value import Value

Pullback: TypeAlias = Callable[[Sequence[Value | None]], Sequence[Value | None]]
"""Builds the gradient of each input from that of each output."""


class Recorded(NamedTuple):
    outputs: list[Value]
    pullback: Pullback


def zeros_like(value: Value) -> Value:
    """A resource has no zero, so it stands for its own gradient."""
    return value if value.dtype == RESOURCE else value.builder.add("ZerosLike", value)


def or_zeros(
    gradients: Sequence[Value | None], values: Sequence[Value], positions: Iterable[int]
) -> list[Value]:
    return [gradients[position] or zeros_like(values[position]) for position in positions]


def placed(values: Sequence[Value], positions: Iterable[int], count: int) -> list[Value | None]:
    """A list of `count` entries, with `values` in these positions."""
    by_position = dict(zip(positions, values, strict=True))
    return [by_position.get(position) for position in range(count)]


def shaped_like(value: Value, spec: TensorSpec) -> Value:
    """Restore a static shape that a call or a loop has hidden, checking it at run time."""
    if value.shape == spec.shape or not spec.is_static or spec.dtype not in NUMERIC:
        return value
    ensured: Value = value.builder.add("EnsureShape", value, shape=spec.shape)
    return ensured
