"""A post-norm ReLU transformer encoder that returns only its first row.

Parameters have the names and shapes of `torch.nn.TransformerEncoder`'s, so either loads the other's weights.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tokatrain.job import Architecture

# Not cuDNN, whose masked attention can give NaN gradients (pytorch/pytorch#196678).
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def dropout(x: Tensor, p: float) -> Tensor:
    """On the CPU, drawing a mask costs more than the layer that it follows, so each 64-bit draw serves four values."""
    if not p or x.device.type != "cpu":
        return F.dropout(x, p)
    bits = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
    keep = bits[: x.numel()].view(x.shape).ge_(round(p * 65535) - 32768).to(x.dtype)
    return (x * keep).mul_(1 / (1 - p))


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, p: float) -> Tensor:
    if q.device.type == "cpu" and (p or q.dtype == torch.bfloat16):
        # The CPU's fused kernel has no dropout, and in bfloat16 its backward pass is several times slower than this.
        scores = ((q * q.shape[-1] ** -0.5) @ k.mT).add_(torch.where(mask, 0, -torch.inf).to(q.dtype))
        return dropout(scores.softmax(dim=-1), p) @ v
    with sdpa_kernel(_KERNELS):
        return F.scaled_dot_product_attention(q, k, v, mask, p)


class Attention(nn.Module):
    def __init__(self, size: Architecture) -> None:
        super().__init__()
        self.heads, self.dropout = size.heads, size.attention_dropout
        self.in_proj_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(3 * size.width, size.width)))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * size.width))
        self.out_proj = nn.Linear(size.width, size.width)
        nn.init.zeros_(self.out_proj.bias)

    def forward(self, rows: Tensor, x: Tensor, mask: Tensor) -> Tensor:
        """`rows` (B, R, d) attend to `x` (B, L, d) where `mask` (B, L) is True."""
        projections = zip((rows, x, x), self.in_proj_weight.chunk(3), self.in_proj_bias.chunk(3), strict=True)
        q, k, v = (F.linear(*terms).unflatten(-1, (self.heads, -1)).transpose(1, 2) for terms in projections)
        mixed = attend(q, k, v, mask[:, None, None], self.dropout * self.training)
        return F.linear(mixed.transpose(1, 2).flatten(2), self.out_proj.weight, self.out_proj.bias)


class Layer(nn.Module):
    def __init__(self, size: Architecture) -> None:
        super().__init__()
        self.dropout = size.dropout
        self.self_attn = Attention(size)
        self.linear1, self.linear2 = nn.Linear(size.width, size.feedforward), nn.Linear(size.feedforward, size.width)
        self.norm1, self.norm2 = nn.LayerNorm(size.width), nn.LayerNorm(size.width)

    def forward(self, rows: Tensor, x: Tensor, mask: Tensor) -> Tensor:
        p = self.dropout * self.training
        rows = self.norm1(rows + dropout(self.self_attn(rows, x, mask), p))
        out: Tensor = self.norm2(rows + dropout(self.linear2(dropout(self.linear1(rows).relu_(), p)), p))
        return out


class Backbone(nn.Module):
    def __init__(self, size: Architecture) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer(size) for _ in range(size.layers))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """(B, L, d) to (B, d). Nothing reads the last layer's other rows, so they are not computed."""
        *layers, last = self.layers
        for layer in layers:
            x = layer(x, x, mask)
        first: Tensor = last(x[:, :1], x, mask)
        return first[:, 0]
