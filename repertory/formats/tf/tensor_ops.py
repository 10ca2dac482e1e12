"""The two ops that read and write serialised tensors, in the form that graphs' constants have."""

from __future__ import annotations

from typing import Any

import numpy as np

from repertory.errors import DataLossError, InvalidArgumentError
from repertory.formats.tf.decoding import Decoder, Unsupported
from repertory.formats.tf.schema import DATA_TYPES, messages
from repertory.graph.op import register
from repertory.graph.tensors import PLAIN, STRING, Array, ArrayNamespace, DType, dtype_name
from repertory.kernels.layout import read_scalar
from repertory.kernels.strings import StringOp


@register("ParseTensor", "serialized: string -> output: out_type", out_type=PLAIN)
class ParseTensor(StringOp):
    out_type: DType
    data_dependent = True

    def kernel(self, xp: ArrayNamespace, serialized: Array) -> Array:
        from google.protobuf.message import DecodeError

        text = read_scalar(serialized, "serialized")
        try:
            tensor = Decoder().tensor(messages().Tensor.FromString(text))
        except (DecodeError, DataLossError, Unsupported) as error:
            raise InvalidArgumentError(
                f"{text!r:.60} is not a tensor from tf.io.serialize_tensor: {error}"
            ) from None
        if tensor.dtype != self.out_type:
            raise InvalidArgumentError(
                f"The tensor holds {dtype_name(tensor.dtype)}, not {dtype_name(self.out_type)}"
            )
        return tensor


@register("SerializeTensor", "tensor: T -> serialized: string", T=PLAIN)
class SerializeTensor(StringOp):
    def infer(self, x: Any) -> tuple[()]:
        return ()

    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        message = messages().Tensor(dtype=DATA_TYPES.index(dtype_name(x.dtype)))
        message.tensor_shape.SetInParent()
        for size in x.shape:
            message.tensor_shape.dim.add(size=size)
        if x.dtype == STRING:
            message.string_val.extend(x.ravel().tolist())
        else:
            message.tensor_content = x.tobytes()
        return np.array(message.SerializeToString(), STRING)
