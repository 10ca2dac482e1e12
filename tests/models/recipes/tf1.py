"""Graphs as TensorFlow 1 built them: reference variables, Switch and Merge, TensorArrays."""

import contextlib
import random
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.grappler import tf_optimizer
from tensorflow.python.ops import control_flow_ops, rnn

from tests.models.recipes.recording import (
    floats,
    record_frozen,
    record_saved_model,
    serving,
    strings,
)

tf1 = tf.compat.v1


@contextlib.contextmanager
def old_graph():
    tf1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default(), tf1.Session() as session:
            tf1.get_variable_scope().set_use_resource(False)
            tf1.set_random_seed(0)
            yield session
    finally:
        tf1.enable_control_flow_v2()


def save(case, session, signatures, **options):
    session.run(tf1.global_variables_initializer())
    builder = tf1.saved_model.Builder(str(case / "model"))
    definitions = {
        name: tf1.saved_model.predict_signature_def(inputs, outputs)
        for name, (inputs, outputs) in signatures.items()
    }
    assets = tf1.get_collection(tf1.GraphKeys.ASSET_FILEPATHS)
    builder.add_meta_graph_and_variables(
        session, ["serve"], definitions, assets, strip_default_attrs=True, **options
    )
    builder.save()


def tf1_control_flow(case):
    with old_graph() as session:
        x = tf1.placeholder(tf.float32, [None], "x")
        n = tf1.placeholder(tf.int32, [], "n")
        w = tf1.get_variable("w", initializer=1.5)

        def shared():
            square = x * x
            return square + w, tf.cond(n > 3, lambda: square, lambda: -square)

        def collatz(value, steps):
            is_even = tf.equal(value % 2, 0)
            return tf.cond(is_even, lambda: value // 2, lambda: 3 * value + 1), steps + 1

        def row(i, total):
            inner = tf.while_loop(lambda j, _: j < i, lambda j, t: (j + 1, t * w + x), (0, total))
            return i + 1, inner[1]

        def repeated():
            return tf.while_loop(lambda i, _: i < n, row, (0, x))[1]

        def pushed(i, array):
            return i + 1, array.write(i, x[: i + 1])

        first, second = tf.cond(n > 0, shared, lambda: (x, tf.ones_like(x)))
        growing = tf.TensorArray(tf.float32, 0, dynamic_size=True, infer_shape=False)
        grown = tf.while_loop(lambda i, _: i < n, pushed, (0, growing))[1]
        ways = [control_flow_ops.switch(x, tf.equal(n % 3, k))[1] * (k + 2.0) for k in range(3)]
        chosen, index = control_flow_ops.merge(ways)
        with tf.control_dependencies([tf.Assert(n < 5, ["n is too large:", n])]):
            checked = x + 1
        outputs = {
            "branches": {"first": first, "second": second, "chosen": chosen, "index": index},
            "loops": {
                "steps": tf.while_loop(lambda value, _: value > 1, collatz, (n, 0))[1],
                "nested": tf.cond(n > 1, repeated, lambda: x),
            },
            "arrays": {
                "scanned": tf.scan(lambda total, item: total * w + item, x),
                "joined": grown.concat(),
                "size": grown.size(),
            },
            "guarded": {"checked": checked},
            "one_sided": {"taken": control_flow_ops.switch(x, n > 1)[1] * 2},
        }
        save(case, session, {name: ({"x": x, "n": n}, out) for name, out in outputs.items()})
    calls = [(name, {"x": floats(4), "n": np.int32(n)}) for name in outputs for n in (1, 3, 5)]
    record_saved_model(case, [*calls, ("branches", {"x": floats(0), "n": np.int32(0)})])


def tf1_state(case):
    with old_graph() as session:
        rows = tf1.placeholder(tf.int32, [None], "rows")
        flag = tf1.placeholder_with_default(False, [], "flag")
        count = tf1.get_variable("count", initializer=np.int64(10))
        table = tf1.get_variable("table", initializer=floats(4, 2))
        words = tf1.get_variable("words", initializer=strings("a", "", "ünï" * 60).tolist())
        split = tf1.fixed_size_partitioner(3)
        parts = tf1.get_variable("parts", [200, 2], partitioner=split)
        with tf.control_dependencies([tf1.assign_sub(count, 3)]):
            after = count * 2

        def bump(i):
            with tf.control_dependencies([tf1.assign_add(count, 1)]):
                return [i + 1]

        with tf.control_dependencies(tf.while_loop(lambda i: i < 4, bump, [0])):
            looped = tf.identity(count)
        maybe = tf.cond(flag, lambda: tf1.assign(count, 0), lambda: tf.identity(count))
        scattered = tf1.scatter_add(table, rows, tf.ones([tf.size(rows), 2]))
        signatures = {
            "read": ({"flag": flag}, {"count": count, "table": table, "words": words}),
            "subtract": ({"flag": flag}, {"after": after}),
            "loop": ({"flag": flag}, {"count": looped}),
            "reset_if": ({"flag": flag}, {"count": maybe}),
            "scatter": ({"rows": rows}, {"table": scattered}),
            "embed": ({"rows": rows}, {"y": tf1.nn.embedding_lookup(parts, rows)}),
        }
        save(case, session, signatures, saver=tf1.train.Saver(sharded=True))
    no, yes = {"flag": np.False_}, {"flag": np.True_}
    calls = [("read", {}), ("subtract", no), ("loop", no), ("reset_if", no), ("reset_if", yes)]
    calls += [("scatter", {"rows": np.int32([1, 3, 1])}), ("scatter", {"rows": np.int32([9])})]
    record_saved_model(case, [*calls, ("embed", {"rows": np.int32([0, 199, 70])}), ("read", no)])


def tf1_text(case):
    Path("words.txt").write_bytes(b"the\r\ncat\r\nsat\r\n")
    Path("weights.tsv").write_bytes(b"cat\t0.5\nsat\t-2")
    with old_graph() as session:
        text = tf1.placeholder(tf.string, [None], "text")
        lookup, index = tf.lookup, tf.lookup.TextFileIndex
        lines = lookup.TextFileInitializer(
            "words.txt", tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
        )
        columns = lookup.TextFileInitializer("weights.tsv", tf.string, 0, tf.float32, 1)
        labels = lookup.KeyValueTensorInitializer(np.int64([0, 1]), ["article", "noun"])
        ids = tf1.lookup.StaticVocabularyTable(lines, 5).lookup(text)
        outputs = {
            "ids": ids,
            "weights": tf1.lookup.StaticHashTable(columns, 0.0).lookup(text),
            "labels": tf1.lookup.StaticHashTable(labels, "other").lookup(ids),
        }
        signatures = {"serving_default": ({"text": text}, outputs)}
        save(case, session, signatures, main_op=tf1.tables_initializer())
    record_saved_model(case, serving({"text": strings("cat", "dog", "the", "sat", "")}))


def tf1_module(case):
    """As TensorFlow Hub wrote them: two graphs, one with no tags, and no saver or init op."""
    with old_graph() as session:
        words = tf1.placeholder(tf.string, [None], "words")
        pairs = tf.lookup.KeyValueTensorInitializer(["a", "b"], np.int64([4, 1]))
        rows = tf1.lookup.StaticHashTable(pairs, 0).lookup(words)
        parts = tf1.get_variable("parts", [5, 2], partitioner=tf1.fixed_size_partitioner(2))
        bias = tf1.get_variable("bias", initializer=floats(2), use_resource=True)
        scale = tf1.get_variable("scale", initializer=2.0, collections=["local_variables"])
        y = tf1.nn.embedding_lookup(parts, rows) * scale + bias
        session.run(tf1.global_variables_initializer())
        model = saved_model_pb2.SavedModel(saved_model_schema_version=1)
        for tags, output in ((["train"], -y), ([], y)):
            graph = model.meta_graphs.add()
            graph.CopyFrom(tf1.train.export_meta_graph(strip_default_attrs=True))
            graph.meta_info_def.ClearField("stripped_op_list")
            graph.meta_info_def.tags.extend(tags)
            definition = tf1.saved_model.predict_signature_def({"words": words}, {"y": output})
            graph.signature_def["default"].CopyFrom(definition)
        (case / "model/variables").mkdir(parents=True)
        prefix = str(case / "model/variables/variables")
        tf1.train.Saver().save(session, prefix, write_meta_graph=False, write_state=False)
    (case / "model/saved_model.pbtxt").write_text(str(model))
    record_saved_model(case, [("default", {"words": strings("b", "?", "a")})], tags=())


def tf1_random_programs(case, count=25, seed=0):
    """Conditionals, loops and maps, nested at random and sharing values."""
    choices = random.Random(seed)

    def expression(values, depth):
        a, b = choices.choice(values), choices.choice(values)
        kind = choices.choice(["cond", "pair", "loop", "map", "add"] if depth else ["add", "leaf"])

        def inner(*more):
            return expression([*values, *more, *more], depth - 1)

        if kind == "cond":
            return tf.cond(choices.choice([flag, a[0] > b[1]]), inner, inner)
        if kind == "pair":
            first, second = tf.cond(flag, lambda: (inner(), a), lambda: (tf.ones(3), inner()))
            return inner(first) - second
        if kind == "loop":
            trips = choices.choice([n, 2, tf.cast(a[0] > 0, tf.int32)])
            return tf.while_loop(lambda i, _: i < trips, lambda i, y: (i + 1, inner(y)), (0, a))[1]
        if kind == "map":
            return tf.map_fn(lambda item: inner(item * b)[1], a)
        return tf.sin(inner() + inner() * a if depth else a + b * w) if kind == "add" else a

    with old_graph() as session:
        x, n = tf1.placeholder(tf.float32, [3], "x"), tf1.placeholder(tf.int32, [], "n")
        flag, w = n > 1, tf1.get_variable("w", initializer=floats(3))
        outputs = {f"p{k}": {"y": expression([x, x * 2], 3) + 0} for k in range(count)}
        save(case, session, {name: ({"x": x, "n": n}, y) for name, y in outputs.items()})
    inputs = [{"x": floats(3, seed=n), "n": np.int32(n)} for n in (0, 1, 2)]
    record_saved_model(case, [(name, given) for name in outputs for given in inputs], atol=1e-4)


def frozen(case):
    with old_graph() as session:
        x = tf1.placeholder(tf.float32, [None, 3], "x")
        training = tf1.placeholder_with_default(False, [], "training")
        hidden = tf.nn.relu(x @ tf1.get_variable("w", initializer=floats(3, 2)), "hidden")
        noisy = tf.cond(training, lambda: tf1.py_func(np.sin, [hidden], tf.float32), lambda: hidden)
        names = tf.lookup.KeyValueTensorInitializer(np.int64([0, 1]), ["left", "right"])
        table = tf1.lookup.StaticHashTable(names, "")
        tf.identity(table.lookup(tf.argmax(tf.nn.softmax(noisy, name="p"), 1)), "label")
        tf1.tables_initializer()
        session.run(tf1.global_variables_initializer())
        graph = tf1.graph_util.convert_variables_to_constants(
            session, session.graph_def, ["label", "init_all_tables"]
        )
    record_frozen(case, graph, "model.pbtxt", ["p:0", "label:0"], [{"x:0": floats(5, 3)}])


def frozen_optimized(case):
    """Grappler shares nodes between conditionals, and moves their control edges."""
    with old_graph() as session:
        x, flag = tf1.placeholder(tf.float32, [2, 3], "x"), tf1.placeholder(tf.bool, [], "flag")
        y = x
        for k in (1.0, 2.0, 3.0):
            y = tf.cond(flag, lambda y=y, k=k: tf.exp(x) * k + y, lambda y=y: y * tf.sin(x))
        y = tf.map_fn(lambda row: tf.cond(row[0] > 0, lambda: row * 2, lambda: row + 1), y)
        tf1.add_to_collection("train_op", tf.identity(y, "y"))
        config = tf1.ConfigProto()
        config.graph_options.rewrite_options.min_graph_nodes = -1
        config.graph_options.rewrite_options.remapping = 2  # Off: its fused ops are internal.
        graph = tf_optimizer.OptimizeGraph(config, tf1.train.export_meta_graph(graph=session.graph))
    calls = [{"x:0": floats(2, 3), "flag:0": np.bool_(flag)} for flag in (0, 1)]
    record_frozen(case, graph, "model.pb", ["y:0"], calls)


def tf1_rnn(case):
    from tf_keras.src.layers.rnn import legacy_cells

    with old_graph() as session:
        x = tf1.placeholder(tf.float32, [None, None, 3], "x")
        lengths = tf1.placeholder(tf.int32, [None], "lengths")
        cells = legacy_cells.LSTMCell(4, use_peepholes=True), legacy_cells.GRUCell(4)
        steps, (_, last) = rnn.bidirectional_dynamic_rnn(*cells, x, lengths, dtype=tf.float32)
        outputs = {"steps": tf.concat(steps, -1), "last": last}
        save(case, session, {"serving_default": ({"x": x, "lengths": lengths}, outputs)})
    record_saved_model(case, serving({"x": floats(3, 5, 3), "lengths": np.int32([5, 0, 2])}))


def tf1_estimator(case):
    """What a canned Estimator exports: parsed Examples, feature columns and class names."""
    Path("colours.txt").write_text("red\ngreen\nblue\n")
    with old_graph() as session:
        column = tf.feature_column
        colour = column.categorical_column_with_vocabulary_file(
            "colour", "colours.txt", 3, tf.string, None, 2
        )
        city = column.categorical_column_with_hash_bucket("city", 11)
        size = column.categorical_column_with_vocabulary_list("size", ["s", "m"])
        age = column.numeric_column("age", default_value=30.0)
        decade = column.bucketized_column(age, [20, 30, 40])
        deep = [age, column.embedding_column(city, 3), column.indicator_column(colour)]
        deep += [column.embedding_column(size, 2, "sqrtn")]
        wide = [colour, decade, column.crossed_column([size, decade], 7)]
        examples = tf1.placeholder(tf.string, [None], "examples")
        features = tf.io.parse_example(examples, column.make_parse_example_spec(deep + wide))
        with tf1.variable_scope("net", partitioner=tf1.fixed_size_partitioner(2)):
            hidden = tf1.feature_column.input_layer(features, deep)
            logits = tf1.feature_column.linear_model(features, wide, 2)
        logits += hidden @ floats(hidden.shape[1], 2) / 30
        classes = tf.strings.as_string(tf.argmax(logits, 1))
        outputs = {"scores": tf.nn.softmax(logits), "classes": classes}
        session.run(tf1.global_variables_initializer())
        shaken = [v.assign(floats(*v.shape, seed=i)) for i, v in enumerate(tf1.global_variables())]
        session.run(shaken)
        tf1.saved_model.simple_save(
            session, str(case / "model"), {"examples": examples}, outputs, tf1.tables_initializer()
        )

    def example(**features):
        message = tf.train.Example()
        for name, values in features.items():
            feature = message.features.feature[name]
            (feature.float_list if name == "age" else feature.bytes_list).value.extend(values)
        return message.SerializeToString()

    batch = strings(
        example(colour=[b"red", b"pink"], city=[b"Oslo"], size=[b"m", b"s"], age=[25.1]),
        example(city=[b"Lima", b"Pune"], size=[b"xl"]),
        example(),
    )
    record_saved_model(case, serving({"examples": batch}))


def tf1_detector(case):
    """The shape of an object detector: resizing and suppression, each mapped over the batch."""
    with old_graph() as session:
        images = tf1.placeholder(tf.uint8, [None, None, None, 3], "image_tensor")
        x = tf.map_fn(lambda image: tf1.image.resize(image, [16, 16]), tf.cast(images, tf.float32))
        x = tf.nn.conv2d(x / 127.5 - 1, tf1.get_variable("k", [3, 3, 3, 6]), 4, "SAME")
        statistics = [tf.ones(6), tf.zeros(6), tf.zeros(6), tf.ones(6)]
        x = tf.reshape(tf1.nn.fused_batch_norm(x, *statistics, is_training=False)[0], [-1, 16, 6])
        corners = tf.sigmoid(x[..., :2])
        boxes = tf.concat([corners, corners + tf.exp(x[..., 2:4]) / 4], -1)

        def suppress(pair):
            boxes, scores = pair
            candidates = tf.reshape(tf.where(scores > 0.45), [-1])
            boxes, scores = tf.gather(boxes, candidates), tf.gather(scores, candidates)
            kept = tf.gather(boxes, tf.image.non_max_suppression(boxes, scores, 5, 0.3))
            count = tf.shape(kept)[0]
            padded = tf.cond(
                count < 5, lambda: tf.pad(kept, [[0, 5 - count], [0, 0]]), lambda: kept
            )
            return padded, count

        found, counts = tf.map_fn(suppress, (boxes, tf.sigmoid(x[..., 4])), (tf.float32, tf.int32))
        crops = tf.image.crop_and_resize(images, found[0], tf.zeros(5, tf.int32), [2, 2])
        outputs = {"boxes": found, "counts": counts, "crops": crops / 255}
        save(case, session, {"serving_default": ({"images": images}, outputs)})
    pixels = np.random.default_rng(0).integers(0, 256, (2, 21, 30, 3), np.uint8)
    record_saved_model(case, serving({"images": pixels}))
