"""`repertory inspect` and `repertory run`."""

import io
import json
import subprocess
import sys

import numpy as np
import pytest

from repertory.cli import main
from tests.models.cases import FIXTURES
from tests.models.files import fixture, signatures

X = np.float32([[1, 2, 3, 4]])
DENSE, MIXED = fixture("dense"), (fixture("tf2_signatures"), "-s", "mixed")


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Returns what was printed: the output, or the complaint if it `fails`."""
    monkeypatch.chdir(tmp_path)

    def run(*words, fails=False):
        status = main([str(word) for word in words])
        printed = capsys.readouterr()
        assert status == fails, printed.err
        return printed.err if fails else printed.out

    return run


def test_inspect(command):
    assert command("inspect", DENSE).splitlines() == [
        "signature serving_default",
        "  input   x              float32[?,4]",
        "  output  probabilities  float32[?,3]",
    ]
    assert "unsupported ops: PyFunc, ReadFile, WriteFile" in command("inspect", MIXED[0])
    assert "bool[] optional" in command("inspect", fixture("tf1_state"))
    assert "label:0  string" in command("inspect", FIXTURES / "frozen" / "model.pbtxt")
    assert "does not exist" in command("inspect", "absent", fails=True)


@pytest.mark.parametrize(
    "source",
    ["a.npy", "x=~/a.npy", "a.npz", "unnamed.npz", "a.json", "x=[[1,2,3,4]]", "[[1,2,3,4]]", "-"],
)
def test_sources_of_input(command, tmp_path, monkeypatch, source):
    np.save("a.npy", X.astype(np.float64))
    np.savez("a.npz", x=X)
    np.savez("unnamed.npz", X)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.json").write_text(json.dumps({"x": X.tolist()}), "utf-16")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"[[1, 2, 3, 4]]")))
    printed = json.loads(command("run", DENSE, source))
    expected = signatures("dense")["serving_default"](X)
    np.testing.assert_allclose(printed["probabilities"], expected["probabilities"], 1e-6)


def test_options_may_come_between_the_inputs(command):
    printed = command("run", *MIXED, "count=[1,2]", '{"text": {"b64": "/w=="}, "weight": 0.5}')
    assert json.loads(printed) == {"scaled": [0.5, 1], "text": {"b64": "/w=="}}


def test_output_files(command):
    command("run", *MIXED, '{"count": [3], "text": "é", "weight": 2}', "-o", "out.npz")
    with np.load("out.npz") as saved:
        assert (saved["scaled"].tolist(), saved["text"].item()) == ([6], "é".encode())
    command("run", DENSE, "[[1,2,3,4]]", "-o", "out.npy")
    assert np.load("out.npy").shape == (1, 3)


def test_a_frozen_graph(command):
    tensors = "--feed", "hidden:0", "--fetch", "p:0"
    printed = command("run", FIXTURES / "frozen" / "model.pbtxt", "[[1, 1]]", *tensors)
    assert json.loads(printed) == {"p:0": [[0.5, 0.5]]}


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ((DENSE,), "Missing input 'x'"),
        ((DENSE, "y=[1]"), "Unknown input 'y'"),
        ((DENSE, "[1,2,3,4]"), "Add a batch axis"),
        ((DENSE, "[[1,2,"), "Cannot read"),
        ((DENSE, '{"x": 1, "x": 2}'), "same key twice"),
        ((DENSE, "x=1", "x=2"), "given twice"),
        ((DENSE, "absent.npy"), "absent.npy"),
        ((DENSE, "pickled.npy"), "holds Python objects"),
        ((DENSE, "pointer.npy"), "git lfs pull"),
        ((DENSE, "1", "-o", "absent/out.npz"), "no folder absent"),
        ((DENSE, "[" * 100_000), "Cannot read"),
        ((DENSE, "1", "-o", "out.csv"), "has to end in"),
        ((DENSE, "--feed", "x"), "for frozen graphs"),
        ((MIXED[0],), "Choose a signature with -s: mixed, tiny_float, unsupported"),
        ((MIXED[0], "-s", "unsupported"), "PyFunc"),
        ((*MIXED, "-o", "out.npy"), "holds one array"),
    ],
)
def test_complaints(command, tmp_path, words, complaint):
    (tmp_path / "pointer.npy").write_text("version https://git-lfs.github.com/spec/v1\n")
    np.save("pickled.npy", np.array([None]))
    assert complaint in command("run", *words, fails=True)


def test_a_whole_process_runs_without_importing_tensorflow():
    words = ["-X", "importtime", "-m", "repertory", "run", DENSE, "[[1,2,3,4]]"]
    root = FIXTURES.parents[2]
    ended = subprocess.run([sys.executable, *words], capture_output=True, text=True, cwd=root)
    assert list(json.loads(ended.stdout)) == ["probabilities"]
    assert "tensorflow" not in ended.stderr
