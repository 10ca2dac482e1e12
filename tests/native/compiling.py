"""Builds small graphs, and runs them natively and in the interpreter."""

import platform
import tracemalloc

import numpy as np
import pytest

import repertory.kernels  # noqa: F401
from repertory.executors.compiler_thread import compiler
from repertory.executors.evaluate import DEVICE
from repertory.executors.generated import generate
from repertory.executors.interpreter import interpret
from repertory.executors.native import compile_graph, replacing
from repertory.executors.native.target import find_target
from repertory.graph.builder import Builder
from repertory.graph.library import FunctionLibrary
from repertory.graph.linking import link
from repertory.graph.passes import specialize
from repertory.graph.running import BuildContext, RunContext
from repertory.graph.tensors import spec_of


def _baseline(cpu, needs):
    can_run = platform.machine() == "x86_64" and needs in find_target().features.split(",")
    skip = pytest.mark.skipif(not can_run, reason=f"this processor cannot run {cpu} code")
    return pytest.param(cpu, marks=[pytest.mark.slow, skip])


on_each_cpu = pytest.mark.parametrize(
    "cpu", [None, _baseline("haswell", "+avx2"), _baseline("x86-64", "+sse2")]
)


def build(function, *args, name="f"):
    """`function` takes and returns values. `args` are arrays, values or specs."""
    builder = Builder()
    results = function(*[builder.argument("x", spec_of(arg)) for arg in args])
    return builder.finish(name, results if isinstance(results, list | tuple) else [results])


def specialized(graph):
    return specialize(link(graph, FunctionLibrary()), graph.input_specs, lower=True)


def compiled(graph, cpu=None):
    """Even a lone small op goes native."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replacing._Compiler, "_is_as_quick_in_numpy", lambda *_: False)
        return compile_graph(graph, cpu)


def kinds(graph):
    return [node.kind for node in graph.body if node.kind != "Const"]


def program_of(graph, executor=generate):
    return executor(graph, BuildContext(DEVICE, {}, None, {}))


def finish(steps):
    with np.errstate(all="ignore"):
        while True:
            try:
                next(steps)
            except StopIteration as stop:
                return [np.asarray(result) for result in stop.value]


def run(graph, *args, executor=generate):
    return finish(program_of(graph, executor).steps(RunContext(), *args))


def peak_bytes(graph, x, executor):
    tracemalloc.start()
    try:
        finish(program_of(graph, executor).steps(RunContext(), x))
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def assert_same(got, expected, rtol=0.0, atol=0.0):
    for mine, theirs in zip(got, expected, strict=True):
        if rtol or atol:
            np.testing.assert_allclose(mine, theirs, rtol=rtol, atol=atol, strict=True)
        else:
            np.testing.assert_array_equal(mine, theirs, strict=True)


def check(function, *args, cpu=None, rtol=0.0, atol=0.0, whole=True):
    """Compare native code with the interpreter. With `whole`, it has to be one native call."""
    graph = specialized(build(function, *args))
    native = compiled(graph, cpu)
    if whole:
        assert kinds(native) in (["_Native"], ["_ResumableNative"]), str(native)
    before = [np.array(arg) for arg in args]
    expected = run(graph, *args, executor=interpret)
    for _ in range(2):  # The second run has the code for any strided inputs.
        assert_same(run(native, *args), expected, rtol, atol)
        compiler.join(60)
    assert_same(args, before)
    return native
