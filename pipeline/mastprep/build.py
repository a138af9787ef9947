"""Building whatever stores the requested tasks lack."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mastprep.cluster import Cluster
from mastprep.dataset import Dataset, FaultyShot
from mastprep.parts import groups, join_parts, part_file, write_parts
from mastprep.plan import Planner, StorePlan
from mastprep.sizes import Codecs
from tokacore.cache import Manifest, Split
from tokacore.errors import UserError
from tokacore.files import write_text
from tokacore.store import is_complete
from tokacore.tasks import tasks


@dataclass(frozen=True)
class Built:
    manifest: Manifest
    requested: dict[str, dict[Split, list[StorePlan]]]
    new: list[StorePlan]
    bytes_read: int


def remember(cache: Path, dataset: Dataset) -> None:
    """Give a new cache its settings before long work, lest a command after a failure turn to the default source."""
    if not Manifest.load(cache).dataset:
        Manifest(settings=dataset.settings.model_dump()).save(cache)


def build(cache: Path, dataset: Dataset, names: list[str], cluster: Cluster) -> Built:
    """The manifest changes last, so a failed build leaves the cache as usable as it was."""
    codecs, planner = Codecs.of(dataset, cache, dataset.settings.codecs), Planner(dataset)
    requested = {name: planner.stores(codecs.layout(tasks()[name])) for name in names}
    needed = {store.path: store for plan in requested.values() for stores in plan.values() for store in stores}
    new = [store for path, store in needed.items() if not is_complete(cache / path)]
    remember(cache, dataset)
    tally = _write(cache, dataset, new, cluster)

    # List every task that is whole under these settings, whichever command built it.
    whole = {}
    for name, task in tasks().items():
        try:
            plan = requested[name] if name in requested else planner.stores(codecs.layout(task))
        except UserError:  # the chunk options do not suit this other task
            continue
        if plan and all(is_complete(cache / store.path) for stores in plan.values() for store in stores):
            whole[name] = {split: stores[-1].path for split, stores in plan.items()}
    manifest = Manifest(
        settings=dataset.settings.model_dump(), dataset=planner.dataset, caveats=dataset.caveats, tasks=whole
    )
    manifest.save(cache)
    return Built(manifest, requested, new, tally["bytes_read"])


def _write(cache: Path, dataset: Dataset, stores: list[StorePlan], cluster: Cluster) -> Counter[str]:
    grouped = {split: groups(split, entries) for split, entries in dataset.shots.items()}
    jobs = []
    reader = dataset.reader.among(cluster.size) if stores else dataset.reader
    for split in reversed(grouped):  # test shots take longest, so they go first
        for group in grouped[split]:
            if todo := [s for s in stores if s.split == split and not part_file(cache, s, group).exists()]:
                jobs.append((len(group), partial(write_parts, cache, reader, group, todo)))
    tally: Counter[str] = Counter()
    failures = []
    for outcome in cluster.run("Encoding", "shot", jobs):
        tally += outcome.tally
        failures += outcome.failures
    log = cache / "failed-shots.txt"
    if failures:
        write_text(log, "\n".join(sorted(failures)) + "\n")
        raise FaultyShot(min(failures) + (f"; {log} lists {len(failures) - 1} more" if len(failures) > 1 else ""))
    log.unlink(missing_ok=True)
    list(cluster.run("Joining", "store", [(1, partial(join_parts, cache, s, grouped[s.split])) for s in stores]))
    return tally
