import shutil
from xml.etree import ElementTree

import numpy as np
import pytest

import repertory as rp
from tests.models.cases import FIXTURES

pytest.importorskip("graphviz", reason="drawing needs the draw extra")
pytestmark = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz's dot is not installed")


def texts(drawing):
    svg = ElementTree.fromstring(drawing.pipe(format="svg"))
    return [element.text for element in svg.iter("{http://www.w3.org/2000/svg}text")]


@rp.function
def shrink(x, w):
    return rp.while_loop(lambda y: y.max() > 1, lambda y: np.tanh(y) * 0.5, x @ w)


def test_a_traced_function_is_drawn_with_its_shapes_and_its_loop():
    shown = texts(rp.draw(shrink, np.ones((2, 3)), np.ones((3, 5))))
    assert {"shrink", "x", "w", "MatMul", "float64[2,5]", "cond", "body", "Tanh"} <= set(shown)
    assert "Mul(·, 0.5)" in shown


def test_a_signature_is_drawn_with_its_names_and_with_example_shapes():
    signature = rp.load_saved_model(FIXTURES / "dense/model").signatures["serving_default"]
    assert {"x", "float32[?,4]", "probabilities", "Softmax"} <= set(texts(rp.draw(signature)))
    assert "float32[7,3]" in texts(rp.draw(signature, np.ones((7, 4), np.float32)))


async def test_definitions_handles_and_kernels():
    library = rp.testing.library()
    assert any(text.startswith("XTimesTwo") for text in texts(rp.draw(library["XTimesFour"])))
    async with rp.open_runtime(library=library) as runtime:
        handle = await runtime.instantiate("XTimesFour", {"T": np.float32})
        assert texts(rp.draw(handle)).count("Mul(·, 2)") == 2
    assert "sqrt" in texts(rp.draw(rp.kernel(np.sqrt), np.ones(2)))


def test_a_notebook_gets_a_picture():
    bundle = rp.draw(shrink, np.ones((2, 3)), np.ones((3, 5)))._repr_mimebundle_()
    assert "<svg" in bundle["image/svg+xml"]


@pytest.mark.parametrize(
    "name",
    ['"]; a -> b [label="', "<<b>bold</b>>", "\\N\\G\\l", "ends in \\", "&lt;{a|b}", "ü\x00"],
)
def test_users_text_stays_text(name):
    node = rp.node(name, "Neg", "x", T=np.float32)._replace(source=name)
    definition = rp.FunctionDef(name, "x: float -> y: float", [node], {name: f"{name}:y"})
    assert texts(rp.draw(definition)).count(name.replace("\x00", "�")) == 2


def test_what_cannot_be_drawn_says_why():
    with pytest.raises(rp.errors.InvalidArgumentError, match=r"rp\.function"):
        rp.draw(np.tanh)
    with pytest.raises(rp.errors.InvalidArgumentError, match="signatures"):
        rp.draw(rp.load_saved_model(FIXTURES / "dense/model"))
    with pytest.raises(Exception, match="example arguments"):
        rp.draw(shrink)
    nodes = [rp.node(f"n{i}", "Neg", "x") for i in range(3001)]
    with pytest.raises(rp.errors.InvalidArgumentError, match="too many"):
        rp.draw(rp.FunctionDef("Wide", "x: float -> y: float", nodes))
