"""Reading and changing part of a variable. A change stores a new array."""

from __future__ import annotations

from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.attrs import AttrDef
from repertory.graph.op import Op, register
from repertory.graph.running import RunContext
from repertory.graph.tensors import INDEX, INEXACT, NUMERIC, REAL, Array, ResourceHandle, Shape
from repertory.graph.value import Value, ops
from repertory.kernels.gathering import Indexed
from repertory.kernels.layout import check_indices, check_rank, index_types
from repertory.kernels.scattering import COMBINERS, scatter_nd, write_rows
from repertory.kernels.slicing import BOUNDS, Strided
from repertory.kernels.variables import VariableOp

_GATHER = "resource: resource, indices: Tindices -> output: dtype"
_SCATTER = "resource: resource, indices: Tindices, updates: dtype ->"
_SCATTER_ND = "ref: resource, indices: Tindices, updates: T ->"


@register(
    "ResourceGather", _GATHER, Tindices=INDEX, batch_dims=AttrDef("batch_dims", "int", 0, minimum=0)
)
class ResourceGather(Op):
    """Reading a variable copies nothing, so this costs only the rows that it takes."""

    batch_dims: int = 0
    stateful = True

    def expand(self, handle: Value, indices: Value) -> Any:
        table = ops.ReadVariableOp(handle, dtype=self.output_dtypes[0])
        return ops.GatherV2(table, indices, self.batch_dims, batch_dims=self.batch_dims)


@register("ResourceGatherNd", _GATHER, Tindices=INDEX)
class ResourceGatherNd(Op):
    stateful = True

    def expand(self, handle: Value, indices: Value) -> Any:
        return ops.GatherNd(ops.ReadVariableOp(handle, dtype=self.output_dtypes[0]), indices)


@register("VarIsInitializedOp", "resource: resource -> is_initialized: bool")
class VarIsInitialized(VariableOp):
    differentiable = False

    def infer(self, handle: Value) -> Shape:
        return ()

    def apply(self, run: RunContext, handle: ResourceHandle) -> Array:
        return np.bool_(run.variables.get(handle.key) is not None)


@register("VariableShape", "input: resource -> output: out_type", **index_types("out_type"))
class VariableShape(VariableOp):
    differentiable = False

    def simplify(self, handle: Value) -> Value | None:
        if (content := handle.spec.content) is None or not content.is_static:
            return None
        return handle.builder.constant(content.shape, self.output_dtypes[0])

    def apply(self, run: RunContext, handle: ResourceHandle) -> Array:
        return np.array(run.read(handle).shape, self.output_dtypes[0])


@register("DisableCopyOnRead", "resource: resource ->")
class DisableCopyOnRead(Op):
    """Reads never copy."""

    def expand(self, handle: Value) -> tuple[()]:
        return ()


def check_rows(shape: tuple[int, ...], indices: Array, updates: Array) -> None:
    check_rank(shape, 1, "The variable")
    if updates.shape != (wanted := indices.shape + shape[1:]):
        raise InvalidArgumentError(
            f"The update has shape {list(updates.shape)}, not {list(wanted)}"
        )
    check_indices(indices, shape[0])


@register("ResourceScatterUpdate", _SCATTER, Tindices=INDEX)
@register(
    "ResourceScatterAdd ResourceScatterSub ResourceScatterMul",
    _SCATTER,
    dtype=NUMERIC,
    Tindices=INDEX,
)
@register("ResourceScatterMin ResourceScatterMax", _SCATTER, dtype=REAL, Tindices=INDEX)
@register("ResourceScatterDiv", _SCATTER, dtype=INEXACT, Tindices=INDEX)
class ResourceScatter(VariableOp):
    writes_variables = True

    def apply(self, run: RunContext, handle: ResourceHandle, indices: Array, updates: Array) -> Any:
        target = np.array(self.read(run, handle), order="C")
        if not updates.ndim:
            updates = np.broadcast_to(updates, indices.shape + target.shape[1:])
        check_rows(target.shape, indices, updates)
        action = self.definition.name.removeprefix("ResourceScatter")
        write_rows(COMBINERS[action], target, indices, updates)
        return self.store(run, handle, target)


@register("ResourceScatterNdUpdate", _SCATTER_ND, Tindices=INDEX)
@register("ResourceScatterNdAdd ResourceScatterNdSub", _SCATTER_ND, T=NUMERIC, Tindices=INDEX)
@register("ResourceScatterNdMin ResourceScatterNdMax", _SCATTER_ND, T=REAL, Tindices=INDEX)
class ResourceScatterNd(VariableOp, Indexed):
    writes_variables = True

    def apply(self, run: RunContext, handle: ResourceHandle, indices: Array, updates: Array) -> Any:
        target = np.array(self.read(run, handle), order="C")
        ufunc = COMBINERS[self.definition.name.removeprefix("ResourceScatterNd")]
        scatter_nd(ufunc, target, indices, updates, self.bad_indices_policy)
        return self.store(run, handle, target)


@register("ResourceStridedSliceAssign", f"ref: resource, {BOUNDS}, value: T ->", Index=INDEX)
class ResourceSliceAssign(VariableOp, Strided):
    writes_variables = True

    def apply(self, run: RunContext, handle: ResourceHandle, *inputs: Array) -> tuple[()]:
        *bounds, value = inputs
        changed = self.updated(self.read(run, handle), self.key(*bounds), value)
        return self.store(run, handle, changed)
