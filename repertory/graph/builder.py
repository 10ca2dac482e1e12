"""Builds a graph node by node, checking dtypes and inferring shapes as it goes."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from repertory import errors
from repertory.errors import InvalidArgumentError, NotFoundError
from repertory.graph.attrs import FunctionRef, Required, normalize_attrs
from repertory.graph.graph import Edge, Function, Graph, Node
from repertory.graph.library import FunctionLibrary
from repertory.graph.op import OPS, Op, OpDef
from repertory.graph.tensors import (
    BOOL,
    NUMERIC,
    STRING,
    Array,
    DType,
    Tensor,
    TensorSpec,
    as_tensor,
    describe_dtype,
)
from repertory.graph.value import Value
from repertory.mailbox.breathing import breathe

MAX_FOLDED_BYTES = 10 * 2**20
_PLAIN_DTYPES = NUMERIC | {BOOL, STRING}


class Builder:
    """With `fold`, nodes with constant inputs are evaluated and `Op.simplify` is applied. With
    `lower`, composite ops are expanded. With `strict`, a shape error raises here; without it, the
    shape stays unknown and the error shows only if the node runs. With `ordered`, each stateful
    node waits for the one before it.
    """

    def __init__(
        self,
        library: FunctionLibrary | None = None,
        *,
        fold: bool = True,
        lower: bool = False,
        strict: bool = False,
        ordered: bool = False,
    ) -> None:
        self.library = FunctionLibrary() if library is None else library
        self.fold = fold
        self.lower = lower
        self.strict = strict
        self.ordered = ordered
        # New nodes take these four.
        self.device = ""
        self.source = ""
        self.prefix = ""
        self.waits: tuple[str, ...] = ()
        self.nodes: dict[str, Node] = {}
        self.must_run: list[str] = []  # These join the control outputs.
        self._graphs: dict[FunctionRef, Graph] = {}
        self._name_counts: dict[str, int] = {}
        self._argument_count = 0
        self._last_effect: tuple[str, ...] = ()

    def argument(self, name: str, spec: TensorSpec) -> Value:
        """Add the next argument. It may come after other nodes."""
        op = OPS["_Arg"].bind({"T": spec.dtype, "index": self._argument_count})
        self._argument_count += 1
        return Value(self, self._append(Node(self._unique(name), op, (), (spec,))), 0)

    def arguments_like(self, graph: Graph) -> list[Value]:
        return [self.argument(node.name, node.specs[0]) for node in graph.arguments]

    def constant(self, value: Any, dtype: DType | None = None, *, name: str = "") -> Value:
        """Python numbers and lists take `dtype`. A writable array is copied."""
        attrs = normalize_attrs({"value": as_tensor(value, dtype)})
        op = OPS["Const"].bind(attrs | {"dtype": attrs["value"].dtype})
        return self.apply(op, (), name=name)[0]

    def add(self, op_name: str, /, *inputs: Any, name: str = "", **attrs: Any) -> Any:
        """Add a primitive, and return its outputs in the form that `Op` describes.

        Type and length attrs follow from the inputs. An input that is not a `Value` becomes a
        constant; Python numbers take the dtype that the signature asks for.
        """
        definition = find_op(op_name)
        signature = definition.signature
        if len(inputs) != len(signature.inputs):
            raise InvalidArgumentError(f"{op_name}{signature} was given {len(inputs)} inputs")
        groups = [
            list(given) if arg.is_list else [given]
            for arg, given in zip(signature.inputs, inputs, strict=True)
        ]
        known = signature.infer_attrs(
            [[getattr(item, "dtype", None) for item in group] for group in groups],
            normalize_attrs(attrs),
        )
        for arg, group in zip(signature.inputs, groups, strict=True):
            for position, item in enumerate(group):
                if type(item) is not Value:
                    dtype = _wanted_dtype(definition, arg.type_attr, known, item)
                    group[position] = self.constant(item, arg.dtype or dtype)
                    if arg.type_attr:
                        known.setdefault(arg.type_attr, group[position].dtype)
        known = signature.infer_attrs([[value.dtype for value in g] for g in groups], known)
        op = definition.bind(known)
        return op.unflatten(self.apply(op, [value for g in groups for value in g], name=name))

    def call(self, function: Function, inputs: Sequence[Value], *, name: str = "") -> list[Value]:
        """Add a call to a function of the library, or to a graph."""
        results = tuple(spec.dtype for spec in self.graph_of(function).output_specs)
        return list(self.add("_Call", inputs, f=function, Tout=results, name=name))

    def graph_of(self, function: Function) -> Graph:
        from repertory.graph.instantiate import instantiate  # It builds with this class.

        if isinstance(function, Graph):
            return function
        if function not in self._graphs:
            self._graphs[function] = instantiate(self.library, function)
        return self._graphs[function]

    def barrier(self, name: str, waits: Iterable[str]) -> str:
        """Add a NoOp that waits for these nodes, and return its name."""
        with self.scope(waits=tuple(dict.fromkeys(waits)), fold=False):
            self.add("NoOp", name=name)
        return next(reversed(self.nodes))

    def apply(
        self,
        op: Op,
        inputs: Sequence[Value],
        *,
        name: str = "",
        specs: tuple[TensorSpec, ...] | None = None,
    ) -> list[Value]:
        """Add a bound op. `specs`, if given, saves inferring them."""
        breathe()
        self._check_dtypes(op, inputs)
        name = name or op.definition.name
        if self.lower and hasattr(op, "expand"):
            with self.scope(prefix=f"{self.prefix}{name}/"):
                return list(op.flatten(op.expand(*op.group(inputs))))
        if self.fold and (replacement := self._replacement(op, inputs, name)) is not None:
            return replacement
        stateful = op.stateful or any(map(self._is_stateful, op.functions))
        waits = self.waits
        if stateful and self.ordered:
            waits = tuple(dict.fromkeys(waits + self._last_effect))
        node = Node(
            self._unique(self.prefix + name),
            op,
            tuple([value.edge for value in inputs]),
            self._infer(op, inputs) if specs is None else specs,
            waits,
            stateful,
            self.device,
            self.source,
        )
        self._append(node)
        if stateful:
            self._last_effect = (node.name,)
        return [Value(self, node, slot) for slot in range(len(node.specs))]

    def nodes_since(self, size: int) -> list[Node]:
        """Those added since there were `size` nodes, the last first."""
        return list(itertools.islice(reversed(self.nodes.values()), len(self.nodes) - size))

    def value(self, edge: Edge) -> Value:
        return Value(self, self.nodes[edge.node], edge.slot)

    @contextlib.contextmanager
    def scope(self, **settings: Any) -> Iterator[None]:
        """Set any of `device`, `source`, `prefix`, `waits` or the modes for a while."""
        saved = {key: getattr(self, key) for key in settings}
        self.__dict__.update(settings)
        try:
            yield
        finally:
            self.__dict__.update(saved)

    def finish(
        self, name: str, outputs: Iterable[Value], control_outputs: Iterable[str] = ()
    ) -> Graph:
        edges = tuple(value.edge for value in outputs)
        must_run = tuple(dict.fromkeys([*control_outputs, *self.must_run]))
        return Graph(name, tuple(self.nodes.values()), edges, must_run)

    def _append(self, node: Node) -> Node:
        self.nodes[node.name] = node
        return node

    def _unique(self, wanted: str) -> str:
        name = wanted
        while name in self.nodes:
            count = self._name_counts[wanted] = self._name_counts.get(wanted, 0) + 1
            name = f"{wanted}_{count}"
        return name

    def _is_stateful(self, function: Function) -> bool:
        if isinstance(function, FunctionRef):
            return self.library.has_effects(function)
        return function.stateful

    def _check_dtypes(self, op: Op, inputs: Sequence[Value]) -> None:
        for position, (value, dtype) in enumerate(zip(inputs, op.input_dtypes, strict=True)):
            if value.builder is not self:
                raise errors.InternalError(f"{value!r} belongs to another graph")
            if value.spec.dtype != dtype:
                raise InvalidArgumentError(
                    f"input {position} of {op.definition.name} expected type "
                    f"{describe_dtype(dtype)}, but {value.edge} is {describe_dtype(value.dtype)}"
                )

    def _replacement(self, op: Op, inputs: Sequence[Value], name: str) -> list[Value] | None:
        """Constants or simpler values that can stand for this node."""
        if inputs and _is_foldable(op) and all(v.node.kind == "Const" for v in inputs):
            with self.scope(strict=False):
                specs = self._infer(op, inputs) if hasattr(op, "infer") else ()
            if all(map(_is_small, specs)) and (arrays := self._evaluate(op, inputs)) is not None:
                inherited = [wait for value in inputs for wait in value.node.control_inputs]
                with self.scope(waits=tuple(dict.fromkeys([*self.waits, *inherited]))):
                    return [self.constant(array, name=name) for array in arrays]
        if hasattr(op, "simplify") and not self.waits:
            with self.scope(prefix=f"{self.prefix}{name}/"):
                if (simpler := op.simplify(*op.group(inputs))) is not None:
                    return list(op.flatten(simpler))
        return None

    def _evaluate(self, op: Op, inputs: Sequence[Value]) -> list[Array] | None:
        """An error here is ignored: it shows if the node ever runs."""
        try:
            if hasattr(op, "expand"):
                arrays = [value.constant for value in self._expand_aside(op, inputs)]
            else:
                arrays = run_kernel(op, [value.constant for value in inputs])
        except Exception:
            return None
        if all(array is not None and array.nbytes <= MAX_FOLDED_BYTES for array in arrays):
            return arrays
        return None

    def _expand_aside(self, op: Op, inputs: Sequence[Value]) -> Sequence[Value]:
        aside = Builder(self.library, lower=True, strict=self.strict)
        copies = [
            aside.argument("x", v.spec) if v.constant is None else aside.constant(v.constant)
            for v in inputs
        ]
        return op.flatten(op.expand(*op.group(copies)))

    def _infer(self, op: Op, inputs: Sequence[Value]) -> tuple[TensorSpec, ...]:
        shapes: Sequence[Any] = [None] * len(op.output_dtypes)
        if op.infers_partially or (
            all(value.spec.is_static for value in inputs)
            and (
                not op.static or all(inputs[i].constant is not None for i in op.static_positions())
            )
        ):
            try:
                shapes = self._shapes(op, inputs) or shapes
            except Exception as exception:
                if self.strict:
                    given = ", ".join(str(value.spec) for value in inputs)
                    place = f"{op.definition.name}({given})"
                    raise errors.from_exception(exception).within(place) from None
        return tuple(
            [
                shape if type(shape) is TensorSpec else TensorSpec(dtype, _as_shape(shape))
                for dtype, shape in zip(op.output_dtypes, shapes, strict=True)
            ]
        )

    def _shapes(self, op: Op, inputs: Sequence[Value]) -> Sequence[Any] | None:
        if hasattr(op, "infer"):
            return op.flatten(op.infer(*op.group(inputs)))
        if hasattr(op, "expand"):
            return [value.spec for value in self._expand_aside(op, inputs)]
        if op.data_dependent or not _is_foldable(op) or not {*op.input_dtypes} <= _PLAIN_DTYPES:
            return None
        zeros = [_zeros(v.spec) if v.constant is None else v.constant for v in inputs]
        return [array.shape for array in run_kernel(op, zeros)]


def find_op(name: str) -> OpDef:
    if (definition := OPS.get(name)) is None:
        raise NotFoundError(f"Op type not registered {name!r}: it is no primitive and no function")
    return definition


def run_kernel(op: Op, inputs: Sequence[Tensor]) -> list[Array]:
    """Evaluate a stateless op whose results are arrays."""
    with np.errstate(all="ignore"):
        results = op.flatten(op.kernel(np, *op.group(inputs)))
    return [np.asarray(r, dtype) for r, dtype in zip(results, op.output_dtypes, strict=True)]


def _is_foldable(op: Op) -> bool:
    return (
        op.foldable
        and not (op.stateful or op.contextual or op.resumable)
        and (hasattr(op, "kernel") or hasattr(op, "expand"))
        and bool(op.output_dtypes)
        and _PLAIN_DTYPES.issuperset(op.output_dtypes)
    )


def _is_small(spec: TensorSpec) -> bool:
    sizes = [size or 0 for size in spec.shape or ()]
    return math.prod(sizes) * spec.dtype.itemsize <= MAX_FOLDED_BYTES


def _as_shape(sizes: Iterable[Any] | None) -> Any:
    return None if sizes is None else tuple([None if n is None else int(n) for n in sizes])


def _zeros(spec: Any) -> Array:
    """An array of any shape that takes no memory."""
    return np.broadcast_to(np.asarray(b"" if spec.dtype == STRING else 0, spec.dtype), spec.shape)


def _wanted_dtype(definition: OpDef, attr: str, known: dict[str, Any], item: Any) -> Any:
    """The dtype for a Python value: its type attr's, or else that attr's default."""
    if attr in known:
        return known[attr]
    for declared in definition.signature.attrs:
        if declared.name == attr and declared.default is not Required:
            return declared.default
    return np.dtype("int64") if type(item) in (list, tuple) and not item else None
