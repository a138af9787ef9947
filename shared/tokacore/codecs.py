"""Codecs turn a chunk or a target of shape (H, W, T) into a vector of K numbers."""

import hashlib
import math
from abc import abstractmethod
from functools import cached_property, lru_cache
from importlib.metadata import entry_points
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, PositiveInt, SerializeAsAny, model_validator
from safetensors.numpy import load, save
from scipy import fft

from tokacore.errors import unknown
from tokacore.prepare import Indices
from tokacore.records import Record

Array = NDArray[np.float32]
Shape = tuple[PositiveInt, PositiveInt, PositiveInt]


def by_product(n: int, keep: int) -> bool:
    """Whether multiplying by the truncated basis beats an FFT of length `n`."""
    return keep <= 128 or n <= 256


@lru_cache(maxsize=128)
def basis(n: int, keep: int) -> Array:
    """(keep, n): the first rows of the orthonormal DCT-II."""
    return fft.idct(np.eye(keep, n), norm="ortho").astype(np.float32)


def slices(values: NDArray[Any], starts: Indices, length: int) -> NDArray[Any]:
    """(H, W, samples) to (len(starts), H, W, length), with zeros where a slice overhangs."""
    values, (*extent, samples) = np.ascontiguousarray(values), values.shape
    if samples < length:
        return slices(np.pad(values, [(0, 0), (0, 0), (0, length - samples)]), starts, length)
    inside = np.minimum(np.maximum(starts, 0), samples - length)
    every = np.ndarray(
        (samples - length + 1, *extent, length), values.dtype, values, 0, values.strides[-1:] + values.strides
    )
    cut: NDArray[Any] = every[inside]
    for row in (inside != starts).nonzero()[0]:  # a few, at the ends of the shot
        start = int(starts[row])
        part = values[..., max(start, 0) : max(start + length, 0)]
        cut[row] = 0
        cut[row, ..., max(-start, 0) : max(-start, 0) + part.shape[-1]] = part
    return cut


def _transform(values: Array, axis: int, keep: int) -> Array:
    if by_product(n := values.shape[axis], keep):
        return _product(basis(n, keep), values, axis)
    return fft.dct(values, axis=axis, norm="ortho")[(slice(None),) * axis + (slice(keep),)]


def _inverse(values: Array, axis: int, n: int) -> Array:
    if by_product(n, keep := values.shape[axis]):
        return _product(basis(n, keep).T, values, axis)
    return fft.idct(values, n=n, axis=axis, norm="ortho")


def _product(matrix: Array, values: Array, axis: int) -> Array:
    if matrix.size == 1:
        return values
    before, n, after = values.shape[:axis], values.shape[axis], values.shape[axis + 1 :]
    if math.prod(after) == 1:  # one product, not a batch of tiny ones
        return (values.reshape(-1, n) @ matrix.T).reshape(*before, len(matrix), *after)
    return (matrix @ values.reshape(math.prod(before), n, math.prod(after))).reshape(*before, len(matrix), *after)


class Codec(Record):
    """A subclass's fields are its options. Values are standardised, with 0 (the mean) in their gaps."""

    kind: str
    shape: Shape

    @property
    @abstractmethod
    def size(self) -> int:
        """K."""

    @abstractmethod
    def encode(self, chunks: Array) -> Array:
        """(n, H, W, T) to (n, K)."""

    @abstractmethod
    def decode(self, tokens: Array) -> Array:
        """(n, K) to (n, H, W, T)."""

    def encode_slices(self, values: Array, starts: Indices) -> Array:
        """(len(starts), K) from the slices of an (H, W, samples) timeline. There must be at least one."""
        return self.encode(slices(values, starts, self.shape[2]))

    @property
    def summary(self) -> str:
        return self.kind


def digest(saved: bytes) -> str:
    return hashlib.sha256(saved).hexdigest()


class LearnedCodec(Codec):
    """A codec that is fitted to training shots before it is used."""

    digest: str = ""  # of `saved`, so that fingerprints tell one fit from another
    saved: bytes = Field(default=b"", exclude=True, repr=False)  # a safetensors file

    @abstractmethod
    def fit(self, chunks: Array, measured: NDArray[np.bool_], device: str) -> dict[str, NDArray[Any]]:
        """The arrays that become `self.learned`. `measured` is False in the gaps of the (n, H, W, T) chunks."""

    @cached_property
    def learned(self) -> dict[str, NDArray[Any]]:
        return load(self.saved)

    def fitted(self, chunks: Array, measured: NDArray[np.bool_], device: str) -> Self:
        arrays = self.fit(chunks, measured, device)
        return self.restored(save({name: np.array(array, order="C") for name, array in arrays.items()}))

    def restored(self, saved: bytes) -> Self:
        return self.model_validate(self.model_dump() | {"saved": saved, "digest": digest(saved)})


class Identity(Codec):
    kind: str = "identity"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def encode(self, chunks: Array) -> Array:
        return chunks.reshape(len(chunks), self.size)

    def decode(self, tokens: Array) -> Array:
        return tokens.reshape(len(tokens), *self.shape)


class DCT3D(Codec):
    kind: str = "dct3d"
    box: Shape  # the low-frequency corner that is kept
    ranked: tuple[int, ...] | None = None  # if given, only these flat indices into the box

    @model_validator(mode="after")
    def _check_fit(self) -> Self:
        if any(kept > length for kept, length in zip(self.box, self.shape, strict=True)):
            raise ValueError(f"the box {list(self.box)} must fit in its shape, {list(self.shape)}")
        if self.ranked and not 0 <= min(self.ranked) <= max(self.ranked) < math.prod(self.box):
            raise ValueError("`ranked` must list flat indices into `box`")
        return self

    @classmethod
    def whole(cls, shape: Shape) -> Self:
        return cls(shape=shape, box=shape)

    @property
    def size(self) -> int:
        return len(self.ranked) if self.ranked else math.prod(self.box)

    @property
    def summary(self) -> str:
        return "ranked in " * bool(self.ranked) + "x".join(map(str, self.box))

    def encode(self, chunks: Array) -> Array:
        end_to_end = np.moveaxis(chunks, 0, 2).reshape(*self.shape[:2], -1)
        return self.encode_slices(end_to_end, np.arange(len(chunks)) * self.shape[2])

    def encode_slices(self, values: Array, starts: Indices) -> Array:
        (h, w, t), length = self.box, self.shape[2]
        if len(starts) * t < values.shape[2] / 2:  # time first, since that leaves little
            kept = _transform(slices(values, starts, length), 3, t)
            if self.shape[0] * self.shape[1] > 1:
                kept = _transform(_transform(kept.transpose(1, 2, 0, 3), 0, h), 1, w).transpose(2, 0, 1, 3)
        else:  # the spatial transforms commute with slicing, so they run once however much the slices overlap
            kept = _transform(slices(_transform(_transform(values, 0, h), 1, w), starts, length), 3, t)
        flat = kept.reshape(len(starts), -1)
        return flat[:, self.ranked] if self.ranked else flat

    def decode(self, tokens: Array) -> Array:
        flat = np.zeros((len(tokens), math.prod(self.box)), np.float32)
        flat[:, self.ranked or slice(None)] = tokens
        values: Array = flat.reshape(len(tokens), *self.box)
        for axis in sorted(range(3), key=lambda axis: self.shape[axis] / self.box[axis]):  # it stays small for longest
            values = _inverse(values, 1 + axis, self.shape[axis])
        return values


def codec_class(kind: str) -> type[Codec]:
    """One of ours, or one that a package offers in the entry point group `tokakit.codecs`."""
    ours: dict[str, type[Codec]] = {"dct3d": DCT3D, "identity": Identity}
    if kind in ours:
        return ours[kind]
    offered = entry_points(group="tokakit.codecs")
    if kind not in offered.names:
        raise ValueError(f"{unknown('codec', kind, [*ours, *sorted(offered.names)])} (or install its package)")
    found: type[Codec] = offered[kind].load()
    return found


def _of_its_kind(data: Any) -> Any:
    return codec_class(str(data.get("kind"))).model_validate(data) if isinstance(data, dict) else data


AnyCodec = Annotated[SerializeAsAny[Codec], BeforeValidator(_of_its_kind)]
