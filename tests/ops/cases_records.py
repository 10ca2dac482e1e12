"""Hashes, formatted text, serialised records, and the arithmetic of sparse and ragged tensors."""

import gzip
import zlib

import numpy as np

from repertory.graph.tensors import STRING, VARIANT, as_tensor
from repertory.kernels.example_columns import messages
from tests.ops.array_samples import MOVABLE, filled, i32, i64
from tests.ops.case import Case, flatten
from tests.ops.cases_irregular import INNER, NO_STRINGS, OUTER, example
from tests.ops.samples import SPECIAL, draw, flags

WORDS = as_tensor([["", "a", "seven b"], ["eight by", "naïve\0", "a longer string than most"]])


def hashes(rng):
    for buckets in (7, 2**62):
        yield Case("StringToHashBucket", [WORDS], {"num_buckets": buckets})
        for key in ([1, 2], [-5, 2**62], [1]):
            yield Case("StringToHashBucketStrong", [WORDS], {"num_buckets": buckets, "key": key})
    method = as_tensor("farmhash64")
    for data in (WORDS, WORDS[0], WORDS[:, :1], draw(rng, (3, 2, 2)), i64([1, 2]), np.int32(1)):
        yield Case("Fingerprint", [data, method])
    yield Case("Fingerprint", [WORDS, as_tensor("md5")])
    indices, shape = i64([[0, 0], [0, 1], [1, 0]]), i64([2, 2])
    dense = [i64([[1, -2], [3, 2**62]]), WORDS]
    sparse = [[indices] * 2, [WORDS[0], i64([7, 2**40, -1])], [shape] * 2]
    for buckets, is_strong in ((0, False), (1000, True)):
        options = [np.int64(buckets), np.bool_(is_strong), i64([137, 133])]
        # TensorFlow crashes on a strong hash of dense integers.
        yield Case("SparseCrossHashed", [*sparse, dense[is_strong:], *options])
    for order in ("RSSDD", "DSRDS", "RSD"):
        for hashed, dtype in ((False, STRING), (True, np.int64)):
            attrs = {"input_order": order, "hashed_output": hashed, "out_values_type": dtype}
            attrs |= {"num_buckets": 0, "hash_key": 9, "out_row_splits_type": np.int64}
            yield Case("RaggedCross", [[WORDS[1]], [i64([0, 1, 3])], *sparse, dense], attrs)
    attrs |= {"input_order": "RSSDD", "hashed_output": True, "out_values_type": STRING}
    yield Case("RaggedCross", [[WORDS[1]], [i64([0, 1, 3])], *sparse, dense], attrs)


def texts(rng):
    for ids in ([1, 1], [[2, 0, 2], [0, 0, 2]], [0, 3], [0, -1], [0]):
        yield Case("UnsortedSegmentJoin", [WORDS, i32(ids), np.int32(3)], {"separator": "-"})
    codes = [*map(ord, "aЖ漢あ 1,\u0301אก𐌰"), 0x10300, -1, 0x378, 0xD800, 0x110000]
    yield Case("UnicodeScript", [i32(codes)])
    yield Case("UnicodeScript", [np.int32(97)])
    yield Case("StringFormat", [[np.float32([])]])
    for dtype in (np.float16, np.float32, np.float64, np.int64, np.uint8, np.bool_, object):
        for shape in [(), (2,), (7, 2), (2, 1, 8)]:
            yield Case("StringFormat", [[filled(rng, shape, dtype)]], {"template": "<%s>"})
    odd = [np.float32([*SPECIAL, 1e20, 1e-7, 123456.7]), np.float64([0.1, 1 / 3]), WORDS]
    for summarize in (-1, 1):
        attrs = {"template": "{} {}{}", "placeholder": "{}", "summarize": summarize}
        yield Case("StringFormat", [odd], attrs)
    yield Case(
        "StringFormat", [[as_tensor("é\n'\""), as_tensor(["\n'\"\\"])]], {"template": "%s%s"}
    )
    yield Case("StringFormat", [odd])

    defaults = [np.float32([1.5]), np.int64([]), as_tensor(["none"])]
    good = ["1,2,x", ",3,", '"4"," 5 ","a ""b"",\nc"', "NA,-6,NA"]
    for records in (good, good[0], NO_STRINGS, "", "1,2", "1,,x", '1,2,a"b', '1,2,"a"b', "1,2.5,x"):
        yield Case("DecodeCSV", [as_tensor(records), defaults], {"na_value": "NA"})
    attrs = {"field_delim": ";", "use_quote_delim": False}
    yield Case("DecodeCSV", [as_tensor(['1;2;"a"']), defaults], attrs)
    for columns in ([0, 2, 3], [0, 2, 9], [2, 0, 3]):
        yield Case("DecodeCSV", [as_tensor("1,x,2,y,z"), defaults], {"select_cols": columns})
    yield Case("DecodeCSV", [as_tensor('"1",2,x,un"read'), defaults], {"select_cols": [0, 1, 2]})
    for kind, pack in (("ZLIB", zlib.compress), ("GZIP", lambda b: gzip.compress(b, mtime=0))):
        packed = as_tensor([pack(word * 9) for word in WORDS[1]])
        yield Case("DecodeCompressed", [packed], {"compression_type": kind})
        yield Case("DecodeCompressed", [WORDS[1]], {"compression_type": kind})
    yield Case("DecodeCompressed", [WORDS])
    for dtype in MOVABLE:
        for shape in [(), (2, 3), (0, 2)]:
            yield Case(reparsed, [filled(rng, shape, dtype)], gradient=False)
    for text in (b"junk", b"", b"\x08\x03\x12\x04\x12\x02\x08\x02\x3a\x01\x07"):
        for dtype in (np.int32, np.int64):
            yield Case("ParseTensor", [as_tensor(text)], {"out_type": dtype})


def shortcuts():
    """Inputs on either side of what the quick paths of the string ops take."""
    lines = as_tensor(["It's <br /> a-b]c^\\ [x]\t\v 12", "naïve,  ДА! 漢", "", "?"])
    lines[3] = b"a\xffb, c"
    keras = r"""[!"#$%&()\*\+,-\./:;<=>?@\[\\\]^_`{|}~\']"""
    classes = [
        r"\s+",
        r"\W",
        "[^a-z ]",
        "[^a-z]+",
        r"[\pL]",
        "[ï,]",
        r"[\xef]",
        "[[:alpha:]]",
        "[]a]",
    ]
    for pattern in (keras, "<br />", "[a][b]", "[a-]+?", "[a]|[b]", "[[]x", "[z-a]", *classes):
        for rewrite in ("", " ", r"\\n", r"<\0>"):
            yield Case("StaticRegexReplace", [lines], {"pattern": pattern, "rewrite": rewrite})
    for given in (lines[:3], lines, as_tensor([b"a\xc3", b"\xafb"]), as_tensor("\ufeff\U0001f600")):
        yield Case("UnicodeDecodeWithOffsets", [given], {"input_encoding": "UTF-8"})
        attrs = {"input_encoding": "UTF-8", "output_encoding": "UTF-16-BE"}
        yield Case("UnicodeTranscode", [given], attrs)
    for numbers in (["1", " -2 "], ["1", "0x10"], ["1", "1_0"], ["1", "3000000000"], ["1", "2.5"]):
        for dtype in (np.int32, np.uint32, np.float32):
            yield Case("StringToNumber", [as_tensor(numbers)], {"out_type": dtype})


def reparsed(ops, x):
    serialized = ops.SerializeTensor(x)
    return serialized, ops.ParseTensor(serialized, out_type=x.dtype)


def sequence(context, **lists):
    def features(**given):
        return messages().Example.FromString(example(**given)).features

    message = messages().SequenceExample(context=features(**context))
    for key, steps in lists.items():
        message.lists.entry[key].feature.extend(features(**{key: s}).feature[key] for s in steps)
    return message.SerializeToString(deterministic=True)


def lone_sequence(ops, *inputs, **attrs):
    """TensorFlow leaves the outer splits of a lone example unset."""
    results = flatten(ops.ParseSequenceExampleV2(*inputs, **attrs))
    return results[:5] + results[6:12] + results[13:]


def sequences():
    first = sequence(
        {"f": [1], "s": [b"a"], "i": [4, 5]}, f=[[1, 2], [3, 4]], s=[[b"x"], []], i=[[1]]
    )
    second = sequence({"i": [6]}, f=[[5, 6]], s=[[], [b"y", b"z"], [b""]], i=[[], [2, 3]])
    keys = [as_tensor([key]) for key in "sfisfi"]
    attrs = {"context_sparse_types": [STRING], "context_dense_shapes": [[]]}
    attrs |= {"feature_list_sparse_types": [STRING], "feature_list_dense_types": [np.float32]}
    attrs |= {"feature_list_dense_shapes": [[2]]}
    counts = {"Ncontext_sparse": 1, "Nfeature_list_sparse": 1, "Nfeature_list_dense": 1}
    for owner in ("context", "feature_list"):
        counts |= {f"{owner}_ragged_value_types": [np.int64]}
        counts |= {f"{owner}_ragged_split_types": [np.int32]}
    singles = (first, sequence({}), sequence({}, f=[[1]]), sequence({}, s=[], f=[]))
    for may_lack in (False, True):
        for batch in ([first, second], [second, sequence({})], NO_STRINGS, *singles):
            inputs = [as_tensor(batch), NO_STRINGS, *keys, np.array([may_lack]), [np.float32(9)]]
            name = lone_sequence if type(batch) is bytes else "ParseSequenceExampleV2"
            yield Case(name, inputs, attrs | counts, gradient=False)
        for text in singles:
            inputs = [as_tensor(text), keys[1][:may_lack], *[[key] for key in "sfsf"]]
            inputs += [[np.float32(9)], as_tensor("name")]
            yield Case("ParseSingleSequenceExample", inputs, attrs)


def scattered(rng, shape, dtype=np.float32):
    indices = np.argwhere(rng.random(shape) < 0.5)
    return [indices, filled(rng, (len(indices),), dtype), i64(shape)]


def sparse_math(rng):
    a, b = scattered(rng, (3, 2, 4)), scattered(rng, (3, 2, 4))
    empty, shuffled = [a[0][:0], a[1][:0], a[2]], [a[0][::-1], *a[1:]]
    for name in ("Sum", "Max", "SumSparse", "MaxSparse"):
        for mode in flags("keep_dims"):
            for axes in ([1], [-1, 0], [0, 1, 2], 2, [3]):
                yield Case(f"SparseReduce{name}", [*shuffled, i32(axes)], mode)
        yield Case(f"SparseReduce{name}", [*empty, i32([1])])
    yield Case(
        "SparseReduceMax", [a[0], np.full_like(a[1], -np.inf), a[2], i32([1])], gradient=False
    )
    for given in (a, shuffled, empty):
        yield Case("SparseSoftmax", given)
    for shape in [(3, 2, 4), (2, 1), (4,), (), (3,), (1, 3, 2, 4)]:
        for name in ("CwiseAdd", "CwiseMul", "CwiseDiv"):
            yield Case(f"SparseDense{name}", [*a, draw(rng, shape, low=0.5)])
        yield Case("SparseTensorDenseAdd", [*a, draw(rng, shape)])
    for other in (b, empty, [*b[:2], b[2] + 1]):
        for threshold in (0, 1.0):
            yield Case("SparseAdd", [*a, *other, np.float32(threshold)], gradient=(1, 4))
        for name in ("Maximum", "Minimum"):
            yield Case(f"SparseSparse{name}", [*a, *other])
    whole = [*scattered(rng, (3, 4), np.int64), *scattered(rng, (3, 4), np.int64)]
    yield Case("SparseAdd", [*whole, np.int64(3)])
    for axis, count in ((0, 2), (-1, 3), (1, 3), (3, 1)):
        yield Case("SparseSplit", [np.int64(axis), *a], {"num_split": count}, gradient=False)


def rows(rng):
    for dtype in (np.int32, object):
        dense = [filled(rng, (2, 2, size), dtype) for size in (9, 7)]
        a, b = (scattered(rng, (2, 2, size), dtype) for size in (9, 12))
        for operation in ("a-b", "b-a", "intersection", "union"):
            attrs = {"set_operation": operation}
            yield Case("DenseToDenseSetOperation", dense, attrs)
            yield Case("DenseToSparseSetOperation", [dense[0], *b], attrs)
            yield Case("SparseToSparseSetOperation", [*a, *b], attrs)
        yield Case("DenseToDenseSetOperation", [dense[0], dense[1][0]], attrs)
        yield Case("SetSize", b)
        yield Case("SetSize", [b[0][::-1], *b[1:]])
        for mode in flags("normalize"):
            yield Case("EditDistance", [*a, *b], mode)
            gapped = [scattered(rng, (size, 2), dtype) for size in (9, 7)]
            yield Case("EditDistance", [*gapped[0], *gapped[1]], mode)
    values, indices = i64([[1, 1, 5], [0, 3, 3]]), np.argwhere(np.ones((2, 3)))
    for attrs in ({}, {"minlength": 9}, {"maxlength": 4}, {"binary_output": True}):
        attrs = {"binary_output": False} | attrs
        for weights in (np.int64([]), draw(rng, (2, 3)))[: 2 - attrs["binary_output"]]:
            flat = [values.ravel(), weights.ravel()]
            yield Case("DenseCountSparseOutput", [values, weights], attrs, gradient=False)
            yield Case("DenseCountSparseOutput", flat, attrs, gradient=False)
            yield Case("RaggedCountSparseOutput", [i64([0, 4, 4, 6]), *flat], attrs, gradient=False)
            inputs = [indices, flat[0], i64([3, 3]), flat[1]]
            yield Case("SparseCountSparseOutput", inputs, attrs, gradient=False)


def repacked(ops, nested, values, batched, rank):
    encoded = ops.RaggedTensorToVariant(nested, values, batched_input=batched)
    ranks = {"input_ragged_rank": rank, "output_ragged_rank": len(nested)}
    return ops.RaggedTensorFromVariant(encoded, Tvalues=values.dtype, **ranks)


def rows_swapped(ops, nested, values):
    """What `tf.map_fn` does, with a body that reverses each row's values."""
    encoded = ops.RaggedTensorToVariant(nested, values, batched_input=True)
    items = ops.TensorListFromTensor(encoded, i32([]))
    for index in range(3):
        item = ops.TensorListGetItem(items, index, i32([]), element_dtype=VARIANT)
        ranks = {"input_ragged_rank": -1, "output_ragged_rank": len(nested) - 1}
        *inner, row = flatten(ops.RaggedTensorFromVariant(item, Tvalues=values.dtype, **ranks))
        item = ops.RaggedTensorToVariant(inner, ops.ReverseV2(row, i32([0])), batched_input=False)
        items = ops.TensorListSetItem(items, index, item)
    stacked = ops.TensorListStack(items, i32([]), element_dtype=VARIANT)
    ranks["output_ragged_rank"] += 1
    return ops.Shape(stacked), ops.RaggedTensorFromVariant(stacked, Tvalues=values.dtype, **ranks)


def ragged(rng):
    for dtype in (np.float32, object):
        values = filled(rng, (5, 2), dtype)
        for nested in ([], [INNER], [OUTER, INNER]):
            for batched in (False, True):
                attrs = {"batched": batched, "rank": max(len(nested) - batched, 0)}
                yield Case(repacked, [nested, values], attrs, gradient=False)
            if nested:
                yield Case(rows_swapped, [nested, values], gradient=False)
        inputs = [i64([0, 0, 2, 2, 2]), values[:, 0], np.int64(5), values[0, 1, ...]]
        yield Case("RaggedFillEmptyRows", inputs)
    yield Case(repacked, [[INNER], values], {"batched": False, "rank": 2}, gradient=False)
    yield Case("RaggedFillEmptyRowsGrad", [i64([0, 3]), draw(rng, (4,))])


def cases(rng):
    for family in (hashes, texts, sparse_math, rows, ragged):
        yield from family(rng)
    yield from sequences()
    yield from shortcuts()
