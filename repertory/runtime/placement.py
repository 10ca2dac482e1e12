"""Which device holds each variable, and reading and assigning variables from outside functions."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from repertory.actors.directory import Directory, Member
from repertory.actors.invocation import Invocation
from repertory.actors.messages import ASSIGN_VARIABLE, READ_VARIABLES, PlaceVariable, RunItem
from repertory.errors import Error, FailedPreconditionError
from repertory.graph.tensors import ResourceHandle, Tensor
from repertory.graph.variables import Cell
from repertory.mailbox.loop import logger


class _Home(NamedTuple):
    placement: Placement
    member: Member


class Placement:
    """A variable goes to the device that first uses it, and stays until the runtime closes."""

    def __init__(self, directory: Directory, new_call: Callable[[], Invocation]) -> None:
        self._directory = directory
        self._new_call = new_call
        self._placed: weakref.WeakSet[Cell] = weakref.WeakSet()

    def followed_device(self, variables: Mapping[Cell, str]) -> Member | None:
        """Where a function has to run for the sake of its variables, if anywhere."""
        homes = (self._fixed_device(cell) for cell, device in variables.items() if not device)
        return next(filter(None, homes), None)

    def place(self, variables: Mapping[Cell, str], target: Member) -> None:
        """Place all of the variables of a function that runs on `target`, or none."""
        wanted = {
            cell: self._directory.resolve(device, target.name) for cell, device in variables.items()
        }
        for cell, member in wanted.items():
            if (fixed := self._fixed_device(cell)) not in (None, member):
                assert fixed is not None
                raise FailedPreconditionError(
                    f"Variable {cell.key!r} lives on {fixed.name}, so it cannot be used on "
                    f"{member.name}. A variable has one copy: leave the target out to follow it."
                )
            if cell.home is None:
                _require_value(cell)
        for cell, member in wanted.items():
            if cell.home is None:
                self._put(cell, member)

    async def read(self, cells: Sequence[Cell]) -> list[Tensor]:
        """The variables of one device come from one snapshot."""
        values: dict[int, Tensor] = {}
        groups: dict[Member, list[int]] = {}
        for position, cell in enumerate(cells):
            if (member := self._home_of(cell)) is None:
                values[position] = _require_value(cell).copy()
            else:
                groups.setdefault(member, []).append(position)
        for member, group in groups.items():
            handles = [ResourceHandle(cells[position].key) for position in group]
            values.update(zip(group, await self._ask(member, READ_VARIABLES, handles), strict=True))
        return [values[position] for position in range(len(cells))]

    async def assign(self, cell: Cell, value: Tensor) -> None:
        """`value` is read-only. Assigning also brings back a variable that a worker lost."""
        member = self._home_of(cell)
        if member is not None and member.endpoint.holds(cell):
            await self._ask(member, ASSIGN_VARIABLE, [ResourceHandle(cell.key), value])
            return
        cell.value = value
        if member is not None:
            self._put(cell, member)

    async def bring_home(self) -> None:
        """Fetch the values that other processes hold, so that they outlive the runtime."""
        for cell in [cell for cell in self._placed if cell.stored is None]:
            try:
                (value,) = await self.read([cell])
            except Error as error:
                logger.warning("Variable %r was lost: %s", cell.key, error)
                continue
            if hasattr(value, "flags"):
                value.flags.writeable = False
            cell.value = value

    def forget_all(self) -> None:
        for cell in self._placed:
            cell.home = None
        self._placed.clear()

    def _put(self, cell: Cell, member: Member) -> None:
        cell.home = _Home(self, member)
        self._placed.add(cell)
        member.endpoint.tell(PlaceVariable(cell))

    async def _ask(self, member: Member, item: int, args: Sequence[Tensor]) -> Sequence[Tensor]:
        call = self._new_call()
        member.endpoint.tell(RunItem(item, args, call))
        results: Sequence[Tensor] = await call.wait_or_cancel()
        return results

    def _home_of(self, cell: Cell) -> Member | None:
        home: _Home | None = cell.home
        if home is not None and home.placement is not self:
            raise FailedPreconditionError(
                f"Variable {cell.key!r} lives in another runtime, until that one closes"
            )
        return None if home is None else home.member

    def _fixed_device(self, cell: Cell) -> Member | None:
        member = self._home_of(cell)
        return self._directory.resolve(cell.device) if member is None and cell.device else member


def _require_value(cell: Cell) -> Tensor:
    if cell.value is None:
        raise FailedPreconditionError(
            f"Variable {cell.key!r} has no value: it was never given one, or was lost with the "
            "worker that held it. Use runtime.assign."
        )
    return cell.value
