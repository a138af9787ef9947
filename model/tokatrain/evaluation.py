"""Scoring trained models and reference predictors on a cache, and writing their files."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch

from tokacore.cache import Manifest, Split
from tokacore.codecs import Codec, Identity
from tokacore.errors import UserError, some
from tokacore.files import exclusive
from tokacore.integrity import damage, with_sources
from tokacore.layout import Layout
from tokacore.pairs import save_pairs
from tokacore.records import fingerprint
from tokacore.store import Store, is_complete
from tokacore.tasks import PRETRAIN, select
from tokatrain import team
from tokatrain.blind import Blind, named_channels
from tokatrain.data import WindowSet
from tokatrain.examples import examples
from tokatrain.hardware import Splitter, free_bytes
from tokatrain.job import Codecs, Subset, chosen
from tokatrain.model import Model
from tokatrain.predictors import Predictor, references, trained
from tokatrain.results import (
    EXAMPLES,
    FEWER_OUTPUTS,
    REFERENCES,
    Origin,
    Result,
    clear_task,
    task_folder,
    write_overview,
    write_task,
)
from tokatrain.runs import Run, finished_tasks
from tokatrain.scores import score
from tokatrain.table import Row


def hold(folder: Path) -> ExitStack:
    """Keep other commands out of a folder that the whole team writes to."""
    stack = ExitStack()
    team.once(lambda: stack.enter_context(exclusive(folder)))
    return stack


def check_stores(cache: Path, windows: Iterable[str], out: Path | None) -> None:
    """Refuse an altered store before any work. `out` remembers large ones, so that each is read for this only once."""

    def check() -> None:
        stores = [Store(cache / path) for path in with_sources(cache, windows)]
        for fault in damage(stores, out and out / ".checked.json"):
            raise fault

    team.once(check)


def built_tasks(cache: Path, manifest: Manifest, wanted: str | None, usual: str = "all") -> list[str]:
    """The tasks that were asked for, which must be built, or else those of the `usual` ones that are."""
    built = [name for name in select("all" if wanted else usual, manifest.tasks) if name in manifest.tasks]
    names = _scored(wanted or "all", built)
    if not names or (missing := [name for name in names if name not in manifest.tasks]):
        lacking = ",".join(missing) if names else usual
        raise UserError(
            f"{cache} lacks {'task ' + lacking if names else 'built tasks'}: "
            f"run `mastprep build --tasks {lacking} --cache {cache}`, or pass another --cache"
        )
    return names


def _scored(wanted: str, available: Iterable[str]) -> list[str]:
    if PRETRAIN in (names := select(wanted, [name for name in available if name != PRETRAIN])):
        raise UserError(f"{PRETRAIN} is not a benchmark task: choose from 1-1 to 4-5, or a group")
    return names


def scorable(cache: Path, model: Path, wanted: str | None, split: Split) -> tuple[Path, dict[str, Run]]:
    """A model's folder, and the runs of its wanted tasks, whose stores the cache must have."""
    root, runs = finished_tasks(model)
    if not runs:
        raise UserError(
            f"--model {root} is no finished model: pass {', '.join(REFERENCES)}, or a folder like runs/default/CNN"
        )
    names = _scored(wanted or "all", runs) or _scored(PRETRAIN, runs)
    if (model / "run.json").exists() and model.resolve() != task_folder(root, next(iter(runs))):
        raise UserError(f"{model} must be named task_{next(iter(runs))} to be scored, in a folder of its own")
    for name in names:
        if name not in runs:
            raise UserError(f"{root} has no model for task {name}: train it with `tokatrain run --tasks {name}`")
        if (store := runs[name].stores.get(split)) and not is_complete(cache / store):
            raise UserError(f"{cache} lacks {store}, which {root} was made with: pass that --cache")
    return root, {name: runs[name] for name in names}


@dataclass(frozen=True)
class Evaluator:
    cache: Path
    device: torch.device
    split: Split = "test"
    signals: Subset = field(default_factory=Subset)
    blind: Blind = field(default_factory=Blind)  # beside what `signals` leaves out
    windows: bool = False  # also write each window's scores
    reuse: bool = False  # keep saved scores that still hold
    examples: bool = True

    def evaluate(
        self, wanted: str | None, model: str, out: Path, predictor: Predictor | None = None
    ) -> tuple[str, list[Row]]:
        """Score a reference or a `predictor` on the cache's tasks, or a model on the stores that it recorded.

        Returns its label too.
        """
        if predictor or model in REFERENCES:
            label, manifest, at_home = model, Manifest.load(self.cache), False
            names = built_tasks(self.cache, manifest, wanted)
            jobs = {name: partial(self.references, name, manifest, {model: out}, predictor) for name in names}
            stores = [manifest.tasks[name] for name in names]
        else:
            root, runs = scorable(self.cache, Path(model), wanted, self.split)
            label, at_home = root.resolve().name, out.resolve() == root.resolve() and not self._view
            jobs = {name: partial(self.model, run, root, label, out) for name, run in runs.items()}
            stores = [run.stores for run in runs.values()]
        if not any(chosen(_layout(self.cache, own).targets, self.signals.outputs) for own in stores):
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

    def references(self, name: str, manifest: Manifest, outs: dict[str, Path], own: Predictor | None = None) -> Row:
        """Score each reference in `outs` that applies to the task, or one's `own`, and write its files there."""
        if isinstance(data := self.open(manifest.tasks[name], None), str):
            return Row(name, remark=data)
        offered = dict.fromkeys(outs, own) if own else references(data.stored.task)
        if not (predictors := {label: predict for label, predict in offered.items() if label in outs}):
            return Row(name, remark="not every output is an input")
        origins = {label: self.origin(label, data, manifest) for label in predictors}
        codecs = (_uncoded(data.layout) if own else data.layout).targets
        return self._row(data, origins, outs, codecs, lambda: (predictors, None))

    def model(self, run: Run, root: Path, label: str, out: Path) -> Row:
        """Score one task of the model in `root`."""
        name = run.layout.task.name
        run = run.restored(task_folder(root, name))
        if isinstance(data := self.open(run.stores, run.layout, raw=run.raw), str):
            return Row(name, remark=data)
        plain = run.model_copy(update={"job": run.job.model_copy(update={"codecs": Codecs()})})
        lineage = {
            "run": "" if root.resolve() == out.resolve() else str(root.resolve()),
            "identity": run.identity,
            "plain": "" if plain.job == run.job or run.job.has_spans else plain.identity,
        }
        origin = self.origin(label, data, run).model_copy(update=lineage)

        def load() -> tuple[dict[str, Predictor], Model]:
            model = run.model(task_folder(root, name))
            return {label: trained(model, run.job.train.precision, self.device)}, model

        codecs = (run.layout if run.job.model else _uncoded(run.layout)).targets
        return self._row(data, {label: origin}, {label: out}, codecs, load)

    def open(self, stores: dict[Split, str], layout: Layout | None, *, raw: bool = True) -> WindowSet | str:
        """The windows to score, or why there are none."""
        if self.blind.tokens and raw:
            return "it reads no stored tokens to drop"
        if self.split in stores:
            room = free_bytes(self.device) // 2
            data = WindowSet(self.cache, stores[self.split], self.device, room, layout=layout, raw=raw)
            hidden = data.layout.tokens.keys() - chosen(data.layout.tokens, self.signals.inputs)
            if not self._outputs(data):
                return "none of those outputs"
            if len(data.having(self._outputs(data))):
                return data.without(self.blind.model_copy(update={"signals": tuple(hidden)}))
        return f"no {self.split} windows"

    def _outputs(self, data: WindowSet) -> list[str]:
        return chosen(data.layout.task.outputs, self.signals.outputs)

    def origin(self, label: str, data: WindowSet, source: Manifest | Run) -> Origin:
        caveats = {
            "synthetic data": data.synthetic,
            "level2 data": data.store.attributes["tally"].get("level2"),
            **dict.fromkeys(source.caveats, True),
            "absurd samples in the targets were left out": data.absurd_targets,
            f"{self.split} shots": self.split != "test",
            "a subset of the inputs": len(data.layout.tokens) - len(data.blind.signals) < len(data.stored.tokens),
            "channels were dropped": data.blind.channels,
            f"{100 * data.blind.tokens:g}% of the tokens were dropped": data.blind.tokens,
            FEWER_OUTPUTS: len(self._outputs(data)) < len(data.stored.targets),
        }
        return Origin(
            model=label,
            view=self._view,
            dataset=source.dataset,
            task=fingerprint(data.stored.task, [data.store.attributes["timelines"][n] for n in data.stored.targets]),
            store=data.store.path.relative_to(self.cache).as_posix(),
            protocol=data.layout.protocol.name,
            caveats=tuple(caveat for caveat, applies in caveats.items() if applies),
        )

    def _row(
        self,
        data: WindowSet,
        origins: dict[str, Origin],
        outs: dict[str, Path],
        codecs: dict[str, Codec],
        load: Callable[[], tuple[dict[str, Predictor], Model | None]],
    ) -> Row:
        """Measure whatever has no saved scores, and write its files."""
        name, outputs = data.layout.task.name, self._outputs(data)
        folders = {label: task_folder(outs[label], name) for label in origins}
        results = team.once(partial(_earlier, folders, origins)) if self.reuse else {}
        predictors, model = load() if origins.keys() - results else ({}, None)
        todo = {label: predict for label, predict in predictors.items() if label not in results}
        splitter, windows = Splitter.fitting(data, model, training=False), data.having(outputs)
        measured = score(data, todo, splitter, outputs, windows) if todo else {}

        def write() -> dict[str, Result]:
            for label, scores in measured.items():
                results[label] = write_task(folders[label], scores, origins[label], codecs, windows=self.windows)
                if self.examples and label not in REFERENCES:
                    save_pairs(folders[label] / EXAMPLES, examples(data, todo[label], splitter, windows, scores))
            for label, origin in origins.items():
                write_overview(outs[label], origin)
            return results

        return Row(name, team.once(write))

    @property
    def _view(self) -> str:
        view = (self.split, self.signals, self.blind)
        return "" if view == ("test", Subset(), Blind()) else fingerprint(*view)


def blind_of(cache: Path, channels: Iterable[str], tokens: float, seed: int) -> Blind:
    """From the command line."""
    stores = Manifest.load(cache).tasks.values() if channels else ()
    given = {name: of.signals[name] for of in (_layout(cache, own) for own in stores) for name in of.tokens}
    return Blind(channels=named_channels(channels, given), tokens=tokens, seed=seed if tokens else 0)


def _layout(cache: Path, stores: dict[Split, str]) -> Layout:
    store = Store(cache / (stores.get("test") or next(iter(stores.values()))))
    return Layout.parse(store.attributes["layout"], store.path)


def _uncoded(layout: Layout) -> Layout:
    return layout.with_codecs(lambda _, __, old: Identity(shape=old.shape))


def _earlier(folders: dict[str, Path], origins: dict[str, Origin]) -> dict[str, Result]:
    """Scores that still hold. A model that was copied from another run may have had another name."""
    results = {}
    for label, folder in folders.items():
        if (result := Result.load(folder)) and result.origin.model_copy(update={"model": label}) == origins[label]:
            results[label] = result.model_copy(update={"origin": origins[label]})
            results[label].save(folder)
    return results
