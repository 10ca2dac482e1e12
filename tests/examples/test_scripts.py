"""Runs the examples as a reader would."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def output_of(name):
    command = [sys.executable, ROOT / "examples" / name]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONUTF8": "1"}
    done = subprocess.run(command, capture_output=True, encoding="utf-8", env=environment)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_pipeline():
    assert output_of("pipeline.py").split()[::2] == ["220", "440", "660", "880", "1100"]


def test_monte_carlo():
    price, error = map(float, re.findall(r"\d+\.\d+", output_of("monte_carlo.py")))
    assert error < 0.04
    assert abs(price - 5.853) < 4 * error  # From 20 million paths in plain NumPy.


@pytest.mark.slow
def test_scikit_learn():
    pytest.importorskip("sklearn")
    calls, batches, accuracy = map(float, re.findall(r"[\d.]+", output_of("scikit_learn.py")))
    assert (calls, batches) == (450, 8)
    assert accuracy > 0.94


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz's dot is not installed")
def test_notebook(monkeypatch):
    nbclient, nbformat, *_ = map(
        pytest.importorskip, ["nbclient", "nbformat", "ipykernel", "graphviz"]
    )
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(ROOT / "examples" / "notebook.ipynb", as_version=4)
    nbclient.execute(notebook, timeout=100)
    opened, roots, drawing, profile = (
        output.data for cell in notebook.cells for output in cell.get("outputs", ())
    )
    assert "BlockingRuntime" in opened["text/plain"]
    assert "1.41421356" in roots["text/plain"]
    assert "While" in drawing["image/svg+xml"]
    assert "CPU:1" in profile["text/plain"]
