"""One signal as span tokens: means over bins of time, their DCT, its conditioning and its projection."""

import math
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tokacore.catalogue import Signal
from tokacore.codecs import basis
from tokacore.tasks import Role, Task
from tokacore.windows import length
from tokatrain.imputer import Imputer
from tokatrain.loss import measured_in, spaced

BINS = 5  # in a span
BIN_VALUES = 1024  # read for a bin, from 2 to 16 evenly spaced samples
BANDS = 32  # at most, on each axis of a spectrogram or an image
MOST_PROBES = 512  # in an array whose dead channels are estimated
KNEE = 3.0  # deviations, beyond which a value counts by its logarithm
FINEST = 1e-3  # about what the float16 training timelines resolve
SMALL = 0.3  # the deviation of a token's parts before training


class Encoded(NamedTuple):
    """One signal in one role."""

    features: Tensor  # (window, span, bin x band): a DCT over the bins' means; NaN where unmeasured
    present: Tensor  # (window, span), True if anything was measured
    last: Tensor  # (window, H x W): the newest bin, or the newest span if that is empty; else NaN


def edges(task: Task, role: Role, signal: Signal, spans: tuple[float, ...]) -> list[tuple[int, int]]:
    """Each span's first sample and end, counted from the window's start: back from the cut, then on from it."""

    def reach(most: int) -> list[int]:
        return sorted({0, most, *(min(most, max(1, signal.samples(end))) for end in accumulate(spans[:-1]))})

    count = length(task, role, signal)
    cut = min(count, length(task, "input", signal))
    past = cut if task.markovian else max(cut, signal.samples(sum(spans)))
    back = [(cut - far, cut - near) for near, far in pairwise(reach(past))]
    return back + [(cut + near, cut + far) for near, far in pairwise(reach(count - cut))]


class Conditioner(nn.Module):
    """Scales each feature by its own spread, and compresses its tails. NaN becomes the median."""

    centre: Tensor
    scale: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))

    def fit(self, values: Tensor) -> None:
        """By the mean absolute deviation, which tails sway less than the variance. Normal data gets a scale of 1."""
        self.centre.copy_(values.nanmedian(dim=0).values.nan_to_num(0))
        spread = math.sqrt(math.pi / 2) * (values - self.centre).abs_().nanmean(dim=0)
        self.scale.copy_(spread.nan_to_num(1).clamp(min=FINEST))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.centre).div_(KNEE * self.scale).nan_to_num_(0).asinh_().mul_(KNEE)


class Stream(nn.Module):
    """Encodes and projects one signal in one role. Spans differ in length, so each has its own projection."""

    rows: Tensor
    cosines: Tensor

    def __init__(self, signal: Signal, edges: list[tuple[int, int]], width: int) -> None:
        super().__init__()
        (h, w), longest = signal.shape, max(end - first for first, end in edges)
        bins = min(BINS, longest)
        reads = min(math.ceil(longest / bins), max(2, min(16, BIN_VALUES // (h * w))))
        rows = torch.stack([first + spaced(bins * reads, end - first) for first, end in edges])
        self.register_buffer("rows", rows.view(len(edges), bins, reads), persistent=False)
        self.register_buffer("cosines", torch.tensor(basis(bins, bins)) / math.sqrt(bins), persistent=False)
        count = bins * _banded(torch.zeros(h, w)).numel()
        self.conditioner = Conditioner(len(edges), count)
        self.imputer = Imputer(len(edges), h) if 1 < h <= MOST_PROBES and w == 1 else None
        self.weight = nn.Parameter(SMALL * torch.randn(len(edges), count, width) / math.sqrt(count))
        self.label = nn.Parameter(SMALL * torch.randn(len(edges), 1, width))

    def encode(self, values: Tensor) -> Encoded:
        """From the (window, span, bin, sample, H, W) values at `rows`. An empty bin takes its span's mean."""
        counts = measured_in(values).sum(dim=3)
        sums = values.nan_to_num_(0).sum(dim=3)
        present, last = counts.flatten(2).amax(dim=2) > 0, _means(sums[:, :1], counts[:, :1])[:, 0, -1].flatten(1)
        features = self.cosines @ _means(_banded(sums), _banded(counts)).flatten(3)
        return Encoded(features.flatten(2), present, last)

    def fit(self, features: Tensor) -> None:
        self.conditioner.fit(features)
        if self.imputer:
            self.imputer.fit(*self._levels(self.conditioner(features), features))

    def forward(self, features: Tensor) -> Tensor:
        """(span, window, d)."""
        x = self.conditioner(features)
        if self.imputer:
            levels, dead = self._levels(x, features)
            levels.copy_(self.imputer(levels, dead))
        return torch.baddbmm(self.label, x.transpose(0, 1), self.weight)

    def _levels(self, conditioned: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """Each channel's first coefficient as a (span, window, H) view, and 1 where it is dead."""
        levels, raw = (x.chunk(len(self.cosines), dim=2)[0].transpose(0, 1) for x in (conditioned, features))
        return levels, 1 - measured_in(raw)


def _means(sums: Tensor, counts: Tensor) -> Tensor:
    return torch.where(counts > 0, sums / counts, sums.sum(dim=2, keepdim=True) / counts.sum(dim=2, keepdim=True))


def _banded(x: Tensor) -> Tensor:
    """(..., H, W) summed in bands along each axis that is long, if it has two."""

    def bands(n: int) -> Tensor:
        return torch.eye(BANDS, device=x.device)[torch.arange(n, device=x.device) * BANDS // n]

    h, w = x.shape[-2:]
    x = x @ bands(w) if w > BANDS else x
    return bands(h).T @ x if h > BANDS and w > 1 else x
