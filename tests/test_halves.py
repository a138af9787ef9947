"""The fast rounding to float16."""

import numpy as np

from tokacore.halves import HALF_MAX, to_half


def test_every_float16_and_the_ties_between_them_round_as_numpy_rounds():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    exact = np.sort(halves[np.isfinite(halves)]).astype(np.float32)
    points = np.concatenate([exact, (exact[1:] + exact[:-1]) / 2, np.float32([1e-45, -1e-30, 1e-10])])
    values = np.stack([points, np.nextafter(points, -np.inf), np.nextafter(points, np.inf)]).clip(-HALF_MAX, HALF_MAX).T
    assert to_half(values).tobytes() == values.astype(np.float16).tobytes()
