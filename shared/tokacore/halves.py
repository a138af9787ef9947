"""Rounding to float16. On most processors numpy does it one value at a time, and ten times slower if they are tiny."""

import numpy as np
from numpy.typing import NDArray

HALF_MAX = float(np.finfo(np.float16).max)
BLOCK = 1 << 15  # values, which stay in the processor's cache


def _addends() -> NDArray[np.float32]:
    """For each sign and exponent of a float32, a number whose last place is that of the nearest float16.

    Adding it has the processor do the rounding. Its own low bits are the float16's sign and exponent.
    """
    sign, exponent = np.divmod(np.arange(512, dtype=np.uint32), 256)
    exponent = exponent.clip(113, 142)
    bits = sign << 31 | (exponent + 13) << 23 | sign << 15 | (exponent - 113) << 10
    return np.asarray(bits, np.uint32).view(np.float32)


_ADDENDS = _addends()


def to_half(values: NDArray[np.float32]) -> NDArray[np.float16]:
    """As `astype` would, in C order, for values that are no larger than HALF_MAX and not NaN."""
    if values.size < 500:
        return values.astype(np.float16, order="C")
    flat, bits = np.ascontiguousarray(values, np.float32).ravel(), np.empty(values.size, np.uint16)
    for first in range(0, len(flat), BLOCK):
        block = flat[first : first + BLOCK]
        sums = _ADDENDS.take(block.view(np.uint32) >> 23, mode="wrap")
        sums += block
        bits[first : first + BLOCK] = sums.view(np.uint32)
    return bits.view(np.float16).reshape(values.shape)
