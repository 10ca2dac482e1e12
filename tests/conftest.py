import logging
import os

import pytest
from hypothesis.internal.conjecture import providers

# Tests run side by side, and BLAS threads that wait for a busy core slow them down many times over.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Hypothesis draws on the constants of whichever of our modules are loaded, so that even a seeded
# test's examples would depend on the tests that ran before it.
providers.is_local_module_file = lambda path: False


class _Errors(logging.Handler):
    def __init__(self):
        super().__init__(logging.ERROR)
        self.records = []

    def emit(self, record):
        self.records.append(record)


@pytest.fixture(autouse=True)
def no_errors_logged(request):
    """The runtime logs what it survives, such as a failed compile. A test must expect that."""
    errors = _Errors()
    logger = logging.getLogger("repertory")
    logger.addHandler(errors)
    yield
    logger.removeHandler(errors)
    if "caplog" not in request.fixturenames:
        assert not [errors.format(record) for record in errors.records]
