"""The stores that a task needs. Each is named by a fingerprint of all that determines its bytes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from mastprep.dataset import Dataset
from tokacore.cache import Split
from tokacore.catalogue import level2
from tokacore.encode import Rows, timeline_rows, token_rows, window_rows
from tokacore.layout import Layout
from tokacore.prepare import Timeline
from tokacore.records import fingerprint
from tokacore.shots import benchmark_paths, paths_of
from tokacore.store import FORMAT
from tokacore.windows import TEST_STRIDE


@dataclass(frozen=True)
class StorePlan:
    path: str  # relative to the cache
    recipe: str  # names what is done to each shot, whichever the shots are
    split: Split
    signals: tuple[str, ...]  # to be read
    rows: Callable[[Mapping[str, Timeline]], Rows]  # of one shot
    attributes: dict[str, Any]
    rate: float  # about how many bytes a second of shot takes
    outputs: dict[str, float] = field(default_factory=dict)  # the part of that which a shot without each saves


def _of_signal(name: str, rows: Callable[[Timeline], Rows], shot: Mapping[str, Timeline]) -> Rows:
    return rows(shot[name])


class Planner:
    def __init__(self, dataset: Dataset) -> None:
        reader, self._left_out = dataset.reader, dataset.left_out
        self._signals = {name: fingerprint(signal, level2(signal)) for name, signal in reader.signals.items()}
        self._data: dict[Split, dict[str, str]] = {}  # a fingerprint of each signal's prepared values
        self.keys: dict[int, str] = {}  # a fingerprint of each shot's recorded values
        # Users' own signals are stamped apart, so that defining one changes no other store, nor the dataset.
        own = {name: paths_of(signal) for name, signal in reader.signals.items() if signal.stored.array}
        paths, common = {"": benchmark_paths() if dataset.definitions.on_mast else (), **own}, []
        for split, entries in dataset.shots.items():
            stamps = {
                key: {e.id: fingerprint(dataset.source.stamp(e, at)) for e in entries} for key, at in paths.items()
            }
            shots = {key: fingerprint(list(of.items()), self._left_out[split]) for key, of in stamps.items()}
            self._data[split] = {
                name: fingerprint(shots.get(name, shots[""]), signal, sorted(stamps[""].keys() & outliers))
                for name, signal in self._signals.items()
                for outliers in [reader.outliers.get(name, ())]
            }
            common.append([split, shots[""], [data for name, data in self._data[split].items() if name not in own]])
            for shot in stamps[""]:
                flagged = sorted(name for name, listed in reader.outliers.items() if shot in listed)
                self.keys[shot] = fingerprint([of[shot] for of in stamps.values()], flagged)
        self.dataset = fingerprint(dataset.definitions.machine, dataset.protocol, common)

    def stores(self, layout: Layout) -> dict[Split, list[StorePlan]]:
        """For each split: the task's timeline stores, its token stores and, last, its window store."""
        splits = [split for split in self._data if split != "test" or layout.task.scored]
        return {split: self._stores(layout, split) for split in splits}

    def _stores(self, layout: Layout, split: Split) -> list[StorePlan]:
        test, protocol, chunking, task = split == "test", layout.protocol, layout.chunking, layout.task

        def plan(kind: str, name: str, rows: Callable[..., Rows], rate: float, **settings: object) -> StorePlan:
            names = tuple(layout.signals) if kind == "windows" else (name,)
            recipe = fingerprint(FORMAT, kind, split, [self._signals[name] for name in names], settings)
            digest = fingerprint(recipe, [self._data[split][name] for name in names])
            attributes = {"kind": kind, "split": split, "fingerprint": digest, "left_out": self._left_out[split]}
            return StorePlan(
                f"stores/{split}/{kind}-{name}-{digest}.zarr",
                f"{kind}-{name}-{recipe}",
                split,
                names,
                rows if kind == "windows" else partial(_of_signal, name, rows),
                attributes | settings,
                rate,
            )

        timelines, tokens = {}, {}
        for name, signal in layout.signals.items():
            rate = signal.shape[0] * signal.shape[1] * (4 if test else 2) / signal.dt
            timelines[name] = plan(
                "timeline", name, partial(timeline_rows, test=test), rate, signal=signal, dt=signal.dt
            )
        for name, codec in layout.tokens.items():
            signal = layout.signals[name]
            tokens[name] = plan(
                "tokens",
                name,
                partial(token_rows, protocol, signal, chunking, codec, test=test),
                2 * codec.size / max(signal.dt, chunking.lattice(test)),
                codec=codec,
                sampling=protocol.sampling,
                chunk=[chunking.length, chunking.stride],
            )
        stride = TEST_STRIDE if test else task.train_stride
        outputs = {name: 0 if test else 2 * codec.size / stride for name, codec in layout.targets.items()}
        rate = 4 * (layout.slot_count + len(task.columns) + len(task.outputs) + 3) / stride + sum(outputs.values())
        windows = plan("windows", task.name, partial(window_rows, layout, test=test), rate, layout=layout)
        for kind, stores in (("timelines", timelines), ("tokens", tokens)):
            windows.attributes[kind] = {name: store.path for name, store in stores.items()}
        return [*timelines.values(), *tokens.values(), replace(windows, outputs=outputs)]
