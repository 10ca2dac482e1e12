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
PACKAGES = {"keras2": "tf_keras", "text": "tensorflow_text", "from_jax": "jax"}


def lacking(name):
    """The package that a recipe needs, if it is not installed."""
    package = "tf_keras" if name == "tf1_rnn" else PACKAGES.get(RECIPES[name])
    return None if package is None or importlib.util.find_spec(package) else package


@pytest.fixture(scope="module")
def folder(request, tmp_path_factory):
    """The selected cases, from a process that TensorFlow has to itself."""
    items = [item for item in request.session.items if item.path == request.path]
    names = {item.callspec.params["name"] for item in items}
    names = {name for name in names if not lacking(name)}
    made = tmp_path_factory.mktemp("exported")
    command = [sys.executable, "-m", "tests.models.export", made, *sorted(names)]
    if names:
        subprocess.run(command, check=True, cwd=FIXTURES.parents[2])
    return made


def recipe(name):
    package = lacking(name)
    return pytest.param(name, marks=pytest.mark.skipif(bool(package), reason=f"needs {package}"))


@pytest.mark.parametrize("name", [recipe(name) for name in RECIPES])
async def test_export(name, folder):
    async with rp.open_runtime() as runtime:
        await Case(folder / name).run(runtime)
        if name != "tf1_random_programs":  # It would compile for longer than all the rest.
            with rp.run_options(compile_first=True):
                await Case(folder / name).run(runtime)
