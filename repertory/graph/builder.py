"""Builds a graph node by node, checking dtypes and inferring shapes as it goes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from repertory import errors
from repertory.errors import InvalidArgumentError, NotFoundError
from repertory.graph.attrs import Attrs, FunctionRef, Required, normalize_attrs
from repertory.graph.control_flow import check_nesting
from repertory.graph.graph import Edge, Function, Graph, Node
from repertory.graph.library import FunctionLibrary
from repertory.graph.op import OPS, Op, OpDef, suggestion
from repertory.graph.tensors import (
    PLAIN,
    STRING,
    Array,
    DType,
    Tensor,
    TensorSpec,
    Variant,
    as_tensor,
    describe_dtype,
    frozen,
)
from repertory.graph.value import Value
from repertory.mailbox.breathing import breathe

MAX_FOLDED_BYTES = 10 * 2**20
_FOLDING_BUDGET = 256 * 2**20  # For a whole graph, whose builder keeps every step of a chain.
_ALWAYS_FOLDED_BYTES = 64 * 2**10


class _Scope:
    __slots__ = ("_fields", "_saved", "_settings")

    def __init__(self, fields: dict[str, Any], settings: dict[str, Any]) -> None:
        self._fields = fields
        self._settings = settings

    def __enter__(self) -> None:
        self._saved = {key: self._fields[key] for key in self._settings}
        self._fields.update(self._settings)

    def __exit__(self, *exception: object) -> None:
        self._fields.update(self._saved)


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
        self.stateful_functions: set[FunctionRef] = set()  # Beyond those that the library knows of.
        self._graphs: dict[FunctionRef, Graph] = {}
        self._name_counts: dict[str, int] = {}
        self._argument_count = 0
        self._folded_bytes = 0
        self._last_effect: tuple[str, ...] = ()

    def argument(self, name: str, spec: TensorSpec) -> Value:
        """Add the next argument. It may come after other nodes."""
        op = OPS["_Arg"].bind({"T": spec.dtype, "index": self._argument_count})
        self._argument_count += 1
        name = self._unique(name)
        node = self.nodes[name] = Node(name, op, (), (spec,))
        return Value(self, node, 0)

    def arguments_like(self, graph: Graph) -> list[Value]:
        return [self.argument(node.name, node.specs[0]) for node in graph.arguments]

    def constant(self, value: Any, dtype: DType | None = None, *, name: str = "") -> Value:
        """Python numbers and lists take `dtype`. A writable array is copied."""
        array = as_tensor(value, dtype)
        if isinstance(array, Variant):
            raise InvalidArgumentError(f"a {type(array).__name__} cannot be a constant")
        array = frozen(array)
        op = OPS["Const"].bind({"dtype": array.dtype, "value": array})
        return self._place(op, (), name or "Const", (TensorSpec(array.dtype, array.shape),))[0]

    def add(self, op_name: str, /, *inputs: Any, name: str = "", **attrs: Any) -> Any:
        """Add a primitive, and return its outputs in the form that `Op` describes.

        Type and length attrs follow from the inputs. An input that is not a `Value` becomes a
        constant; Python numbers take the dtype that the signature asks for.
        """
        definition = find_op(op_name)
        signature = definition.signature
        if len(inputs) != len(signature.inputs):
            raise InvalidArgumentError(f"{op_name}{signature} was given {len(inputs)} inputs")
        if not definition.has_list_input and set(map(type, inputs)) <= {Value}:
            known = normalize_attrs(attrs) if attrs else attrs
            for arg, value in zip(signature.inputs, inputs, strict=True):
                if arg.type_attr:
                    known.setdefault(arg.type_attr, value.spec.dtype)
        else:
            inputs, known = self._with_constants(definition, inputs, normalize_attrs(attrs))
        op = definition.bind(known)
        return op.unflatten(self.apply(op, inputs, name=name))

    def _with_constants(
        self, definition: OpDef, inputs: Sequence[Any], attrs: Attrs
    ) -> tuple[tuple[Value, ...], dict[str, Any]]:
        """The inputs as flat values, and the attrs with those that follow from them."""
        signature = definition.signature
        groups = [
            list(given) if arg.is_list else [given]
            for arg, given in zip(signature.inputs, inputs, strict=True)
        ]
        known = signature.infer_attrs(
            [[getattr(item, "dtype", None) for item in group] for group in groups], attrs
        )
        for arg, group in zip(signature.inputs, groups, strict=True):
            for position, item in enumerate(group):
                if type(item) is not Value:
                    dtype = _wanted_dtype(definition, arg.type_attr, known, item)
                    group[position] = self.constant(item, dtype if arg.dtype is None else arg.dtype)
                    if arg.type_attr:
                        known.setdefault(arg.type_attr, group[position].dtype)
            if arg.type_list_attr:
                known.setdefault(arg.type_list_attr, tuple([value.dtype for value in group]))
        return tuple([value for group in groups for value in group]), known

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
            return self._expansion(op, inputs, name)
        if self.fold and inputs:
            if op.can_fold and (constants := self._folded(op, inputs, name)) is not None:
                return constants
            if hasattr(op, "simplify") and not self.waits:
                outer = self.prefix
                self.prefix = f"{outer}{name}/"
                try:
                    simpler = op.simplify(*op.group(inputs))
                finally:
                    self.prefix = outer
                if simpler is not None:
                    return list(op.flatten(simpler))
        return self._place(op, inputs, name, self._infer(op, inputs) if specs is None else specs)

    def _place(
        self, op: Op, inputs: Sequence[Value], name: str, specs: tuple[TensorSpec, ...]
    ) -> list[Value]:
        stateful, waits = op.stateful, self.waits
        if op.functions:
            check_nesting(op)
            stateful = stateful or any(map(self._is_stateful, op.functions))
        name = self._unique(self.prefix + name)
        if stateful:
            if self.ordered:
                waits = tuple(dict.fromkeys(waits + self._last_effect))
            self._last_effect = (name,)
        edges = tuple([value.edge for value in inputs])
        node = Node(name, op, edges, specs, waits, stateful, self.device, self.source)
        self.nodes[name] = node
        if len(specs) == 1:
            return [Value(self, node, 0)]
        return [Value(self, node, slot) for slot in range(len(specs))]

    def nodes_since(self, size: int) -> list[Node]:
        """Those added since there were `size` nodes, the last first."""
        return list(itertools.islice(reversed(self.nodes.values()), len(self.nodes) - size))

    def value(self, edge: Edge) -> Value:
        return Value(self, self.nodes[edge.node], edge.slot)

    def scope(self, **settings: Any) -> _Scope:
        """Set any of `device`, `source`, `prefix`, `waits` or the modes for a while."""
        return _Scope(self.__dict__, settings)

    def finish(
        self, name: str, outputs: Iterable[Value], control_outputs: Iterable[str] = ()
    ) -> Graph:
        edges = tuple(value.edge for value in outputs)
        must_run = tuple(dict.fromkeys([*control_outputs, *self.must_run]))
        return Graph(name, tuple(self.nodes.values()), edges, must_run)

    def _unique(self, wanted: str) -> str:
        name = wanted
        while name in self.nodes:
            count = self._name_counts[wanted] = self._name_counts.get(wanted, 0) + 1
            name = f"{wanted}_{count}"
        return name

    def _is_stateful(self, function: Function) -> bool:
        if isinstance(function, FunctionRef):
            return function in self.stateful_functions or self.library.has_effects(function)
        return function.stateful

    def _check_dtypes(self, op: Op, inputs: Sequence[Value]) -> None:
        for position, (value, dtype) in enumerate(zip(inputs, op.input_dtypes, strict=True)):
            if value.builder is not self:
                raise errors.InternalError(f"{value!r} belongs to another graph")
            if value.spec.dtype is not dtype and value.spec.dtype != dtype:
                raise InvalidArgumentError(
                    f"input {position} of {op.definition.name} expected type "
                    f"{describe_dtype(dtype)}, but {value.edge} is {describe_dtype(value.dtype)}"
                )

    def _expansion(self, op: Op, inputs: Sequence[Value], name: str) -> list[Value]:
        """The parts of a composite say, in errors, what they are parts of."""
        source = self.source
        if not source.startswith("part of "):
            source = f"part of {op.definition.name}{source and ', '}{source}"
        with self.scope(prefix=f"{self.prefix}{name}/", source=source):
            return list(op.flatten(op.expand(*op.group(inputs))))

    def _folded(self, op: Op, inputs: Sequence[Value], name: str) -> list[Value] | None:
        """Constants that can stand for this node."""
        for value in inputs:
            if value.node.op.definition.name != "Const":
                return None
        with self.scope(strict=False):
            specs = self._infer(op, inputs) if hasattr(op, "infer") else ()
        arrays = self._evaluate(op, inputs) if all(map(_is_small, specs)) else None
        if arrays is None or not all(map(self._is_worth_keeping, arrays)):
            return None
        inherited = [wait for value in inputs for wait in value.node.control_inputs]
        with self.scope(waits=tuple(dict.fromkeys([*self.waits, *inherited]))):
            return [self.constant(array, name=name) for array in arrays]

    def _is_worth_keeping(self, array: Array) -> bool:
        """A large broadcast is cheaper to make again than to read."""
        if array is None or array.nbytes <= _ALWAYS_FOLDED_BYTES:
            return array is not None
        if array.nbytes > MAX_FOLDED_BYTES or 0 in array.squeeze().strides:
            return False
        self._folded_bytes += array.nbytes
        return bool(self._folded_bytes <= _FOLDING_BUDGET)

    def _evaluate(self, op: Op, inputs: Sequence[Value]) -> list[Array] | None:
        """An error here is ignored: it shows if the node ever runs."""
        try:
            if hasattr(op, "expand"):
                return [value.constant for value in self._expand_aside(op, inputs)]
            return run_kernel(op, [value.constant for value in inputs])
        except Exception:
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
        if op.infers_partially or op.has_static_inputs(inputs):
            try:
                shapes = self._shapes(op, inputs) or shapes
            except Exception as exception:
                if self.strict:
                    given = ", ".join(str(value.spec) for value in inputs)
                    place = f"{op.definition.name}({given})"
                    raise errors.from_exception(exception).within(place) from None
        if len(shapes) == 1 and inputs and type(shape := shapes[0]) is tuple:
            specs = inputs[0].node.specs
            if specs == ((op.output_dtypes[0], shape, None),):
                return specs  # Shared, so that the garbage collector has less to walk.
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
        if op.data_dependent or not op.can_fold or not PLAIN.issuperset(op.input_dtypes):
            return None
        zeros = [_zeros(v.spec) if v.constant is None else v.constant for v in inputs]
        return [array.shape for array in run_kernel(op, zeros)]


def find_op(name: str) -> OpDef:
    if (definition := OPS.get(name)) is None:
        raise NotFoundError(
            f"Op type not registered {name!r}: it is no primitive and no function"
            f"{suggestion(name, OPS)}"
        )
    return definition


def run_kernel(op: Op, inputs: Sequence[Tensor]) -> list[Array]:
    """Evaluate a stateless op whose results are arrays."""
    with np.errstate(all="ignore"):
        results = op.flatten(op.kernel(np, *op.group(inputs)))
    return [np.asarray(r, dtype) for r, dtype in zip(results, op.output_dtypes, strict=True)]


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
