"""What a recipe asks of a cache: every training, and what each still needs. Nothing is written here."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from tabulate import tabulate

from tokacore.cache import Manifest, Split
from tokacore.catalogue import MAST
from tokacore.errors import UserError, some
from tokacore.store import Store
from tokacore.tasks import PRETRAIN
from tokatrain.checkpoint import CHECKPOINT, epochs_done
from tokatrain.coders import has_gradient
from tokatrain.data import WindowSet
from tokatrain.job import Job
from tokatrain.objective import Batches
from tokatrain.plugin import code_of
from tokatrain.recipe import Recipe
from tokatrain.recode import recoded
from tokatrain.results import task_folder
from tokatrain.runs import WEIGHTS, Run, finished

State = Literal["train", "continue", "done", "copy", "not needed", "no training windows", "none of those signals"]


@dataclass
class Item:
    model: str
    task: str
    folder: Path
    run: Run  # its codecs are not fitted yet
    start: Path | None  # the folder of the weights that it starts from
    windows: int
    steps: int  # at most
    state: State = "train"
    done: int = 0  # epochs
    twin: Path | None = None  # a folder with the same training, finished by the time that this one is due

    @property
    def pending(self) -> bool:
        return self.state in ("train", "continue")


def open_split(cache: Path, run: Run, split: Split, device: torch.device, room: int = 0) -> WindowSet | None:
    """The windows that a run trains or validates on."""
    if split not in run.stores:
        return None
    return WindowSet(cache, run.stores[split], device, room, layout=run.layout, raw=run.raw, baseline=run.job.is_cnn)


@dataclass(frozen=True)
class Planner:
    cache: Path
    manifest: Manifest
    recipe: Recipe
    folder: Path

    def items(self, names: list[str]) -> list[Item]:
        """For each model, its pretraining if it has one, and then those tasks. Refuses now, not after hours."""
        items: list[Item] = []
        for model in dict.fromkeys(self.recipe.options.models):
            own = {name: self.recipe.settings(model, name) for name in names or [PRETRAIN]}
            starts = {name: of.start.run for name, of in own.items() if of.regime == "finetune"}
            base = self._pretraining(model) if "" in starts.values() else None
            mine = [self._task(model, name, starts.get(name), base) for name in names]
            for item in filter(None, [base, *mine]):
                self._settle(item, items)
                items.append(item)
            needed = base and any(item.pending and item.start == base.folder for item in mine)
            if base and base.pending and names and not needed:
                base.state = "not needed"
            elif base and needed and not base.pending and base.state not in ("done", "copy"):
                raise UserError(f"pretraining has {base.state}: train from scratch with --models Scratch")
        return items

    def _pretraining(self, model: str) -> Item:
        if PRETRAIN not in self.manifest.tasks and self.manifest.machine != MAST:
            raise UserError(
                f"{model} starts from a pretrained model: name one with --set start.run=FOLDER, define a task "
                "`pretrain`, or train from scratch with --models Scratch"
            )
        if PRETRAIN not in self.manifest.tasks:
            raise UserError(
                f"{model} starts from a pretrained model, and {self.cache} has no pretraining stores: run "
                f"`mastprep build --tasks pretrain --cache {self.cache}`, or train from scratch with --models Scratch"
            )
        return self._item(model, PRETRAIN, self.recipe.job(model, PRETRAIN), None, None)

    def _task(self, model: str, name: str, start: str | None, base: Item | None) -> Item:
        job = self.recipe.job(model, name)
        if job.network:
            job = job.model_copy(update={"network": job.network.model_copy(update={"code": code_of(job.network)})})
        if start is None:
            return self._item(model, name, job, None, None)
        folder, parent = (base.folder, base.run) if base and not start else _trained(Path(start))
        assert job.model
        if not parent.job.model:
            kind = "a CNN" if parent.job.is_cnn else "another kind of model"
            raise UserError(f"{folder} holds {kind}, from which a transformer cannot start")
        if parent.job.model.width != job.model.width:
            raise UserError(
                f"{model} is {job.model.width} wide on task {name}, and {folder} is {parent.job.model.width}: another "
                "width shares no parameter, so match model.width, pretrain at that width, or use --models Scratch"
            )
        return self._item(model, name, job, folder, parent)

    def _item(self, model: str, name: str, job: Job, start: Path | None, parent: Run | None) -> Item:
        stores, cpu = self.manifest.tasks[name], torch.device("cpu")
        sample = WindowSet(self.cache, next(iter(stores.values())), cpu)
        # Synthetic archives all number their shots alike, so only the folder tells them apart.
        archive = str(self.manifest.settings["source"]) if sample.synthetic else self.manifest.machine
        shots = {split: set(Store(self.cache / path)["shot"].tolist()) for split, path in stores.items()}
        seen = dict(parent.seen) if parent else {}
        if leaked := sorted(shots.get("test", set()).intersection(seen.get(archive, ()))):
            raise UserError(
                f"{start} has seen shot {some(leaked)}, which {self.cache} tests on: use one split for both"
            )
        seen[archive] = tuple(sorted({*seen.get(archive, ()), *shots.get("train", ()), *shots.get("val", ())}))
        run = Run(
            job=job,
            parent=parent.identity if parent else "",
            dataset=self.manifest.dataset,
            caveats=self.manifest.caveats,
            stores=stores,
            layout=recoded(job.signals.of(sample.stored), job.codecs),
            seen=seen,
        )
        opaque = [name for name, codec in run.layout.targets.items() if not has_gradient(codec)]
        if job.train.loss == "score" and job.model and opaque:
            raise UserError(f"train.loss=score needs a gradient, which the codec of {some(opaque, 3)} does not pass")
        if job.network and run.layout.tokens and run.layout.targets:
            run.new_model()  # refuse wrong options now
        data = open_split(self.cache, run, "train", cpu)
        batches = Batches(data, job) if data else None
        windows, steps = (len(batches.windows), batches.steps * job.train.epochs) if batches else (0, 0)
        return Item(model, name, task_folder(self.folder / model, name), run, start, windows, steps)

    def _settle(self, item: Item, earlier: list[Item]) -> None:
        item.run.check(item.folder)
        task = item.run.layout.task
        if (item.folder / WEIGHTS).exists():
            item.state = "done"
        elif not task.given or not task.outputs:
            item.state = "none of those signals"
        elif not item.windows:
            item.state = "no training windows"
        elif not any(map(item.run.job.train.weight, task.outputs)):
            raise UserError(f"train.weights gives every output of task {task.name} a weight of 0")
        elif twin := self._twin(item, earlier):
            item.state, item.twin = "copy", twin
        elif (item.folder / CHECKPOINT).exists():
            item.state, item.done = "continue", epochs_done(item.folder)

    def _twin(self, item: Item, earlier: list[Item]) -> Path | None:
        """The same training under another model's name, or in another run under the same --out."""
        if item.run.job.network:  # code that it imports may have changed
            return None
        identity = item.run.identity
        for folder in sorted(self.folder.parent.glob(f"*/*/{item.folder.name}")):
            with suppress(UserError, OSError):  # another run's damage is not this one's business
                if (run := finished(folder)) and run.identity == identity:
                    run.restored(folder).model(folder)
                    return folder
        return next((other.folder for other in earlier if other.pending and other.run.identity == identity), None)


def _trained(path: Path) -> tuple[Path, Run]:
    """`start.run` names a task's folder, or a model's, which stands for its pretraining."""
    for folder in (path.expanduser(), task_folder(path.expanduser(), PRETRAIN)):
        if run := finished(folder):
            return folder, run
    raise UserError(f"start.run: {path} holds no finished model: name a folder such as runs/default/FT-Base")


def plan_table(items: list[Item]) -> str:
    rows = []
    for item in items:
        job, state = item.run.job, f"copy {item.twin}" if item.state == "copy" else item.state
        epochs = " + ".join(str(phase.epochs) for phase in job.train.phases)
        rows.append(
            [item.model, item.task, "warm" if item.start else "scratch", item.windows, epochs, item.steps, state]
        )
    return tabulate(rows, ["model", "task", "start", "windows", "epochs", "steps", ""], intfmt=",")
