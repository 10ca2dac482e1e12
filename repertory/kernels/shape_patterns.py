"""Shape requirements written as one letter an axis, for kernels and for composites."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from repertory.errors import InvalidArgumentError
from repertory.graph.op import Op, register
from repertory.graph.tensors import Array, ArrayNamespace, TensorSpec
from repertory.graph.value import Value, ops
from repertory.kernels.layout import are_known


def match_shapes(op_name: str, patterns: str, *tensors: Any) -> dict[str, Any]:
    """Return the size that each letter stands for, or raise.

    `patterns` is like "nc,c,". A digit is that very size, and `*` is one shape of any rank.
    """
    found: dict[str, Any] = {}
    for pattern, tensor in zip(patterns.split(","), tensors, strict=True):
        sizes = (tensor.shape,) if pattern == "*" else tensor.shape
        if len(sizes) != len(pattern) or any(
            size != (int(letter) if letter.isdigit() else found.setdefault(letter, size))
            for letter, size in zip(pattern, sizes, strict=True)
        ):
            wanted = ", ".join(f"[{','.join(each)}]" for each in patterns.split(","))
            given = ", ".join(str(list(each.shape)) for each in tensors)
            raise InvalidArgumentError(f"{op_name} needs shapes like {wanted}, but got {given}")
    return found


def expect_shapes(op: Op, patterns: str, x: Value, *others: Value) -> Value:
    """`x`, once the shapes have been matched. The check is free where they are known."""
    checked: Value = ops._ExpectShapes(x, others, patterns=patterns, owner=op.definition.name)
    return checked


@register("_ExpectShapes", "input: T, others: *Tothers -> output: T")
class ExpectShapes(Op):
    """Keeps the parts of a composite from broadcasting what the whole op would refuse."""

    patterns: str
    owner: str

    def infer(self, x: Value, others: Sequence[Value]) -> TensorSpec:
        match_shapes(self.owner, self.patterns, x, *others)
        return x.spec

    def simplify(self, x: Value, others: Sequence[Value]) -> Value | None:
        return x if accepts(self, x, others) else None

    def kernel(self, xp: ArrayNamespace, x: Array, others: Sequence[Array]) -> Array:
        match_shapes(self.owner, self.patterns, x, *others)
        return x

    def gradient(self, dy: Value, y: Value, x: Value, others: Sequence[Value]) -> tuple[Value]:
        return (dy,)


def accepts(op: Op, *inputs: Any) -> bool:
    """Whether these inputs are known to suit the op, so that `simplify` would hide no error."""
    if not are_known(op, inputs):
        return False
    try:
        op.infer(*inputs)
    except InvalidArgumentError:
        return False
    return True
