"""Remote calls, multi-device functions, and variables under concurrency."""

import anyio
import numpy as np
import pytest

import repertory as rp
from repertory import errors
from tests import functions, probes
from tests.loops import on_both_loops, until
from tests.probes import CPU, FLOAT, Gate

Options = rp.InstantiateOptions


def opened(*more, **options):
    return rp.open_runtime(cpus=3, library=probes.library(*more), **options)


def lists(results):
    return [result.tolist() for result in results]


@pytest.mark.parametrize("output_devices", [None, ["CPU:0", "CPU:1"]])
@on_both_loops
async def test_results_are_made_where_their_producers_are(output_devices):
    options = Options(input_devices=["CPU:0"], output_devices=output_devices)
    async with opened() as runtime:
        handle = await runtime.instantiate("TwoDeviceMult", FLOAT, options)
        for _ in range(5):
            assert lists(await runtime.run(handle, [1, 2, 3])) == [[2, 4, 6], [3, 6, 9]]
        assert handle.output_devices == tuple(CPU[:2]) and runtime.statistics().live_handles == 1
        with pytest.raises(errors.InvalidArgumentError, match="Expects 1 arguments"):
            await runtime.run(handle)
        await runtime.release(handle)
        assert not any(runtime._router.endpoint(name).items for name in CPU[:3])


@pytest.mark.parametrize("inputs", [CPU[:2], CPU[1::-1]])
@pytest.mark.parametrize("outputs", [CPU[:2], CPU[1::-1]])
async def test_inputs_and_outputs_in_either_order(inputs, outputs):
    options = Options(input_devices=inputs, output_devices=outputs)
    async with opened() as runtime:
        for name, expected in (
            ("TwoDeviceInputOutput", [[2, 4], [30, 60]]),
            ("EmptyBodySwap", [[10, 20], [1, 2]]),
        ):
            handle = await runtime.instantiate(name, FLOAT, options)
            assert lists(await runtime.run(handle, [1, 2], [10, 20])) == expected
            assert handle.output_devices == tuple(outputs)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("TwoDeviceMult", {"input_devices": []}, "input_devices must have the same length"),
        ("TwoDeviceMult", {"input_devices": CPU[:2]}, "input_devices must have the same length"),
        ("TwoDeviceMult", {"output_devices": CPU[:3]}, "output_devices must either be empty"),
        ("TwoDeviceMult", {"target": "GPU:11"}, "Cannot instantiate multi-device function"),
        ("FuncWithListInput", {"input_devices": CPU[:1]}, "that is a list of tensors"),
        ("FuncWithListOutput", {"input_devices": CPU[:1]}, "that is a list of tensors"),
        ("Missing", {"input_devices": CPU[:1]}, "Failed to find function"),
    ],
)
async def test_multi_device_errors(name, options, message):
    async with opened() as runtime:
        with pytest.raises(errors.InvalidArgumentError, match=message):
            await runtime.instantiate(name, {**FLOAT, "N": 1}, Options(**options))
        assert runtime.statistics().live_handles == 0


async def test_a_returned_resource_still_names_its_variable():
    handle_node = rp.node("v", "VarHandleOp", dtype=np.float32, shape=[2], shared_name="v")
    assign = rp.node("assign", "AssignVariableOp", "v:resource", "x", dtype=np.float32)
    make = rp.FunctionDef(
        "Make", "x: float -> v: resource", [handle_node, assign], {"v": "v:resource"}
    )
    async with opened(make) as runtime:
        resource = await runtime.run("Make", [10, 20], target=CPU[1])
        placed = Options(input_devices=CPU[:2], output_devices=CPU[1::-1])
        handle = await runtime.instantiate("ResourceOutput", options=placed)
        returned, doubled = await runtime.run(handle, [1, 2], resource)
        assert doubled.tolist() == [2, 4]
        value = await runtime.run("ReadResourceVariable", returned, target=CPU[1])
        assert value.tolist() == [10, 20]
        with pytest.raises(errors.FailedPreconditionError, match="not on this device"):
            await runtime.run("ReadResourceVariable", returned, target=CPU[0])
        with pytest.raises(errors.InvalidArgumentError, match="Cannot place"):
            await runtime.instantiate(
                "ResourceOutput", options=placed.replace(output_devices=CPU[:1] * 2)
            )


@on_both_loops
async def test_a_failing_component_stops_the_others():
    key = probes.new_tick_key()
    nodes = [
        rp.node("spin", "Endless", "x", device="/cpu:1"),
        rp.node("fail", "Broken", device="/cpu:2"),
        rp.node("sum", "AddV2", "spin:y", "fail:y", T=np.int64),
    ]
    async with opened(
        rp.FunctionDef("F", "x: int64 -> y: int64", nodes, {"y": "sum:z"})
    ) as runtime:
        with pytest.raises(errors.InternalError, match="cannot be constructed"):
            await runtime.run("F", key)
        await until(lambda: not runtime.statistics().calls_in_flight)


@on_both_loops
async def test_a_remote_call_goes_where_its_argument_says_and_is_released_with_its_caller():
    ask = rp.node(
        "call", "RemoteCall", "where", f=rp.FunctionRef("FindDevice"), Tin=[], Tout=[object]
    )
    async with opened(
        rp.FunctionDef("Ask", "where: string -> y: string", [ask], {"y": "call:output"})
    ) as runtime:
        handle = await runtime.instantiate("Ask", options=Options(target=CPU[2]))
        for where, expected in (("/cpu:0", 0), ("CPU:1", 1), ("", 2), (CPU[1], 1)):
            assert await runtime.run(handle, where) == CPU[expected].encode()
        assert runtime.statistics().live_handles == 4
        with pytest.raises(errors.InvalidArgumentError, match="unknown device"):
            await runtime.run(handle, "/cpu:9")
        await runtime.release(handle)
        await until(lambda: runtime.statistics().live_handles == 0)


async def test_remote_results_are_checked_against_the_node():
    wrong = rp.node(
        "call", "RemoteCall", "where", f=rp.FunctionRef("FindDevice"), Tin=[], Tout=[bool]
    )
    async with opened(
        rp.FunctionDef("Wrong", "where: string -> y: bool", [wrong], {"y": "call:output"})
    ) as runtime:
        with pytest.raises(errors.InvalidArgumentError, match=r"FindDevice returned \(string\)"):
            await runtime.run("Wrong", "/cpu:1")


@on_both_loops
async def test_independent_remote_calls_overlap():
    gates = Gate(), Gate()

    @rp.kernel(outputs=lambda which: which, pure=True)
    def wait(which):
        gates[int(which)].entered.set()
        assert gates[1 - int(which)].entered.wait(30)
        return which

    @rp.function
    def both(first, second):
        doubled = rp.remote_call("/cpu:1", wait, first) * 2
        return doubled + rp.remote_call("/cpu:2", wait, second)

    async with opened() as runtime:
        assert await runtime.run(both, np.int64(0), np.int64(1)) == 1


@on_both_loops
async def test_thousands_of_calls_from_a_to_b_to_a_finish_with_few_permits():
    @rp.function
    def on_b(x):
        return rp.remote_call("/cpu:0", lambda y: y + 1, x) * 2

    @rp.function
    def on_a(x):
        return rp.remote_call("/cpu:1", on_b, x) + 3

    results = {}
    async with opened(max_calls=8) as runtime, anyio.create_task_group() as group:

        async def call(number):
            results[number] = int(await runtime.run(on_a, np.array(number)))

        for number in range(2000):
            group.start_soon(call, number)
    assert results == {number: 2 * number + 5 for number in range(2000)}


async def test_endless_remote_recursion_is_refused_and_frees_its_handles():
    ref = rp.FunctionRef("Bounce")
    nodes = [
        functions.const("here", b"", object),
        rp.node(
            "call", "RemoteCall", "here:output", "x", f=ref, Tin=[np.float32], Tout=[np.float32]
        ),
    ]
    async with opened(
        rp.FunctionDef("Bounce", "x: float -> y: float", nodes, {"y": "call:output"})
    ) as runtime:
        handle = await runtime.instantiate("Bounce")
        with pytest.raises(errors.ResourceExhaustedError, match="nested more than 1000"):
            await runtime.run(handle, 1)
        await runtime.release(handle)
        await until(lambda: runtime.statistics()[:2] == (0, 0))


@on_both_loops
async def test_concurrent_writers_lose_nothing_and_readers_see_whole_commits():
    first, second = rp.Variable(np.int64(0)), rp.Variable(np.int64(0))

    @rp.function
    def step(trips):
        count = first.read()
        first.assign(count + 1)
        spun = rp.while_loop(lambda i: i < trips, lambda i: i + 1, np.int64(0))
        second.assign(count + 1 + spun - trips)

    async with opened() as runtime:
        async with anyio.create_task_group() as group:
            for number in range(200):
                group.start_soon(runtime.run, step, np.int64(0 if number % 10 else 1500))
            while (seen := await runtime.read([first, second]))[0] < 200:
                assert seen[0] == seen[1]
        assert await runtime.read([first, second]) == [200, 200]


@on_both_loops
async def test_a_cancelled_or_failed_step_changes_no_variable():
    weights, gate = rp.Variable(np.zeros(2)), Gate()

    @rp.kernel(outputs=lambda fail: fail)
    def hold(fail):
        gate.entered.set()
        assert gate.opened.wait(30) and not fail
        return fail

    @rp.function
    def step(fail):
        weights.assign_add(np.ones(2))
        return hold(fail)

    async with opened() as runtime:
        running = await runtime.start(step, np.False_)
        await until(gate.entered.is_set)
        waiting = await runtime.start(step, np.False_)
        waiting.cancel()
        running.cancel()
        gate.opened.set()
        with pytest.raises(errors.Error):
            await runtime.run(step, np.True_)
        assert not (await runtime.read(weights)).any()
        await runtime.run(step, np.False_)
        assert (await runtime.read(weights)).tolist() == [1, 1]


async def test_a_variable_has_one_home_and_outlives_the_runtime():
    total = rp.Variable(0.0)

    @rp.function
    def add(x):
        total.assign_add(x)
        return total.read()

    async with opened() as runtime, opened() as other:
        assert await runtime.run(add, 1.0, target=CPU[2]) == 1
        assert await runtime.run(add, 1.0) == 2
        assert await runtime.run(add, 1.0, target=runtime.pool()) == 3
        assert await runtime.clone().run(add, 1.0) == 4
        with pytest.raises(errors.FailedPreconditionError, match=r"lives on .*CPU:2"):
            await runtime.run(add, 1.0, target=CPU[0])
        with pytest.raises(errors.FailedPreconditionError, match="another runtime"):
            await other.run(add, 1.0)
        await runtime.assign(total, 10.0)
    async with opened() as runtime:
        assert await runtime.run(add, 1.0, target=CPU[1]) == 11


async def test_a_callee_that_calls_back_sees_what_was_written_before():
    value = rp.Variable(0.0, device="/cpu:0")

    @rp.function
    def on_b(x):
        def bump(y):
            value.assign_add(y)
            return value.read()

        return rp.remote_call("/cpu:0", bump, x)

    @rp.function
    def on_a(x):
        value.assign(x)
        return rp.remote_call("/cpu:1", on_b, x), value.read()

    async with opened() as runtime:
        assert await runtime.run(on_a, np.float64(4)) == (8, 8)
