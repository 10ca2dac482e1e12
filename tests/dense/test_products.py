"""Matrix products in native code: layouts, large shapes, loops, accuracy and memory."""

import ctypes
import mmap

import numpy as np
import pytest

import repertory as rp
from repertory.executors.native import replacing
from repertory.executors.native.dense import forms, packing
from repertory.executors.native.programs import write_program
from repertory.executors.native.target import find_target
from repertory.graph.running import PAUSE, RunContext
from repertory.graph.value import ops
from tests.dense.random_cases import whole_numbers
from tests.native.compiling import (
    assert_same,
    build,
    check,
    compiled,
    finish,
    on_each_cpu,
    program_of,
    run,
    specialized,
)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "flips"),
    [
        (300, 1100, 530, (False, False)),
        (530, 400, 300, (True, True)),
        (1, 1500, 1030, (False, False)),
        (9, 1030, 1500, (False, False)),
        (1500, 1030, 1, (False, False)),
        (1500, 1030, 1, (True, False)),
        (11, 100_003, 13, (True, False)),
        (1, 1_000_003, 1, (False, False)),
        (700, 1, 900, (False, False)),
    ],
)
def test_large_shapes(rows, depth, columns, flips):
    a = whole_numbers(*(rows, depth)[:: -1 if flips[0] else 1])
    b = whole_numbers(*(depth, columns)[:: -1 if flips[1] else 1], seed=1)
    check(lambda a, b: ops.MatMul(a, b, transpose_a=flips[0], transpose_b=flips[1]), a, b)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[::-1, ::-1],
        lambda x: x[::2, ::2],
        lambda x: x[3:23, 1:21],
        lambda x: x.T,
        lambda x: np.broadcast_to(x[0], x.shape),
        lambda x: np.broadcast_to(x[:, :1], x.shape),
    ],
)
async def test_operands_may_be_any_view(view):
    def function(a, b):
        return view(a) @ view(b), view(a)[0] @ view(b), view(a) @ view(b)[:, 1]

    a, b = whole_numbers(40, 40), whole_numbers(40, 40, seed=1)
    async with rp.open_runtime() as runtime:
        with rp.run_options(compile_first=True):
            assert_same(await runtime.run(rp.function(function), a, b), function(a, b))


@pytest.mark.parametrize("equation", ["bqhd,bkhd->bhqk", "abcd,ebcd->ae", "abcd,abcd->ac"])
def test_einsum(equation):
    x, y = whole_numbers(2, 19, 3, 20), whole_numbers(2, 19, 3, 20, seed=1)
    check(lambda x, y: ops.Einsum([x, y], equation=equation), x, y)


def test_attention_is_one_call():
    def function(x, w):
        heads = ops.Transpose(ops.Reshape(ops.MatMul(x, w), [150, 3, 32]), [1, 0, 2])
        weights = ops.Softmax(ops.BatchMatMulV2(heads, heads, adj_y=True) * 0.01)
        return ops.BatchMatMulV2(weights, heads)

    check(function, normal(150, 64), normal(64, 96) / 8, rtol=1e-4, atol=1e-5)


async def test_a_recurrence_with_weights_that_are_arguments():
    def function(xs, h, u):
        def step(state):
            i, h = state
            return i + 1, np.tanh(xs[i] + h @ u.T)

        return rp.while_loop(lambda state: state[0] < len(xs), step, (np.int32(0), h))[1]

    arrays = normal(20, 30, 48), normal(30, 48), normal(48, 48) / 10
    async with rp.open_runtime() as runtime:
        with rp.run_options(compile_first=True):
            result = await runtime.run(rp.function(function), *arrays)
    assert_same([result], [function(*arrays)], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("columns", [1, 40])
def test_long_sums_stay_accurate(columns):
    a, b = np.full((1, 200_000), 0.1, np.float32), np.ones((200_000, columns), np.float32)
    (result,) = run(compiled(specialized(build(ops.MatMul, a, b))), a, b)
    np.testing.assert_allclose(result, 20_000, rtol=2e-5)


def test_results_do_not_depend_on_the_number_of_threads(monkeypatch):
    a, b = normal(70, 3000), normal(3000, 90)
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(replacing, "thread_count", lambda threads=threads: threads)
        results.append(run(compiled(specialized(build(ops.MatMul, a, b))), a, b))
    assert_same(*results)


def test_a_large_product_pauses():
    a = np.ones((1500, 1500), np.float32)
    context = RunContext()
    context.deadline = 0
    steps = program_of(compiled(specialized(build(ops.MatMul, a, a)))).steps(context, a, a)
    assert next(steps) is PAUSE
    assert (finish(steps)[0] == 1500).all()


@pytest.mark.parametrize("flips", [False, True])
def test_a_symmetric_product_is_mirrored(flips):
    def square(x):
        return ops.MatMul(x, x, transpose_a=flips, transpose_b=not flips)

    check(square, whole_numbers(150, 131))
    x = normal(150, 131)
    (result,) = run(compiled(specialized(build(square, x))), x)
    np.testing.assert_array_equal(result, result.T)


@pytest.mark.parametrize("batch", [(), (9,)])
def test_a_large_argument_is_packed_a_slab_at_a_time(monkeypatch, batch):
    monkeypatch.setattr(forms, "_SLAB_BYTES", 2**16)
    a, b = whole_numbers(*batch, 64, 300), whole_numbers(*batch, 300, 1001, seed=1)
    graph = check(lambda a, b: ops.BatchMatMulV2(a, b), a, b)
    _, driver, _, _ = write_program(graph.body[0].op.program.region, find_target(), 1)
    assert 0 < driver.frame_bytes < b.nbytes / 3


def test_programs_for_different_shapes_share_packed_weights():
    weights, before = normal(37, 16), set(packing._packed)
    programs = [
        check(lambda x: ops.MatMul(x, weights), normal(rows, 37), rtol=1e-4, atol=1e-5)
        for rows in (64, 65)
    ]
    assert len(programs) == 2
    assert len(set(packing._packed) - before) == 1


def before_a_guard_page(array):
    """A copy whose last byte is the last that can be read."""
    room = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(memory.ctypes.data + room)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = memory[room - array.nbytes : room].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@on_each_cpu
@pytest.mark.parametrize("flips", [False, True])
def test_partial_vectors_read_nothing_past_an_array(flips, cpu):
    a, b = before_a_guard_page(whole_numbers(1, 43)), before_a_guard_page(whole_numbers(43, 43))
    check(lambda a, b: ops.MatMul(a, b, transpose_b=flips), a, b, cpu=cpu)
