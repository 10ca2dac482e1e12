"""Every element of every case, and every signature, against the installed TensorFlow."""

import importlib.util
import json
import pathlib
import subprocess
import sys

import numpy as np
import pytest

from repertory.graph.attrs import Required
from repertory.graph.op import OPS
from repertory.graph.tensors import STRING
from tests.ops.answers import answer_for, check
from tests.ops.case import build, cases_by_op
from tests.ops.running import run_checked

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(600),
    pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="needs TensorFlow"),
]


@pytest.fixture(scope="module")
def folder(request, tmp_path_factory):
    """Fresh answers for the selected families, from a process that TensorFlow has to itself."""
    items = [item for item in request.session.items if item.path == request.path]
    labels = [item.callspec.params["label"] for item in items if hasattr(item, "callspec")]
    families = {label.partition("/")[0] for label in labels}
    made = tmp_path_factory.mktemp("answers")
    command = [sys.executable, "-m", "tests.ops.record", "--whole", made, *families]
    subprocess.run(command, check=True, cwd=pathlib.Path(__file__).parents[2])
    return made


@pytest.mark.parametrize(
    "label",
    [label for label, cases in cases_by_op().items() if any(c.asks_tensorflow for _, c in cases)],
)
def test_op(label, folder):
    for index, case in cases_by_op()[label]:
        check(case, answer_for(label, index, case, folder), lambda c: run_checked(*build(c)))


def plain(default):
    if isinstance(default, np.dtype):
        return "string" if default == STRING else default.name
    if isinstance(default, float):
        return float(np.float32(default))
    if isinstance(default, tuple):
        return [plain(item) for item in default]
    return default.decode() if isinstance(default, bytes) else default


def test_names_and_defaults_are_tensorflows(folder):
    differences = []
    for name, theirs in json.loads((folder / "signatures.json").read_text()).items():
        ours = OPS[name].signature
        for side in ("inputs", "outputs"):
            if (names := [arg.name for arg in getattr(ours, side)]) != theirs[side]:
                differences.append(f"{name} has {side} {names}, not {theirs[side]}")
        for attr in ours.attrs:
            default = theirs["attrs"].get(attr.name)
            if attr.name not in theirs["attrs"] and attr.default is Required:
                differences.append(f"{name} needs an attr {attr.name} that TensorFlow lacks")
            elif default is not None and plain(attr.default) != default:
                differences.append(f"{name}.{attr.name} should default to {default!r}")
    assert not differences, "\n".join(differences)
