import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_it_learns_and_every_cancel_leaves_the_weights_alone():
    pytest.importorskip("sklearn")
    command = [sys.executable, "-m", "examples.train_digits"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=110)
    assert (done.returncode, done.stderr) == (0, "")
    assert float(re.search(r"test accuracy: (.*)%", done.stdout)[1]) >= 95
    assert done.stdout.count("cancelled") == 4
    assert "weights untouched: True" in done.stdout
