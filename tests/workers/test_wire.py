"""The frame protocol, with no I/O."""

import struct
import tracemalloc

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from repertory import errors
from repertory.mailbox import wire
from repertory.mailbox.wire import HEADER, PREAMBLE, ProtocolError, control_frame


class Collector:
    def __init__(self, greeting=PREAMBLE):
        self.seen = []
        self.decoder = wire.Decoder(self)
        self.decoder.feed(greeting)

    def on_message(self, envelope, body):
        self.seen.append((wire.unpack_envelope(envelope), None if body is None else bytes(body)))

    def on_control(self, kind, fields):
        self.seen.append((kind, fields))


def frame(kind, payload):
    return HEADER.pack(kind, len(payload)) + payload


def small(*message):
    return frame(wire.MESSAGE, msgpack.packb(message))


def large(message, *buffers):
    body = wire.Body()
    for buffer in buffers:
        body.add(np.frombuffer(buffer, np.uint8))
    return [header + bytes(payload) for header, payload in wire.Bulk.of(message, body).frames()]


@pytest.mark.parametrize("step", [1, 7, 1 << 20])
def test_a_stream_decodes_alike_however_it_is_cut(step):
    begin, *chunks = large(("big",), b"abc", b"defg")
    stream = PREAMBLE + begin + small(1, "a") + control_frame(wire.PING) + b"".join(chunks)
    collector = Collector(b"")
    for start in range(0, len(stream), step):
        collector.decoder.feed(stream[start : start + step])
    body = b"abc".ljust(64, b"\0") + b"defg"
    assert collector.seen == [((1, "a"), None), (wire.PING, ()), (("big",), body)]
    assert not collector.decoder.is_mid_message


def test_a_large_message_goes_in_bounded_frames_and_can_be_withdrawn():
    data = np.random.default_rng(0).bytes(3 * wire.MAX_FRAME_BYTES + 5)
    frames = large((1,), data)
    assert max(map(len, frames)) == HEADER.size + wire.MAX_FRAME_BYTES
    collector = Collector()
    collector.decoder.feed(b"".join([*frames[:2], control_frame(wire.ABORT), *frames]))
    assert collector.seen == [((1,), data)]


def test_every_truncation_is_noticed():
    stream = b"".join(large((1,), b"abc"))
    for length in range(1, len(stream)):
        collector = Collector()
        collector.decoder.feed(stream[:length])
        assert collector.decoder.is_mid_message
        assert not collector.seen


def test_another_version_or_protocol_is_refused():
    with pytest.raises(errors.FailedPreconditionError, match=r"version 99 .* version 1;"):
        Collector(PREAMBLE[:-2] + struct.pack("<H", 99))
    with pytest.raises(ProtocolError, match="does not speak"):
        Collector(b"GET / HTTP/1.1\r\n\r\n")


HOLLOW_ARRAYS = b"\xdd\x00\x03\x00\x00" * 1000 + bytes(0x30000)
REFUSED = {
    "oversized frame": (HEADER.pack(wire.MESSAGE, wire.MAX_FRAME_BYTES + 1), "limit is 262144"),
    "unknown kind": (HEADER.pack(99, 0), "kind 99"),
    "oversized body": (control_frame(wire.BEGIN, wire.MAX_BODY_BYTES + 1, 1), "limit is"),
    "oversized envelope": (control_frame(wire.BEGIN, 0, wire.MAX_ENVELOPE_BYTES + 1), "limit is"),
    "oversized segment": (control_frame(wire.SHARED, 0, 2**63, 1), "limit is"),
    "stray chunk": (frame(wire.CHUNK, b"x"), "more bytes"),
    "surplus chunk": (control_frame(wire.BEGIN, 0, 1) + frame(wire.CHUNK, b"xy"), "more bytes"),
    "two at once": (control_frame(wire.BEGIN, 0, 1) * 2, "inside another"),
    "short control": (frame(wire.RETURN, b"x"), "wrong length"),
    "deep nesting": (frame(wire.MESSAGE, b"\x91" * 100_000 + b"\0"), "nested too deeply"),
    "hollow arrays": (frame(wire.MESSAGE, HOLLOW_ARRAYS), "malformed|nested"),
    "hollow bytes": (frame(wire.MESSAGE, b"\x91\xc6\xff\xff\xff\xff"), "malformed"),
    "map": (small({"a": 1}), "malformed"),
    "extension": (small(msgpack.ExtType(1, b"x")), "malformed"),
    "trailing bytes": (frame(wire.MESSAGE, b"\x91\0\0"), "malformed"),
    "no array": (frame(wire.MESSAGE, b"\0"), "not a message"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_bad_frames_are_refused_before_memory_is_spent(name):
    data, complaint = REFUSED[name]
    collector = Collector()
    tracemalloc.start()
    try:
        with pytest.raises(ProtocolError, match=complaint):
            collector.decoder.feed(data)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_the_sender_refuses_what_the_peer_would():
    with pytest.raises(errors.ResourceExhaustedError, match="limit is"):
        wire.Body().check_room(wire.MAX_BODY_BYTES + 1)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(0, 9), st.binary(max_size=24))), st.binary(max_size=8))
def test_fuzzed_frames_raise_only_our_errors(frames, tail):
    collector = Collector()
    try:
        collector.decoder.feed(b"".join(frame(*parts) for parts in frames) + tail)
    except (ProtocolError, errors.ResourceExhaustedError):
        return
    assert len(collector.seen) <= len(frames) + 1
