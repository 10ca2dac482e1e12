"""A case is a folder: a model, `case.json` with calls to make, and `arrays.npz` with their data."""

import json
from pathlib import Path

import numpy as np
import pytest

import repertory as rp

FIXTURES = Path(__file__).parent / "fixtures"
SHARED = Path(__file__).parents[3] / "shared" / "models"


def cases_in(folder):
    found = [pytest.param(file.parent, id=file.parent.name) for file in folder.glob("*/case.json")]
    missing = pytest.param(None, marks=pytest.mark.skip(reason=f"{folder} is not here"))
    return sorted(found, key=lambda case: case.id) or [missing]


class Case:
    def __init__(self, folder):
        self.folder = folder
        self.settings = json.loads((folder / "case.json").read_text())
        self.calls = self.settings["calls"]
        with np.load(folder / "arrays.npz") as arrays:
            self._arrays = dict(arrays)

    def load(self):
        """A fresh load's function for each call."""
        settings, path = self.settings, self.folder / self.settings["model"]
        if "inputs" in settings:
            graph = rp.load_graph_def(path, inputs=settings["inputs"], outputs=settings["outputs"])
            return [graph] * len(self.calls)
        signatures = rp.load_saved_model(path).signatures
        return [signatures[call.get("signature", settings["signature"])] for call in self.calls]

    def arrays(self, keys):
        arrays = {name: self._arrays[key] for name, key in keys.items()}
        return {k: v.astype(object if v.dtype.kind == "S" else v.dtype) for k, v in arrays.items()}

    def check(self, call, outputs):
        expected = self.arrays(call["outputs"])
        assert outputs.keys() == expected.keys()
        for name, wanted in expected.items():
            got = outputs[name]
            where = f"output {name} of {call.get('signature', self.folder.name)}"
            assert type(got) is np.ndarray, where
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), where
            if wanted.dtype.kind in "fc":
                tolerances = self.settings["rtol"], self.settings["atol"]
                np.testing.assert_allclose(got, wanted, *tolerances, err_msg=where)
            else:
                np.testing.assert_array_equal(got, wanted, err_msg=where)

    async def run(self, runtime, target=None, rounds=1):
        """Make the calls in order. Those of a model without state are made `rounds` times."""
        functions = self.load()
        has_state = any(function.only_concrete().variables for function in functions)
        results = []
        for _ in range(1 if has_state else rounds):
            for call, function in zip(self.calls, functions, strict=True):
                inputs = self.arrays(call["inputs"])
                if "error" in call:
                    with pytest.raises(rp.errors.Error) as caught:
                        await runtime.run(function, inputs, target=target)
                    assert caught.value.code.name == call["error"]
                    continue
                results.append((call, await runtime.run(function, inputs, target=target)))
                for name, original in self.arrays(call["inputs"]).items():
                    np.testing.assert_array_equal(inputs[name], original)
        for call, outputs in results:  # Only now, so that a result overwritten later shows.
            self.check(call, outputs)
