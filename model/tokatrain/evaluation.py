"""Scoring trained models and reference predictors on a cache, and writing their files."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch

from tokacore.cache import Manifest, Split
from tokacore.catalogue import stored_signals
from tokacore.codecs import Codec, Identity
from tokacore.errors import UserError, some
from tokacore.files import exclusive
from tokacore.integrity import damage, with_sources
from tokacore.layout import Layout
from tokacore.records import fingerprint
from tokacore.store import Store, is_complete
from tokacore.tasks import select, tasks
from tokacore.terminal import note
from tokatrain import team
from tokatrain.data import WindowSet
from tokatrain.hardware import Splitter, free_bytes
from tokatrain.job import Codecs, Subset, chosen
from tokatrain.model import Model
from tokatrain.predictors import Predictor, references, trained
from tokatrain.results import (
    REFERENCES,
    Listing,
    Origin,
    Result,
    Scores,
    clear_task,
    task_folder,
    write_overview,
    write_task,
)
from tokatrain.runs import Run, finished
from tokatrain.scores import score
from tokatrain.table import Row


def hold(folder: Path) -> ExitStack:
    """Keep other commands out of a folder that the whole team writes to."""
    stack = ExitStack()
    team.once(lambda: stack.enter_context(exclusive(folder)))
    return stack


def check_stores(cache: Path, windows: Iterable[str], out: Path) -> None:
    """Refuse an altered store before any work. `out` remembers large ones, so that each is read for this only once."""

    def check() -> None:
        for fault in damage([Store(cache / path) for path in with_sources(cache, windows)], out / ".checked.json"):
            raise fault

    team.once(check)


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
    reuse: bool = False  # keep saved scores that still hold

    def evaluate(self, wanted: str | None, model: str, out: Path) -> tuple[str, list[Row]]:
        """Score a reference on the cache's tasks, or a model on the stores that it recorded. Returns its label too."""
        if model in REFERENCES:
            label, manifest, at_home = model, Manifest.load(self.cache), False
            names = built_tasks(self.cache, manifest, wanted)
            jobs = {name: partial(self.references, name, manifest, {model: out}) for name in names}
            stores = [manifest.tasks[name] for name in names]
        else:
            root = _model_folder(Path(model))
            label, at_home = root.resolve().name, out.resolve() == root.resolve() and not self._view
            runs = self._finished(wanted or "all", root)
            jobs = {name: partial(self.model, run, root, label, out) for name, run in runs.items()}
            stores = [run.stores for run in runs.values()]
        if not any(chosen(tasks()[name].outputs, self.signals.outputs) for name in jobs):
            raise UserError(f"no task has an output among --outputs: choose from those of {some(jobs)}")
        if not at_home and any(out.glob("task_*/run.json")):
            raise UserError(f"{out} holds a model, whose own scores would be lost: pass another --out")
        check_stores(self.cache, [own[self.split] for own in stores if self.split in own], out)
        with hold(out):
            rows = [job() for job in jobs.values()]
            for row in rows:
                if not row.results:  # an earlier model's files would pass for this one's
                    team.once(partial(clear_task, task_folder(out, row.task)))
        return label, rows

    def references(self, name: str, manifest: Manifest, outs: dict[str, Path]) -> Row:
        """Score each reference in `outs` that applies to the task, and write its files there."""
        if isinstance(data := self._open(manifest.tasks[name], None), str):
            return Row(name, remark=data)
        predictors = {label: predict for label, predict in references(data.stored.task).items() if label in outs}
        if not predictors:
            return Row(name, remark="not every output is an input")
        origins = {label: self._origin(label, data, manifest) for label in predictors}

        def measure(labels: list[str]) -> dict[str, Scores]:
            return self._score(data, {label: predictors[label] for label in labels}, None)

        return self._row(name, origins, outs, data.layout.targets, measure)

    def model(self, run: Run, root: Path, label: str, out: Path) -> Row:
        """Score one task of the model in `root`."""
        name = run.layout.task.name
        run = run.restored(task_folder(root, name))
        if isinstance(data := self._open(run.stores, run.layout, raw=not run.job.model), str):
            return Row(name, remark=data)
        plain = run.model_copy(update={"job": run.job.model_copy(update={"codecs": Codecs()})})
        lineage = {
            "run": "" if root.resolve() == out.resolve() else str(root.resolve()),
            "identity": run.identity,
            "plain": "" if plain.job == run.job else plain.identity,
        }
        origin = self._origin(label, data, run).model_copy(update=lineage)

        def measure(_: list[str]) -> dict[str, Scores]:
            model = run.model(task_folder(root, name))
            predictors = {label: trained(model, run.job.train.precision, self.device)}
            return self._score(data, predictors, model)

        layout = run.layout if run.job.model else run.layout.with_codecs(lambda _, __, old: Identity(shape=old.shape))
        return self._row(name, {label: origin}, {label: out}, layout.targets, measure)

    def _score(self, data: WindowSet, predictors: dict[str, Predictor], model: Model | None) -> dict[str, Scores]:
        splitter, outputs = Splitter.fitting(data, model, training=False), self._outputs(data)
        return score(data, predictors, splitter, outputs, data.having(outputs))

    def _open(self, stores: dict[Split, str], layout: Layout | None, *, raw: bool = False) -> WindowSet | str:
        """The windows to score, or why there are none."""
        if self.split in stores:
            room, shown = free_bytes(self.device) // 2, chosen(stored_signals(), self.signals.inputs)
            hidden = stored_signals().keys() - shown
            data = WindowSet(self.cache, stores[self.split], self.device, room, layout=layout, hidden=hidden, raw=raw)
            if not self._outputs(data):
                return "none of those outputs"
            if len(data.having(self._outputs(data))):
                return data
        return f"no {self.split} windows"

    def _outputs(self, data: WindowSet) -> list[str]:
        return chosen(data.layout.task.outputs, self.signals.outputs)

    def _origin(self, label: str, data: WindowSet, source: Manifest | Run) -> Origin:
        caveats = {
            "synthetic data": data.synthetic,
            "level2 data": data.store.attributes["tally"].get("level2"),
            **dict.fromkeys(source.caveats, True),
            "absurd samples in the targets were left out": data.absurd_targets,
            f"{self.split} shots": self.split != "test",
            "a subset of the inputs": len(chosen(data.layout.tokens, self.signals.inputs)) < len(data.stored.tokens),
            "a subset of the outputs": len(self._outputs(data)) < len(data.stored.targets),
        }
        return Origin(
            model=label,
            view=self._view,
            dataset=source.dataset,
            store=data.store.path.relative_to(self.cache).as_posix(),
            protocol=data.layout.protocol.name,
            caveats=tuple(caveat for caveat, applies in caveats.items() if applies),
        )

    def _row(
        self,
        name: str,
        origins: dict[str, Origin],
        outs: dict[str, Path],
        codecs: dict[str, Codec],
        measure: Callable[[list[str]], dict[str, Scores]],
    ) -> Row:
        """Measure whatever has no saved scores, and write its files."""
        folders = {label: task_folder(outs[label], name) for label in origins}
        results = team.once(partial(_earlier, folders, origins)) if self.reuse else {}
        todo = [label for label in origins if label not in results]
        measured = measure(todo) if todo else {}

        def write() -> dict[str, Result]:
            for label, scores in measured.items():
                results[label] = write_task(folders[label], scores, origins[label], codecs, windows=self.windows)
            for label, origin in origins.items():
                write_overview(outs[label], origin)
            return results

        return Row(name, team.once(write))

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


def _earlier(folders: dict[str, Path], origins: dict[str, Origin]) -> dict[str, Result]:
    """Scores that still hold. A model that was copied from another run may have had another name."""
    results = {}
    for label, folder in folders.items():
        if (result := Result.load(folder)) and result.origin.model_copy(update={"model": label}) == origins[label]:
            results[label] = result.model_copy(update={"origin": origins[label]})
            results[label].save(folder)
    return results
