"""A codec that is sized by the error it leaves: principal axes across channels, and a DCT along time."""

import math
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import PositiveFloat, PositiveInt, model_validator
from safetensors.numpy import save
from torch import Tensor

from tokacore.codecs import Array, LearnedCodec, basis

MOST_AXES, MOST_TIMES = 256, 64
FIT_VALUES = 1 << 24  # in the rows that the axes come from


class PCA(LearnedCodec):
    kind: str = "pca"
    floor: PositiveFloat = 0.001  # the NRMSE to leave on shots that the axes have not seen
    most: PositiveInt = 1024  # coefficients
    bursts: bool = False  # for a signal that is mostly quiet: zero coefficients are its median, not its mean
    box: tuple[PositiveInt, PositiveInt] = (1, 1)  # axes and time coefficients; fitting sets it

    @model_validator(mode="after")
    def _check_box(self) -> Self:
        if self.box != (1, 1) and not self.digest:
            raise ValueError("fitting sets its box: give `floor` or `most`")
        return self

    @property
    def size(self) -> int:
        return math.prod(self.box)

    @property
    def summary(self) -> str:
        return "pca {}x{}".format(*self.box) + (f", floor {self.learned['floor']:.4f}" if self.saved else "")

    def encode(self, chunks: Array) -> Array:
        centred = chunks.reshape(len(chunks), -1, self.shape[2]) - self.learned["centre"][:, None]
        return np.reshape(self.learned["axes"] @ (centred @ basis(self.shape[2], self.box[1]).T), (-1, self.size))

    def decode(self, tokens: Array) -> Array:
        values = self.learned["axes"].T @ tokens.reshape(-1, *self.box) @ basis(self.shape[2], self.box[1])
        return np.reshape(values + self.learned["centre"][:, None], (-1, *self.shape))

    def fit(self, chunks: Array, measured: NDArray[np.bool_], device: str) -> dict[str, NDArray[Any]]:
        """The chunks come in the order of their shots, so each half of them has shots that the other lacks."""
        length = self.shape[2]
        values, seen = (torch.from_numpy(array).flatten(1, 2) for array in (chunks, measured))  # (n, channel, T)
        # A score is a mean of roots, so one stuck channel or wild shot must not count by its square.
        weights = 1 / (values.norm(dim=(1, 2)) / math.sqrt(values[0].numel())).clamp(min=1)
        centre = weights @ values.sum(dim=2) / (weights @ seen.sum(dim=2).float()).clamp(min=1e-9)
        if self.bursts:
            centre = (values.sum(dim=2) / seen.sum(dim=2)).nanmedian(dim=0).values.nan_to_num(0)
        values = (values - centre[:, None]).mul_(seen).mul_(weights[:, None, None])
        rows = (values @ torch.from_numpy(basis(length, min(length, MOST_TIMES))).T).mT  # (n, time, channel)

        half = len(rows) // 2
        held_out = _energies(rows[half:], self._axes(rows[:half])).cumsum(dim=0).cumsum(dim=1)
        lost = (values[half:].norm(dim=2).double().square().sum() / len(values[half:]) - held_out) / values[0].numel()
        sizes = torch.outer(*(torch.arange(1, n + 1) for n in lost.shape))
        enough = max(self.floor**2, float(lost[sizes <= self.most].min()))
        kept, times = (at + 1 for at in divmod(int(sizes.masked_fill(lost > enough, 1 << 30).argmin()), lost.shape[1]))
        axes = self._axes(rows)[:kept]
        spread, floor = _energies(rows[:, :times], axes).sqrt().float(), lost[kept - 1, times - 1].clamp(min=0).sqrt()
        return {"centre": centre.numpy(), "axes": axes.numpy(), "spread": spread.numpy(), "floor": floor.numpy()}

    def restored(self, saved: bytes) -> Self:
        whole = super().restored(saved)
        return whole.model_copy(update={"box": whole.learned["spread"].shape})

    def largest(self) -> Self:
        """A stand-in for timing, as large as a fit could be."""
        channels = self.shape[0] * self.shape[1]
        axes = min(channels, MOST_AXES, self.most)
        shapes: dict[str, tuple[int, ...]] = {"centre": (channels,), "axes": (axes, channels), "floor": ()}
        shapes["spread"] = axes, min(self.shape[2], MOST_TIMES, self.most // axes)
        return self.restored(save({name: np.full(shape, 0.01, np.float32) for name, shape in shapes.items()}))

    def _axes(self, rows: Tensor) -> Tensor:
        """(axis, channel), orthonormal and strongest first. Where the data runs out, they go on with smooth shapes."""
        (h, w, _), channels = self.shape, rows.shape[2]
        rows = rows[:: max(1, math.ceil(rows.numel() / FIT_VALUES))].reshape(-1, channels)
        roughness = np.add.outer(np.arange(min(h, MOST_AXES)), np.arange(min(w, MOST_AXES)))
        i, j = np.unravel_index(roughness.argsort(axis=None, kind="stable")[:MOST_AXES], roughness.shape)
        smooth = basis(h, len(roughness))[i, :, None] * basis(w, roughness.shape[1])[j, None]
        prior = torch.from_numpy(smooth.reshape(len(i), channels) / (1 + i + j)[:, None].astype(np.float32) ** 2)
        rows = torch.cat([rows / math.sqrt(max(1, len(rows))), 0.03 * math.sqrt(channels) * prior])
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return torch.svd_lowrank(rows, min(channels, MOST_AXES), niter=1)[2].T


def _energies(rows: Tensor, axes: Tensor) -> Tensor:
    """(axis, time): each coefficient's mean square."""
    return (rows @ axes.T).double().square().mean(dim=0).T
