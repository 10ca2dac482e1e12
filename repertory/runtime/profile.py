"""Where the time of some calls went: a table, and a trace that Perfetto opens."""

from __future__ import annotations

import heapq
import json
import os
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from repertory.actors.invocation import Event

MAX_EVENTS = 1_000_000
_WIDEST_NAME = 40


class _BoundedEvents(list[Event]):
    dropped = 0

    def append(self, event: Event) -> None:
        if len(self) < MAX_EVENTS:
            super().append(event)
        else:
            self.dropped += 1

    def extend(self, events: Iterable[Event]) -> None:
        for event in events:
            self.append(event)


class Row(NamedTuple):
    category: str
    device: str
    function: str
    name: str
    op: str
    times: int
    seconds: float


class Profile:
    """Spans of four categories: whole calls, time in a queue, transfers, and single nodes."""

    def __init__(self) -> None:
        self.events = _BoundedEvents()

    def rows(self) -> list[Row]:
        """The spans summed by what and where they were, longest first."""
        durations: defaultdict[tuple[str, str, str, str, str], list[float]] = defaultdict(list)
        for e in self.events:
            durations[e.category, e.device, e.function, e.name, e.op].append(e.duration)
        rows = [Row(*key, len(spans), sum(spans)) for key, spans in durations.items()]
        return sorted(rows, key=lambda row: -row.seconds)

    def table(self, limit: int = 25) -> str:
        rows = self.rows()
        cells: list[tuple[str, ...]] = [
            ("category", "device", "function", "node", "op", "count", "total ms", "mean µs")
        ]
        for row in rows[:limit]:
            node = _tail(row.name) if row.category == "node" else ""
            figures = (
                row.times,
                f"{row.seconds * 1e3:.3f}",
                f"{row.seconds / row.times * 1e6:.1f}",
            )
            device = row.device.replace("/replica:0", "")
            cells.append(
                (row.category, device, _tail(row.function), node, row.op, *map(str, figures))
            )
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = [
            "  ".join(
                text.ljust(width) if column < 5 else text.rjust(width)
                for column, (text, width) in enumerate(zip(line, widths, strict=True))
            )
            for line in cells
        ]
        if len(rows) > limit:
            lines.append(f"... and {len(rows) - limit} more rows")
        if self.events.dropped:
            lines.append(f"{self.events.dropped} spans past the first {MAX_EVENTS} were dropped")
        return "\n".join(lines)

    def chrome_trace(self) -> dict[str, Any]:
        """Each device is a process. Spans that overlap go on separate tracks."""
        events = sorted(self.events, key=lambda event: event.start)
        pids = {device: n for n, device in enumerate(sorted({e.device for e in events}), 1)}
        records = [_label("process_name", pid, 0, device) for device, pid in pids.items()]
        tracks: defaultdict[tuple[str, str], list[tuple[float, int]]] = defaultdict(list)
        for event in events:
            pid, ends = pids[event.device], tracks[event.device, event.category]
            if ends and ends[0][0] <= event.start:
                _, tid = heapq.heappop(ends)
            else:
                tid = len(pids) + len(records)
                records.append(_label("thread_name", pid, tid, event.category))
            heapq.heappush(ends, (event.start + event.duration, tid))
            records.append(
                {
                    "ph": "X",
                    "name": event.name,
                    "cat": event.category,
                    "pid": pid,
                    "tid": tid,
                    "ts": (event.start - events[0].start) * 1e6,
                    "dur": event.duration * 1e6,
                    "args": {"function": event.function, "op": event.op},
                }
            )
        return {"traceEvents": records}

    def save_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        with open(path, "w", encoding="utf-8") as file:
            json.dump(self.chrome_trace(), file)

    def __repr__(self) -> str:
        return self.table()


def _tail(name: str) -> str:
    """Loaded models have very long names, which differ at their ends."""
    return name if len(name) <= _WIDEST_NAME else "…" + name[1 - _WIDEST_NAME :]


def _label(kind: str, pid: int, tid: int, text: str) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": text}}
