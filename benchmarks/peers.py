"""Each peer's best form of a workload, as a function from NumPy arrays to NumPy arrays."""

import functools

import numpy as np

from benchmarks import namespaces


def numpy_peer(workload):
    return workload.make(namespaces.Numpy())


def jax_peer(workload):
    import jax

    jitted = jax.jit(workload.make(namespaces.Jax()))
    if any(arg.dtype == np.float64 for arg in workload.args):  # Or it would compute in float32.
        jitted = jax.enable_x64(True)(jitted)

    def call(*args):
        result = jitted(*args)
        return tuple(map(np.asarray, result)) if type(result) is tuple else np.asarray(result)

    return call


def tensorflow_peer(workload, *, xla):
    import tensorflow as tf

    traced = tf.function(workload.make(namespaces.TensorFlow()), jit_compile=xla, autograph=False)
    concrete = traced.get_concrete_function(*map(tf.constant, workload.args))

    def call(*args):
        result = concrete(*map(tf.constant, args))
        return tuple(item.numpy() for item in result) if type(result) is tuple else result.numpy()

    return call


def onnx_session(model, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def onnx_peer(workload, *, threads):
    from benchmarks.onnx_namespace import Onnx

    recorder = Onnx()
    model, names = recorder.model(workload.make(recorder), workload.args)
    session = onnx_session(model, threads)
    outputs = [output.name for output in session.get_outputs()]
    return lambda *args: session.run(outputs, dict(zip(names, args, strict=False)))


PEERS = {
    "NumPy": numpy_peer,
    "jax.jit": jax_peer,
    "tf.function": functools.partial(tensorflow_peer, xla=False),
    "tf.function, XLA": functools.partial(tensorflow_peer, xla=True),
    "ONNX Runtime": functools.partial(onnx_peer, threads=0),
    "ONNX Runtime, 1 thread": functools.partial(onnx_peer, threads=1),
}
