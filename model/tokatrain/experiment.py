"""`run` and `evaluate`: which tasks, which stores, and what is already done."""

from dataclasses import dataclass
from pathlib import Path

import torch

from tokacore.cache import Manifest, Split
from tokacore.errors import UserError
from tokacore.files import exclusive
from tokacore.layout import Layout
from tokacore.store import Store, is_complete
from tokacore.tasks import select, tasks
from tokacore.terminal import note
from tokatrain.checkpoint import CHECKPOINT, save_tensors
from tokatrain.data import WindowSet
from tokatrain.hardware import Splitter, free_bytes, window_bytes
from tokatrain.predictors import references, trained
from tokatrain.recipe import Recipe
from tokatrain.results import Origin, Result, clear_task, write_overview, write_task
from tokatrain.runs import WEIGHTS, Run, task_folder
from tokatrain.scores import score
from tokatrain.table import Row
from tokatrain.train import train

MODEL = "MMT"
REFERENCES = ("mean", "persistence")


@dataclass(frozen=True)
class Experiment:
    cache: Path
    device: torch.device
    windows: bool = False  # also write each window's scores

    def run(self, wanted: str, recipes: dict[str, Recipe], out: Path) -> list[Row]:
        """Train and score each task in `out`, continuing whatever is there."""
        manifest, names = self._built(wanted)
        runs = {}
        for name in names:
            stores = manifest.tasks[name]
            layout = Layout.parse(Store(self.cache / next(iter(stores.values()))).attributes["layout"], self.cache)
            runs[name] = Run(
                recipe=recipes[name], dataset=manifest.dataset, caveats=manifest.caveats, stores=stores, layout=layout
            )
        rows = []
        with exclusive(out):
            for name, run in runs.items():  # refuse now, not after hours on the other tasks
                run.check(task_folder(out, name))
            for name, run in runs.items():
                folder = task_folder(out, name)
                finished = (folder / WEIGHTS).exists() or self._train(run, folder)
                outs = {label: out / label for label in REFERENCES} | ({MODEL: out} if finished else {})
                rows.append(self._score(name, run, outs, folder, reuse=True))
                if not finished:
                    rows[-1].remark = "no training windows" if rows[-1].results else "no usable windows"
        return rows

    def evaluate(self, wanted: str, model: str, out: Path) -> list[Row]:
        """Score a reference predictor on the cache's tasks, or a run on the stores that it recorded."""
        sources: dict[str, Manifest | Run]
        if model in REFERENCES:
            manifest, names = self._built(wanted)
            sources = dict.fromkeys(names, manifest)
        else:
            sources = dict(self._finished(wanted, Path(model)))
        if (model in REFERENCES or out.resolve() != Path(model).resolve()) and any(out.glob("task_*/run.json")):
            raise UserError(f"{out} holds another model's run, whose scores would be lost: pass another --out")
        outs = {model if model in REFERENCES else MODEL: out}
        with exclusive(out):
            rows = [self._score(name, source, outs, task_folder(Path(model), name)) for name, source in sources.items()]
            for row in rows:
                if not row.results:  # an earlier model's files would pass for this one's
                    clear_task(task_folder(out, row.task))
        return rows

    def _built(self, wanted: str) -> tuple[Manifest, list[str]]:
        manifest = Manifest.load(self.cache)
        names = _scored(wanted, list(manifest.tasks))
        if not names or (missing := [name for name in names if name not in manifest.tasks]):
            lacking = ",".join(missing) if names else "all"
            raise UserError(
                f"{self.cache} lacks {'task ' + lacking if names else 'built tasks'}: "
                f"run `mastprep build --tasks {lacking} --cache {self.cache}`, or pass another --cache"
            )
        return manifest, names

    def _finished(self, wanted: str, root: Path) -> dict[str, Run]:
        folders = {name: task_folder(root, name) for name in tasks()}
        runs = {name: run for name, at in folders.items() if (at / WEIGHTS).exists() and (run := Run.load(at))}
        if not runs:
            raise UserError(f"--model {root} is no finished run: pass mean, persistence, or a run such as runs/default")
        names = _scored(wanted, list(runs))
        for name in names:
            if name not in runs:
                raise UserError(f"{root} has no model for task {name}: train it with `tokatrain run --tasks {name}`")
            if (store := runs[name].stores.get("test")) and not is_complete(self.cache / store):
                raise UserError(f"{self.cache} lacks {store}, which {root} was made with: pass that --cache")
        return {name: runs[name] for name in names}

    def _open(self, stores: dict[Split, str], split: Split, share: float) -> WindowSet | None:
        """The split's windows, with that share of the GPU's free memory for their tables."""
        room = int(share * free_bytes(self.device))
        return WindowSet(self.cache, stores[split], self.device, room) if split in stores else None

    def _train(self, run: Run, folder: Path) -> bool:
        data, validation = self._open(run.stores, "train", 0.4), self._open(run.stores, "val", 0.1)
        if not data:
            return False
        if not validation:
            note(f"Task {run.layout.task.name} has no validation windows, so its last weights are kept.")
        clear_task(folder)  # the scores of any weights that were deleted
        run.save(folder)
        save_tensors(folder / WEIGHTS, train(folder, run.recipe, data, validation))
        (folder / CHECKPOINT).unlink()
        return True

    def _score(
        self, name: str, source: Manifest | Run, outs: dict[str, Path], folder: Path, reuse: bool = False
    ) -> Row:
        """Score each predictor named in `outs` that applies to the task, and write its files there."""
        stores = source.stores if isinstance(source, Run) else source.tasks[name]
        data = self._open(stores, "test", 0.5)
        if not data:
            return Row(name, remark="no test windows")
        predictors = {label: predict for label, predict in references(data.layout.task).items() if label in outs}
        run = source if isinstance(source, Run) and MODEL in outs else None
        if run:
            predictors[MODEL] = trained(run.model(folder), run.recipe.train.precision, data)
        if not predictors:
            return Row(name, remark="not every output is an input")

        caveats = ("synthetic data",) * data.synthetic + source.caveats
        if data.absurd_targets:
            caveats += ("absurd samples in the test targets were left out",)
        row, origins = Row(name), {}
        for label in predictors:
            origins[label] = Origin(
                model=label,
                run=str(folder.parent.resolve()) if label == MODEL else "",
                dataset=source.dataset,
                store=stores["test"],
                protocol=data.layout.protocol.name,
                caveats=caveats,
            )
            if reuse and (earlier := Result.load(task_folder(outs[label], name))) and earlier.origin == origins[label]:
                row.results[label] = earlier
        if todo := {label: predict for label, predict in predictors.items() if label not in row.results}:
            need = window_bytes(data.layout, run.recipe.model if run else None, self.device, training=False)
            for label, scores in score(data, todo, Splitter.fitting(need, self.device)).items():
                row.results[label] = write_task(
                    task_folder(outs[label], name), scores, origins[label], windows=self.windows
                )
        for label in predictors:
            write_overview(outs[label], origins[label])
        return row


def _scored(wanted: str, available: list[str]) -> list[str]:
    names = select(wanted, [name for name in available if tasks()[name].scored])
    if unscored := [name for name in names if not tasks()[name].scored]:
        raise UserError(f"{unscored[0]} is not a benchmark task: choose from 1-1 to 4-5, or a group")
    return names
