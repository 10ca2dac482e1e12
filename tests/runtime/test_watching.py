"""Debug wrappers and profiles."""

import json

import numpy as np
import pytest

import repertory as rp
from repertory import errors
from repertory.runtime.debug import CheckNumerics, DebugWrapper, RunAction
from tests import probes
from tests.loops import on_both_loops
from tests.probes import CPU, X


class Recorder(DebugWrapper):
    action = RunAction.PLAIN

    def on_init(self, runtime):
        self.log = ["init"]

    def on_run_start(self, request):
        self.log.append(request.run_count)
        return self.action

    def on_run_end(self, request, outcome):
        self.log.append(outcome)


def opened():
    return rp.open_runtime(cpus=2, library=probes.library())


def test_only_something_like_a_runtime_can_be_wrapped():
    with pytest.raises(TypeError, match=r"Expected type .*; got type str"):
        DebugWrapper("a string")


@on_both_loops
async def test_wrappers_nest_and_see_every_run():
    async with opened() as runtime:
        inner = Recorder(runtime)
        outer = Recorder(inner)
        outer.action = RunAction.PROFILE
        handle = await outer.instantiate("XTimesTwo", probes.FLOAT)
        assert await outer.run(handle, 1) == 2 and await outer.map(handle, [2]) == [4]
        with pytest.raises(errors.InvalidArgumentError) as caught:
            await outer.run(handle)
        await (await outer.start(handle, 3))
        for wrapper in (inner, outer):
            assert [e for e in wrapper.log if not isinstance(e, tuple)] == ["init", 1, 2, 3, 4]
            outcomes = [(e.result, e.error) for e in wrapper.log if isinstance(e, tuple)]
            assert outcomes == [(2, None), (4, None), (None, caught.value), (6, None)]
        assert inner.log[2].profile is None
        assert "Mul" in {row.op for row in outer.log[2].profile.rows()}
        outer.action = "nonsense"
        with pytest.raises(ValueError, match="Invalid OnRunStartAction value"):
            await outer.run(handle, 1)


@pytest.mark.parametrize(("value", "finding"), [(-1.0, "NaN"), (0.0, "an infinity")])
async def test_the_first_node_to_go_wrong_is_named_even_after_compiling(value, finding):
    @rp.function
    def model(x):
        masked = np.exp(np.where(x > 5, -np.inf, x))
        return np.tanh(np.log(x) + masked)

    async with opened() as runtime:
        with rp.run_options(compile_first=True):
            await runtime.run(model, X)
        checked = CheckNumerics(runtime)
        assert np.isfinite(await checked.run(model, X * 2)).all()
        with pytest.raises(errors.InvalidArgumentError, match=f"produced {finding}") as caught:
            await checked.run(model, np.full(4, value, np.float32))
        assert "(Log)" in str(caught.value) and "test_watching.py" in str(caught.value)


@on_both_loops
async def test_a_profile_covers_every_device(tmp_path):
    async with opened() as runtime:
        with runtime.profile() as profile:
            for _ in range(3):
                await runtime.run("RemoteTimesFour", "/cpu:1", X)
        recorded = len(profile.events)
        await runtime.run("RemoteTimesFour", "/cpu:1", X)
    assert len(profile.events) == recorded
    rows = {(row.category, row.device, row.op): row.times for row in profile.rows()}
    assert rows["call", CPU[0], ""] == rows["queue", CPU[1], ""] == rows["node", CPU[1], "Mul"] == 3
    assert "XTimesFour" in profile.table()
    profile.save_chrome_trace(tmp_path / "trace.json")
    records = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(record["ph"] == "X" for record in records) == recorded
    assert {r["args"]["name"] for r in records if r["name"] == "process_name"} == set(CPU[:2])
