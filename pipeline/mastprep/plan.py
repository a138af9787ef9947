"""The stores that a task needs. Each is named by a fingerprint of all that determines its bytes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from mastprep.dataset import Dataset
from tokacore.cache import Split
from tokacore.encode import Rows, timeline_rows, token_rows, window_rows
from tokacore.layout import Layout
from tokacore.prepare import Timeline
from tokacore.records import fingerprint
from tokacore.store import FORMAT


@dataclass(frozen=True)
class StorePlan:
    path: str  # relative to the cache
    split: Split
    signals: tuple[str, ...]  # to be read
    rows: Callable[[Mapping[str, Timeline]], Rows]  # of one shot
    attributes: dict[str, Any]


def _of_signal(name: str, rows: Callable[[Timeline], Rows], shot: Mapping[str, Timeline]) -> Rows:
    return rows(shot[name])


class Planner:
    def __init__(self, dataset: Dataset) -> None:
        reader = dataset.reader
        self._data: dict[Split, dict[str, str]] = {}  # a fingerprint of each signal's prepared values
        for split, entries in dataset.shots.items():
            shots = fingerprint([(entry.id, reader.source.stamp(entry)) for entry in entries])
            ids = {entry.id for entry in entries}
            self._data[split] = {
                name: fingerprint(shots, signal, sorted(ids.intersection(reader.outliers.get(name, ()))))
                for name, signal in reader.signals.items()
            }
        self.dataset = fingerprint(self._data)

    def stores(self, layout: Layout) -> dict[Split, list[StorePlan]]:
        """For each split: the task's timeline stores, its token stores and, last, its window store."""
        splits = [split for split in self._data if split != "test" or layout.task.scored]
        return {split: self._stores(layout, split) for split in splits}

    def _stores(self, layout: Layout, split: Split) -> list[StorePlan]:
        test = split == "test"

        def plan(kind: str, name: str, rows: Callable[..., Rows], **recipe: object) -> StorePlan:
            names = tuple(layout.signals) if kind == "windows" else (name,)
            digest = fingerprint(FORMAT, kind, split, [self._data[split][name] for name in names], recipe)
            attributes = {"kind": kind, "split": split, "fingerprint": digest, **recipe}
            rows = rows if kind == "windows" else partial(_of_signal, name, rows)
            return StorePlan(f"stores/{split}/{kind}-{name}-{digest}.zarr", split, names, rows, attributes)

        timelines = {
            name: plan("timeline", name, partial(timeline_rows, test=test), signal=signal, dt=signal.dt)
            for name, signal in layout.signals.items()
        }
        protocol, chunking = layout.protocol, layout.chunking
        tokens = {
            name: plan(
                "tokens",
                name,
                partial(token_rows, protocol, layout.signals[name], chunking, codec, test=test),
                codec=codec,
                sampling=protocol.sampling,
                chunk=[chunking.length, chunking.stride],
            )
            for name, codec in layout.tokens.items()
        }
        windows = plan(
            "windows",
            layout.task.name,
            partial(window_rows, layout, test=test),
            layout=layout,
            timelines={name: store.path for name, store in timelines.items()},
            tokens={name: store.path for name, store in tokens.items()},
        )
        return [*timelines.values(), *tokens.values(), windows]
