"""TensorFlow's files, and our own msgpack form of a library."""
