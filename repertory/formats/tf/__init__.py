"""What it takes to turn TensorFlow's files into functions of ours.

`folder` and `checkpoint` read files, and `decoding` turns messages into values. `functions` cuts
out what a signature reaches and rewrites TensorFlow 1's constructs. `initializing` gives variables
their values, `converting` writes the FunctionDefs, and `signature` is what users call.
"""
