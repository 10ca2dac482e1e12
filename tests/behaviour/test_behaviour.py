"""What holds on every kind of device, under both event loops."""

import anyio
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import repertory as rp
from repertory import errors
from repertory.graph.tensors import BOOL, NUMERIC, as_tensor
from tests import functions, probes
from tests.behaviour.devices import LOCAL, on_every_device
from tests.loops import until
from tests.models.cases import FIXTURES, Case
from tests.probes import FLOAT, X
from tests.workers import kernels
from tests.workers.kernels import Gate

LARGE = np.arange(3 << 19, dtype=np.float32)


# Handles and options.


@on_every_device
async def test_handles_are_shared_counted_and_released(bench):
    runtime = bench.runtime
    handle = await bench.instantiate("XTimes16", FLOAT)
    assert handle == await bench.instantiate("XTimes16", FLOAT) and handle.device == bench.device
    assert handle != await bench.instantiate("XTimes16", FLOAT, target=bench.other)
    await bench.release(handle)
    call = await runtime.start(handle, LARGE)
    await bench.release(handle)
    assert_array_equal(await call, 16 * LARGE)
    with pytest.raises(errors.NotFoundError, match=r"Handle: \d+ not found"):
        await runtime.run(handle, X)


@on_every_device
async def test_a_function_runs_on_its_target(bench):
    for device in (bench.device, bench.other):
        handle = await bench.instantiate("FindDevice", target=device)
        assert (await bench.runtime.run(handle)).item() == device.encode()


@on_every_device
async def test_state_lasts_as_long_as_its_handle(bench):
    run = bench.runtime.run
    first, second = [await bench.instantiate("Count", state_handle=name) for name in "ab"]
    assert [await run(handle) for handle in (first, first, second, first)] == [0, 1, 0, 2]
    await bench.release(first)
    assert await run(await bench.instantiate("Count", state_handle="a")) == 0
    assert [await bench.run(name) for name in ("CallsCount", "AlsoCallsCount")] == [0, 1]


@on_every_device
async def test_overlays_are_live_but_handles_keep_their_bodies(bench):
    run, known = bench.runtime.run, rp.testing.library()
    overlay = rp.FunctionLibrary([known["XTimesFour"]])
    for name in ("XTimesTwo", "XTimesFour"):  # The runtime's own library is not consulted.
        with pytest.raises(errors.NotFoundError, match="XTimesTwo"):
            await bench.instantiate(name, FLOAT, overlay=overlay)
    overlay.add(known["XTimesTwo"])
    four = await bench.instantiate("XTimesFour", FLOAT, overlay=overlay)
    assert_array_equal(await run(four, X), 4 * X)
    overlay.replace(known["XTimesTwo"].replace(name="XTimesFour"))
    assert_array_equal(await run(four, X), 4 * X)
    two = await bench.instantiate("XTimesFour", FLOAT, overlay=overlay, state_handle="new")
    assert_array_equal(await run(two, X), 2 * X)


@on_every_device
async def test_a_callee_can_be_mended_until_the_first_good_run(bench):
    overlay = rp.testing.library()
    good = overlay["XTimesTwo"]
    overlay.replace(functions.BAD_X_TIMES_TWO)
    handle = await bench.instantiate("XTimes16", FLOAT, overlay=overlay)
    with pytest.raises(errors.NotFoundError, match="type attr not found"):
        await bench.runtime.run(handle, X)
    overlay.replace(good)
    assert_array_equal(await bench.runtime.run(handle, X), 16 * X)


@on_every_device
async def test_options_and_metadata_reach_the_kernels(bench):
    assert (await bench.run("Metadata")).item() == b"name=bench"
    assert not await bench.run("CallsInlineOption")
    with rp.run_options(run_all_kernels_inline=True):
        assert await bench.run("CallsInlineOption")
    handle = await bench.instantiate("XTimesTwo", FLOAT, executor_type="SINGLE_THREADED_EXECUTOR")
    with (
        rp.run_options(check_numerics=True),
        pytest.raises(errors.InvalidArgumentError, match="NaN"),
    ):
        await bench.runtime.run(handle, X * np.nan)


@on_every_device
async def test_a_profile_has_the_nodes_of_a_call_within_its_span(bench):
    handle = await bench.instantiate("XTimesTwo", FLOAT)
    with bench.runtime.profile() as profile, rp.run_options(compile_first=False):
        await bench.runtime.run(handle, X)
    (call,) = [event for event in profile.events if event.category == "call"]
    (product,) = [event for event in profile.events if event.op == "Mul"]
    assert product.device == bench.device
    assert call.start < product.start < call.start + call.duration


# Errors.


@on_every_device
async def test_errors_are_those_of_the_default_device(bench):
    async def failure(target, name, attrs, args, options):
        with pytest.raises(errors.Error) as caught:
            handle = await bench.instantiate(name, attrs, target=target, **options)
            await bench.runtime.run(handle, *args)
        # Other tests register executors, in this process only.
        return type(caught.value), str(caught.value).partition("Registered factories")[0]

    for case in [
        ("Foo", {}, [], {}),
        ("XTimesTwo", {}, [X], {}),
        ("XTimesTwo", {"T": 3}, [X], {}),
        ("XTimesTwo", FLOAT, [X, X], {}),
        ("XTimesTwo", FLOAT, [X.astype(np.int32)], {}),
        ("XTimesTwo", FLOAT, [X], {"executor_type": "UNKNOWN"}),
        ("WXPlusB", FLOAT, [X[None], X[None], X], {}),
        ("Broken", {}, [], {}),
        ("Broken", {}, [], {"create_kernels_eagerly": True}),
    ]:
        assert await failure(bench.device, *case) == await failure(LOCAL[0], *case)


@on_every_device
async def test_a_hot_function_still_reports_its_errors(bench):
    divide = rp.node("d", "FloorDiv", "x", "x", T=np.int64)
    handle = await bench.instantiate(
        rp.FunctionDef("F", "x: int64 -> y: int64", [divide], {"y": "d:z"})
    )
    with rp.run_options(compile_first=True):
        await bench.runtime.run(handle, 3)
    for _ in range(20):
        assert await bench.runtime.run(handle, 3) == 1
    with pytest.raises(errors.InvalidArgumentError, match="zero"):
        await bench.runtime.run(handle, 0)


# Tensors.


@on_every_device
async def test_results_are_exact_writable_and_alias_nothing(bench):
    samples = [np.arange(6).reshape(2, 3).astype(dtype).T for dtype in NUMERIC | {BOOL}]
    samples += [np.array(1.5), np.zeros((0, 2)), LARGE[:30_000], LARGE, LARGE[::-2]]
    samples += [as_tensor([b"a\0", b""]), as_tensor([b"text"] * 20_000)]
    twice = rp.FunctionDef("Twice", "x: T -> a: T, b: T", ret={"a": "x", "b": "x"})
    held = []
    for x in samples:
        a, b = await bench.runtime.run(await bench.instantiate(twice, {"T": x.dtype}), x)
        assert type(a) is np.ndarray and a.flags.writeable and b.flags.writeable
        assert not np.may_share_memory(a, b) and not np.may_share_memory(a, x)
        a[...] = b"" if x.dtype == object else 0
        held.append(b)
    for b, x in zip(held, samples, strict=True):
        assert b.dtype == x.dtype and np.array_equal(b, x)


@on_every_device
async def test_concurrent_calls_of_all_sizes_get_their_own_results(bench):
    handle = await bench.instantiate("XTimesTwo", FLOAT)

    async def call(number):
        x = np.full(300_000 if number % 40 == 0 else 20_000 if number % 9 == 0 else 4, number, "f4")
        assert np.array_equal(await bench.runtime.run(handle, x), 2 * x)

    async with anyio.create_task_group() as tasks:
        for number in range(300):
            tasks.start_soon(call, number)


@on_every_device
async def test_traced_functions_constants_control_flow_and_gradients(bench):
    rng = np.random.default_rng(0)
    weights, x = rng.normal(size=(200, 100)), rng.normal(size=(3, 200)) / 20
    constant = rp.constant(weights)

    def loss(x):
        return np.tanh(x @ constant).sum()

    @rp.function
    def collatz(n):
        def step(state):
            n, count = state
            return rp.cond(n % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, n), count + 1

        return {"steps": rp.while_loop(lambda state: state[0] != 1, step, (n, np.int64(0)))[1]}

    value, gradient = await bench.run(rp.value_and_grad(loss), x)
    assert_allclose(value, np.tanh(x @ weights).sum())
    assert_allclose(gradient, (1 - np.tanh(x @ weights) ** 2) @ weights.T, atol=1e-9)
    assert await bench.run(collatz, np.int64(27)) == {"steps": 111}
    symbolic = await bench.instantiate(
        "SymbolicGradient", {"f": rp.FunctionRef("XTimesFour", FLOAT)}
    )
    assert_array_equal(await bench.runtime.run(symbolic, X, X), 4 * X)


# Variables.


@on_every_device
async def test_a_variable_has_one_copy_and_loses_no_update(bench):
    runtime, total = bench.runtime, rp.Variable(np.zeros(4, np.float32))

    @rp.function
    def add(x):
        total.assign_add(x)
        return total.read()

    calls = [await bench.start(add, X) for _ in range(50)]
    assert [(await call)[0] for call in calls] == list(range(1, 51))
    await runtime.assign(total, -X)
    assert not (await bench.run(add, X)).any()
    with pytest.raises(errors.FailedPreconditionError, match="one copy"):
        await runtime.run(add, X, target=bench.other)
    assert not (await runtime.read({"total": total}))["total"].any()


@on_every_device
async def test_a_small_write_does_not_pass_a_large_one(bench):
    last = rp.Variable(np.float32(0))

    @rp.function
    def store(x):
        last.assign(x[-1])

    for x in (LARGE, X):
        await bench.run(store, x)
    for call in [await bench.start(store, x) for x in (LARGE, X)]:
        await call
    assert await bench.runtime.read(last) == X[-1]


@on_every_device
async def test_a_step_that_is_cancelled_or_fails_changes_nothing(bench):
    count = rp.Variable(np.int64(0))

    @rp.function
    def step(table, index):
        count.assign_add(np.int64(1))
        return table[index]

    await bench.run(step, X, np.int64(0))
    with pytest.raises(errors.InvalidArgumentError):
        await bench.run(step, X, np.int64(9))
    succeeded = 1
    for number in range(60):  # The cancel lands before, during or after the run.
        call = await bench.start(step, X, np.int64(0))
        for _ in range(number % 20):
            await anyio.lowlevel.checkpoint()
        call.cancel()
        succeeded += not call.cancelled()
    await bench.quiet()
    assert await bench.runtime.read(count) == succeeded


# Several devices.


@on_every_device
async def test_remote_calls_go_any_way_between_devices(bench):
    for target in (bench.other, bench.device, LOCAL[0]):
        for x in (X, LARGE):
            assert np.array_equal(await bench.run("RemoteTimesFour", as_tensor(target), x), 4 * x)
    with pytest.raises(errors.InvalidArgumentError, match="Could not parse"):
        await bench.run("RemoteTimesFour", as_tensor("nowhere"), X)


@on_every_device
async def test_a_callee_may_call_back_and_its_writes_are_seen(bench):
    total = rp.Variable(np.zeros(4, np.float32), device=bench.device)
    device, other = bench.device, bench.other

    def add(x):
        total.assign_add(x)
        return x

    @rp.function
    def there_and_back(x):
        total.assign_add(x)
        y = rp.remote_call(other, lambda x: rp.remote_call(device, add, 2 * x), x)
        z = rp.remote_call(device, add, y)
        return total.read() + 0 * z

    assert_array_equal(await bench.run(there_and_back, X), 5 * X)


@on_every_device
async def test_multi_device_functions(bench):
    for second in (bench.other, LOCAL[0]):
        function = functions.two_device_mult(bench.device, second)
        handle = await bench.instantiate(function, FLOAT, input_devices=[bench.device])
        assert handle.output_devices == (bench.device, second)
        for x in (X, LARGE):
            doubled, tripled = await bench.runtime.run(handle, x)
            assert np.array_equal(doubled, 2 * x) and np.array_equal(tripled, 3 * x)


@on_every_device
async def test_a_failed_component_ends_the_others(bench):
    other = bench.other

    @rp.function
    def lookup(table, index):
        with rp.device(other):
            found = table[index]
        return found + 1

    assert await bench.run(lookup, X, np.int64(1)) == 3
    with pytest.raises(errors.InvalidArgumentError):
        await bench.run(lookup, X, np.int64(9))


@on_every_device
async def test_a_pool_passes_over_a_busy_device_and_map_keeps_the_order(bench, tmp_path):
    runtime, gate = bench.runtime, Gate(tmp_path)
    pool = runtime.pool(bench.device.partition("/replica")[0])
    held = await bench.start(kernels.hold, gate.path)
    await gate.reach("entered")
    find, double = rp.function(lambda: np.int64(0)), rp.function(lambda x: 2 * x)
    before = runtime.statistics().devices[bench.device].completed
    for _ in range(12):
        await runtime.run(find, target=pool)
    assert runtime.statistics().devices[bench.device].completed == before
    gate.open()
    await held
    items = [np.full(100_000 if number % 7 == 0 else 3, number) for number in range(40)]
    for result, item in zip(await runtime.map(double, items, target=pool), items, strict=True):
        assert np.array_equal(result, 2 * item)
    assert runtime.statistics().devices[bench.device].completed > before + 1
    with pytest.raises(errors.InvalidArgumentError):
        await runtime.map(rp.function(lambda x, i: x[i]), [X] * 3, np.array([0, 9, 1]), target=pool)


# Loaded models.


@pytest.mark.parametrize("name", ["dense", "frozen", "tf1_text", "tf2_state"])
@on_every_device
async def test_loaded_models_give_the_recorded_answers(bench, name):
    await Case(FIXTURES / name).run(bench.runtime, bench.device, rounds=2)


# Kernels.


@on_every_device
async def test_kernels_take_and_give_structures_and_report_errors(bench):
    result = await bench.run(kernels.describe, X[::-1], scale=2.0)
    assert result["size"] == 4 and np.array_equal(result["sorted"], 2 * X)
    with pytest.raises(errors.InvalidArgumentError, match="ZeroDivisionError") as caught:
        await bench.run(kernels.divide_by_zero)
    assert "division by zero" in str(caught.value.__cause__)
    for x in (X.copy(), LARGE.copy()):
        with pytest.raises(errors.InvalidArgumentError, match="read-only"):
            await bench.run(kernels.scribble, x)
        assert x[1:].all()


@on_every_device
async def test_prefetching_keeps_the_order(bench):
    handle = await bench.instantiate("XTimesTwo", FLOAT)
    arguments = ((X + number,) for number in range(9))
    async with bench.runtime.prefetch(handle, arguments, buffer_size=3) as results:
        assert [result[0] async for result in results] == [2 * (1 + n) for n in range(9)]


# Cancellation.


@pytest.mark.parametrize("how", ["call", "manager", "scope"])
@on_every_device
async def test_cancelling_stops_a_kernel(bench, tmp_path, how):
    gate, manager, notified = Gate(tmp_path), rp.CancellationManager(), []
    if how == "scope":
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(bench.run, kernels.hold, gate.path)
            await gate.reach("entered")
            tasks.cancel_scope.cancel()
    else:
        options = {"cancellation_manager": manager, "done": notified.append}
        call = await bench.start(kernels.hold, gate.path, **options)
        await gate.reach("entered")
        call.cancel() if how == "call" else manager.start_cancel()
        with pytest.raises(errors.CancelledError):
            await call
        assert notified == [call]
    await bench.quiet()
    assert gate.has("left")


@on_every_device
async def test_cancelling_reaches_a_loop_behind_a_remote_call(bench):
    call = await bench.start("RemoteEndless", as_tensor(bench.other), probes.new_tick_key())
    await until(lambda: bench.runtime.statistics().devices[bench.other].calls)
    short = await bench.instantiate("XTimesTwo", FLOAT, target=bench.other)
    assert_array_equal(await bench.runtime.run(short, X), 2 * X)
    call.cancel()
    await bench.quiet()


@on_every_device
async def test_a_call_that_has_been_quick_can_still_be_cancelled_or_outlive_its_handle(bench):
    runtime, total = bench.runtime, rp.Variable(np.int64(0))

    @rp.function
    def count_to(n):
        total.assign_add(np.int64(1))
        return rp.while_loop(lambda i: i != n, lambda i: (i + 1) % 100_000, np.int64(0))

    handle = await bench.instantiate(count_to)
    for _ in range(20):
        assert await runtime.run(handle, np.int64(2)) == 2
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(runtime.run, handle, np.int64(-1))
        await until(lambda: runtime.statistics().devices[bench.device].calls == 1)
        assert runtime.statistics().calls_in_flight == 1
        await bench.release(handle)
        tasks.cancel_scope.cancel()
    await bench.quiet()
    assert await runtime.read(total) == 20


@on_every_device
async def test_a_large_call_can_be_cancelled_at_any_stage(bench):
    handle = await bench.instantiate("XTimesTwo", FLOAT)
    for pauses in (0, 1, 2, 4, 8, 16, 32):
        call = await bench.runtime.start(handle, LARGE)
        for _ in range(pauses):
            await anyio.lowlevel.checkpoint()
        call.cancel()
    assert np.array_equal(await bench.runtime.run(handle, LARGE), 2 * LARGE)
