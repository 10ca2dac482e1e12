"""Models give the answers that TensorFlow recorded, on every kind of device, compiled or not."""

import pytest

import repertory as rp
from tests.loops import on_both_loops
from tests.models.cases import FIXTURES, SHARED, Case, cases_in

every_case = pytest.mark.parametrize("folder", cases_in(FIXTURES) + cases_in(SHARED))


@every_case
@on_both_loops
async def test_on_a_local_device(folder):
    async with rp.open_runtime() as runtime:
        await Case(folder).run(runtime)


@pytest.mark.slow
@every_case
@pytest.mark.parametrize("compile_first", [False, True], ids=["plain", "compiled"])
@pytest.mark.parametrize("target", [None, "/job:worker/task:0"], ids=["local", "worker"])
@on_both_loops
async def test_everywhere(folder, target, compile_first):
    async with rp.open_runtime(workers=1 if target else 0) as runtime:
        with rp.run_options(compile_first=compile_first):
            await Case(folder).run(runtime, target, rounds=2)
