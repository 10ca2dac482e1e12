"""The inputs, outputs and attrs of an op or a function, and the notation for writing them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from repertory.errors import InvalidArgumentError, NotFoundError
from repertory.graph.attrs import AttrDef, Attrs, Required, normalize_attr
from repertory.graph.tensors import DTYPES_BY_NAME, DType, Shape, TensorSpec, dtype_name

MAX_LIST_LENGTH = 1_000_000
_ARGUMENT = re.compile(r"\s*(\w+)\s*:\s*(?:(\w+)?\s*(\*))?\s*(\w+)\s*")


class ArgDef(NamedTuple):
    """One input or output: `x: float`, `x: T`, `x: N * T`, or `x: *Ts` for a list(type) attr."""

    name: str
    dtype: DType | None = None
    type_attr: str = ""
    number_attr: str = ""
    type_list_attr: str = ""
    shape: Shape = None
    content: TensorSpec | None = None

    @property
    def is_list(self) -> bool:
        return bool(self.number_attr or self.type_list_attr)

    def dtypes(self, attrs: Attrs) -> tuple[DType, ...]:
        """The dtype of each tensor that this argument stands for."""
        try:
            if self.type_list_attr:
                return tuple(attrs[self.type_list_attr])
            dtype = attrs[self.type_attr] if self.dtype is None else self.dtype
            count = attrs[self.number_attr] if self.number_attr else 1
        except KeyError as missing:
            raise NotFoundError(
                f"type attr not found: {missing.args[0]}, which argument {self.name!r} needs"
            ) from None
        if not 0 <= count <= MAX_LIST_LENGTH:
            raise InvalidArgumentError(
                f"Argument {self.name!r} may list at most {MAX_LIST_LENGTH} tensors, not {count}"
            )
        return (dtype,) * count

    def __str__(self) -> str:
        if self.type_list_attr:
            return f"{self.name}: *{self.type_list_attr}"
        kind = self.type_attr if self.dtype is None else dtype_name(self.dtype)
        return f"{self.name}: {self.number_attr + ' * ' if self.number_attr else ''}{kind}"


class Signature(NamedTuple):
    inputs: tuple[ArgDef, ...]
    outputs: tuple[ArgDef, ...]
    attrs: tuple[AttrDef, ...] = ()

    def bind(self, attrs: Attrs) -> dict[str, Any]:
        """Fill in defaults and check the declared attrs. Undeclared ones pass through."""
        bound = dict(attrs)
        for declared in self.attrs:
            if declared.name in attrs:
                bound[declared.name] = declared.check(attrs[declared.name])
            elif declared.default is not Required:
                bound[declared.name] = declared.default
            else:
                typing = " (type attr not found)" if "type" in declared.kind else ""
                raise NotFoundError(f"Attr {declared.name} is not found{typing}")
        return bound

    def infer_attrs(self, groups: Sequence[Sequence[DType | None]], attrs: Attrs) -> dict[str, Any]:
        """Add the type and length attrs that follow from the dtypes given for each input."""
        inferred = dict(attrs)
        for arg, dtypes in zip(self.inputs, groups, strict=True):
            known = [dtype for dtype in dtypes if dtype is not None]
            if arg.type_list_attr and len(known) == len(dtypes):
                inferred.setdefault(arg.type_list_attr, tuple(known))
            if arg.number_attr:
                inferred.setdefault(arg.number_attr, len(dtypes))
            if arg.type_attr and known:
                inferred.setdefault(arg.type_attr, known[0])
        return inferred

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.inputs))}) -> ({', '.join(map(str, self.outputs))})"


def flat_specs(args: Iterable[ArgDef], attrs: Attrs) -> list[TensorSpec]:
    return [TensorSpec(dtype, a.shape, a.content) for a in args for dtype in a.dtypes(attrs)]


def parse_signature(text: str, declared: Attrs) -> Signature:
    """Parse `"x: T, y: N * T -> z: float"`.

    The attrs that the arguments mention are declared for you. An entry of `declared` refines one
    or adds one: a set gives the allowed values, an `AttrDef` is taken whole, and any other value
    is a default.
    """
    left, arrow, right = text.partition("->")
    if not arrow:
        raise InvalidArgumentError(f"signature {text!r} should look like 'x: T, y: T -> z: T'")
    inputs, outputs = _parse_arguments(left), _parse_arguments(right)
    attrs: dict[str, AttrDef] = {}
    for arg in inputs + outputs:
        if arg.type_attr:
            attrs[arg.type_attr] = AttrDef(arg.type_attr, "type")
        if arg.number_attr:
            attrs[arg.number_attr] = AttrDef(arg.number_attr, "int", minimum=0)
        if arg.type_list_attr:
            attrs[arg.type_list_attr] = AttrDef(arg.type_list_attr, "list(type)")
    for name, value in declared.items():
        attr = attrs.get(name, AttrDef(name, "any"))
        if isinstance(value, AttrDef):
            attrs[name] = value
        elif isinstance(value, set | frozenset):
            attrs[name] = attr._replace(allowed=frozenset(map(normalize_attr, value)))
        else:
            attrs[name] = attr._replace(default=attr.check(normalize_attr(value)))
    return Signature(inputs, outputs, tuple(attrs.values()))


def _parse_arguments(text: str) -> tuple[ArgDef, ...]:
    arguments = []
    for part in text.split(",") if text.strip() else ():
        if not (match := _ARGUMENT.fullmatch(part)):
            raise InvalidArgumentError(
                f"argument {part.strip()!r} should look like 'x: float', 'x: T', 'x: N * T' or "
                "'x: *Ts'"
            )
        name, number, star, kind = match.groups()
        if star and not number:
            arguments.append(ArgDef(name, type_list_attr=kind))
        elif kind in DTYPES_BY_NAME:
            arguments.append(ArgDef(name, DTYPES_BY_NAME[kind], number_attr=number or ""))
        else:
            arguments.append(ArgDef(name, type_attr=kind, number_attr=number or ""))
    return tuple(arguments)
