"""Ask TensorFlow for its answers: `python -m tests.ops.record [FAMILY ...]`."""

import argparse
import json
import os
import pathlib
import sys

import numpy as np

from repertory.graph.op import OPS
from repertory.graph.tensors import STRING
from tests.ops import answers
from tests.ops.case import FAMILIES, cases_of, flatten

os.environ |= {"TF_CPP_MIN_LOG_LEVEL": "3", "TF_ENABLE_ONEDNN_OPTS": "0"}

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context
from tensorflow.python.framework import op_def_registry


def convert(value):
    if isinstance(value, list | tuple):
        return [convert(item) for item in value]
    if isinstance(value, np.dtype | type):
        return tf.string if value == STRING else tf.as_dtype(value)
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


class TensorFlowOps:
    """`tf.raw_ops`, but with inputs by position: its wrappers rename and reorder them."""

    def __getattr__(self, name):
        def run(*inputs, **attrs):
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
    return [np.asarray(r.numpy(), STRING if r.dtype == tf.string else None) for r in results]


def describe_attr(attr):
    """The default, where it is a plain value."""
    kind = attr.default_value.WhichOneof("value")
    value = getattr(attr.default_value, kind) if kind else None
    if kind == "type":
        return tf.as_dtype(value).name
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
        if name[0] != "_" and (definition := op_def_registry.get(name)) is not None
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
        found = []
        for case in cases_of(family):
            print(f"{family}: {case.name:50}", end="\r", file=sys.stderr)  # TensorFlow may abort.
            found.append(answer(case))
        answers.save(family, found, folder, size)
        refusals = sum(isinstance(item, str) for item in found)
        print(f"{family}: {len(found)} cases, of which TensorFlow refused {refusals}".ljust(70))


if __name__ == "__main__":
    main()
