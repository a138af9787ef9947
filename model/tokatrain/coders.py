"""Codecs on the device, in float32. Values are (B, T, H, W): time first, as timelines are stored."""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tokacore.codecs import DCT3D, Codec, Identity, basis, by_product
from tokacore.errors import UserError
from tokatrain.pca import PCA
from tokatrain.vae import VAE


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
        return x.contiguous() @ _basis(n, keep, x.device)  # one product, not a batch of tiny ones
    samples: Tensor = torch.fft.irfft(x * _twiddles(n, keep, x.device), n=2 * n)
    return samples[..., :n]


class Coder:
    """Any codec, through its own numpy methods."""

    # For a decoder with a gradient, the mean squared error of coefficients over that of the values they decode to.
    gain: float | None = None

    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        self.times = codec.shape[2]  # how many numbers describe a channel's course in time

    def encode(self, values: Tensor) -> Tensor:
        tokens = self.codec.encode(values.permute(0, 2, 3, 1).contiguous().numpy(force=True))
        return self._checked("encode", tokens, (len(values), self.codec.size)).to(values.device)

    def decode(self, tokens: Tensor) -> Tensor:
        values = self.codec.decode(tokens.numpy(force=True))
        return self._checked("decode", values, (len(tokens), *self.codec.shape)).to(tokens.device).permute(0, 3, 1, 2)

    def decode_at(self, tokens: Tensor, samples: Tensor) -> Tensor:
        """Only those samples in time."""
        return self.decode(tokens).index_select(1, samples)

    def _checked(self, method: str, result: object, shape: tuple[int, ...]) -> Tensor:
        array = np.array(result, np.float32)
        if array.shape != shape:
            raise UserError(f"the codec {self.codec.kind} must {method} to shape {shape}, not {array.shape}")
        return torch.from_numpy(array)


class _Identity(Coder):
    gain = 1.0

    def encode(self, values: Tensor) -> Tensor:
        return values.permute(0, 2, 3, 1).flatten(1)

    def decode(self, tokens: Tensor) -> Tensor:
        return tokens.reshape(len(tokens), *self.codec.shape).permute(0, 3, 1, 2)


class _DCT3D(Coder):
    def __init__(self, codec: DCT3D, device: torch.device) -> None:
        super().__init__(codec)
        self.gain = math.prod(codec.shape) / codec.size  # by Parseval's theorem
        self.times = codec.box[2]
        self._box, self._ranked = codec.box, torch.tensor(codec.ranked, device=device) if codec.ranked else None

    def encode(self, values: Tensor) -> Tensor:
        """The transform is orthonormal, so the encoder is the decoder's transpose."""
        with torch.enable_grad():
            tokens = values.new_zeros(len(values), self.codec.size, requires_grad=True)
            return torch.autograd.grad(self.decode(tokens), tokens, values)[0]

    def decode(self, tokens: Tensor) -> Tensor:
        return self._across(_inverse(self._boxed(tokens), self.codec.shape[2]))

    def decode_at(self, tokens: Tensor, samples: Tensor) -> Tensor:
        """`_basis` would hold every sample's cosines: 200 MB for a Mirnov waveform."""
        n, k = self.codec.shape[2], torch.arange(self._box[2], device=tokens.device)[:, None]
        cosines = (k * (2 * samples + 1) % (4 * n) * (math.pi / (2 * n))).cos() * ((1 + k.clamp(max=1)) / n).sqrt()
        return self._across(self._boxed(tokens) @ cosines)

    def _boxed(self, tokens: Tensor) -> Tensor:
        if self._ranked is not None:
            tokens = tokens.new_zeros(len(tokens), math.prod(self._box)).index_copy(1, self._ranked, tokens)
        return tokens.reshape(len(tokens), *self._box)

    def _across(self, x: Tensor) -> Tensor:
        """(B, h, w, T) to values."""
        h, w, _ = self.codec.shape
        return _inverse(_inverse(x.permute(0, 3, 2, 1), h).transpose(2, 3), w)


class _PCA(Coder):
    def __init__(self, codec: PCA, device: torch.device) -> None:
        super().__init__(codec)
        self.gain = math.prod(codec.shape) / codec.size
        self._axes, self._centre = (torch.tensor(codec.learned[name], device=device) for name in ("axes", "centre"))
        self.times = codec.box[1]
        self._box, self._cosines = codec.box, _basis(codec.shape[2], codec.box[1], device)

    def encode(self, values: Tensor) -> Tensor:
        return (self._cosines @ (values.flatten(2) - self._centre) @ self._axes.T).mT.flatten(1)

    def decode(self, tokens: Tensor) -> Tensor:
        return self._values(tokens, self._cosines)

    def decode_at(self, tokens: Tensor, samples: Tensor) -> Tensor:
        return self._values(tokens, self._cosines.index_select(1, samples))

    def _values(self, tokens: Tensor, cosines: Tensor) -> Tensor:
        weights = (tokens.unflatten(1, self._box) @ cosines).mT.contiguous()  # (B, T, axis)
        return F.linear(weights, self._axes.T, self._centre).view(*weights.shape[:2], *self.codec.shape[:2])


class _VAE(Coder):
    gain = 1.0  # latents and standardised values both have about unit variance

    def __init__(self, codec: VAE, device: torch.device) -> None:
        super().__init__(codec)
        self._network = codec.trained().to(device)

    def encode(self, values: Tensor) -> Tensor:
        return self._network.encode(values.permute(0, 2, 3, 1))[0]

    def decode(self, tokens: Tensor) -> Tensor:
        return self._network.decode(tokens).permute(0, 3, 1, 2)


def has_gradient(codec: Codec) -> bool:
    return type(codec) in (DCT3D, PCA, VAE, Identity)


def coder(codec: Codec, device: torch.device) -> Coder:
    if type(codec) is DCT3D:
        return _DCT3D(codec, device)
    if type(codec) is PCA:
        return _PCA(codec, device)
    if type(codec) is VAE:
        return _VAE(codec, device)
    return _Identity(codec) if type(codec) is Identity else Coder(codec)
