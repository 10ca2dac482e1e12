"""Workers behind a port: credentials, bad peers, silence and reconnection."""

import contextlib
import os
import random
import signal
import socket
import ssl
import stat
import sys
import time

import anyio
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import repertory as rp
from repertory import cli, errors
from repertory.actors.remote import conversation as tags
from repertory.actors.remote import server
from repertory.actors.remote.session import Session
from repertory.mailbox import wire, wire_socket, wire_tls
from repertory.mailbox.loop import current_loop
from repertory.mailbox.wire_channel import Channel
from tests import probes
from tests.loops import on_both_loops, until, until_collected
from tests.probes import FLOAT, X
from tests.workers import kernels
from tests.workers.fuzzing import mutate
from tests.workers.kernels import Gate
from tests.workers.leaks import nothing_leaks
from tests.workers.remote import WORKER, instantiate, open_checked, status
from tests.workers.servers import new_credentials, serving


@pytest.fixture
def credentials(tmp_path):
    return new_credentials(tmp_path)


class Spy(Session):
    """A session that keeps the messages that it gets, and counts their bytes."""

    def __init__(self, *args):
        super().__init__(*args)
        self.messages, self.size = [], 0

    def receive(self, message, body):
        self.messages.append(message)
        self.size += len(wire.envelope_packer().pack(message)) + (0 if body is None else body.size)
        super().receive(message, body)


class Nearby:
    """A listening worker on the test's own loop, where its sessions can be looked into."""

    def __init__(self, credentials):
        self.credentials = credentials
        self.sessions = []

    def options(self, **tasks):
        cluster = {job: [self.address] * count for job, count in (tasks or {"worker": 1}).items()}
        return {"cluster": cluster, "credentials": self.credentials}

    @contextlib.asynccontextmanager
    async def running(self):
        def open_session(*args):
            self.sessions.append(Spy(*args))
            return self.sessions[-1]

        context = wire_tls.load_credentials(self.credentials, server=True)
        with server.listen("127.0.0.1:0") as listener, pytest.MonkeyPatch.context() as patch:
            patch.setattr(server, "Session", open_session)
            self.address = wire_tls.format_address(*listener.getsockname())
            task = current_loop().spawn(server.serve, listener, context)
            try:
                yield self
                await self.all_ended()
            finally:
                task.cancel()
                await task.wait()

    async def all_ended(self):
        await until(lambda: all(session.ended.done() for session in self.sessions))

    @contextlib.asynccontextmanager
    async def runtime(self, **tasks):
        async with rp.open_runtime(library=probes.library(), **self.options(**tasks)) as runtime:
            yield runtime

    async def connect(self):
        context = wire_tls.load_credentials(self.credentials, server=False)
        return await wire_tls.connect(self.address, context)


async def drain(sock):
    """Read until the other end hangs up."""
    with sock, anyio.fail_after(30), contextlib.suppress(ConnectionError, ssl.SSLEOFError):
        while True:
            with contextlib.suppress(ssl.SSLWantReadError, BlockingIOError):
                if not sock.recv(1 << 16):
                    return
            await anyio.sleep(0.001)


def test_keygen_writes_a_private_file_and_never_overwrites_one(tmp_path, capsys):
    path = tmp_path / "cluster.pem"
    assert cli.main(["keygen", str(path)]) == 0
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    contents = path.read_bytes()
    assert cli.main(["keygen", str(path)]) == 1
    assert "exists" in capsys.readouterr().err and path.read_bytes() == contents
    assert wire_tls.load_credentials(path, server=True).minimum_version == ssl.TLSVersion.TLSv1_3


@pytest.mark.parametrize(
    ("cluster", "file", "kind", "complaint"),
    [
        ({"w": ["127.0.0.1:1"]}, None, errors.InvalidArgumentError, "no unauthenticated mode"),
        ({"w": ["127.0.0.1:1"]}, "absent", errors.NotFoundError, "repertory keygen"),
        ({"w": ["127.0.0.1:1"]}, "junk", errors.InvalidArgumentError, "not a credentials file"),
        ({"w": "127.0.0.1:1"}, None, errors.InvalidArgumentError, "list of addresses"),
        ({"w": ["127.0.0.1"]}, None, errors.InvalidArgumentError, "HOST:PORT"),
        ({"w": ["127.0.0.1:65536"]}, None, errors.InvalidArgumentError, "HOST:PORT"),
        ({"w/task:1": ["127.0.0.1:1"]}, None, errors.InvalidArgumentError, "device name"),
        (
            {"localhost": ["127.0.0.1:1"]},
            "cluster.pem",
            errors.InvalidArgumentError,
            "another name",
        ),
        (["127.0.0.1:1"], None, errors.InvalidArgumentError, "mapping"),
    ],
)
async def test_a_bad_cluster_is_refused_before_any_connection(
    credentials, cluster, file, kind, complaint
):
    credentials.with_name("junk").write_text("junk")
    with pytest.raises(kind, match=complaint):
        async with rp.open_runtime(
            cluster=cluster, credentials=file and credentials.with_name(file)
        ):
            pytest.fail("It opened")


def test_a_key_in_place_of_its_path_is_refused_and_not_shown(credentials):
    for contents in (credentials.read_text(), credentials.read_bytes()):
        with pytest.raises(errors.InvalidArgumentError, match="not its contents") as caught:
            wire_tls.load_credentials(contents, server=False)
        assert "KEY" not in str(caught.value)


@on_both_loops
async def test_each_function_is_instantiated_once_on_each_worker(credentials):
    async with Nearby(credentials).running() as nearby, nearby.runtime(b=1, c=2) as runtime:
        handles = []

        async def instantiate_on(target, name="FindDevice", attrs=None):
            handles.append(
                await runtime.instantiate(name, attrs, rp.InstantiateOptions(target=target))
            )
            return handles[-1]

        async with anyio.create_task_group() as tasks:
            for _ in range(100):
                tasks.start_soon(instantiate_on, "/job:b")
        assert len(set(handles)) == 1
        assert await instantiate_on("/job:b/replica:0/task:0/cpu:0") == handles[0]
        assert await instantiate_on("/job:c/task:1") != handles[0]
        creations = [[m[2] for m in s.messages if m[0] == tags.CREATE] for s in nearby.sessions]
        assert sorted(creations) == [[], [0], [0]]
        assert await runtime.run(handles[-1]) == b"/job:c/replica:0/task:1/device:CPU:0"
        x = np.array([1, 2, 3, 4], np.int32)
        double = await instantiate_on("/job:c/task:1", "XTimesTwo", {"T": np.int32})
        assert_array_equal(await runtime.run(double, x), 2 * x, strict=True)
        swap = await instantiate_on("/job:c/task:1", "Swap", FLOAT)
        assert_array_equal(await runtime.run(swap, X, X[::-1]), [X[::-1], X])
        with pytest.raises(errors.InvalidArgumentError, match="Available workers: /job:b"):
            await instantiate_on("/job:d")
        with pytest.raises(errors.InvalidArgumentError, match=r"runtime\.pool"):
            await instantiate_on("/job:c")


async def test_a_constant_crosses_once_and_everything_is_freed_after_use(credentials):
    weights = rp.constant(np.ones((300, 300)))
    variable = rp.Variable(np.zeros(300))
    layer = rp.function(lambda x, bias=variable: x @ weights + bias.read())
    async with Nearby(credentials).running() as nearby, nearby.runtime() as runtime:
        (session,) = nearby.sessions
        for rows in (1, 2, 3, 1):
            assert (await runtime.run(layer, np.ones((rows, 300)), target=WORKER) == 300).all()
        assert 720_000 < session.size < 800_000
        assert session._device.items and session._cells
        del layer, variable
        await until_collected(
            lambda: not (session._device.items or len(session._importer) or session._cells)
        )


@on_both_loops
async def test_a_worker_stops_and_frees_all_that_a_vanished_client_held(credentials):
    variable = rp.Variable(X)
    async with (
        nothing_leaks(),
        Nearby(credentials).running() as nearby,
        nearby.runtime() as runtime,
    ):
        await runtime.run(rp.function(variable.read), target=WORKER)
        key = probes.new_tick_key()
        call = await runtime.start("Endless", key, target=WORKER)
        await until(lambda: probes.ticks[key])
        (session,) = nearby.sessions
        runtime._router.endpoint(WORKER).connection.channel.fail(errors.UnknownError("Cut"))
        with pytest.raises(errors.UnavailableError, match="Cut"):
            await call
        await session.ended
        assert not (session._runs or session._cells or len(session._importer))
        await until(lambda: not len(session._device.flr))
        assert_array_equal(await runtime.run("XTimesTwo", X, target=WORKER), 2 * X)


@on_both_loops
async def test_wrong_or_no_credentials_are_refused(credentials, tmp_path):
    other = new_credentials(tmp_path, "other.pem")
    async with nothing_leaks(), Nearby(credentials).running() as nearby:
        with pytest.raises(errors.UnauthenticatedError, match="same, unexpired, credentials"):
            async with rp.open_runtime(**nearby.options() | {"credentials": other}):
                pytest.fail("It opened")
        for certificate in (None, other):  # These clients trust the worker; it must not trust them.
            context = ssl.create_default_context(cafile=credentials)
            context.check_hostname = False
            if certificate is not None:
                context.load_cert_chain(certificate)
            with contextlib.suppress(ssl.SSLError):
                await drain(await wire_tls.connect(nearby.address, context))
        plain = socket.create_connection(wire_tls.parse_address(nearby.address))
        plain.sendall(wire.PREAMBLE)
        plain.setblocking(False)
        await drain(plain)
        assert not nearby.sessions


async def test_silent_strangers_do_not_keep_a_client_out(credentials, monkeypatch):
    accepted, secure = [], wire_tls.secure
    monkeypatch.setattr(server, "MAX_STRANGERS", 4)
    monkeypatch.setattr(wire_tls, "secure", lambda *args: accepted.append(1) or secure(*args))
    async with nothing_leaks(), Nearby(credentials).running() as nearby:
        strangers = []
        for _ in range(12):
            strangers.append(socket.create_connection(wire_tls.parse_address(nearby.address)))
            strangers[-1].setblocking(False)
            await until(lambda: len(accepted) == len(strangers))
        async with nearby.runtime() as runtime:
            assert status(runtime).state == "live"
        for stranger in strangers[:8]:
            await drain(stranger)
        for stranger in strangers[8:]:
            stranger.shutdown(socket.SHUT_WR)
            await drain(stranger)


@on_both_loops
async def test_a_version_mismatch_names_both_versions(credentials, monkeypatch):
    monkeypatch.setattr(wire_socket, "PREAMBLE", wire.PREAMBLE[:-2] + b"\x63\0")
    async with nothing_leaks(), Nearby(credentials).running() as nearby:
        with pytest.raises(errors.FailedPreconditionError, match=r"version 99 .* version 1;"):
            async with nearby.runtime():
                pytest.fail("It opened")


@on_both_loops
async def test_nothing_listening_is_unavailable(credentials):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        cluster = {"worker": {3: wire_tls.format_address(*reserved.getsockname())}}
        options = rp.WorkerOptions(connect_timeout=0.2)
        with pytest.raises(errors.UnavailableError, match=r"task:3.*127\.0\.0\.1"):
            async with open_checked(
                cluster=cluster, credentials=credentials, worker_options=options
            ):
                pytest.fail("It opened")


@on_both_loops
async def test_bad_frames_end_only_their_own_connection(credentials):
    async with (
        nothing_leaks(),
        Nearby(credentials).running() as nearby,
        nearby.runtime() as runtime,
    ):
        for data, complaint in [
            (wire.HEADER.pack(wire.MESSAGE, 2**32 - 1), "limit"),
            (wire.control_frame(wire.BEGIN, 2**60, 1), "limit"),
            (wire.HEADER.pack(wire.MESSAGE, 5000) + b"\x91" * 5000, "nested too deeply"),
            (wire.control_frame(wire.SHARED, 0, 1, 1), "shared memory"),
            (wire.HEADER.pack(wire.MESSAGE, 2) + b"\x91\x04", "malformed message"),
            (wire.HEADER.pack(wire.MESSAGE, 9) + b"\x91", "middle of a message"),
        ]:
            secured = await nearby.connect()
            secured.sendall(wire.PREAMBLE + data)
            socket.socket.shutdown(secured, socket.SHUT_WR)
            with contextlib.suppress(ssl.SSLError):
                await drain(secured)
            assert complaint in str(await nearby.sessions[-1].ended)
        assert_array_equal(await runtime.run("XTimesTwo", X, target=WORKER), 2 * X)


async def test_a_client_cannot_change_where_a_listening_worker_finds_modules(credentials, tmp_path):
    before = list(sys.path)
    async with Nearby(credentials).running() as nearby, nearby.runtime() as runtime:
        await runtime.run("XTimesTwo", X, target=WORKER)
        (session,) = nearby.sessions
        assert tags.PATH not in {message[0] for message in session.messages}
        channel = runtime._router.endpoint(WORKER).connection.channel
        channel.send((tags.PATH, [str(tmp_path)], []))
        assert "malformed message" in str(await session.ended)
    assert sys.path == before


class Sink:
    def receive(self, message, body):
        pass

    def caught_up(self):
        return False

    def lost(self, error):
        pass


async def test_fuzzed_conversations_never_harm_a_worker(credentials):
    variable = rp.Variable(X)
    async with nothing_leaks(), Nearby(credentials).running() as nearby:
        async with nearby.runtime() as runtime:
            await runtime.run(rp.function(lambda x: variable.assign_add(x)), X, target=WORKER)
            await runtime.run("RemoteTimesFour", probes.CPU[0], X, target=WORKER)
        script, rng = nearby.sessions[0].messages, random.Random(0)
        for _ in range(150):
            ours, theirs = socket.socketpair()
            session = Session(current_loop(), theirs)
            channel, damaged = Channel(current_loop(), ours, Sink()), rng.randrange(len(script))
            for position, message in enumerate(script[: damaged + 2]):
                channel.send(mutate(message, rng) if position == damaged else message)
            channel.send((99,))
            assert isinstance(await session.ended, errors.DataLossError)
            channel.close()


async def test_fuzzed_replies_settle_every_call(credentials, monkeypatch, caplog):
    rng, send, lost = random.Random(0), Channel.send, 0
    options = rp.WorkerOptions(max_backoff=0.001)

    def damage(channel, message, *args, **kwargs):
        is_reply = isinstance(channel._receiver, Session) and type(message[-1]) is not int
        if is_reply and rng.random() < 0.3:
            send(channel, mutate(wire.unpack_envelope(wire.envelope_packer().pack(message)), rng))
            message = (99,)  # Or a call whose reply was spoilt would wait for another.
        send(channel, message, *args, **kwargs)

    async with (
        nothing_leaks(),
        Nearby(credentials).running() as nearby,
        open_checked(**nearby.options(), worker_options=options) as runtime,
    ):
        calls = [
            (await instantiate(runtime, "XTimesTwo", FLOAT), X),
            (await instantiate(runtime, "RemoteTimesFour"), probes.CPU[0], X),
            (await instantiate(runtime, "Broken"),),
        ]
        monkeypatch.setattr(Channel, "send", damage)
        monkeypatch.setattr(Channel, "send_if_clear", lambda *_: False)
        for _ in range(120):
            try:
                await runtime.run(*rng.choice(calls))
            except errors.Error as error:
                lost += isinstance(error, errors.UnavailableError)
        monkeypatch.undo()
    assert lost > 10
    assert not [record.message for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.slow
@on_both_loops
async def test_heartbeats_find_a_stopped_worker_and_links_reconnect(credentials, tmp_path):
    options, gate = rp.WorkerOptions(heartbeat_timeout=3, max_backoff=0.05), Gate(tmp_path)
    with serving(credentials) as first:
        async with open_checked(**first.options(), worker_options=options) as runtime:
            handle = await instantiate(runtime, "XTimesTwo", FLOAT)
            call = await runtime.start(kernels.hold, gate.path, target=WORKER)
            await gate.reach("entered")
            os.kill(first.pid, signal.SIGSTOP)
            with pytest.raises(errors.UnavailableError, match="silent for 3 seconds"):
                await call
            os.kill(first.pid, signal.SIGCONT)
            await gate.reach("left")
            assert_array_equal(await runtime.run(handle, X), 2 * X)
            first.stop()
            for _ in range(2):
                with pytest.raises(errors.UnavailableError, match=first.address):
                    await runtime.run(handle, X)
            with serving(credentials, first.address) as second:
                await until(lambda: status(runtime).pid == second.pid)
                assert_array_equal(await runtime.run(handle, X), 2 * X)


@pytest.mark.skipif(sys.platform != "linux", reason="it rests on what Linux tells of a connection")
async def test_a_client_that_is_only_busy_keeps_its_variables(credentials):
    variable, options = rp.Variable(X), rp.WorkerOptions(heartbeat_timeout=0.4)
    with serving(credentials) as worker, pytest.MonkeyPatch.context() as patch:
        keep_alive = Channel.keep_alive  # The client's own patience is not in question.
        patch.setattr(Channel, "keep_alive", lambda self, *_: keep_alive(self, 60, 120))
        async with open_checked(**worker.options(), worker_options=options) as runtime:
            await runtime.run(rp.function(lambda: variable.assign_add(X)), target=WORKER)
            time.sleep(1)
            assert_array_equal(await runtime.read(variable), 2 * X)


async def test_a_listening_worker_imports_and_runs_only_what_it_was_told_to(
    credentials, tmp_path, monkeypatch
):
    (tmp_path / "unlisted.py").write_text("import repertory as rp\n@rp.kernel\ndef f(): return 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    unlisted = __import__("unlisted")
    with serving(credentials) as worker:
        async with open_checked(**worker.options()) as runtime:
            with pytest.raises(errors.PermissionDeniedError, match="--allow"):
                await runtime.run(unlisted.f, target=WORKER)
            assert not await runtime.run(kernels.has_imported, "unlisted", target=WORKER)
            # Names from a graph are data, wherever they end up.
            name = "x'\"\n__import__('unlisted')\n#"
            add = rp.node(name, "AddV2", "x", "x", T=np.float32)
            function = rp.FunctionDef(name, "x: float -> y: float", [add], {"y": f"{name}:z"})
            with rp.run_options(compile_first=True):
                assert_array_equal(await runtime.run(function, X, target=WORKER), 2 * X)
            assert not await runtime.run(kernels.has_imported, "unlisted", target=WORKER)
    del sys.modules["unlisted"]
