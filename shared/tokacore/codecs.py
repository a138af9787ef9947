"""Codecs turn a chunk or a target of shape (H, W, T) into a vector of K numbers."""

import math
from functools import lru_cache
from typing import Any, Literal, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy import fft

from tokacore.prepare import Indices
from tokacore.records import Record

Array = NDArray[np.float32]
Shape = tuple[int, int, int]


def by_product(n: int, keep: int) -> bool:
    """Whether multiplying by the truncated basis beats an FFT of length `n`."""
    return keep <= 128 or n <= 256


@lru_cache(maxsize=128)
def basis(n: int, keep: int) -> Array:
    """(keep, n): the first rows of the orthonormal DCT-II."""
    return fft.idct(np.eye(keep, n), norm="ortho").astype(np.float32)


def slices(values: NDArray[Any], starts: Indices, length: int) -> NDArray[Any]:
    """(..., T) to (..., len(starts), length), with zeros where a slice overhangs."""
    before = max(0, -starts.min(initial=0))
    after = max(0, starts.max(initial=0) + length - values.shape[-1])
    if before or after:
        values = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(before, after)])
    return sliding_window_view(values, length, axis=-1)[..., starts + before, :]


def _transform(values: Array, axis: int, keep: int) -> Array:
    shape, n = values.shape, values.shape[axis]
    if n == 1:
        return values
    if not by_product(n, keep):
        return fft.dct(values, axis=axis, norm="ortho").take(range(keep), axis=axis)
    if axis == values.ndim - 1:
        return (values.reshape(-1, n) @ basis(n, keep).T).reshape(*shape[:-1], keep)
    stacked = values.reshape(math.prod(shape[:axis]), n, -1)
    return (basis(n, keep) @ stacked).reshape(*shape[:axis], keep, *shape[axis + 1 :])


class Codec(Record):
    kind: Literal["dct3d", "identity"]
    shape: Shape
    box: Shape  # the low-frequency corner that is kept
    ranked: tuple[int, ...] | None = None  # if given, only these flat indices into the box

    @classmethod
    def whole(cls, shape: Shape) -> Self:
        return cls(kind="dct3d", shape=shape, box=shape)

    @property
    def size(self) -> int:
        """K."""
        return len(self.ranked) if self.ranked else math.prod(self.box)

    def encode(self, values: Array, starts: Indices) -> Array:
        """(len(starts), K) from the slices of an (H, W, samples) timeline whose gaps are filled."""
        if not len(starts):
            return np.empty((0, self.size), np.float32)
        if self.kind == "identity":
            cut = slices(values, starts, self.shape[2])
        else:
            # The spatial transforms commute with slicing, so they run once however much the slices overlap.
            first = max(0, starts.min())
            values = values[..., first : max(first, starts.max() + self.shape[2])]
            values = _transform(_transform(values, 0, self.box[0]), 1, self.box[1])
            cut = slices(values, starts - first, self.shape[2])
            cut = _transform(np.moveaxis(cut, 2, 0), 3, self.box[2]).transpose(1, 2, 0, 3)
        flat = np.moveaxis(cut, 2, 0).reshape(len(starts), -1)
        return flat[:, self.ranked] if self.ranked else flat

    def decode(self, tokens: Array) -> Array:
        """(n, K) to (n, H, W, T)."""
        values = np.zeros((len(tokens), math.prod(self.box)), np.float32)
        values[:, self.ranked or slice(None)] = tokens
        boxed = values.reshape(len(tokens), *self.box)
        if self.kind == "identity":
            return boxed
        return fft.idctn(boxed, s=self.shape, axes=(1, 2, 3), norm="ortho")
