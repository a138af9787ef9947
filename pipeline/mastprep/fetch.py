"""Filling the mirror without encoding anything."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from mastprep.dataset import Dataset
from mastprep.failures import settle
from mastprep.sources.base import Want


def wants_of(dataset: Dataset, names: list[str]) -> list[Want]:
    """What those tasks need of each shot."""
    wants = []
    for split, entries in dataset.shots.items():
        using = [dataset.tasks[name] for name in names if split != "test" or dataset.tasks[name].scored]
        signals = {signal for task in using for _, signal in task.columns}
        wants += [dataset.want(entry, signals) for entry in entries if signals]
    return wants


def fetch(cache: Path, dataset: Dataset, wants: Sequence[Want], *, recheck: bool = False) -> None:
    with closing(dataset.source.pull(wants, recheck=recheck)) as arrivals:
        settle(cache, [error for _, error in arrivals if error])
