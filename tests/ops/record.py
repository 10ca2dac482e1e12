"""Ask TensorFlow for its answers: `python -m tests.ops.record [FAMILY ...]`."""

import argparse
import contextlib
import json
import multiprocessing
import os
import pathlib
import signal
import sys

import numpy as np

from repertory.graph.op import OPS
from repertory.graph.tensors import STRING, VARIANT
from tests.ops import answers
from tests.ops.case import FAMILIES, cases_of, flatten

os.environ |= {"TF_CPP_MIN_LOG_LEVEL": "3", "TF_ENABLE_ONEDNN_OPTS": "0"}

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context
from tensorflow.python.framework import op_def_registry

CRASHED = "TensorFlow crashes"
PATIENCE_SECONDS = 10
QUANTIZED = ("QuantizeV2", "Dequantize", "Quantized", "QuantizeDown", "Requantiz")


def convert(value):
    if isinstance(value, list | tuple):
        return [convert(item) for item in value]
    if isinstance(value, np.dtype | type):
        return {STRING: tf.string, VARIANT: tf.variant}.get(np.dtype(value)) or tf.as_dtype(value)
    if isinstance(value, np.ndarray | np.generic):
        return tf.constant(value, convert(value.dtype))
    return value


def output_type_defaults(name):
    """The eager runtime fills in every default but these."""
    definition = op_def_registry.get(name)
    inferred = {arg.type_attr for arg in definition.input_arg}
    return {
        attr.name: tf.as_dtype(attr.default_value.type)
        for attr in definition.attr
        if attr.default_value.type and attr.name not in inferred
    }


def as_tensors(name, inputs):
    """Python values take the dtype that the signature asks for, as they do in our builder."""
    definition = op_def_registry.get(name)
    pairs = list(zip(definition.input_arg, convert(inputs), strict=True))
    dtypes = {attr.name: attr.default_value.type or None for attr in definition.attr}
    for arg, given in pairs:
        for tensor in filter(tf.is_tensor, flatten(given)):
            dtypes[arg.type_attr] = tensor.dtype
    tensors = []
    for arg, given in pairs:
        dtype = arg.type or (dtypes[arg.type_attr] if arg.type_attr else None)
        is_list = arg.number_attr or arg.type_list_attr
        group = [tf.convert_to_tensor(x, dtype_hint=dtype) for x in (given if is_list else [given])]
        tensors.append(group if is_list else group[0])
    return tensors


def with_quantized_dtypes(name, inputs, attrs):
    """We hold qint8 and its kind as the plain integers."""

    def quantized(dtype):
        return tf.as_dtype(f"q{tf.as_dtype(dtype).name}")

    def levels(x):
        if isinstance(x, list):
            return list(map(levels, x))
        return tf.bitcast(x, quantized(x.dtype)) if x.dtype.is_integer else x

    pairs = zip(op_def_registry.get(name).input_arg, inputs, strict=True)
    inputs = [x if arg.name in ("shape", "concat_dim") else levels(x) for arg, x in pairs]
    return inputs, {
        key: quantized(v) if key in ("T", "out_type") else v for key, v in attrs.items()
    }


class TensorFlowOps:
    """`tf.raw_ops`, but with inputs by position: its wrappers rename and reorder them."""

    def __getattr__(self, name):
        def run(*inputs, **attrs):
            if name.startswith(QUANTIZED):
                inputs, attrs = with_quantized_dtypes(name, inputs, attrs)
            flat_attrs = []
            for key, value in (output_type_defaults(name) | attrs).items():
                flat_attrs += [
                    key,
                    value.item() if isinstance(value, np.generic) else convert(value),
                ]
            eager = context.context()
            eager.ensure_initialized()
            return pywrap_tfe.TFE_Py_FastPathExecute(
                eager, name, None, *as_tensors(name, inputs), *flat_attrs
            )

        return run


def answer(case):
    if not case.asks_tensorflow:
        return None
    try:
        results = case.apply(TensorFlowOps(), convert(case.arrays))
    except Exception as refusal:
        if not hasattr(refusal, "code"):  # The case itself is at fault.
            raise RuntimeError(f"TensorFlow could not be asked about {case}") from refusal
        return refusal.message.split("}} ")[-1][:80]
    return [np.asarray(r.numpy(), plain_dtype(r.dtype)) for r in results]


def answer_all(cases):
    """Some inputs crash TensorFlow, so a forked child asks, and another carries on after it."""
    found = []

    def ask(pipe):
        for case in cases[len(found) :]:
            signal.alarm(PATIENCE_SECONDS)
            pipe.send(answer(case))

    while len(found) < len(cases):
        ours, theirs = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(target=ask, args=[theirs])
        child.start()
        theirs.close()
        with contextlib.suppress(EOFError), ours:
            while True:
                found.append(ours.recv())
        child.join()
        if child.exitcode > 0:
            sys.exit(child.exitcode)
        if len(found) < len(cases):
            print(f"TensorFlow crashed on {cases[len(found)]}"[:200])
            found.append(CRASHED)
    return found


def plain_dtype(dtype):
    return STRING if dtype == tf.string else np.dtype(dtype.name.removeprefix("q"))


def describe_attr(attr):
    """The default, where it is a plain value."""
    kind = attr.default_value.WhichOneof("value")
    value = getattr(attr.default_value, kind) if kind else None
    if kind == "type":
        return tf.as_dtype(value).name.removeprefix("q")
    if kind == "list":
        return [*value.i, *value.f] or None
    return value.decode() if kind == "s" else value if kind in ("b", "i", "f") else None


def signatures():
    return {
        name: {
            "inputs": [arg.name for arg in definition.input_arg],
            "outputs": [arg.name for arg in definition.output_arg],
            "attrs": {attr.name: describe_attr(attr) for attr in definition.attr},
        }
        for name in OPS
        if (name[0] != "_" or name.startswith("_Fused"))
        and (definition := op_def_registry.get(name)) is not None
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=FAMILIES)
    parser.add_argument("--whole", type=pathlib.Path, help="put unsampled answers in this folder")
    options = parser.parse_args()
    tf.config.threading.set_intra_op_parallelism_threads(1)
    folder, size = answers.RECORDINGS, answers.SAMPLE_SIZE
    if options.whole:
        folder, size = options.whole, sys.maxsize
        (folder / "signatures.json").write_text(json.dumps(signatures()))
    for family in options.families:
        found = answer_all(cases_of(family))
        answers.save(family, found, folder, size)
        refusals = sum(isinstance(item, str) for item in found)
        print(f"{family}: {len(found)} cases, of which TensorFlow refused {refusals}")


if __name__ == "__main__":
    main()
