"""A model's loss on one split: which windows go together, and how they are shared out."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from tokacore.errors import UserError
from tokatrain import team
from tokatrain.data import Flags, Index, WindowSet
from tokatrain.hardware import Splitter, autocast
from tokatrain.job import Job, Training
from tokatrain.loss import shares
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
        self._by_shot = plan.batch_unit == "shots" and self.steps == math.ceil(units / size)
        # Rates shrink with the root of the batch size: at full rates, small batches make a post-norm model collapse.
        self.rate_scale = min(1.0, math.sqrt(units / min(plan.min_steps, len(self.windows)) / size))

    def of(self, epoch: int) -> list[Index]:
        """In random order, so that every piece of a batch has fair batch-norm statistics."""
        rng = np.random.default_rng([self._seed, epoch])
        order = rng.permutation(len(self.windows))
        if not self._by_shot:
            return np.array_split(self.windows[order], self.steps)
        step = (rng.permutation(len(self.shots)) % self.steps)[self._shot[order]]
        return np.split(self.windows[order[np.argsort(step, kind="stable")]], np.bincount(step).cumsum()[:-1])


@dataclass
class Objective:
    model: Model
    data: WindowSet
    plan: Training
    training: bool

    def __post_init__(self) -> None:
        self.network: nn.Module = self.model  # or a wrapper that exchanges its gradients
        self.splitter = Splitter.fitting(self.data, self.model, training=self.training)
        self.weights = np.array([self.plan.weight(name) for name in self.data.layout.task.outputs])
        self._autocast = autocast(self.data.device, self.plan.precision)

    def step(self, windows: Index, rng: np.random.Generator) -> Tensor:
        """Leave the model with the gradient of one batch, less what dropout takes. Every process draws the same."""
        keep, wanted = self.model.draw(len(windows), self.plan, rng), self.data.has_target(windows)
        wanted &= rng.random(wanted.shape) >= self.plan.target_dropout
        return self(windows, wanted, self.data.tensor(shares(wanted, self.weights)), keep)

    def __call__(self, windows: Index, wanted: Flags, share: Tensor, keep: Flags | None = None) -> Tensor:
        """This process's part of the (output,) terms that sum to the loss.

        `share` comes from the counts of the whole batch, so the gradients of all pieces add up to the batch's.
        """
        mine = np.arange(team.rank(), len(windows), team.size())
        if not len(mine):  # a process with no window must still join in the exchange
            mine, share = np.arange(1), share * 0

        def accumulate(pieces: list[Index]) -> Tensor:
            self.model.zero_grad()
            total = torch.zeros_like(share)
            for piece in pieces:
                rows = mine[piece]
                with team.exchanging(self.network, piece is pieces[-1]):
                    batch = self.model.read(self.data, windows[rows], None if keep is None else keep[rows])
                    with self._autocast:
                        predictions = self.network(batch)
                    terms = self.model.errors(predictions, self.data, windows[rows], wanted[rows]) * share
                    if self.training:
                        (terms.sum() * team.size()).backward()  # the exchange takes a mean
                total += terms.detach()
            return total

        def without_retry(pieces: list[Index]) -> Tensor:
            try:
                return accumulate(pieces)
            except torch.OutOfMemoryError:  # an exchange that has begun cannot begin again
                remedy = "free it, or halve this regime's batch_size and double its accumulate"
                raise UserError(f"a GPU ran out of memory on task {self.data.layout.task.name}: {remedy}") from None

        if self.model.training != self.training:
            self.model.train(self.training)
        work = accumulate if self.network is self.model else without_retry
        with torch.set_grad_enabled(self.training):
            return self.splitter.run(len(mine), work, self.plan.accumulate if self.training else 1)
