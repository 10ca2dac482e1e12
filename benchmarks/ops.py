"""Races each family of ops, small and large, against the plain NumPy or Python that does its job.

Ours goes through `await runtime.run`, and the peers are awaited through a thread pool. Where NumPy
has the function, ours is that very code, traced. Otherwise it is one TensorFlow op.
"""

import argparse
import functools
import math
import re
from typing import Any, NamedTuple

import farmhash
import numpy as np

import repertory as rp
from benchmarks import harness
from benchmarks.harness import against, duration
from repertory.graph.builder import Builder
from repertory.graph.tensors import dtype_name, spec_of, string_array
from repertory.kernels.example_columns import messages
from repertory.kernels.tables import Table

TARGET = 0.9
SIDES = {"small": 16, "large": 1024}
_rng = np.random.default_rng(0)

# `x` and `y` are square float32 matrices, and `i` holds as many indices into their rows.
TRACED = {
    "add": lambda np, x, y, i: x + y,
    "broadcast divide": lambda np, x, y, i: x / (2 + y[0] ** 2),
    "power": lambda np, x, y, i: np.abs(x) ** y,
    "floor divide": lambda np, x, y, i: (
        (x * 1000).astype(np.int32) // (i[:, None].astype(np.int32) + 1)
    ),
    "exp": lambda np, x, y, i: np.exp(x),
    "arctan2": lambda np, x, y, i: np.arctan2(x, y),
    "where": lambda np, x, y, i: np.where(x > y, x, 0),
    "cast to half": lambda np, x, y, i: x.astype(np.float16),
    "complex abs": lambda np, x, y, i: np.abs(x + 1j * y),
    "sum of all": lambda np, x, y, i: x.sum(),
    "mean of columns": lambda np, x, y, i: x.mean(axis=0),
    "max of rows": lambda np, x, y, i: x.max(axis=1),
    "argmax": lambda np, x, y, i: x.argmax(axis=1),
    "any": lambda np, x, y, i: (x > 3).any(axis=1),
    "variance": lambda np, x, y, i: x.var(axis=1),
    "cumsum": lambda np, x, y, i: np.cumsum(x, axis=1),
    "sort": lambda np, x, y, i: np.sort(x),
    "argsort": lambda np, x, y, i: np.argsort(x, stable=True),
    "searchsorted": lambda np, x, y, i: np.searchsorted(np.sort(y[0]), x),
    "transpose": lambda np, x, y, i: x.T.copy(),
    "strided slice": lambda np, x, y, i: x[::2, 1::3].copy(),
    "concatenate": lambda np, x, y, i: np.concatenate([x, y], axis=1),
    "stack": lambda np, x, y, i: np.stack([x, y], axis=-1),
    "pad": lambda np, x, y, i: np.pad(x, 2),
    "mirror pad": lambda np, x, y, i: np.pad(x, 2, mode="reflect"),
    "tile": lambda np, x, y, i: np.tile(x, (2, 2)),
    "roll": lambda np, x, y, i: np.roll(x, 3, axis=1),
    "triangle": lambda np, x, y, i: np.tril(x),
    "gather rows": lambda np, x, y, i: x[i],
    "gather columns": lambda np, x, y, i: x[:, i],
    "take along axis": lambda np, x, y, i: np.take_along_axis(x, i[:, None], axis=1),
    "matmul": lambda np, x, y, i: x[:256] @ y,
    "einsum": lambda np, x, y, i: np.einsum("ij,ij->i", x, y),
    "solve": lambda np, x, y, i: np.linalg.solve(
        x[:256, :256] + 40 * np.eye(len(x[:256])), y[:256]
    ),
    "singular values": lambda np, x, y, i: np.linalg.svd(x[:128], compute_uv=False),
    "fft": lambda np, x, y, i: np.fft.rfft(x),
}


class Workload(NamedTuple):
    name: str
    ours: Any
    peers: dict
    args: tuple


def floats(*shape):
    return _rng.standard_normal(shape).astype(np.float32)


def traced(side, with_jax):
    args = floats(side, side), floats(side, side), _rng.integers(0, side, side)
    for name, body in TRACED.items():
        plain = functools.partial(body, np)
        peers = {"NumPy": plain} | ({"jax.jit": jitted(body)} if with_jax else {})
        yield Workload(name, rp.function(with_numpy(body)), peers, args)


def with_numpy(body):
    return lambda x, y, i: body(np, x, y, i)


def jitted(body):
    import jax

    compiled = jax.jit(functools.partial(body, jax.numpy))
    return lambda *args: np.asarray(compiled(*args))


def one_op(name, plain, args, *constants, arrange=None, output=None, **attrs):
    """The op on `args` and then `constants`, or on what `arrange` makes of `args`.

    It gives one of its outputs, or all. A builder works out the attrs that follow from the inputs.
    """
    builder = Builder(fold=False)
    inputs = [builder.argument(f"x{n}", spec_of(array)) for n, array in enumerate(args)]
    builder.add(name, *(arrange(*inputs) if arrange else [*inputs, *constants]), **attrs)
    *sources, last = builder.nodes.values()
    nodes = [rp.node(n.name, "Const", **n.attrs) for n in sources[len(args) :]]
    edges = [f"{e.node}:output" if "Const" in e.node else e.node for e in last.inputs]
    nodes.append(rp.node("op", name, *edges, **last.attrs))
    made = [
        (f"op:{arg.name}:{index}", dtype)
        for arg in last.op.definition.signature.outputs
        for index, dtype in enumerate(arg.dtypes(last.attrs))
    ]
    made = made if output is None else [made[output]]
    takes = ", ".join(f"x{n}: {dtype_name(array.dtype)}" for n, array in enumerate(args))
    gives = ", ".join(f"y{n}: {dtype_name(dtype)}" for n, (_, dtype) in enumerate(made))
    results = {f"y{n}": edge for n, (edge, _) in enumerate(made)}
    function = rp.FunctionDef(f"Run{name}{args[0].size}", f"{takes} -> {gives}", nodes, ret=results)
    return Workload(name.lstrip("_"), function, {"NumPy": plain}, args)


def windows(x, size):
    return np.lib.stride_tricks.sliding_window_view(x, (size, size), axis=(1, 2))


def doubled(x, axis):
    following = x.take(np.minimum(np.arange(x.shape[axis]) + 1, x.shape[axis] - 1), axis)
    pairs = np.stack([x, (x + following) / 2], axis + 1)
    return pairs.reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :])


def softmax(x):
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def segment_sums(x, ids):
    totals = np.zeros_like(x)
    np.add.at(totals, ids, x)
    return totals


def suppress(boxes, scores):
    picked, order = [], np.argsort(-scores)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    while len(order) and len(picked) < 100:
        best, order = order[0], order[1:]
        picked.append(best)
        low = np.maximum(boxes[order, :2], boxes[best, :2])
        shared = (np.minimum(boxes[order, 2:], boxes[best, 2:]) - low).clip(0).prod(axis=1)
        order = order[shared / (areas[order] + areas[best] - shared) <= 0.5]
    return np.int32(picked)


def networks(side):
    image, x, ids = (
        floats(1, side // 8 + 4, side // 8 + 4, 32),
        floats(side, side),
        _rng.integers(0, side, side),
    )
    w, depthwise, steps = floats(3, 3, 32, 32), floats(3, 3, 32, 1), [1, 1, 1, 1]
    valid = {"strides": steps, "padding": "VALID"}
    yield one_op(
        "Conv2D",
        lambda x: np.tensordot(windows(x, 3), w, [(4, 5, 3), (0, 1, 2)]),
        [image],
        w,
        **valid,
    )
    yield one_op(
        "DepthwiseConv2dNative",
        lambda x: np.einsum("nhwcij,ijc->nhwc", windows(x, 3), depthwise[..., 0]),
        [image],
        depthwise,
        **valid,
    )
    for name, reduce in (("MaxPool", np.max), ("AvgPool", np.mean)):
        plain = functools.partial(lambda reduce, x: reduce(windows(x, 3), axis=(4, 5)), reduce)
        yield one_op(name, plain, [image], ksize=[1, 3, 3, 1], **valid)
    size = np.int32(image.shape[1:3]) * 2
    yield one_op("ResizeBilinear", lambda x: doubled(doubled(x, 1), 2), [image], size)
    yield one_op("ResizeNearestNeighbor", lambda x: x.repeat(2, 2).repeat(2, 1), [image], size)
    yield one_op("Softmax", softmax, [x])
    yield one_op("TopKV2", lambda x: -np.sort(np.partition(-x, 4)[:, :5]), [x], 5, output=0)
    identity = np.eye(side, dtype=np.float32)
    yield one_op("OneHot", lambda ids: identity[ids], [ids], side, np.float32(1), np.float32(0))
    yield one_op("UnsortedSegmentSum", segment_sums, [x, ids], side)
    corners = _rng.random((4 * side, 2), np.float32)
    boxes = np.hstack([corners, corners + 0.2])
    yield one_op("NonMaxSuppressionV2", suppress, [boxes, floats(4 * side)], 100, np.float32(0.5))


def each(function, dtype=object):
    return lambda texts: np.fromiter(map(function, texts), dtype)


def densified(values, splits):
    lengths = np.diff(splits)
    dense = np.zeros((len(lengths), lengths.max()), values.dtype)
    dense[np.arange(dense.shape[1]) < lengths[:, None]] = values
    return dense


def example_of(numbers):
    example = messages().Example()
    for key, number in enumerate(numbers):
        example.features.feature[str(key)].float.value.append(number)
    return example.SerializeToString()


def parsed(texts):
    parse = messages().Example.FromString
    rows = [parse(text).features.feature for text in texts]
    return [np.float32([row[key].float.value[0] for row in rows]) for key in "01234567"]


def records(side):
    words = string_array(f"Wörd{n},".encode() for n in _rng.integers(0, 5000, 12 * side))
    lines = string_array(map(b" ".join, words.reshape(side, 12)))
    rows = {word: row for row, word in enumerate(dict.fromkeys(words[::2]))}
    table = Table(string_array(rows), np.arange(len(rows)))
    pattern = rb"[,.!?]"
    yield one_op("StringLower", each(bytes.lower), [lines])
    yield one_op(
        "StringSplitV2",
        lambda x: string_array(w for line in x for w in line.split()),
        [lines],
        b"",
        output=1,
    )
    strip = functools.partial(re.compile(pattern).sub, b"")
    yield one_op("StaticRegexReplace", each(strip), [lines], pattern=pattern, rewrite=b"")
    bucket = each(lambda word: farmhash.fingerprint64(word) % 1000, np.int64)
    yield one_op("StringToHashBucketFast", bucket, [words], num_buckets=1000)
    yield one_op(
        "_TableFind",
        each(lambda word: rows.get(word, -1), np.int64),
        [words],
        np.int64(-1),
        table=table,
    )
    yield one_op(
        "UnicodeDecode",
        lambda x: np.int32([ord(c) for line in x for c in line.decode()]),
        [lines],
        output=1,
    )
    numbers = string_array(b"%f" % number for number in floats(12 * side))
    yield one_op("StringToNumber", each(float, np.float32), [numbers])
    yield one_op(
        "AsString", lambda x: string_array(b"%d" % n for n in x.tolist()), [np.arange(12 * side)]
    )
    splits = np.cumsum([0, *_rng.integers(0, 100, side)])
    values = floats(splits[-1])
    yield one_op(
        "RaggedTensorToTensor",
        densified,
        [values, splits],
        arrange=lambda values, splits: (np.int64(-1), values, 0, [splits]),
        row_partition_types=["ROW_SPLITS"],
    )
    examples, none = string_array(map(example_of, floats(side, 8))), string_array([])
    keys = string_array(b"%d" % key for key in range(8))
    attrs = dict.fromkeys(["sparse_types", "ragged_value_types", "ragged_split_types"], ())
    constants = none, none, keys, none, [np.float32(0)] * 8
    yield one_op(
        "ParseExampleV2",
        parsed,
        [examples],
        *constants,
        num_sparse=0,
        dense_shapes=[()] * 8,
        **attrs,
    )


def require_agreement(name, result, expected):
    if isinstance(expected, np.ndarray) and expected.dtype.hasobject:
        np.testing.assert_array_equal(result, expected, err_msg=f"{name} disagrees")
    else:
        harness.require_agreement(name, result, expected)


async def measure(workloads, options):
    ratios = []
    async with rp.open_runtime() as runtime:
        for size, (name, function, peers, args) in workloads:
            if not re.search(options.only, f"{name} {size}", re.IGNORECASE):
                continue
            expected = peers["NumPy"](*args)
            if isinstance(function, rp.FunctionDef):
                runtime.library.add(function)
                function = await runtime.instantiate(function.name)
            contenders = {"ours": functools.partial(runtime.run, function, *args)}
            with rp.run_options(compile_first=True):
                require_agreement(name, await contenders["ours"](), expected)
            for label, peer in peers.items():
                require_agreement(f"{name} in {label}", peer(*args), expected)
                contenders[label] = harness.through_threads(options.loop, peer, *args)
            times = await harness.race(contenders, rounds=options.rounds, seconds=0.015)
            ratios.append(times["NumPy"] / times["ours"])
            over_jax = against(times["jax.jit"] / times["ours"], None) if "jax.jit" in times else ""
            row = duration(times["ours"]), duration(times["NumPy"]), against(ratios[-1], TARGET)
            harness.print_row(name, size, *row, over_jax)
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", default="", help="a pattern for 'NAME SIZE', such as 'pad.*large'"
    )
    parser.add_argument("--loop", default="asyncio", choices=harness.LOOPS)
    parser.add_argument("--jax", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    workloads = [
        (size, workload)
        for size, side in SIDES.items()
        for workload in (*traced(side, options.jax), *networks(side), *records(side))
    ]
    print(harness.machine())
    harness.print_header("Op", "Size", "Ours", "NumPy", "Over NumPy", "Over jax.jit")
    ratios = harness.run_on(options.loop, measure, workloads, options)
    mean = math.exp(np.log(ratios).mean())
    print(
        f"\nOver NumPy: {mean:.2f}x in geometric mean, and at worst {against(min(ratios), TARGET)}"
    )


if __name__ == "__main__":
    main()
