"""Models exported just now by the installed TensorFlow, from Keras 3, Keras 2 and TensorFlow 1."""

import importlib.util
import subprocess
import sys

import pytest

import repertory as rp
from tests.models.cases import FIXTURES, Case
from tests.models.recipes import RECIPES

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(600),
    pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="needs TensorFlow"),
]
NEED_KERAS_2 = {"tf1_rnn", *(name for name, module in RECIPES.items() if module == "keras2")}
needs_keras_2 = pytest.mark.skipif(
    not importlib.util.find_spec("tf_keras"), reason="needs tf_keras"
)


@pytest.fixture(scope="module")
def folder(request, tmp_path_factory):
    """The selected cases, from a process that TensorFlow has to itself."""
    items = [item for item in request.session.items if item.path == request.path]
    names = {item.callspec.params["name"] for item in items}
    if not importlib.util.find_spec("tf_keras"):
        names -= NEED_KERAS_2
    made = tmp_path_factory.mktemp("exported")
    command = [sys.executable, "-m", "tests.models.export", made, *sorted(names)]
    subprocess.run(command, check=True, cwd=FIXTURES.parents[2])
    return made


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[needs_keras_2] * (name in NEED_KERAS_2)) for name in RECIPES]
)
async def test_export(name, folder):
    async with rp.open_runtime() as runtime:
        await Case(folder / name).run(runtime)
        if name != "tf1_random_programs":  # It would compile for longer than all the rest.
            with rp.run_options(compile_first=True):
                await Case(folder / name).run(runtime)
