"""Carrying out a plan: training each model on each task, and scoring it."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save

from tokacore.cache import Manifest
from tokacore.errors import UserError, some
from tokacore.files import write_text
from tokacore.tasks import PRETRAIN
from tokacore.terminal import note
from tokatrain import team, warm
from tokatrain.checkpoint import CHECKPOINT, save_bytes
from tokatrain.evaluation import Evaluator, check_stores, hold
from tokatrain.forecast import SHORT_STEPS, forecast
from tokatrain.hardware import free_bytes
from tokatrain.mmt import MMT
from tokatrain.model import CALIBRATION_WINDOWS, Model
from tokatrain.objective import Batches
from tokatrain.plan import Item, Planner, open_split, plan_table
from tokatrain.recipe import Recipe
from tokatrain.recode import fitted
from tokatrain.report.tables import write_tables
from tokatrain.results import REFERENCES, Listing, clear_task
from tokatrain.runs import WEIGHTS, Run, finished
from tokatrain.table import Row
from tokatrain.train import Trainer


@dataclass(frozen=True)
class Experiment:
    cache: Path
    manifest: Manifest
    device: torch.device
    recipe: Recipe
    folder: Path

    def announce(self, names: list[str], *, scoring: bool, always_time: bool = False) -> list[Item]:
        """Print the plan for those tasks, or for pretraining alone if there are none, and how long it should take."""
        items = self._plan(names)
        if pending := [item for item in items if item.pending]:
            workers = f"{team.size()} x {self.device.type}" if team.size() > 1 else self.device
            note(f"Plan for {self.folder}, on {workers}:\n\n{plan_table(items)}\n")
            if always_time or sum(item.steps for item in pending) >= SHORT_STEPS:
                note(forecast(pending, self.cache, self.device, scoring=scoring) + "\n")
        elif always_time or not scoring:
            note(f"Nothing is left to train in {self.folder}.")
        return items

    def run(self, names: list[str], *, scoring: bool) -> list[Row]:
        """Continue whatever is in the folder."""
        evaluator, rows = Evaluator(self.cache, self.device, reuse=True), {name: Row(name) for name in names}
        # Planned once before the lock, so that a refusal leaves no folder behind.
        used = [item.run.stores for item in self._plan(names) if item.pending or item.task != PRETRAIN]
        stores = {path for own in used for split, path in own.items() if scoring or split != "test"}
        check_stores(self.cache, stores, self.folder.parent)
        with hold(self.folder):
            items = self.announce(names, scoring=scoring)
            team.once(partial(Listing.extend, self.folder, self.recipe.options.models))
            for name in names if scoring else ():
                outs = {label: self.folder / label for label in REFERENCES}
                rows[name] = evaluator.references(name, self.manifest, outs)
            for item in items:
                if item.state == "copy":
                    team.once(partial(_copy, item))
                elif item.pending:
                    self._train(item)
                team.once(partial(_tidy, item.folder))
                if item.task == PRETRAIN or not scoring:
                    continue
                row, root = rows[item.task], item.folder.parent
                if run := team.once(partial(finished, item.folder)):
                    row.results |= evaluator.model(run, root, item.model, root).results
                else:
                    row.remark = item.state if row.results else "no usable windows"
            if any(row.results for row in rows.values()):
                team.once(partial(write_tables, [self.folder], self.folder / "report", self.manifest.dataset))
        return list(rows.values())

    def _plan(self, names: list[str]) -> list[Item]:
        items = team.once(partial(Planner(self.cache, self.manifest, self.recipe, self.folder).items, names))
        if not items:
            raise UserError(f"nothing to pretrain: no model among {', '.join(self.recipe.options.models)} needs it")
        return items

    def _train(self, item: Item) -> None:
        run, room = team.once(partial(self._prepare, item)), free_bytes(self.device)
        data = open_split(self.cache, run, "train", self.device, int(0.6 * room))
        validation = open_split(self.cache, run, "val", self.device, int(0.1 * room))
        assert data
        if not validation:
            note(f"Task {item.task} has no validation windows, so its last weights are kept.")
        torch.manual_seed(run.job.seed)
        model = run.new_model().to(self.device)
        if item.state != "continue":
            model.calibrate(data, Batches(data, run.job).sample(CALIBRATION_WINDOWS))
            if item.start:
                _warm_start(model, item, item.start)
        trainer = Trainer(item.folder, run.job, model, data, validation, self.recipe.options)
        team.once(partial(save_bytes, item.folder / WEIGHTS, save(trainer.run(f"{item.model} on {item.task}"))))

    def _prepare(self, item: Item) -> Run:
        _tidy(item.folder)
        clear_task(item.folder)  # the scores of any weights that were deleted
        if item.state == "continue" and (saved := Run.load(item.folder)):
            return saved.restored(item.folder)
        data = open_split(self.cache, item.run, "train", self.device)
        assert data
        run = item.run.model_copy(
            update={"layout": fitted(item.run.layout, item.run.job, data, self.folder / "codecs")}
        )
        run.save(item.folder)
        return run


def _warm_start(model: Model, item: Item, start: Path) -> None:
    parent = finished(start)
    source = parent and parent.restored(start).model(start)
    assert isinstance(model, MMT) and isinstance(source, MMT)
    outcomes = warm.warm_start(model, source, item.run.job.load)
    team.once(partial(write_text, item.folder / "warm-start.txt", f"From {start}\n{warm.listing(outcomes)}"))
    note(f"{item.model} on {item.task} starts from {start}:\n  {warm.summary(outcomes)}")
    learning = tuple(block for phase in item.run.job.train.phases for block in phase.rates)
    if stuck := [part for part, reused, _ in outcomes if not reused and not part.startswith(learning)]:
        note(f"  afresh and frozen in every stage, so they stay random: {some(stuck, 4)}")


def _copy(item: Item) -> None:
    assert item.twin
    clear_task(item.folder)
    for file in sorted(item.twin.glob("[!.]*.*"), key=lambda file: file.name == "scores.json"):
        if file.is_file() and file.name not in (WEIGHTS, CHECKPOINT):
            save_bytes(item.folder / file.name, file.read_bytes())
    save_bytes(item.folder / WEIGHTS, (item.twin / WEIGHTS).read_bytes())


def _tidy(folder: Path) -> None:
    """Delete what a killed command was writing, and the checkpoint of a finished training."""
    for scratch in folder.glob(".*.tmp"):
        scratch.unlink()
    if (folder / WEIGHTS).exists():
        (folder / CHECKPOINT).unlink(missing_ok=True)
