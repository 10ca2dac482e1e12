"""The processor that code is generated for, and how many of its threads we may use."""

from __future__ import annotations

import functools
import math
import os
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm

from repertory.errors import InvalidArgumentError

MAX_THREADS = 64
THREADS_VARIABLE = "REPERTORY_NUM_THREADS"

_X86_FEATURES = {
    "x86-64": "+sse2",
    "haswell": "+avx,+avx2,+fma,+f16c",
    "skylake-avx512": "+avx2,+fma,+f16c,+avx512f",
}


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int  # Vector registers.
    has_fma: bool

    @property
    def converts_halves(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64")) or "+f16c" in self.features.split(",")


@functools.cache
def find_target(cpu: str | None = None) -> Target:
    """This machine's processor, or one of the x86 baselines by LLVM's name."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    triple = llvm.get_process_triple()
    if cpu is None:
        cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    elif cpu in _X86_FEATURES and triple.startswith("x86_64"):
        features = _X86_FEATURES[cpu]
    else:
        raise InvalidArgumentError(
            f"Cannot compile for {cpu!r} on {triple}; x86-64 hosts offer {', '.join(_X86_FEATURES)}"
        )
    if not triple.startswith("x86_64"):
        return Target(triple, cpu, features, 16, 32, has_fma=True)
    present = features.split(",")
    if "+avx512f" in present:
        return Target(triple, cpu, features, 64, 32, has_fma=True)
    return Target(triple, cpu, features, 32 if "+avx" in present else 16, 16, "+fma" in present)


def thread_count() -> int:
    """The fewest of what the affinity mask, the cgroup's quota and the environment allow."""
    if hasattr(os, "sched_getaffinity"):
        limits = [len(os.sched_getaffinity(0))]
    else:
        limits = [os.cpu_count() or 1]
    limits += cgroup_quotas(Path("/sys/fs/cgroup"), _read(Path("/proc/self/cgroup")))
    if (asked := os.environ.get(THREADS_VARIABLE, "")).isdecimal():
        limits.append(int(asked))
    return max(1, min(MAX_THREADS, *limits))


def cgroup_quotas(root: Path, membership: str) -> list[int]:
    """The CPU limit of each cgroup, of either version, from the process's own up to the root."""
    quotas = []
    for line in membership.splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = Path(group.lstrip("/"))
        for folder in (root / controllers / level for level in (own, *own.parents)):
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            fields = " ".join(_read(folder / name) for name in names).split()
            if len(fields) == 2 and all(field.isdecimal() for field in fields):
                quotas.append(math.ceil(int(fields[0]) / int(fields[1])))
    return quotas


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
