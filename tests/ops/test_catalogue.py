"""The lists that name ops are in step with the registry."""

import importlib
import subprocess
import sys

import pytest

from repertory.graph.op import OPS
from repertory.graph.tensors import Variant
from repertory.kernels._catalogue import ON_FIRST_USE
from tests.ops import manual


@pytest.mark.parametrize("module", ON_FIRST_USE)
def test_a_deferred_module_registers_the_ops_listed_for_it(module):
    path = importlib.import_module(f"repertory.kernels.{module}").__name__
    registered = {name for name in list(OPS) if OPS[name].kind.__module__ == path}
    assert registered == set(ON_FIRST_USE[module].split())
    # A worker could be sent one of these before it has imported the module.
    travelling = [kind for kind in Variant.kinds.values() if "unflatten" in vars(kind)]
    assert path not in {kind.__module__ for kind in travelling}


def test_a_family_is_imported_when_one_of_its_ops_is_used():
    code = """if True:
        import sys, repertory.kernels
        from repertory.graph.builder import find_op
        from repertory.kernels._catalogue import ON_FIRST_USE

        def loaded():
            return [name for name in ON_FIRST_USE if f"repertory.kernels.{name}" in sys.modules]

        print(loaded(), find_op("Mfcc").bind({}).dct_coefficient_count, loaded())
    """
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, cwd=manual.PAGE.parents[1]
    )
    assert done.stdout == "[] 13 ['audio', 'shape_patterns']\n", done.stderr


def test_the_manual_lists_every_op():
    assert manual.PAGE.read_text() == manual.current_page(), "Run `python -m tests.ops.manual`"
