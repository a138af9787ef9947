"""Dead channels estimated from live ones. Probes in an array see much the same field."""

import torch
from torch import Tensor, nn

RIDGE = 0.01  # the variance of a channel's own noise, at least
STEPS = 8  # of conjugate gradients, which are exact for up to that many dead channels and need no solver on a GPU
ROUNDS = 8  # of fitting, each with the gaps that the last one filled


class Imputer(nn.Module):
    """The conditional mean under a normal distribution. Values are (span, window, channel), centred and scaled."""

    precision: Tensor

    def __init__(self, spans: int, channels: int) -> None:
        super().__init__()
        self.register_buffer("precision", torch.eye(channels).repeat(spans, 1, 1))

    def fit(self, values: Tensor, dead: Tensor) -> None:
        filled, ridge = values, RIDGE * torch.eye(values.shape[2], device=values.device)
        for _ in range(ROUNDS):
            self.precision.copy_(torch.linalg.inv((filled.mT @ filled / filled.shape[1] + ridge).double()))
            filled = self(values, dead)

    def forward(self, values: Tensor, dead: Tensor) -> Tensor:
        """`dead` is 1 for a channel to estimate, whose value is 0, and else 0."""
        with torch.autocast("cuda" if values.is_cuda else "cpu", enabled=False):
            direction = residual = -(values @ self.precision) * dead
            size = residual.square().sum(dim=2, keepdim=True)
            for _ in range(STEPS):
                moved = (direction @ self.precision) * dead
                step = size / ((direction * moved).sum(dim=2, keepdim=True) + 1e-12)
                values, residual = values + step * direction, residual - step * moved
                before, size = size, residual.square().sum(dim=2, keepdim=True)
                direction = residual + size / (before + 1e-12) * direction
        return values
