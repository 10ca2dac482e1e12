"""Cases made from a few of each op's own: in every dtype, with special floats, and emptied.

They are too many to record, so they meet only a live TensorFlow.
"""

import re

import numpy as np

from repertory.graph.op import OPS
from repertory.graph.tensors import BOOL, COMPLEX, FLOATING, INEXACT, NUMERIC
from tests.ops.case import FAMILIES, cases_of

TOLERANCES = {16: 2e-2, 32: 2e-4, 64: 1e-5}
SPECIAL = (np.nan, np.inf, -np.inf, -0.0)
# With NaN or infinity, TensorFlow's results for these depend on the order in which it works.
NO_SPECIAL_FLOATS = re.compile(
    "LRN|I?RFFT|ScaleAndTranslate|CropAndResize|RGBToHSV|Adjust(Hue|Sat)|FusedResize|CTCBeam"
    "|LogMatrix|Matrix(Inverse|Solve|Triangular)|QuantizeAndDequantize|SparseReduceMax|TopKV2"
    "|TensorScatterM|CumulativeLogsumexp|UpperBound|LowerBound|MaxPool(V2|3D)?$|Dilation2D"
    "|Depthwise.*BackpropInput|Conv3DBackprop|Erf$|Expint|BesselY1|Igamma|Zeta|Polygamma"
    "|.*Random(Gamma|Poisson)|Cholesky|CTCLoss"
)
# Emptied, these have inputs that do not fit, and TensorFlow gives memory that it never set.
NOT_EMPTIED = re.compile(
    "I?RFFT|Resize.*Grad|Einsum|(_Fused)?Conv2D|Depthwise|AvgPoolGrad|Dilation2D$|Fingerprint"
    "|StringNGrams"
)
# TensorFlow misreads a threshold of another dtype, has dtypes of its own for quantised values, and
# clips the parts of a complex number.
UNTRIED_DTYPES = {"SparseAdd": NUMERIC, "Dequantize": NUMERIC | {BOOL}, "ClipByValue": COMPLEX}
EIGHT_BIT = re.compile("Quantized|QuantizeDown|Requantiz")


def _changed(case, attr, change):
    """The case with `change` applied to each input whose dtype the attr names."""
    args = OPS[case.op_name].signature.inputs
    flat = [
        change(array) if arg.type_attr == attr else array
        for arg, group in zip(args, case.groups, strict=True)
        for array in group
    ]
    attrs = {key: value for key, value in case.attrs.items() if key != attr}
    return case._replace(inputs=case.regroup(flat), attrs=attrs)


def _in_every_dtype(case, attr, source):
    for dtype in sorted(NUMERIC | {BOOL}, key=str):
        if dtype == source or dtype in UNTRIED_DTYPES.get(case.name, ()):
            continue
        is_rounded = source in INEXACT and dtype not in INEXACT

        def convert(x, dtype=dtype, is_rounded=is_rounded):
            x = np.ceil((x.real - x.real.min(initial=0)) * 2 + 0.5) if is_rounded else x
            return (x if dtype.kind == "c" else x.real).astype(dtype)

        changed = _changed(case, attr, convert)
        if dtype in INEXACT:  # The numbers were chosen to be well conditioned in their own dtype.
            tolerance = TOLERANCES[np.finfo(dtype).bits]
            changed = changed._replace(rtol=tolerance, atol=tolerance)
        yield changed


def _with_special_floats(case, attr):
    for value in SPECIAL:

        def spoil(x, value=value):
            spoilt = x.copy()
            if x.size > 1:
                spoilt.flat[x.size // 2] = value
            return spoilt

        yield _changed(case, attr, spoil)


def _emptied(case, attr):
    yield _changed(case, attr, lambda x: x[:0] if x.ndim else x)
    yield _changed(case, attr, lambda x: x[..., :0] if x.ndim else x)


def _seeds():
    """The first case of each op that has elements in its first input."""
    seeds = {}
    for family in FAMILIES:
        for case in cases_of(family):
            is_plain = isinstance(case.op_name, str) and case.asks_tensorflow and case.arrays
            if is_plain and not OPS[case.name].kind.stateful:
                known = seeds.setdefault(case.name, case)
                if max(a.size for a in known.arrays) < 2:
                    seeds[case.name] = case
    return seeds.values()


def cases(rng):
    for case in _seeds():
        pairs = zip(OPS[case.name].signature.inputs, case.groups, strict=True)
        dtypes = {arg.type_attr: group[0].dtype for arg, group in pairs if arg.type_attr and group}
        for attr, dtype in dtypes.items():
            if dtype in NUMERIC | {BOOL} and not EIGHT_BIT.match(case.name):
                yield from _in_every_dtype(case, attr, dtype)
            if dtype in FLOATING and not NO_SPECIAL_FLOATS.match(case.name):
                yield from _with_special_floats(case, attr)
            if not NOT_EMPTIED.match(case.name):
                yield from _emptied(case, attr)
