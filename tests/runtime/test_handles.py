"""Instantiating, running and releasing library functions."""

import anyio
import numpy as np
import pytest

import repertory as rp
from repertory import errors
from repertory.executors.interpreter import interpret
from tests import functions, probes
from tests.loops import on_both_loops, until_collected
from tests.probes import CPU, FLOAT, X

Options = rp.InstantiateOptions


def opened(**options):
    return rp.open_runtime(**{"cpus": 3, "library": probes.library(), **options})


async def once(runtime, name, *args, attrs=FLOAT, **options):
    """Instantiate, run and release; after that the handle has to be gone."""
    handle = await runtime.instantiate(name, attrs, Options(**options))
    try:
        return await runtime.run(handle, *args)
    finally:
        await runtime.release(handle)
        with pytest.raises(errors.NotFoundError, match=f"Handle: {handle.id} not found"):
            await runtime.run(handle, *args)


def dummy_factory(graph, context):
    raise errors.InternalError("This is a dummy.")


def counting_factory(graph, context):
    built.append(graph.name)
    return interpret(graph, context)


built = []
rp.register_executor("DUMMY", dummy_factory)
rp.register_executor("COUNTING", counting_factory)
rp.register_executor("ECHO", lambda graph, context: lambda *args: args)


@on_both_loops
async def test_the_testing_functions():
    async with opened() as runtime:
        for name, factor in (("XTimesTwo", 2), ("XTimesFour", 4), ("XTimes16", 16)):
            for dtype in (np.float32, np.float64, np.int32, np.int64):
                y = await once(runtime, name, X.astype(dtype), attrs={"T": dtype})
                np.testing.assert_array_equal(y, (X * factor).astype(dtype), strict=True)
        y = await once(runtime, "WXPlusB", [[1, 2], [3, 4]], [[1, 3], [2, 4]], [0.5, 2.5])
        assert y.tolist() == [[5.5, 13.5], [11.5, 27.5]]
        assert [v.tolist() for v in await once(runtime, "Swap", [1], [2])] == [[2], [1]]
        assert runtime.statistics().live_handles == 0


@on_both_loops
async def test_running_by_name_infers_attrs_and_follows_the_library():
    async with opened() as runtime:
        assert (await runtime.run("XTimesFour", x=X)).tolist() == [4, 8, 12, 16]
        assert (await runtime.run("FuncWithListInput", X, X, X)).tolist() == [3, 6, 9, 12]
        assert (await runtime.run("Swap", 1, np.float32(2)))[1].dtype == np.float32
        runtime.library.replace(runtime.library["XTimesTwo"].replace(ret={"y": "x"}))
        assert (await runtime.run("XTimesFour", X)).tolist() == X.tolist()
        loose = runtime.library["XTimesFour"].replace(name="Loose")
        assert (await runtime.run(loose, X)).tolist() == X.tolist()
        assert "Loose" not in runtime.library


async def test_equal_keys_share_a_counted_handle():
    async with opened() as runtime:
        spellings = ["/cpu:1", "CPU:1", "/device:CPU:01", CPU[1]]
        handles = [await runtime.instantiate("Swap", FLOAT, Options(target=t)) for t in spellings]
        assert len(set(handles)) == 1 and handles[0].device == CPU[1]
        assert str(handles[0].key) == f"Swap[T=float,_target={CPU[1]}]"
        for handle in handles:
            assert (await runtime.run(handle, 1, 2))[0] == 2
            await runtime.release(handle)
        with pytest.raises(errors.NotFoundError):
            await runtime.release(handles[0])
        assert (await runtime.instantiate("Swap", FLOAT, Options(target="/cpu:1"))).id == 1


async def test_keys_are_exact():
    async with opened() as runtime:
        attrs = [{**FLOAT, "extra": value} for value in (1, 1.0, True, "1")]
        assert len({await runtime.instantiate("Swap", each) for each in attrs}) == 4
        by_attr = await runtime.instantiate("Swap", {**FLOAT, "_executor": "DEFAULT"})
        assert by_attr is await runtime.instantiate("Swap", FLOAT, Options(executor_type="DEFAULT"))
        assert by_attr is not await runtime.instantiate("Swap", FLOAT)


@on_both_loops
async def test_racing_instantiations_and_first_runs_share_one_item():
    handles, counts = [], []

    async def instantiate_and_run(runtime):
        handle = await runtime.instantiate("Count", options=Options(executor_type="COUNTING"))
        handles.append(handle)
        counts.append(int(await runtime.run(handle)))

    built.clear()
    async with opened() as runtime:
        async with anyio.create_task_group() as group:
            for _ in range(100):
                group.start_soon(instantiate_and_run, runtime)
        assert len(set(handles)) == 1 and sorted(counts) == list(range(100)) and built == ["Count"]
        for handle in handles:
            assert runtime.statistics().live_handles == 1
            await runtime.release(handle)
        assert runtime.statistics().live_handles == 0


async def test_a_live_handle_keeps_its_old_body():
    async with opened() as runtime:
        handle = await runtime.instantiate("XTimesTwo", FLOAT)
        runtime.library.replace(runtime.library["XTimesTwo"].replace(ret={"y": "x"}))
        assert await runtime.instantiate("XTimesTwo", FLOAT) is handle
        assert await runtime.run(handle, 3) == 6


async def test_an_overlay_replaces_the_base_library():
    async with rp.open_runtime() as runtime:
        for _ in range(2):
            with pytest.raises(errors.NotFoundError, match="Function XTimes16 is not defined"):
                await runtime.instantiate("XTimes16", FLOAT)
            assert await once(runtime, "XTimes16", 1, overlay=rp.testing.library()) == 16


async def test_a_call_resolved_at_run_time_uses_its_overlay():
    first, second = probes.library(), probes.library()
    second.replace(second["XTimesTwo"].replace(name="XTimesFour"))
    async with rp.open_runtime(cpus=2) as runtime:
        for overlay, expected in ((first, 4), (second, 2)):
            assert await once(runtime, "RemoteTimesFour", "/cpu:1", 1, overlay=overlay) == expected
        assert runtime.statistics().live_handles == 0


@pytest.mark.parametrize("placement", [{}, {"input_devices": []}])
async def test_state_handles(placement):
    async def two_runs(state_handle):
        options = Options(state_handle=state_handle, **placement)
        handle = await runtime.instantiate("Count", options=options)
        return handle, [int(await runtime.run(handle)) for _ in range(2)]

    async with opened() as runtime:
        first, counts = await two_runs("")
        assert counts == [0, 1] and await two_runs("") == (first, [2, 3])
        handles = {first}
        for state_handle in ("1", "2", "3", "3"):
            handle, counts = await two_runs(state_handle)
            assert counts == [0, 1] and handle not in handles
            handles.add(handle)
            await runtime.release(handle)


async def test_a_callee_has_one_state_for_all_its_callers_until_they_go():
    async with opened() as runtime:
        for _ in range(2):
            handles = [await runtime.instantiate(name) for name in ("CallsCount", "AlsoCallsCount")]
            assert [int(await runtime.run(handle)) for handle in handles * 2] == [0, 1, 2, 3]
            for handle in handles:
                await runtime.release(handle)


async def test_kernel_state_survives_compilation():
    async with opened() as runtime:
        assert await runtime.run("Count") == 0
        with rp.run_options(compile_first=True):
            assert await runtime.run("Count") == 1


async def test_choosing_an_executor():
    def attrs(name):
        return {**FLOAT, "_executor": name}

    async with opened() as runtime:
        for name in ("", "DEFAULT", "SINGLE_THREADED_EXECUTOR"):
            assert await once(runtime, "XTimesTwo", 1, executor_type=name) == 2
        for choice in (
            {"executor_type": "DUMMY"},
            {"attrs": attrs("DUMMY")},
            {"executor_type": "DUMMY", "attrs": attrs("UNKNOWN_EXECUTOR")},
        ):
            with pytest.raises(errors.InternalError, match="This is a dummy"):
                await once(runtime, "XTimesTwo", 1, **choice)
        for choice in ({"executor_type": "UNKNOWN_EXECUTOR"}, {"attrs": attrs("UNKNOWN_EXECUTOR")}):
            with pytest.raises(errors.NotFoundError, match=r"type: UNKNOWN_EXECUTOR.*DEFAULT"):
                await once(runtime, "XTimesTwo", 1, **choice)
        echoed = await once(runtime, "XTimesTwo", X, executor_type="ECHO")
        assert echoed.tolist() == X.tolist() and not np.shares_memory(echoed, X)
    with pytest.raises(errors.AlreadyExistsError):
        rp.register_executor("DUMMY", dummy_factory)


async def test_a_fault_in_a_callee_shows_at_run_and_is_not_remembered():
    async with opened() as runtime:
        sound = runtime.library["XTimesTwo"]
        runtime.library.replace(functions.BAD_X_TIMES_TWO)
        with pytest.raises(errors.NotFoundError, match="type attr not found"):
            await runtime.instantiate("XTimesTwo", FLOAT)
        handle = await runtime.instantiate("XTimes16", FLOAT)
        with pytest.raises(errors.NotFoundError, match="type attr not found"):
            await runtime.run(handle, X)
        runtime.library.replace(sound)
        assert await runtime.run(handle, 1) == 16


@pytest.mark.parametrize("placement", [{}, {"input_devices": []}])
async def test_eager_kernels_report_early_and_leak_no_count(placement):
    async with opened() as runtime:
        lazy = await runtime.instantiate("Broken", options=Options(**placement))
        for _ in range(2):
            with pytest.raises(errors.InternalError, match="cannot be constructed"):
                eager = Options(create_kernels_eagerly=True, **placement)
                await runtime.instantiate("Broken", options=eager)
            if runtime.statistics().live_handles:
                await runtime.release(lazy)
            assert runtime.statistics().live_handles == 0


@on_both_loops
async def test_bad_input_names_its_cause_and_the_runtime_keeps_serving():
    async with opened() as runtime, opened() as other:
        handle = await runtime.instantiate("WXPlusB", FLOAT)
        square = np.ones((2, 2), np.float32)
        invalid, missing = errors.InvalidArgumentError, errors.NotFoundError
        for error, message, attempt in [
            (missing, "Function Foo is not defined.", lambda: runtime.instantiate("Foo")),
            (missing, "Function Foo is not defined.", lambda: runtime.run("Foo")),
            (missing, "Attr T is not found", lambda: runtime.instantiate("Swap")),
            (missing, "another runtime", lambda: other.run(handle, X, X, X)),
            (invalid, "Expects 3 arguments.*WXPlusB", lambda: runtime.run(handle, X)),
            (invalid, "Expects 2 arguments.*Swap", lambda: runtime.run("Swap", X)),
            (
                invalid,
                r"Expects arg\[1\] to be float",
                lambda: runtime.run(handle, X, np.ones(1), X),
            ),
            (invalid, "node 'mm'.*'WXPlusB'", lambda: runtime.run(handle, square, X[None], X)),
            (invalid, "unknown device", lambda: runtime.run("Swap", X, X, target="/cpu:7")),
            (invalid, "Could not parse", lambda: runtime.run("Swap", X, X, target="cpu")),
            (invalid, "device name or a pool", lambda: runtime.run("Swap", X, X, target=1)),
            (invalid, "contradicts", lambda: runtime.run(handle, X, X, X, target="/cpu:1")),
            (invalid, "rp.function", lambda: runtime.run(np.tanh, X)),
            (invalid, "MaskedArray", lambda: runtime.run("XTimesTwo", np.ma.array(X))),
            (errors.InternalError, "workers=", lambda: runtime.run("Count", target="/job:worker")),
            (errors.ResourceExhaustedError, "recurse", lambda: runtime.run("Bottomless", 1)),
        ]:
            with pytest.raises(error, match=message):
                await attempt()
            assert (await runtime.run(handle, square, square, 1, target="CPU:0")).sum() == 12
        assert runtime.statistics().calls_in_flight == 0
    for attempt in (runtime.run, runtime.start, runtime.instantiate, runtime.release):
        with pytest.raises(errors.FailedPreconditionError, match="closed"):
            await attempt(handle)


@pytest.mark.parametrize("inline", [True, False])
async def test_nested_calls_inherit_run_options(inline):
    async with opened() as runtime:
        with rp.run_options(run_all_kernels_inline=inline):
            assert await runtime.run("CallsInlineOption") == inline


async def test_metadata_reaches_kernels_on_a_clone_too():
    async with opened() as plain, opened(metadata={"name": "n", "version": 23}) as runtime:
        assert await plain.run("Metadata") == b""
        for each in (runtime, runtime.clone()):
            assert await each.run("Metadata") == b"name=n,version=23"


async def test_a_clone_shares_devices_but_no_handles_state_or_edits():
    async with opened() as runtime:
        handle = await runtime.instantiate("Count")
        assert await runtime.run(handle) == 0
        async with runtime.clone() as clone:
            runtime.library.remove("XTimesFour")
            assert clone.devices == runtime.devices and await clone.run("Count") == 0
            assert await clone.run("RemoteTimesFour", "/cpu:2", 1) == 4
            with pytest.raises(errors.NotFoundError):
                await clone.run(handle)
            assert runtime.statistics().live_handles == 1
        assert len(runtime.clone(copy_library=False).library) == 0
        assert await runtime.run(handle) == 1


async def test_handles_of_a_traced_function():
    @rp.function
    def double(x):
        return x + x

    async with opened() as runtime:
        handle = await runtime.instantiate(double, options=Options(target="/cpu:2"))
        assert handle is await runtime.instantiate(double, options=Options(target="CPU:2"))
        assert handle.device == CPU[2] and runtime.statistics().live_handles == 1
        for x in (X, X[:2]):
            assert (await runtime.run(handle, x)).tolist() == (2 * x).tolist()
        assert runtime.statistics().devices[CPU[2]].completed == 2
        for _ in range(2):
            await runtime.release(handle)
        assert runtime.statistics().live_handles == 0
        with pytest.raises(errors.NotFoundError):
            await runtime.run(handle, X)
        await runtime.run(double, X)
        assert runtime.statistics().live_handles == 1
        del double
        await until_collected(lambda: runtime.statistics().live_handles == 0)


async def test_a_reserved_keyword_that_is_also_a_parameter_raises():
    loss = rp.function(lambda prediction, target: prediction - target)
    async with opened() as runtime:
        for _ in range(20):
            assert not (await runtime.run(loss, X, X)).any()
        with pytest.raises(errors.InvalidArgumentError, match="'target' is both"):
            await runtime.run(loss, X, target=X)
