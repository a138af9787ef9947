"""A model's loss on one split: which windows go together, and how they are shared out."""

import math

import numpy as np
import torch
from torch import Tensor

from tokatrain import team
from tokatrain.data import Flags, Index, WindowSet
from tokatrain.flat import Flat
from tokatrain.graphs import Replayed
from tokatrain.hardware import Splitter, autocast
from tokatrain.job import Job, Training
from tokatrain.loss import ShotErrors, shares
from tokatrain.model import Model


class Batches:
    """The windows of each optimiser step. They follow from the seed and the epoch alone."""

    def __init__(self, data: WindowSet, job: Job) -> None:
        plan, self._seed = job.train, job.seed
        self.shots = np.unique(data.shot)
        if plan.shots:
            self.shots = np.sort(np.random.default_rng(job.seed).permutation(self.shots)[: plan.shots])
        self.windows = np.flatnonzero(np.isin(data.shot, self.shots))
        self._shot = np.searchsorted(self.shots, data.shot[self.windows])
        size = plan.batch_size * plan.accumulate
        units = len(self.shots if plan.batch_unit == "shots" else self.windows)
        self.steps = max(math.ceil(units / size), min(plan.min_steps, len(self.windows)))  # in an epoch
        # Shrunken batches still mix many shots: batch norm over one or two would learn to rely on their statistics.
        self.by_shot = plan.batch_unit == "shots" and self.steps == math.ceil(units / size)
        # Rates shrink with the root of the batch size: at full rates, small batches make a post-norm model collapse.
        self.rate_scale = min(1.0, math.sqrt(units / min(plan.min_steps, len(self.windows)) / size))

    def sample(self, count: int) -> Index:
        return np.random.default_rng(self._seed).permutation(self.windows)[:count]

    def of(self, epoch: int) -> list[Index]:
        """In random order, so that every piece of a batch has fair batch-norm statistics."""
        rng = np.random.default_rng([self._seed, epoch])
        order = rng.permutation(len(self.windows))
        if not self.by_shot:
            return np.array_split(self.windows[order], self.steps)
        step = (rng.permutation(len(self.shots)) % self.steps)[self._shot[order]]
        return np.split(self.windows[order[np.argsort(step, kind="stable")]], np.bincount(step).cumsum()[:-1])


class Objective:
    """Recording CUDA `graphs` pays only if batches come in a few sizes."""

    def __init__(self, model: Model, data: WindowSet, plan: Training, *, training: bool, graphs: bool = True) -> None:
        self.model, self.data, self.plan = model, data, plan
        self.flat = Flat(model) if training else None
        self.splitter = Splitter.fitting(data, model, training=training)
        self.weights = np.array([plan.weight(name) for name in data.layout.task.outputs])
        self.shots = ShotErrors(data) if plan.loss == "score" else None
        self._autocast = autocast(data.device, plan.precision)
        on_gpu = data.device.type == "cuda" and data.resident and all(coder.gain for coder in data.coders)
        self.replayed = Replayed(data.device) if on_gpu and graphs and model.replayable else None

    def step(self, windows: Index, rng: np.random.Generator) -> Tensor:
        """Leave the model with the gradient of one batch, less what dropout takes. Every process draws the same."""
        keep, wanted = self.model.draw(len(windows), self.plan, rng), self.data.has_target(windows)
        wanted &= rng.random(wanted.shape) >= self.plan.target_dropout
        return self(windows, wanted, self.data.tensor(shares(wanted, self.weights)), keep)

    def __call__(self, windows: Index, wanted: Flags, share: Tensor, *keep: Flags) -> Tensor:
        """This process's part of the (output,) terms that sum to the loss.

        `share` comes from the counts of the whole batch, so the gradients of all pieces add up to the batch's.
        """
        mine, training = np.arange(team.rank(), len(windows), team.size()), bool(self.flat)

        def accumulate(pieces: list[Index]) -> Tensor:
            if self.flat:
                self.flat.gradient.zero_()
            if self.shots:
                self.shots.batch.zero_()
            total = torch.zeros_like(share)
            for piece in filter(len, pieces):
                rows = [self.data.index(array[mine[piece]]) for array in (windows, wanted, *keep)]
                total += self.replayed(self._piece, share, *rows) if self.replayed else self._piece(share, *rows)
            return total

        if self.model.training != training:
            self.model.train(training)
        with torch.set_grad_enabled(training):
            terms = self.splitter.run(len(mine), accumulate, self.plan.accumulate if training else 1)
        if self.flat:
            team.total(self.flat.gradient)
        if self.shots:
            self.shots.sums += team.total(self.shots.batch)
        return terms

    def _piece(self, share: Tensor, windows: Tensor, wanted: Tensor, keep: Tensor | None = None) -> Tensor:
        batch = self.model.read(self.data, windows, keep)
        with self._autocast:
            predictions = self.model(batch)
        if self.shots:
            errors = self.model.window_errors(predictions, self.data, windows)
            terms = self.shots.weighted(errors, self.data.shots(windows), self.data.tensor(wanted)) * share
        else:
            terms = self.model.errors(predictions, self.data, windows, wanted) * share
        if self.flat:
            self.flat.add_gradient(terms.sum())
        return terms.detach()
