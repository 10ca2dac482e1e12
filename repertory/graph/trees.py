"""Nested tuples, lists, dicts and dataclasses, taken apart and put together again."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from repertory.errors import InvalidArgumentError

MAX_DEPTH = 100
BOUND_METHODS = "_repertory_methods"  # Where an instance keeps the traces of its methods.


class Branch(NamedTuple):
    """A container. `labels` are a dict's keys or a dataclass's fields, in order."""

    kind: type
    children: tuple[Structure, ...]
    labels: tuple[Any, ...] = ()
    exact: Hashable = None  # Tells apart keys that Python finds equal, such as 1 and True.
    factory: Any = None  # A defaultdict's.


Structure: TypeAlias = Branch | None
"""A tree without its leaves. None stands for a leaf: anything that is not a container."""

DICTS = (dict, collections.OrderedDict, collections.defaultdict)


def exact_key(value: Any) -> Hashable:
    """A key for a hashable value, under which 1, 1.0 and True differ, as do 0.0 and -0.0."""
    kind: Any = type(value)
    if kind is tuple:
        return tuple([exact_key(item) for item in value])
    if kind is frozenset:
        return frozenset([exact_key(item) for item in value])
    return (kind, repr(value) if issubclass(kind, float | complex) else value)


def is_dataclass(kind: type) -> bool:
    return hasattr(kind, "__dataclass_fields__")


def is_named(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def is_frozen(kind: Any) -> bool:
    return is_dataclass(kind) and kind.__dataclass_params__.frozen


def attributes(instance: Any) -> dict[str, Any]:
    """A dataclass's fields, and whatever else has been set on it."""
    fields = [name for name in instance.__dataclass_fields__ if hasattr(instance, name)]
    own = getattr(instance, "__dict__", {})
    found = {name: getattr(instance, name) for name in fields if _is_field(instance, name)} | own
    found.pop(BOUND_METHODS, None)
    return found


def _is_field(instance: Any, name: str) -> bool:
    """False for a ClassVar or an InitVar."""
    return bool(instance.__dataclass_fields__[name]._field_type.name == "_FIELD")


def branch(
    kind: type, children: tuple[Structure, ...], labels: tuple[Any, ...], factory: Any = None
) -> Branch:
    exact = None if set(map(type, labels)) <= {str} else exact_key(labels)
    return Branch(kind, children, labels, exact, factory)


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves, 0)


def _flatten(tree: Any, leaves: list[Any], depth: int) -> Structure:
    kind = type(tree)
    if kind is tuple or kind is list or is_named(kind):
        return Branch(kind, _flatten_all(tree, leaves, depth))
    if kind in DICTS:
        children = _flatten_all(tree.values(), leaves, depth)
        return branch(kind, children, tuple(tree), getattr(tree, "default_factory", None))
    if is_dataclass(kind):
        fields = attributes(tree)
        return Branch(kind, _flatten_all(fields.values(), leaves, depth), tuple(fields))
    leaves.append(tree)
    return None


def _flatten_all(items: Iterable[Any], leaves: list[Any], depth: int) -> tuple[Structure, ...]:
    if depth > MAX_DEPTH:
        raise InvalidArgumentError(
            f"containers are nested more than {MAX_DEPTH} deep, or one of them contains itself"
        )
    return tuple([_flatten(item, leaves, depth + 1) for item in items])


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _unflatten(structure, iter(leaves))


def _unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    return assemble(structure, [_unflatten(child, leaves) for child in structure.children])


def assemble(branch: Branch, children: list[Any]) -> Any:
    """Make one container."""
    kind: Any = branch.kind
    if kind is list:
        return children
    if issubclass(kind, tuple):
        return tuple.__new__(kind, children)
    pairs = zip(branch.labels, children, strict=True)
    if kind in DICTS:
        return kind(branch.factory, pairs) if kind is collections.defaultdict else kind(pairs)
    instance = object.__new__(kind)  # Its __post_init__ has had its turn.
    for name, child in pairs:
        object.__setattr__(instance, name, child)
    return instance


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return unflatten(structure, map(change, leaves))


class Path(NamedTuple):
    """How to reach a leaf, such as `['w'][0]`, and whether a frozen dataclass holds it."""

    text: str
    frozen: bool = False


def paths(structure: Structure, start: Path = Path("")) -> Iterator[Path]:  # noqa: B008
    if structure is None:
        yield start
        return
    frozen = start.frozen or is_frozen(structure.kind)
    for position, child in enumerate(structure.children):
        label = structure.labels[position] if structure.labels else position
        step = f".{label}" if is_dataclass(structure.kind) else f"[{label!r}]"
        yield from paths(child, Path(start.text + step, frozen))


def kinds(structure: Structure) -> Iterator[type]:
    """The type of every container."""
    if structure is not None:
        yield structure.kind
        for child in structure.children:
            yield from kinds(child)


def reorder_like(tree: Any, model: Structure) -> Any:
    """Put the keys of each dict in the order that `model` has them, where they are the same."""
    kind = type(tree)
    if model is None or kind is not model.kind or is_dataclass(model.kind):
        return tree
    if len(tree) != len(model.children) or (model.labels and tree.keys() != set(model.labels)):
        return tree
    items = [tree[key] for key in model.labels] if model.labels else tree
    return assemble(model, list(map(reorder_like, items, model.children)))


def is_alike(one: Structure, other: Structure) -> bool:
    """Whether they are equal, but for their containers' types."""
    if one is None or other is None:
        return one is other
    is_same_size = one.labels == other.labels and len(one.children) == len(other.children)
    return is_same_size and all(map(is_alike, one.children, other.children))
