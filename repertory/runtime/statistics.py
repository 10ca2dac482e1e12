"""A frozen snapshot of a runtime."""

from __future__ import annotations

import types
from collections.abc import Mapping
from typing import NamedTuple

from repertory.actors.directory import Directory, Member


class DeviceStatistics(NamedTuple):
    state: str
    pid: int | None
    restarts: int
    calls: int
    """The calls that it has in hand or that wait for a permit, nested ones included."""
    queue_depth: int
    """Those of them that are behind the one being served."""
    waiting_for_permit: int
    completed: int
    latency_p50: float | None
    """Seconds from admission to the end, over the last 1,024 calls."""
    latency_p99: float | None


class Statistics(NamedTuple):
    live_handles: int
    calls_in_flight: int
    """Root calls whose work has not stopped."""
    devices: Mapping[str, DeviceStatistics]


def device_statistics(directory: Directory) -> Mapping[str, DeviceStatistics]:
    return types.MappingProxyType({name: _of(member) for name, member in directory.members.items()})


def _of(member: Member) -> DeviceStatistics:
    endpoint = member.endpoint
    latencies = sorted(endpoint.latencies)
    p50, p99 = (latencies[int(q * len(latencies))] if latencies else None for q in (0.5, 0.99))
    return DeviceStatistics(
        state=endpoint.state,
        pid=endpoint.pid,
        restarts=endpoint.restarts,
        calls=member.load,
        queue_depth=max(member.load - 1, 0),
        waiting_for_permit=member.admission.waiting,
        completed=endpoint.completed,
        latency_p50=p50,
        latency_p99=p99,
    )
