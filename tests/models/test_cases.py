"""Models give the answers that TensorFlow recorded, on every kind of device, compiled or not."""

import pytest

import repertory as rp
from tests.loops import on_both_loops
from tests.models.cases import FIXTURES, SHARED, Case, cases_in

WORKER = "/job:worker/task:0"
every_case = pytest.mark.parametrize("folder", cases_in(FIXTURES) + cases_in(SHARED))


@every_case
@on_both_loops
async def test_on_a_local_device(folder):
    async with rp.open_runtime() as runtime:
        await Case(folder).run(runtime)


@pytest.mark.slow
@every_case
@on_both_loops
async def test_everywhere_before_and_after_compiling(folder):
    async with rp.open_runtime(workers=1) as runtime:
        for target in (None, WORKER):
            for compile_first in (False, True):
                with rp.run_options(compile_first=compile_first):
                    await Case(folder).run(runtime, target, rounds=2)


async def test_all_on_one_worker():
    async with rp.open_runtime(workers=1) as runtime:
        for file in sorted([*FIXTURES.glob("*/case.json"), *SHARED.glob("*/case.json")]):
            await Case(file.parent).run(runtime, WORKER)
