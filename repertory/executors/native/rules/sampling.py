"""The stateless random ops."""

from __future__ import annotations

import math

from repertory.executors.native import draws
from repertory.executors.native.draws import UINT64, Draw, Sampler
from repertory.executors.native.plan import Plan, UnsupportedError, require_known, rule, shape_of
from repertory.executors.native.views import View
from repertory.graph.graph import Node
from repertory.graph.tensors import BOOL, DType
from repertory.kernels.random import check_algorithm

_SAMPLERS = {
    "StatelessRandomUniform": draws.uniform,
    "StatelessRandomNormal": draws.normal,
    "StatelessRandomUniformFullInt": draws.bits,
}


def _stream(plan: Plan, seed_or_key: View, *others: View) -> list[View]:
    """The words that `Draw` takes."""
    if not others and seed_or_key.shape == (2,):
        words = [seed_or_key.slice(0, i, 1) for i in (0, 1)]
    elif others and (seed_or_key.shape, others[0].shape) == ((1,), (2,)):
        check_algorithm(require_known(others[1]))
        words = [seed_or_key, *(others[0].slice(0, i, 1) for i in (0, 1))]
    else:
        raise UnsupportedError
    return [x if x.dtype.itemsize == 8 else plan.compute("Cast", x, dtype=UINT64) for x in words]


def _draw(plan: Plan, node: Node, sampler: Sampler, dtype: DType, stream: list[View]) -> View:
    if dtype.itemsize < 4:
        raise UnsupportedError
    count, each_block = math.prod(shape_of(node)), 16 // dtype.itemsize
    samples = plan.new(dtype, [-(-count // each_block) * each_block])
    plan.add(Draw(sampler, stream, samples, plan.target.vector_bytes // 2))
    return plan.reshape(samples.slice(0, 0, count), shape_of(node))


@rule(" ".join(f"{name} {name}V2" for name in _SAMPLERS))
def _samples(plan: Plan, node: Node, shape: View, *source: View) -> View:
    sampler = _SAMPLERS[node.kind.removesuffix("V2")]
    return _draw(plan, node, sampler, node.specs[0].dtype, _stream(plan, *source))


@rule("StatelessRandomUniformInt StatelessRandomUniformIntV2")
def _integers(plan: Plan, node: Node, shape: View, *inputs: View) -> View:
    *source, low, high = inputs
    if low.shape or high.shape:
        raise UnsupportedError
    unsigned = draws.UINT64 if low.dtype.itemsize == 8 else draws.UINT32
    plan.compute("require", plan.compute("Less", low, high, dtype=BOOL))
    start, end = (plan.compute("Cast", bound, dtype=unsigned) for bound in (low, high))
    words = _draw(plan, node, draws.bits, unsigned, _stream(plan, *source))
    offsets = plan.compute("TruncateMod", words, plan.compute("Sub", end, start))
    return plan.compute("AddV2", offsets, start, dtype=low.dtype)
