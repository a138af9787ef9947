"""Tokens encoded from the timelines as a batch is drawn: one for each span of time, longer the further from the cut."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tokacore.layout import Layout
from tokacore.records import fingerprint
from tokacore.tasks import Role
from tokatrain.data import BLOCK_VALUES, Flags, Index, WindowSet
from tokatrain.job import Training
from tokatrain.streams import SMALL, Conditioner, Encoded, Stream, edges
from tokatrain.tables import Numbers

SLOW = 0.002  # seconds between samples, from which their offset from the cut matters


@dataclass(frozen=True)
class Spans:
    streams: dict[tuple[Role, str], Encoded]
    cut: Tensor  # (window, 1) seconds
    offsets: Tensor  # (window, slow signal): of their samples from the cut, scaled to a deviation of 1
    mask: Tensor  # (window, slot), True for a token


class Time(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conditioner, self.weight = Conditioner(1), nn.Parameter(SMALL * torch.randn(width))

    def forward(self, cut: Tensor) -> Tensor:
        return self.weight.mul(self.conditioner(cut))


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
        self._counts, self.slots = [len(one.rows) for one in self._streams.values()], len(self._ages)
        self.values = 3 * sum(s.rows.numel() * math.prod(signals[n].shape) for (_, n), s in self._streams.items())
        slow = {f"{role}:{name}": at for at, (role, name) in enumerate(task.columns) if signals[name].dt >= SLOW}
        self.register_buffer("slow", torch.tensor(list(slow.values()), dtype=torch.int64), persistent=False)
        self.offsets = nn.ParameterDict([(key, SMALL * torch.randn(width) / math.sqrt(len(slow))) for key in slow])
        # Shots last a second on one machine and minutes on another, so a warm start must not carry this across.
        machine = fingerprint(sorted({signal.stored.machine for signal in signals.values()}))[:8]
        self.clock = nn.ModuleDict({f"time:{machine}": Time(width)})

    def draw(self, count: int, plan: Training, rng: np.random.Generator) -> Flags:
        kept = rng.random((count, self.slots)) >= plan.token_dropout
        kept &= (rng.random((count, self.slots)) >= plan.chunk_dropout)[:, self._ages]
        return np.asarray(kept | (self._ages < 0))

    def read(self, data: WindowSet, windows: Numbers, keep: Numbers | None = None) -> Spans:
        streams = {key: one.encode(data.picked(*key, windows, one.rows)) for key, one in self._streams.items()}
        if keep is not None:  # a dropped token reads as unmeasured, to the gate too
            for key, kept in zip(streams, data.tensor(keep).split(self._counts, dim=1), strict=True):
                streams[key].present.logical_and_(kept)
                streams[key].last.masked_fill_(~kept[:, :1], torch.nan)
        mask = torch.cat([encoded.present for encoded in streams.values()], dim=1)
        cuts, offsets = data.clock(windows)
        return Spans(streams, cuts[:, None], math.sqrt(12) * offsets.index_select(1, self.slow), mask)

    def calibrate(self, data: WindowSet, windows: Index) -> None:
        pieces = np.array_split(windows, min(len(windows), math.ceil(len(windows) * self.values / BLOCK_VALUES)))
        batches = [self.read(data, piece) for piece in pieces]
        for key, stream in self._streams.items():
            stream.fit(torch.cat([batch.streams[key].features for batch in batches]))
        (clock,) = self.clock.values()
        assert isinstance(clock, Time)
        clock.conditioner.fit(torch.cat([batch.cut for batch in batches]))

    def forward(self, batch: Spans) -> tuple[Tensor, Tensor]:
        """(B, 1 + L, d) with the CLS row first, and its mask. CLS starts as a linear function of every feature."""
        x = torch.cat([stream(batch.streams[key].features) for key, stream in self._streams.items()]).transpose(0, 1)
        (clock,) = self.clock.values()
        cls = clock(batch.cut) + (batch.mask[:, None].to(x.dtype) @ x)[:, 0] / math.sqrt(self.slots)
        if self.offsets:
            cls = cls + batch.offsets @ torch.stack(list(self.offsets.values()))
        return torch.cat([cls[:, None], x], dim=1).float(), F.pad(batch.mask, (1, 0), value=True)
