"""Scoring trained models and reference predictors on a cache, and writing their files."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tokacore.cache import Manifest, Split
from tokacore.codecs import Identity
from tokacore.errors import UserError, some
from tokacore.files import exclusive
from tokacore.records import fingerprint
from tokacore.store import is_complete
from tokacore.tasks import select, tasks
from tokacore.terminal import note
from tokatrain import team
from tokatrain.data import WindowSet
from tokatrain.hardware import Splitter, free_bytes
from tokatrain.job import Codecs, Subset, chosen
from tokatrain.predictors import references, trained
from tokatrain.results import REFERENCES, Listing, Origin, Result, clear_task, task_folder, write_overview, write_task
from tokatrain.runs import Run, finished
from tokatrain.scores import scorable, score
from tokatrain.table import Row


def hold(folder: Path) -> ExitStack:
    """Keep other commands out of a folder that the whole team writes to."""
    stack = ExitStack()
    team.once(lambda: stack.enter_context(exclusive(folder)))
    return stack


def built_tasks(cache: Path, manifest: Manifest, wanted: str | None, usual: str = "all") -> list[str]:
    """The tasks that were asked for, which must be built, or else those of the `usual` ones that are."""
    built = [name for name in select("all" if wanted else usual) if name in manifest.tasks]
    names = _scored(wanted or "all", built)
    if not names or (missing := [name for name in names if name not in manifest.tasks]):
        lacking = ",".join(missing) if names else usual
        raise UserError(
            f"{cache} lacks {'task ' + lacking if names else 'built tasks'}: "
            f"run `mastprep build --tasks {lacking} --cache {cache}`, or pass another --cache"
        )
    return names


def _scored(wanted: str, available: list[str]) -> list[str]:
    names = select(wanted, [name for name in available if tasks()[name].scored])
    if unscored := [name for name in names if not tasks()[name].scored]:
        raise UserError(f"{unscored[0]} is not a benchmark task: choose from 1-1 to 4-5, or a group")
    return names


@dataclass(frozen=True)
class Evaluator:
    cache: Path
    device: torch.device
    split: Split = "test"
    signals: Subset = field(default_factory=Subset)
    windows: bool = False  # also write each window's scores

    def evaluate(self, wanted: str | None, model: str, out: Path) -> tuple[str, list[Row]]:
        """Score a reference predictor on the cache's tasks, or a model on the stores that it recorded."""
        sources: dict[str, Manifest | Run]
        if model in REFERENCES:
            manifest, root = Manifest.load(self.cache), None
            sources = dict.fromkeys(built_tasks(self.cache, manifest, wanted), manifest)
        else:
            root = _model_folder(Path(model))
            sources = dict(self._finished(wanted or "all", root))
        if not any(chosen(tasks()[name].outputs, self.signals.outputs) for name in sources):
            raise UserError(f"no task has an output among --outputs: choose from those of {some(sources)}")
        label = root.resolve().name if root else model
        at_home = root and out.resolve() == root.resolve() and not self._view
        if not at_home and any(out.glob("task_*/run.json")):
            raise UserError(f"{out} holds a model, whose own scores would be lost: pass another --out")
        with hold(out):
            rows = [self.score(name, source, {label: out}, root) for name, source in sources.items()]
            for row in rows:
                if not row.results:  # an earlier model's files would pass for this one's
                    team.once(partial(clear_task, task_folder(out, row.task)))
        return label, rows

    def score(
        self, name: str, source: Manifest | Run, outs: dict[str, Path], root: Path | None, reuse: bool = False
    ) -> Row:
        """Score the model in `root`, or else each reference in `outs` that applies, and write its files there."""
        run = source if isinstance(source, Run) else None
        stores = source.stores if isinstance(source, Run) else source.tasks[name]
        if self.split not in stores:
            return Row(name, remark=f"no {self.split} windows")
        layout = run.restored(task_folder(root, name)).layout if run and root else None
        stored = WindowSet(self.cache, stores[self.split], self.device).stored
        kept = self.signals.of(layout or stored)
        hidden, outputs = stored.tokens.keys() - kept.tokens.keys(), kept.task.outputs
        room = free_bytes(self.device) // 2
        data = WindowSet(self.cache, stores[self.split], self.device, room, layout=layout, hidden=hidden)
        if not outputs:
            return Row(name, remark="none of those outputs")
        if not len(scorable(data, outputs)):
            return Row(name, remark=f"no {self.split} windows")
        labels = [label for label in outs if run or label in references(stored.task)]
        if not labels:
            return Row(name, remark="not every output is an input")

        caveats = {
            "synthetic data": data.synthetic,
            **dict.fromkeys(source.caveats, True),
            "absurd samples in the targets were left out": data.absurd_targets,
            f"{self.split} shots": self.split != "test",
            "a subset of the inputs": hidden,
            "a subset of the outputs": outputs != stored.task.outputs,
        }
        origins = {
            label: Origin(
                model=label,
                run=str(root.resolve()) if root and root.resolve() != outs[label].resolve() else "",
                view=self._view,
                dataset=source.dataset,
                store=stores[self.split],
                protocol=stored.protocol.name,
                caveats=tuple(caveat for caveat, applies in caveats.items() if applies),
                **(_lineage(run) if run else {}),
            )
            for label in labels
        }
        folders = {label: task_folder(outs[label], name) for label in labels}
        row = Row(name, team.once(lambda: _earlier(folders, origins)) if reuse else {})
        scores, codecs = {}, data.layout.targets
        if run and root and not row.results:
            model = run.model_copy(update={"layout": layout}).model(task_folder(root, name))
            predictors = dict.fromkeys(labels, trained(model, run.job.train.precision, self.device))
            scores = score(data, predictors, Splitter.fitting(data, model, training=False), outputs)
            if not run.job.model:
                codecs = {name: Identity(shape=codec.shape) for name, codec in codecs.items()}
        elif todo := {label: references(stored.task)[label] for label in labels if label not in row.results}:
            scores = score(data, todo, Splitter.fitting(data, None, training=False), outputs)

        def write() -> dict[str, Result]:
            results = {
                k: write_task(folders[k], of, origins[k], codecs, windows=self.windows) for k, of in scores.items()
            }
            for label in labels:
                write_overview(outs[label], origins[label])
            return results

        row.results |= team.once(write)
        return row

    @property
    def _view(self) -> str:
        return "" if (self.split, self.signals) == ("test", Subset()) else fingerprint(self.split, self.signals)

    def _finished(self, wanted: str, root: Path) -> dict[str, Run]:
        runs = {
            name: run for name, task in tasks().items() if task.scored and (run := finished(task_folder(root, name)))
        }
        if not runs:
            raise UserError(
                f"--model {root} is no finished model: pass {', '.join(REFERENCES)}, or a folder like runs/default/CNN"
            )
        names = _scored(wanted, list(runs))
        for name in names:
            if name not in runs:
                raise UserError(f"{root} has no model for task {name}: train it with `tokatrain run --tasks {name}`")
            if (store := runs[name].stores.get(self.split)) and not is_complete(self.cache / store):
                raise UserError(f"{self.cache} lacks {store}, which {root} was made with: pass that --cache")
        return {name: runs[name] for name in names}


def _model_folder(path: Path) -> Path:
    """A whole run stands for its first model."""
    first, *others = Listing.load(path).models or [""]
    if others:
        note(f"Scoring {path / first}. For another of its models, pass a folder such as {path / others[0]}.")
    return path / first


def _lineage(run: Run) -> dict[str, Any]:
    plain = run.model_copy(update={"job": run.job.model_copy(update={"codecs": Codecs()})})
    recoded = bool(run.job.codecs.tokens or run.job.codecs.targets)
    return {"identity": run.identity, "plain": plain.identity if recoded else ""}


def _earlier(folders: dict[str, Path], origins: dict[str, Origin]) -> dict[str, Result]:
    """Scores that still hold. A model that was copied from another run may have had another name."""
    results = {}
    for label, folder in folders.items():
        if (result := Result.load(folder)) and result.origin.model_copy(update={"model": label}) == origins[label]:
            results[label] = result.model_copy(update={"origin": origins[label]})
            results[label].save(folder)
    return results
