"""Unnamed shared memory, for large messages between processes on one Linux machine.

The sender copies a message into a segment of its own, whose descriptor crosses once. The receiver
uses the bytes where they lie, and returns the segment when its last array has gone. Segments are
reused because fresh pages cost more than the copy does. Neither side keeps a descriptor open.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import mmap
import os
import socket
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from repertory.mailbox.wire import Bulk, Bytes, ProtocolError

MAX_SEGMENTS = 128  # For each direction of a link. Beyond that, messages take the socket.

_HUGE_PAGE = 2 << 20
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25
_MREMAP_MOVE_TO = 3


@functools.cache
def _libc() -> Any:
    """Python's own mmap holds a descriptor for each mapping, and cannot choose an address."""
    libc = ctypes.CDLL(None, use_errno=True)
    address, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = [address, size, number, number, number, ctypes.c_long]
    libc.mremap.argtypes = [address, size, size, number, address]
    libc.munmap.argtypes = [address, size]
    libc.madvise.argtypes = [address, size, number]
    libc.mmap.restype = libc.mremap.restype = ctypes.c_ssize_t
    return libc


def _checked(address: int) -> int:
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


class _Mapping:
    """Address space that is given back when this object goes."""

    def __init__(self, size: int, protection: int, flags: int, descriptor: int = -1) -> None:
        self.address = _checked(_libc().mmap(None, size, protection, flags, descriptor, 0))
        self.unmap = weakref.finalize(self, _libc().munmap, self.address, size)
        self.unmap.atexit = False  # Arrays may be used until the very end.


class _View:
    """The base of an array over a segment."""

    def __init__(self, segment: Segment, size: int) -> None:
        self._mapping = segment.reservation
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (segment.address, False),
        }


class Segment:
    """One side's mapping of a shared file."""

    def __init__(self, number: int, descriptor: int, capacity: int) -> None:
        self.number = number
        self.capacity = capacity
        self.is_stale = False
        self.used = 0  # The pages below this exist already.
        # Huge pages can be mapped as such only at an aligned address.
        self.reservation = _Mapping(capacity + _HUGE_PAGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANON)
        self.address = -(-self.reservation.address // _HUGE_PAGE) * _HUGE_PAGE
        flags = mmap.MAP_SHARED | _MAP_FIXED
        _checked(_libc().mmap(self.address, capacity, _READ_WRITE, flags, descriptor, 0))

    @functools.cached_property
    def _bytes(self) -> Bytes:
        return np.asarray(_View(self, self.capacity))

    def fill(self, bulk: Bulk, start: int, stop: int) -> None:
        """Copy in one of the ranges that `split` gave. Any thread may."""
        memory = self._bytes
        first = max(start, -(-self.used // _HUGE_PAGE) * _HUGE_PAGE)
        last = stop - stop % _HUGE_PAGE
        if first < last:
            # Huge pages are several times cheaper to get, map and free. The kernel may decline,
            # and considers only ranges that hold a page.
            memory[first:last:_HUGE_PAGE] = 0
            _libc().madvise(self.address + first, last - first, _MADV_COLLAPSE)
        for piece in range(start, stop, _HUGE_PAGE):
            if piece > start:
                os.sched_yield()  # Copies may have every core, and a small call needs one now.
            bulk.copy_range(memory, piece, min(piece + _HUGE_PAGE, stop))


def split(size: int, ways: int) -> list[tuple[int, int]]:
    """Cut a copy into at most `ways` ranges that share no huge page."""
    step = max(2, -(-size // (ways * _HUGE_PAGE))) * _HUGE_PAGE
    return [(start, min(start + step, size)) for start in range(0, size, step)]


class Lender:
    """The segments that one side of a link writes."""

    def __init__(self, descriptors: socket.socket, forget: Callable[[int], None]) -> None:
        self._descriptors = descriptors
        self._forget = forget
        self._numbers = itertools.count()
        self._idle: list[Segment] = []
        self._lent: dict[int, Segment] = {}

    @property
    def has_idle(self) -> bool:
        return bool(self._idle)

    def take(self, size: int, only_warm: bool = False) -> Segment | None:
        """None means that there is none to be had. A *warm* one has all the pages for `size`."""
        capacity = 1 << (size - 1).bit_length()  # Pages that are never touched cost nothing.
        for position in reversed(range(len(self._idle))):
            segment = self._idle[position]
            if segment.capacity == capacity and (segment.used >= size or not only_warm):
                del self._idle[position]
                break
        else:
            if only_warm or len(self._lent) + len(self._idle) >= MAX_SEGMENTS:
                return None
            try:
                segment = self._create(capacity)
            except OSError:  # Out of descriptors or mappings, which the socket does not need.
                return None
        self._lent[segment.number] = segment
        return segment

    def take_back(self, number: int, reusable: bool) -> None:
        if (segment := self._lent.pop(number, None)) is None:
            raise ProtocolError(f"The peer returned segment {number}, which it was not lent")
        if reusable:
            segment.is_stale = False
            self._idle.append(segment)
        else:
            self._forget(number)

    def trim(self) -> list[Segment]:
        """Give up, and return, the segments that have been idle since the last trim."""
        stale = [segment for segment in self._idle if segment.is_stale]
        self._idle = [segment for segment in self._idle if not segment.is_stale]
        for segment in self._idle:
            segment.is_stale = True
        for segment in stale:
            self._forget(segment.number)
        return stale

    def _create(self, capacity: int) -> Segment:
        descriptor = os.memfd_create("repertory")
        try:
            os.ftruncate(descriptor, capacity)
            segment = Segment(next(self._numbers), descriptor, capacity)
            socket.send_fds(self._descriptors, [segment.number.to_bytes(8)], [descriptor])
        finally:
            os.close(descriptor)
        return segment


class _Borrowed(Segment):
    def __init__(self, number: int, descriptor: int) -> None:
        super().__init__(number, descriptor, os.fstat(descriptor).st_size)
        self._private: _Mapping | None
        self._private = _Mapping(self.capacity, _READ_WRITE, mmap.MAP_PRIVATE, descriptor)

    @property
    def is_shared(self) -> bool:
        return self._private is not None

    def make_private(self) -> None:
        """Keep the contents and the address, but copy on write from now on."""
        if (private := self._private) is not None:
            self._private = None
            private.unmap.detach()
            size = self.capacity
            _checked(_libc().mremap(private.address, size, size, _MREMAP_MOVE_TO, self.address))


_in_use: set[_Borrowed] = set()


def _make_all_private() -> None:
    """A forked child's copy of a result must be a copy, as that of any other array is."""
    for segment in list(_in_use):
        segment.make_private()


os.register_at_fork(before=_make_all_private)


class Borrower:
    """The segments that one side of a link reads. Any thread may call `give_back`."""

    def __init__(self, descriptors: socket.socket, give_back: Callable[[int, bool], None]) -> None:
        self._descriptors = descriptors
        self._give_back = give_back
        self._segments: dict[int, _Borrowed] = {}

    def borrow(self, number: int, size: int) -> Bytes:
        segment = self._find(number)
        if size > segment.capacity or segment in _in_use:
            raise ProtocolError("The peer's message does not fit the free space of its segment")
        view = _View(segment, size)
        _in_use.add(segment)
        weakref.finalize(view, _finish_with, segment, self._give_back).atexit = False
        return np.asarray(view)

    def forget(self, number: int) -> Segment:
        self._find(number)
        return self._segments.pop(number)

    def _find(self, number: int) -> _Borrowed:
        while number not in self._segments:  # A descriptor is sent before any frame that names it.
            try:
                label, descriptors, _, _ = socket.recv_fds(self._descriptors, 8, 1)
            except BlockingIOError:
                descriptors = []
            if not descriptors:
                raise ProtocolError(
                    f"Segment {number} did not arrive; this process may be out of descriptors"
                )
            try:
                arrived = _Borrowed(int.from_bytes(label), descriptors[0])
            finally:
                os.close(descriptors[0])
            self._segments[arrived.number] = arrived
        return self._segments[number]


def _finish_with(segment: _Borrowed, give_back: Callable[[int, bool], None]) -> None:
    _in_use.discard(segment)
    give_back(segment.number, segment.is_shared)
