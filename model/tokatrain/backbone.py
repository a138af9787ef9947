"""A post-norm ReLU transformer encoder that returns only its first row.

Parameters have the names and shapes of `torch.nn.TransformerEncoder`'s, so either loads the other's weights.
"""

import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tokatrain.job import Architecture

# Not cuDNN, whose masked attention can give NaN gradients (pytorch/pytorch#196678).
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def _victims(x: Tensor, p: float) -> Tensor:
    """Flat indices that hit each value with chance `p`. On the CPU, a draw for every value costs as much as a layer."""
    return torch.randint(x.numel(), (round(math.log1p(-p) / math.log1p(-1 / max(2, x.numel()))),))


def dropout(x: Tensor, p: float) -> Tensor:
    if not p or not x.is_cpu:
        return F.dropout(x, p) if p else x
    return (x.reshape(-1) * (1 / (1 - p))).index_fill_(0, _victims(x, p), 0).view(x.shape)


def feed_forward(first: nn.Linear, second: nn.Linear, x: Tensor, p: float) -> Tensor:
    """On (N, d), with ReLU and dropout between the layers."""
    hidden = _linear(first, x)
    if not p or not x.is_cpu:
        return _linear(second, dropout(hidden.relu_(), p))
    # ReLU passes no gradient at zero, so this needs no mask for the backward pass.
    hidden.detach().view(-1).index_fill_(0, _victims(hidden, p), 0)
    return F.linear(hidden.relu_(), second.weight * (1 / (1 - p)), second.bias)


class _Mixed(torch.autograd.Function):
    """Softmax, dropout without its rescaling, and the product with the values, with no copy of the (L, L) weights."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, v: Tensor, victims: Tensor) -> Tensor:
        shares = scores.softmax(dim=-1).to(v.dtype)
        lost = shares.view(-1).index_select(0, victims)
        mixed = shares.view(-1).index_fill_(0, victims, 0).view_as(shares) @ v
        ctx.save_for_backward(shares, v, victims, lost, mixed)
        return mixed

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        shares, v, victims, lost, mixed = ctx.saved_tensors
        average = (gradient * mixed).sum(dim=-1, keepdim=True)
        of_scores = (gradient @ v.mT).sub_(average).mul_(shares)
        # A dropped weight still takes its part of the softmax's sum.
        rows = victims // shares.shape[-1]
        of_scores.view(-1).index_copy_(0, victims, -lost * average.view(-1).index_select(0, rows))
        return of_scores, shares.mT @ gradient, None


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, p: float) -> Tensor:
    if q.is_cpu and (p or (q.dtype == torch.bfloat16 and (q.requires_grad or q.shape[2] < 64))):
        # The CPU's fused kernel has no dropout, and in bfloat16 it is slower than this backwards and on short windows.
        scores = ((q * q.shape[-1] ** -0.5) @ k.mT).add_(bias)
        if not p:
            return torch.matmul(scores.softmax(dim=-1), v)
        mixed: Tensor = _Mixed.apply(scores, v * (1 / (1 - p)), _victims(scores, p))  # type: ignore[no-untyped-call]
        return mixed
    with nullcontext() if q.is_cpu else sdpa_kernel(_KERNELS):
        return F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype), p)


class Attention(nn.Module):
    """Rows of `x` (B, L, d) attend to all of it. `bias` (B, 1, L) is 0 for a token, and else minus infinity."""

    def __init__(self, size: Architecture) -> None:
        super().__init__()
        self.heads, self.dropout = size.heads, size.attention_dropout
        self.in_proj_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(3 * size.width, size.width)))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * size.width))
        self.out_proj = nn.Linear(size.width, size.width)
        nn.init.zeros_(self.out_proj.bias)

    def every_row(self, x: Tensor, bias: Tensor) -> Tensor:
        packed = F.linear(x, self.in_proj_weight, self.in_proj_bias).view(*x.shape[:2], 3, self.heads, -1)
        q, k, v = (part.transpose(1, 2) for part in packed.unbind(2))
        mixed = attend(q, k, v, bias[:, None], self.dropout * self.training)
        return _linear(self.out_proj, mixed.transpose(1, 2).flatten(2))

    def one_row(self, query: Tensor, x: Tensor, bias: Tensor) -> Tensor:
        """(B, d) both. With one query, it is cheaper to project that and the mixture than every key and value."""
        weights, biases = self.in_proj_weight.view(3, self.heads, -1, x.shape[2]), self.in_proj_bias.view(3, -1)
        (to_q, to_k, to_v), (q_bias, _, v_bias) = weights.unbind(), biases.unbind()  # softmax cancels the keys' bias
        q = F.linear(query, to_q.flatten(0, 1), q_bias).view(len(x), self.heads, -1).transpose(0, 1)  # (head, B, e)
        scores = torch.baddbmm(bias, torch.bmm(q, to_k).transpose(0, 1), x.mT, alpha=q.shape[2] ** -0.5)
        shares = dropout(scores.softmax(dim=-1), self.dropout * self.training)  # (B, head, L)
        mixed = torch.bmm(torch.bmm(shares, x).transpose(0, 1), to_v.mT).transpose(0, 1)  # (B, head, e)
        return _linear(self.out_proj, (mixed + shares.sum(2, keepdim=True) * v_bias.view(self.heads, -1)).flatten(1))


def _linear(layer: nn.Linear, x: Tensor) -> Tensor:
    return F.linear(x, layer.weight, layer.bias)


class Layer(nn.Module):
    def __init__(self, size: Architecture) -> None:
        super().__init__()
        self.dropout = size.dropout
        self.self_attn = Attention(size)
        self.linear1, self.linear2 = nn.Linear(size.width, size.feedforward), nn.Linear(size.feedforward, size.width)
        self.norm1, self.norm2 = nn.LayerNorm(size.width), nn.LayerNorm(size.width)

    def forward(self, x: Tensor, bias: Tensor, *, first_only: bool = False) -> Tensor:
        p, attention = self.dropout * self.training, self.self_attn
        x, mixed = (x[:, 0], attention.one_row(x[:, 0], x, bias)) if first_only else (x, attention.every_row(x, bias))
        rows = self.norm1(x + dropout(mixed, p)).view(-1, x.shape[-1])
        out: Tensor = self.norm2(rows + dropout(feed_forward(self.linear1, self.linear2, rows, p), p))
        return out.view(x.shape)


class Backbone(nn.Module):
    def __init__(self, size: Architecture) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer(size) for _ in range(size.layers))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """(B, L, d) to (B, d). Nothing reads the last layer's other rows, so they are not computed."""
        bias = torch.where(mask[:, None], 0, -torch.inf)
        for number, layer in enumerate(self.layers, 1):
            x = layer(x, bias, first_only=number == len(self.layers))
        return x
