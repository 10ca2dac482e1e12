"""A tensor of a graph that is being built, and `ops`, which makes new ones from it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from repertory.errors import InternalError
from repertory.graph.graph import Edge, Node
from repertory.graph.tensors import Array, DType, TensorSpec

if TYPE_CHECKING:
    from repertory.graph.builder import Builder


class Value:
    """The arithmetic operators add TensorFlow's ops, so a Python number takes the value's dtype."""

    __slots__ = ("builder", "edge", "node", "spec")
    __array_ufunc__ = None

    def __init__(self, builder: Builder, node: Node, slot: int) -> None:
        self.builder = builder
        self.node = node
        self.edge = tuple.__new__(Edge, (node.name, slot))  # Twice as quick as Edge(...).
        self.spec: TensorSpec = node.specs[slot]

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def shape(self) -> Any:
        """A `Shape`. Inside `Op.infer` it is always a tuple of ints."""
        return self.spec.shape

    @property
    def constant(self) -> Array:
        """The array, if this is a constant, and otherwise None."""
        op = self.node.op
        return op.attrs["value"] if op.definition.name == "Const" else None

    @property
    def operands(self) -> list[Value]:
        """The inputs of the node that makes this value."""
        return [self.builder.value(edge) for edge in self.node.inputs]

    def __repr__(self) -> str:
        return f"<Value {self.edge}: {self.spec}>"

    def _apply(self, op: str, *inputs: Any) -> Value:
        result: Value = self.builder.add(op, *inputs)
        return result

    def __neg__(self) -> Value:
        return self._apply("Neg", self)

    def __add__(self, other: Any) -> Value:
        return self._apply("AddV2", self, other)

    def __radd__(self, other: Any) -> Value:
        return self._apply("AddV2", other, self)

    def __sub__(self, other: Any) -> Value:
        return self._apply("Sub", self, other)

    def __rsub__(self, other: Any) -> Value:
        return self._apply("Sub", other, self)

    def __mul__(self, other: Any) -> Value:
        return self._apply("Mul", self, other)

    def __rmul__(self, other: Any) -> Value:
        return self._apply("Mul", other, self)

    def __truediv__(self, other: Any) -> Value:
        return self._apply("RealDiv", self, other)

    def __rtruediv__(self, other: Any) -> Value:
        return self._apply("RealDiv", other, self)


class _Ops:
    """`ops.MatMul(a, b, transpose_a=True)` adds a node to the graph that its inputs are in."""

    def __getattr__(self, op: str) -> Callable[..., Any]:
        def add(*inputs: Any, **attrs: Any) -> Any:
            for group in inputs:
                for item in group if type(group) in (list, tuple) else (group,):
                    if type(item) is Value:
                        return item.builder.add(op, *inputs, **attrs)
            raise InternalError(f"No input of {op} is in a graph; use Builder.add")

        return add


ops = _Ops()
