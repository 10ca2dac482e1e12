"""TensorFlow 1's fused LSTM and GRU cells, built from the ops that the compiler knows."""

from __future__ import annotations

from typing import Any

from repertory.graph.builder import Builder
from repertory.graph.op import Op, register
from repertory.graph.tensors import FLOATING, INT32, TensorSpec
from repertory.graph.value import Value, ops
from repertory.kernels.elementwise import cast
from repertory.kernels.layout import size_along
from repertory.kernels.shape_patterns import expect_shapes
from repertory.kernels.slicing import strided_slice

_LSTM = (
    "x: T, cs_prev: T, h_prev: T, w: T, wci: T, wcf: T, wco: T, b: T -> "
    "i: T, cs: T, f: T, o: T, ci: T, co: T, h: T"
)
_RESULTS = 7


def _affine(x: Value, h: Value, weights: Value, bias: Value) -> Any:
    return ops.BiasAdd(ops.MatMul(ops.ConcatV2([x, h], 1), weights), bias)


class _Lstm(Op):
    forget_bias: float = 1.0
    cell_clip: float = 3.0
    use_peephole: bool = False

    def step(self, gates: Value, cell: Value, peepholes: Any) -> list[Value]:
        keep, new, forget, show = ops.Split(1, gates, num_split=4)
        if self.definition.name.endswith("V2"):
            new, forget = forget, new
        if self.use_peephole:
            keep, forget = keep + cell * peepholes[0], forget + cell * peepholes[1]
        keep, new, forget = ops.Sigmoid(keep), ops.Tanh(new), ops.Sigmoid(forget + self.forget_bias)
        cell = new * keep + cell * forget
        if self.cell_clip > 0:
            cell = ops.Minimum(ops.Maximum(cell, -self.cell_clip), self.cell_clip)
        show = ops.Sigmoid(show + cell * peepholes[2] if self.use_peephole else show)
        squashed = ops.Tanh(cell)
        return [keep, cell, forget, show, new, squashed, squashed * show]


@register("LSTMBlockCell", _LSTM, T=FLOATING)
class LstmCell(_Lstm):
    def expand(self, x: Value, cell: Value, h: Value, weights: Value, *vectors: Value) -> Any:
        cell = expect_shapes(self, "nc,nc,ni", cell, h, x)
        return self.step(_affine(x, h, weights, vectors[3]), cell, vectors[:3])


@register("BlockLSTM", f"seq_len_max: int64, {_LSTM}", T=FLOATING)
@register("BlockLSTMV2", f"seq_len_max: int64, {_LSTM}", T=FLOATING, cell_clip=0.0, forget_bias=0.0)
class Lstm(_Lstm):
    """Steps from `seq_len_max` on give zeros."""

    def expand(self, limit: Value, x: Value, cell: Value, h: Value, *parameters: Value) -> Any:
        weights, *peepholes, bias = parameters
        cell = expect_shapes(self, "nc,nc,tni,", cell, h, x, limit)
        depth, item_shape = size_along(x, 2), ops.Shape(cell)
        # What the inputs add to the gates is one large product, which need not wait for the loop.
        driven = ops.BatchMatMulV2(x, strided_slice(weights, [slice(None, depth)])) + bias
        blank = ops.TensorListReserve(item_shape, size_along(x, 0, INT32), element_dtype=self.dtype)
        state = [x.builder.constant(0, INT32), cell, h, *[blank] * _RESULTS]
        fixed = [cast(limit, INT32), driven, strided_slice(weights, [slice(depth, None)])]
        fixed += peepholes
        cond, body = self._loop([TensorSpec(v.dtype) for v in state + fixed], x.builder.lower)
        lists = ops.While(state + fixed, cond=cond, body=body)[3 : len(state)]
        return [ops.TensorListStack(items, item_shape, element_dtype=self.dtype) for items in lists]

    @property
    def dtype(self) -> Any:
        return self.output_dtypes[0]

    def infer(self, limit: Value, x: Value, cell: Value, *others: Value) -> Any:
        return [(x.shape[0], *cell.shape)] * _RESULTS

    def _loop(self, specs: list[TensorSpec], lower: bool) -> Any:
        cond, body = Builder(lower=lower), Builder(lower=lower)
        tested = [cond.argument("state", spec) for spec in specs]
        more = ops.Less(tested[0], tested[3 + _RESULTS])
        time, cell, h, *others = [body.argument("state", spec) for spec in specs]
        lists, fixed = others[:_RESULTS], others[_RESULTS:]
        _, driven, recurrent, *peepholes = fixed
        gates = ops.GatherV2(driven, time, 0) + ops.MatMul(h, recurrent)
        results = self.step(gates, cell, peepholes)
        lists = [ops.TensorListSetItem(a, time, b) for a, b in zip(lists, results, strict=True)]
        state = [time + 1, results[1], results[-1], *lists, *fixed]
        return cond.finish("lstm_continues", [more]), body.finish("lstm_step", state)


@register(
    "GRUBlockCell",
    "x: T, h_prev: T, w_ru: T, w_c: T, b_ru: T, b_c: T -> r: T, u: T, c: T, h: T",
    T=FLOATING,
)
class GruCell(Op):
    def expand(self, x: Value, h: Value, *parameters: Value) -> list[Value]:
        gate_weights, weights, gate_bias, bias = parameters
        h = expect_shapes(self, "nc,ni,c", h, x, bias)
        gates = ops.Sigmoid(_affine(x, h, gate_weights, gate_bias))
        reset, update = ops.Split(1, gates, num_split=2)
        new = ops.Tanh(_affine(x, h * reset, weights, bias))
        return [reset, update, new, update * (h - new) + new]
