"""Serves a SavedModel over HTTP, with batching, timeouts, cancellation and hot reload.

pip install fastapi 'uvicorn[standard]'
python examples/service.py path/to/model
curl localhost:8000/predict -d '{"x": [[1, 2, 3, 4]]}'
curl localhost:8000/health
curl -X POST localhost:8000/reload    # after putting a new model at that path
"""

import argparse
import asyncio
import contextlib
import gc

import numpy as np
import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from pydantic_core import from_json, to_json

import repertory as rp

STATUS = {"INVALID_ARGUMENT": 400, "RESOURCE_EXHAUSTED": 503, "UNAVAILABLE": 503}
WATCH_CLIENT_AFTER = 0.05  # Seconds. Most requests are over by then, and are spared a task.


class Model:
    """The version that is being served."""

    def __init__(self, runtime, path):
        self.runtime, self.path, self.version = runtime, path, 0
        self._current = contextlib.AsyncExitStack()
        self._reloading = asyncio.Lock()

    async def reload(self):
        """The old version serves until the new one is warm, and then finishes its calls."""
        async with self._reloading, contextlib.AsyncExitStack() as stack:
            model = await asyncio.to_thread(rp.load_saved_model, self.path)
            signature = model.signatures["serving_default"]
            batcher = await stack.enter_async_context(self.runtime.batcher(signature))
            if all(spec.shape and None not in spec.shape[1:] for spec in signature.inputs.values()):
                await batcher.warm_up({k: one_row(spec) for k, spec in signature.inputs.items()})
            self.predict, self.version = batcher.run, self.version + 1
            old, self._current = self._current, stack.pop_all()
            await old.aclose()

    async def aclose(self):
        await self._current.aclose()

    def health(self):
        statistics = self.runtime.statistics()
        devices = {name: device._asdict() for name, device in statistics.devices.items()}
        return {"version": self.version, "calls": statistics.calls_in_flight, "devices": devices}


def one_row(spec):
    return np.full((1, *spec.shape[1:]), b"" if spec.dtype == object else 0, spec.dtype)


@contextlib.asynccontextmanager
async def open_model(path):
    async with (
        rp.open_runtime(max_calls=1024, on_overload="shed") as runtime,
        contextlib.aclosing(Model(runtime, path)) as model,
    ):
        await model.reload()
        yield model


async def while_wanted(request, seconds, work):
    """Cancel `work` if it takes too long, or if the client goes away."""

    async def watch_client():
        await request.receive()  # Once the body has been read, only a disconnect can come.
        if not timeout.expired():
            timeout.reschedule(0)

    def start_watching():
        watchers.append(asyncio.create_task(watch_client()))

    watchers = [asyncio.get_running_loop().call_later(WATCH_CLIENT_AFTER, start_watching)]
    try:
        async with asyncio.timeout(seconds) as timeout:
            return await work
    except TimeoutError:
        raise HTTPException(504, f"No result within {seconds} seconds") from None
    finally:
        for watcher in watchers:
            watcher.cancel()


def create_app(opened_model, timeout):
    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with opened_model as model:
            gc.collect()  # What loading left behind, now and not during the first requests.
            yield {"model": model}

    async def predict(request):
        try:
            inputs = from_json(await request.body())
        except ValueError as error:
            raise HTTPException(400, f"The body is not JSON: {error}") from None
        outputs = await while_wanted(request, timeout, request.state.model.predict(inputs))
        body = to_json({name: y.tolist() for name, y in outputs.items()}, inf_nan_mode="null")
        return Response(body, media_type="application/json")

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.add_route("/predict", predict, ["POST"])  # A plain route: the model checks its own input.

    @app.get("/health")
    async def health(request: Request):
        return request.state.model.health()

    @app.post("/reload")
    async def reload(request: Request):
        await request.state.model.reload()
        return {"version": request.state.model.version}

    @app.exception_handler(rp.errors.Error)
    async def report(request, error):
        body = to_json({"detail": error.message})
        return Response(body, STATUS.get(error.code.name, 500), media_type="application/json")

    return app


def serve(app, port, log_level="info"):
    gc.freeze()  # Otherwise, collections that walk every module set the tail latency.
    gc.set_threshold(50_000)
    uvicorn.run(app, port=port, access_log=False, log_level=log_level, proxy_headers=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a SavedModel's folder")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--timeout", type=float, default=2.0, help="seconds for each request")
    options = parser.parse_args()
    serve(create_app(open_model(options.model), options.timeout), options.port)
