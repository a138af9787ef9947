"""The training loop."""

import math
import time
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokacore.errors import UserError
from tokacore.terminal import progress
from tokatrain.checkpoint import Checkpoint, Epoch
from tokatrain.data import Index, WindowSet, draw_dropout
from tokatrain.hardware import Splitter, autocast, window_bytes
from tokatrain.loss import Loss, weights
from tokatrain.mmt import MMT
from tokatrain.recipe import Recipe


def schedule(step: int, steps: int, warmup: float) -> float:
    """The share of the peak rate: a linear warm-up, then a cosine to zero."""
    rising = math.ceil(warmup * steps)
    if step < rising:
        return (step + 1) / rising
    return 0.5 * (1 + math.cos(math.pi * (step - rising) / (steps - rising)))


class Objective:
    """The loss of a model on one split, computed in pieces that fit in memory."""

    def __init__(self, model: MMT, data: WindowSet, recipe: Recipe, *, training: bool) -> None:
        self.model, self.data, self.training = model, data, training
        self.loss = Loss(data.layout, data.device)
        self.autocast = autocast(data.device, recipe.train.precision)
        need = window_bytes(data.layout, recipe.model, data.device, training=training)
        self.splitter = Splitter.fitting(need, data.device)

    def __call__(self, windows: Index, keep: NDArray[np.bool_] | None = None) -> Tensor:
        """(output,) terms that sum to the loss. In training, the model is left with its gradient.

        Every piece is weighted by the counts of the whole batch, so the pieces' gradients add up to the batch's.
        """
        weight = weights(self.data.has_target(windows), self.data.device)

        def accumulate(pieces: list[Index]) -> Tensor:
            self.model.zero_grad()
            total = torch.zeros_like(weight)
            for piece in pieces:
                with self.autocast:
                    predictions = self.model(self.data.inputs(windows[piece], None if keep is None else keep[piece]))
                terms = self.loss(predictions, self.data.targets(windows[piece])) * weight
                if self.training:
                    terms.sum().backward()
                total += terms.detach()
            return total

        if self.model.training != self.training:
            self.model.train(self.training)
        with torch.set_grad_enabled(self.training):
            return self.splitter.run(len(windows), accumulate)


def train(folder: Path, recipe: Recipe, data: WindowSet, validation: WindowSet | None) -> dict[str, Tensor]:
    """Train, or continue from the folder's checkpoint, and return the weights that validated best (else the last)."""
    plan, layout = recipe.train, data.layout
    torch.manual_seed(recipe.seed)
    model = MMT(layout, recipe.model).to(data.device)
    steps = max(math.ceil(len(data) / plan.batch_size), min(plan.min_steps, len(data)))  # in an epoch
    # Rates shrink with the root of the batch size: at full rates, small batches make a post-norm model collapse.
    scale = min(1.0, math.sqrt(len(data) / min(plan.min_steps, len(data)) / plan.batch_size))
    groups = [{"params": model.get_submodule(block).parameters(), "peak": scale * rate} for block, rate in plan.rates]
    optimizer = torch.optim.AdamW(groups, weight_decay=plan.weight_decay, fused=True)
    parameters = list(model.parameters())
    objective = Objective(model, data, recipe, training=True)
    held_out = Objective(model, validation, recipe, training=False) if validation else None

    state = Checkpoint(folder, model, optimizer)
    done = len(state.epochs)
    with progress(
        f"Task {layout.task.name} on {data.device}", plan.epochs * steps, "step", initial=done * steps
    ) as bar:
        for epoch in range(done, plan.epochs):
            if state.epochs_since_best >= plan.patience:
                break
            # Order and dropout follow from the seed and the epoch, so a continued run equals an unbroken one.
            rng = np.random.default_rng([recipe.seed, epoch])
            torch.manual_seed(rng.integers(2**63))
            began, losses = time.perf_counter(), []
            for step, windows in enumerate(np.array_split(rng.permutation(len(data)), steps), epoch * steps):
                keep = draw_dropout(layout, len(windows), plan.token_dropout, plan.chunk_dropout, rng)
                losses.append(objective(np.sort(windows), keep))
                torch.nn.utils.clip_grad_norm_(parameters, plan.clip)
                for group in optimizer.param_groups:
                    group["lr"] = group["peak"] * schedule(step, plan.epochs * steps, plan.warmup)
                optimizer.step()
                bar.update()
            loss = _mean(
                torch.stack(losses), data, f"training epoch {epoch + 1}"
            )  # losses stay on the device until now
            val_loss = None
            if held_out:
                val_loss = _mean(held_out(np.arange(len(held_out.data)))[None], data, f"validating epoch {epoch + 1}")
            state.save(Epoch(epoch=epoch + 1, loss=loss, val_loss=val_loss, seconds=time.perf_counter() - began))
            bar.set_postfix(loss=loss, val_loss=val_loss, refresh=False)
    return state.best


def _mean(terms: Tensor, data: WindowSet, stage: str) -> float:
    """The mean loss from (step, output) terms, all of which must be finite."""
    task = data.layout.task
    for step, output in (~terms.isfinite()).nonzero()[:1].tolist():
        raise UserError(
            f"task {task.name}: the loss of {task.outputs[output]} is not finite at step {step + 1} of {stage}: "
            "lower train.rates, and pass another --out"
        )
    return float(terms.sum(dim=1).mean())
