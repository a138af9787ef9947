"""A backbone that updates only the CLS row, so that a token costs a small part of what it does in a full layer."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tokatrain.backbone import Attention, dropout
from tokatrain.job import Architecture


class Layer(nn.Module):
    """Pre-norm, with a gated feed-forward network of the paper's number of weights."""

    def __init__(self, size: Architecture) -> None:
        super().__init__()
        self.dropout, hidden = size.dropout, max(1, 2 * size.feedforward // 3)
        self.attention = Attention(size)
        self.up, self.down = nn.Linear(size.width, 2 * hidden), nn.Linear(hidden, size.width)
        self.norm1, self.norm2 = nn.LayerNorm(size.width), nn.LayerNorm(size.width)
        for last in (self.attention.out_proj, self.down):  # so that the model begins nearly linear
            last.weight.data *= 0.3

    def forward(self, cls: Tensor, tokens: Tensor, bias: Tensor) -> Tensor:
        p = self.dropout * self.training
        cls = cls + dropout(self.attention.one_row(self.norm1(cls), tokens, bias), p)
        gate, value = self.up(self.norm2(cls)).chunk(2, dim=1)
        return cls + dropout(self.down(F.silu(gate) * value), p)


class Bottleneck(nn.Module):
    def __init__(self, size: Architecture) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer(size) for _ in range(size.layers))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """(B, L, d) to (B, d). There is no last norm, which would lose the size of the values."""
        cls, tokens, bias = x[:, 0], F.layer_norm(x, x.shape[2:]), torch.where(mask[:, None], 0, -torch.inf)
        for layer in self.layers:
            cls = layer(cls, tokens, bias)
        return cls
