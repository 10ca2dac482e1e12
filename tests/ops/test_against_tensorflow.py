"""Every element of every case, and every signature, against the installed TensorFlow."""

import contextlib
import importlib.util
import json
import os
import pathlib
import subprocess
import sys

import numpy as np
import pytest

from repertory.graph.attrs import Required
from repertory.graph.op import OPS
from repertory.graph.tensors import STRING
from tests.ops.answers import REFUSALS, answer_for, check
from tests.ops.case import FAMILIES, VARIANTS, build, cases_of
from tests.ops.running import run_checked

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(600),
    pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="needs TensorFlow"),
]


def ask_tensorflow(folder, *families):
    """TensorFlow has a process to itself, in which memory that it never sets is never zero."""
    command = [sys.executable, "-m", "tests.ops.record", "--whole", folder, *families]
    environment = os.environ | {"MALLOC_PERTURB_": "165"}
    subprocess.run(command, check=True, cwd=pathlib.Path(__file__).parents[2], env=environment)


def run(case):
    return run_checked(*build(case))


def disagreements(family, folder, judge):
    found = []
    for index, case in enumerate(cases_of(family)):
        try:
            judge(case, answer_for(family, index, case, folder), run)
        except AssertionError as failure:
            found.append(f"{family}: {failure}")
    return found


def test_cases_and_signatures(tmp_path):
    ask_tensorflow(tmp_path, *FAMILIES)
    found = [text for family in FAMILIES for text in disagreements(family, tmp_path, check)]
    found += signature_differences(tmp_path)
    assert not found, "\n".join(found)


def test_variants(tmp_path):
    def judge(case, answer, run):
        if not isinstance(answer, str):
            check(case, answer, run)
            return
        with contextlib.suppress(*REFUSALS):  # We take many dtypes that TensorFlow does not.
            run(case)

    ask_tensorflow(tmp_path, VARIANTS)
    found = disagreements(VARIANTS, tmp_path, judge)
    assert not found, "\n".join(found)


def plain(default):
    if isinstance(default, np.dtype):
        return "string" if default == STRING else default.name
    if isinstance(default, float):
        return float(np.float32(default))
    if isinstance(default, tuple):
        return [plain(item) for item in default]
    return default.decode() if isinstance(default, bytes) else default


def signature_differences(folder):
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
    return differences
