"""The lists that name ops are in step with the registry."""

import importlib
import pkgutil
import subprocess
import sys

import pytest

from repertory import kernels
from repertory.graph.op import OPS
from repertory.graph.tensors import Variant
from repertory.kernels._catalogue import ON_FIRST_USE, VARIANTS
from tests.ops import manual


@pytest.mark.parametrize("module", [found.name for found in pkgutil.iter_modules(kernels.__path__)])
def test_a_module_defines_what_is_listed_for_it(module):
    path = importlib.import_module(f"repertory.kernels.{module}").__name__
    registered = {name for name in list(OPS) if OPS[name].kind.__module__ == path}
    assert registered == set(ON_FIRST_USE.get(module, "").split())
    kinds = [kind for kind in Variant.kinds.values() if kind.__module__ == path]
    travelling = {kind.__name__ for kind in kinds if "unflatten" in vars(kind)}
    assert travelling == {name for name, home in VARIANTS.items() if home == module}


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
