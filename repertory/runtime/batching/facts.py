"""What is known about one value of a graph that is run on a batch."""

from __future__ import annotations

import dataclasses

from repertory.graph.tensors import Array, Shape
from repertory.runtime.batching.axes import UnknownRank
from repertory.runtime.batching.places import Place
from repertory.runtime.batching.terms import Term


@dataclasses.dataclass(frozen=True, slots=True)
class Fact:
    """A value is shared by all the rows, or has them at some place, or is mixed."""

    shape: Shape
    term: Term
    place: Place | None = None
    mixed: str = ""
    """Why it cannot be split into rows, if it cannot."""
    holds_for_all: bool = False
    """It is mixed, but only as `all` mixes: a batch passes a check on it if every row would."""
    constant: Array | None = None
    alike: frozenset[Place] | None = frozenset()
    """For a shared value, the places where each row would meet the same. None means all."""
    coordinates: tuple[Fact, ...] = ()
    """What it was stacked from, along its last axis."""

    @property
    def rank(self) -> int:
        if self.shape is None:
            raise UnknownRank
        return len(self.shape)

    @property
    def is_shared(self) -> bool:
        return self.place is None and not self.mixed

    def size_at(self, place: Place) -> int | None:
        return self.shape[place.axis] if self.shape and place.axis < len(self.shape) else None

    def is_alike_at(self, place: Place, rows: int) -> bool:
        """Whether a shared value, broadcast if need be, gives each row the same."""
        size = self.size_at(place)
        if self.alike is None or place in self.alike or 1 in (rows, size):
            return True
        if self.constant is None or size is None or size % (rows * place.inner):
            return False
        return place.is_alike_in(self.constant, rows)

    def fits(self, place: Place, rows: int) -> bool:
        """Whether a shared value can stand, unbroadcast, where each row has its own."""
        return rows == 1 or (self.size_at(place) != 1 and self.is_alike_at(place, rows))

    def alike_places(self, rows: int) -> frozenset[Place]:
        places = (Place(axis) for axis, size in enumerate(self.shape or ()) if size == rows)
        return frozenset(p for p in places if self.is_alike_at(p, rows)).union(self.alike or ())


def either(a: Fact, b: Fact, shape: Shape, rows: int, where: str) -> Fact:
    """A value that is one or the other. It has the term of `a`."""
    if a.mixed or b.mixed:
        return Fact(shape, a.term, mixed=a.mixed or b.mixed)
    if (place := a.place or b.place) is None:
        if a.alike is None and b.alike is None:
            return Fact(shape, a.term, alike=None)
        places = a.alike_places(rows) | b.alike_places(rows)
        both = (p for p in places if a.fits(p, rows) and b.fits(p, rows))
        return Fact(shape, a.term, alike=frozenset(both))
    if all(x.place == place or (x.is_shared and x.fits(place, rows)) for x in (a, b)):
        return Fact(shape, a.term, place)
    return Fact(shape, a.term, mixed=f"{where} treats a row according to its position")
