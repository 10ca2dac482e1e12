"""A function as it is written and stored: polymorphic, with edges given by name."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from repertory.errors import InvalidArgumentError
from repertory.graph.attrs import (
    Attrs,
    FunctionRef,
    Placeholder,
    attr_key,
    attrs_key,
    format_attrs,
    normalize_attrs,
    require_text,
)
from repertory.graph.op import OPS
from repertory.graph.signature import Signature, parse_signature


class NodeDef(NamedTuple):
    """`op` is a primitive or a library function. An input is `arg`, `arg:i`, `node:out`,
    `node:out:i` or, after those, `^node`."""

    name: str
    op: str
    inputs: tuple[str, ...] = ()
    attrs: Attrs = {}
    device: str = ""
    source: str = ""


def node(name: str, op: str, /, *inputs: str, device: str = "", **attrs: Any) -> NodeDef:
    """Write a node by hand. An attr such as `T="$T"` takes the function's attr `T`."""
    require_text("A node's name, its op, its device and each input", name, op, device, *inputs)
    if op in OPS:
        OPS[op].check_spelling(attrs)
    return NodeDef(name, op, inputs, _with_placeholders(normalize_attrs(attrs)), device)


def _with_placeholders(attrs: Attrs) -> dict[str, Any]:
    def visit(value: Any) -> Any:
        if type(value) is str and value[:1] == "$" and value[1:].isidentifier():
            return Placeholder(value[1:])
        if type(value) is FunctionRef:
            return FunctionRef(value.name, _with_placeholders(value.attrs))
        return tuple(map(visit, value)) if type(value) is tuple else value

    return {name: visit(value) for name, value in attrs.items()}


def _names(what: str, names: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(names, Mapping):
        raise InvalidArgumentError(f"{what} must be a dict of names, not {names!r:.80}")
    require_text(f"Each key and value of {what}", *names, *names.values())
    return dict(names)


class FunctionDef:
    """An immutable function definition.

        FunctionDef(
            "Square", "x: T -> y: T",
            [node("product", "Mul", "x", "x", T="$T")],
            ret={"y": "product:z"},
            declare={"T": {np.float32, np.float64}},
        )

    Nodes come in any order. `declare` refines the signature's attrs (see `parse_signature`), and
    `attrs` are the function's own, such as `_noinline`. The body is checked at instantiation.
    """

    def __init__(
        self,
        name: str,
        signature: str | Signature,
        nodes: Iterable[NodeDef] = (),
        ret: Mapping[str, str] | None = None,
        *,
        control_ret: Mapping[str, str] | None = None,
        declare: Attrs | None = None,
        attrs: Attrs | None = None,
        is_stateful: bool = False,
    ) -> None:
        require_text("The name of a function", name)
        self.name = name
        if not isinstance(signature, Signature):
            require_text("A signature", signature)
            signature = parse_signature(signature, declare or {})
        self.signature = signature
        self.nodes = tuple(nodes)
        if not {NodeDef}.issuperset(map(type, self.nodes)):
            raise InvalidArgumentError(f"The nodes of {name} must be a list of rp.node(...)")
        self.ret = _names("ret", ret or {})
        self.control_ret = _names("control_ret", control_ret or {})
        self.attrs = normalize_attrs(attrs or {})
        self.is_stateful = is_stateful

    def replace(self, **changes: Any) -> FunctionDef:
        fields = ("name", "signature", "nodes", "ret", "control_ret", "attrs", "is_stateful")
        return FunctionDef(**{field: getattr(self, field) for field in fields} | changes)

    @functools.cached_property
    def callees(self) -> frozenset[str]:
        """The names, other than primitives', that the body calls or refers to."""
        names = {node.op for node in self.nodes}
        for node in self.nodes:
            names.update(referenced_names(node.attrs.values()))
        return frozenset(names - OPS.keys())

    @functools.cached_property
    def has_own_effects(self) -> bool:
        """Whether it is stateful, leaving its callees aside."""
        used = {node.op for node in self.nodes} & OPS.keys()
        return self.is_stateful or any(OPS[name].kind.stateful for name in used)

    @functools.cached_property
    def is_multi_device(self) -> bool:
        return any(node.device for node in self.nodes)

    @functools.cached_property
    def _key(self) -> Hashable:
        inputs, outputs, declared = self.signature
        return (
            self.name,
            inputs,
            outputs,
            frozenset(attr._replace(default=attr_key(attr.default)) for attr in declared),
            frozenset((*n[:3], attrs_key(n.attrs), n.device) for n in self.nodes),
            frozenset(self.ret.items()),
            frozenset(self.control_ret.items()),
            attrs_key(self.attrs),
            self.is_stateful,
        )

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, FunctionDef) and self._key == other._key)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"<FunctionDef {self.name}{self.signature}>"

    def __str__(self) -> str:
        lines = [f"{self.name}{format_attrs(self.attrs)}{self.signature} {{"]
        for node in self.nodes:
            call = f"{node.op}{format_attrs(node.attrs)}({', '.join(node.inputs)})"
            lines.append(f"  {node.name} = {call}{' @ ' + node.device if node.device else ''}")
        lines += [f"  return {name} = {tensor}" for name, tensor in self.ret.items()]
        lines += [f"  return {name} = ^{tensor}" for name, tensor in self.control_ret.items()]
        return "\n".join([*lines, "}"])


def referenced_names(values: Iterable[Any]) -> Iterator[str]:
    """The name of each function that these attr values refer to."""
    for value in values:
        if type(value) is tuple:
            yield from referenced_names(value)
        elif type(value) is FunctionRef:
            yield value.name
            yield from referenced_names(value.attrs.values())
