"""Modules and functions, as TensorFlow 2 saves them."""

from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from tests.models.recipes.recording import (
    floats,
    record_frozen,
    record_saved_model,
    serving,
    strings,
)


def signature(function, **inputs):
    specs = [tf.TensorSpec(shape, dtype, name) for name, (dtype, *shape) in inputs.items()]
    return tf.function(function, input_signature=specs, autograph=False)


def holding(**members):
    module = tf.Module()
    for name, member in members.items():
        setattr(module, name, member)
    return module


def _dense(seed=0):
    shapes = {"w1": (4, 8), "b1": (8,), "w2": (8, 3), "b2": (3,)}
    m = holding(
        **{
            name: tf.Variable(floats(*shape, seed=seed), name=name)
            for name, shape in shapes.items()
        }
    )

    def classify(x):
        return {"probabilities": tf.nn.softmax(tf.tanh(x @ m.w1 + m.b1) @ m.w2 + m.b2)}

    m.classify = signature(classify, x=(tf.float32, None, 4))
    return m


def dense(case, seed=0):
    module = _dense(seed)
    tf.saved_model.save(module, str(case / "model"), module.classify)
    record_saved_model(case, serving({"x": floats(2, 4)}, {"x": floats(0, 4)}))


def dense_retrained(case):
    dense(case, seed=1)


def tf2_bfloat16(case):
    """Each op rounds. The tolerance is far below a bfloat16's precision, so that it has to."""
    m = holding(w=tf.Variable(tf.cast(floats(3, 2), tf.bfloat16)))

    def serve(x):
        scale = tf.constant([1.1, 0.3], tf.bfloat16)
        y = tf.cast(x, tf.bfloat16)[:, None] * m.w * scale + 0.7
        return {"y": tf.cast(y, tf.float32)}

    tf.saved_model.save(m, str(case / "model"), signature(serve, x=(tf.float32, 3)))
    special = np.float32([np.nan, -np.inf, 1 + 2**-8])
    record_saved_model(case, serving({"x": floats(3)}, {"x": special}))


def tf2_batched(case):
    """BatchFunction, as models for TensorFlow Serving have it."""
    m = _dense()
    batched = tf.nondifferentiable_batch_function(1, 8, 10)(lambda x: (x @ m.w1, -x))
    serve = signature(lambda x: dict(zip("yz", batched(x), strict=True)), x=(tf.float32, None, 4))
    tf.saved_model.save(m, str(case / "model"), serve)
    record_saved_model(case, serving({"x": floats(2, 4)}))


def tf2_sharded(case):
    """Variables are cut into slices, across many files."""
    module = _dense()
    policy = tf.train.experimental.MaxShardSizePolicy(max_shard_size=100)
    options = tf.saved_model.SaveOptions(experimental_sharding_callback=policy)
    tf.saved_model.save(module, str(case / "model"), module.classify, options)
    record_saved_model(case, serving({"x": floats(2, 4)}))


def tf2_state(case):
    m = holding(
        total=tf.Variable(1.0),
        scale=tf.Variable(3.0),
        other=tf.Variable(5.0),
        seen=tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1),
    )
    m.seen.insert(["saved"], tf.constant([7], tf.int64))

    def accumulate(n):
        def step(i):
            m.total.assign_add(m.scale)
            return [i + 1]

        tf.while_loop(lambda i: i < n, step, [0])
        tf.debugging.assert_less(m.total, 100.0)
        return {"total": m.total.read_value()}

    def power(n):
        y = tf.while_loop(lambda i, _: i < n, lambda i, y: (i + 1, y * m.scale), (0, 1.0))[1]
        return {"y": tf.cond(n > 2, lambda: y + m.scale, lambda: y)}

    def either(n):
        handle = tf.cond(n > 0, lambda: m.other.handle, lambda: m.total.handle)
        return {"y": tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)}

    def remember(words):
        before = m.seen.lookup(words)
        m.seen.insert(words, tf.range(tf.size(words, tf.int64)))
        return {"before": before, "size": m.seen.size()}

    def reset():
        m.total.assign(0.0)
        return {}

    signatures = {f.__name__: signature(f, n=(tf.int32,)) for f in (accumulate, power, either)}
    signatures["remember"] = signature(remember, words=(tf.string, None))
    signatures["reset"] = signature(reset)
    tf.saved_model.save(m, str(case / "model"), signatures)
    calls = [(name, {"n": np.int32(n)}) for n in (3, 0, 2) for name in list(signatures)[:3]]
    calls += [("remember", {"words": strings("new", "saved")})] * 2
    record_saved_model(case, calls)


def frozen_cases(case):
    """Freezing lowers a Case to many-way switches, here nested and in a loop."""

    def choose(i, x):
        def inner():
            return tf.switch_case(i // 2, [lambda: x + 1, lambda: x * x])

        return tf.switch_case(i, [lambda: -x, inner, lambda: tf.ones(2), inner])

    def forward(i, x):
        _, y = tf.while_loop(lambda k, _: k < i, lambda k, y: (k + 1, choose(k, y)), (0, x))
        return choose(i, x), y

    traced = signature(forward, i=(tf.int32,), x=(tf.float32, 2)).get_concrete_function()
    graph = convert_variables_to_constants_v2(traced).graph.as_graph_def()
    assert any(node.op == "_SwitchN" for node in graph.node)
    calls = [{"i:0": np.int32(i), "x:0": floats(2)} for i in range(-1, 6)]
    record_frozen(case, graph, "model.pb", ["Identity:0", "Identity_1:0"], calls)


def tf2_dense_table(case):
    """Its checkpoint has every bucket, the free ones too."""
    table = tf.lookup.experimental.DenseHashTable(tf.int64, tf.float32, -1.0, -5, -6, 8)
    table.insert(np.int64([1, 2, 3]), [0.5, 1.5, 2.5])
    table.remove(np.int64([2]))

    def swap(keys):
        before = table.lookup(keys)
        table.insert(keys, tf.cast(keys, tf.float32))
        return {"before": before, "size": table.size()}

    serve = signature(swap, keys=(tf.int64, None))
    tf.saved_model.save(holding(table=table), str(case / "model"), serve)
    record_saved_model(case, serving(*[{"keys": np.int64([3, 2, 9])}] * 2))


def tf2_signatures(case):
    """Beside those that we can run are some that we cannot, or must not."""

    def mixed(count, text, weight):
        tf.print(text, output_stream="file://printed.txt")
        return {"scaled": tf.cast(count, tf.float32) * weight, "text": text}

    def unsupported(path):
        tf.io.write_file(path, tf.io.read_file(path))
        return {"y": tf.numpy_function(len, [path], tf.int64)}

    def tiny_float(x):
        return {"y": tf.cast(tf.cast(x, tf.dtypes.experimental.float8_e5m2), tf.float32)}

    signatures = {
        "mixed": signature(mixed, count=(tf.uint8, None), text=(tf.string,), weight=(tf.float32,)),
        "unsupported": signature(unsupported, path=(tf.string,)),
        "tiny_float": signature(tiny_float, x=(tf.float32,)),
    }
    tf.saved_model.save(tf.Module(), str(case / "model"), signatures)
    inputs = {"count": np.uint8([1, 200]), "text": np.array(b"a", object), "weight": np.float32(2)}
    record_saved_model(case, [("mixed", inputs)])


def tf2_reloaded(case):
    """A text embedding wrapped in another model, as those from TensorFlow Hub are."""
    Path("tokens.txt").write_text("good\nbad\nfilm\n")
    index = tf.lookup.TextFileIndex
    lines = tf.lookup.TextFileInitializer(
        "tokens.txt", tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
    )
    inner = holding(table=tf.lookup.StaticVocabularyTable(lines, 3), rows=tf.Variable(floats(6, 4)))

    def embed(text):
        tokens = tf.compat.v1.string_split(tf.strings.regex_replace(text, r"\pP", ""), " ")
        tokens, _ = tf.sparse.fill_empty_rows(tokens, "")
        ids = tf.SparseTensor(tokens.indices, inner.table.lookup(tokens.values), tokens.dense_shape)
        return tf.nn.embedding_lookup_sparse(inner.rows, ids, None, combiner="sqrtn")

    inner.embed = signature(embed, text=(tf.string, None))
    tf.saved_model.save(inner, "inner")
    outer = holding(inner=tf.saved_model.load("inner"), head=_dense())
    serve = signature(
        lambda text: outer.head.classify(outer.inner.embed(text)), text=(tf.string, None)
    )
    tf.saved_model.save(outer, str(case / "model"), serve)
    record_saved_model(case, serving({"text": strings("good film!", "", "a bad, bad film")}))


def tf2_gradients(case):
    """`gradient` is TensorFlow's derivative of the sum of `forward`."""
    m = holding(kernel=tf.Variable(floats(3, 2, 4)), w=tf.Variable(floats(4, 4) / 2))

    @tf.custom_gradient
    def straight_through(x):
        return tf.round(x * 4) / 4, lambda dy: dy * tf.sigmoid(x)

    def forward(x):
        steps = tf.transpose(tf.nn.relu(tf.nn.conv1d(x, m.kernel, 1, "SAME")), [1, 0, 2])
        states = tf.scan(lambda state, step: tf.tanh(state @ m.w + step), steps)
        y = tf.cond(x[0, 0, 0] > 0, lambda: states[-1] ** 2, lambda: tf.exp(states[-1]))
        return {"y": y + straight_through(y * 3)}

    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            total = tf.reduce_sum(forward(x)["y"])
        return {"dx": tape.gradient(total, x)}

    signatures = {f.__name__: signature(f, x=(tf.float32, None, 5, 2)) for f in (forward, gradient)}
    tf.saved_model.save(m, str(case / "model"), signatures)
    calls = [(name, {"x": floats(2, 5, 2) * sign}) for sign in (1, -1) for name in signatures]
    record_saved_model(case, calls)
