"""The benchmark's official CSV files, and a record beside them of what was scored."""

import csv
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tokacore.files import atomic, write_text
from tokacore.records import Record
from tokacore.tasks import tasks
from tokatrain.runs import task_folder
from tokatrain.scores import STATS, Scores

_MEANS = [f"{stat}_mean" for stat in STATS]
_SPREADS = [f"{stat}_std_pop" for stat in STATS]
_PAIRS = [column for pair in zip(_MEANS, _SPREADS, strict=True) for column in pair]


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
    model: str  # "mean", "persistence" or "MMT"
    run: str = ""  # the model's folder
    dataset: str
    store: str
    protocol: str
    caveats: tuple[str, ...]


class Result(Record):
    origin: Origin
    shots: int
    windows: int
    task: Summary
    signals: dict[str, Summary]

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        path = folder / "scores.json"
        with suppress(FileNotFoundError, ValueError):  # scores can always be made again
            return cls.model_validate_json(path.read_bytes())
        return None

    def is_by(self, origin: Origin) -> bool:
        """Whether the same model made it, on the same shots."""
        return all(getattr(self.origin, key) == getattr(origin, key) for key in ("model", "run", "dataset"))


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with atomic(path) as scratch, scratch.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        writer.writerows(rows)


def clear_task(folder: Path) -> None:
    for name in ("scores.json", "windows_metrics.csv", "shots_metrics.csv", "task_metrics.csv"):
        (folder / name).unlink(missing_ok=True)


def write_task(folder: Path, scores: Scores, origin: Origin, *, windows: bool) -> Result:
    ids, counts, shots = scores.by_shot()
    order = sorted((name, i) for i, name in enumerate(scores.signals))
    result = Result(
        origin=origin,
        shots=len(ids),
        windows=len(scores.windows),
        task=Summary.of(shots.mean(axis=1)),
        signals={name: Summary.of(shots[:, i]) for name, i in order},
    )
    clear_task(folder)
    if windows:
        _write_csv(
            folder / "windows_metrics.csv",
            ["shot_id", "window_index", "feature_name", *STATS[2:]],
            (
                [shot, index, name, *stats[i, 2:].tolist()]
                for shot, index, stats in zip(scores.shot_id, scores.window_index, scores.windows, strict=True)
                for name, i in order
            ),
        )
    _write_csv(
        folder / "shots_metrics.csv",
        ["shot_id", "feature_name", "n_windows", *_MEANS],
        ([shot, name, counts[s], *shots[s, i].tolist()] for s, shot in enumerate(ids) for name, i in order),
    )
    _write_csv(
        folder / "task_metrics.csv",
        ["feature_name", "n_shots", *_PAIRS],
        ([name, len(ids), *summary.pairs] for name, summary in {**result.signals, folder.name: result.task}.items()),
    )
    write_text(folder / "scores.json", result.model_dump_json(indent=2) + "\n")
    return result


def write_overview(out: Path, like: Origin) -> None:
    """Gather the folder's tasks that the same model scored on the same shots, in this command or an earlier one."""
    groups: dict[str, dict[str, Result]] = {}
    for name, task in tasks().items():
        result = Result.load(task_folder(out, name))
        if result and result.is_by(like):
            groups.setdefault(f"group_{task.group}", {})[f"task_{name}"] = result
    signals, rows = [], []
    for group, results in groups.items():
        own = [[name, result.shots, *result.task.pairs] for name, result in results.items()]
        means = np.mean([result.task.pairs for result in results.values()], axis=0).tolist()
        rows += [[group, max(result.shots for result in results.values()), *means], *own]
        for name, result in results.items():
            signals += [[name, signal, *of.means, *of.spreads] for signal, of in result.signals.items()]
    _write_csv(out / "signals_metrics.csv", ["task", "feature_name", *_MEANS, *_SPREADS], signals)
    _write_csv(out / "groups_metrics.csv", ["task", "n_shots", *_PAIRS], rows)
