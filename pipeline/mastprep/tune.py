"""Choosing each codec's size from the energy spectrum of training shots."""

import math
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from mastprep.cluster import Cluster
from mastprep.dataset import Dataset, Reader
from mastprep.failures import settle
from mastprep.fetch import fetch
from mastprep.sizes import Size, Sizes
from mastprep.sources.base import Entry, FaultyShot
from tokacore.chunks import shared_starts
from tokacore.codecs import DCT3D, Codec, slices
from tokacore.errors import UserError
from tokacore.layout import Layout
from tokacore.prepare import Floats, Indices, Timeline
from tokacore.records import Record
from tokacore.windows import find_windows

STRIDE = 0.02  # seconds between tuning windows
MINIMUM = (10, 10, 5)  # indices kept on each axis, if there are that many

Key = tuple[str | None, str]  # (task, signal) for a target; (None, signal) for tokens, which all tasks share
T = TypeVar("T")


class Goals(Record):
    """The paper's thresholds and budgets."""

    energy: float = 0.999
    pretrain_energy: float = 0.995  # for pretraining targets
    token_budget: int = 4096
    target_budget: int = 9216
    pretrain_budget: int = 4096
    sample: int = 100  # training shots
    ranked: bool = False

    def of(self, task: str | None) -> tuple[float, int]:
        if task == "pretrain":
            return self.pretrain_energy, self.pretrain_budget
        return self.energy, self.target_budget if task else self.token_budget


@dataclass(frozen=True)
class Tuned:
    key: Key
    codec: Codec
    energy: float | None  # None if no tuning shot has the signal, which then keeps its codec
    floor: float | None  # the NRMSE of encoding and decoding alone


def choose(spectrum: Floats, energy: float, budget: int, *, ranked: bool = False) -> DCT3D:
    """The smallest codec that keeps `energy` of an (H, W, T) spectrum, or else the best one within the budget."""
    h, w, t = map(min, MINIMUM, spectrum.shape)
    if h * w * t > budget:
        raise UserError(f"a budget of {budget} is below the minimum size, {h} x {w} x {t}: raise the budget")
    if ranked:
        priority = spectrum.copy()
        priority[:h, :w, :t] = np.inf
        order = np.argsort(-priority, axis=None, kind="stable")[:budget]
        reached = np.searchsorted(np.cumsum(spectrum.ravel()[order]), energy * spectrum.sum() * (1 - 1e-12))
        indices = np.unravel_index(np.sort(order[: max(int(reached) + 1, h * w * t)]), spectrum.shape)
        box = tuple(int(axis.max()) + 1 for axis in indices)
        flat = np.ravel_multi_index(indices, box).tolist() if len(indices[0]) < math.prod(box) else None
        return DCT3D.model_validate({"shape": spectrum.shape, "box": box, "ranked": flat})
    kept = spectrum.cumsum(0).cumsum(1).cumsum(2)
    sizes = np.indices(spectrum.shape).reshape(3, -1).T + 1
    allowed = (sizes >= (h, w, t)).all(axis=1) & (sizes.prod(axis=1) <= budget)
    sizes, share = sizes[allowed], kept.ravel()[allowed]
    shortfall = np.maximum(energy * kept[-1, -1, -1] - share, 0)
    best = np.lexsort((-share, sizes.prod(axis=1), shortfall))[0]
    return DCT3D.model_validate({"shape": spectrum.shape, "box": sizes[best].tolist()})


class Tuning:
    """Two passes over a sample of training shots: one for the spectra, and one for what the chosen codecs lose."""

    def __init__(self, dataset: Dataset, layouts: list[Layout], goals: Goals) -> None:
        if "train" not in dataset.shots:
            raise UserError("the split has no training shots, and tuning uses no others: pass another --split")
        self._dataset, self._layouts, self._goals, train = dataset, layouts, goals, dataset.shots["train"]
        self._shots = sorted(random.Random(0).sample(train, min(goals.sample, len(train))), key=lambda e: e.id)
        self.wants = [dataset.want(entry, _signals(layouts)) for entry in self._shots]
        self._codecs: dict[Key, Codec] = {(None, name): c for layout in layouts for name, c in layout.tokens.items()}
        self._codecs |= {(layout.task.name, name): c for layout in layouts for name, c in layout.targets.items()}
        for key, codec in self._codecs.items():  # refuse an impossible budget before reading anything
            choose(np.ones(tuple(map(min, MINIMUM, codec.shape))), *goals.of(key[0]))

    def run(self, cache: Path, cluster: Cluster) -> tuple[Sizes, list[Tuned]]:
        fetch(cache, self._dataset, self.wants)
        codecs, goals, reader = self._codecs, self._goals, self._dataset.reader

        def survey(title: str, measure: Callable[[Codec, Timeline, Indices], T]) -> Iterator[tuple[Key, T]]:
            jobs = [(1, partial(_survey, reader, e, self._layouts, dict(codecs), measure)) for e in self._shots]
            failures = []
            for result in cluster.run(title, "shot", len(jobs), jobs):
                if isinstance(result, FaultyShot):
                    failures.append(result)
                else:
                    yield from result.items()
            settle(cache, failures)

        spectra: dict[Key, Floats] = {}
        for key, spectrum in survey("Spectra", spectrum_of):
            spectra[key] = spectra.get(key, 0) + spectrum.astype(float)
        for key, spectrum in spectra.items():
            if isinstance(codecs[key], DCT3D):
                codecs[key] = choose(spectrum, *goals.of(key[0]), ranked=goals.ranked)
        floors: dict[Key, list[float]] = {}
        for key, floor in survey("Floors", floor_of):
            floors.setdefault(key, []).append(floor)

        tokens: dict[str, Size] = {}
        targets: dict[str, dict[str, Size]] = {}
        results = []
        for key, codec in codecs.items():
            if key not in spectra:
                results.append(Tuned(key, codec, None, None))
                continue
            results.append(Tuned(key, codec, _explained(codec, spectra[key]), float(np.mean(floors[key]))))
            if isinstance(codec, DCT3D):
                task, name = key
                own = task in self._dataset.definitions.tasks or reader.signals[name].stored.array
                size = Size(box=codec.box, ranked=codec.ranked, shape=codec.shape if own else None)
                (targets.setdefault(task, {}) if task else tokens)[name] = size
        return Sizes(tuned_on=tuple(entry.id for entry in self._shots), tokens=tokens, targets=targets), results


def _signals(layouts: list[Layout]) -> list[str]:
    return sorted({name for layout in layouts for name in layout.signals})


def _survey(
    reader: Reader,
    entry: Entry,
    layouts: list[Layout],
    codecs: Mapping[Key, Codec],
    measure: Callable[[Codec, Timeline, Indices], T],
) -> dict[Key, T] | FaultyShot:
    try:
        shot, *_ = reader.read(entry, _signals(layouts))
    except FaultyShot as error:
        return FaultyShot(*error.args)
    return {key: measure(codecs[key], shot[key[1]], starts) for key, starts in samples(shot, layouts).items()}


def samples(shot: Mapping[str, Timeline], layouts: list[Layout]) -> dict[Key, Indices]:
    """The first samples of a shot's tuning chunks and targets, for each codec that has any."""
    starts: dict[Key, Indices] = {}
    for layout in layouts:
        task, protocol = layout.task, layout.protocol
        # Pretraining windows at this stride overlap, so every chunk within the recording is a tuning chunk.
        for name, codec in layout.tokens.items():
            first = shared_starts(protocol, layout.signals[name], shot[name], layout.chunking, test=False)
            starts[None, name] = first[(first >= 0) & (first + codec.shape[2] <= len(shot[name].time))]
        windows = find_windows(task, protocol, layout.signals, shot, STRIDE)
        for name, codec in layout.targets.items():
            first = windows.starts["output", name]
            starts[task.name, name] = first[windows.has_input & shot[name].holds("any", first, codec.shape[2])]
    return {key: first for key, first in starts.items() if len(first)}


def spectrum_of(codec: Codec, timeline: Timeline, starts: Indices) -> NDArray[Any]:
    coefficients = DCT3D.whole(codec.shape).encode_slices(timeline.filled, starts)
    return np.asarray(np.einsum("nk,nk->k", coefficients, coefficients)).reshape(codec.shape)


def floor_of(codec: Codec, timeline: Timeline, starts: Indices) -> float:
    """As the benchmark scores a shot: over measured values, with windows weighing equally."""
    if codec.size == math.prod(codec.shape):
        return 0.0
    truth, measured = (
        slices(values, starts, codec.shape[2]).reshape(len(starts), -1)
        for values in (timeline.filled, timeline.measured)
    )
    error = (codec.decode(codec.encode_slices(timeline.filled, starts)).reshape(truth.shape) - truth) * measured
    return math.sqrt(np.mean(np.einsum("nk,nk->n", error, error) / np.count_nonzero(measured, axis=1)))


def _explained(codec: Codec, spectrum: Floats) -> float:
    if not isinstance(codec, DCT3D) or not spectrum.any():
        return 1.0
    h, w, t = codec.box
    kept = spectrum[:h, :w, :t].ravel()[list(codec.ranked) if codec.ranked else slice(None)].sum()
    return float(kept / spectrum.sum())
