"""Einstein summation, as transposes and matrix products."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import Op, register
from repertory.graph.tensors import BOOL, NUMERIC, Array, ArrayNamespace
from repertory.graph.value import Value, ops
from repertory.kernels.broadcasting import unbroadcast
from repertory.kernels.elementwise import add_up, broadcast_shapes, conj
from repertory.kernels.layout import shape_of
from repertory.kernels.matmul import batch_matmul, matrix_product

_ELLIPSIS = "."  # Inside this module, one character stands for it.
_SUBSCRIPTS = re.compile(r"[^.,>-]*(?:\.\.\.)?[^.,>-]*")
_MAX_OPERANDS = 64

Label = str | int  # A letter, or the place of an axis under the ellipsis, counted from its end.


class Term(NamedTuple):
    """An array or a value, and the label of each of its axes."""

    tensor: Any
    labels: list[Label]


class ArraySteps:
    """Carries out the steps of a contraction."""

    def __init__(self, xp: ArrayNamespace) -> None:
        self.xp = xp

    def reshape(self, x: Any, shape: list[int]) -> Any:
        return x.reshape(shape)

    def transpose(self, x: Any, order: list[int]) -> Any:
        return x.transpose(order)

    def total(self, x: Any, axes: list[int]) -> Any:
        return add_up(x, tuple(axes))

    def product(self, a: Any, b: Any) -> Any:
        return matrix_product(self.xp, a, b)

    def masked(self, x: Any, mask: Array) -> Any:
        return self.xp.where(mask, x, np.zeros((), x.dtype))

    def diagonal(self, x: Any, first: int, second: int) -> Any:
        """Drop the two axes, and add their diagonal as the last."""
        return x.diagonal(0, first, second)


class GraphSteps(ArraySteps):
    """Adds the same steps to a graph."""

    def reshape(self, x: Any, shape: list[int]) -> Any:
        return ops.Reshape(x, shape)

    def transpose(self, x: Any, order: list[int]) -> Any:
        return ops.Transpose(x, order)

    def total(self, x: Any, axes: list[int]) -> Any:
        return ops.Any(x, axes) if x.dtype == BOOL else ops.Sum(x, axes)

    def product(self, a: Any, b: Any) -> Any:
        return batch_matmul(a, b)

    def masked(self, x: Any, mask: Array) -> Any:
        return ops.SelectV2(mask, x, 0)

    def diagonal(self, x: Any, first: int, second: int) -> Any:
        others = [axis for axis in range(len(x.shape)) if axis not in (first, second)]
        size = x.shape[first]
        moved = self.transpose(x, [*others, first, second])
        flat = self.reshape(moved, [*moved.shape[:-2], size * size])
        return ops.GatherV2(flat, np.arange(size) * (size + 1), len(others))


class Contraction:
    """One evaluation of an equation, for operands of known shapes."""

    def __init__(self, steps: ArraySteps, sizes: dict[Label, int], result: list[Label]) -> None:
        self.steps = steps
        self.sizes = sizes
        self.result = result

    def run(self, terms: list[Term]) -> Any:
        terms = [self._distinct(self._unbroadcast(term)) for term in terms]
        while len(terms) > 1:
            pairs = itertools.combinations(range(len(terms)), 2)
            pair = min(pairs, key=lambda p: self._size({*terms[p[0]].labels, *terms[p[1]].labels}))
            others = [term for index, term in enumerate(terms) if index not in pair]
            needed = {*self.result, *(label for term in others for label in term.labels)}
            terms = [*others, self._join(terms[pair[0]], terms[pair[1]], needed)]
        distinct = list(dict.fromkeys(self.result))
        tensor = self._ordered(self._keep(terms[0], set(distinct)), distinct)
        return tensor if distinct == self.result else self._inflate(tensor)

    def _size(self, labels: Any) -> int:
        return math.prod([self.sizes[label] for label in labels])

    def _shaped(self, tensor: Any, groups: Sequence[Sequence[Label]]) -> Any:
        """Reshape to one axis for each group of labels."""
        shape = [self._size(group) for group in groups]
        return tensor if list(tensor.shape) == shape else self.steps.reshape(tensor, shape)

    def _ordered(self, term: Term, labels: list[Label]) -> Any:
        order = [term.labels.index(label) for label in labels]
        return term.tensor if labels == term.labels else self.steps.transpose(term.tensor, order)

    def _unbroadcast(self, term: Term) -> Term:
        """Drop the axes of size one that stand for longer ones."""
        pairs = zip(term.labels, term.tensor.shape, strict=True)
        labels = [label for label, size in pairs if size == self.sizes[label]]
        return Term(self._shaped(term.tensor, [[label] for label in labels]), labels)

    def _distinct(self, term: Term) -> Term:
        tensor, labels = term
        while repeated := [label for label in labels if labels.count(label) > 1]:
            axes = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
            tensor = self.steps.diagonal(tensor, *axes)
            labels = [label for axis, label in enumerate(labels) if axis not in axes] + repeated[:1]
        return Term(tensor, labels)

    def _keep(self, term: Term, needed: set[Label]) -> Term:
        axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
        tensor = self.steps.total(term.tensor, axes) if axes else term.tensor
        return Term(tensor, [label for label in term.labels if label in needed])

    def _matrices(self, term: Term, batch: list[Label], rows: Any, columns: Any) -> Any:
        stack = [batch] if batch else []
        if term.labels == batch + columns + rows != batch + rows + columns:
            # BLAS reads a transposed matrix as it lies.
            flipped = self._shaped(term.tensor, [*stack, columns, rows])
            return self.steps.transpose(flipped, [0, 2, 1] if batch else [1, 0])
        return self._shaped(self._ordered(term, batch + rows + columns), [*stack, rows, columns])

    def _join(self, a: Term, b: Term, needed: set[Label]) -> Term:
        a, b = self._keep(a, needed | {*b.labels}), self._keep(b, needed | {*a.labels})
        batch = [label for label in a.labels if label in b.labels and label in needed]
        inner = [label for label in a.labels if label not in needed]
        rows = [label for label in a.labels if label not in b.labels]
        columns = [label for label in b.labels if label not in a.labels]
        left, right = (
            self._matrices(a, batch, rows, inner),
            self._matrices(b, batch, inner, columns),
        )
        product = left * right if self._size(inner) == 1 else self.steps.product(left, right)
        labels = batch + rows + columns
        return Term(self._shaped(product, [[label] for label in labels]), labels)

    def _inflate(self, tensor: Any) -> Any:
        """A label that the result repeats puts the values on a diagonal, among zeros."""
        places = np.indices([self.sizes[label] for label in self.result], sparse=True)
        mask = np.ones((), bool)
        groups = []
        for axis, label in enumerate(self.result):
            first = self.result.index(label)
            groups.append([label] if first == axis else [])
            if first != axis:
                mask = mask & (places[first] == places[axis])
        return self.steps.masked(self._shaped(tensor, groups), mask)


def _einsum(operands: list[Value], inputs: Sequence[str], output: str) -> Value:
    equation = f"{','.join(inputs)}->{output}".replace(_ELLIPSIS, "...")
    result: Value = ops._Einsum(operands, equation=equation)
    return result


@register("Einsum _Einsum", "inputs: N * T -> output: T", T=NUMERIC | {BOOL})
class Einsum(Op):
    """Only the axes under an ellipsis broadcast. `_Einsum` may also sum over them."""

    equation: str

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        left, arrow, right = self.equation.replace(" ", "").partition("->")
        parts = [*left.split(","), right]
        if not arrow or not all(map(_SUBSCRIPTS.fullmatch, parts)):
            raise InvalidArgumentError(f"{self.equation!r:.80} should look like '...ij,jk->...ik'")
        *self.inputs, self.output = [part.replace("...", _ELLIPSIS) for part in parts]
        if not len(self.inputs) == len(self.input_dtypes) <= _MAX_OPERANDS:
            raise InvalidArgumentError(
                f"{self.equation!r:.80} was given {len(self.input_dtypes)} operands; it needs one "
                f"for each term, and at most {_MAX_OPERANDS}"
            )
        if unknown := set(self.output) - set(left) - {_ELLIPSIS}:
            raise InvalidArgumentError(f"No input of {self.equation!r} has label {min(unknown)!r}")

    def infer(self, operands: list[Value]) -> list[int]:
        _, sizes, result = self._label(operands)
        return [sizes[label] for label in result]

    def simplify(self, operands: list[Value]) -> Any:
        if not all(operand.spec.is_static for operand in operands):
            return None
        try:
            terms, sizes, result = self._label(operands)
        except InvalidArgumentError:
            return None
        return Contraction(GraphSteps(np), sizes, result).run(terms)

    def kernel(self, xp: ArrayNamespace, operands: list[Array]) -> Array:
        terms, sizes, result = self._label(operands)
        return Contraction(ArraySteps(xp), sizes, result).run(terms)

    def gradient(self, dy: Value, y: Value, operands: list[Value]) -> tuple[list[Value]]:
        return ([self._gradient_of(index, dy, operands) for index in range(len(operands))],)

    def _gradient_of(self, index: int, dy: Value, operands: list[Value]) -> Value:
        x, own = operands[index], self.inputs[index]
        others = [dy, *(conj(other) for i, other in enumerate(operands) if i != index)]
        theirs = [self.output, *(text for i, text in enumerate(self.inputs) if i != index)]
        distinct = "".join(dict.fromkeys(own))
        if _ELLIPSIS in own:  # Broadcasting is undone with those axes in front.
            distinct = _ELLIPSIS + distinct.replace(_ELLIPSIS, "")
            x = _einsum([x], [own], distinct)
        shared = "".join([label for label in distinct if label in "".join(theirs)])
        dx = _einsum(others, theirs, shared)
        if shared != distinct or (_ELLIPSIS in own and _ELLIPSIS not in self.output):
            # Whatever was summed within this operand alone gets the same gradient throughout.
            ones = ops.BroadcastTo(x.builder.constant(1, x.dtype), shape_of(x))
            dx = _einsum([dx, ones], [shared, distinct if _ELLIPSIS in own else own], distinct)
        return _einsum([unbroadcast(dx, x) if _ELLIPSIS in own else dx], [distinct], own)

    def _label(self, operands: list[Any]) -> tuple[list[Term], dict[Label, int], list[Label]]:
        """The operands with their labels, the size of each label, and the result's labels."""
        terms, hidden_shapes = [], []
        sizes: dict[Label, int] = {}
        for operand, text in zip(operands, self.inputs, strict=True):
            before, ellipsis, after = text.partition(_ELLIPSIS)
            hidden = len(operand.shape) - len(before) - len(after)
            if hidden < 0 or (hidden and not ellipsis):
                raise InvalidArgumentError(f"{self.equation!r} does not fit shape {operand.shape}")
            labels: list[Label] = [*before, *range(-hidden, 0), *after]
            hidden_shapes.append(tuple(operand.shape[len(before) : len(before) + hidden]))
            for label, size in zip(labels, operand.shape, strict=True):
                if type(label) is str and sizes.setdefault(label, size) != size:
                    raise InvalidArgumentError(
                        f"Label {label!r} of {self.equation!r} has sizes {sizes[label]} and {size}"
                    )
            terms.append(Term(operand, labels))
        shape = broadcast_shapes(*hidden_shapes)
        sizes.update(zip(range(-len(shape), 0), shape, strict=True))
        before, ellipsis, after = self.output.partition(_ELLIPSIS)
        if shape and not ellipsis and self.definition.name == "Einsum":
            raise InvalidArgumentError(f"The output of {self.equation!r} needs an ellipsis")
        return terms, sizes, [*before, *range(-len(shape) if ellipsis else 0, 0), *after]
