"""The adapter of an output with a PCA codec."""

import math

import torch
from torch import Tensor, nn

from tokatrain.pca import PCA

# Under Adam, these set how fast each part learns: a step moves it by about the rate times the width times this.
CHANGE_GAIN, GATE_GAIN = 0.3, 0.1
QUIET = -2.0  # the logit of the loudness before training


class Readout(nn.Module):
    """Predicts each coefficient in a unit of its own, and how much of the last measured value lasts.

    Untrained, it predicts each channel's mean or, if it `persists`, halfway from there to its last value.
    """

    axes: Tensor
    centre: Tensor
    unit: Tensor
    decay: Tensor

    def __init__(self, codec: PCA, width: int, *, persists: bool) -> None:
        super().__init__()
        for name in ("axes", "centre"):
            self.register_buffer(name, torch.tensor(codec.learned[name]), persistent=False)
        # Halfway from the largest spread to each one's own, since a sample understates the small ones.
        spread = torch.tensor(codec.learned["spread"])
        self.register_buffer("unit", (spread * spread.max()).sqrt(), persistent=False)
        # The gate is a curve over the lead, as cosines: the first is 1 throughout, and quicker ones count for less.
        times = codec.box[1]
        self.register_buffer("decay", math.sqrt(codec.shape[2]) / torch.arange(1, times + 1), persistent=False)
        self.change = nn.Linear(width, codec.size)
        self.gate = nn.Linear(width, times) if persists else None
        # A sum of features is never quite zero, so for a quiet signal their noise would be most of the error.
        self.loudness = nn.Linear(width, 1) if codec.bursts else None
        for parameter in self.parameters():
            parameter.data.zero_()

    def forward(self, latent: Tensor, last: Tensor | None) -> Tensor:
        """(B, d) and the (B, H x W) last values, NaN where there is none, to (B, K)."""
        coefficients: Tensor = self.change(CHANGE_GAIN * latent).unflatten(1, self.unit.shape) * self.unit
        if self.loudness:
            coefficients = coefficients * (self.loudness(latent) + QUIET).sigmoid()[..., None]
        if self.gate and last is not None:
            gate = self.gate(GATE_GAIN * latent)
            gate[:, 0] += 0.5
            start = (last - self.centre).nan_to_num_(0) @ self.axes.T
            coefficients = coefficients.addcmul(start[:, :, None], (gate * self.decay)[:, None])
        return coefficients.flatten(1)
