"""Gradients of loaded TensorFlow models by their inputs."""

import numpy as np
import pytest

import repertory as rp
from tests.models.cases import FIXTURES, SHARED, Case

SLOW = ["x_times", "fsrcnn_x2", "cppflow_load_model", "half_plus_two_tf1", "half_plus_two_tf2"]
CASES = [
    *(FIXTURES / name for name in ("dense", "frozen", "tf1_control_flow")),
    *(pytest.param(SHARED / name, marks=pytest.mark.slow) for name in SLOW),
]


@pytest.mark.parametrize("folder", CASES, ids=lambda folder: folder.name)
async def test_a_model_is_differentiated_like_any_function(folder):
    if not folder.exists():
        pytest.skip(f"{folder} is not here")
    case = Case(folder)
    pairs = list(zip(case.calls, case.load(), strict=True))
    first_calls = {model: call for call, model in reversed(pairs)}
    checked = 0
    async with rp.open_runtime() as runtime:
        for model, call in first_calls.items():
            inputs = case.arrays(call["inputs"])
            floats = {name: x for name, x in inputs.items() if x.dtype.kind == "f" and x.size}
            if not floats or "error" in call:
                continue

            def energy(floats, model=model, inputs=inputs):
                outputs = model(inputs | floats)
                outputs.pop("joined", None)  # Its rank is known only when it runs.
                return sum(np.sum(y * y) for y in outputs.values() if y.dtype.kind == "f")

            value, gradients = await runtime.run(rp.value_and_grad(energy), floats)
            assert value == pytest.approx(energy(floats), rel=1e-4)
            # Single precision hides the slope in any direction but the steepest.
            size = np.sqrt(sum((dx**2).sum() for dx in gradients.values()))
            ahead, behind = (
                energy({name: x + step * gradients[name] / size for name, x in floats.items()})
                for step in (0.01, -0.01)
            )
            assert (ahead - behind) / 0.02 == pytest.approx(size, rel=0.02), call
            checked += 1
    assert checked
