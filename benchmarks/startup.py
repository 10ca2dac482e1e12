"""What importing costs, and how tracing and optimising scale with the size of a graph."""

import statistics
import subprocess
import sys
import time

import numpy as np

import repertory as rp
from benchmarks import harness
from benchmarks.harness import duration

IMPORT_TARGET = 1.5
SCALING_TARGET = 12


def import_seconds(statement):
    script = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
    return float(subprocess.check_output([sys.executable, "-c", script]))


def first_call_seconds(runtime, nodes):
    """Trace, instantiate, optimise, generate code and run once."""

    @rp.function
    def deep(x):
        for step in range(nodes // 4):
            x = np.tanh(x * (1 + step / nodes)) + x
        return x

    began = time.perf_counter()
    runtime.run(deep, np.zeros(8))
    return time.perf_counter() - began


def compare(name, ours, baseline, target, rounds):
    pairs = [(ours(), baseline()) for _ in range(rounds + 1)][1:]
    large, small = map(statistics.median, zip(*pairs, strict=True))
    verdict = (
        f"{large / small:.2f}x (at most {target}x{'' if large / small <= target else ', MISSED'})"
    )
    harness.print_row(name, duration(large), duration(small), verdict)


def main():
    print(harness.machine())
    harness.print_header("Measure", "Time", "Baseline", "Ratio")
    compare(
        "Importing the runtime, over numpy, anyio and trio",
        # Names load on first use, so a bare `import repertory` would flatter us.
        lambda: import_seconds("from repertory import Runtime, function, open_runtime"),
        lambda: import_seconds("import numpy, anyio, trio"),
        IMPORT_TARGET,
        rounds=15,
    )
    with rp.open_blocking_runtime() as runtime:
        compare(
            "First call of 10,000 nodes, over 1,000",
            lambda: first_call_seconds(runtime, 10_000),
            lambda: first_call_seconds(runtime, 1_000),
            SCALING_TARGET,
            rounds=7,
        )


if __name__ == "__main__":
    main()
