"""Writes LLVM IR as text, with NumPy's dtypes for types and Python's operators for arithmetic.

    code = Code(module, [POINTER, INT64])
    data, count = code.parameters
    with code.loop(0, count, 8) as i:
        code.store(code.load(data, FLOAT32, i, lanes=8) * 2 + 1, data, i)
    name = module.define(code)

No instruction carries a fast-math flag, and integer arithmetic wraps.
"""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from repertory.graph.tensors import BOOL, INT32, INT64, DType

if TYPE_CHECKING:
    from repertory.executors.native.modules import Module

POINTER = np.dtype("V8")
BYTE = np.dtype("uint8")
LINE_BYTES = 64  # Of the cache.

Operand: TypeAlias = Any  # A `Register`, or a Python number that takes the other operand's type.
Index: TypeAlias = Any  # An int64 `Register` or a Python int.

_SCALARS = {"b1": "i1", "f2": "half", "f4": "float", "f8": "double", "V8": "ptr"}
_INSTRUCTIONS = {  # For floats, signed integers, and the rest.
    "+": ("fadd", "add", "add"),
    "-": ("fsub", "sub", "sub"),
    "*": ("fmul", "mul", "mul"),
    "/": ("fdiv", "sdiv", "udiv"),
    "%": ("frem", "srem", "urem"),
    "&": ("", "and", "and"),
    "|": ("", "or", "or"),
    "^": ("", "xor", "xor"),
    "<<": ("", "shl", "shl"),
    ">>": ("", "ashr", "lshr"),
    "<": ("fcmp olt", "icmp slt", "icmp ult"),
    "<=": ("fcmp ole", "icmp sle", "icmp ule"),
    ">": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    ">=": ("fcmp oge", "icmp sge", "icmp uge"),
    "==": ("fcmp oeq", "icmp eq", "icmp eq"),
    "!=": ("fcmp une", "icmp ne", "icmp ne"),
}


def type_name(dtype: DType | None, lanes: int = 1) -> str:
    if dtype is None:
        return "void"
    if dtype.kind == "c":
        return type_name(_part_of(dtype), 2 * lanes)
    scalar = _SCALARS.get(f"{dtype.kind}{dtype.itemsize}") or f"i{8 * dtype.itemsize}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def _part_of(dtype: DType) -> DType:
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def _literal(value: Any, dtype: DType) -> str:
    if dtype.kind == "f":
        return "0x" + struct.pack(">d", dtype.type(value)).hex().upper()
    if dtype == POINTER:
        return f"inttoptr (i64 {value} to ptr)" if value else "null"
    return str(bool(value)).lower() if dtype == BOOL else str(int(value))


def _operator(symbol: str, *, reflected: bool = False) -> Any:
    def apply(self: Register, other: Operand) -> Register:
        pair = (self.like(other), self) if reflected else (self, self.like(other))
        instruction = _INSTRUCTIONS[symbol][{"f": 0, "c": 0, "i": 1}.get(self.dtype.kind, 2)]
        dtype = BOOL if "cmp" in instruction else self.dtype
        return self.code.assign(f"{instruction} {pair[0]}, {pair[1].name}", dtype, self.lanes)

    return apply


class Register:
    """A scalar, or a vector of any number of lanes. Integer `/` and `%` truncate, unguarded.

    Complex numbers can be moved, added and negated. `complex_math` does the rest.
    """

    __slots__ = ("code", "dtype", "known", "lanes", "name")

    def __init__(self, code: Code, name: str, dtype: DType, lanes: int, known: Any = None) -> None:
        self.code = code
        self.name = name
        self.dtype = dtype
        self.lanes = lanes
        self.known = known  # The number in every lane, if this is such a constant.

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    @property
    def flat(self) -> Register:
        """Complex numbers as their parts in turn. Any others stay as they are."""
        lanes = self.lanes * (2 if self.dtype.kind == "c" else 1)
        return Register(self.code, self.name, _part_of(self.dtype), lanes)

    def paired(self, dtype: DType) -> Register:
        """Invert `flat`."""
        return Register(self.code, self.name, dtype, self.lanes // (2 if dtype.kind == "c" else 1))

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("A register has no value until the code runs; use Code.when or select")

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __and__, __or__, __xor__ = _operator("&"), _operator("|"), _operator("^")
    __mod__, __lshift__, __rshift__ = _operator("%"), _operator("<<"), _operator(">>")
    __lt__, __le__ = _operator("<"), _operator("<=")
    __gt__, __ge__ = _operator(">"), _operator(">=")
    equals, differs = _operator("=="), _operator("!=")

    def __neg__(self) -> Register:
        if self.dtype.kind in "fc":
            return self.code.assign(f"fneg {self}", self.dtype, self.lanes)
        negated: Register = 0 - self
        return negated

    def __abs__(self) -> Register:
        return self.intrinsic("fabs")

    def __invert__(self) -> Register:
        inverted: Register = self ^ -1
        return inverted

    def like(self, other: Operand) -> Register:
        if isinstance(other, Register):
            return other
        return self.code.constant(other, self.dtype, self.lanes)

    def intrinsic(self, name: str, *others: Operand) -> Register:
        """Call `llvm.<name>`, whose operands and result all have this register's type."""
        operands = [self, *map(self.like, others)]
        callee = f"llvm.{name}.{self.suffix}"
        result: Register = self.code.call(callee, operands, self.dtype, self.lanes)
        return result

    @property
    def suffix(self) -> str:
        """How the name of an intrinsic spells this type."""
        scalar = f"f{8 * self.dtype.itemsize}" if self.dtype.kind == "f" else type_name(self.dtype)
        return scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"

    def multiply_add(self, factor: Operand, addend: Operand) -> Register:
        """Rounded once where the target can, and twice elsewhere."""
        if self.dtype.kind == "f" and self.code.target.has_fma:
            return self.intrinsic("fma", factor, addend)
        result: Register = self * factor + addend
        return result

    def at_most(self, limit: Operand) -> Register:
        """A NaN in this register stays."""
        return (self > limit).select(limit, self)  # type: ignore[no-any-return]

    def at_least(self, limit: Operand) -> Register:
        return (self < limit).select(limit, self)  # type: ignore[no-any-return]

    def select(self, if_true: Operand, if_false: Operand) -> Register:
        model = if_true if isinstance(if_true, Register) else if_false
        mask = self
        if model.dtype.kind == "c" and self.lanes > 1:
            mask = self.shuffle([lane // 2 for lane in range(2 * model.lanes)])
        text = f"select {mask}, {model.like(if_true)}, {model.like(if_false)}"
        return self.code.assign(text, model.dtype, model.lanes)

    def any(self) -> Register:
        if self.lanes == 1:
            return self
        result: Register = self.code.call(f"llvm.vector.reduce.or.{self.suffix}", [self], BOOL)
        return result

    def convert(self, dtype: DType) -> Register:
        """As C converts. A float has to be within the range of an integer dtype."""
        source = self.dtype
        if dtype == BOOL and source != BOOL:
            return self.differs(0)  # type: ignore[no-any-return]
        if type_name(dtype) == type_name(source):
            return Register(self.code, self.name, dtype, self.lanes)
        widens = source == BOOL or dtype.itemsize > source.itemsize
        if POINTER in (source, dtype):
            instruction = "ptrtoint" if source == POINTER else "inttoptr"
        elif source.kind == "f":
            resize = "fpext" if widens else "fptrunc"
            instruction = {"f": resize, "i": "fptosi", "u": "fptoui"}[dtype.kind]
        elif dtype.kind == "f":
            instruction = "sitofp" if source.kind == "i" else "uitofp"
        else:
            instruction = ("sext" if source.kind == "i" else "zext") if widens else "trunc"
        return self._cast(instruction, dtype)

    def reinterpret(self, dtype: DType) -> Register:
        return self._cast("bitcast", dtype)

    def _cast(self, instruction: str, dtype: DType) -> Register:
        text = f"{instruction} {self} to {type_name(dtype, self.lanes)}"
        return self.code.assign(text, dtype, self.lanes)

    def shuffle(self, picks: Sequence[int], other: Register | None = None) -> Register:
        """Lanes by number; those of `other`, which is as wide, follow ours. -1 is any value."""
        if list(picks) == list(range(self.lanes)):
            return self
        if self.dtype.kind == "c":
            parts = [2 * pick + part if pick >= 0 else -1 for pick in picks for part in (0, 1)]
            return self.flat.shuffle(parts, None if other is None else other.flat).paired(
                self.dtype
            )
        first = self._as_vector()
        if len(picks) == 1 and other is None:
            return self.code.assign(f"extractelement {first}, i32 {picks[0]}", self.dtype)
        second = other._as_vector() if other is not None else f"{first.rpartition('> ')[0]}> poison"
        mask = ", ".join(f"i32 {pick}" if pick >= 0 else "i32 poison" for pick in picks)
        text = f"shufflevector {first}, {second}, <{len(picks)} x i32> <{mask}>"
        return self.code.assign(text, self.dtype, len(picks))

    def widened(self, lanes: int) -> Register:
        return self.shuffle([*range(self.lanes), *[-1] * (lanes - self.lanes)])

    def splat(self, lanes: int) -> Register:
        return self.shuffle([0] * lanes)

    def _as_vector(self) -> str:
        if self.lanes > 1:
            return str(self)
        vector = f"<1 x {self.type}>"
        made = self.code.assign(f"insertelement {vector} poison, {self}, i32 0", self.dtype)
        return f"{vector} {made.name}"


class Variable:
    """A register that can be assigned to.

    It is kept at a power of two lanes, or LLVM would carry it between blocks as scalars.
    """

    def __init__(self, initial: Register) -> None:
        self._model = initial
        self._lanes = 1 << (initial.lanes - 1).bit_length()
        self._type = type_name(initial.dtype, self._lanes)
        self._slot = initial.code.allocate(self._type)
        self.set(initial)

    def get(self) -> Register:
        model = self._model
        kept = model.code.assign(f"load {self._type}, {self._slot}", model.dtype, self._lanes)
        return kept.shuffle(range(model.lanes))

    def set(self, value: Operand) -> None:
        code, kept = self._model.code, self._model.like(value).widened(self._lanes)
        if self._lanes > self._model.lanes:  # This keeps LLVM from narrowing it again.
            kept = code.assign(f"freeze {kept}", kept.dtype, kept.lanes)
        code.emit(f"store {kept}, {self._slot}")


class Code:
    """The body of one function. Memory is indexed in elements of the dtype that is accessed."""

    def __init__(
        self, module: Module, parameters: Sequence[DType], result: DType | None = None
    ) -> None:
        self.module = module
        self.target = module.target
        self.result = result
        self.parameters = [Register(self, f"%p{i}", dtype, 1) for i, dtype in enumerate(parameters)]
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._names = 0

    def text(self) -> str:
        ending = "ret void" if self.result is None else "unreachable"
        return "\n".join([*self._allocations, *self._lines, ending])

    def emit(self, instruction: str) -> None:
        self._lines.append(instruction)

    def assign(self, instruction: str, dtype: DType, lanes: int = 1) -> Register:
        name = f"%{self.label()}"
        self._lines.append(f"{name} = {instruction}")
        return Register(self, name, dtype, lanes)

    def constant(self, value: Any, dtype: DType, lanes: int = 1) -> Register:
        if dtype.kind == "c":
            return self.vector([value.real, value.imag] * lanes, _part_of(dtype)).paired(dtype)
        literal = _literal(value, dtype)
        name = literal if lanes == 1 else f"splat ({type_name(dtype)} {literal})"
        return Register(self, name, dtype, lanes, value)

    def vector(self, values: Sequence[Any], dtype: DType) -> Register:
        if len(values) == 1:
            return self.constant(values[0], dtype)
        items = ", ".join(f"{type_name(dtype)} {_literal(value, dtype)}" for value in values)
        return Register(self, f"<{items}>", dtype, len(values))

    def index(self, value: Index) -> Register:
        return value if isinstance(value, Register) else self.constant(value, INT64)

    def allocate(self, type_text: str) -> Register:
        """Stack memory that lasts until the function returns."""
        name = f"%{self.label()}"
        self._allocations.append(f"{name} = alloca {type_text}, align 64")
        return Register(self, name, POINTER, 1)

    def offset(self, pointer: Register, dtype: DType, at: Index) -> Register:
        if isinstance(at, int) and at == 0:
            return pointer
        text = f"getelementptr i{8 * dtype.itemsize}, {pointer}, {self.index(at)}"
        return self.assign(text, POINTER)

    def load(self, pointer: Register, dtype: DType, at: Index = 0, *, lanes: int = 1) -> Register:
        if dtype == BOOL:
            return self.load(pointer, BYTE, at, lanes=lanes).convert(BOOL)
        address = self.offset(pointer, dtype, at)
        text = f"load {type_name(dtype, lanes)}, {address}, align {_part_of(dtype).itemsize}"
        return self.assign(text, dtype, lanes)

    def store(self, value: Register, pointer: Register, at: Index = 0) -> None:
        value = value.convert(BYTE) if value.dtype == BOOL else value
        address = self.offset(pointer, value.dtype, at)
        self.emit(f"store {value}, {address}, align {value.flat.dtype.itemsize}")

    def stream(self, value: Register, pointer: Register) -> None:
        """Store whole, aligned lines of the cache, without reading or keeping them."""
        self.emit(f"store {value}, {pointer}, align 64, !nontemporal !{{i32 1}}")

    def copy(self, destination: Register, source: Register, size: Index) -> None:
        """Copy bytes between ranges that do not overlap."""
        operands = [destination, source, self.index(size), self.constant(False, BOOL)]
        self.call("llvm.memcpy.p0.p0.i64", operands)

    def prefetch(self, pointer: Register) -> None:
        hints = [self.constant(hint, INT32) for hint in (0, 3, 1)]  # Read, keep, data.
        self.call("llvm.prefetch.p0", [pointer, *hints])

    def call(
        self,
        callee: str | int | Register,
        operands: Sequence[Index],
        result: DType | None = None,
        lanes: int = 1,
    ) -> Any:
        """Call a function by its name, in this module or the C library, or by its address."""
        given = [self.index(operand) for operand in operands]
        returned = type_name(result, lanes)
        if isinstance(callee, str):
            self.module.declare(callee, returned, [operand.type for operand in given])
            name = f"@{callee}"
        else:
            name = _literal(callee, POINTER) if isinstance(callee, int) else callee.name
        text = f"call {returned} {name}({', '.join(map(str, given))})"
        return self.emit(text) if result is None else self.assign(text, result, lanes)

    def address_of(self, function: str) -> Register:
        return Register(self, f"@{function}", POINTER, 1)

    def label(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def place(self, label: str) -> None:
        """Start a block, which the code so far runs into."""
        self._lines += [f"br label %{label}", f"{label}:"]

    def _terminate(self, instruction: str) -> None:
        self._lines += [instruction, f"{self.label()}:"]

    def jump(self, label: str) -> None:
        self._terminate(f"br label %{label}")

    def jump_if(self, condition: Register, label: str) -> None:
        onward = self.label()
        self._lines += [f"br {condition}, label %{label}, label %{onward}", f"{onward}:"]

    def leave(self, value: Operand = None) -> None:
        if self.result is not None and not isinstance(value, Register):
            value = self.constant(value, self.result)
        self._terminate("ret void" if value is None else f"ret {value}")

    @contextlib.contextmanager
    def when(self, condition: Register, *, rarely: bool = False) -> Iterator[None]:
        after = self.label()
        if rarely:
            condition = condition.intrinsic("expect", False)
        self.jump_if(~condition, after)
        yield
        self.place(after)

    @contextlib.contextmanager
    def repeat(self) -> Iterator[str]:
        """Loop until a jump to the label that this gives."""
        top, after = self.label(), self.label()
        self.place(top)
        yield after
        self.jump(top)
        self.place(after)

    @contextlib.contextmanager
    def loop(self, begin: Index, end: Index, step: int = 1) -> Iterator[Register]:
        """As `range`, with a positive step."""
        if isinstance(begin, int) and isinstance(end, int) and begin < end <= begin + step:
            yield self.index(begin)
            return
        counter = Variable(self.index(begin))
        with self.repeat() as done:
            position = counter.get()
            self.jump_if(position >= end, done)
            yield position
            counter.set(self.assign(f"add nsw {position}, {step}", INT64))

    def by_vectors(self, count: int, lanes: int, body: Callable[[Index, int], None]) -> None:
        """Call `body(position, lanes)` in a loop, and again for any shorter vector at the end."""
        with self.loop(0, count - count % lanes, lanes) as position:
            body(position, lanes)
        if count % lanes:
            body(count - count % lanes, count % lanes)
