"""Seeded random functions of three float64 tensors, with calls, branches, loops and state."""

import random

import numpy as np

from repertory.graph.builder import Builder, run_kernel
from repertory.graph.graph import Graph
from repertory.graph.instantiate import add_graph, instantiate
from repertory.graph.library import FunctionLibrary
from repertory.graph.tensors import TensorSpec
from repertory.graph.value import ops
from repertory.graph.variables import Cell
from tests.graph.helpers import F64, branch, build, loop

SHAPES = [(), (3,), (2, 1), (2, 3)]  # Any two of them broadcast.
SMOOTH = [
    lambda a, b: a + b,
    lambda a, b: a - b * 0.5,
    lambda a, b: ops.Tanh(a * b),
    lambda a, b: ops.Sin(a) * 1.0,
    lambda a, b: ops.Identity(a),
    lambda a, b: ops.Sin(ops.SquaredDifference(a, b)),
    lambda a, b: ops.Mean(ops.Reshape(a, [-1]), 0) * ops.Cos(b),
    lambda a, b: ops.BroadcastTo(ops.Cos(a), ops.Shape(a + b)),
    lambda a, b: ops.IdentityN([a, b])[1],
    lambda a, b: a + ops.Exp(a.builder.constant(-1.0)),
]


class Program:
    """`graph` is the function, instantiated from `library`. It counts in the variable `cell`."""

    def __init__(self, seed, *, depth=2, devices=(), opaque_calls=True):
        self._random = random.Random(seed)
        self._devices = devices
        self._opaque_calls = opaque_calls
        self.library = FunctionLibrary()
        self.cell = Cell(np.array(0.0))
        builder = Builder(self.library, fold=False, ordered=True)
        arguments = [builder.argument("x", TensorSpec(F64)) for _ in range(3)]
        results = self._block(depth, arguments, steps=8)
        self.ref = add_graph(self.library, builder.finish("program", results))
        self.graph = instantiate(self.library, self.ref)
        rng = np.random.default_rng(seed)
        self.args = [rng.normal(size=self._random.choice(SHAPES)) for _ in arguments]

    def _block(self, depth, inputs, steps=3):
        """As many results as there are inputs."""
        values, choice, builder = list(inputs), self._random.choice, inputs[0].builder
        kinds = [self._smooth] * 4 + [self._tick] * (not self._devices)
        kinds += [self._call, self._branch, self._loop] * bool(depth)
        for _ in range(steps):
            builder.device = choice(self._devices) if self._devices and steps > 3 else ""
            builder.waits = (choice(values).node.name,) if self._random.random() < 0.15 else ()
            values += choice(kinds)(
                depth - 1, [choice(values[-4:]), choice(values), choice(values)]
            )
        builder.waits = ()
        return [values[-1], *(choice(values) for _ in inputs[1:])]

    def _smooth(self, depth, inputs):
        return [self._random.choice(SMOOTH)(*inputs[:2])]

    def _tick(self, depth, inputs):
        handle = inputs[0].builder.add(
            "VarHandleOp", dtype=F64, shape=(), shared_name=self.cell.key
        )
        count = ops.ReadVariableOp(handle, dtype=F64)
        ops.AssignVariableOp(handle, count + 1.0)
        return [inputs[0] * ops.Cos(count)]

    def _call(self, depth, inputs):
        graph = build(lambda *xs: self._block(depth, xs), F64, F64, F64, library=self.library)
        is_opaque = self._opaque_calls and self._random.random() < 0.4
        callee = add_graph(self.library, graph, {"_noinline": is_opaque})
        return inputs[0].builder.call(callee, inputs)

    def _branch(self, depth, inputs):
        total = ops.Sum(ops.Reshape(inputs[0], [-1]), 0)
        selector, count = self._random.choice(
            [
                (ops.Greater(total, 0.123), 2),
                (total.builder.constant(True), 2),
                (ops.Cast(total + 0.123, DstT=np.int32), 3),
            ]
        )
        return branch(selector, [lambda *xs: self._block(depth, xs)] * count, inputs)

    def _loop(self, depth, inputs):
        trips = self._random.randrange(4)

        def step(trip, first, second, invariant):
            return [trip + 1, *self._block(depth, [first, second, invariant])[:2], invariant]

        state = [inputs[0].builder.constant(0), *inputs]
        return loop(lambda trip, *rest: ops.Less(trip, trips), step, state)[:0:-1]


def plainly(function, args, library, variables):
    """Run a graph as it is written, with no linking or passes: the answer to compare with."""
    graph = function if isinstance(function, Graph) else instantiate(library, function)
    values = {node.name: [arg] for node, arg in zip(graph.arguments, args, strict=True)}

    def call(callee, inputs):
        return plainly(callee, inputs, library, variables)

    for node in graph.body:
        op, inputs = node.op, [values[name][slot] for name, slot in node.inputs]
        match node.kind:
            case "_Call":
                results = call(op.f, inputs)
            case "If" | "Case":
                results = call(op.options[op.choose(inputs[0])], inputs[1:])
            case "While":
                results = inputs
                while call(op.cond, results)[0]:
                    results = call(op.body, results)
            case "VarHandleOp":
                results = [op.shared_name]
            case "ReadVariableOp":
                results = [variables[inputs[0]]]
            case "AssignVariableOp":
                variables[inputs[0]], results = inputs[1], []
            case "SquaredDifference":
                results = [np.square(inputs[0] - inputs[1])]
            case _:
                results = run_kernel(op, inputs)
        values[node.name] = results
    return [values[name][slot] for name, slot in graph.outputs]
