"""Calls an exported model in TensorFlow, and writes what it answers."""

import json

import numpy as np
import tensorflow as tf

tf1 = tf.compat.v1


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def strings(*items):
    return np.array([item.encode() if isinstance(item, str) else item for item in items], object)


def record(case, settings, calls, answer, *, rtol=1e-4, atol=1e-5):
    """`calls` has pairs of a signature's name and its inputs; `answer` takes such a pair."""
    arrays, entries = {}, []

    def stored(tensors):
        keys = {}
        for name, value in tensors.items():
            array = np.asarray(value)
            keys[name] = f"a{len(arrays)}"
            arrays[keys[name]] = array.astype("S") if array.dtype == object else array
        return keys

    for signature, inputs in calls:
        entry = {"signature": signature} if signature else {}
        entry["inputs"] = stored(inputs)
        try:
            entry["outputs"] = stored(answer(signature, inputs))
        except tf.errors.InvalidArgumentError:
            entry["error"] = "INVALID_ARGUMENT"
        entries.append(entry)
    np.savez_compressed(case / "arrays.npz", **arrays)
    settings = {**settings, "rtol": rtol, "atol": atol, "calls": entries}
    (case / "case.json").write_text(json.dumps(settings) + "\n")


def record_saved_model(case, calls, tags=("serve",), **tolerances):
    """Through a session, as TensorFlow Serving does. It takes models of any age."""
    with tf.Graph().as_default(), tf1.Session() as session:
        signatures = tf1.saved_model.load(session, tags, str(case / "model")).signature_def
        if not tags:  # A module has no init op, and leaves this to its user.
            session.run([tf1.tables_initializer(), tf1.local_variables_initializer()])

        def answer(name, inputs):
            signature = signatures[name]
            feeds = {signature.inputs[key].name: value for key, value in inputs.items()}
            return session.run({key: info.name for key, info in signature.outputs.items()}, feeds)

        record(case, {"model": "model", "signature": calls[0][0]}, calls, answer, **tolerances)


def record_frozen(case, graph_def, file, outputs, calls):
    tf.io.write_graph(graph_def, str(case), file, as_text=file.endswith("txt"))
    with tf.Graph().as_default(), tf1.Session() as session:
        tf1.import_graph_def(graph_def, name="")
        if any(node.name == "init_all_tables" for node in graph_def.node):
            session.run("init_all_tables")
        record(
            case,
            {"model": file, "inputs": list(calls[0]), "outputs": outputs},
            [(None, inputs) for inputs in calls],
            lambda _, inputs: session.run({name: name for name in outputs}, inputs),
        )


def serving(*calls):
    return [("serving_default", inputs) for inputs in calls]


def record_function(case, root, function, *calls, **tolerances):
    """Export a function of keywords, whose first axes may have any size, and record the calls."""

    def flattened(**inputs):
        outputs = tf.nest.flatten(function(**inputs), expand_composites=True)
        return {f"y{position}": output for position, output in enumerate(outputs)}

    specs = {
        name: tf.TensorSpec([None, *x.shape[1:]][: x.ndim], tf.constant(x).dtype, name)
        for name, x in calls[0].items()
    }
    signature = tf.function(flattened, autograph=False).get_concrete_function(**specs)
    tf.saved_model.save(root, str(case / "model"), signature)
    record_saved_model(case, serving(*calls), **tolerances)
