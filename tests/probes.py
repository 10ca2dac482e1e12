"""Ops and functions that let a test see, and hold, what a device is doing."""

import collections
import itertools
import threading

import numpy as np

from repertory import errors
from repertory.graph.attrs import FunctionRef
from repertory.graph.function_def import FunctionDef, node
from repertory.graph.op import Op, register
from repertory.graph.tensors import as_tensor
from tests import functions
from tests.functions import const

X = np.array([1, 2, 3, 4], np.float32)
FLOAT = {"T": np.float32}
CPU = [f"/job:localhost/replica:0/task:0/device:CPU:{i}" for i in range(4)]

ticks = collections.Counter()
_gates = {}
_numbers = itertools.count()


class Gate:
    """Pass `gate.key` to the function Gated: its kernel then blocks until the gate opens."""

    def __init__(self):
        self.key = np.int64(next(_numbers))
        self.entered = threading.Event()
        self.opened = threading.Event()
        _gates[int(self.key)] = self


def new_tick_key():
    """Pass it to the function Endless, and watch `ticks[key]` grow."""
    return next(_numbers)


@register("ProbeGate", "key: int64 -> out: int64")
class _Gate(Op):
    stateful = blocking = True

    def kernel(self, xp, key):
        gate = _gates[int(key)]
        gate.entered.set()
        assert gate.opened.wait(60)
        return key


@register("ProbeTick", "key: int64 -> out: int64")
class _Tick(Op):
    stateful = True

    def kernel(self, xp, key):
        ticks[int(key)] += 1
        return key


@register("ProbeCounter", "-> count: int64")
class _Counter(Op):
    stateful = keeps_state = True

    def prepare(self, context):
        counter = context.state.setdefault("counter", itertools.count())
        return lambda: np.int64(next(counter))


@register("ProbeBrokenConstructor", "-> out: int64")
class _BrokenConstructor(Op):
    def prepare(self, context):
        raise errors.InternalError("This kernel cannot be constructed.")


@register("ProbeInlineOption", "-> out: bool")
class _InlineOption(Op):
    contextual = True

    def prepare(self, context):
        return lambda run: np.bool_(run.options.run_all_kernels_inline)


@register("ProbeMetadata", "-> out: string")
class _Metadata(Op):
    def prepare(self, context):
        return lambda: as_tensor(",".join(f"{k}={v}" for k, v in context.metadata.items()))


@register("ProbeThread", "-> out: string")
class _Thread(Op):
    stateful = True

    def kernel(self, xp):
        return as_tensor(threading.current_thread().name)


def _wrap(name, op, signature, output, *inputs, **options):
    return FunctionDef(name, signature, [node("n", op, *inputs)], {"y": f"n:{output}"}, **options)


def remote(name, callee, dtype=np.float32, attrs=None):
    """A function of (target, x) that calls `callee` on `target`."""
    kind = np.dtype(dtype).name
    ref = FunctionRef(callee, attrs)
    call = node("call", "RemoteCall", "where", "x", f=ref, Tin=[dtype], Tout=[dtype])
    return FunctionDef(name, f"where: string, x: {kind} -> y: {kind}", [call], {"y": "call:output"})


_INT = "x: int64 -> y: int64"
_LOOP = node(
    "loop", "While", "x", T=[np.int64], cond=FunctionRef("Always"), body=FunctionRef("Tick")
)

FUNCTIONS = [
    _wrap("Gated", "ProbeGate", _INT, "out", "x"),
    _wrap("Tick", "ProbeTick", _INT, "out", "x"),
    _wrap("Count", "ProbeCounter", "-> y: int64", "count"),
    _wrap("CallsCount", "Count", "-> y: int64", "y"),
    _wrap("AlsoCallsCount", "Count", "-> y: int64", "y"),
    _wrap("Broken", "ProbeBrokenConstructor", "-> y: int64", "out"),
    _wrap("InlineOption", "ProbeInlineOption", "-> y: bool", "out", attrs={"_noinline": True}),
    _wrap("CallsInlineOption", "InlineOption", "-> y: bool", "y"),
    _wrap("Metadata", "ProbeMetadata", "-> y: string", "out"),
    _wrap("ThreadName", "ProbeThread", "-> y: string", "out"),
    _wrap("Bottomless", "Bottomless", _INT, "y", "x"),
    FunctionDef("Always", "x: int64 -> y: bool", [const("yes", True, bool)], {"y": "yes:output"}),
    FunctionDef("Endless", _INT, [_LOOP], {"y": "loop:output"}),
    _wrap("CallsEndless", "Endless", _INT, "y", "x"),
    remote("RemoteEndless", "Endless", np.int64),
    remote("RemoteGated", "Gated", np.int64),
    remote("RemoteTimesFour", "XTimesFour", attrs=FLOAT),
]


def library(*more):
    return functions.library(*FUNCTIONS, *more)
