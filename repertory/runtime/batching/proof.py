"""Shows that a function gives each row of a batch what it would give that row alone."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from repertory.errors import InvalidArgumentError
from repertory.graph import trees
from repertory.graph.graph import Graph
from repertory.graph.instantiate import instantiate
from repertory.graph.linking import link
from repertory.graph.passes import specialize
from repertory.graph.tensors import Shape, TensorSpec
from repertory.kernels.variables import VariableOp
from repertory.runtime.batching.facts import Fact
from repertory.runtime.batching.places import Place
from repertory.runtime.batching.rows import RowFollower
from repertory.runtime.batching.terms import Term, Terms
from repertory.tracer.function_object import Bound, ConcreteFunction

_OPAQUE = "If you know that it treats each row by itself, pass assume_independent=True"
_ALONE = "Call it with runtime.run, or move that step out of the batched function"


class NotBatchable(InvalidArgumentError):
    pass


def refusal(name: str, reason: str, advice: str = _ALONE) -> NotBatchable:
    return NotBatchable(f"Cannot batch {name}: {reason}. {advice}.")


_linked: weakref.WeakKeyDictionary[ConcreteFunction, Graph] = weakref.WeakKeyDictionary()


def _link(concrete: ConcreteFunction) -> Graph:
    if (graph := _linked.get(concrete)) is None:
        library = concrete.library
        graph = _linked[concrete] = link(instantiate(library, concrete.ref), library)
    return graph


def require_stateless(name: str, concrete: ConcreteFunction, *, trust_opaque: bool) -> None:
    """Reading a variable or a table is fine: a call alone would see some such snapshot too."""
    for path in concrete.context_vars:
        reason = f"it reads {path}, a ContextVar, which each caller may have set differently"
        raise refusal(name, reason, "Pass its value as an argument")
    for inner in _link(concrete).graphs():
        for node in inner.nodes:
            op, where = node.op, node.describe(inner.name)
            only_reads = isinstance(op, VariableOp) and not op.writes_variables
            if op.blocking or (op.resumable and not _holds_graphs(op)):
                if not trust_opaque:
                    raise refusal(name, f"{where} cannot be looked into, and may mix rows", _OPAQUE)
            elif op.stateful and not only_reads and node.kind != "Assert":
                raise refusal(name, f"it is stateful, at {where}")


def _holds_graphs(op: Any) -> bool:
    return bool(op.functions) and all(isinstance(function, Graph) for function in op.functions)


class _Followed(NamedTuple):
    results: list[Fact]
    checks: list[Fact]
    moves: list[tuple[Hashable, str]]
    reordered: dict[Term, str]
    packing: Hashable


class Proof:
    """Made from a function's traces for one row and for two; `extend` takes in further sizes."""

    def __init__(self, name: str, one: Bound, two: Bound) -> None:
        self._name = name
        self._terms = Terms()
        if len(one[1]) != len(two[1]):
            raise refusal(name, "what it reads of its arguments depends on the number of rows")
        self._batched = [a.shape != b.shape for a, b in zip(one[1], two[1], strict=True)]
        self._one = self._follow(1, one)
        self._terms.is_closed = True
        self._two = self._follow(2, two)
        self.widths = self._widths(2, self._two)
        """For each flat result, how much of axis 0 a row has, or None if every caller gets all."""

    def extend(self, rows: int, bound: Bound) -> None:
        followed = self._follow(rows, bound)
        widths = self._widths(rows, followed)
        for mine, theirs in itertools.zip_longest(followed.moves, self._two.moves):
            if mine is None or theirs is None or mine[0] != theirs[0]:
                raise self._depends_on_size((mine or theirs)[1], 2, rows)
        if widths != self.widths:
            raise self._depends_on_size("the shape of its result", 2, rows)

    def _follow(self, rows: int, bound: Bound) -> _Followed:
        concrete, tensors = bound
        generic = _link(concrete)
        require_stateless(self._name, concrete, trust_opaque=False)
        if len(tensors) != len(self._batched):
            raise self._depends_on_size("what it reads of its arguments", 1, rows)
        specs = [
            TensorSpec(tensor.dtype, tensor.shape, declared.content)
            for tensor, declared in zip(tensors, generic.input_specs, strict=True)
        ]
        follower = RowFollower(rows, self._terms)
        results = follower.follow(specialize(generic, specs, lower=True), self._batched)
        leaves, structure = trees.flatten(concrete.pack(range(len(results))))
        packing = (structure, trees.exact_key(tuple(leaves)))
        return _Followed(results, follower.checks, follower.moves, follower.reordered, packing)

    def _widths(self, rows: int, many: _Followed) -> list[int | None]:
        for fact in [*many.results, *(x for x in many.checks if not x.holds_for_all)]:
            if fact.mixed:
                is_unknown = fact.mixed.endswith("not known to keep rows apart")
                raise refusal(self._name, fact.mixed, _OPAQUE if is_unknown else _ALONE)
        one = self._one
        if many.packing != one.packing or len(many.checks) != len(one.checks):
            raise self._depends_on_size("what it returns or checks", 1, rows)
        for mine, theirs in zip(many.results + many.checks, one.results + one.checks, strict=True):
            if mine.term != theirs.term:
                where = mine.term if type(mine.term) is str else ""
                raise self._depends_on_size(where or "its result", 1, rows)
        pairs = zip(many.results, one.results, strict=True)
        widths = [self._width(rows, fact, alone.shape) for fact, alone in pairs]
        for term in many.reordered.keys() ^ one.reordered.keys():
            raise self._depends_on_size((many.reordered | one.reordered)[term], 1, rows)
        return widths

    def _width(self, rows: int, fact: Fact, alone: Shape) -> int | None:
        if fact.is_shared and fact.shape == alone:
            return None
        if alone and (width := alone[0]) and fact.shape == (rows * width, *alone[1:]):
            place = Place(0, width)
            if fact.place == place or (fact.is_shared and fact.is_alike_at(place, rows)):
                return width
        raise refusal(
            self._name,
            f"a result has shape {_sizes(alone)} for one row and {_sizes(fact.shape)} for {rows}, "
            "and does not hold the rows one after another along axis 0",
        )

    def _depends_on_size(self, what: str, fewer: int, more: int) -> NotBatchable:
        return refusal(
            self._name,
            f"{what} depends on the number of rows: it differs between {fewer} and {more}",
        )


def _sizes(shape: Sequence[int | None] | None) -> str:
    return "unknown" if shape is None else str(tuple(shape))
