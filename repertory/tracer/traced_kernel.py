"""A `@kernel`'s call as a node of a trace, with its declared results and its gradient."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from repertory.graph import trees
from repertory.graph.passes import prune
from repertory.graph.pullbacks import shaped_like
from repertory.graph.rewrite import splice
from repertory.graph.tensors import INEXACT, TensorSpec, as_dtype
from repertory.graph.value import Value
from repertory.kernels.python_call import GradientRule
from repertory.kernels.python_values import PythonTree, Slot
from repertory.tracer.arguments import static_key
from repertory.tracer.array import TracedArray, cast, is_numeric, is_traced, traced, unwrap
from repertory.tracer.trace import Attempt, Trace, active_trace, current_trace, recording, refuse
from repertory.tracer.widening import original, widened

if TYPE_CHECKING:
    from repertory.tracer.kernel import Kernel

_HOW_TO_DECLARE = (
    "Give an example array or a (shape, dtype) pair for each result, or a function of the "
    "arguments that does, as in @rp.kernel(outputs=lambda x: x)"
)


def add_kernel_call(kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if kernel.outputs is None:
        raise refuse(f"the kernel {kernel.name} needs outputs= to be traced. {_HOW_TO_DECLARE}")
    leaves, structure = trees.flatten((args, kwargs))
    marks = [_slot_for(leaf) or original(leaf) for leaf in leaves]
    inputs = [unwrap(leaf) for leaf, mark in zip(leaves, marks, strict=True) if type(mark) is Slot]
    call = PythonTree(structure, marks, (structure, *map(static_key, marks)))

    outputs = kernel.outputs
    is_function = callable(outputs) and not isinstance(outputs, type)
    described = widened(outputs)(*args, **kwargs) if is_function else outputs
    specs: list[TensorSpec] = []
    slots, form_structure = trees.flatten(_with_slots(described, specs, kernel.name))
    form = PythonTree(form_structure, slots, (form_structure, *slots))

    attrs = {"callee": kernel.callee, "call": call, "form": form}
    if kernel.grad is not None:
        in_specs = [value.spec for value in inputs]
        apply = functools.partial(_gradients, kernel.grad, call, form, in_specs, specs)
        attrs["rule"] = GradientRule(apply)
    values = active_trace().add(
        f"_{'Smooth' * (kernel.grad is not None)}{'Pure' * bool(kernel.pure)}Kernel",
        inputs,
        Tout=tuple(spec.dtype for spec in specs),
        shapes=tuple(spec.shape for spec in specs),
        **attrs,
    )
    return _with_values(form, values)


def _slot_for(leaf: Any) -> Slot | None:
    if is_traced(leaf):
        return Slot.NUMBER if leaf.is_weak else Slot.SCALAR if leaf.is_scalar else Slot.ARRAY
    return Slot.ARRAY if type(leaf) is np.ndarray and leaf.dtype.kind in "biufc" else None


def _with_values(tree: PythonTree, values: Sequence[Value]) -> Any:
    (structure, marks), remaining = tree.opened(), iter(values)

    def filled(slot: Slot) -> TracedArray:
        is_scalar = slot is not Slot.ARRAY
        return TracedArray(next(remaining), is_scalar=is_scalar, is_weak=slot is Slot.NUMBER)

    return trees.unflatten(structure, [filled(m) if type(m) is Slot else m for m in marks])


def _with_slots(described: Any, specs: list[TensorSpec], name: str) -> Any:
    """Replace each description of a result by a slot, and add its spec to `specs`."""
    if described is None:
        return None
    if (spec := _as_spec(described)) is not None:
        specs.append(spec)
        return Slot.SCALAR if spec.shape == () else Slot.ARRAY
    if isinstance(described, dict):
        return {key: _with_slots(item, specs, name) for key, item in described.items()}
    if isinstance(described, tuple | list):
        items = [_with_slots(item, specs, name) for item in described]
        return trees.assemble(trees.Branch(type(described), ()), items)
    raise refuse(f"outputs= of the kernel {name} holds {described!r:.80}. {_HOW_TO_DECLARE}")


def _is_dtype(value: Any) -> bool:
    return isinstance(value, np.dtype | str) or type(value) is type


def _as_spec(described: Any) -> TensorSpec | None:
    if is_traced(described):
        return TensorSpec(described.dtype, described.sizes)
    if _is_dtype(described):
        return TensorSpec(as_dtype(described), ())
    if is_numeric(described):
        return TensorSpec(as_dtype(np.result_type(described)), np.shape(described))
    if type(described) is tuple and len(described) == 2 and _is_dtype(described[1]):
        sizes = [described[0]] if type(described[0]) is int else described[0]
        if type(sizes) in (tuple, list) and all(
            n is None or hasattr(n, "__index__") for n in sizes
        ):
            shape = tuple(n if n is None else operator.index(n) for n in sizes)
            return TensorSpec(as_dtype(described[1]), shape)
    return None


def _gradients(
    grad: Any,
    call: PythonTree,
    form: PythonTree,
    in_specs: list[TensorSpec],
    out_specs: list[TensorSpec],
    dys: list[Value],
    ys: list[Value],
    xs: list[Value],
) -> list[Value | None]:
    """Trace `grad`, and add it to the graph that is being differentiated."""
    builder, outer = ys[0].builder, current_trace()
    trace = Trace(Attempt() if outer is None else outer.attempt, outer)
    trace.is_differentiated = True  # It is, for a second derivative.
    with contextlib.closing(trace), recording(trace):
        dy, y, (args, kwargs) = (
            _with_values(tree, [trace.builder.argument("operand", spec) for spec in specs])
            for tree, specs in ((form, out_specs), (form, out_specs), (call, in_specs))
        )
        found = _by_input(widened(grad)(dy, y, *args, **kwargs), args, kwargs)
        graph = prune(trace.builder.finish("grad", [x for x in found if x is not None]))
    if trace.captured:
        raise refuse("a kernel's grad can use only the traced arrays that it is given")
    given = [
        y.builder.add("ZerosLike", y) if d is None else d for d, y in zip(dys, ys, strict=True)
    ]
    pairs = zip([*given, *ys, *xs], graph.input_specs, strict=True)
    outputs, must_run = splice(builder, graph, [shaped_like(*pair) for pair in pairs])
    builder.must_run += must_run
    remaining = iter(outputs)
    return [None if x is None else next(remaining) for x in found]


def _by_input(returned: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Value | None]:
    """One entry for each traced leaf of the arguments."""
    is_bare = type(returned) is not tuple or (len(args) == 1 and len(returned) != 1)
    gradients = (returned,) if is_bare else returned
    if len(gradients) != len(args):
        raise refuse(
            f"a kernel's grad has to return a tuple with a gradient, or None, for each of its "
            f"{len(args)} positional arguments, not {returned!r:.200}"
        )
    if any(is_traced(x) and x.dtype in INEXACT for x in trees.flatten(kwargs)[0]):
        raise refuse(
            "a kernel's grad gives no gradient for a keyword argument. Pass it by position"
        )
    found: list[Value | None] = []
    for argument, gradient in zip((*args, kwargs), (*gradients, None), strict=True):
        leaves, structure = trees.flatten(argument)
        parts = trees.flatten(trees.reorder_like(gradient, structure))[0]
        for leaf, part in zip(
            leaves, [None] * len(leaves) if gradient is None else parts, strict=True
        ):
            if is_traced(leaf):
                found.append(None if part is None else _like(leaf, traced(part)))
    return found


def _like(argument: TracedArray, gradient: TracedArray) -> Value:
    if gradient.sizes != argument.sizes:
        raise refuse(
            f"a kernel's grad gave shape {gradient.sizes} for an argument of shape {argument.sizes}"
        )
    return cast(gradient, argument.dtype).as_value()
