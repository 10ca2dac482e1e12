"""Follows a batch's rows through a graph that is specialised to one batch size.

Mixing them is an error only once it reaches a result or a check.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Hashable, Sequence

import numpy as np

from repertory.graph.attrs import attr_key
from repertory.graph.builder import run_kernel
from repertory.graph.control_flow import branches_of, invariants, loop_of
from repertory.graph.graph import Graph, Node
from repertory.graph.tensors import BOOL, VARIANT, Array, Shape, TensorSpec
from repertory.mailbox.breathing import breathe
from repertory.runtime.batching.axes import Axes, Labels, axes_of
from repertory.runtime.batching.coordinates import TAKE_COORDINATES, by_coordinates
from repertory.runtime.batching.facts import Fact, either
from repertory.runtime.batching.places import Place, essence
from repertory.runtime.batching.terms import (
    MOVES,
    Term,
    Terms,
    head_of,
    telling_inputs,
    transposes_in,
)

_NEW_LISTS = ("TensorListReserve", "EmptyTensorList")
_ANYWHERE = Place(0)  # One row has no place of its own.


def _shape_of(spec: TensorSpec) -> Shape:
    if spec.dtype == VARIANT:
        return None if spec.content is None else spec.content.shape
    return spec.shape


class RowFollower:
    def __init__(self, rows: int, terms: Terms) -> None:
        self._rows = rows
        self._terms = terms
        self.checks: list[Fact] = []
        """The condition of each assertion."""
        self.moves: list[tuple[Hashable, str]] = []
        """How each row's elements are rearranged, and by which node. Terms leave that out."""
        self.reordered: dict[Term, str] = {}
        """The values whose elements change order within a row: all that holds for one row too."""

    def follow(self, graph: Graph, batched: Sequence[bool]) -> list[Fact]:
        arguments = [
            Fact(
                spec.shape,
                self._terms.of(("argument", i), (), ""),
                Place(0) if is_batched else None,
            )
            for i, (spec, is_batched) in enumerate(zip(graph.input_specs, batched, strict=True))
        ]
        return self._graph(graph, arguments)

    def _graph(self, graph: Graph, arguments: Sequence[Fact]) -> list[Fact]:
        pairs = zip(graph.arguments, arguments, strict=True)
        facts = {node.name: [fact] for node, fact in pairs}
        for node in graph.body:
            breathe()
            inputs = [facts[name][slot] for name, slot in node.inputs]
            facts[node.name] = self._node(node, inputs, node.describe(graph.name))
        return [facts[name][slot] for name, slot in graph.outputs]

    def _node(self, node: Node, inputs: list[Fact], where: str) -> list[Fact]:
        if node.kind == "Const":
            return [self._constant(node.attrs["value"])]
        if node.op.can_fold and all(x.constant is not None for x in inputs):
            with contextlib.suppress(Exception):  # Too large to have been folded, at this size.
                arrays = run_kernel(node.op, [x.constant for x in inputs])
                return [self._constant(array) for array in arrays]
        if node.kind == "Assert" or _guards_an_assert(node):
            self.checks.append(inputs[0])
            outcome = Fact((), inputs[0].term, mixed=f"{where} checks the whole batch")
            return [dataclasses.replace(outcome, holds_for_all=True)] * len(node.specs)
        if node.kind == "_Require":
            self.checks.append(inputs[1])
            return [inputs[0]]
        if loop := loop_of(node.op):
            return self._loop(node, *loop, inputs, where)
        if branches := branches_of(node.op):
            if node.kind == "_ShortCutIf":
                return self._graph(branches[1], inputs[1:])
            return self._branches(node, branches, inputs, where)
        return self._plain(node, inputs, where)

    def _constant(self, array: Array) -> Fact:
        if not isinstance(array, np.ndarray):
            return Fact((), self._terms.of(attr_key(array), (), ""))
        return Fact(array.shape, self._terms.of(attr_key(essence(array)), (), ""), constant=array)

    def _plain(self, node: Node, inputs: list[Fact], where: str) -> list[Fact]:
        op, first = node.op, inputs[0] if inputs else Fact(None, 0)
        if node.kind in TAKE_COORDINATES and inputs[1].coordinates:
            inputs, axes = by_coordinates(inputs)
            telling = list(range(len(inputs)))
        else:
            axes = axes_of(op, inputs)
            telling = telling_inputs(op)
        parts = [inputs[position].term for position in telling]
        spans = tuple([_span(inputs[position], axes, position) for position in telling])
        if node.kind == "All":  # It may check the whole batch, and repeats change nothing.
            spans = ()
        head, facts = head_of(op, first.shape), []
        for slot, spec in enumerate(node.specs):
            fact = self._placed(node, _shape_of(spec), inputs, axes, where)
            if node.kind in MOVES and all(x.constant is not None for x in inputs[1:]):
                term = first.term
            else:
                size = self._size_for_a_row(fact) if spec.dtype != VARIANT else None
                term = self._terms.of((head, slot, size, spans), parts, where)
            is_stack = node.kind == "Pack" and op.attrs["axis"] in (-1, len(first.shape or ()))
            coordinates = tuple(inputs) if is_stack else ()
            facts.append(dataclasses.replace(fact, term=term, coordinates=coordinates))
        if node.kind in ("Reshape", "Transpose") and (place := facts[0].place) is not None:
            sizes = [size for axis, size in enumerate(facts[0].shape or ()) if axis != place.axis]
            order = attr_key(inputs[1].constant) if node.kind == "Transpose" else None
            self.moves.append(((place, order, *sizes), where))
        for position, order in transposes_in(op, inputs):
            if self._reorders_a_row(inputs[position], order):
                self.reordered[inputs[position].term] = where
        return facts

    def _reorders_a_row(self, x: Fact, order: Sequence[int]) -> bool:
        if x.mixed or x.shape is None or x.constant is not None:
            return False
        batch = {place.axis for place in ([x.place] if x.place else x.alike or ())}
        rows = [self._rows if axis in batch else 1 for axis in range(x.rank)]
        moved = [axis % x.rank for axis in order if x.shape[axis] != rows[axis]]
        return moved != sorted(moved)

    def _size_for_a_row(self, fact: Fact) -> int | None:
        if fact.is_shared or fact.shape is None or None in fact.shape:
            return None
        return math.prod(fact.shape) // (self._rows if fact.place else 1)  # type: ignore[arg-type]

    def _placed(
        self, node: Node, shape: Shape, inputs: list[Fact], axes: Axes | None, where: str
    ) -> Fact:
        """All about one output but its term."""
        if node.kind in _NEW_LISTS:
            if all(x.is_shared for x in inputs):
                return Fact(shape, 0, alike=None)
        elif all(x.is_shared for x in inputs):
            return Fact(shape, 0, alike=self._alike(node, shape, inputs, axes))
        if self._rows == 1:
            return Fact(shape, 0, _ANYWHERE)
        holds_for_all = node.kind in ("All", "LogicalAnd", "Identity") and shape == ()
        if mixed := [x for x in inputs if x.mixed]:
            holds_for_all &= all(x.holds_for_all for x in mixed)
            return Fact(shape, 0, mixed=mixed[0].mixed, holds_for_all=holds_for_all)
        first = inputs[0]
        if node.kind == "Reshape" and first.place is not None:
            if place := first.place.reshaped(first.shape, shape, self._rows):
                return Fact(shape, 0, place)
        elif axes is None:
            return Fact(shape, 0, mixed=f"{where} is not known to keep rows apart")
        elif place := self._place_after(inputs, axes):
            if all(
                x.is_alike_at(Place(axis, place.inner), self._rows)
                for x, axis in _in_step(inputs, axes, axes.output[place.axis])
                if x.is_shared
            ):
                return Fact(shape, 0, place)
            return Fact(shape, 0, mixed=f"{where} treats a row according to its position")
        return Fact(shape, 0, mixed=f"{where} mixes rows", holds_for_all=holds_for_all)

    def _place_after(self, inputs: list[Fact], axes: Axes) -> Place | None:
        found = set()
        for position, x in enumerate(inputs):
            if x.place is not None:
                labels = axes.inputs[position] if position < len(axes.inputs) else ()
                found.add((_label(labels, x.place.axis), x.place.inner))
        label, inner = found.pop()
        if found or label is None or label not in axes.output:
            return None
        return Place(axes.output.index(label), inner)

    def _alike(
        self, node: Node, shape: Shape, inputs: list[Fact], axes: Axes | None
    ) -> frozenset[Place]:
        rows = self._rows
        if node.kind == "Reshape":
            moved = (p.reshaped(inputs[0].shape, shape, rows) for p in inputs[0].alike_places(rows))
            return frozenset(filter(None, moved))
        if axes is None or shape is None:
            return frozenset()
        return frozenset(
            Place(axis)
            for axis, (label, size) in enumerate(zip(axes.output, shape, strict=False))
            if label is not None
            and size == rows
            and all(x.is_alike_at(Place(a), rows) for x, a in _in_step(inputs, axes, label))
        )

    def _branches(
        self, node: Node, branches: Sequence[Graph], inputs: list[Fact], where: str
    ) -> list[Fact]:
        selector, facts = inputs[0], []
        results = [self._graph(branch, inputs[1:]) for branch in branches]
        for spec, options in zip(node.specs, zip(*results, strict=True), strict=True):
            fact = options[0]
            for option in options:
                fact = either(fact, option, _shape_of(spec), self._rows, where)
            term = self._terms.of("branch", [x.term for x in (selector, *options)], where)
            facts.append(self._steered(dataclasses.replace(fact, term=term), selector, where))
        return facts

    def _loop(
        self, node: Node, cond: Graph, body: Graph, inputs: list[Fact], where: str
    ) -> list[Fact]:
        fixed = invariants(body)
        carried = [i for i in range(len(inputs)) if i not in fixed]
        state = list(inputs)
        for i in carried:
            start = either(inputs[i], inputs[i], _shape_of(node.specs[i]), self._rows, where)
            state[i] = dataclasses.replace(
                start, term=self._terms.of(("carried", i), [inputs[i].term], where)
            )
        notes = len(self.checks), len(self.moves)
        while True:  # Each round can only lose knowledge, so this ends.
            del self.checks[notes[0] :], self.moves[notes[1] :]
            results, before = self._graph(body, state), list(state)
            for i in carried:
                known = inputs[i] if state[i].is_shared and results[i].place else state[i]
                joined = either(known, results[i], state[i].shape, self._rows, where)
                state[i] = dataclasses.replace(joined, term=state[i].term)
            if all(_knowledge(state[i]) == _knowledge(before[i]) for i in carried):
                break
        (more,) = self._graph(cond, state)
        parts = [more.term, *(results[i].term for i in carried)]
        for i in carried:
            term = self._terms.of(("loop", i), parts, where)
            state[i] = self._steered(dataclasses.replace(state[i], term=term), more, where)
        return state

    def _steered(self, fact: Fact, selector: Fact, where: str) -> Fact:
        if selector.is_shared:
            return fact
        if self._rows == 1:
            return Fact(fact.shape, fact.term, _ANYWHERE)
        return Fact(fact.shape, fact.term, mixed=f"{where} decides once for all the rows")


def _knowledge(fact: Fact) -> Hashable:
    return fact.place, bool(fact.mixed), fact.alike


def _label(labels: Labels, axis: int) -> Hashable:
    return labels[axis] if axis < len(labels) else None


def _span(x: Fact, axes: Axes | None, position: int) -> int:
    """How many elements the op works across. A sum of `len(x)` equal terms shows only in this."""
    labels = axes.inputs[position] if axes and position < len(axes.inputs) else ()
    return math.prod(
        [n or 0 for axis, n in enumerate(x.shape or ()) if _label(labels, axis) is None]
    )


def _in_step(inputs: list[Fact], axes: Axes, label: Hashable) -> list[tuple[Fact, int]]:
    pairs = zip(inputs, axes.inputs, strict=False)
    return [(x, labels.index(label)) for x, labels in pairs if label in labels]


def _guards_an_assert(node: Node) -> bool:
    """TensorFlow puts an assertion in the second branch of an If on the same condition."""
    branches = branches_of(node.op)
    return (
        len(branches) == 2
        and any(inner.kind == "Assert" for inner in branches[1].nodes)
        and all(spec[:2] == (BOOL, ()) for spec in node.specs)
    )
