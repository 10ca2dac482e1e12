"""Ragged and sparse tensors, parsed examples and lookup tables."""

import numpy as np

from repertory.graph.tensors import STRING, as_tensor
from repertory.kernels.example_columns import messages
from tests.ops.case import Case
from tests.ops.samples import draw, flags

OUTER, INNER = np.int64([0, 2, 2, 3]), np.int64([0, 3, 3, 5])
NO_STRINGS = np.empty(0, STRING)


def ragged(rng):
    values, zero = draw(rng, (5, 2)), np.float32(0.5)
    by_ids = [np.int64(4), np.int64([0, 0, 2]), np.int64([0, 0, 0, 2, 2])]
    for partitions, kinds in (
        ([OUTER, INNER], ["ROW_SPLITS"] * 2),
        (by_ids, ["FIRST_DIM_SIZE", "VALUE_ROWIDS", "VALUE_ROWIDS"]),
    ):
        for shape in (-1, [-1] * 4, [2, 3, 2, 2], [5, -1, 4, -1], [1, 1]):
            inputs = [np.int64(shape), values, zero, partitions]
            yield Case("RaggedTensorToTensor", inputs, {"row_partition_types": kinds})
    attrs = {"row_partition_types": ["ROW_SPLITS"]}
    for given, default, splits in (
        (values, values[0], INNER),
        (as_tensor(list("abcde")), as_tensor(""), INNER),
        (values[:0], zero, np.int64([0, 0])),
    ):
        yield Case("RaggedTensorToTensor", [np.int64(-1), given, default, [splits]], attrs)
    for nested in ([INNER], [OUTER, INNER], [OUTER], [INNER[::-1]]):
        yield Case("RaggedTensorToSparse", [nested, values])
    for indices in ([2, 0, 0], [[1, 2], [0, 1]], [], [3], [-1]):
        attrs = {"OUTPUT_RAGGED_RANK": 1 + np.ndim(indices)}
        yield Case("RaggedGather", [[OUTER, INNER], values, np.int32(indices)], attrs)
    for bounds in (([0, 5, 8], [3, 3, 12], 2), (5, [0, 9], [-2, 1]), (0, 3, 1), (0, 3, 0)):
        for dtype in (np.int32, np.float32):
            yield Case("RaggedRange", [np.array(bound, dtype) for bound in bounds])


def sparse(rng):
    ordered, shape = np.int64([[0, 1], [0, 3], [2, 0], [3, 3]]), np.int64([5, 4])
    values, default = draw(rng, (4,)), np.float32(9)
    shuffled, outside = ordered[[3, 1, 2, 0]], ordered + 2
    for indices in (ordered, shuffled, outside):
        for mode in flags("validate_indices"):
            yield Case("SparseToDense", [indices, shape, values, default], mode)
        yield Case("SparseFillEmptyRows", [indices, values, shape, default])
        yield Case("SparseReorder", [indices, values, shape + 2])
        for mode in flags("adjoint_a", "adjoint_b"):
            b = draw(rng, (5 if mode["adjoint_a"] else 4, 3))
            inputs = [indices, values, shape, b.T if mode["adjoint_b"] else b]
            yield Case("SparseTensorDenseMatMul", inputs, mode)
    words = as_tensor(list("abcd"))
    yield Case("SparseToDense", [ordered, shape, words, as_tensor("")])
    yield Case("SparseToDense", [np.int32([1, 3]), np.int32([4]), default, values[0]])
    yield Case("SparseFillEmptyRows", [ordered, words, shape, as_tensor("?")])
    yield Case("SparseFillEmptyRows", [ordered[:0], values[:0], shape, default])
    yield Case("SparseFillEmptyRowsGrad", [np.int64([0, 3]), values])
    yield Case("SparseFillEmptyRowsGrad", [np.int64([0]), np.float32([1e10, 1])], gradient=False)
    for wanted in ([2, -1, 2], [20], [5, 4], [3, -1], [-1, -1], [7]):
        yield Case("SparseReshape", [ordered, shape, np.int64(wanted)])
    yield Case("SparseReshape", [ordered[:0], np.int64([3, 0]), np.int64([3, -1])])
    for axis in (0, -1):
        parts = [[ordered, ordered[:2]], [values, values[:2]], [shape, shape]]
        yield Case("SparseConcat", parts, {"concat_dim": axis})
    for start, size in (([0, 1], [4, 9]), ([9, 0], [1, 1])):
        yield Case("SparseSlice", [ordered, values, shape, np.int64(start), np.int64(size)])


def example(**features):
    message = messages().Example()
    for key, values in features.items():
        feature = message.features.feature[key]
        feature.SetInParent()
        if values is not None:
            kind = {"f": "float", "i": "int64", "s": "string"}[key[0]]
            getattr(feature, kind).SetInParent()
            getattr(feature, kind).value.extend(values)
    return message.SerializeToString(deterministic=True)


def examples():
    texts = [
        example(f=[1.5, 2], i=[-1, 2**40, 3, 4], s=[b"a", b""], i2=[1], i3=[5, 6], f2=[7]),
        example(f=[3, 4], s=[], i2=None, s2=[b"x", b"y"]),
        example(f=[0, 0]) + example(f=[5, 6], i=[7, 8], i2=[2]),
    ]
    keys = as_tensor(["f", "i", "i2"])
    defaults = [np.float32([]), np.int64(-5), np.int64(9)]
    attrs = {"dense_shapes": [[2], [None, 2], []], "sparse_types": [STRING, np.int64]}
    sparse_keys, ragged_keys = as_tensor(["s", "i3"]), as_tensor(["f2", "s2"])
    ragged_attrs = {
        "ragged_value_types": [np.float32, STRING],
        "ragged_split_types": [np.int32, np.int64],
        "num_sparse": 2,
    }
    bad = (example(), example(f=[1]), example(f=[1, 2], i=[1]), example(f=[1, 2], i2=[]), b"text")
    for batch in (texts, texts[0], NO_STRINGS, *([text] for text in bad)):
        serialized = as_tensor(batch)
        inputs = [serialized, NO_STRINGS, sparse_keys, keys, ragged_keys, defaults]
        yield Case("ParseExampleV2", inputs, attrs | ragged_attrs)
        yield Case("ParseExample", [*inputs[:2], [*sparse_keys], [*keys], defaults], attrs)
    attrs = attrs | {"sparse_keys": ["s", "i9"], "dense_keys": ["f", "i", "i2"], "num_sparse": 2}
    for text in texts:
        yield Case("ParseSingleExample", [as_tensor(text), defaults], attrs)
    attrs = attrs | {"sparse_types": [np.float32, np.int64]}
    yield Case("ParseSingleExample", [as_tensor(texts[0]), defaults], attrs)


def fixed_table(ops, keys, values, wanted, default, name):
    table = ops.HashTableV2(key_dtype=STRING, value_dtype=np.int64, shared_name=name)
    ops.InitializeTableV2(table, keys, values)
    return ops.LookupTableFindV2(table, wanted, default), ops.LookupTableSizeV2(table)


def changing_table(ops, keys, values, wanted, default, name, **shape):
    make = ops.MutableHashTableOfTensorsV2 if shape else ops.MutableHashTableV2
    table = make(key_dtype=np.int64, value_dtype=np.float32, shared_name=name, **shape)
    seen = [ops.LookupTableFindV2(table, wanted, default)]
    for change, *inputs in (
        (ops.LookupTableImportV2, keys, values),
        (ops.LookupTableInsertV2, ops.AddV2(keys, keys), ops.Neg(values)),
        (ops.LookupTableRemoveV2, keys),
    ):
        change(table, *inputs)
        seen += [ops.LookupTableFindV2(table, wanted, default), ops.LookupTableSizeV2(table)]
    return [*seen, ops.LookupTableExportV2(table, Tkeys=np.int64, Tvalues=np.float32)]


def dense_table(ops, keys, values, wanted, make):
    """It is restored from buckets, of which some are empty and one was deleted."""
    table = getattr(ops, make)(np.int64(-1), np.int64(-2), value_dtype=np.float32)
    ops.LookupTableImportV2(table, keys, values)
    return ops.LookupTableFindV2(table, wanted, np.float32(9)), ops.LookupTableSizeV2(table)


def other_versions(ops, keys, values, make, **attrs):
    table = getattr(ops, make)(key_dtype=np.int64, value_dtype=np.int64, **attrs)
    if "Mutable" in make:
        ops.LookupTableImport(table, values, keys)
        ops.LookupTableInsert(table, keys, values)
    else:
        ops.InitializeTable(table, keys, values)
    exported = ops.LookupTableExport(table, Tkeys=np.int64, Tvalues=np.int64)[1]
    return ops.LookupTableFind(table, keys, np.int64(0)), ops.LookupTableSize(table), exported


def tables(rng):
    buckets = [np.int64([[4], [-1], [-2], [7]]), np.float32([[1], [0], [2], [3]]), np.int64([7, 5])]
    for make in ("MutableDenseHashTableV2", "AnonymousMutableDenseHashTable"):
        expected = [np.float32([3, 9]), np.int64(2)]
        yield Case(dense_table, buckets, {"make": make}, expected=expected, gradient=False)
    keys, values = np.int64([1, 2]), np.int64([2, 5])
    for prefix in ("", "Anonymous"):  # Their handles are references, or cannot be named.
        for make in ("HashTable", "MutableHashTable", "MutableHashTableOfTensors"):
            held = np.int64([2, 2, 5] if "Mutable" in make else [2, 5])
            expected = [values, np.int64(len(held)), held]
            yield Case(other_versions, [keys, values], {"make": prefix + make}, expected=expected)
    wanted, missing = as_tensor([["b", "z"], ["", "a"]]), np.int64(-1)
    for number, (keys, values) in enumerate(
        [(["a", "b", ""], [1, 2, 3]), (["a", "a"], [1, 1]), (["a", "a"], [1, 2]), (["a"], [1, 2])]
    ):
        inputs = [as_tensor(keys), np.int64(values), wanted, missing]
        yield Case(fixed_table, inputs, {"name": f"fixed{number}"})
    keys, wanted = np.int64([1, 2, 1]), np.int64([4, 1, 7, 2])
    for name, row, default in (("one", (), ()), ("each", (), (4,)), ("rows", (2,), (2,))):
        attrs = {"name": name} | ({"value_shape": row} if row else {})
        inputs = [keys, draw(rng, (3, *row)), wanted, draw(rng, default)]
        yield Case(changing_table, inputs, attrs, gradient=False)


def features(rng):
    indices, shape = np.int64([[0, 0], [0, 1], [2, 0]]), np.int64([3, 2])
    dense = [np.int64([[1, -2], [3, 4], [5, 2**62]]), as_tensor([["x"], ["y"], ["z"]])]
    columns = [[indices], [as_tensor(["a", "b", "c"])], [shape], dense]
    for hashed, buckets in ((False, 0), (True, 0), (True, 100)):
        dtype = np.int64 if hashed else STRING
        attrs = {"hashed_output": hashed, "num_buckets": buckets, "hash_key": 0xDECAFCAFFE}
        yield Case("SparseCross", columns, attrs | {"out_type": dtype, "internal_type": np.int64})
    yield Case("SparseCrossV2", [*columns, as_tensor("+")])
    yield Case("SparseCrossV2", [*columns[:3], [dense[0][:2]], as_tensor("+")])
    logits = draw(rng, (9, 3, 3))
    for mode in flags("merge_repeated"):
        for blank in (-1, 0):
            inputs = [logits, np.int32([9, 0, 5])]
            yield Case("CTCGreedyDecoder", inputs, mode | {"blank_index": blank})
    for mode in flags("binary_output"):
        for weights in (np.float32([]), draw(rng, (5,)))[: 2 - mode["binary_output"]]:
            counted = [np.int32([1, 1, 9, 0, 2]), np.int32(3), weights]
            yield Case("RaggedBincount", [INNER, *counted], mode, gradient=False)
            for positions, sizes in (
                ([[0, 0], [0, 1], [0, 2], [2, 0], [2, 1]], [4, 3]),
                ([[0], [1], [2], [3], [5]], [6]),
            ):
                inputs = [np.int64(positions), counted[0], np.int64(sizes), *counted[1:]]
                yield Case("SparseBincount", inputs, mode, gradient=False)


def cases(rng):
    for family in (ragged(rng), sparse(rng), examples(), tables(rng), features(rng)):
        yield from family
