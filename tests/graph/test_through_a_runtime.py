"""What pruning, executors and SymbolicGradient look like to the user of a runtime."""

import gc

import numpy as np
import pytest

import repertory as rp
from repertory import errors
from repertory.graph.function_def import FunctionDef, node
from repertory.mailbox.rendezvous import Rendezvous
from tests import functions, probes
from tests.functions import const
from tests.graph.helpers import F32, X, ref
from tests.loops import until

Options = rp.InstantiateOptions
SERIAL = "SINGLE_THREADED_EXECUTOR"
INT = {"T": np.int32}

SQUARE_PLUS_ONE = FunctionDef(
    "SquarePlusOne",
    "x: int32, unused: float -> z: int32",
    [
        node("square", "Mul", "x", "x", **INT),
        const("one", 1, np.int32),
        node("z", "Add", "square:z", "one:output", **INT),
        node("idle", "Sub", "square:z", "one:output", **INT),
        node("idle_too", "Neg", "unused", T=F32),
        const("shape", [1, 2], np.int32),
        node("random", "RandomUniform", "shape:output", dtype=F32, **INT),
    ],
    {"z": "z:z"},
)


def opened(*more):
    return rp.open_runtime(cpus=2, library=probes.library(*more))


async def run_and_list_nodes(runtime, function, *args):
    with runtime.profile() as profile:
        result = await runtime.run(function, *args)
    nodes = [row for row in profile.rows() if row.category == "node" and row.op != "Const"]
    return result.tolist(), {row.name for row in nodes}


@pytest.mark.parametrize("executor", ["", SERIAL])
async def test_only_results_effects_and_control_outputs_run(executor):
    options = Options(executor_type=executor)
    async with opened(SQUARE_PLUS_ONE) as runtime:
        pruned = await runtime.instantiate("SquarePlusOne", options=options)
        found = await run_and_list_nodes(runtime, pruned, [1, 2, 3, 4], X)
        assert found == ([2, 5, 10, 17], {"square", "z", "random"})
        controlled = await runtime.instantiate("AddAndMul", options=options)
        assert await run_and_list_nodes(runtime, controlled, [1.25]) == ([1.5625], {"add", "ret"})


async def test_the_single_threaded_executor_never_generates_or_compiles(monkeypatch):
    monkeypatch.setattr("repertory.executors.generated._Writer", None)
    async with opened() as runtime:
        handle = await runtime.instantiate("XTimesTwo", {"T": F32}, Options(executor_type=SERIAL))
        with rp.run_options(compile_first=True):
            assert (await runtime.run(handle, X)).tolist() == [2, 4, 6, 8]
        with pytest.raises(errors.Error):
            await runtime.run("XTimesTwo", X)


@pytest.mark.parametrize(
    ("name", "args", "expected"),
    [
        ("XTimesTwo", [X, -X], -2 * X),
        ("Add", [X, 5, X], (X, 10)),
        ("Mul", [X, 5, X], (5 * X, 30)),
        ("WXPlusB", [[[2]], [[3]], [1], [[10]]], ([[30]], [[20]], [10])),
    ],
)
async def test_symbolic_gradient_by_name(name, args, expected):
    async with opened() as runtime:
        handle = await runtime.instantiate("SymbolicGradient", {"f": ref(name, T=F32)})
        np.testing.assert_equal(await runtime.run(handle, *args), expected)
        await runtime.release(handle)
        with pytest.raises(errors.NotFoundError):
            await runtime.run(handle, *args)


async def test_a_registered_gradient_gives_its_own_handle_and_follows_an_overlay():
    first = FunctionDef("First", "x: T, dy: T -> dx: T", ret={"dx": "x"})
    attrs = {"f": ref("XTimesTwo", T=F32)}
    overlay = functions.library(first)
    overlay.add_gradient("XTimesTwo", "First")
    async with opened() as runtime:
        options = Options(overlay=overlay)
        handle = await runtime.instantiate("SymbolicGradient", attrs, options)
        assert handle == await runtime.instantiate("First", {"T": F32}, options)
        assert await runtime.run(handle, 7, 1) == 7
        assert await runtime.run(await runtime.instantiate("SymbolicGradient", attrs), 7, 1) == 2


async def test_the_gradient_of_a_function_that_calls_another_device():
    async with opened() as runtime:
        handle = await runtime.instantiate("SymbolicGradient", {"f": ref("RemoteTimesFour")})
        _, dx = await runtime.run(handle, "/cpu:1", X, X)
        assert dx.tolist() == (4 * X).tolist()
        spread = await runtime.instantiate("SymbolicGradient", {"f": ref("TwoDeviceMult", T=F32)})
        assert (await runtime.run(spread, X, X, 10 * X)).tolist() == (32 * X).tolist()


async def test_calls_across_devices_leave_no_rendezvous_or_handle_behind():
    def rendezvous_count():
        gc.collect()
        return sum(type(item) is Rendezvous for item in gc.get_objects())

    async with opened() as runtime:
        before = rendezvous_count()
        handle = await runtime.instantiate("TwoDeviceMult", {"T": F32})
        for _ in range(3):
            assert await runtime.run(handle, 1) == (2, 3)
        await runtime.release(handle)
        with pytest.raises(errors.NotFoundError):
            await runtime.run(handle, 1)
        await until(lambda: rendezvous_count() <= before)
        assert runtime.statistics().live_handles == 0
