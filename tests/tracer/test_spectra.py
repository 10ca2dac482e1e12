import numpy as np
import pytest

import repertory as rp
from tests.tracer.comparing import assert_same


@pytest.mark.parametrize("shape", [(4096,), (4097,), (70, 63), (5000, 1), (3000, 2), (2000, 3)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_whole_spectrum_of_a_large_real_signal(run, shape, dtype):
    def spectra(x):
        return np.fft.fft(x, norm="ortho"), np.fft.ifft(x), np.fft.ifft(x, axis=0)

    x = np.random.default_rng(0).normal(size=shape).astype(dtype)
    assert_same(run(rp.function(spectra), x), spectra(x))
