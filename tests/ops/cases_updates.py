"""Ops on variables. Each case gives its variables their values, runs the op, and reads them."""

import numpy as np

from repertory.graph.op import OPS
from repertory.graph.tensors import RESOURCE
from tests.ops.array_samples import filled, i32, i64
from tests.ops.case import REFUSED, Case
from tests.ops.samples import draw


def on_variables(name, inputs, attrs=None, **options):
    count = sum(arg.dtype == RESOURCE for arg in OPS[name].signature.inputs)
    shape = inputs[0].shape

    def run(ops, *inputs, **attrs):
        dtype = inputs[0].dtype
        handles = [
            ops.VarHandleOp(dtype=dtype, shape=shape, shared_name=f"{dtype}{slot}")
            for slot in range(count)
        ]
        for handle, value in zip(handles, inputs, strict=False):
            ops.AssignVariableOp(handle, value)
        result = getattr(ops, name)(*handles, *inputs[count:], **attrs)
        return result, [ops.ReadVariableOp(handle, dtype=dtype) for handle in handles]

    run.__name__ = name
    return Case(run, inputs, attrs or {}, gradient=False, **options)


def _parts(rng):
    table, typed = draw(rng, (4, 3)), {"dtype": np.float32}
    yield on_variables("VarIsInitializedOp", [table])
    yield on_variables("DisableCopyOnRead", [table])
    for name in ("AssignAddVariableOp", "AssignSubVariableOp"):
        for change in (table * table, table[0]):
            yield on_variables(name, [table, change])
    yield on_variables("VariableShape", [table], {"out_type": np.int64})
    for indices in (2, [[3, 0], [3, 1]], [4], [-1]):
        yield on_variables("ResourceGather", [table, i64(indices)], typed)
    yield on_variables(
        "ResourceGather", [table, i32([[2], [0], [1], [1]])], typed | {"batch_dims": 1}
    )
    yield on_variables("ResourceGatherNd", [table, i32([[3, 2], [0, 1]])], typed)
    for action in ("Update", "Add", "Sub", "Mul", "Div", "Min", "Max"):
        for indices, shape in [([2, 0, 2], (3, 3)), ([[1, 3]], ()), ([4], (1, 3))]:
            yield on_variables(f"ResourceScatter{action}", [table, i32(indices), draw(rng, shape)])
        if action not in ("Mul", "Div"):
            inputs = [table, i64([[3, 1], [0, 0], [3, 1]]), draw(rng, (3,))]
            yield on_variables(f"ResourceScatterNd{action}", inputs)
    yield on_variables("ResourceScatterAdd", [table, i32([0]), table[:1, :2]], expected=REFUSED)
    words = filled(rng, (3,), object)
    yield on_variables("ResourceScatterUpdate", [words, i32([2]), filled(rng, (1,), object)])
    for shape in [(2, 3), (3,), (3, 3)]:
        bounds = map(i32, ([3], [0], [-2]))
        yield on_variables("ResourceStridedSliceAssign", [table, *bounds, draw(rng, shape)])


def _step_inputs(rng, definition, indices):
    def sample(arg):
        if arg.dtype == RESOURCE:
            bounds = {"var": (-2, 2), "mg": (-0.3, 0.3)}.get(arg.name, (1, 2))
            return draw(rng, (4, 2), np.float32, *bounds)
        if arg.name in ("grad", "delta"):
            return draw(rng, (4 if indices is None else len(indices), 2))
        if arg.name == "indices":
            return indices
        return draw(rng, (), np.float32, 0.1, 0.9) * (-1 if arg.name == "lr_power" else 1)

    return [sample(arg) for arg in definition.signature.inputs]


def _steps(rng):
    for name in sorted(OPS):
        if not name.startswith(("ResourceApply", "ResourceSparseApply")):
            continue
        switches = [attr for attr in OPS[name].signature.attrs if attr.kind == "bool"]
        indices = i32([3, 0, 3]) if "Sparse" in name else None
        for attrs in [{}, *({attr.name: not attr.default} for attr in switches)]:
            yield on_variables(name, _step_inputs(rng, OPS[name], indices), attrs)
    x = draw(rng, (3,))
    yield on_variables("ResourceApplyGradientDescent", [x, x, x])
    yield on_variables("ResourceApplyGradientDescent", [x, x[0], x[:1]])
    yield on_variables("ResourceSparseApplyAdagrad", [x, x * x, x[0], x[:1], i32([3])])


def checked(ops, condition, x):
    ops.Assert(condition, [x])
    return ops.Print(x, [condition], first_n=0)


def cases(rng):
    yield from _parts(rng)
    yield from _steps(rng)
    for condition in (True, False):
        yield Case(checked, [np.bool_(condition), draw(rng, (2,))])
