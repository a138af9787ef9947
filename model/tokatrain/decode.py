"""Codecs' decoders on the device, differentiable and in float32."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from tokacore.codecs import Codec, basis, by_product


@lru_cache(maxsize=256)
def _basis(n: int, keep: int, device: torch.device) -> Tensor:
    return torch.from_numpy(basis(n, keep)).to(device)


@lru_cache(maxsize=256)
def _twiddles(n: int, keep: int, device: torch.device) -> Tensor:
    """Factors that make the first n samples of an inverse real FFT of length 2n the orthonormal inverse DCT-II."""
    k = torch.arange(keep, dtype=torch.float64)
    scale = torch.full_like(k, math.sqrt(2 * n)).index_fill(0, torch.tensor([0]), 2 * math.sqrt(n))
    return torch.polar(scale, math.pi * k / (2 * n)).to(device, torch.complex64)


def _inverse(x: Tensor, n: int) -> Tensor:
    """Along the last axis."""
    keep = x.shape[-1]
    if n == 1:
        return x
    if by_product(n, keep):
        return x @ _basis(n, keep, x.device)
    samples: Tensor = torch.fft.irfft(x * _twiddles(n, keep, x.device), n=2 * n)
    return samples[..., :n]


class Decoder:
    def __init__(self, codec: Codec, device: torch.device) -> None:
        self.codec = codec
        self._ranked = torch.tensor(codec.ranked, device=device) if codec.ranked else None

    def __call__(self, tokens: Tensor) -> Tensor:
        """(B, K) to (B, T, H, W), time first as timelines are stored."""
        codec = self.codec
        if self._ranked is not None:
            tokens = tokens.new_zeros(len(tokens), math.prod(codec.box)).index_copy(1, self._ranked, tokens)
        x = tokens.reshape(len(tokens), *codec.box)
        if codec.kind == "identity":
            return x.permute(0, 3, 1, 2)
        h, w, t = codec.shape
        x = _inverse(x, t).permute(0, 3, 2, 1)  # (B, T, w, h)
        return _inverse(_inverse(x, h).transpose(2, 3), w)
