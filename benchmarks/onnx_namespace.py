"""The workloads' vocabulary, recorded as an ONNX graph."""

import functools
import itertools

import numpy as np
from onnx import TensorProto, helper, numpy_helper

_SIMPLE = {
    "abs": "Abs",
    "cos": "Cos",
    "exp": "Exp",
    "log": "Log",
    "maximum": "Max",
    "minimum": "Min",
    "relu": "Relu",
    "sigmoid": "Sigmoid",
    "sin": "Sin",
    "softmax": "Softmax",
    "sqrt": "Sqrt",
    "tanh": "Tanh",
    "where": "Where",
}


def _operator(op, reflected=False):
    if reflected:
        return lambda self, other: self.recorder.add(op, other, self)
    return lambda self, *others: self.recorder.add(op, self, *others)


class _Tensor:
    def __init__(self, recorder, name):
        self.recorder, self.name = recorder, name

    __add__, __radd__ = _operator("Add"), _operator("Add", True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", True)
    __neg__, __matmul__, __gt__ = _operator("Neg"), _operator("MatMul"), _operator("Greater")


class Onnx:
    """A workload that needs more than this raises AttributeError, and runs without this peer."""

    def __init__(self):
        self._names = (f"t{number}" for number in itertools.count())
        self._nodes, self._constants = [], []

    def __getattr__(self, name):
        if name not in _SIMPLE:
            raise AttributeError(f"no ONNX spelling of {name}")
        return functools.partial(self.add, _SIMPLE[name])

    def add(self, op, *inputs, **attributes):
        result = self._tensor()
        names = [self._name_of(item) for item in inputs]
        self._nodes.append(helper.make_node(op, names, [result.name], **attributes))
        return result

    def constant(self, array):
        tensor = self._tensor()
        self._constants.append(numpy_helper.from_array(np.asarray(array), tensor.name))
        return tensor

    def layer_norm(self, x, scale, shift):
        return self.add("LayerNormalization", x, scale, shift)

    def reshape(self, x, shape):
        return self.add("Reshape", x, self.constant(shape))

    def transpose(self, x, axes):
        return self.add("Transpose", x, perm=axes)

    def sum(self, x, axis):
        return self.add("ReduceSum", x, self.constant([axis]), keepdims=0)

    def mean(self, x, axis):
        return self.add("ReduceMean", x, self.constant([axis]), keepdims=0)

    def erf(self, x):
        if self._dtype != np.float32:
            raise TypeError("ONNX Runtime has Erf only for float32")
        return self.add("Erf", x)

    def max(self, x, axis):
        return self.add("ReduceMax", x, self.constant([axis]), keepdims=0)

    def concatenate(self, xs, axis):
        return self.add("Concat", *xs, axis=axis)

    def cumsum(self, x, axis):
        return self.add("CumSum", x, self.constant(axis))

    def take(self, x, indices, axis):
        return self.add("Gather", x, indices, axis=axis)

    def row(self, x, i):
        return self.take(x, i, 0)

    def repeat_steps(self, count, step, state):
        outer, self._nodes = self._nodes, []
        i, going, inner = self._tensor(), self._tensor(), tuple(self._tensor() for _ in state)
        results = [self.add("Identity", item) for item in (going, *step(i, inner))]
        flag = functools.partial(
            helper.make_tensor_value_info, elem_type=TensorProto.BOOL, shape=[]
        )
        counter = helper.make_tensor_value_info(i.name, TensorProto.INT64, [])
        inputs = [counter, flag(going.name), *map(self._floats, inner)]
        outputs = [flag(results[0].name), *map(self._floats, results[1:])]
        body = helper.make_graph(self._nodes, "step", inputs, outputs)
        self._nodes, finals = outer, tuple(self._tensor() for _ in state)
        names = [self.constant(count).name, "", *(item.name for item in state)]
        self._nodes.append(helper.make_node("Loop", names, [t.name for t in finals], body=body))
        return finals

    def model(self, function, args):
        """Record `function` on stand-ins for `args`. Return the bytes, and the input names."""
        self._dtype = args[0].dtype
        if self._dtype.kind != "f":
            raise TypeError("only workloads of floats are recorded")
        tensors = [self._tensor() for _ in args]
        result = function(*tensors)
        inputs = [
            helper.make_tensor_value_info(t.name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for t, a in zip(tensors, args, strict=True)
        ]
        outputs = [
            self._floats(item) for item in (result if isinstance(result, tuple) else [result])
        ]
        graph = helper.make_graph(self._nodes, "workload", inputs, outputs, self._constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
        return model.SerializeToString(), [tensor.name for tensor in tensors]

    def _tensor(self):
        return _Tensor(self, next(self._names))

    def _name_of(self, item):
        return (item if isinstance(item, _Tensor) else self.constant(self._dtype.type(item))).name

    def _floats(self, tensor):
        kind = helper.np_dtype_to_tensor_dtype(self._dtype)
        return helper.make_tensor_value_info(tensor.name, kind, None)
