"""Parts of a traced function that run on other devices."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from repertory import device_names
from repertory.errors import InvalidArgumentError
from repertory.graph import trees
from repertory.graph.tensors import STRING, as_tensor
from repertory.tracer.array import is_traced, unwrap
from repertory.tracer.control_flow import add_with_specs, copied
from repertory.tracer.subgraphs import trace_subgraph
from repertory.tracer.trace import current_trace
from repertory.tracer.widening import widened


@contextlib.contextmanager
def device(name: str) -> Iterator[None]:
    """Run the NumPy calls of this block on another device. In a direct call it does nothing."""
    if not isinstance(name, str):
        raise InvalidArgumentError(f"rp.device takes a name such as '/cpu:1', not {name!r:.80}")
    wanted = device_names.parse(name)
    if (trace := current_trace()) is None:
        yield
        return
    with trace.builder.scope(device=str(wanted.fill(device_names.parse(trace.builder.device)))):
        yield


def remote_call(target: Any, f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`f(*args, **kwargs)`, run on `target`: a device's name, or a 0-d string array that holds one.

    Calls that do not depend on each other overlap. In a direct call, `f` runs here.
    """
    if current_trace() is None:
        return copied(f(*args, **kwargs))
    where = unwrap(target if is_traced(target) else as_tensor(target))
    if where.dtype != STRING or where.shape != ():
        raise InvalidArgumentError(f"the target of rp.remote_call is one name, not {target!r:.80}")
    placement = "" if where.constant is None else where.constant.item().decode()
    device_names.parse(placement)
    leaves, structure = trees.flatten((args, kwargs))

    def call(*operands: Any) -> Any:
        remaining = iter(operands)
        given = [next(remaining) if is_traced(leaf) else leaf for leaf in leaves]
        args, kwargs = trees.unflatten(structure, given)
        return widened(f)(*args, **kwargs)

    remote = trace_subgraph("remote", call, [*filter(is_traced, leaves)], placement=placement)
    specs = remote.graph.output_specs
    outputs = add_with_specs(
        "RemoteCall",
        [where, *remote.inputs],
        specs,
        Tin=tuple(value.dtype for value in remote.inputs),
        Tout=tuple(spec.dtype for spec in specs),
        f=remote.graph,
    )
    return remote.result(outputs)
