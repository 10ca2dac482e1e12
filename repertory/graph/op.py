"""What an op is, and the registry of them all.

    @register("LeakyRelu", "features: T -> activations: T", T=FLOATING)
    class LeakyRelu(Op):
        alpha: float = 0.2  # Annotated fields are attrs.

        def infer(self, x): return x.shape
        def kernel(self, xp, x): return xp.where(x > 0, x, x * self.alpha)
        def gradient(self, dy, y, x): return (ops.LeakyReluGrad(dy, x, alpha=self.alpha),)

Each method takes one parameter for each input of the signature; a list input comes as a list. It
returns a bare result if the op has one output that is not a list, and a flat sequence otherwise.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from repertory.errors import (
    AlreadyExistsError,
    InternalError,
    InvalidArgumentError,
    UnimplementedError,
)
from repertory.graph.attrs import AttrDef, Attrs, Required, attr_key, small_key
from repertory.graph.signature import Signature, parse_signature
from repertory.graph.tensors import PLAIN, DType

_MAX_SHARED = 256
_ATTR_KINDS = {
    "bool": "bool",
    "int": "int",
    "float": "float",
    "str": "string",
    "bytes": "bytes",
    "DType": "type",
    "Shape": "shape",
    "Array": "tensor",
    "Function": "func",
}


class Op:
    """An op bound to one node's attrs. It is immutable; attrs are readable as fields.

    An op has a `kernel`, or overrides `prepare`, or is a composite with an `expand`.
    """

    static: ClassVar[tuple[str, ...]] = ()
    """The inputs whose values, not just shapes, the kernel reads in Python: axes, sizes, pads."""
    data_dependent: ClassVar[bool] = False
    """Its output shapes depend on the values of other inputs too, as Unique's do."""
    fresh: ClassVar[bool] = False
    """Each result is a new array, never an input, a view of one, or kept by the kernel."""
    commutative: ClassVar[bool] = False
    differentiable: ClassVar[bool] = True
    """False says that the gradient is zero by definition, as Floor's is."""
    portable: ClassVar[bool] = True
    """The kernel works with `jax.numpy` as `xp`, given NumPy arrays for its static inputs."""
    stateful: ClassVar[bool] = False
    """It is never pruned, folded or merged, and keeps its order among stateful nodes."""
    foldable: ClassVar[bool] = True
    keeps_state: ClassVar[bool] = False
    """`prepare` keeps state in `context.state`, so its function is not inlined."""
    contextual: ClassVar[bool] = False
    """The prepared kernel takes the `RunContext` before its inputs."""
    resumable: ClassVar[bool] = False
    """The prepared kernel is contextual and is a generator of effects."""
    blocking: ClassVar[bool] = False
    """It may take any time at all, so it never runs on the event loop."""
    writes_variables: ClassVar[bool] = False
    infers_partially: ClassVar[bool] = False
    """`infer` is asked even when input shapes are unknown."""

    kernel: ClassVar[Callable[..., Any]]
    """`kernel(xp, *inputs)`. It never writes to an input, which may be a NumPy scalar."""
    infer: ClassVar[Callable[..., Any]]
    """`infer(*values)` gives each output's shape or `TensorSpec`. It is asked only when every input
    shape is known and every static input is a constant. Without it, the kernel runs on zeros."""
    expand: ClassVar[Callable[..., Any]]
    """`expand(*values)` builds this op from others. Shapes may be unknown."""
    simplify: ClassVar[Callable[..., Any]]
    """`simplify(*values)` gives cheaper values with the very same results, or None."""
    gradient: ClassVar[Callable[..., Any]]
    """`gradient(dy, y, *values)` gives one entry for each input: a value, a list, or None.
    Trailing Nones may be left out. Shapes may be unknown."""

    def __init__(self, definition: OpDef, attrs: Attrs) -> None:
        self.__dict__.update(attrs)
        self.definition = definition
        self.attrs = attrs
        signature = definition.signature
        groups = [arg.dtypes(attrs) for arg in signature.inputs]
        self.input_counts = tuple([len(group) for group in groups])
        self.input_dtypes: tuple[DType, ...] = tuple([d for group in groups for d in group])
        self.output_dtypes: tuple[DType, ...] = tuple(
            [dtype for arg in signature.outputs for dtype in arg.dtypes(attrs)]
        )
        self.functions: tuple[Any, ...] = ()  # Those that the attrs hold.
        for name in definition.function_attrs:
            self.functions += attrs[name] if type(attrs[name]) is tuple else (attrs[name],)

    @functools.cached_property
    def fingerprint(self) -> Hashable:
        """Equal for ops of one name with equal attrs."""
        return (self.definition.name, attr_key(tuple(self.attrs.values())))

    @functools.cached_property
    def can_fold(self) -> bool:
        """Whether it can be evaluated while a graph is being built."""
        return (
            self.foldable
            and not (self.stateful or self.contextual or self.resumable)
            and (hasattr(self, "kernel") or hasattr(self, "expand"))
            and bool(self.output_dtypes)
            and PLAIN.issuperset(self.output_dtypes)
        )

    def prepare(self, context: Any) -> Callable[..., Any]:
        """Construct the kernel that runs on NumPy arrays. `context` is a `BuildContext`."""
        if not hasattr(self, "kernel"):
            raise UnimplementedError(f"The op {self.definition.name} has no kernel and no expand")
        return functools.partial(self.kernel, np)

    def group(self, flat: Sequence[Any]) -> Sequence[Any]:
        """Arrange a node's flat inputs as the methods above take them."""
        if not self.definition.has_list_input:
            return flat
        grouped, start = [], 0
        for arg, count in zip(self.definition.signature.inputs, self.input_counts, strict=True):
            grouped.append(list(flat[start : start + count]) if arg.is_list else flat[start])
            start += count
        return grouped

    def flatten(self, result: Any) -> Sequence[Any]:
        """Turn what one of the methods above returned into one entry for each output tensor."""
        return (result,) if self.definition.has_bare_output else result or ()

    def unflatten(self, flat: Sequence[Any]) -> Any:
        return flat[0] if self.definition.has_bare_output else list(flat)

    def has_static_inputs(self, flat: Sequence[Any]) -> bool:
        """Whether every input has a static shape, and every static input a constant value."""
        for value in flat:
            shape = value.spec.shape
            if shape is None or None in shape:
                return False
        return not self.static or all(flat[i].constant is not None for i in self.static_positions())

    def static_positions(self) -> list[int]:
        """Where the static inputs are among the node's flat inputs."""
        return self._static_positions

    @functools.cached_property
    def _static_positions(self) -> list[int]:
        pairs = zip(self.definition.signature.inputs, self.input_counts, strict=True)
        names = [arg.name for arg, count in pairs for _ in range(count)]
        return [position for position, name in enumerate(names) if name in self.static]


class OpDef:
    """One name in the registry. Its signature is parsed on first use, to keep imports quick."""

    def __init__(self, name: str, kind: type[Op], text: str, declared: Attrs) -> None:
        self.name = name
        self.kind = kind
        self._text = text
        self._declared = declared
        self._bound: dict[Hashable, Op] = {}  # Nodes with equal, small attrs share one op.

    @functools.cached_property
    def signature(self) -> Signature:
        signature = parse_signature(self._text, self._declared)
        attrs = {attr.name: attr for attr in signature.attrs}
        for base in self.kind.__mro__[:-2]:
            for name, annotation in base.__annotations__.items():
                if (kind := _attr_kind(annotation)) is None:
                    continue
                attr = attrs.get(name, AttrDef(name, kind))
                attr = attr._replace(kind=kind) if attr.kind == "any" else attr
                if attr.default is Required:
                    attr = attr._replace(default=getattr(self.kind, name, Required))
                attrs[name] = attr
        return signature._replace(attrs=tuple(attrs.values()))

    @functools.cached_property
    def has_list_input(self) -> bool:
        return any(arg.is_list for arg in self.signature.inputs)

    @functools.cached_property
    def has_bare_output(self) -> bool:
        outputs = self.signature.outputs
        return len(outputs) == 1 and not outputs[0].is_list

    @functools.cached_property
    def function_attrs(self) -> tuple[str, ...]:
        return tuple(attr.name for attr in self.signature.attrs if "func" in attr.kind)

    @functools.cached_property
    def _attr_names(self) -> tuple[str, ...]:
        return tuple(attr.name for attr in self.signature.attrs)

    def check_spelling(self, attrs: Attrs) -> None:
        """An undeclared attr is dropped, so one that was meant for a declared one has to raise."""
        missing = [name for name in self._attr_names if name not in attrs]
        for name in attrs:
            if name not in self._attr_names and (hint := suggestion(name, missing)):
                raise InvalidArgumentError(f"{self.name} has no attr {name!r}{hint}")

    def bind(self, attrs: Attrs) -> Op:
        """Attrs that the op does not declare, such as `_output_shapes`, are dropped."""
        values = tuple([attrs.get(name, Required) for name in self._attr_names])
        if (key := small_key(values)) is None:
            return self._bind(attrs)
        if (op := self._bound.get(key)) is None:
            if len(self._bound) >= _MAX_SHARED:
                self._bound.clear()
            op = self._bound[key] = self._bind(attrs)
        return op

    def _bind(self, attrs: Attrs) -> Op:
        bound = self.signature.bind(attrs)
        return self.kind(self, {attr.name: bound[attr.name] for attr in self.signature.attrs})


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message about a name that may be misspelt."""
    import difflib

    close = difflib.get_close_matches(name, list(known), n=1, cutoff=0.75)
    return f"; did you mean {close[0]!r}?" if close else ""


def _attr_kind(annotation: Any) -> str | None:
    """Map an annotation to an attr kind. Op modules keep annotations as text."""
    text = annotation if isinstance(annotation, str) else getattr(annotation, "__name__", "")
    if text.startswith("ClassVar"):
        return None
    if text.startswith("tuple["):
        return f"list({_ATTR_KINDS.get(text[6:].partition(',')[0], 'any')})"
    return _ATTR_KINDS.get(text, "any")


class _DeferredOpDef(OpDef):
    """Stands for an op whose module is imported when more than its name is needed."""

    def __init__(self, name: str, module: str) -> None:
        self.name = name
        self.module = module

    def __getattr__(self, field: str) -> Any:
        importlib.import_module(self.module)
        if (defined := OPS[self.name]) is self:
            raise InternalError(f"{self.module} does not register {self.name}")
        return getattr(defined, field)


OPS: dict[str, OpDef] = {}

OpClass = TypeVar("OpClass", bound=type[Op])


def register(names: str, signature: str, /, **declared: Any) -> Callable[[OpClass], OpClass]:
    """Register a class under each of the space-separated `names`.

    For `declared`, see `parse_signature`. Stack the decorator for versions of an op whose
    signatures differ.
    """

    def decorate(kind: OpClass) -> OpClass:
        if not (isinstance(kind, type) and issubclass(kind, Op)):
            raise InvalidArgumentError(f"The op {names} must be a subclass of Op, not {kind!r:.80}")
        for name in names.split():
            known = OPS.get(name)
            if known and not (type(known) is _DeferredOpDef and known.module == kind.__module__):
                raise AlreadyExistsError(f"An op named {name!r} is already registered")
            OPS[name] = OpDef(name, kind, signature, declared)
        return kind

    return decorate


def defer(module: str, names: str) -> None:
    """Say that importing `module` registers these space-separated names, without importing it."""
    for name in names.split():
        OPS.setdefault(name, _DeferredOpDef(name, module))
