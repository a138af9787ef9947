"""The benchmark's official CSV files, and a record beside them of what was scored."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tokacore.codecs import Codec
from tokacore.files import atomic, read_versioned, write_text
from tokacore.prepare import Indices
from tokacore.records import Record
from tokacore.tasks import by_group, in_order

STATS = ("NRMSE", "NMAE", "RMSE", "MAE", "nan_fraction")
REFERENCES = ("mean", "persistence", "floor")
EXAMPLES, SENSORS = "examples.safetensors", "sensors.json"
FEWER_OUTPUTS = "a subset of the outputs"
Horizon = list[tuple[float, float]]  # seconds after the cut, and the NRMSE there over all windows at once
_MEANS = [f"{stat}_mean" for stat in STATS]
_SPREADS = [f"{stat}_std_pop" for stat in STATS]
_PAIRS = [column for pair in zip(_MEANS, _SPREADS, strict=True) for column in pair]


def task_folder(model: Path, task: str) -> Path:
    return model / f"task_{task}"


def tasks_in(model: Path) -> list[str]:
    return in_order(folder.name.removeprefix("task_") for folder in model.glob("task_*/"))


class Listing(Record):
    """The models in a run's folder, in the order of its recipes."""

    format: int = 1
    models: tuple[str, ...] = ()

    @classmethod
    def load(cls, run: Path) -> Self:
        path = run / "models.json"
        return cls.parse(read_versioned(path, 1, "delete it and repeat `tokatrain run`") if path.exists() else {}, path)

    @classmethod
    def extend(cls, run: Path, models: Iterable[str]) -> None:
        listing = cls(models=tuple(dict.fromkeys([*cls.load(run).models, *models])))
        write_text(run / "models.json", listing.model_dump_json() + "\n")


@dataclass(frozen=True)
class Scores:
    """One predictor on one task. The last axis of each array follows `STATS`."""

    signals: tuple[str, ...]
    shot_id: Indices  # of each window
    window_index: Indices
    windows: NDArray[np.float64]  # (window, signal, stat)
    horizons: list[Horizon]  # of each signal

    def by_shot(self) -> tuple[Indices, Indices, NDArray[np.float64]]:
        """Shot numbers, their window counts, and (shot, signal, stat): root mean squares of RMSEs, else means."""
        ids, first, counts = np.unique(self.shot_id, return_index=True, return_counts=True)
        power = np.array([2 if "RMSE" in stat else 1 for stat in STATS])
        return ids, counts, (np.add.reduceat(self.windows**power, first) / counts[:, None, None]) ** (1 / power)


class Summary(Record):
    """Means and population spreads over shots, in the order of `STATS`."""

    means: list[float]
    spreads: list[float]

    @classmethod
    def of(cls, shots: NDArray[np.float64]) -> Self:
        return cls(means=shots.mean(axis=0).tolist(), spreads=shots.std(axis=0).tolist())

    @property
    def pairs(self) -> list[float]:
        return [value for pair in zip(self.means, self.spreads, strict=True) for value in pair]


class Origin(Record):
    model: str  # its name in the recipe, or one of `REFERENCES`
    run: str = ""  # the model's folder, if the scores are elsewhere
    identity: str = ""  # of its training
    plain: str = ""  # if its recipe replaced the cache's codecs, the identity of the same training without that
    view: str = ""  # a fingerprint of the split and the signals that `evaluate` was given
    dataset: str
    task: str = ""  # a fingerprint of its definition and its targets
    store: str
    protocol: str
    caveats: tuple[str, ...]


class Output(Record):
    """One signal's scores, and the codec that it was predicted in."""

    summary: Summary
    by_shot: dict[str, list[float]]  # NRMSE and NMAE
    horizon: Horizon
    shape: tuple[int, int, int]
    codec: str
    size: int


class Result(Record):
    origin: Origin
    shots: dict[int, int]  # windows of each
    task: Summary
    signals: dict[str, Output]

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        path = folder / "scores.json"
        with suppress(FileNotFoundError, ValueError):  # scores can always be made again
            return cls.model_validate_json(path.read_bytes())
        return None

    def save(self, folder: Path) -> None:
        write_text(folder / "scores.json", self.model_dump_json() + "\n")

    def is_by(self, origin: Origin) -> bool:
        """Whether the same model made it, on the same shots."""
        return all(getattr(self.origin, key) == getattr(origin, key) for key in ("model", "run", "view", "dataset"))


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with atomic(path) as scratch, scratch.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerows(map(_as_text, row) for row in chain([header], rows))


def _as_text(cell: object) -> object:
    """A spreadsheet would take these for formulas."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def clear_task(folder: Path) -> None:
    for name in ("scores.json", EXAMPLES, "windows_metrics.csv", "shots_metrics.csv", "task_metrics.csv"):
        (folder / name).unlink(missing_ok=True)


def write_task(folder: Path, scores: Scores, origin: Origin, codecs: Mapping[str, Codec], *, windows: bool) -> Result:
    ids, counts, shots = scores.by_shot()
    order = sorted((name, i) for i, name in enumerate(scores.signals))
    result = Result(
        origin=origin,
        shots=dict(zip(ids.tolist(), counts.tolist(), strict=True)),
        task=Summary.of(shots.mean(axis=1)),
        signals={
            name: Output(
                summary=Summary.of(shots[:, i]),
                by_shot=dict(zip(STATS[:2], shots[:, i, :2].T.tolist(), strict=True)),
                horizon=scores.horizons[i],
                shape=codecs[name].shape,
                codec=codecs[name].summary,
                size=codecs[name].size,
            )
            for name, i in order
        },
    )
    clear_task(folder)
    if windows:
        write_csv(
            folder / "windows_metrics.csv",
            ["shot_id", "window_index", "feature_name", *STATS[2:]],
            (
                [shot, index, name, *stats[i, 2:].tolist()]
                for shot, index, stats in zip(scores.shot_id, scores.window_index, scores.windows, strict=True)
                for name, i in order
            ),
        )
    write_csv(
        folder / "shots_metrics.csv",
        ["shot_id", "feature_name", "n_windows", *_MEANS],
        ([shot, name, counts[s], *shots[s, i].tolist()] for s, shot in enumerate(ids) for name, i in order),
    )
    summaries = {name: output.summary for name, output in result.signals.items()} | {folder.name: result.task}
    write_csv(
        folder / "task_metrics.csv",
        ["feature_name", "n_shots", *_PAIRS],
        ([name, len(ids), *summary.pairs] for name, summary in summaries.items()),
    )
    result.save(folder)
    return result


def write_overview(out: Path, like: Origin) -> None:
    """Gather the folder's tasks that the same model scored on the same shots, in this command or an earlier one."""
    found = {name: one for name in tasks_in(out) if (one := Result.load(task_folder(out, name))) and one.is_by(like)}
    groups = {f"group_{g}": {f"task_{name}": found[name] for name in names} for g, names in by_group(found).items()}
    signals, rows = [], []
    for group, results in groups.items():
        own = [[name, len(result.shots), *result.task.pairs] for name, result in results.items()]
        means = np.mean([result.task.pairs for result in results.values()], axis=0).tolist()
        rows += [[group, max(len(result.shots) for result in results.values()), *means], *own]
        for name, result in results.items():
            signals += [[name, signal, *of.summary.means, *of.summary.spreads] for signal, of in result.signals.items()]
    write_csv(out / "signals_metrics.csv", ["task", "feature_name", *_MEANS, *_SPREADS], signals)
    write_csv(out / "groups_metrics.csv", ["task", "n_shots", *_PAIRS], rows)
