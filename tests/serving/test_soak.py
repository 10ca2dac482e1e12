import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_a_short_soak():
    """In a process of its own, where what earlier tests left behind cannot move the gauges."""
    command = [sys.executable, "-m", "benchmarks.soak", "--calls", "14000", "--seed", "1"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| asyncio |" in done.stdout and "| trio |" in done.stdout
