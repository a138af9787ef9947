"""TokaMark's baseline: a convolutional encoder for each signal, a fusion network, and a decoder for each output."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tokacore.catalogue import Signal
from tokacore.layout import Layout
from tokacore.tasks import Role
from tokacore.windows import length
from tokatrain.data import Flags, Index, WindowSet
from tokatrain.loss import masked_error
from tokatrain.model import Model

HISTORY = 0.05  # seconds of input kept
CHANNELS = (1, 16, 32, 64)
LATENT = 16
_CONV = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
_TRANSPOSED = {1: nn.ConvTranspose1d, 2: nn.ConvTranspose2d, 3: nn.ConvTranspose3d}
_POOL = {1: nn.MaxPool1d, 2: nn.MaxPool2d, 3: nn.MaxPool3d}


def _extent(signal: Signal, samples: int) -> tuple[int, ...]:
    """Time, then the axes that the signal has."""
    return (samples, *signal.shape[: {"series": 0, "profile": 1, "video": 2}[signal.modality]])


class Norm(nn.BatchNorm1d):
    """Batch norm in any number of dimensions. A lone value has no variance, so it takes the running statistics."""

    def forward(self, x: Tensor) -> Tensor:
        training = self.training and x.numel() > x.shape[1]
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, training)


class InputNorm(nn.BatchNorm1d):
    """Batch norm whose running statistics average all batches, since no weight comes before it to outdate them.

    The last few small batches can miss a heavy tail, such as STFT power's, and their variance would then blow it up.
    """

    def forward(self, x: Tensor) -> Tensor:
        assert self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None
        if not self.training or x.numel() == 1:
            return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias)
        mean, variance = torch.zeros_like(self.running_mean), torch.zeros_like(self.running_var)
        y = F.batch_norm(x, mean, variance, self.weight, self.bias, training=True, momentum=1.0)
        share = 1 / self.num_batches_tracked.add_(1)
        self.running_mean.lerp_(mean, share)
        self.running_var.lerp_(variance, share)
        return y


def _encoder(extent: tuple[int, ...]) -> nn.Sequential:
    dims, layers = len(extent), nn.Sequential(InputNorm(1))
    for few, many in pairwise(CHANNELS):
        # Pooling commutes with ReLU, which then has less to do.
        layers.extend([_CONV[dims](few, many, 3, 3, 1), _POOL[dims](2, 2, 1), nn.ReLU(), Norm(many)])
        extent = tuple(((n - 1) // 3 + 1) // 2 + 1 for n in extent)
    return layers.extend([nn.Flatten(), nn.Linear(CHANNELS[-1] * math.prod(extent), LATENT)])


class Decoder(nn.Module):
    def __init__(self, extent: tuple[int, ...]) -> None:
        super().__init__()
        self.extents = [extent]  # from the smallest to the target's
        for _ in CHANNELS[1:]:
            self.extents.insert(0, tuple(n // 3 + 1 for n in self.extents[0]))
        self.linear = nn.Linear(LATENT, CHANNELS[-1] * math.prod(self.extents[0]))
        steps = list(pairwise(CHANNELS[::-1]))
        self.convs = nn.ModuleList(_TRANSPOSED[len(extent)](many, few, 3, 3, 1, 1) for many, few in steps)
        self.afters = nn.ModuleList([*(nn.Sequential(nn.ReLU(), Norm(few)) for _, few in steps[:-1]), nn.Identity()])

    def forward(self, latent: Tensor) -> Tensor:
        x: Tensor = self.linear(latent).unflatten(1, (-1, *self.extents[0]))
        for conv, after, extent in zip(self.convs, self.afters, self.extents[1:], strict=True):
            x = after(conv(x)[(..., *map(slice, extent))])
        return x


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
        self.adapters = nn.ModuleDict({name: Decoder(self.extents["output", name]) for name in task.outputs})

    def read(self, data: WindowSet, windows: Index, keep: Flags | None = None) -> list[Tensor]:
        extents = ((column, self.extents[column]) for column in self.layout.task.given)
        return [data.values(*column, windows, last=e[0]).nan_to_num_(0).view(-1, 1, *e) for column, e in extents]

    def forward(self, batch: list[Tensor]) -> list[Tensor]:
        """Each output's (B, T, H, W) values."""
        latent = self.backbone(torch.cat([f(x) for f, x in zip(self.encoder.values(), batch, strict=True)], dim=1))
        with torch.autocast(latent.device.type, enabled=False):
            return [
                decode(latent.float()).reshape(len(latent), -1, *self.layout.signals[name].shape)
                for name, decode in self.adapters.items()
            ]

    def errors(self, predictions: list[Tensor], data: WindowSet, windows: Index, wanted: Flags) -> Tensor:
        errors = []
        for name, prediction, rows in zip(self.layout.task.outputs, predictions, data.tensor(wanted).T, strict=True):
            errors.append((masked_error(prediction, data.values("output", name, windows)) * rows).sum())
        return torch.stack(errors)

    def signals(self, predictions: list[Tensor], data: WindowSet) -> list[Tensor]:
        return predictions

    def activations(self, device: torch.device, *, training: bool) -> int:
        # The 16-channel layer next to a signal dominates, at a third of its length on each axis.
        widest = (CHANNELS[1] * math.prod(n // 3 + 1 for n in extent) for extent in self.extents.values())
        return sum(2 * math.prod(extent) for extent in self.extents.values()) + (3 if training else 1) * sum(widest)
