"""Follows a piece of text through bytecode, to see whether it is only printed, logged or raised.

A traced array has no values to write out. A placeholder will do for a reader, but not for code.
"""

from __future__ import annotations

import bisect
import dis
import enum
import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from repertory.tracer.bytecode import instructions_of, start_of
from repertory.tracer.user_code import OUTPUT_PACKAGES, is_library, package_of

_OUTPUT = re.compile(
    "print|(^|_)(log|debug|info|warn|error|exception|critical|write|echo|show|display|report"
    "|message)|set_(description|postfix)|^ic$",
    re.IGNORECASE,
)
_MAKES_TEXT = frozenset({"str", "repr", "ascii", "format", "format_map", "pformat"})
_SHOWS_ONLY = OUTPUT_PACKAGES | {"bdb", "pdb", "traceback"}
_TAKES_ITS_OPERAND = ("POP_", "STORE_", "JUMP_IF", "FOR_ITER", "UNPACK_", "COPY", "GET_ITER")
_ADDS_TO_A_CONTAINER = ("LIST_APPEND", "LIST_EXTEND", "SET_ADD", "MAP_ADD")


class _Fate(enum.IntEnum):
    RAISED = 0
    SHOWN = 1
    RETURNED = 2
    USED = 3


def is_only_shown(frame: FrameType | None) -> bool:
    """Whether that is all that happens to the text which this frame is asking for."""
    if frame is not None and package_of(frame.f_globals) == "repertory":
        return True  # It is wording an error.
    while frame is not None and package_of(frame.f_globals) != "repertory":
        fate = _flow_of(frame.f_code).fate_at(frame)
        if not is_library(frame.f_globals):
            if fate != _Fate.RETURNED:
                return fate != _Fate.USED
        elif fate == _Fate.RAISED or package_of(frame.f_globals) in _SHOWS_ONLY:
            return True
        frame = frame.f_back
    return False


def uses_text(code: CodeType) -> bool:
    """Whether it may turn an object into text, other than to show it or to look up a key."""
    nested = (constant for constant in code.co_consts if type(constant) is CodeType)
    return _flow_of(code).uses_text or any(map(uses_text, nested))


@functools.lru_cache(256)
def _flow_of(code: CodeType) -> _Flow:
    return _Flow(code)


class _Flow:
    def __init__(self, code: CodeType) -> None:
        self._code = code
        self._instructions = instructions_of(code)
        self._offsets = [instruction.offset for instruction in self._instructions]
        # A call begins in the source where the name of what it calls does.
        self._names: dict[Any, list[str]] = {}
        for instruction in self._instructions:
            if instruction.opname.startswith("LOAD_") and type(instruction.argval) is str:
                self._names.setdefault(start_of(instruction), []).append(instruction.argval)

    def fate_at(self, frame: FrameType) -> _Fate:
        return self._fate([(self._position(frame.f_lasti), 0)], frame)

    def fate_of_argument(self, index: int) -> _Fate:
        code = self._code
        if index < code.co_argcount:
            name = code.co_varnames[index]
        elif code.co_flags & inspect.CO_VARARGS:
            name = code.co_varnames[code.co_argcount + code.co_kwonlyargcount]
        else:
            return _Fate.USED
        return _Fate.USED if name in code.co_cellvars else self._fate([*self._reads(name, 0)])

    def _position(self, offset: int) -> int:
        return bisect.bisect_right(self._offsets, offset) - 1

    def _names_at(self, position: int) -> list[str]:
        return self._names.get(start_of(self._instructions[position]), [""])

    @functools.cached_property
    def uses_text(self) -> bool:
        return self._code.co_name not in ("__repr__", "__str__") and any(
            self._makes_text(position)
            and not self._is_key(position)
            and self._fate([(position, 0)]) > _Fate.SHOWN
            for position in range(len(self._instructions))
        )

    def _makes_text(self, position: int) -> bool:
        instruction = self._instructions[position]
        name = self._names_at(position)[-1]
        if instruction.opname == "BINARY_OP":
            return instruction.argrepr == "%" and "%" in name
        is_call = instruction.opname.startswith("CALL")
        return name in _MAKES_TEXT if is_call else instruction.opname.startswith("FORMAT_")

    def _is_key(self, position: int) -> bool:
        later = self._instructions[position + 1 : position + 4]
        return any(i.opname.endswith("_SUBSCR") or i.argrepr == "[]" for i in later)

    def _fate(self, pending: list[tuple[int, int]], frame: FrameType | None = None) -> _Fate:
        """A state is a position, and how many values lie above the text on the stack."""
        if {"getvalue", "StringIO"} & {*self._code.co_names}:  # What it writes, it may read back.
            return _Fate.USED
        fate, seen = _Fate.RAISED, set()
        while pending:
            if (state := pending.pop()) not in seen:
                seen.add(state)
                for outcome in self._step(*state, frame):
                    if isinstance(outcome, _Fate):
                        fate = max(fate, outcome)
                    else:
                        pending.append(outcome)
        return fate

    def _step(
        self, position: int, above: int, frame: FrameType | None
    ) -> Iterator[_Fate | tuple[int, int]]:
        instruction = self._instructions[position]
        name, operand = instruction.opname, instruction.arg or 0
        after = above + dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        if name in ("RAISE_VARARGS", "RERAISE"):
            return
        if name.startswith(("RETURN_", "YIELD_")):
            yield _Fate.RETURNED
        elif name.startswith("STORE_FAST") and above <= name.count("_STORE"):
            yield from self._reads(_variables(instruction)[above], position)
        elif after <= 0 and (
            (name.startswith("CALL") and self._is_output(position))
            or (frame and self._helper_only_shows(position, above, frame))
        ):
            yield _Fate.SHOWN
        elif name.startswith(_TAKES_ITS_OPERAND) and (after < 0 or not above):
            yield _Fate.USED
        elif name in _ADDS_TO_A_CONTAINER and after < 0:
            yield position + 1, operand - 1
        elif name == "SWAP":
            yield position + 1, {0: operand - 1, operand - 1: 0}.get(above, above)
        else:
            if instruction.opcode in dis.hasjrel:
                effect = dis.stack_effect(instruction.opcode, operand, jump=True)
                yield bisect.bisect_left(self._offsets, instruction.argval), max(above + effect, 0)
            if not name.startswith(("JUMP_FORWARD", "JUMP_BACKWARD")):
                yield position + 1, max(after, 0)

    def _reads(self, variable: str, start: int) -> Iterator[tuple[int, int]]:
        """Where the variable may be read before it is next assigned to."""
        handlers = dis.Bytecode(self._code).exception_entries  # type: ignore[attr-defined]
        pending, seen = [start, *(self._position(entry.target) for entry in handlers)], set()
        while pending:
            if (position := pending.pop()) in seen or position == len(self._instructions):
                continue
            seen.add(position)
            instruction = self._instructions[position]
            name = instruction.opname
            if loads := name.count("LOAD_FAST") - ("CLEAR" in name):
                loaded = _variables(instruction)[::-1][:loads]
                yield from ((position + 1, i) for i, each in enumerate(loaded) if each == variable)
            if instruction.opcode in dis.hasjrel:
                pending.append(self._position(instruction.argval))
            # A comprehension may borrow the name, and then gives the old value back.
            is_replaced = name == "STORE_FAST" and instruction.argval == variable
            if position == start or not is_replaced or self._borrows:
                pending.append(position + 1)

    @functools.cached_property
    def _borrows(self) -> bool:
        return any("CLEAR" in instruction.opname for instruction in self._instructions)

    def _is_output(self, position: int) -> bool:
        name = self._names_at(position)[-1]
        is_unused = self._instructions[position + 1].opname == "POP_TOP"
        return name == "print" or (is_unused and bool(_OUTPUT.search(name)))

    def _is_chained(self, position: int) -> bool:
        """Whether what is called is itself a result, as in `f(a)(b)` or `f[a](b)`."""
        start = start_of(self._instructions[position])
        earlier = (i.opname for i in self._instructions[:position] if start_of(i) == start)
        return start is None or not all(name.startswith(("LOAD_", "PUSH_")) for name in earlier)

    def _helper_only_shows(self, position: int, above: int, frame: FrameType) -> bool:
        """Whether this calls a function, with no keywords, that only shows that argument."""
        previous, call = self._instructions[position - 1 : position + 1]
        if call.opname not in ("PRECALL", "CALL") or previous.opname in ("PRECALL", "KW_NAMES"):
            return False
        first, *attributes = self._names_at(position)
        try:
            callee = (frame.f_locals if first in frame.f_locals else frame.f_globals)[first]
        except KeyError:
            return False
        index = call.argval - 1 - above
        if index < 0 or len(attributes) > 1 or self._is_chained(position):
            return False
        if attributes:  # A method, whose first argument is its object.
            callee, index = inspect.getattr_static(type(callee), attributes[0], None), index + 1
        if type(callee) is not FunctionType:
            return False
        return _flow_of(callee.__code__).fate_of_argument(index) <= _Fate.SHOWN


def _variables(instruction: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13, one instruction may load or store two."""
    names = instruction.argval
    return names if type(names) is tuple else (names,)
