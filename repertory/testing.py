"""Small hand-built functions for trying a runtime out."""

from __future__ import annotations

import numpy as np

from repertory.graph.function_def import FunctionDef, node
from repertory.graph.library import FunctionLibrary

_FLOATS = {"T": {np.float32, np.float64}}
_NUMBERS = {"T": {np.float32, np.float64, np.int32, np.int64}}


def library() -> FunctionLibrary:
    """A new library of XTimesTwo, XTimesFour, XTimes16, WXPlusB, Swap and FindDevice."""
    return FunctionLibrary(
        [
            FunctionDef(
                "XTimesTwo",
                "x: T -> y: T",
                [
                    node("two", "Const", value=np.array(2, np.int64), dtype=np.int64),
                    node("scale", "Cast", "two:output", SrcT=np.int64, DstT="$T"),
                    node("y", "Mul", "x", "scale:y", T="$T"),
                ],
                ret={"y": "y:z"},
                declare=_NUMBERS,
            ),
            _applied_twice("XTimesFour", "XTimesTwo", first="x2"),
            _applied_twice("XTimes16", "XTimesFour", first="x4"),
            FunctionDef(
                "WXPlusB",
                "w: T, x: T, b: T -> y: T",
                [
                    node("mm", "MatMul", "w", "x", T="$T"),
                    node("y", "Add", "mm:product", "b", T="$T"),
                ],
                ret={"y": "y:z"},
                declare=_FLOATS,
            ),
            FunctionDef(
                "Swap",
                "i0: T, i1: T -> o0: T, o1: T",
                [node("o0", "Identity", "i1", T="$T"), node("o1", "Identity", "i0", T="$T")],
                ret={"o0": "o0:output", "o1": "o1:output"},
                declare=_FLOATS,
            ),
            FunctionDef(
                "FindDevice",
                "-> device_name: string",
                [node("device_name", "FindDeviceOp")],
                ret={"device_name": "device_name:device_name"},
            ),
        ]
    )


def _applied_twice(name: str, callee: str, *, first: str) -> FunctionDef:
    return FunctionDef(
        name,
        "x: T -> y: T",
        [node(first, callee, "x", T="$T"), node("y", callee, f"{first}:y", T="$T")],
        ret={"y": "y:y"},
        declare=_NUMBERS,
    )
