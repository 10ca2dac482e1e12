"""Which functions a batcher takes, and that each row then gets what it would get alone."""

import contextvars

import numpy as np
import pytest
import trio

import repertory as rp
from repertory.graph import trees
from tests.models.cases import FIXTURES

RNG = np.random.default_rng(0)
W = RNG.normal(size=(6, 6)) / 2
TABLE = RNG.normal(size=(10, 6))
WEIGHTS = rp.Variable(W)
SCALE = contextvars.ContextVar("scale", default=2)
COUNTER = rp.Variable(0.0)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def attention(x):
    n, t, _ = x.shape
    q, k, v = ((x @ (W * s)).reshape(n, t, 2, 3).transpose(0, 2, 1, 3) for s in (1, 2, 3))
    mixed = softmax(q @ k.swapaxes(-1, -2) + np.triu(np.full((t, t), -1e9), 1)) @ v
    return mixed.transpose(0, 2, 1, 3).reshape(n, t, 6)


def unrolled_rnn(x):
    h = np.zeros((len(x), 6))
    for step in x.transpose(1, 0, 2):
        h = np.tanh(step + h @ W)
    return h


def looped_rnn(x):
    steps = x.transpose(1, 0, 2)
    start = (np.int64(0), np.zeros((len(x), 6)))
    return rp.while_loop(
        lambda s: s[0] < 4, lambda s: (s[0] + 1, np.tanh(steps[s[0]] + s[1] @ W)), start
    )[1]


def one_hot(x):
    hot = np.zeros((len(x), 6))
    hot[np.arange(len(x)), x[:, 0].argmax(1)] = 1
    return hot


def overwritten(x):
    y = x.copy()
    y[:, 0] = 1
    y[..., 1:3] *= 2
    return y


def halved_until_small(x):
    return rp.while_loop(lambda x: np.abs(x).max() > 0.1, lambda x: x / 2, x)


def rolled_in_a_loop(x):
    def step(state):
        return state[0] + 1, state[2], state[1][::-1]

    return rp.while_loop(lambda s: s[0] < 3, step, (np.int64(0), x, np.zeros(x.shape)))[1]


def counted(x):
    COUNTER.assign_add(1.0)
    return x


@rp.kernel(outputs=lambda x: x, pure=True)
def opaque(x):
    return x


ACCEPTED = {
    "identity": lambda x: x,
    "mlp": lambda x: softmax(np.maximum(x @ W, 0) @ W + 1),
    "flattened": lambda x: x.reshape(len(x), -1) @ np.tile(W, (4, 1)),
    "merged rows": lambda x: (x.reshape(-1, 6) @ W).reshape(x.shape),
    "merged time-major": lambda x: (x.swapaxes(0, 1) @ W).swapaxes(0, 1),
    "raveled": lambda x: x.ravel(),
    "layer norm": lambda x: (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True),
    "attention": attention,
    "unrolled rnn": unrolled_rnn,
    "looped rnn": looped_rnn,
    "einsum": lambda x: np.einsum("bti,bsi,ij->btj", x, x, W),
    "columns first": lambda x: (W @ x[:, 0].T).T,
    "slices": lambda x: x[:, 1:, ::-2] - x[:, :-1, None, 0],
    "bias column": lambda x: np.concatenate([x[:, 0], np.ones((len(x), 1))], axis=1),
    "stacked": lambda x: np.stack([x[:, 0], x[:, 1] ** 2], axis=-1),
    "sorted": lambda x: (np.sort(x, axis=1), np.argsort(x), np.median(x, axis=2)),
    "quantile": lambda x: np.nanquantile(x, 0.3, axis=1) + np.interp(x[:, 0], [0, 1], [2, 5]),
    "tiled table": lambda x: x.reshape(-1, 6) + np.tile(TABLE[:4], (len(x), 1)),
    "scans": lambda x: np.cumsum(x, axis=1) + np.roll(x, 1, axis=2) + np.flip(x, 1),
    "padded": lambda x: np.pad(x, [(0, 0), (1, 1), (0, 2)]),
    "embedding": lambda x: TABLE[np.abs(x).argmax(-1)],
    "own picks": lambda x: x[np.arange(len(x)), x[:, :, 0].argmax(1)],
    "take along": lambda x: np.take_along_axis(x, np.argsort(x, 1)[:, :2], 1),
    "one hot": one_hot,
    "overwritten": overwritten,
    "solved": lambda x: np.linalg.solve(x @ x.swapaxes(1, 2) + np.eye(4), x),
    "spectrum": lambda x: np.abs(np.fft.rfft(x)),
    "distances": lambda x: np.linalg.norm(x[:, :1] - TABLE, axis=-1),
    "variable": lambda x: x @ WEIGHTS.read(),
    "spread variable": lambda x: np.concatenate(
        [np.broadcast_to(WEIGHTS.read(), (len(x), 6, 6)), x], axis=1
    ),
    "shared branch": lambda x: rp.cond(WEIGHTS.read()[0, 0] > 0, np.sin, np.zeros_like, x),
    "gradient": rp.grad(lambda x: np.tanh(x @ W).sum()),
    "structured": lambda x: {"y": (x * 2, None), "w": W * 2, "zeros": np.zeros(len(x)), "s": "ok"},
}

REFUSED = {
    "centred": (lambda x: x - x.mean(0), "mixes rows"),
    "scaled by the largest": (lambda x: x / x.max(), "mixes rows"),
    "total": (lambda x: x.sum(), "mixes rows"),
    "reversed": (lambda x: x[::-1], "mixes rows"),
    "gram": (lambda x: x[:, 0] @ x[:, 0].T, "mixes rows"),
    "minus the first": (lambda x: x - x[0], "mixes rows"),
    "running total": (lambda x: np.cumsum(x, axis=0), "mixes rows"),
    "sorted": (lambda x: np.sort(x, axis=0), "mixes rows"),
    "rolled": (lambda x: np.roll(x, 1, axis=0), "mixes rows"),
    "pairs": (lambda x: (x[:, None] - x[None]).sum(1), "mixes rows"),
    "first few": (lambda x: x[:5], "mixes rows"),
    "doubled": (lambda x: np.concatenate([x, x]), "mixes rows"),
    "picked from others": (lambda x: x[x[:, 0, 0].argsort()], "mixes rows"),
    "scrambled": (lambda x: x.T.reshape(x.shape), "mixes rows|along axis 0"),
    "rolled in a loop": (rolled_in_a_loop, "mixes rows"),
    "numbered": (lambda x: x + np.arange(len(x))[:, None, None], "position"),
    "noisy": (lambda x: x + rp.random.normal(rp.random.key(0), x.shape), "position"),
    "divided by the count": (lambda x: x / len(x), "number of rows"),
    "counted": (lambda x: (x, len(x)), "number of rows"),
    "summed copies": (
        lambda x: x + np.broadcast_to(WEIGHTS.read()[0], x.shape).sum(0),
        "number of rows",
    ),
    "weights turned": (
        lambda x: x @ (WEIGHTS.read().T if len(x) > 1 else WEIGHTS.read()),
        "number of rows",
    ),
    "described": (lambda x: (x, f"{len(x)} rows"), "number of rows"),
    "special alone": (lambda x: np.sin(x) if len(x) == 1 else np.cos(x), "number of rows"),
    "special when many": (lambda x: x + (len(x) > 4), "number of rows"),
    "special for this call": (lambda x: x * (2 if len(x) == 3 else 3), "number of rows"),
    "window by count": (lambda x: x[:, len(x) % 2], "number of rows"),
    "folded by count": (
        lambda x: x.reshape(len(x), min(len(x), 2), -1).swapaxes(1, 2).reshape(x.shape),
        "number of rows",
    ),
    "squeezed": (lambda x: x.squeeze(), "along axis 0"),
    "transposed": (lambda x: x.T, "along axis 0"),
    "fixed size": (lambda x: x + np.ones((3, 4, 6)), "Cannot batch"),
    "masked": (lambda x: x[x > 0], "keep rows apart"),
    "one branch for all": (lambda x: rp.cond(x.sum() > 0, np.sin, np.cos, x), "all the rows"),
    "one loop for all": (halved_until_small, "all the rows"),
    "stateful": (counted, "stateful"),
    "per caller": (lambda x: x * SCALE.get(), "SCALE, a ContextVar"),
    "calls a kernel": (lambda x: opaque(x) + 1, "assume_independent"),
}


async def all_at_once(batcher, calls):
    results = [None] * len(calls)

    async def call(position):
        results[position] = await batcher.run(*calls[position])

    async with trio.open_nursery() as nursery:
        for position in range(len(calls)):
            nursery.start_soon(call, position)
    return results


def assert_same(got, wanted):
    (mine, structure), (theirs, expected) = trees.flatten(got), trees.flatten(wanted)
    assert structure == expected
    for a, b in zip(mine, theirs, strict=True):
        if isinstance(b, np.ndarray) and b.dtype.kind == "f":
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6, strict=True)
        else:
            np.testing.assert_array_equal(a, b, strict=True)


async def check_batches(fn, calls):
    async with rp.open_runtime() as runtime, runtime.batcher(fn, max_batch_size=4) as batcher:
        await all_at_once(batcher, calls)
        before = batcher.statistics().batches
        results = await all_at_once(batcher, calls)
        assert batcher.statistics().batches == before + 1
        for args, result in zip(calls, results, strict=True):
            assert_same(result, await runtime.run(fn, *args))


@pytest.mark.parametrize("name", ACCEPTED)
async def test_ordinary_code_is_batched(name):
    x = np.random.default_rng(1).normal(size=(4, 4, 6))
    await check_batches(rp.function(ACCEPTED[name]), [(x[:1],), (x[1:3],), (x[3:],)])


@pytest.mark.parametrize("points", [30, 2**15])
async def test_interpolation_is_batched_however_many_points_the_batch_has(points):
    knots, x = np.linspace(0, 1, 100), np.linspace(-1, 2, 4 * points).reshape(4, points)
    function = rp.function(lambda x: np.interp(x.ravel(), knots, knots**2).reshape(x.shape))
    await check_batches(function, [(x[:1],), (x[1:3],), (x[3:],)])


@pytest.mark.parametrize("name", REFUSED)
async def test_what_would_change_a_result_is_refused(name):
    function, reason = REFUSED[name]
    async with (
        rp.open_runtime() as runtime,
        runtime.batcher(rp.function(function), max_batch_size=8) as batcher,
    ):
        with pytest.raises(rp.errors.InvalidArgumentError, match=reason):
            await batcher.run(np.ones((3, 4, 6)))
        assert batcher.statistics().batches == 0


@pytest.mark.parametrize("name", ["centred", "divided by the count", "reversed", "stateful"])
async def test_a_refusal_names_the_line(name):
    function = rp.function(REFUSED[name][0])
    async with rp.open_runtime() as runtime, runtime.batcher(function) as batcher:
        with pytest.raises(rp.errors.InvalidArgumentError, match=r"test_independence\.py"):
            await batcher.run(np.ones((1, 4, 6)))


@pytest.mark.parametrize(
    ("function", "shared"),
    [
        (lambda w, x: x @ w, W),
        (lambda p, x: x @ p["w"] + p["b"], {"w": W, "b": W[:1]}),
        (lambda c, x: ((x[:, None] - c) ** 2).sum(-1), TABLE),
        (lambda w, x: x @ w, np.eye(6, 2)),
        (lambda scale, x: x * scale, 0.5),
        (lambda power, x: x**power, 3),
        (lambda w, x: x @ w.read(), WEIGHTS),
    ],
)
async def test_weights_are_shared_and_not_joined(function, shared):
    await check_batches(rp.function(function), [(shared, TABLE[:2]), (shared, TABLE[2:4])])


async def test_weights_as_long_as_the_call_are_still_shared():
    x = TABLE[:4, :2]
    weights = np.array([[1.0, 2], [3, 4]])
    await check_batches(rp.function(lambda x, w: x @ w), [(x[:2], weights), (x[2:], weights)])


async def test_sharing_an_argument_does_not_hide_mixing():
    function = rp.function(lambda x, y: x - y.mean(0))
    async with rp.open_runtime() as runtime, runtime.batcher(function) as batcher:
        with pytest.raises(rp.errors.InvalidArgumentError, match="mixes rows"):
            await batcher.run(TABLE[:1], TABLE[1:2])


async def test_a_saved_model_is_batched_whatever_its_input_is_made_of():
    signature = rp.load_saved_model(FIXTURES / "dense/model").signatures["serving_default"]
    x = TABLE[:4, :4].astype(np.float32)
    await check_batches(signature, [({"x": x[i : i + 1]},) for i in range(4)])
    await check_batches(signature, [({"x": [row]},) for row in x.tolist()])
