"""Turns the lists of a specialised graph into plain tensors, so that its loops can be compiled.

A list of fixed length becomes the tensor that stacking it would give. One that is only pushed and
popped, as a tape is, becomes a buffer with room for every push, and a count. Setting a row copies
the buffer unless it is done in place, so the result is of use only to a compiler.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.executors.list_families import Families, Family, Path, Place, Use
from repertory.executors.trip_counts import constant_of
from repertory.graph.builder import Builder
from repertory.graph.control_flow import branches_of, loop_of, with_branches, with_loop
from repertory.graph.graph import Edge, Graph, Node
from repertory.graph.op import Op
from repertory.graph.passes import prune, tidy
from repertory.graph.tensors import BOOL, INT32, INT64, NOTHING, NUMERIC, VARIANT, TensorSpec
from repertory.graph.value import Value, ops
from repertory.kernels.list_specs import Vacant, item_of, length_of, read_item_shape

MAX_BUFFER_BYTES = 64 * 2**20  # For a buffer that starts as zeros, and may never be filled.

_EMPTIES = {"EmptyTensorList", "_EmptyTape"}
_MAKERS = {*_EMPTIES, "TensorListReserve"}
_PUSHES = {"TensorListPushBack", "_TapePush"}
_POPS = {"TensorListPopBack", "_TapePop"}
_STACK_OPS = {*_EMPTIES, *_PUSHES, *_POPS, "TensorListLength"}
_FIXED_OPS = {
    "AddN",
    "TensorListFromTensor",
    "TensorListGather",
    "TensorListGetItem",
    "TensorListReserve",
    "TensorListResize",
    "TensorListScatter",
    "TensorListScatterIntoExistingList",
    "TensorListScatterV2",
    "TensorListSetItem",
    "TensorListStack",
    "ZerosLike",
    "_TensorListClear",
}
_DECLARED_SHAPE_AT = {"TensorListFromTensor": 1, "TensorListScatter": 2, "TensorListScatterV2": 2}


class Storage(NamedTuple):
    rows: int
    item: TensorSpec
    is_counted: bool

    @property
    def shape(self) -> tuple[Any, ...]:
        return (self.rows, *(self.item.shape or ()))

    @property
    def specs(self) -> list[TensorSpec]:
        buffer = TensorSpec(self.item.dtype, self.shape)
        return [buffer, TensorSpec(INT32, ())] if self.is_counted else [buffer]


def densify_lists(graph: Graph) -> Graph:
    """The signature is unchanged. If no list qualifies, the result is `graph` itself."""
    if not any(VARIANT in node.op.output_dtypes for node in graph.walk()):
        return graph
    storages: dict[Place, Storage] = {}
    unshared = _unshare(graph)
    for family in Families(unshared, _STACK_OPS | _FIXED_OPS).all():
        if storage := _choose_storage(family):
            storages |= dict.fromkeys(family.specs, storage)
    return _rewrite(unshared, (), storages) if storages else graph


def _unshare(graph: Graph) -> Graph:
    """Give each use of a new list its own. Merged as equals, they may yet be filled differently."""
    nodes, names = [], (f"list_{number}" for number in itertools.count())
    for node in graph.nodes:
        inputs = list(node.inputs)
        for position, edge in enumerate(inputs):
            if (maker := graph.by_name[edge.node]).kind in _MAKERS:
                name = next(name for name in names if name not in graph.by_name)
                nodes.append(maker._replace(name=name))
                inputs[position] = Edge(name)
        op = _with_graphs(node, [_unshare(held) for held in _held_graphs(node)])
        nodes.append(node._replace(op=op, inputs=tuple(inputs)))
    return prune(graph.with_nodes(tuple(nodes)))


def _choose_storage(family: Family) -> Storage | None:
    kinds = {use.node.kind for use in family.uses}
    contents = [spec.content for spec in family.specs.values() if spec.content is not None]
    if family.escapes or len(contents) < len(family.specs):
        return None
    filled = [content for content in contents if content != NOTHING and type(content) is not Vacant]
    items = set(filled if "_EmptyTape" in kinds else map(item_of, filled))
    if len(items) != 1:
        return None
    (item,) = items
    if not item.is_static or item.dtype not in NUMERIC | {BOOL}:
        return None
    rows: Any = None
    if is_counted := kinds <= _STACK_OPS:
        rows = family.most_runs(use for use in family.uses if use.node.kind in _PUSHES)
    elif kinds <= _FIXED_OPS and len(lengths := set(map(length_of, contents))) == 1:
        (rows,) = lengths
    if not rows or rows == math.inf:
        return None
    storage = Storage(rows, item, is_counted)
    starts_as_zeros = "TensorListFromTensor" not in kinds
    if starts_as_zeros and math.prod(storage.shape) * item.dtype.itemsize > MAX_BUFFER_BYTES:
        return None
    return storage if all(_is_well_formed(use, storage) for use in family.uses) else None


def _is_well_formed(use: Use, storage: Storage) -> bool:
    """Whether the list op's own checks, but for those of indices, are sure to pass."""
    node, item = use.node, storage.item
    given = [use.graph.spec(edge) for edge in node.inputs]
    if not all(spec.is_static or spec.dtype == VARIANT for spec in (*given, *node.specs)):
        return False
    if node.attrs.get("element_dtype", item.dtype) != item.dtype:
        return False
    if node.kind in _DECLARED_SHAPE_AT:
        declared = constant_of(use.graph, node.inputs[_DECLARED_SHAPE_AT[node.kind]])
        if not _admits(declared, item):
            return False
    match node.kind:
        case "EmptyTensorList":
            limit = constant_of(use.graph, node.inputs[1])
            return limit is not None and limit.shape == () and not 0 <= limit < storage.rows
        case "TensorListStack":
            return node.specs[0].shape == storage.shape
        case "TensorListGetItem":
            return given[1].shape == () and node.specs[0] == item
        case "TensorListSetItem" | "_TensorListClear":
            return given[1].shape == ()
        case "TensorListPopBack" | "_TapePop":
            return node.specs[1] == item
        case "TensorListGather":
            return len(given[1].shape or ()) == 1 and item_of(node.specs[0]) == item
        case "TensorListScatter" | "TensorListScatterV2":
            return given[1].shape == (length_of(given[0]),)
        case "TensorListScatterIntoExistingList":
            return given[2].shape == (length_of(given[1]),)
        case "AddN":
            return item.dtype != BOOL
    return True


def _admits(declared: Any, item: Any) -> bool:
    try:
        return declared is not None and item._replace(shape=read_item_shape(declared)).admits(
            item.shape
        )
    except InvalidArgumentError:
        return False


def _rewrite(graph: Graph, path: Path, storages: dict[Place, Storage]) -> Graph:
    builder = Builder(fold=False)
    values: dict[Edge, list[Value]] = {}

    def specs_of(edge: Edge) -> list[TensorSpec]:
        storage = storages.get((path, edge))
        return storage.specs if storage else [graph.spec(edge)]

    for node in graph.arguments:
        edge = Edge(node.name)
        values[edge] = [builder.argument(node.name, spec) for spec in specs_of(edge)]
    for node in graph.body:
        builder.device, builder.source = node.device, node.source
        inputs = [value for edge in node.inputs for value in values[edge]]
        touched = (storages.get((path, edge)) for edge in (*node.inputs, *node.outputs))
        if not node.op.functions and (storage := next(filter(None, touched), None)):
            with builder.scope(prefix=f"{node.name}/"):
                results = _translate(builder, node, inputs, storage)
        else:
            specs = tuple(spec for edge in node.outputs for spec in specs_of(edge))
            held = [
                _rewrite(inner, (*path, (node.name, number)), storages)
                for number, inner in enumerate(_held_graphs(node))
            ]
            op = _with_graphs(node, held)
            results = builder.apply(op, inputs, name=node.name, specs=specs)
        remaining = iter(results)
        values |= {edge: [next(remaining) for _ in specs_of(edge)] for edge in node.outputs}
        if node.name in graph.control_outputs:
            builder.must_run += [value.node.name for value in results] or [node.name]
    return tidy(builder.finish(graph.name, [v for edge in graph.outputs for v in values[edge]]))


def _held_graphs(node: Node) -> tuple[Graph, ...]:
    return loop_of(node.op) or branches_of(node.op)


def _with_graphs(node: Node, graphs: list[Graph]) -> Op:
    if not graphs:
        return node.op
    return with_loop(node.op, *graphs) if loop_of(node.op) else with_branches(node.op, graphs)


def _translate(builder: Builder, node: Node, xs: list[Value], storage: Storage) -> Sequence[Value]:
    def zeros(shape: Any) -> Any:
        zero = builder.constant(np.zeros((), storage.item.dtype))
        return ops.BroadcastTo(zero, np.array(shape, INT64))

    def scatter(buffer: Value, rows: Value, indices: Value) -> Any:
        return ops.TensorScatterUpdate(buffer, ops.Reshape(indices, [*indices.shape, 1]), rows)

    if node.kind in _EMPTIES:
        return zeros(storage.shape), builder.constant(0, INT32)
    if node.kind in _PUSHES:
        return ops._SetRow(*xs), xs[1] + 1
    if node.kind in _POPS:
        count = xs[1] - 1
        return xs[0], count, ops._Row(xs[0], count)
    match node.kind:
        case "TensorListLength":
            return [xs[1]]
        case "TensorListReserve" | "ZerosLike":
            return [zeros(storage.shape)]
        case "TensorListGetItem":
            return [ops._Row(*xs[:2])]
        case "TensorListSetItem":
            return [ops._SetRow(*xs)]
        case "_TensorListClear":
            return [ops._SetRow(*xs, zeros(storage.item.shape))]
        case "TensorListGather":
            return [ops.GatherV2(*xs[:2], 0)]
        case "TensorListScatter" | "TensorListScatterV2":
            return [scatter(zeros(storage.shape), *xs[:2])]
        case "TensorListScatterIntoExistingList":
            return [scatter(*xs)]
        case "AddN":
            return [_sum(xs)]
    return xs[:1]


def _sum(buffers: list[Value]) -> Value:
    """The gradient of reading an item is one row among zeros: add only that row."""
    total, *others = sorted(buffers, key=_is_one_row)
    for buffer in others:
        if _is_one_row(buffer):
            _, index, row = buffer.operands
            total = ops._SetRow(total, index, ops._Row(total, index) + row)
        else:
            total += buffer
    return total


def _is_one_row(buffer: Value) -> bool:
    if buffer.node.kind != "_SetRow" or (base := buffer.operands[0]).node.kind != "BroadcastTo":
        return False
    filler = base.operands[0].constant
    return filler is not None and not filler.any()
