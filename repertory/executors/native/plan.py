"""Lowers graph nodes to statements and steps, by one rule for each op.

A rule makes new buffers and fills them. Once anything has read a buffer, nothing writes to it.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from repertory.errors import InvalidArgumentError, UnimplementedError
from repertory.executors.native.primitives import PRIMITIVES
from repertory.executors.native.steps import Item, Join, Move, Statement
from repertory.executors.native.target import Target
from repertory.executors.native.views import Buffer, View, whole
from repertory.graph.graph import Edge, Graph, Node
from repertory.graph.tensors import (
    BOOL,
    COMPLEX,
    FLOAT32,
    FLOAT64,
    INT64,
    INTEGER,
    Array,
    DType,
    TensorSpec,
)
from repertory.mailbox.breathing import breathe

HALF = np.dtype("float16")
DTYPES = INTEGER | COMPLEX | {BOOL, HALF, FLOAT32, FLOAT64}
_DIFFERENT_IN_FLOAT32 = {"Bitcast", "FloorDiv", "TruncateDiv"}
_WORTH_KEEPING_ORDER = 2**14  # Elements.
WORTH_JOINING = 2**15  # Bytes. Smaller pieces are simply copied.

Rule = TypeVar("Rule", bound=Callable[..., Any])
RULES: dict[str, Callable[..., Any]] = {}
VIEW_OPS = {"Const"}
COMPLEX_OPS: set[str] = set()
_MOVING_OPS: set[str] = set()


class UnsupportedError(Exception):
    """A rule raises this to leave a node to its NumPy kernel."""


def rule(names: str, *, is_view: bool = False, only_moves: bool = False) -> Callable[[Rule], Rule]:
    """Register `lower(plan, node, *views)`, which takes and gives views as a kernel does arrays.

    It is first tried on a plan that is thrown away. `is_view` says that NumPy does no work either.
    Unless it `only_moves` elements, halves reach it as float32, and complex numbers reach it only
    if its op is among `COMPLEX_OPS`.
    """

    def decorate(lower: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), lower))
        VIEW_OPS.update(names.split() if is_view else ())
        _MOVING_OPS.update(names.split() if is_view or only_moves else ())
        return lower

    return decorate


def is_plain(spec: Any) -> bool:
    return spec.dtype in DTYPES and spec.is_static and 0 not in spec.shape


def shape_of(node: Node, slot: int = 0) -> Any:
    return node.specs[slot].shape


def require_known(view: View) -> Array:
    if (array := view.known()) is None:
        raise UnsupportedError
    return array


def fitted(view: View, shape: Sequence[int]) -> View:
    """It broadcasts, and may have further leading axes of size 1."""
    sizes = zip(view.shape[::-1], (*shape[::-1], *[1] * len(view.shape)), strict=False)
    if any(mine not in (1, theirs) for mine, theirs in sizes):
        raise UnsupportedError
    while len(view.shape) > len(shape):
        view = view.without(0)
    return view.broadcast(shape)


class Plan:
    def __init__(self, target: Target, threads: int) -> None:
        self.target = target
        self.threads = threads
        self.items: list[Any] = []

    def add(self, item: Item) -> None:
        self.items.append(item)

    @contextlib.contextmanager
    def block(self) -> Iterator[list[Any]]:
        """Collect items apart, for a loop or a branch."""
        outer, self.items = self.items, []
        yield self.items
        self.items = outer

    def has_made(self, buffer: Buffer) -> bool:
        """Whether it is a temporary of this block, and so may be updated in place."""
        return any(buffer in item.writes() for item in reversed(self.items))

    def new(self, dtype: DType, shape: Sequence[int]) -> View:
        return whole(Buffer(dtype, math.prod(shape)), shape)

    def new_like(self, spec: TensorSpec) -> View:
        if not is_plain(spec):
            raise UnsupportedError
        shape: Any = spec.shape
        return self.new(spec.dtype, shape)

    def constant(self, value: Any, dtype: DType | None = None) -> View:
        array = np.asarray(value, dtype)
        return self.derived(array.dtype, array.shape, lambda: array)

    def derived(self, dtype: DType, shape: Sequence[int], make: Callable[[], Array]) -> View:
        """A constant that is costly to make, such as packed weights. A trial does not make it."""
        contents = functools.cache(lambda: np.require(make(), dtype, ["C", "A"]))
        return whole(Buffer(dtype, math.prod(shape), contents), shape)

    def compute(self, primitive: str, *operands: Any, dtype: DType | None = None) -> View:
        """Operands broadcast. Numbers, and by default the result, take the last view's dtype.

        As in NumPy, the result is transposed in memory if the operands all are.
        """
        common = [operand for operand in operands if isinstance(operand, View)][-1].dtype
        views = [x if isinstance(x, View) else self.constant(x, common) for x in operands]
        shapes = {view.shape for view in views} - {()}
        shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
        spread = [view.broadcast(shape) for view in views]
        if order := _shared_order(spread[primitive == "gather" :]):
            spread = [view.transpose(order) for view in spread]
        target = self.new(common if dtype is None else dtype, spread[0].shape)
        statement = Statement(primitive, spread, target)
        if primitive in PRIMITIVES and PRIMITIVES[primitive].fails is not None:
            is_safe_divisor = primitive != "check index" and _is_positive(views[-1])
            statement.may_fail = common.kind != "f" and not is_safe_divisor
        self.add(statement)
        return target.untranspose(order) if order else target

    def reduce(self, primitive: str, x: View, axes: Sequence[int]) -> View:
        """The result keeps those axes, with size 1."""
        if order := _shared_order([x]):
            moved = [order.index(axis) for axis in axes]
            return self.reduce(primitive, x.transpose(order), moved).untranspose(order)
        total = self.new(x.dtype, [1 if axis in axes else n for axis, n in enumerate(x.shape)])
        self.add(Statement(primitive, [x], total.broadcast(x.shape), reduces=True))
        return total

    def write(self, target: View, source: View) -> None:
        self.add(Statement("Cast", [fitted(source, target.shape)], target))

    def join(self, shape: Sequence[int], pieces: Sequence[tuple[Sequence[int], View]]) -> View:
        """Each piece comes with its corner. They have one dtype, and cover the shape exactly."""
        join = Join(self.new(pieces[0][1].dtype, shape), [p for p in pieces if p[1].size])
        self.items += [join] if join.target.buffer.nbytes >= WORTH_JOINING else join.copies()
        return join.target

    def concatenate(self, pieces: Sequence[View], axis: int) -> View:
        shape, placed = list(pieces[0].shape), []
        corner = [0] * len(shape)
        for piece in pieces:
            placed.append((tuple(corner), piece))
            corner[axis] += piece.shape[axis]
        shape[axis] = corner[axis]
        return self.join(shape, placed)

    def overlay(self, background: View, corner: Sequence[int], x: View) -> View:
        """A copy of the background, with `x` in place of one box of it."""
        pieces = []
        for axis, (first, count) in enumerate(zip(corner, x.shape, strict=True)):
            for start, end in (0, first), (first + count, background.shape[axis]):
                at = [*corner[:axis], start, *[0] * (len(corner) - axis - 1)]
                shape = [*x.shape[:axis], end - start, *background.shape[axis + 1 :]]
                pieces.append((at, background.box(at, shape)))
        return self.join(background.shape, [*pieces, (list(corner), x)])

    def pad(self, x: View, paddings: Sequence[Sequence[int]], fill: View) -> View:
        sizes = [size + sum(pair) for size, pair in zip(x.shape, paddings, strict=True)]
        return self.overlay(fitted(fill, sizes), [before for before, _ in paddings], x)

    def _in_c_order(self, view: View) -> View:
        copy = self.new(view.dtype, view.shape)
        self.write(copy, view)
        return copy

    def contiguous(self, view: View) -> View:
        return view if view.is_contiguous else self._in_c_order(view)

    def reshape(self, view: View, shape: Sequence[int]) -> View:
        shape = tuple(shape)
        return view.reshape(shape) or whole(self._in_c_order(view).buffer, shape)

    def buffer_of(self, view: View) -> Buffer:
        """A buffer that holds just this view's elements, in order."""
        return (view if view.is_whole else self._in_c_order(view)).buffer

    def copy_of(self, view: View) -> View:
        """A copy to write to. It costs nothing if the original is not needed again."""
        copy = self.new(view.dtype, view.shape)
        self.add(Move(self.buffer_of(view), copy.buffer))
        return copy

    def checked_index(self, index: View, count: int, *, wraps: bool = False) -> View:
        """As int64. An index outside `range(count)` fails the run, and is 0 until that is seen."""
        if wraps:
            index = self.compute("Cast", index, dtype=INT64)
            is_negative = self.compute("Less", index, 0, dtype=BOOL)
            index = self.compute(
                "SelectV2", is_negative, self.compute("AddV2", index, count), index
            )
        return self.compute("check index", self.compute("Cast", index, dtype=INT64), count)

    def lower_node(self, node: Node, inputs: Sequence[View]) -> Sequence[View]:
        breathe()
        if node.kind == "Const":  # It may be an empty shape, or the text of an assertion.
            return [self.constant(node.attrs["value"])]
        static = node.op.static_positions()
        data = [view for position, view in enumerate(inputs) if position not in static]
        data = data[:1] if node.kind == "Assert" else data
        if node.kind not in RULES or not all(map(is_plain, node.specs)):
            raise UnsupportedError
        if not all(view.dtype in DTYPES and view.size for view in data):
            raise UnsupportedError
        dtypes = {view.dtype for view in data} | {spec.dtype for spec in node.specs}
        if HALF in dtypes and not self.target.converts_halves:
            raise UnsupportedError
        if node.kind not in _MOVING_OPS:
            if dtypes & COMPLEX and node.kind not in COMPLEX_OPS:
                raise UnsupportedError
            if HALF in dtypes:
                return self._lower_as_float32(node, inputs)
        try:
            results = RULES[node.kind](self, node, *node.op.group(inputs))
        except (InvalidArgumentError, UnimplementedError):  # The kernel says so, if it ever runs.
            raise UnsupportedError from None
        views: Sequence[View] = node.op.flatten(results)
        if [(view.dtype, view.shape) for view in views] != [spec[:2] for spec in node.specs]:
            raise UnsupportedError  # Trusting a wrong shape would mean touching wrong memory.
        return views

    def _lower_as_float32(self, node: Node, inputs: Sequence[View]) -> list[View]:
        """NumPy too works on halves as singles, and rounds each op's result."""
        is_cast = node.kind == "Cast"
        rounds_twice = is_cast and inputs[0].dtype in (FLOAT64, np.complex128)
        if rounds_twice or node.kind in _DIFFERENT_IN_FLOAT32:
            raise UnsupportedError
        if not is_cast and all(view.dtype != HALF for view in inputs):
            raise UnsupportedError
        specs = [
            spec._replace(dtype=FLOAT32) if spec.dtype == HALF else spec for spec in node.specs
        ]
        results = self.lower_node(node._replace(specs=tuple(specs)), [*map(self._single, inputs)])
        pairs = zip(results, node.specs, strict=True)
        return [self.compute("Cast", view, dtype=spec.dtype) for view, spec in pairs]

    def _single(self, view: View) -> View:
        if view.dtype != HALF:
            return view
        if view.buffer.contents is None:
            return self.compute("Cast", view, dtype=FLOAT32)
        return view._replace(
            buffer=self.derived(FLOAT32, [view.buffer.size], view.buffer.contents).buffer
        )

    def lower_graph(self, graph: Graph, inputs: Sequence[View]) -> list[View]:
        views = {Edge(node.name): x for node, x in zip(graph.arguments, inputs, strict=True)}
        for node in graph.body:
            results = self.lower_node(node, [views[edge] for edge in node.inputs])
            views.update(zip(node.outputs, results, strict=True))
        return [views[edge] for edge in graph.outputs]


def _shared_order(views: Sequence[View]) -> list[int] | None:
    """The order in memory of large views of one shape, if they agree and it is not C's."""
    if len(views[0].shape) < 2 or views[0].size < _WORTH_KEEPING_ORDER:
        return None
    full = [v for v in views if v.strides.count(0) == v.shape.count(1)]
    orders = [view.memory_order for view in full]
    is_shared = orders and all(order == orders[0] for order in orders)
    return orders[0] if is_shared and orders[0] != sorted(orders[0]) else None


def _is_positive(view: View) -> bool:
    return view.is_number and view.dtype not in COMPLEX and bool(require_known(view).flat[0] > 0)
