"""Every case against TensorFlow's recorded answer, with shapes unknown, known and folded."""

import contextlib
import pathlib

import pytest

from repertory import errors
from repertory.graph.op import OPS, Op
from tests.ops.answers import answer_for, check
from tests.ops.case import assert_close, build, build_specialized, cases_by_op
from tests.ops.running import awkward, run_checked

MODEL_OPS = pathlib.Path(__file__).parents[3] / "shared" / "models" / "ops.txt"
REWRITTEN_AT_LOAD = {"Assign", "AssignAdd", "VariableV2"}
TESTED_IN_MODELS = ("stablehlo", "subwords", "text_splitting")
TESTED_WITH_FUNCTIONS = ("calls", "control_flow", "structure")
WITHOUT_A_RESULT_TO_COMPARE = {"PrintV2", "Timestamp", "Variable", "VariableV2"}


def with_unknown_shapes(case):
    return run_checked(*build(case), awkward)


def specialized(case):
    return run_checked(*build_specialized(case))


def with_constant_operands(case):
    constant = [position > 0 or static for position, static in enumerate(case.static_mask())]
    return run_checked(*build_specialized(case, constant))


def check_shape_rule(case, results):
    graph, _ = build(case, known=True, constant=case.static_mask())
    for spec, result in zip(graph.output_specs, results, strict=True):
        assert spec.admits(result.shape), f"{case} gave {result.shape}, but {spec} was inferred"
    if isinstance(case.op_name, str) and hasattr(kind := OPS[case.op_name].kind, "infer"):
        is_known = all(spec.is_static for spec in graph.output_specs)
        assert is_known or kind.data_dependent, f"The shape rule fails for {case}"


@pytest.mark.parametrize("label", cases_by_op())
def test_op(label):
    for index, case in cases_by_op()[label]:
        answer = answer_for(label, index, case)
        results = check(case, answer, with_unknown_shapes)
        ways = (
            [specialized] if all(case.static_mask()[1:]) else [specialized, with_constant_operands]
        )
        for way in ways:
            again = check(case, answer, way)
            if results is not None:
                assert_close(case, again, results)
        if results is not None:
            check_shape_rule(case, results)


@pytest.mark.skipif(not MODEL_OPS.exists(), reason="the shared models are not here")
def test_every_op_of_the_shared_models_is_registered():
    missing = set(MODEL_OPS.read_text().split()) - REWRITTEN_AT_LOAD - set(OPS)
    assert not missing, sorted(missing)


def test_no_op_hides_what_the_base_class_computes():
    """A field named `identity`, say, would make the optimiser merge different nodes."""
    computed = {name for name, value in vars(Op).items() if hasattr(value, "attrname")}
    computed |= {"attrs", "definition", "functions", "group", "flatten", "unflatten"}
    for name, definition in OPS.items():
        own = {field for base in definition.kind.__mro__[:-2] for field in vars(base)}
        assert not computed & (own | {attr.name for attr in definition.signature.attrs}), name


def test_every_op_has_a_case():
    used = set()
    for cases in cases_by_op().values():
        for _, case in cases:
            if isinstance(case.op_name, str):
                used.add(case.op_name)
                break
            with contextlib.suppress(errors.Error):
                used |= {node.kind for node in build(case)[0].walk()}
    tested_elsewhere = TESTED_WITH_FUNCTIONS + TESTED_IN_MODELS
    lacking = [
        name
        for name, definition in OPS.items()
        if name not in used | WITHOUT_A_RESULT_TO_COMPARE
        and (name[0] != "_" or name.startswith("_Fused"))
        and definition.kind.__module__.startswith("repertory.")
        and definition.kind.__module__.rpartition(".")[2] not in tested_elsewhere
    ]
    assert not lacking
