"""Exports models with TensorFlow, and records its answers as cases.

python -m tests.models.export                  # the committed fixtures
python -m tests.models.export FOLDER NAME...   # any recipes
"""

import contextlib
import importlib
import shutil
import sys
import tempfile
from pathlib import Path

from tests.models.recipes import FIXTURES, FIXTURES_WITH_EXTRAS, RECIPES


def export(folder, names):
    import tensorflow as tf

    for name in names:
        case = (folder / name).absolute()
        shutil.rmtree(case, ignore_errors=True)
        case.mkdir(parents=True)
        tf.random.set_seed(0)
        recipe = getattr(importlib.import_module(f"tests.models.recipes.{RECIPES[name]}"), name)
        # Recipes name their assets by relative paths, which end up in the models.
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            recipe(case)
        (case / "model" / "fingerprint.pb").unlink(missing_ok=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        export(Path(sys.argv[1]), sys.argv[2:])
    else:
        export(Path(__file__).parent / "fixtures", FIXTURES)
        export(Path(__file__).parent / "fixtures" / "with_extras", FIXTURES_WITH_EXTRAS)
