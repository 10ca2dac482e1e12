"""Instantiating SymbolicGradient.

With the attr `f` alone, it takes `(x..., dy...)` and returns `(dx...)`. Backpropagation through a
call adds `wrt`, `seeded` and `half`. For those, see `half_of_call`.
"""

from __future__ import annotations

from repertory.errors import Error, InvalidArgumentError, NotFoundError
from repertory.graph.attrs import SYMBOLIC_GRADIENT, AttrDef, Attrs, FunctionRef
from repertory.graph.backprop import Backprop, vjp
from repertory.graph.builder import Builder
from repertory.graph.control_gradients import half_of_call
from repertory.graph.graph import Graph
from repertory.graph.instantiate import instantiate
from repertory.graph.library import FunctionLibrary
from repertory.graph.op import OPS
from repertory.graph.pruning import prune
from repertory.graph.signature import Signature, flat_specs

_HALF = Signature(
    (),
    (),
    (
        AttrDef("half", "string", allowed=frozenset({"forward", "backward"})),
        AttrDef("wrt", "list(int)", minimum=1),
        AttrDef("seeded", "list(int)", minimum=1),
    ),
)


def resolve_alias(library: FunctionLibrary, ref: FunctionRef) -> FunctionRef:
    """The library's gradient function, if `ref` is a SymbolicGradient that has one, else `ref`."""
    if ref.name != SYMBOLIC_GRADIENT or "half" in ref.attrs:
        return ref
    function = _subject(ref.attrs)
    name = library.find_gradient(function.name)
    if name == SYMBOLIC_GRADIENT:
        raise InvalidArgumentError(f"SymbolicGradient cannot be the gradient of {function.name}")
    return ref if name is None else FunctionRef(name, function.attrs)


def instantiate_gradient(library: FunctionLibrary, attrs: Attrs) -> Graph:
    function = _subject(attrs)
    try:
        if "half" in attrs:
            return _half(library, function, _HALF.bind(attrs))
        if function.name == SYMBOLIC_GRADIENT:
            raise InvalidArgumentError(
                "Can't take gradient of SymbolicGradient; wrap it in a function, and "
                "differentiate that"
            )
        alias = resolve_alias(library, FunctionRef(SYMBOLIC_GRADIENT, attrs))
        if alias.name != SYMBOLIC_GRADIENT:
            return instantiate(library, alias)
        forward = _forward(library, function)
        inputs, outputs = len(forward.arguments), len(forward.outputs)
        whole = vjp(forward, library, range(inputs), range(outputs))
        return prune(Graph(whole.name, whole.nodes, whole.outputs[outputs:], whole.control_outputs))
    except Error as error:
        raise error.within(f"the gradient of {function.name!r}") from None


def _subject(attrs: Attrs) -> FunctionRef:
    if "f" not in attrs:
        raise InvalidArgumentError("SymbolicGradient is missing attr: f")
    function = AttrDef("f", "func").check(attrs["f"])
    if not isinstance(function, FunctionRef):
        raise InvalidArgumentError("The attr f of SymbolicGradient must name a function or an op")
    return function


def _forward(library: FunctionLibrary, function: FunctionRef) -> Graph:
    """A library function's body, or a graph of one primitive."""
    if function.name in library:
        return instantiate(library, function)
    missing = NotFoundError(f"No gradient defined for op: {function.name}")
    if (definition := OPS.get(function.name)) is None:
        raise missing
    if not definition.kind.differentiable:
        raise InvalidArgumentError(f"No gradient is defined for {function.name}")
    op = definition.bind(function.attrs)
    if not (op.functions or hasattr(op, "gradient") or hasattr(op, "expand")):
        raise missing
    builder = Builder(library, fold=False)
    inputs = [
        builder.argument(arg.name, spec)
        for arg in definition.signature.inputs
        for spec in flat_specs([arg], op.attrs)
    ]
    return builder.finish(function.name, builder.apply(op, inputs))


def _half(library: FunctionLibrary, function: FunctionRef, attrs: Attrs) -> Graph:
    graph = instantiate(library, function)
    wrt, seeded = attrs["wrt"], attrs["seeded"]
    for positions, count in ((wrt, len(graph.arguments)), (seeded, len(graph.outputs))):
        if not all(0 <= position < count for position in positions):
            raise InvalidArgumentError(f"The positions {positions} must be below {count}")
    if library.find_gradient(function.name):
        builder = Builder(library, fold=False)
        graph = builder.finish(graph.name, builder.call(function, builder.arguments_like(graph)))
    backprop = Backprop(library, [graph.input_dtypes[position] for position in wrt])
    halves = backprop.halves(backprop.link(graph), wrt, seeded)
    return half_of_call(library, graph, halves, attrs["half"], range(len(graph.arguments)))
