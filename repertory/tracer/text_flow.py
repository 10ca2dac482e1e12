"""Follows a piece of text through bytecode, to see whether it is only printed, logged or raised.

A traced array has no values to write out. A placeholder will do for a reader, but not for code.
"""

from __future__ import annotations

import bisect
import dis
import enum
import functools
import re
from collections.abc import Iterator
from types import CodeType, FrameType

from repertory.tracer.bytecode import instructions_of, start_of
from repertory.tracer.user_code import OUTPUT_PACKAGES, is_library

_OUTPUT = re.compile(
    "print|log|debug|info|warn|error|exception|critical|write|echo|show|display|report|message"
    "|set_(description|postfix)|^ic$",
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
    if frame is not None and _package(frame) == "repertory":
        return True  # It is wording an error.
    while frame is not None and _package(frame) != "repertory":
        fate = _flow_of(frame.f_code).fate_at(frame.f_lasti)
        if not is_library(frame.f_globals):
            if fate != _Fate.RETURNED:
                return fate != _Fate.USED
        elif fate == _Fate.RAISED or _package(frame) in _SHOWS_ONLY:
            return True
        frame = frame.f_back
    return False


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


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
        self._names = {
            start_of(instruction): instruction.argval
            for instruction in self._instructions
            if instruction.opname.startswith("LOAD_") and type(instruction.argval) is str
        }

    def fate_at(self, offset: int) -> _Fate:
        return self._fate(bisect.bisect_right(self._offsets, offset) - 1)

    @functools.cached_property
    def uses_text(self) -> bool:
        return self._code.co_name not in ("__repr__", "__str__") and any(
            self._makes_text(position)
            and not self._is_key(position)
            and self._fate(position) > _Fate.SHOWN
            for position in range(len(self._instructions))
        )

    def _makes_text(self, position: int) -> bool:
        instruction = self._instructions[position]
        name = self._names.get(start_of(instruction), "")
        if instruction.opname == "BINARY_OP":
            return instruction.argrepr == "%" and "%" in name
        is_call = instruction.opname.startswith("CALL")
        return name in _MAKES_TEXT if is_call else instruction.opname.startswith("FORMAT_")

    def _is_key(self, position: int) -> bool:
        later = self._instructions[position + 1 : position + 4]
        return any(i.opname.endswith("_SUBSCR") or i.argrepr == "[]" for i in later)

    def _fate(self, start: int) -> _Fate:
        """A state is a position, and how many values lie above the text on the stack."""
        if "getvalue" in self._code.co_names:  # What it writes, it may read back.
            return _Fate.USED
        fate, pending, seen = _Fate.RAISED, [(start, 0)], set()
        while pending:
            if (state := pending.pop()) not in seen:
                seen.add(state)
                for outcome in self._step(*state):
                    if isinstance(outcome, _Fate):
                        fate = max(fate, outcome)
                    else:
                        pending.append(outcome)
        return fate

    def _step(self, position: int, above: int) -> Iterator[_Fate | tuple[int, int]]:
        instruction = self._instructions[position]
        name, operand = instruction.opname, instruction.arg or 0
        after = above + dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        if name in ("RAISE_VARARGS", "RERAISE"):
            return
        if name.startswith(("RETURN_", "YIELD_")):
            yield _Fate.RETURNED
        elif name.startswith("STORE_FAST") and above <= name.count("_STORE"):
            yield from self._reads(_variables(instruction)[above])
        elif name.startswith("CALL") and after <= 0 and self._is_output(position):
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

    def _reads(self, variable: str) -> Iterator[tuple[int, int]]:
        for position, instruction in enumerate(self._instructions):
            if loads := instruction.opname.count("LOAD_FAST") - ("CLEAR" in instruction.opname):
                loaded = _variables(instruction)[::-1][:loads]
                yield from ((position + 1, i) for i, name in enumerate(loaded) if name == variable)

    def _is_output(self, position: int) -> bool:
        call, following = self._instructions[position : position + 2]
        name = self._names.get(start_of(call), "")
        return name == "print" or (following.opname == "POP_TOP" and bool(_OUTPUT.search(name)))


def _variables(instruction: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13, one instruction may load or store two."""
    names = instruction.argval
    return names if type(names) is tuple else (names,)
