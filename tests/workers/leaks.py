"""What a process holds, so that a test can see that it has let go."""

import contextlib
from pathlib import Path

import psutil

from tests.loops import until, until_collected


def descriptors():
    return psutil.Process().num_fds()


def shared_segments(pid="self"):
    """The inode of each segment of ours that the process has mapped."""
    maps = Path(f"/proc/{pid}/maps")
    lines = maps.read_text().splitlines() if maps.exists() else []
    return {line.split()[4] for line in lines if "memfd:repertory" in line}


def children():
    return {child.pid for child in psutil.Process().children(recursive=True)}


def is_gone(pid):
    """An orphan may stay a zombie for as long as its new parent likes."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.asynccontextmanager
async def nothing_leaks():
    """Put it around a runtime. Results in shared memory have to be dropped inside it."""
    before = descriptors(), children(), shared_segments()
    yield
    assert descriptors() <= before[0]
    assert children() <= before[1]
    await until_collected(lambda: shared_segments() <= before[2])


async def until_quiet(runtime, handles=0):
    await until(lambda: not runtime.statistics().calls_in_flight)
    statistics = runtime.statistics()
    assert handles is None or statistics.live_handles == handles
    assert not any(device.calls for device in statistics.devices.values())
