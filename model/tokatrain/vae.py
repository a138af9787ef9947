"""A variational autoencoder as a codec. A token is the mean of the posterior."""

import math
from itertools import pairwise
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from tokacore.codecs import Array, LearnedCodec
from tokacore.terminal import progress

SEGMENT_LATENT = 128  # a longer token is shared among segments of time, so that no layer grows with the signal
BATCH_VALUES = 1 << 18


class VAE(LearnedCodec):
    kind: str = "vae"
    latent: PositiveInt | None = None  # by default a tenth of the values
    network: Literal["auto", "conv", "dense"] = "auto"
    beta: NonNegativeFloat = 1e-4  # weight of the KL divergence against the summed squared error
    steps: PositiveInt = 2000
    rate: PositiveFloat = 3e-3
    seed: NonNegativeInt = 0

    @model_validator(mode="after")
    def _check_latent(self) -> Self:
        if self.size > math.prod(self.shape):
            raise ValueError(f"latent ({self.size}) must not exceed the {math.prod(self.shape)} values that it encodes")
        return self

    @property
    def size(self) -> int:
        return self.latent or math.ceil(math.prod(self.shape) / 10)

    def trained(self) -> "Network":
        network = Network(self)
        network.load_state_dict({name: torch.tensor(array) for name, array in self.learned.items()})
        return network.requires_grad_(False)

    def encode(self, chunks: Array) -> Array:
        return self.trained().encode(torch.tensor(chunks))[0].numpy()

    def decode(self, tokens: Array) -> Array:
        return self.trained().decode(torch.tensor(tokens)).numpy()

    @torch.enable_grad()
    def fit(self, chunks: Array, measured: NDArray[np.bool_], device: str) -> dict[str, NDArray[Any]]:
        torch.manual_seed(self.seed)
        network = Network(self).to(device)
        values, mask = torch.from_numpy(chunks).to(device), torch.from_numpy(measured).to(device)
        network.centre.copy_(values.sum(dim=(0, 3)).flatten() / mask.sum(dim=(0, 3)).flatten().clamp(min=1))
        optimizer = torch.optim.Adam(network.parameters(), fused=True)
        rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.rate, self.steps + 1, pct_start=0.1)
        batch = min(128, max(4, BATCH_VALUES // chunks[0].size))
        for _ in progress("Fitting a VAE", self.steps, "step", iterable=range(self.steps), leave=False, delay=2):
            rows = torch.randint(len(values), (batch,), device=device)
            mean, log_variance = network.encode(values[rows])
            rebuilt = network.decode(mean + torch.randn_like(mean) * (0.5 * log_variance).exp())
            error = ((rebuilt - values[rows]) * mask[rows]).square().sum()
            divergence = 0.5 * (mean.square() + log_variance.exp() - 1 - log_variance).sum()
            optimizer.zero_grad()
            ((error + self.beta * divergence) / rebuilt.numel()).backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
            rates.step()
        return {name: value.numpy(force=True) for name, value in network.state_dict().items()}


class Network(nn.Module):
    """Convolutions over time, with the H x W channels as features; or dense layers, for few values or samples."""

    centre: Tensor

    def __init__(self, codec: VAE) -> None:
        super().__init__()
        self.shape, self.size = codec.shape, codec.size
        channels, samples = codec.shape[0] * codec.shape[1], codec.shape[2]
        self.length = math.ceil(samples / math.ceil(codec.size / SEGMENT_LATENT))  # of a segment
        self.segments = math.ceil(samples / self.length)
        latent, values = math.ceil(codec.size / self.segments), channels * self.length
        self.register_buffer("centre", torch.zeros(channels))  # one mean serves a signal, but its channels differ

        conv = codec.network == "conv" or (codec.network == "auto" and self.length >= 8 and values > 64)
        width = min(256, max(32, 2 * channels))
        lengths = [self.length]
        while conv and (len(lengths) < 3 or lengths[-1] > 8):
            lengths.append((lengths[-1] + 1) // 2)
        features = [channels, *[width] * (len(lengths) - 1)]
        down: list[nn.Module] = []
        up: list[nn.Module] = []
        for (wide, narrow), length in zip(pairwise(features), lengths, strict=False):
            down += [nn.Conv1d(wide, narrow, 3, 2, 1), nn.GELU()]
            up[:0] = [nn.GELU(), nn.ConvTranspose1d(narrow, wide, 3, 2, 1, output_padding=1 - length % 2)]
        flat, hidden = features[-1] * lengths[-1], max(128, 2 * latent)
        self.encoder = nn.Sequential(
            *down, nn.Flatten(), nn.Linear(flat, hidden), nn.GELU(), nn.Linear(hidden, 2 * latent)
        )
        self.decoder = nn.Sequential(
            nn.Linear(latent, hidden), nn.GELU(), nn.Linear(hidden, flat), nn.Unflatten(1, (features[-1], -1)), *up
        )

    def encode(self, chunks: Tensor) -> tuple[Tensor, Tensor]:
        """(B, H, W, T) to the posterior's (B, K) means and log variances."""
        x = F.pad(chunks.flatten(1, 2) - self.centre[:, None], (0, self.segments * self.length - self.shape[2]))
        x = x.unflatten(2, (self.segments, -1)).transpose(1, 2).flatten(0, 1)  # (B * segment, channel, sample)
        halves = self.encoder(x).unflatten(0, (len(chunks), -1)).chunk(2, dim=2)
        mean, log_variance = (half.mT.flatten(1)[:, : self.size] for half in halves)
        return mean, (log_variance - 6).clamp(-20, 4)  # starting with little noise, it learns in far fewer steps

    def decode(self, tokens: Tensor) -> Tensor:
        """(B, K) to (B, H, W, T)."""
        latents = F.pad(tokens, (0, -self.size % self.segments)).unflatten(1, (-1, self.segments)).mT.flatten(0, 1)
        x: Tensor = self.decoder(latents).unflatten(0, (len(tokens), -1)).transpose(1, 2).flatten(2)
        return (x[..., : self.shape[2]] + self.centre[:, None]).reshape(len(tokens), *self.shape)
