"""`mastprep verify`: checksums, and on the official split the published figures."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tabulate import tabulate

from mastprep.sources import mirror
from tokacore.cache import Manifest
from tokacore.files import CONFIGS, read_toml
from tokacore.integrity import damage
from tokacore.layout import Layout
from tokacore.store import Damaged, Store, is_complete
from tokacore.terminal import progress

COUNT_TOLERANCE, SCORE_TOLERANCE = 0.01, 0.02


def damaged_stores(cache: Path) -> tuple[int, dict[Path, str]]:
    """How many stores were checked, and what is wrong with each that is damaged or missing."""
    faults: dict[Path, str] = {}
    stores = {}
    for path in sorted(cache.glob("stores/*/*.zarr")):
        try:
            if is_complete(path):
                stores[path] = Store(path)
                stores[path].check_copies()
        except Damaged as fault:
            faults[path] = fault.args[1]
    faults |= {fault.args[0]: fault.args[1] for fault in damage(stores.values())}
    used = [cache / path for paths in Manifest.load(cache).tasks.values() for path in paths.values()]
    for attributes in [stores[path].attributes for path in used if path in stores]:
        used += [cache / path for kind in ("tokens", "timelines") for path in attributes[kind].values()]
    faults |= {path: "it is missing" for path in used if not is_complete(path)}
    return len(stores.keys() | faults.keys()), faults


def damaged_copies(cache: Path) -> tuple[int, dict[Path, str]]:
    """The same for the mirror's shots."""
    paths, pool = sorted([*cache.glob("mirror/*/*.zip"), *cache.glob("mirror/*/*.nc")]), ThreadPoolExecutor(8)
    try:
        found = progress(
            "Checking the mirror", len(paths), "shot", iterable=pool.map(mirror.fault, paths), delay=2, leave=False
        )
        return len(paths), {path: problem for problem, path in zip(found, paths, strict=True) if problem}
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@dataclass(frozen=True)
class Comparison:
    task: str
    figure: str
    ours: float
    published: float
    tolerance: float

    @property
    def agrees(self) -> bool:
        return abs(self.ours - self.published) <= self.tolerance * self.published


def comparisons(cache: Path) -> list[Comparison] | str:
    """With the published figures, or why none apply."""
    manifest = Manifest.load(cache)
    tests = {name: Store(cache / paths["test"]) for name, paths in manifest.tasks.items() if "test" in paths}
    if not tests or manifest.settings["split"] != "official":
        return "they are for test shots of the official split"
    figures = read_toml(CONFIGS / "scores" / f"{manifest.settings['protocol']}.toml")
    some = next(iter(tests.values()))
    if (count := len(some["shot"]) + len(some.attributes["left_out"])) != figures["test_split"]:
        return f"they are for all {figures['test_split']:,} test shots, and this cache has {count:,}"
    means = {
        task: row[table["models"].index("mean")]
        for table in figures["tables"]
        if "mean" in table["models"]
        for task, row in table["rows"].items()
    }
    found = []
    for name, store in progress("Scoring the mean", len(tests), "task", iterable=tests.items(), delay=2, leave=False):
        scores = mean_scores(cache, store)
        if published := figures.get("test_shots", {}).get(name):
            found.append(Comparison(name, "test shots", len(scores), published, COUNT_TOLERANCE))
        if published := means.get(name):
            found.append(
                Comparison(name, "mean's NRMSE", scores.mean() if len(scores) else 0, published, SCORE_TOLERANCE)
            )
    return found or "there are none for these tasks"


def mean_scores(cache: Path, windows: Store) -> NDArray[np.float64]:
    """The mean predictor's NRMSE on each shot that has windows. It predicts zero, so sums of squares suffice."""
    layout, bounds = Layout.parse(windows.attributes["layout"], windows.path), windows.offsets("start")

    def by_shot(name: str) -> Iterator[float]:
        timeline = Store(cache / windows.attributes["timelines"][name])
        starts = windows["start"][:, layout.task.columns.index(("output", name))]
        rows, length = timeline.offsets("values"), layout.targets[name].shape[2]
        for shot in np.flatnonzero(np.diff(bounds)):
            values, start = timeline["values"][rows[shot] : rows[shot + 1]], starts[bounds[shot] : bounds[shot + 1]]
            sums = np.stack([np.nansum(values**2, axis=(1, 2), dtype=float), (~np.isnan(values)).sum(axis=(1, 2))])
            totals = np.pad(sums.cumsum(axis=1), [(0, 0), (1, 0)])
            squares, counts = totals.take(start + length, axis=1, mode="clip") - totals.take(start, axis=1, mode="clip")
            yield float(np.sqrt(np.mean(squares / counts)))

    return np.asarray(np.mean([list(by_shot(name)) for name in layout.task.outputs], axis=0))


def comparison_table(found: list[Comparison]) -> str:
    rows = []
    for one in found:
        remark = "" if one.agrees else f"more than {one.tolerance:.0%} off"
        rows.append([one.task, one.figure, one.ours, one.published, one.ours / one.published - 1, remark])
    headers = ["task", "figure", "ours", "published", "difference", ""]
    return tabulate(rows, headers, floatfmt=["", "", ".4g", ".4g", "+.1%"])
