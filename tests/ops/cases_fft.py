import itertools

import numpy as np

from tests.ops.case import Case
from tests.ops.samples import draw

PRECISIONS = [(np.float32, np.complex64), (np.float64, np.complex128)]


def cases(rng):
    for (rank, suffix), (real, whole) in itertools.product(
        enumerate(("", "2D", "3D"), 1), PRECISIONS
    ):
        for shape in [(2, 3, 4), (2, 1, 5, 3), (0, 2, 2, 2), (2, 2, 0), (4,)]:
            for name in ("FFT", "IFFT"):
                yield Case(name + suffix, [draw(rng, shape, whole)])
        for lengths in ([3, 4, 6], [2, 3, 5], [1, 1, 1], [3, 4, 12]):
            sizes = np.int32(lengths[-rank:])
            signal = draw(rng, (2, 3, 4, 6), real)
            yield Case("RFFT" + suffix, [signal, sizes], {"Tcomplex": whole})
            yield Case("IRFFT" + suffix, [draw(rng, (2, 3, 4, 4), whole), sizes], {"Treal": real})
    for name, dtype in (("RFFT", np.float32), ("IRFFT", np.complex64)):
        for shape, sizes in [((0, 4), [4]), ((4,), [4, 4]), ((), [1])]:
            yield Case(name, [draw(rng, shape, dtype), np.int32(sizes)])
    # TensorFlow returns uninitialised memory for this one.
    yield Case("IRFFT", [np.complex64([]), np.int32([4])], expected=np.zeros(4, np.float32))
    x = draw(rng, (2, 3, 4))
    yield Case(
        "_FitTrailing", [x, np.int64([2, 6])], expected=np.pad(x[:, :2], [(0, 0), (0, 0), (0, 2)])
    )
    for real, whole in PRECISIONS:
        for name, transform in (("_RealFFT", np.fft.fft), ("_RealIFFT", np.fft.ifft)):
            x = draw(rng, (2, 5), real)
            yield Case(name, [x], {"Tcomplex": whole}, expected=transform(x.astype(whole)))
