"""The training loop."""

import math
import signal
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tokacore.errors import Stopped, UserError, some
from tokatrain import team
from tokatrain.checkpoint import Checkpoint
from tokatrain.data import WindowSet
from tokatrain.job import Job, Phase, Training
from tokatrain.loss import shares
from tokatrain.model import Model
from tokatrain.monitor import Monitor, monitoring
from tokatrain.objective import Batches, Objective
from tokatrain.recipe import Options

LOOK_SECONDS = 2.0  # between looks at the losses, each of which waits for the device
SAVING_SHARE = 0.03  # of the time, at most, goes on the checkpoints after epochs


def schedule(step: int, steps: int, plan: Training) -> float:
    """The share of the peak rate: a linear warm-up, then a cosine to zero or no change."""
    rising = math.ceil(plan.warmup * steps)
    if step < rising:
        return (step + 1) / rising
    return 1.0 if plan.schedule == "constant" else 0.5 * (1 + math.cos(math.pi * (step - rising) / (steps - rising)))


class Learner:
    """Updates the blocks that learn in one phase. The others are frozen."""

    def __init__(self, model: Model, data: WindowSet, phase: Phase, plan: Training, *, graphs: bool = True) -> None:
        for name, block in model.named_children():
            block.requires_grad_(name in phase.rates)
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise UserError("nothing would learn: every block that this model has is frozen")
        self.objective = Objective(model, data, plan, training=True, graphs=graphs)
        assert self.objective.flat
        self._flat, self._clip = self.objective.flat, plan.clip
        groups = [
            {"params": [self._flat.blocks[b]], "peak": r} for b, r in phase.rates.items() if b in self._flat.blocks
        ]
        self.optimizer = torch.optim.AdamW(groups, weight_decay=plan.weight_decay, fused=True)

    def update(self, share: float) -> None:
        """With the objective's gradient, at that share of the peak rates."""
        if self._clip:
            self._flat.clip(self._clip)
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * share
        self.optimizer.step()


class Trainer:
    """Trains a model, or continues from the folder's checkpoint."""

    def __init__(
        self, folder: Path, job: Job, model: Model, data: WindowSet, validation: WindowSet | None, options: Options
    ) -> None:
        self.folder, self.job, self.model, self.options = folder, job, model.to(data.device), options
        self.batches, self.state = Batches(data, job), Checkpoint(folder, model)
        self.data, self.validation = data, validation
        team.share(model.state_dict().values())
        self._losses: list[Tensor] = []  # (output,) terms of the steps since the last look; they stay on the device
        self._looked = self._saved = time.perf_counter()
        self._saving = 0.0  # seconds that the last checkpoint took

    def run(self, title: str) -> dict[str, Tensor]:
        """The weights that validated best, or else the last."""
        plan, state = self.job.train, self.state
        steps = plan.epochs * self.batches.steps
        with monitoring(title, self.folder, steps, self._steps, tensorboard=self.options.tensorboard) as monitor:
            for stage, phase in list(enumerate(plan.phases, 1))[state.at.stage - 1 :]:
                self._stage(stage, phase, monitor)
        self._check_weights(state.best.values())
        return state.best

    def _stage(self, stage: int, phase: Phase, monitor: Monitor) -> None:
        plan, state = self.job.train, self.state
        graphs, validation = self.options.cuda_graphs, self.validation
        learner = Learner(self.model, self.data, phase, plan, graphs=graphs and not self.batches.by_shot)
        held_out = Objective(self.model, validation, plan, training=False, graphs=graphs) if validation else None
        shots = learner.objective.shots
        state.begin(stage, learner.optimizer, {"weights": shots.weights, "sums": shots.sums} if shots else {})
        while state.at.in_stage < phase.epochs and min(state.at.since_best, state.at.in_stage) < plan.patience:
            self._epoch(phase, learner, held_out, monitor)

    @property
    def _steps(self) -> int:
        """Taken and looked at, since the training began."""
        return len(self.state.at.epochs) * self.batches.steps + self.state.at.steps

    def _epoch(self, phase: Phase, learner: Learner, held_out: Objective | None, monitor: Monitor) -> None:
        plan, at, steps = self.job.train, self.state.at, self.batches.steps
        device = next(self.model.parameters()).device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        self._looked = time.perf_counter()  # an epoch's seconds leave out the set-up and checkpoint before it
        if plan.shift:
            self.data.shift(np.random.default_rng([self.job.seed, len(at.epochs), 0, 2]))
        for step, windows in list(enumerate(self.batches.of(len(at.epochs))))[at.steps :]:
            # Dropout follows from the seed and the step, so a continued run equals an unbroken one.
            rng = np.random.default_rng([self.job.seed, len(at.epochs), step, 1])
            generator.manual_seed(int(rng.integers(2**62)) + team.rank())
            self._losses.append(learner.objective.step(windows, rng))
            learner.update(self.batches.rate_scale * schedule(at.in_stage * steps + step, phase.epochs * steps, plan))
            monitor.bar.update()
            self._attend(monitor)
        self._look(monitor)
        val_loss = self._validate(held_out, monitor) if held_out else None
        self._look(monitor)
        if learner.objective.shots:
            learner.objective.shots.end_epoch()
        epoch = self.state.end_epoch(val_loss)
        monitor.bar.set_postfix(loss=epoch.loss, val_loss=val_loss, refresh=False)
        if team.anyone(SAVING_SHARE * (time.perf_counter() - self._saved) > self._saving)[0]:
            self._save()
        else:
            team.once(self.state.log)

    def _validate(self, objective: Objective, monitor: Monitor) -> float:
        team.share(self.model.buffers())  # the batch-norm statistics that get saved
        data, everything = objective.data, np.arange(len(objective.data))
        wanted = data.has_target(everything)
        share = data.tensor(shares(wanted, objective.weights))
        terms = torch.zeros_like(share)
        size = max(256, 3 * len(self.batches.windows) // self.batches.steps)  # about as long as a training step
        for windows in np.array_split(everything, math.ceil(len(data) / size)):
            terms += objective(windows, wanted[windows], share)
            self._attend(monitor)
        if objective.shots:  # its sums are already those of all processes
            terms = objective.shots.end_epoch() * share * data.tensor(wanted.sum(axis=0))
        else:
            team.total(terms)
        self._check(terms, f"in validation after step {self._steps}")
        values = dict(zip((f"val_loss/{name}" for name in data.layout.task.outputs), terms.tolist(), strict=True))
        monitor.record(self._steps, values | {"val_loss": sum(values.values())})
        return float(sum(values.values()))

    def _attend(self, monitor: Monitor) -> None:
        """Between steps: look at the losses, save, or stop, as the clock or a signal asks of any process."""
        now = time.perf_counter()
        due = (now - self._looked > LOOK_SECONDS, now - self._saved > self.options.checkpoint_seconds)
        look, save, stop = team.anyone(*due, bool(monitor.stop))
        if look or save or stop:
            self._look(monitor)
        if save or stop:
            self._save()
        if stop:
            raise Stopped(f"saved {self.folder} after step {self._steps}", monitor.stop or signal.SIGTERM)

    def _look(self, monitor: Monitor) -> None:
        losses = []
        rows = team.total(torch.stack(self._losses)).cpu() if self._losses else torch.empty(0)
        for step, terms in enumerate(rows, self._steps + 1):
            self._check(terms, f"at step {step}")
            losses.append(float(terms.sum()))
            monitor.record(step, {"loss": losses[-1]})
        now = time.perf_counter()
        self.state.advance(losses, now - self._looked)
        self._losses, self._looked = [], now

    def _check(self, terms: Tensor, when: str) -> None:
        outputs = self.data.layout.task.outputs
        if bad := [name for name, finite in zip(outputs, terms.isfinite().tolist(), strict=True) if not finite]:
            raise self._diverged(f"the loss of {some(bad, 3)} is not finite {when}")

    def _save(self) -> None:
        began = time.perf_counter()
        self._check_weights(self.model.parameters())
        team.once(self.state.save)
        self._saved, self._saving = time.perf_counter(), time.perf_counter() - began

    def _check_weights(self, weights: Iterable[Tensor]) -> None:
        """A finite loss can have an infinite gradient, and the step that it spoils must not replace a good one."""
        if not torch.nn.utils.get_total_norm([w for w in weights if w.is_floating_point()], math.inf).isfinite():
            raise self._diverged(f"the weights are not finite after step {self._steps}")

    def _diverged(self, what: str) -> UserError:
        return UserError(
            f"{self.folder}: {what}. Any earlier checkpoint is kept. Lower the rates, and pass another --name"
        )
