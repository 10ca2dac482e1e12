import numpy as np
import pytest

from repertory.errors import InvalidArgumentError
from repertory.executors.interpreter import interpret
from repertory.graph.function_def import FunctionDef, node
from repertory.graph.instantiate import add_graph, instantiate
from repertory.graph.linking import link
from repertory.graph.partition import partition
from repertory.graph.running import BuildContext, Recv, RunContext, Send
from repertory.graph.tensors import TensorSpec
from repertory.graph.value import ops
from tests import functions
from tests.functions import const
from tests.graph.helpers import F32, X, ancestors, build, kinds, ref
from tests.graph.random_graphs import Program, plainly

CPU = [f"/job:localhost/replica:0/task:0/device:CPU:{i}" for i in range(3)]
WORKERS = [f"/job:worker/replica:0/task:{i}/device:CPU:0" for i in range(2)]
MULT = ref("TwoDeviceMult", T=F32)


def cut(function, *more, library=None, target=CPU[0], **options):
    library = library or functions.library(*more)
    return partition(library, function, target=target, devices=CPU + WORKERS, **options)


def graphs(parts):
    return {c.device: instantiate(parts.library, c.ref) for c in parts.components}


def run_components(parts, *args):
    """Take turns, each component running until it has to wait. A deadlock fails the test."""
    results, in_transit, waiting = {}, {}, []
    for component, graph in zip(parts.components, graphs(parts).values(), strict=True):
        assert not parts.library.spans_devices(component.ref)
        program = interpret(
            link(graph, parts.library), BuildContext(component.device, {}, None, {})
        )
        steps = program.steps(RunContext(), *(args[i] for i in component.argument_positions))
        waiting.append((component, steps, None))
    while waiting:
        ready = [turn for turn in waiting if turn[2] is None or turn[2] in in_transit]
        assert ready, "deadlock"
        component, steps, key = ready[0]
        waiting.remove(ready[0])
        try:
            effect = steps.send(in_transit.pop(key, None))
        except StopIteration as stop:
            results.update(zip(component.result_positions, stop.value, strict=True))
            continue
        assert effect.key.split(";")[isinstance(effect, Recv)] == component.device
        if isinstance(effect, Send):
            in_transit[effect.key] = effect.tensor
        waiting.append((component, steps, effect.key if isinstance(effect, Recv) else None))
    assert not in_transit
    return [results[position].tolist() for position in range(len(results))]


@pytest.mark.parametrize("output_devices", [None, [], ["CPU:0", "CPU:1"], ["/cpu:2", "/cpu:0"]])
def test_two_device_mult(output_devices):
    parts = cut(MULT, input_devices=["CPU:0"], output_devices=output_devices)
    assert run_components(parts, X) == [list(2 * X), list(3 * X)]
    assert parts.output_devices == tuple(CPU[int(d[-1])] for d in output_devices or "01")
    for component in parts.components:
        assert all(parts.output_devices[i] == component.device for i in component.result_positions)


@pytest.mark.parametrize("inputs", [None, CPU[:2], CPU[1::-1]])
@pytest.mark.parametrize("outputs", [None, CPU[:2], CPU[1::-1]])
def test_inputs_and_outputs_on_either_device(inputs, outputs):
    options = {"input_devices": inputs, "output_devices": outputs}
    parts = cut(ref("TwoDeviceInputOutput", T=F32), **options)
    assert run_components(parts, X, 10 * X) == [list(2 * X), list(30 * X)]
    assert run_components(cut(ref("EmptyBodySwap", T=F32), **options), X, -X) == [list(-X), list(X)]


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (MULT, {"input_devices": []}, "input_devices must have the same length"),
        (MULT, {"input_devices": CPU[:2]}, "input_devices must have the same length"),
        (MULT, {"output_devices": CPU}, "output_devices must either be empty or have the same"),
        (MULT, {"target": CPU[0].replace("CPU:0", "GPU:11")}, "Cannot instantiate multi-device"),
        (MULT, {"input_devices": ["/gpu:0"]}, "Unable to find any devices for spec"),
        (MULT, {"input_devices": ["/job:worker"]}, "must match exactly one device"),
        (MULT, {"input_devices": ["nonsense"]}, "Could not parse"),
        (ref("FuncWithListInput", N=1, T=F32), {"input_devices": CPU[:1]}, "is a list of tensors"),
        (ref("FuncWithListOutput", N=1, T=F32), {"input_devices": CPU[:1]}, "is a list of tensors"),
        (ref("Foo"), {}, "Failed to find function"),
        (
            ref("ResourceOutput"),
            {"input_devices": CPU[:2], "output_devices": [CPU[0], CPU[0]]},
            "Cannot place",
        ),
    ],
)
def test_errors(function, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        cut(function, **options)


def test_the_producer_of_a_result_must_name_one_device():
    def placed(second, **options):
        library = functions.library()
        library.replace(functions.two_device_mult(second=second))
        return cut(MULT, library=library, target=CPU[2], **options)

    with pytest.raises(InvalidArgumentError, match="must match exactly one device"):
        placed("/device:CPU:*")
    with pytest.raises(InvalidArgumentError, match=r"(?s)Unable to find any devices.*'y_second'"):
        placed("/device:GPU:*")
    assert placed("/device:CPU:*", output_devices=CPU[:2]).output_devices == tuple(CPU[:2])
    assert placed("/job:worker/task:1").output_devices == (CPU[0], WORKERS[1])
    assert placed("/job:localhost").output_devices == (CPU[0], CPU[2])


def test_arguments_and_constants_do_not_travel_and_shapes_do():
    def function(x):
        two = x.builder.constant(2.0, F32)
        y = x * two
        x.builder.device = "/cpu:1"
        return y + x * two

    library = functions.library()
    parts = cut(add_graph(library, build(function, TensorSpec(F32, (4,)))), library=library)
    first, second = graphs(parts).values()
    assert kinds(first) == {"Const": 1, "Mul": 1, "_Send": 1}
    assert [n.kind for n in second.body] == ["Const", "Mul", "_Recv", "AddV2"]
    assert second.output_specs == (TensorSpec(F32, (4,)),)


def test_what_another_device_waits_for_comes_first():
    nodes = [
        node("own_work", "Sin", "x", T=F32),
        node("for_other", "Cos", "x", T=F32),
        node("other", "Exp", "for_other:y", T=F32, device="/cpu:1"),
        node("y", "Add", "other:y", "own_work:y", T=F32),
    ]
    parts = cut(ref("F"), FunctionDef("F", "x: float -> y: float", nodes, {"y": "y:z"}))
    assert [n.kind for n in graphs(parts)[CPU[0]].body] == ["Cos", "_Send", "Sin", "_Recv", "Add"]


def variables_function(*nodes):
    handles = [
        node(name, "VarHandleOp", dtype=F32, shared_name=key, device=device)
        for name, key, device in [
            ("a", "$a#0", "/cpu:1"),
            ("b", "$b#1", "/cpu:2"),
            ("c", "$a#0", ""),
        ]
    ]
    return FunctionDef("F", "x: float -> y: float", [*handles, *nodes], {"y": "y:value"})


def test_resource_ops_go_to_their_resource_and_control_edges_cross():
    function = variables_function(
        node("write", "AssignVariableOp", "b:resource", "x", dtype=F32, device="/cpu:0"),
        node("y", "ReadVariableOp", "c:resource", "^write", dtype=F32),
        node("again", "ReadVariableOp", "a:resource", dtype=F32),
    )
    by_device = graphs(cut(ref("F"), function))
    writer, reader = by_device[CPU[2]], by_device[CPU[1]]
    assert by_device.keys() == {CPU[1], CPU[2]}
    assert "write" in ancestors(writer, "write/send")
    assert "write/recv" in ancestors(reader, "y")


def test_a_call_may_take_resources_from_two_devices_but_an_op_may_not():
    reads = [node(n, "ReadVariableOp", f"{n}_handle", dtype=F32) for n in "pq"]
    callee = FunctionDef(
        "Both",
        "p_handle: resource, q_handle: resource -> value: float",
        [*reads, node("sum", "Add", "p:value", "q:value", T=F32)],
        {"value": "sum:z"},
    )
    function = variables_function(node("y", "Both", "a:resource", "b:resource"))
    assert graphs(cut(ref("F"), function, callee)).keys() == set(CPU)
    function = variables_function(
        node("both", "IdentityN", "a:resource", "b:resource", T=["resource"] * 2),
        node("y", "ReadVariableOp", "both:output:0", dtype=F32),
    )
    with pytest.raises(InvalidArgumentError, match="Cannot place"):
        cut(ref("F"), function)


def test_a_returned_resource_stays_where_it_is():
    parts = cut(ref("ResourceOutput"), input_devices=CPU[:2])
    assert parts.output_devices == (CPU[1], CPU[0])


def test_a_function_with_nothing_to_do_still_has_a_component():
    parts = cut(ref("F"), FunctionDef("F", "x: float ->", [const("unused", 1, device="/cpu:1")]))
    assert [component.device for component in parts.components] == CPU[:1]


def test_a_gradient_runs_where_its_forward_node_does():
    def function(x):
        x.builder.device = "/cpu:1"
        return ops.Sin(x)

    library = functions.library()
    gradient = ref("SymbolicGradient", f=add_graph(library, build(function, F32)))
    assert library.spans_devices(gradient)
    parts = cut(gradient, library=library)
    assert parts.output_devices == (CPU[1],)
    assert run_components(parts, X, X) == [list(X * np.cos(X))]


@pytest.mark.parametrize("seed", range(25))
def test_random_placements_never_deadlock(seed):
    program = Program(seed, depth=1, devices=["", "/cpu:1", "CPU:2"], opaque_calls=False)
    pinned = {"input_devices": CPU, "output_devices": CPU[::-1]} if seed % 2 else {}
    found = run_components(cut(program.ref, library=program.library, **pinned), *program.args)
    wanted = plainly(program.graph, program.args, program.library, {})
    for mine, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=1e-12)
