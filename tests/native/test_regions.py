"""What goes native, and that its results are NumPy's to the bit."""

import itertools
import math

import numpy as np
import pytest

from repertory.errors import InvalidArgumentError
from repertory.executors.compiler_thread import compiler
from repertory.executors.generated import generate
from repertory.graph.value import ops
from repertory.kernels.slicing import strided_slice
from tests.native.compiling import (
    assert_same,
    build,
    check,
    compile_graph,
    compiled,
    kinds,
    on_each_cpu,
    peak_bytes,
    run,
    specialized,
)
from tests.native.test_accuracy import specials, ufunc

RNG = np.random.default_rng(0)
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]


def floats(*shape, dtype=np.float32):
    return RNG.standard_normal(shape).astype(dtype)


def awkward_pairs(dtype):
    if np.dtype(dtype).kind == "f":
        values = np.concatenate([specials(dtype), floats(8, dtype=dtype)])
    else:
        least, greatest = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = np.array([0, 1, 2, 7, 63, 64, -1, -2, -7]).astype(dtype)
        values = np.concatenate([values, np.array([least, least + 1, greatest], dtype)])
    return np.reshape(np.meshgrid(values, values), (2, -1))


def applying(names, *operands):
    return [getattr(ops, name)(*operands) for name in names.split()]


@on_each_cpu
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_float_arithmetic_is_exact(dtype, cpu):
    def function(x, y):
        signed = applying("AddV2 Sub Mul RealDiv FloorDiv FloorMod TruncateDiv TruncateMod", x, y)
        signed += [x * y + x, *applying("Neg Abs Sign Floor Ceil Round Sqrt", x)]
        others = applying("Maximum Minimum Less GreaterEqual Equal NotEqual", x, y)
        others += [ops.Maximum(x, 0), ops.Minimum(1, x), *applying("IsNan IsInf IsFinite", x)]
        return [*signed, *(1 / value for value in signed), *others]  # 1 / x shows a zero's sign.

    check(function, *awkward_pairs(dtype), cpu=cpu)


@on_each_cpu
@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64", "uint64"])
def test_integer_arithmetic_never_traps(dtype, cpu):
    def function(x, y):
        divisor = ops.SelectV2(ops.Equal(y, 0), 3, y)
        return [
            *applying("FloorDiv FloorMod TruncateDiv TruncateMod", x, divisor),
            *applying("Mul LeftShift RightShift Maximum Less BitwiseXor", x, y),
            *applying("Neg Abs Sign Invert PopulationCount", x),
            ops.Pow(x, ops.Maximum(y, 0)),
        ]

    check(function, *awkward_pairs(dtype), cpu=cpu)


@on_each_cpu
@pytest.mark.parametrize("source", ["bool", "int8", "uint32", "int64", "uint64", "float64"])
def test_casts(source, cpu):
    values = np.array([0, 1, 1.5, 2.5, 100, 127]).astype(source)
    if values.dtype.kind in "iu":
        values = awkward_pairs(source)[0]
    targets = ["bool", "float32", "float64", *INTEGERS]
    check(lambda x: [ops.Cast(x, DstT=np.dtype(t)) for t in targets], values, cpu=cpu)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_floats_out_of_range_cast_as_in_numpy(dtype):
    check(lambda x: [ops.Cast(x, DstT=np.dtype(t)) for t in ("int32", "int64")], specials(dtype))


def test_any_nonzero_byte_is_true():
    flags = np.array([0, 1, 2, 255], np.uint8).view(bool)
    check(lambda c, x: ops.SelectV2(c, x, 0), flags, floats(4))


@pytest.mark.parametrize("size", [5, 300_000])
@pytest.mark.parametrize(
    ("name", "bad", "message"),
    [("FloorDiv", 0, "division by zero"), ("Pow", -1, "negative"), ("GatherV2", -1, "-1")],
)
def test_errors_are_the_kernels_own(name, bad, message, size):
    def function(x, y):
        return getattr(ops, name)(x + 1, y, *[0] * (name == "GatherV2"), name="culprit") * 2

    x, y = np.ones((2, size), np.int32)
    graph = check(function, x, y)
    y[-2] = bad
    with pytest.raises(InvalidArgumentError, match=f"(?s){message}.*'culprit'"):
        run(graph, x, y)


def test_inputs_may_have_any_layout():
    x = floats(6, 10)
    graph = check(lambda x, s: x * s + 1, x, np.float32(2))
    misaligned = np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape)
    for given in x[::-1], floats(10, 6).T, misaligned, np.broadcast_to(x[0], x.shape):
        assert_same(run(graph, given, np.float32(2)), [given * 2 + 1])


def test_large_inputs_are_read_where_they_lie():
    x = floats(600, 400)
    graph = check(lambda x: [x * 2 + 1, ops.Max(x, 0)], x)
    misaligned = np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(400, 600)
    windows = np.lib.stride_tricks.sliding_window_view(floats(999), 400)
    strided = [x[::-1, ::-1], floats(400, 600).T, floats(600, 800)[:, ::2], windows]
    for given in *strided, np.broadcast_to(x[0], x.shape), misaligned.T, x.astype(">f4")[::-1]:
        for _ in range(2):
            assert_same(run(graph, given), [given * 2 + 1, given.max(0)])
            compiler.join(60)
    assert run(graph, strided[1])[0].flags.f_contiguous
    assert all(peak_bytes(graph, given, generate) < 1.5 * x.nbytes for given in strided)


def test_a_huge_broadcast_is_never_copied():
    x = np.broadcast_to(floats(3000), (4000, 3000))
    graph = compiled(specialized(build(lambda x: ops.Max(x, 1) + 1, x)))
    for _ in range(2):
        assert peak_bytes(graph, x, generate) < x.nbytes / 10
        compiler.join(60)
    assert_same(run(graph, x), [x.max(1) + 1])


def test_empty_tensors_are_left_to_numpy():
    def function(x, y):
        return ops.Sum(x * y + 1, 0) * y - 2, ops.ConcatV2([x, ops.ExpandDims(y, 0) * 2], 0)

    check(function, floats(0, 5), floats(5), whole=False)


def test_an_input_of_another_shape_is_not_trusted():
    graph = check(lambda x: x * x + 1, floats(1000))
    assert_same(run(graph, np.ones(3, np.float32)), [np.full(3, 2, np.float32)])


def test_results_are_separate_arrays_that_own_their_memory():
    x = floats(8)
    graph = check(lambda x: [x * x + 1, ops.Reshape(x * x + 1, [2, 4])], x)
    results = [*run(graph, x), *run(graph, x)]
    assert all(result.flags.owndata and result.flags.writeable for result in results)
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations(results, 2))


def test_numpy_keeps_what_it_does_as_quickly():
    small, large = floats(100), floats(400, 400)
    assert kinds(compile_graph(specialized(build(ops.Neg, small)))) == ["Neg"]
    view = specialized(build(lambda x: ops._Sort(ops.Transpose(x, [1, 0])), large))
    assert kinds(compile_graph(view)) == ["Transpose", "_Sort"]


def test_a_large_view_that_is_a_result_is_copied_natively():
    check(lambda x: ops.Reshape(ops.Transpose(x, [1, 0]), [-1]), floats(256, 512))


@on_each_cpu
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_remainders_of_floats_are_exact(dtype, cpu):
    def function(x, y):
        results = [
            ops.FloorMod(x, y),
            *(ufunc(name)(x, y) for name in ("floor_divide", "copysign")),
        ]
        return [*results, *(1 / value for value in results), ufunc("signbit", bool)(x)]

    y = floats(6000, dtype=dtype)
    nearly_multiples = y * (2 ** RNG.uniform(0, 22, len(y))).round().astype(dtype)
    pairs = [[floats(len(y), dtype=dtype) * 9, y], [nearly_multiples, y], awkward_pairs(dtype)]
    check(function, *np.concatenate(pairs, axis=1), cpu=cpu)


@on_each_cpu
@pytest.mark.parametrize("dtype", ["int16", "uint32", "int64"])
def test_quotients_next_to_whole_numbers_are_exact(dtype, cpu):
    bits = np.iinfo(dtype).bits - 1
    sizes = np.linspace(2, bits, 4096, endpoint=False)
    y = (2 ** (sizes * RNG.random(len(sizes)))).astype(dtype)
    x = (2**sizes).astype(dtype) // y * y - RNG.integers(0, 2, len(y), dtype)
    check(lambda x, y: [ops.FloorDiv(x, y), ops.FloorMod(x, 7), ops.FloorDiv(x, 8)], x, y, cpu=cpu)


def test_segments_leave_out_negative_ids_and_refuse_large_ones():
    data, ids = floats(500, 19), RNG.integers(-2, 7, 500)
    graph = check(lambda data, ids: ops.UnsortedSegmentSum(data, ids, 7), data, ids)
    ids[-1] = 7
    with pytest.raises(InvalidArgumentError, match="7"):
        run(graph, data, ids)


@on_each_cpu
@pytest.mark.parametrize("shape", [(2048, 1600), (2049, 1601)])
def test_results_that_bypass_the_cache(shape, cpu):
    x = np.resize(floats(1001), shape)
    check(lambda x: [x * x + 1, x - ops.Max(x, 1, keep_dims=True)], x, cpu=cpu)


def test_a_long_chain_is_one_call():
    def function(x):
        for step in range(200):
            x = ops.Abs(x * (0.9 + step / 1000) - 0.25)
        return x

    check(function, floats(70))


@on_each_cpu
def test_stencils_and_transposes(cpu):
    def function(x):
        ahead, behind = (strided_slice(x, (slice(a, b),)) for a, b in ((2, None), (None, -2)))
        return ops.Transpose(ahead - behind, [1, 0]) * 2, ops.MirrorPad(
            x, [[1, 2]] * 2, mode="REFLECT"
        )

    check(function, floats(301, 259), cpu=cpu)


@on_each_cpu
@pytest.mark.parametrize("shape", [(700, 1001), (50_001, 3), (2, 200_001), (7, 40, 10)])
def test_softmax_and_layer_norm(shape, cpu):
    def function(x, scale):
        centred = x - ops.Mean(x, -1, keep_dims=True)
        spread = ops.Rsqrt(ops.Mean(centred * centred, -1, keep_dims=True) + 0.1)
        return ops.Softmax(x), centred * spread * scale

    check(function, floats(*shape), floats(shape[-1]), cpu=cpu, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((2_000_003,), 0), ((2, 1_000_001), 1), ((500_001, 3), 0), ((30_000, 70), 0)],
)
def test_long_sums_are_accurate(shape, axis):
    x = np.full(shape, 0.1, np.float32)
    (total,) = run(compiled(specialized(build(lambda x: ops.Sum(x, axis), x))), x)
    np.testing.assert_allclose(total, x.sum(axis, np.float64), rtol=5e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(1_000_003,), (9, 30_000), (300, 1000)])
def test_sums_are_as_accurate_as_pairwise_ones(shape, dtype):
    x = np.stack([np.full(shape, 0.1), RNG.random(shape)]).astype(dtype)
    (total,) = run(compiled(specialized(build(lambda x: ops.Sum(x, -1), x))), x)
    exact = np.apply_along_axis(math.fsum, -1, x)
    worst, numpys = (abs(found / exact - 1).max() for found in (total, x.sum(-1)))
    assert worst <= max(numpys, 2 * np.finfo(dtype).eps)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_long_running_total_is_numpys_to_the_bit(reverse):
    check(lambda x: ops.Cumsum(x * x, 0, reverse=reverse) + 1, floats(1_500_001))


def test_long_sums_keep_infinities():
    x = np.ones((4, 20_000), np.float32)
    x[0, 5], x[1, 5], x[2, [5, 9000]], x[3] = np.inf, np.nan, [np.inf, -np.inf], -3e38
    check(lambda x: ops.Sum(x, 1), x)


@pytest.mark.parametrize("axes", [[0], [1], [0, 1]])
def test_nan_wins_an_extreme(axes):
    x = floats(600, 203)
    x[599, 202] = x[3, 5] = np.nan
    check(lambda x: [ops.Max(x, axes), ops.Min(x, axes), ops._ArgMax(x, axes[0])], x)


@pytest.mark.parametrize(("shape", "axis"), [((6, 5003), 1), ((70_001, 6), 0)])
def test_a_long_search_finds_the_first_extreme(shape, axis):
    x = floats(*shape)
    rows = np.moveaxis(x, axis, 1)
    rows[0, -1] = rows[1, [900, 901, 4000, -2]] = rows[2, 5] = 9
    rows[2, [3000, -1]] = rows[3] = np.nan
    rows[4] = -np.inf
    check(lambda x: [ops._ArgMax(x, axis), ops._ArgMin(x, axis), ops.ArgMax(x, axis)], x)
