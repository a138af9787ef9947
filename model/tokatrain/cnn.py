"""TokaMark's baseline: a convolutional encoder for each signal, a fusion network, and a decoder for each output."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from tokacore.catalogue import Signal
from tokacore.layout import Layout
from tokacore.tasks import Role
from tokacore.windows import length
from tokatrain.convolutions import Convolution, InputNorm, Norm, Pool, Transposed
from tokatrain.data import WindowSet
from tokatrain.model import Model, key
from tokatrain.tables import Numbers

HISTORY = 0.05  # seconds of input kept
CHANNELS = (1, 16, 32, 64)
LATENT = 16


def _extent(signal: Signal, samples: int) -> tuple[int, ...]:
    """Time, then the axes that the signal has."""
    return (samples, *signal.shape[: {"series": 0, "profile": 1, "video": 2}[signal.modality]])


def _encoder(extent: tuple[int, ...]) -> nn.Sequential:
    dims, layers = len(extent), nn.Sequential(InputNorm(1))
    for few, many in pairwise(CHANNELS):
        # Pooling commutes with ReLU, which then has less to do.
        layers.extend([Convolution(dims, few, many), Pool(), nn.ReLU(), Norm(many)])
        extent = tuple(((n - 1) // 3 + 1) // 2 + 1 for n in extent)
    return layers.extend([nn.Flatten(), nn.Linear(CHANNELS[-1] * math.prod(extent), LATENT)])


def _decoder(extent: tuple[int, ...]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for few, many in pairwise(CHANNELS):  # from the target inwards
        layers[:0] = [Transposed(many, few, extent), *([nn.ReLU(), Norm(few)] if layers else [])]
        extent = tuple(n // 3 + 1 for n in extent)
    smallest = (*extent, CHANNELS[-1])
    return nn.Sequential(nn.Linear(LATENT, math.prod(smallest)), nn.Unflatten(1, smallest), *layers)


class CNN(Model):
    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        task = layout.task
        recent = task if task.markovian else task.model_copy(update={"input_length": min(task.input_length, HISTORY)})
        self.extents: dict[tuple[Role, str], tuple[int, ...]] = {
            (role, name): _extent(layout.signals[name], length(recent, role, layout.signals[name]))
            for role, name in task.columns
        }
        self.encoder = nn.ModuleDict(
            {f"{role}:{name}": _encoder(self.extents[role, name]) for role, name in task.given}
        )
        self.backbone = nn.Sequential(nn.Dropout(0.2))
        for wide, narrow in pairwise((LATENT * len(task.given), 64, 32, LATENT)):
            self.backbone.extend([nn.Linear(wide, narrow), nn.ReLU()])
        self.adapters = nn.ModuleDict({key(name): _decoder(self.extents["output", name]) for name in task.outputs})

    def read(self, data: WindowSet, windows: Numbers, keep: Numbers | None = None) -> list[Tensor]:
        extents = ((column, self.extents[column]) for column in self.layout.task.given)
        return [data.values(*column, windows, last=e[0]).nan_to_num_(0).view(-1, *e, 1) for column, e in extents]

    def embed(self, batch: list[Tensor]) -> Tensor:
        latent: Tensor = self.backbone(torch.cat([f(x) for f, x in zip(self.encoder.values(), batch, strict=True)], 1))
        return latent

    def outputs(self, latent: Tensor, batch: list[Tensor]) -> list[Tensor]:
        with torch.autocast(latent.device.type, enabled=False):
            return [
                decode(latent.float()).reshape(len(latent), -1, *self.layout.signals[name].shape)
                for name, decode in zip(self.layout.task.outputs, self.adapters.values(), strict=True)
            ]

    def activations(self, device: torch.device, *, training: bool) -> int:
        # The 16-channel layer next to a signal dominates, at a third of its length on each axis.
        widest = (CHANNELS[1] * math.prod(n // 3 + 1 for n in extent) for extent in self.extents.values())
        return sum(2 * math.prod(extent) for extent in self.extents.values()) + (3 if training else 1) * sum(widest)
