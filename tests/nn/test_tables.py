import numpy as np
import pytest

from repertory import errors
from repertory.executors.evaluate import evaluate
from repertory.graph.builder import Builder
from repertory.graph.tensors import STRING, TensorSpec, as_tensor
from repertory.graph.variables import Cell
from repertory.kernels.tables import Table

COLOURS = Table(as_tensor(["red", "green", "red"]), np.int64([1, 2, 3]))


def test_a_table_held_as_an_attr_is_stateless():
    builder = Builder()
    keys = builder.argument("keys", TensorSpec(STRING))
    outputs = [
        builder.add("_TableFind", keys, np.int64(-1), table=COLOURS),
        builder.add("_TableSize", table=COLOURS),
        *builder.add("_TableExport", table=COLOURS, Tkeys=STRING, Tvalues=np.int64),
    ]
    graph = builder.finish("look_up", outputs)
    results = evaluate(graph, [as_tensor([["blue", "red"]])])
    assert not graph.stateful
    assert [r.tolist() for r in results] == [[[-1, 3]], 2, [b"red", b"green"], [3, 2]]


def test_a_table_survives_flattening():
    copy = Table.unflatten(COLOURS.flatten())
    assert copy.find(as_tensor(["green", ""]), np.int64([7, 8])).tolist() == [2, 8]
    with pytest.raises(errors.InvalidArgumentError, match="a value for each"):
        Table.unflatten((COLOURS.keys, COLOURS.values[:1]))


def insert_graph(cell, value):
    builder = Builder(ordered=True)
    attrs = {"key_dtype": STRING, "value_dtype": np.int64, "shared_name": cell.key}
    table = builder.add("MutableHashTableV2", **attrs)
    builder.add("LookupTableInsertV2", table, as_tensor("blue"), value)
    return builder.finish("insert", [builder.add("LookupTableSizeV2", table)])


def test_an_insert_swaps_the_table_and_leaves_the_old_one():
    cell = Cell(COLOURS)
    assert evaluate(insert_graph(cell, np.int64(9)), [], cells=[cell]) == [3]
    assert cell.value.find(as_tensor("blue"), np.int64(0)) == 9
    assert COLOURS.find(as_tensor("blue"), np.int64(0)) == 0


def test_values_of_another_dtype_are_refused():
    cell = Cell(COLOURS)
    with pytest.raises(errors.InvalidArgumentError, match="maps string to int64"):
        evaluate(insert_graph(cell, np.float32(9)), [], cells=[cell])


def test_an_owned_table_that_is_elsewhere_is_not_taken_for_empty():
    with pytest.raises(errors.FailedPreconditionError, match="not on this device"):
        evaluate(insert_graph(Cell(COLOURS), np.int64(9)), [])
