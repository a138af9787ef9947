"""The mean and deviation of users' own signals, over training shots."""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from mastprep.cluster import Cluster
from mastprep.dataset import Dataset, Reader
from mastprep.describe import Describer
from mastprep.failures import settle
from mastprep.fetch import fetch
from mastprep.sources.base import Entry, FaultyShot, blame
from tokacore.catalogue import Signal
from tokacore.errors import UserError
from tokacore.files import write_text
from tokacore.halves import HALF_MAX
from tokacore.prepare import Floats, physical
from tokacore.records import fingerprint
from tokacore.shots import paths_of
from tokacore.terminal import note

SAMPLE = 500  # training shots
WILD = 100  # a value further from the centre than this many times the shots' reach is absurd
FILL = 1e30  # netCDF's fill values lie beyond this, and no physical ones

Measure = Callable[[Floats], Floats]


def with_own_signals(dataset: Dataset, cache: Path, cluster: Cluster | None) -> Dataset:
    """Without a cluster no statistics are taken, which does for fetching and estimating."""
    if not (own := dataset.definitions.own_signals):
        return dataset
    if "train" not in dataset.shots:
        raise UserError("the split has no training shots, from which your signals' statistics come")
    train, describer = dataset.shots["train"], Describer(dataset)
    shots = sorted(random.Random(0).sample(train, min(SAMPLE, len(train))), key=lambda entry: entry.id)
    found, todo = {}, {}
    for name, given in own.items():
        steps = dataset.protocol.steps_of(name).model_copy(update={"bound": given.bound} if given.bound else {})
        signal = found[name] = Signal(name=name, stored=describer.stored(name, given), steps=steps, mean=0, std=1)
        used = [entry for entry in shots if dataset.reader.wanted(entry, [name])]
        stamps = [(entry.id, dataset.source.stamp(entry, paths_of(signal))) for entry in used]
        todo[name] = cache / "statistics" / f"{name}-{fingerprint(signal, stamps)}.json"
        with suppress(FileNotFoundError, ValueError):
            found[name] = Signal.model_validate_json(todo[name].read_bytes())
            del todo[name]

    def extended() -> Dataset:
        return replace(dataset, reader=replace(dataset.reader, signals=dataset.reader.signals | found))

    if todo and cluster:
        for name, (mean, std, limit) in _moments(extended(), cache, cluster, shots, list(todo)).items():
            steps = found[name].steps.model_copy(update={"absurd": min(limit / std, HALF_MAX)} if limit else {})
            found[name] = found[name].model_copy(update={"mean": mean, "std": std, "steps": steps})
            write_text(todo[name], found[name].model_dump_json(indent=2) + "\n")
    return extended()


def _moments(
    dataset: Dataset, cache: Path, cluster: Cluster, shots: list[Entry], names: list[str]
) -> dict[str, tuple[float, float, float]]:
    """The mean, the deviation, and the distance at which values are absurd, which takes a pass of its own."""
    fetch(cache, dataset, [dataset.want(entry, names) for entry in shots])

    def survey(title: str, measures: dict[str, Measure]) -> Iterator[tuple[str, Floats]]:
        jobs = [(1, partial(_measure, dataset.reader, entry, measures)) for entry in shots]
        results = list(cluster.run(title, "shot", len(jobs), jobs))
        settle(cache, [result for result in results if isinstance(result, FaultyShot)])
        for name in names:
            if not (rows := [result[name] for result in results if isinstance(result, dict) and name in result]):
                raise UserError(f"{name} has no value in the training shots")
            yield name, np.array(rows)

    sums: dict[str, Measure] = {}
    limits = {}
    for name, quantiles in survey("Ranges", dict.fromkeys(names, _quantiles)):
        centre = np.median(quantiles[:, 1])
        reaches = np.abs(quantiles - centre).max(axis=1)
        # A tenth of the shots may be broken, and a signal need be on in only a tenth.
        reach = np.quantile(reaches[reaches > 0], 0.9, method="lower") if reaches.any() else 0
        limits[name] = math.inf if dataset.definitions.own_signals[name].bound else WILD * float(reach)
        sums[name] = partial(_sums, centre, limits[name])
    moments = {}
    for name, rows in survey("Statistics", sums):
        counts, means, squares, absurd = rows.T
        mean = np.average(means, weights=counts)
        variance = (squares.sum() + counts @ (means - mean) ** 2) / counts.sum()
        moments[name] = float(mean), math.sqrt(variance) if variance > (1e-14 * mean) ** 2 else 1.0, limits[name]
        if absurd.any():
            note(
                f"{name}: {absurd.sum():,.0f} values in {np.count_nonzero(absurd)} training shots lie over "
                f"{limits[name]:.3g} from the others, and count as unmeasured. If they are real, give it a `bound`."
            )
    return moments


def _quantiles(values: Floats) -> Floats:
    """The median, between the ends of most of the other values. A signal that is mostly off keeps its reach."""
    for end in (np.min, np.max):  # one value far from all others is a sentinel, however often it comes
        rest = values[values != (last := end(values))]
        if len(rest) and 0 < WILD * np.ptp(rest) < abs(last - end(rest)):
            values = rest
    median = np.median(values)
    others = values[values != median] if np.ptp(values) else values
    low, high = np.quantile(others, [0.01, 0.99], method="nearest")
    return np.array([low, median, high])


def _sums(centre: float, limit: float, values: Floats) -> Floats:
    """The count, mean and sum of squared deviations of the values within the limit, and the count of the others."""
    kept = values[np.abs(values - centre) <= limit]
    moments = (kept.mean(), len(kept) * kept.var()) if len(kept) else (0, 0)
    return np.array([len(kept), *moments, len(values) - len(kept)])


def _measure(reader: Reader, entry: Entry, measures: dict[str, Measure]) -> dict[str, Floats] | FaultyShot:
    found, signals = {}, [reader.signals[name] for name in reader.wanted(entry, measures)]
    try:
        with blame(entry.id), reader.shelf.open(entry, signals) as shot:
            for signal in signals:
                with blame(entry.id, signal.name):
                    values, _ = physical(signal, shot.read(signal))
                if len(finite := values[np.abs(values) < FILL]):
                    found[signal.name] = measures[signal.name](finite)
    except FaultyShot as error:
        return FaultyShot(*error.args)
    return found
