"""Short ways to build, run and inspect graphs."""

from collections import Counter

import numpy as np

from repertory.executors.evaluate import evaluate
from repertory.graph.attrs import FunctionRef
from repertory.graph.builder import Builder
from repertory.graph.instantiate import instantiate
from repertory.graph.tensors import TensorSpec

F32 = np.dtype("float32")
F64 = np.dtype("float64")
X = np.array([1, 2, 3, 4], F32)


def ref(name, **attrs):
    return FunctionRef(name, attrs)


def body(library, name, **attrs):
    return instantiate(library, FunctionRef(name, attrs))


def run(library, function, *args):
    return [result.tolist() for result in evaluate(function, args, library)]


def kinds(graph):
    """How many nodes there are of each op, with calls counted under their callees."""
    return Counter(n.attrs["f"].name if n.kind == "_Call" else n.kind for n in graph.body)


def ancestors(graph, name):
    """The nodes that `name` waits for, by data or control edges."""
    found, pending = set(), [name]
    while pending:
        node = graph.by_name[pending.pop()]
        new = {*node.control_inputs, *(edge.node for edge in node.inputs)} - found
        found |= new
        pending += new
    return found


def build(function, *specs, name="built", library=None):
    """The graph, just as written, of a function of values. A spec may be a bare dtype."""
    builder = Builder(library, fold=False, ordered=True)
    specs = [spec if isinstance(spec, TensorSpec) else TensorSpec(np.dtype(spec)) for spec in specs]
    results = function(*(builder.argument("x", spec) for spec in specs))
    return builder.finish(name, results if isinstance(results, list | tuple) else [results])


def loop(cond, step, state):
    builder, dtypes = state[0].builder, [value.dtype for value in state]
    cond, step = (build(f, *dtypes, name="loop", library=builder.library) for f in (cond, step))
    return builder.add("While", state, cond=cond, body=step)


def branch(selector, options, inputs):
    """An If for a boolean selector, and otherwise a Case."""
    dtypes, library = [x.dtype for x in inputs], selector.builder.library
    graphs = [build(option, *dtypes, name="option", library=library) for option in options]
    add, results = selector.builder.add, graphs[0].output_dtypes
    if selector.dtype == bool:
        return add(
            "If", selector, inputs, then_branch=graphs[0], else_branch=graphs[1], Tout=results
        )
    return add("Case", selector, inputs, branches=graphs, Tout=results)


def slope(function, args, directions, step=1e-6):
    """The derivative of a scalar function along `directions`, by central differences."""
    ahead, behind = (
        function(*(x + sign * step * d for x, d in zip(args, directions, strict=True)))
        for sign in (1, -1)
    )
    return (ahead - behind) / (2 * step)
