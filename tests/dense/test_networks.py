"""Random stacks of layers, large enough that their steps are chained and shared out."""

import pytest

from repertory.executors.native import replacing
from repertory.graph.value import ops
from tests.dense.random_cases import Case, whole_numbers
from tests.native.compiling import check


class Network(Case):
    """Each layer is clipped to small whole numbers again, so that its sums stay exact."""

    def weights(self, *shape):
        return whole_numbers(*shape, dtype=self.dtype, seed=self.rng.integers(2**31))

    def width(self):
        return self.pick([1, 3, 8, 16, 24, 40, 64])

    def strides(self):
        step = self.pick([1, 1, 1, 2])
        return {"strides": [1, step, step, 1], "padding": "SAME"}

    def convolved(self, x):
        size = self.pick([1, 1, 3])
        return ops.Conv2D(x, self.weights(size, size, x.shape[-1], self.width()), **self.strides())

    def depthwise(self, x):
        return ops.DepthwiseConv2dNative(x, self.weights(3, 3, x.shape[-1], 1), **self.strides())

    def pooled(self, x):
        return ops.MaxPool(x, ksize=[1, 2, 2, 1], **self.strides())

    def residual(self, x):
        rows, width = ops.Reshape(x, [-1, x.shape[-1]]), self.width()
        hidden = ops.Relu6(ops.MatMul(rows, self.weights(x.shape[-1], width)))
        return x + ops.Reshape(ops.MatMul(hidden, self.weights(width, x.shape[-1])), x.shape)

    def attended(self, x):
        scores = ops.BatchMatMulV2(x, x, adj_y=True)
        return ops.BatchMatMulV2(ops.Relu6(scores - ops.Max(scores, 3, keep_dims=True) + 4), x)

    def joined(self, x):
        return ops.ConcatV2([x, self.residual(x)], 3)

    def transposed(self, x):
        return ops.Transpose(x, self.pick([[0, 2, 1, 3], [0, 1, 3, 2]]))

    def layers(self, x):
        kinds = [self.convolved] * 3 + [self.depthwise, self.pooled, self.residual, self.attended]
        for _ in range(5):
            y = self.pick([*kinds, self.joined, self.transposed])(x)
            x = ops.Minimum(ops.Maximum(y + self.weights(y.shape[-1]), -5), 5)
        return x


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "seeds", [range(4), pytest.param(range(4, 40), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_matches_numpy(seeds, threads, monkeypatch):
    monkeypatch.setattr(replacing, "thread_count", lambda: threads)
    for seed in seeds:
        network = Network([seed, threads])
        image = [network.pick([14, 28, 31, 48]) for _ in range(2)]
        check(network.layers, network.weights(network.pick([1, 2, 3]), *image, network.width()))
