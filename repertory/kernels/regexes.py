"""Matching and replacing with RE2, whose time is linear in the text whatever the pattern."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable
from typing import Any

from repertory.errors import InvalidArgumentError
from repertory.graph.op import register
from repertory.graph.tensors import Array, ArrayNamespace
from repertory.kernels.shape_patterns import match_shapes
from repertory.kernels.strings import StringMap

_LITERAL = re.compile(rb"[^\\^$.|?*+()\[\]{}\x80-\xff]+")
_ONE_CLASS = re.compile(rb"(?s)(?:\\[dswDSW]|\[(?!\^?\])(?:(?!\[:)[^\\\]]|\\.)++\])(?P<repeat>\+?)")
_MAY_MATCH_BEYOND_ASCII = re.compile(rb"\[\^|\\[DSWpPx0-7]|[\x80-\xff]")


@functools.lru_cache(maxsize=128)
def compile_regex(pattern: bytes) -> Any:
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise InvalidArgumentError(f"Invalid pattern {pattern!r:.200}: {error}") from None


def _parse_rewrite(rewrite: bytes, groups: int) -> list[bytes | int]:
    r"""Literal text and group numbers. The only escapes are `\0` to `\9` and `\\`."""
    parts: list[bytes | int] = []
    for escape, literal in re.findall(rb"(?s)(\\.?)|([^\\]+)", rewrite):
        if literal or escape == b"\\\\":
            parts.append(literal or b"\\")
        elif escape[1:].isdigit() and int(escape[1:]) <= groups:
            parts.append(int(escape[1:]))
        else:
            raise InvalidArgumentError(
                f"The rewrite {rewrite!r:.200} may escape only a backslash or a group's number, "
                f"from 0 to {groups}"
            )
    return parts


@functools.lru_cache(maxsize=128)
def _shortcut(pattern: bytes, rewrite: bytes) -> Callable[[bytes], bytes] | None:
    """A way to replace throughout ASCII text without RE2's binding, whose matches are slow.

    It serves a literal, and one class of characters, whose members RE2 itself is asked for.
    """
    if _LITERAL.fullmatch(pattern):
        return operator.methodcaller("replace", pattern, rewrite)
    if not (form := _ONE_CLASS.fullmatch(pattern)):
        return None
    regex = compile_regex(pattern)
    members = bytes([code for code in range(128) if regex.fullmatch(bytes([code]))])
    if not (rewrite and members):
        return operator.methodcaller("translate", None, members)
    simple = re.compile(b"[%s]%s" % (re.escape(members), form["repeat"]))
    return functools.partial(simple.sub, rewrite.replace(b"\\", b"\\\\"))


class _Regex(StringMap):
    pattern: bytes = b""
    rewrite: bytes = b""

    def texts(self, given: tuple[Array, ...]) -> list[bytes]:
        """The pattern and the rewrite, from the inputs or else from the attrs."""
        if not given:
            return [self.pattern, self.rewrite]
        match_shapes(self.definition.name, "," * (len(given) - 1), *given)
        return [scalar.item() for scalar in given]


@register("StaticRegexFullMatch", "input: string -> output: bool")
@register("RegexFullMatch", "input: string, pattern: string -> output: bool")
class FullMatch(_Regex):
    def kernel(self, xp: ArrayNamespace, x: Array, *given: Array) -> Array:
        regex = compile_regex(self.texts(given)[0])
        return self.map(lambda text: regex.fullmatch(text) is not None, x)


@register("StaticRegexReplace", "input: string -> output: string")
@register("RegexReplace", "input: string, pattern: string, rewrite: string -> output: string")
class Replace(_Regex):
    replace_global: bool = True

    def kernel(self, xp: ArrayNamespace, x: Array, *given: Array) -> Array:
        pattern, rewrite = self.texts(given)
        regex = compile_regex(pattern)
        parts = _parse_rewrite(rewrite, regex.groups)
        general = functools.partial(self._replace, regex, parts)
        literals = [part for part in parts if isinstance(part, bytes)]
        is_plain = self.replace_global and literals == parts
        if not (is_plain and (quick := _shortcut(pattern, b"".join(literals)))):
            return self.map(general, x)
        if _MAY_MATCH_BEYOND_ASCII.search(pattern):
            return self.map(lambda text: quick(text) if text.isascii() else general(text), x)
        return self.map(quick, x)

    def _replace(self, regex: Any, parts: list[bytes | int], text: bytes) -> bytes:
        """Unlike `sub`, RE2 skips an empty match that touches the last, or splits a character."""
        pieces: list[bytes] = []
        done = 0
        for match in regex.finditer(text):
            start, end = match.span()
            is_inside = start < len(text) and text[start] & 0xC0 == 0x80
            if start == end and (is_inside or (pieces and start == done)):
                continue
            pieces.append(text[done:start])
            pieces += [part if isinstance(part, bytes) else match[part] or b"" for part in parts]
            done = end
            if not self.replace_global:
                break
        return b"".join([*pieces, text[done:]])
