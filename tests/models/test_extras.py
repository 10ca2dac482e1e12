"""Models that need an optional package: SentencePiece's tokenizers, and programs from JAX."""

import importlib.util

import numpy as np
import pytest

import repertory as rp
from repertory import errors
from repertory.executors.evaluate import evaluate
from tests.models.cases import FIXTURES, Case
from tests.models.recipes import FIXTURES_WITH_EXTRAS
from tests.ops import case


@pytest.mark.slow
@pytest.mark.parametrize(("name", "package"), FIXTURES_WITH_EXTRAS.items())
async def test_here_and_on_a_worker(name, package):
    pytest.importorskip(package)
    async with rp.open_runtime(workers=1) as runtime:
        for target in (None, "/job:worker/task:0"):
            await Case(FIXTURES / "with_extras" / name).run(runtime, target, rounds=2)


@pytest.mark.parametrize(("name", "package"), FIXTURES_WITH_EXTRAS.items())
async def test_a_missing_package_is_named(name, package, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if n == package else find(n))
    async with rp.open_runtime() as runtime:
        with pytest.raises(errors.UnimplementedError, match=r"pip install 'repertory\[(text|xla)"):
            await Case(FIXTURES / "with_extras" / name).run(runtime)


def call_module(module, *args):
    attrs = {"module": np.frombuffer(module, np.uint8), "Sout": [[2]], "Tout": [np.float32]}
    return evaluate(*case.build(case.Case("XlaCallModule", [list(args)], attrs)))


def serialized(operation):
    mlir = pytest.importorskip("jax.extend.mlir")
    text = f"""func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {{
        %y = {operation}(%x) : (tensor<2xf32>) -> tensor<2xf32>
        return %y : tensor<2xf32>
    }}"""
    return mlir.serialize_portable_artifact(text, "1.0.0")


@pytest.mark.slow
def test_programs_that_cannot_run():
    x, negate = np.float32([1, 2]), serialized('"stablehlo.negate"')
    assert call_module(negate, x)[0].tolist() == [-1, -2]
    with pytest.raises(errors.UnimplementedError, match="calls out to xla_python_cpu_callback"):
        call_module(serialized("stablehlo.custom_call @xla_python_cpu_callback"), x)
    for module, given in ((negate[:-9], x), (negate, x[:1])):
        with pytest.raises(errors.InvalidArgumentError, match="XLA cannot run"):
            call_module(module, given)
