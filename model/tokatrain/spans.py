"""Tokens encoded from the timelines as a batch is drawn: one for each span of time, longer the further from the cut."""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tokacore.catalogue import Signal
from tokacore.codecs import basis
from tokacore.layout import Layout
from tokacore.records import fingerprint
from tokacore.tasks import Role, Task
from tokacore.windows import length
from tokatrain.data import Flags, Index, WindowSet
from tokatrain.job import Training
from tokatrain.loss import measured_in, spaced
from tokatrain.tables import Numbers

BINS = 5  # in a span
BIN_VALUES = 1024  # read for a bin, from 2 to 16 evenly spaced samples
BANDS = 32  # at most, on a signal's second axis: a spectrum's frequencies, or an image's columns
SLOW = 0.002  # seconds between samples, from which their offset from the cut matters
KNEE = 3.0  # deviations, beyond which a value counts by its logarithm
FINEST = 1e-3  # about what the float16 training timelines resolve
SMALL = 0.3  # the deviation of a token's parts before training


class Encoded(NamedTuple):
    """One signal in one role."""

    features: Tensor  # (window, span, bin x H x band): a DCT over the bins' means; NaN where unmeasured
    measured: Tensor  # (window, span, H): the share of each channel's samples
    last: Tensor  # (window, H x W): the newest bin, or the newest span if that is empty; else NaN


@dataclass(frozen=True)
class Spans:
    streams: dict[tuple[Role, str], Encoded]
    clock: Tensor  # (window, 1 + slow signal): the cut's time, and their samples' offsets from it
    mask: Tensor  # (window, slot), True for a token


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
        count = bins * h * min(w, BANDS)
        self.conditioner = Conditioner(len(edges), count)
        self.weight = nn.Parameter(SMALL * torch.randn(len(edges), count + h, width) / math.sqrt(count + h))
        self.label = nn.Parameter(SMALL * torch.randn(len(edges), 1, width))

    def encode(self, values: Tensor) -> Encoded:
        """From the (window, span, bin, sample, H, W) values at `rows`. An empty bin takes its span's mean."""
        reads, counts = values.shape[3], measured_in(values).sum(dim=3)
        sums = values.nan_to_num_(0).sum(dim=3)
        measured, last = counts.mean(dim=(2, 4)) / reads, _means(sums[:, :1], counts[:, :1])[:, 0, -1].flatten(1)
        features = self.cosines @ _means(_banded(sums), _banded(counts)).flatten(3)
        return Encoded(features.flatten(2), measured, last)

    def forward(self, encoded: Encoded) -> Tensor:
        """(span, window, d)."""
        x = torch.cat([self.conditioner(encoded.features), 1 - encoded.measured], dim=2)
        return torch.baddbmm(self.label, x.transpose(0, 1), self.weight)


def _means(sums: Tensor, counts: Tensor) -> Tensor:
    return torch.where(counts > 0, sums / counts, sums.sum(dim=2, keepdim=True) / counts.sum(dim=2, keepdim=True))


def _banded(x: Tensor) -> Tensor:
    if (w := x.shape[-1]) <= BANDS:
        return x
    return x @ (torch.arange(w, device=x.device)[:, None] * BANDS // w == torch.arange(BANDS, device=x.device)).float()


class SpanEncoder(nn.Module):
    slow: Tensor

    def __init__(self, layout: Layout, spans: tuple[float, ...], width: int) -> None:
        super().__init__()
        task, signals = layout.task, layout.signals
        self._streams: dict[tuple[Role, str], Stream] = {}
        self.projections = nn.ModuleDict()
        for role, name in task.given:
            own = edges(task, role, signals[name], spans)
            self._streams[role, name] = Stream(signals[name], own, width)
            key = fingerprint([end - first for first, end in own])[:8]
            self.projections[f"{role}:{name}:{key}"] = self._streams[role, name]
        # Of each slot: how many spans of its input are newer, or -1 for an actuator.
        self._ages = np.concatenate(
            [np.where(role == "input", np.arange(len(one.rows)), -1) for (role, _), one in self._streams.items()]
        )
        self.slots = len(self._ages)
        self.values = 3 * sum(s.rows.numel() * math.prod(signals[n].shape) for (_, n), s in self._streams.items())
        slow = [at for at, (_, name) in enumerate(task.columns) if signals[name].dt >= SLOW]
        self.register_buffer("slow", torch.tensor(slow, dtype=torch.int64), persistent=False)
        self.clock = nn.Sequential(clock := Conditioner(1 + len(slow)), linear := nn.Linear(1 + len(slow), width))
        self._fit_clock = clock.fit
        linear.weight.data *= SMALL

    def draw(self, count: int, plan: Training, rng: np.random.Generator) -> Flags:
        kept = rng.random((count, self.slots)) >= plan.token_dropout
        kept &= (rng.random((count, self.slots)) >= plan.chunk_dropout)[:, self._ages]
        return np.asarray(kept | (self._ages < 0))

    def read(self, data: WindowSet, windows: Numbers, keep: Numbers | None = None) -> Spans:
        streams = {key: one.encode(data.picked(*key, windows, one.rows)) for key, one in self._streams.items()}
        mask = torch.cat([encoded.measured.amax(dim=2) for encoded in streams.values()], dim=1) > 0
        cuts, offsets = data.clock(windows)
        clock = torch.cat([cuts[:, None], offsets.index_select(1, self.slow)], dim=1)
        return Spans(streams, clock, mask if keep is None else mask & data.tensor(keep))

    def calibrate(self, data: WindowSet, windows: Index) -> None:
        batches = [self.read(data, piece) for piece in np.array_split(windows, math.ceil(len(windows) / 64))]
        for key, stream in self._streams.items():
            stream.conditioner.fit(torch.cat([batch.streams[key].features for batch in batches]))
        self._fit_clock(torch.cat([batch.clock for batch in batches]))

    def forward(self, batch: Spans) -> tuple[Tensor, Tensor]:
        """(B, 1 + L, d) with the CLS row first, and its mask. CLS starts as a linear function of every feature."""
        x = torch.cat([stream(batch.streams[key]) for key, stream in self._streams.items()]).transpose(0, 1)
        cls = self.clock(batch.clock)[:, None] + (batch.mask[:, None].to(x.dtype) @ x) / math.sqrt(self.slots)
        return torch.cat([cls, x], dim=1).float(), F.pad(batch.mask, (1, 0), value=True)
