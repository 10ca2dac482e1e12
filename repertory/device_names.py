"""Device names such as `/job:worker/replica:0/task:1/device:CPU:0`, whole or in part."""

from __future__ import annotations

import functools
import re
from typing import Any, Literal, NamedTuple

from repertory.errors import InvalidArgumentError

_WORD = r"[A-Za-z][A-Za-z0-9_]*"
_NUMBER = r"[0-9]{1,18}"
_COMPONENT = re.compile(
    rf"job:(?P<job>{_WORD}|\*)"
    rf"|replica:(?P<replica>{_NUMBER}|\*)"
    rf"|task:(?P<task>{_NUMBER}|\*)"
    rf"|device:(?P<type>{_WORD}|\*)(?::(?P<id>{_NUMBER}|\*))?"
    rf"|(?P<legacy_type>cpu|CPU|gpu|GPU):(?P<legacy_id>{_NUMBER}|\*)"
)
_LOCAL_NAME = re.compile(rf"({_WORD}):({_NUMBER})")


class DeviceName(NamedTuple):
    """A name or a pattern: None means that the field is unset."""

    job: str | None = None
    replica: int | None = None
    task: int | None = None
    type: str | None = None
    id: int | None = None

    def __str__(self) -> str:
        fields = (("job", self.job), ("replica", self.replica), ("task", self.task))
        text = "".join(f"/{label}:{value}" for label, value in fields if value is not None)
        if self.type is not None:
            text += f"/device:{self.type}:{'*' if self.id is None else self.id}"
        return text

    @property
    def is_complete(self) -> bool:
        return None not in self

    def matches(self, name: DeviceName) -> bool:
        """Whether `name` has every field that this pattern sets."""
        return all(mine in (None, theirs) for mine, theirs in zip(self, name, strict=True))

    def shares_address_space(self, other: DeviceName) -> bool:
        return None not in self[:3] and self[:3] == other[:3]

    def split(self) -> tuple[str, str]:
        """Return the task's name and the local name."""
        if self.type is None or self.id is None:
            raise InvalidArgumentError(f"Cannot split {str(self)!r}: it needs a type and an id")
        return str(self._replace(type=None, id=None)), f"{self.type}:{self.id}"

    def fill(self, defaults: DeviceName) -> DeviceName:
        """Take each unset field from `defaults`."""
        fields: list[Any] = [b if a is None else a for a, b in zip(self, defaults, strict=True)]
        return DeviceName(*fields)

    def merge(
        self, other: DeviceName, on_clash: Literal["raise", "soften", "override"] = "raise"
    ) -> DeviceName:
        """Return the union of two names. `on_clash` applies to the type and the id only."""
        clashes = [
            field
            for field, mine, theirs in zip(self._fields, self, other, strict=True)
            if mine is not None and theirs is not None and mine != theirs
        ]
        for field in clashes:
            if on_clash == "raise" or field not in ("type", "id"):
                raise InvalidArgumentError(
                    f"Cannot merge devices with incompatible {field}s: '{self}' and '{other}'"
                )
        merged = other.fill(self)
        if on_clash == "soften" and clashes:
            return merged._replace(id=None, type=None if "type" in clashes else merged.type)
        return merged


def parse_full(text: str) -> DeviceName:
    """Parse a name made of `/component`s."""
    if text in ("", "/"):
        return DeviceName()
    first, *components = text.split("/")
    matches = [match for part in components if (match := _COMPONENT.fullmatch(part))]
    if first or len(matches) != len(components):
        raise InvalidArgumentError(
            f"Could not parse {text!r} as a device name; "
            "examples are '/cpu:1' and '/job:worker/task:0/device:CPU:0'"
        )
    fields: dict[str, Any] = {}
    for match in matches:
        found = {key: value for key, value in match.groupdict().items() if value is not None}
        if "legacy_type" in found:
            found = {"type": found["legacy_type"].upper(), "id": found["legacy_id"]}
        if "type" in found:
            found.setdefault("id", "*")
        for key, value in found.items():
            fields[key] = None if value == "*" else value if key in ("job", "type") else int(value)
    return DeviceName(**fields)


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> DeviceName:
    """Parse a full name, or a local one such as `CPU:1`."""
    if local := _LOCAL_NAME.fullmatch(text):
        return DeviceName(type=local[1], id=int(local[2]))
    return parse_full(text)


def canonicalize(name: str, base: str) -> str:
    """Fill every field that `name` leaves unset from the complete name `base`."""
    try:
        defaults = parse_full(base)
    except InvalidArgumentError:
        raise InvalidArgumentError(f"Could not parse basename {base!r}") from None
    if not defaults.is_complete:
        raise InvalidArgumentError(f"Basename {base!r} should be fully specified")
    return str(parse(name).fill(defaults))
