"""Runs a graph in the interpreter, and holds every kernel to what its op declares."""

import numpy as np

from repertory.executors.evaluate import evaluate
from repertory.executors.interpreter import interpret
from repertory.graph.running import Program
from repertory.graph.tensors import STRING, Variant


def awkward(array):
    """The same values, read-only and in a layout that a careless kernel mishandles."""
    if array.ndim == 0 and array.dtype != STRING:
        return array[()]
    wider = np.empty([2 * size for size in array.shape], array.dtype, order="F")
    view = wider[(*[slice(None, None, -2)] * array.ndim, ...)]
    view[...] = array
    view.flags.writeable = False
    return view


def read_only(array):
    copy = np.array(array)
    copy.flags.writeable = False
    return copy


def _check_node(graph, node, inputs, outputs, began):
    for spec, output in zip(node.specs, outputs, strict=True):
        assert isinstance(output, np.ndarray | np.generic | Variant), f"{node} gave {output!r}"
        assert output.dtype == spec.dtype, f"{node} gave dtype {output.dtype}"
        assert spec.admits(output.shape), f"{node} gave shape {output.shape}"
    if node.op.fresh:
        arrays = [output for output in outputs if isinstance(output, np.ndarray)]
        others = [given for given in inputs if isinstance(given, np.ndarray)]
        for array in arrays:
            assert array.flags.writeable or not array.size, f"{node} is not fresh: it is read-only"
            assert not any(np.shares_memory(array, o) for o in others), f"{node} is not fresh"
            others.append(array)


def _interpret_and_check(graph, context):
    program = interpret(graph, context)

    def steps(run, *args):
        run.observer = _check_node
        return program.steps(run, *args)

    return Program(steps)


def run_checked(graph, arrays, layout=read_only):
    return evaluate(graph, [layout(array) for array in arrays], compile=_interpret_and_check)
