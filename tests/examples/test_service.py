"""The example service, under uvicorn on a loopback port of the test's own."""

import asyncio
import contextlib
import json
import shutil
import socket

import numpy as np
import pytest

import repertory as rp
from tests.loops import until
from tests.models.cases import FIXTURES

pytest.importorskip("fastapi")
uvicorn = pytest.importorskip("uvicorn")

from examples import service  # noqa: E402

X = [[0.5, -1.0, 2.0, 0.25]]


class Client:
    def __init__(self, port, model):
        self.port, self.model = port, model

    async def send(self, method, path, body=b""):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        head = f"{method} {path} HTTP/1.1\r\nHost: test\r\nConnection: close\r\n"
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        return reader, writer

    async def ask(self, method, path, body=b""):
        reader, writer = await self.send(method, path, body)
        with contextlib.closing(writer):
            head, _, reply = (await reader.read()).partition(b"\r\n\r\n")
        return int(head.split()[1]), json.loads(reply)

    async def predict(self, x):
        return await self.ask("POST", "/predict", json.dumps({"x": x}).encode())


@contextlib.asynccontextmanager
async def serving(path, timeout=60):
    async with service.open_model(path) as model:
        app = service.create_app(contextlib.nullcontext(model), timeout)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            task = asyncio.create_task(server.serve([listener]))
            try:
                await until(lambda: server.started)
                yield Client(listener.getsockname()[1], model)
            finally:
                server.should_exit = True
                await task


def expected(name, x):
    signature = rp.load_saved_model(FIXTURES / name / "model").signatures["serving_default"]
    return signature(x)["probabilities"]


def test_predictions_bad_requests_and_health():
    async def main():
        async with serving(FIXTURES / "dense/model") as client:
            rows = np.random.default_rng(0).normal(size=(20, 1, 4))
            replies = await asyncio.gather(*(client.predict(row.tolist()) for row in rows))
            got = [reply["probabilities"][0] for _, reply in replies]
            np.testing.assert_allclose(got, expected("dense", rows[:, 0].tolist()), atol=1e-6)

            for body in (b"{", b"null", b'{"y": [[1]]}', b'{"x": [[1, 2]]}', b'{"x": [["a"], 1]}'):
                status, reply = await client.ask("POST", "/predict", body)
                assert status == 400 and reply["detail"]
            status, health = await client.ask("GET", "/health")
            assert (status, health["version"]) == (200, 1)
            assert [device["state"] for device in health["devices"].values()] == ["live"]

    asyncio.run(main())


def test_a_reload_fails_no_request_and_a_broken_one_changes_nothing(tmp_path):
    old, new = expected("dense", X), expected("dense_retrained", X)
    assert not np.allclose(old, new, atol=1e-3)

    async def main():
        shutil.copytree(FIXTURES / "dense/model", tmp_path, dirs_exist_ok=True)
        async with serving(tmp_path) as client:
            shutil.copytree(FIXTURES / "dense_retrained/model", tmp_path, dirs_exist_ok=True)
            reload = asyncio.create_task(client.ask("POST", "/reload"))
            while not reload.done():
                for status, reply in await asyncio.gather(*(client.predict(X) for _ in range(4))):
                    assert status == 200
                    assert any(np.allclose(reply["probabilities"], y) for y in (old, new))
            assert reload.result() == (200, {"version": 2})

            (tmp_path / "saved_model.pb").write_bytes(b"")
            status, reply = await client.ask("POST", "/reload")
            assert status == 500 and "truncated" in reply["detail"]
            _, reply = await client.predict(X)
            np.testing.assert_allclose(reply["probabilities"], new, atol=1e-6)

    asyncio.run(main())


@rp.function
def endless(inputs):
    return {"y": rp.while_loop(lambda x: x < 2, np.cos, np.float64(inputs["x"]) * 0)}


@pytest.mark.parametrize("ending", ["timeout", "disconnect"])
def test_the_work_stops_when_it_is_no_longer_wanted(ending):
    async def main():
        async with serving(FIXTURES / "dense/model", 0.1 if ending == "timeout" else 600) as client:
            runtime = client.model.runtime
            client.model.predict = lambda inputs: runtime.run(endless, inputs)
            if ending == "timeout":
                assert (await client.predict(0.5))[0] == 504
            else:
                _, writer = await client.send("POST", "/predict", b'{"x": 0.5}')
                await asyncio.sleep(0.1)
                await until(lambda: runtime.statistics().calls_in_flight)
                writer.close()
            await until(lambda: not runtime.statistics().calls_in_flight)

    asyncio.run(main())
