"""The shape of gradient graphs, on which their speed depends."""

from collections import Counter

import numpy as np

import repertory as rp
from repertory.extend import graph_of
from tests.gradients.programs import PROGRAMS


def gradient_graph(name):
    function, args = PROGRAMS[name]
    return graph_of(rp.grad(lambda *args: function(np, rp, *args), range(len(args))), *args)


def test_a_network_needs_three_products_a_layer_and_nothing_about_shapes():
    kinds = Counter(node.kind for node in gradient_graph("classifier").walk())
    assert kinds["MatMul"] == 6
    assert not kinds.keys() & {"Shape", "Transpose", "ZerosLike", "EnsureShape", "_SumToShape"}


def test_a_loop_adds_only_to_the_elements_that_it_read():
    (backward,) = [g for g in gradient_graph("lookups").graphs() if g.name.endswith("backward")]
    whole = {n.kind for n in backward.body if n.specs[0].shape in [(9, 2), (3, 9)]}
    assert whole == {"TensorScatterAdd", "_IndexUpdate"}


def test_a_branch_of_known_shapes_needs_no_tape():
    assert not any("Tape" in node.kind for node in gradient_graph("branches").walk())
