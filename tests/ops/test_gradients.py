"""Gradients against central differences, to second order."""

import functools

import numpy as np
import pytest

from repertory import errors
from repertory.graph.backprop import vjp
from repertory.graph.builder import Builder
from repertory.graph.library import FunctionLibrary
from repertory.graph.linking import link
from repertory.graph.op import OPS
from repertory.graph.passes import specialize
from repertory.graph.tensors import INEXACT, spec_of
from tests.ops.case import BuilderOps, add_arguments, cases_by_op
from tests.ops.running import run_checked

QUICK_CASES = 3
# These need functions or variables, and the tests of those cover their gradients.
TESTED_ELSEWHERE = ("calls", "control_flow", "variables", "python_call", "tapes", "loaded")
REFUSE_A_GRADIENT = ("PreventGradient", "_NoGradient", "_Ufunc", "_NumPy")
FIRST_ORDER_ONLY = ("Igamma", "Igammac", "loss_alone")
# A sampler by rejection does not move smoothly. tests/nn checks the mean of this gradient.
SAMPLERS = ("RandomGamma", "StatelessRandomGammaV2", "StatelessRandomGammaV3")
_WIDER = {"f": np.dtype("float64"), "c": np.dtype("complex128")}


class NotCheckable(Exception):
    """The case is refused, is not finite, sits on a kink, or has nothing to vary."""


def widened(value):
    if isinstance(value, np.dtype | type):
        return _WIDER.get(np.dtype(value).kind, value)
    if isinstance(value, np.ndarray):
        return value.astype(widened(value.dtype))
    return value


def graph_and_point(case):
    """The case in double precision if its ops allow, and otherwise as it is."""
    wide_attrs = {name: widened(value) for name, value in case.attrs.items()}
    for attrs, arrays in (
        (wide_attrs, [widened(a) for a in case.arrays]),
        (case.attrs, case.arrays),
    ):
        builder = Builder(fold=False, ordered=True)
        values = add_arguments(builder, arrays, known=False)
        try:
            outputs = case._replace(attrs=attrs).apply(BuilderOps(builder), values)
        except errors.Error:
            continue
        return builder.finish(case.name, outputs), arrays
    raise NotCheckable


def varied_positions(case):
    entries = [entry for entry, group in enumerate(case.groups) for _ in group]
    return [
        position
        for position, (entry, array) in enumerate(zip(entries, case.arrays, strict=True))
        if array.dtype in INEXACT
        and array.size
        and (case.gradient is True or entry in case.gradient)
    ]


def random_like(rng, array):
    parts = rng.uniform(-1, 1, (2, *array.shape))
    return np.asarray(
        parts[0] + 1j * parts[1] if array.dtype.kind == "c" else parts[0], array.dtype
    )


def inner(left, right):
    return sum(np.vdot(widened(a), widened(b)).real for a, b in zip(left, right, strict=True))


def check_once(case, graph, point, varied, seeded, static):
    """Compare one directional derivative. Return the graph of the gradient, and its arguments."""
    rng = np.random.default_rng(0)
    try:
        outputs = run_checked(graph, point)
    except errors.Error:
        raise NotCheckable from None
    seeded = [i for i in seeded if outputs[i].dtype in INEXACT and outputs[i].size]
    involved = [point[i] for i in varied] + [outputs[i] for i in seeded]
    if not (varied and seeded and all(np.isfinite(array).all() for array in involved)):
        raise NotCheckable
    dtypes = {spec.dtype for node in graph.nodes for spec in node.specs} & INEXACT
    precision = max(np.finfo(dtype).eps for dtype in dtypes)
    if precision > 1e-6:
        raise NotCheckable
    step, tolerance = (1e-6, 2e-5) if precision < 1e-10 else (4e-3, 1e-2)
    weights = [random_like(rng, outputs[i]) for i in seeded]
    direction = [random_like(rng, point[i]) for i in varied]

    def loss_at(distance):
        moved = list(point)
        for position, change in zip(varied, direction, strict=True):
            moved[position] = np.asarray(point[position] + distance * change)
        results = run_checked(graph, moved)
        return inner(weights, [results[i] for i in seeded])

    here = inner(weights, [outputs[i] for i in seeded])
    forward, backward = (loss_at(step) - here) / step, (here - loss_at(-step)) / step
    expected = (forward + backward) / 2
    magnitude = sum(np.abs(widened(outputs[i])).sum() for i in seeded)
    allowed = tolerance * (1 + abs(expected)) + 4 * precision * magnitude / step
    gap = forward - backward
    if not abs(gap) < 0.05 * (1 + abs(expected)):
        raise NotCheckable
    if abs(gap) > allowed:  # Curvature widens the gap in step with the distance. A kink does not.
        wider_gap = (loss_at(4 * step) - 2 * here + loss_at(-4 * step)) / (4 * step)
        if not 3.9 < wider_gap / gap < 4.1:
            raise NotCheckable

    general = vjp(graph, wrt=varied, seeded=seeded)
    arguments = [*point, *weights]
    constants = [a if is_static else None for a, is_static in zip(point, static, strict=False)]
    constants += [None] * (len(arguments) - len(constants))
    linked = link(general, FunctionLibrary())
    special = specialize(linked, list(map(spec_of, arguments)), constants, lower=True)
    for version in (linked, special):
        gradients = run_checked(version, arguments)[len(outputs) :]
        wanted = [spec_of(point[i]) for i in varied]
        assert list(map(spec_of, gradients)) == wanted, f"Misshapen gradients for {case}"
        actual = inner(gradients, direction)
        assert abs(actual - expected) <= allowed, f"{actual} is not {expected} for {case}"
    return general, arguments


def check_case(case, order):
    """Return the classes of the ops whose gradients this has checked."""
    graph, point = graph_and_point(case)
    varied, seeded = varied_positions(case), range(len(graph.outputs))
    static = [s and i not in varied for i, s in enumerate(case.static_mask())]
    if not all(map(can_differentiate, graph.body)) or is_constant(case):
        raise NotCheckable
    general, arguments = check_once(case, graph, point, varied, seeded, static)
    checked = [graph]
    if order == 2 and case.name not in FIRST_ORDER_ONLY:
        varied = [*varied, *range(len(point), len(arguments))]
        seeded = range(len(graph.outputs), len(general.outputs))
        try:
            check_once(case, general, arguments, varied, seeded, static)
            checked.append(general)
        except NotCheckable:
            pass
    return {type(node.op) for graph in checked for node in graph.walk()}


def can_differentiate(node):
    op = node.op
    gives_floats = not INEXACT.isdisjoint(op.output_dtypes)
    return (
        hasattr(op, "gradient") or hasattr(op, "expand") or not (op.differentiable and gives_floats)
    )


def is_constant(case):
    """Whether the op's gradient is zero by definition."""
    return isinstance(case.op_name, str) and not OPS[case.op_name].kind.differentiable


def candidates(label):
    cases = [case for _, case in cases_by_op()[label] if case.gradient and varied_positions(case)]
    return [case for case in cases if not is_constant(case)]


@functools.cache
def check_some(label):
    """A few cases in a seeded random order; the first of them to second order."""
    cases = candidates(label)
    kinds, count = set(), 0
    for index in np.random.default_rng(0).permutation(len(cases)):
        try:
            kinds |= check_case(cases[index], order=1 if count else 2)
        except NotCheckable:
            continue
        if (count := count + 1) == QUICK_CASES:
            break
    return kinds


LABELS = [label for label in cases_by_op() if candidates(label)]


@pytest.mark.parametrize("label", LABELS)
def test_some_cases(label):
    if not check_some(label):
        pytest.skip("no case here can be differentiated")


@pytest.mark.slow
@pytest.mark.parametrize("label", LABELS)
def test_every_case(label):
    checked = 0
    for case in candidates(label):
        try:
            checked += bool(check_case(case, order=2))
        except NotCheckable:
            continue
    if not checked:
        pytest.skip("no case here can be differentiated")


def test_every_gradient_is_checked():
    checked = {
        kind.gradient for label in LABELS for kind in check_some(label) if hasattr(kind, "gradient")
    }
    missing = [
        name
        for name, definition in OPS.items()
        if (kind := definition.kind).__module__.startswith("repertory.kernels.")
        and kind.__module__.rpartition(".")[2] not in TESTED_ELSEWHERE
        and name not in REFUSE_A_GRADIENT + SAMPLERS
        and hasattr(kind, "gradient")
        and kind.gradient not in checked
    ]
    assert not missing
