"""TensorFlow's files, and our own msgpack form of a library."""

from repertory.graph.op import defer

defer(f"{__name__}.tf.stablehlo", "XlaCallModule")
defer(f"{__name__}.tf.tensor_ops", "ParseTensor SerializeTensor")
