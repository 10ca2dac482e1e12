"""Hand-built functions that tests share, beyond those of `repertory.testing`."""

import numpy as np

from repertory import testing
from repertory.graph.function_def import FunctionDef, node

FLOATS = {"T": {np.float32, np.float64}}


def const(name, value, dtype=np.float32, *inputs, device=""):
    return node(name, "Const", *inputs, value=np.array(value, dtype), dtype=dtype, device=device)


def _scaled(name, x, factor, device):
    return [
        const(f"{name}_factor", factor, np.int64),
        node(f"{name}_scale", "Cast", f"{name}_factor:output", SrcT=np.int64, DstT="$T"),
        node(name, "Mul", x, f"{name}_scale:y", T="$T", device=device),
    ]


def two_device_mult(first="/device:CPU:0", second="/device:CPU:1"):
    return FunctionDef(
        "TwoDeviceMult",
        "x: T -> y_first: T, y_second: T",
        [*_scaled("y_first", "x", 2, first), *_scaled("y_second", "x", 3, second)],
        ret={"y_first": "y_first:z", "y_second": "y_second:z"},
    )


def two_device_input_output(first="/device:CPU:0", second="/device:CPU:1"):
    return FunctionDef(
        "TwoDeviceInputOutput",
        "x1: T, x2: T -> y_first: T, y_second: T",
        [*_scaled("y_first", "x1", 2, first), *_scaled("y_second", "x2", 3, second)],
        ret={"y_first": "y_first:z", "y_second": "y_second:z"},
    )


EMPTY_BODY_SWAP = FunctionDef(
    "EmptyBodySwap", "i0: T, i1: T -> o0: T, o1: T", ret={"o0": "i1", "o1": "i0"}, declare=FLOATS
)

ADD_AND_MUL = FunctionDef(
    "AddAndMul",
    "i: float -> o: float",
    [node("add", "Add", "i", "i", T=np.float32), node("ret", "Mul", "i", "i", T=np.float32)],
    ret={"o": "ret:z"},
    control_ret={"must_execute": "add"},
)

LIST_INPUT = FunctionDef(
    "FuncWithListInput",
    "x: N * T -> y: T",
    [node("y", "AddN", "x", N="$N", T="$T")],
    {"y": "y:sum"},
)

LIST_OUTPUT = FunctionDef(
    "FuncWithListOutput",
    "x: T -> y: N * T",
    [node("y", "Unpack", "x", num="$N", T="$T")],
    ret={"y": "y:output"},
)

# Returns its resource, and twice its other argument.
RESOURCE_OUTPUT = FunctionDef(
    "ResourceOutput",
    "x: float, y: resource -> y_out: resource, two_x: float",
    [const("two", 2), node("mul", "Mul", "x", "two:output", T=np.float32)],
    ret={"y_out": "y", "two_x": "mul:z"},
)

READ_RESOURCE = FunctionDef(
    "ReadResourceVariable",
    "x: resource -> y: float",
    [node("read", "ReadVariableOp", "x", dtype=np.float32)],
    ret={"y": "read:value"},
)

# Replaces XTimesTwo: its only node has `no_T` where `T` belongs.
BAD_X_TIMES_TWO = FunctionDef(
    "XTimesTwo", "x: T -> y: T", [node("y", "Add", "x", "x", no_T="$T")], ret={"y": "y:z"}
)


def library(*more):
    """The testing library, every sound function above, and `more`."""
    functions = testing.library()
    for function in (
        EMPTY_BODY_SWAP,
        ADD_AND_MUL,
        LIST_INPUT,
        LIST_OUTPUT,
        RESOURCE_OUTPUT,
        READ_RESOURCE,
        two_device_mult(),
        two_device_input_output(),
        *more,
    ):
        functions.add(function)
    return functions
