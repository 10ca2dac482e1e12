"""The router's endpoints: finding one by name, or the least loaded of several."""

from __future__ import annotations

import collections
import itertools
import weakref
from time import perf_counter

from repertory import device_names
from repertory.actors.endpoint import LIVE, Endpoint
from repertory.errors import InternalError, InvalidArgumentError, UnavailableError
from repertory.mailbox.admission import Admission

_STAY_SECONDS = 0.02
_MAX_LISTED = 8
_MAX_REMEMBERED = 4096


class Member:
    """An endpoint, with what the router keeps about it."""

    def __init__(self, endpoint: Endpoint, admission: Admission) -> None:
        self.endpoint = endpoint
        self.name = endpoint.name
        self.admission = admission
        self.local_handles = itertools.count()
        self.load = 0
        """The calls that it has, or is about to get."""
        self.pools: list[weakref.ref[Pool]] = []

    def add_load(self, change: int) -> None:
        self.load += change
        for reference in self.pools:
            if (pool := reference()) is not None:
                pool.move(self, self.load - change)


class Pool:
    """A target that picks the least-loaded live device matching a pattern, in constant time."""

    def __init__(self, pattern: str, members: list[Member]) -> None:
        self.pattern = pattern
        self.devices = tuple(member.name for member in members)
        self._by_load: dict[int, collections.OrderedDict[Member, None]] = {}
        self._latest = members[0]
        self._stays_until = 0.0
        for member in members:
            self._by_load.setdefault(member.load, collections.OrderedDict())[member] = None
            member.pools = [*(other for other in member.pools if other()), weakref.ref(self)]

    def move(self, member: Member, old_load: int) -> None:
        old = self._by_load[old_load]
        del old[member]
        if not old:
            del self._by_load[old_load]
        if (new := self._by_load.get(member.load)) is None:
            new = self._by_load[member.load] = collections.OrderedDict()
        new[member] = None

    def pick(self) -> Member:
        """Equals take turns. A turn lasts a moment, as a device that has just worked is awake."""
        latest, now = self._latest, perf_counter()
        if not latest.load and now < self._stays_until and latest.endpoint.state == LIVE:
            return latest
        for load in sorted(self._by_load):  # Balancing keeps the distinct loads few.
            for member in self._by_load[load]:
                if member.endpoint.state == LIVE:
                    self._latest, self._stays_until = member, now + _STAY_SECONDS
                    return member
        raise UnavailableError(f"No device of the pool {self.pattern!r} is live")

    def __repr__(self) -> str:
        return f"<Pool {self.pattern!r} devices={len(self.devices)}>"


class Directory:
    def __init__(self) -> None:
        self.members: dict[str, Member] = {}
        self._resolved: dict[tuple[str, str], Member] = {}
        self._pools: weakref.WeakValueDictionary[str, Pool] = weakref.WeakValueDictionary()

    def add(self, member: Member) -> None:
        if self.members.setdefault(member.name, member) is not member:
            raise InvalidArgumentError(f"Two devices are named {member.name}")
        self._resolved.clear()

    def resolve(self, target: str, base: str = "") -> Member:
        """The device that `target` names, seen from the device `base` or else from the first."""
        if not isinstance(target, str):
            raise InvalidArgumentError(f"A target is a device name or a pool, not {target!r}")
        if (member := self._resolved.get((target, base))) is None:
            if len(self._resolved) >= _MAX_REMEMBERED:
                self._resolved.clear()
            member = self._resolved[target, base] = self._search(target, base)
        return member

    def pool(self, pattern: str) -> Pool:
        if (pool := self._pools.get(pattern)) is None:
            if not (members := self._matching(device_names.parse(pattern))):
                raise InvalidArgumentError(f"No device matches {pattern!r}. {self._listing()}")
            pool = self._pools[pattern] = Pool(pattern, members)
        return pool

    def _matching(self, pattern: device_names.DeviceName) -> list[Member]:
        return [m for name, m in self.members.items() if pattern.matches(device_names.parse(name))]

    def _search(self, target: str, base: str) -> Member:
        pattern = device_names.parse(target)
        if not self.members:
            raise InvalidArgumentError(f"{target!r} is an unknown device: there are none")
        base = base or next(iter(self.members))
        name = device_names.parse(device_names.canonicalize(target, base))
        if pattern.job is not None:
            matching = self._matching(pattern)
            tasks = {device_names.parse(member.name).task for member in matching}
            if pattern.task is None and len(tasks) > 1:
                raise InvalidArgumentError(
                    f"Target {target!r} names a job with {len(tasks)} tasks. Name one task, or "
                    f"use target=runtime.pool({target!r}) to spread calls over them."
                )
            if matching and str(name) not in self.members:
                return matching[0]  # The caller's own device number means nothing in another job.
        if (member := self.members.get(str(name))) is not None:
            return member
        known = [device_names.parse(other) for other in self.members]
        if any(name.shares_address_space(other) for other in known):
            raise InvalidArgumentError(f"{target!r} is an unknown device. {self._listing()}")
        workers = list(dict.fromkeys(other.split()[0] for other in known))[1:]
        if not workers:
            raise InternalError(
                f"We don't support instantiating functions on device {name}, an unknown device in "
                "another process: this runtime has none. Open it with workers= or cluster=."
            )
        raise InvalidArgumentError(
            f"Could not find worker with target: {target}. Available workers: {_some(workers)}"
        )

    def _listing(self) -> str:
        return f"The devices are {_some(list(self.members))}"


def _some(names: list[str]) -> str:
    more = len(names) - _MAX_LISTED
    return ", ".join(names[:_MAX_LISTED]) + (f" and {more} more" if more > 0 else "")
