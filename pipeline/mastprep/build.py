"""Building whatever stores the requested tasks lack."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from mastprep.cluster import Cluster
from mastprep.dataset import Dataset
from mastprep.estimate import JOINED_SHARE, Estimate, estimate
from mastprep.failures import settle
from mastprep.parts import Ledger, join_parts, sweep, write_parts
from mastprep.plan import Planner, StorePlan
from mastprep.sizes import Codecs
from mastprep.sources.base import Entry, FaultyShot, Want
from tokacore.cache import Manifest
from tokacore.chunks import duration
from tokacore.errors import UserError
from tokacore.store import is_complete
from tokacore.terminal import note

# Shots in a job, which holds their rows in memory. A test shot has several times as many.
GROUP = {"train": 16, "val": 16, "test": 4}


@dataclass
class _Group:
    """Shots that lack the same stores."""

    stores: list[StorePlan]
    waiting: int = 0
    arrived: list[Entry] = field(default_factory=list)


class Build:
    """Planning writes nothing, and `run` changes the manifest last, so a failure leaves the cache usable."""

    def __init__(self, cache: Path, dataset: Dataset, names: list[str]) -> None:
        self.cache, self.dataset, self.bytes_read = cache, dataset, 0
        self._codecs, self._planner = Codecs.of(dataset, cache, dataset.settings.codecs), Planner(dataset)
        self.requested = {name: self._planner.stores(self._codecs.layout(dataset.tasks[name])) for name in names}
        chunking = dataset.settings.chunking
        for task in (dataset.tasks[name] for name in names if name in dataset.definitions.tasks):
            if (span := chunking.longest) < max(duration(task, role) for role, _ in task.given) - chunking.stride:
                note(f"Task {task.name}: tokens cover only the last {span:g} s of a window; see --max-chunks.")
        self._needed = {s.path: s for plan in self.requested.values() for stores in plan.values() for s in stores}
        self.new = [store for path, store in self._needed.items() if not is_complete(cache / path)]
        self._wants: list[Want] = []
        self._group: dict[int, _Group] = {}  # of each shot that is still to be encoded
        self._sizes: list[tuple[StorePlan, int, int]] = []
        self._plan()

    def _plan(self) -> None:
        ledger = Ledger(self.cache, self._planner.keys)
        for split, entries in reversed(self.dataset.shots.items()):  # test shots take longest, so they go first
            stores = [store for store in self.new if store.split == split]
            lacks: dict[Entry, list[int]] = {entry: [] for entry in entries}
            for number, store in enumerate(stores):
                done = ledger.places(store)
                pending = [entry for entry in entries if entry.id not in done]
                self._sizes.append((store, len(pending), len(entries)))
                for entry in pending:
                    lacks[entry].append(number)
            size = min(GROUP[split], 1 + len(entries) // 16)  # smaller on a small split, to keep workers busy
            filling: dict[tuple[int, ...], _Group] = {}
            for entry, numbers in lacks.items():
                if numbers:
                    if not (group := filling.get(tuple(numbers))) or group.waiting == size:
                        group = filling[tuple(numbers)] = _Group([stores[number] for number in numbers])
                    group.waiting += 1
                    self._group[entry.id] = group
                    self._wants.append(self.dataset.want(entry, {name for s in group.stores for name in s.signals}))

    def estimate(self) -> Estimate:
        return estimate(self.cache, self.dataset.source, self._wants, self._sizes)

    def run(self, cluster: Cluster) -> Manifest:
        sweep(self.cache)
        self._encode(cluster)
        self._join(cluster)
        sweep(self.cache)

        # List every task that is whole under these settings, whichever command built it.
        whole = {}
        for name, task in self.dataset.tasks.items():
            try:
                plan = self.requested.get(name) or self._planner.stores(self._codecs.layout(task))
            except UserError:  # the chunk options do not suit this other task
                continue
            if plan and all(is_complete(self.cache / store.path) for stores in plan.values() for store in stores):
                whole[name] = {split: stores[-1].path for split, stores in plan.items()}
        manifest = Manifest(
            settings=self.dataset.settings.model_dump(mode="json"),
            dataset=self._planner.dataset,
            machine=self.dataset.definitions.machine,
            own_signals=tuple(self.dataset.definitions.own_signals),
            caveats=self.dataset.caveats,
            tasks=whole,
        )
        manifest.save(self.cache)
        return manifest

    def _encode(self, cluster: Cluster) -> None:
        """A group goes to a worker as soon as its shots are on disk, while the others are still being fetched."""
        failures: list[FaultyShot] = []

        def jobs() -> Iterator[tuple[int, Callable[[], tuple[int, list[FaultyShot]]]]]:
            for entry, error in arrivals:
                group = self._group[entry.id]
                group.waiting -= 1
                if error:
                    failures.append(error)
                else:
                    group.arrived.append(entry)
                if group.arrived and not group.waiting:
                    shots = [(e, self._planner.keys[e.id]) for e in sorted(group.arrived, key=lambda e: e.id)]
                    yield len(shots), partial(write_parts, self.cache, self.dataset.reader, shots, group.stores)

        with closing(self.dataset.source.pull(self._wants)) as arrivals:
            for size, faults in cluster.run("Encoding", "shot", len(self._wants), jobs()):
                self.bytes_read += size
                failures += faults
        settle(self.cache, failures)

    def _join(self, cluster: Cluster) -> None:
        ledger = Ledger(self.cache, self._planner.keys)
        shots = {split: [entry.id for entry in entries] for split, entries in self.dataset.shots.items()}
        spent = {split: {*shots[split], *self.dataset.left_out[split]} for split in shots}
        for store in self._needed.values():
            if is_complete(self.cache / store.path):  # a command was killed before it could delete the parts
                ledger.discard(store, spent[store.split])
            else:
                shutil.rmtree(self.cache / store.path, ignore_errors=True)  # what an interrupted deletion left

        # A store's parts are deleted once it is whole, so only a share of all the bytes may be under way.
        weights = [round(store.rate * len(shots[store.split])) for store in self.new]
        jobs = (
            (weight, partial(join_parts, self.cache, store, ledger.runs(store, shots[store.split])))
            for weight, store in zip(weights, self.new, strict=True)
        )
        joined = cluster.run("Joining", "", sum(weights), jobs, most=JOINED_SHARE * sum(weights))
        for _, store in zip(joined, self.new, strict=True):
            ledger.discard(store, spent[store.split])
