"""Saved scores as estimates, with a bootstrap over shots."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from tokacore.errors import UserError
from tokacore.files import CONFIGS, read_toml
from tokacore.prepare import Floats
from tokacore.tasks import by_group, in_order, is_whole, tasks
from tokatrain.results import FEWER_OUTPUTS, REFERENCES, Listing, Origin, Result, task_folder, tasks_in

RESAMPLES = 2000
METRICS = ("NRMSE", "NMAE")


class Estimate(NamedTuple):
    value: float
    low: float | None = None  # of the 95% interval
    high: float | None = None

    @classmethod
    def of(cls, draws: Floats) -> Self:
        """From the value, followed by its resamples. Those that drew no shot of some task are NaN."""
        resamples = draws[1:][np.isfinite(draws[1:])]
        return cls(float(draws[0]), *(np.percentile(resamples, [2.5, 97.5]).tolist() if len(resamples) else ()))


def resampled(shots: int) -> Floats:
    """(1 + resample, shot): how often each shot is drawn. In the first row, each is drawn once."""
    return np.vstack(
        [np.ones(shots), np.random.default_rng(0).multinomial(shots, np.full(shots, 1 / shots), RESAMPLES)]
    )


class Line(NamedTuple):
    """A row of a table: the mean over some tasks, or one signal of one."""

    label: str
    tasks: tuple[str, ...]
    signal: str | None = None


@dataclass
class Column:
    name: str  # as its recipe calls it
    folder: Path
    results: dict[str, Result] = field(default_factory=dict)  # by task

    @property
    def recoded(self) -> bool:
        return any(result.origin.plain for result in self.results.values())

    def training(self, task: str) -> Path:
        """The folder of a task's training, which need not be that of its scores."""
        origin = self.results.get(task, next(iter(self.results.values()))).origin
        return task_folder(Path(origin.run or self.folder), task)

    @property
    def has_every_output(self) -> bool:
        return not any(FEWER_OUTPUTS in result.origin.caveats for result in self.results.values())


class Sheet:
    """Every figure is worked out under the same resamples of the shots, so any difference of two is paired."""

    def __init__(self, columns: dict[str, Column]) -> None:
        self.columns = columns
        results = [result for column in columns.values() for result in column.results.values()]
        self.origins = [result.origin for result in results]
        self.protocol = self.origins[0].protocol
        self.published: dict[str, dict[str, float]] = {
            model: {key: row[i] for key, row in table["rows"].items()}
            for table in read_toml(CONFIGS / "scores" / f"{self.protocol}.toml")["tables"]
            for i, model in enumerate(table["models"])
        }
        self.shots = np.array(sorted({shot for result in results for shot in result.shots}))
        self._counts = resampled(len(self.shots))

    @classmethod
    def load(cls, folders: Sequence[Path], dataset: str | None = None) -> Self:
        """The scores in those runs, models or evaluations; with `dataset`, only those on it."""
        found: list[tuple[Path, Column]] = []
        for folder in folders:
            own = [(at, column) for at in _model_folders(folder) for column in _columns(at, dataset)]
            if not own:
                raise UserError(f"{folder} holds no scores: run `tokatrain run`, or name a run such as runs/default")
            found += own
        datasets = {result.origin.dataset: at for at, column in found for result in column.results.values()}
        if len(datasets) > 1:
            first, second, *_ = datasets.values()
            raise UserError(f"{first} and {second} were scored on other shots, splits or protocols: report them apart")
        found = _like_for_like(found, drop=dataset is not None)
        columns: dict[str, Column] = {}
        for at, column in sorted(found, key=lambda pair: pair[1].name in REFERENCES):
            label = column.name
            if label in columns and column.results != columns[label].results:
                at = at.resolve()
                label = f"{label} ({at.parent.name if at.name == label else at.name})"
            while _safe(label) in columns and column.results != columns[_safe(label)].results:
                label += "+"
            columns.setdefault(_safe(label), column)
        return cls(columns)

    def results_of(self, task: str) -> dict[str, Result]:
        return {label: column.results[task] for label, column in self.columns.items() if task in column.results}

    def lines(self, labels: Iterable[str]) -> list[Line]:
        """The tasks that any of those columns has, each whole group's mean, and the mean of all."""
        have = {name for label in labels for name in self.columns[label].results}
        names = tuple(in_order(have & tasks().keys() or have))  # users' own come after the benchmark's mean
        lines = []
        for group, members in by_group(names).items():
            lines += [Line(name, (name,)) for name in members]
            lines += [Line(f"Group {group}", tuple(members))] * is_whole(group, members)
        lines += [Line(f"All {len(names)}", names)] * (len(names) > 1 and lines[-1].tasks != names)
        return lines + [Line(name, (name,)) for name in in_order(have.difference(names))]

    def draws(self, label: str, line: Line, metric: str) -> Floats | None:
        """The score and its resamples; None unless the column has the whole line."""
        results, draws = self.columns[label].results, []
        for name in line.tasks:
            if name not in results or (line.signal and line.signal not in results[name].signals):
                return None
            outputs = [results[name].signals[signal] for signal in self._signals(results[name], line)]
            scores = np.mean([output.by_shot[metric] for output in outputs], axis=0)
            spread = np.zeros((2, len(self.shots)))  # each shot's score, and whether it has one
            spread[:, np.searchsorted(self.shots, list(results[name].shots))] = scores, np.ones_like(scores)
            total, count = spread @ self._counts.T
            draws.append(total / np.where(count, count, np.nan))
            if len(scores) == 1:  # one shot says nothing about the spread
                draws[-1][1:] = np.nan
        return np.asarray(np.mean(draws, axis=0))

    def pair(self, first: str, second: str, line: Line, metric: str) -> tuple[Floats, Floats] | None:
        """Both columns' draws, if they scored the same signals on the same windows."""
        ours, theirs = self.draws(first, line, metric), self.draws(second, line, metric)
        if ours is None or theirs is None:
            return None
        for name in line.tasks:
            a, b = self.columns[first].results[name], self.columns[second].results[name]
            if a.shots != b.shots or self._signals(a, line) != self._signals(b, line):
                return None
        return ours, theirs

    @property
    def rivals(self) -> list[str]:
        """Published models that were not run here, but for the VAE study's."""
        return [name for name in self.published if name not in self.columns and not name.startswith("VAE")]

    def published_score(self, model: str, line: Line) -> float | None:
        keys = [f"{name}/{line.signal}" if line.signal else name for name in line.tasks]
        scores = self.published.get(model, {})
        return float(np.mean([scores[key] for key in keys])) if scores.keys() >= set(keys) else None

    @staticmethod
    def _signals(result: Result, line: Line) -> list[str]:
        return [line.signal] if line.signal else list(result.signals)


def _like_for_like(found: list[tuple[Path, Column]], *, drop: bool) -> list[tuple[Path, Column]]:
    """Users' tasks can be edited. `run` scores the references afresh, so it drops scores that differ from theirs."""
    first: dict[tuple[str, str], tuple[Path, str]] = {}
    for at, column in sorted(found, key=lambda pair: pair[1].name != "mean"):
        for name, result in list(column.results.items()):
            other, task = first.setdefault((name, Path(result.origin.store).parent.name), (at, result.origin.task))
            if task != result.origin.task and not drop:
                raise UserError(f"task {name} or its data changed between {at} and {other}: report them apart")
            if task != result.origin.task:
                del column.results[name]
    return [(at, column) for at, column in found if column.results]


def _model_folders(folder: Path) -> list[Path]:
    models = Listing.load(folder).models
    return [folder / name for name in (*models, *REFERENCES)] if models else [folder]


def _columns(folder: Path, dataset: str | None) -> list[Column]:
    """Usually one; `evaluate` may have put several models' tasks in one folder."""
    columns: list[tuple[Origin, Column]] = []
    for name in tasks_in(folder):
        if (result := Result.load(task_folder(folder, name))) and dataset in (None, result.origin.dataset):
            column = next((column for origin, column in columns if result.is_by(origin)), None)
            if not column:
                columns.append((result.origin, column := Column(result.origin.model, folder)))
            column.results[name] = result
    return [column for _, column in columns]


def _safe(label: str) -> str:
    """Folder names reach spreadsheets, Markdown, LaTeX and plots, and must stay text in all of them."""
    return re.sub(r"^\W|[^\w ()+.-]", "_", label)
