"""Completing the description of a user's signal from a training shot that has it."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mastprep.dataset import Dataset
from mastprep.definitions import OwnSignal
from mastprep.fetch import fetch
from mastprep.sources.base import Entry, Want, blame
from tokacore.arrays import Array
from tokacore.catalogue import Signal, Steps, Stored, stored_signals
from tokacore.errors import UserError, unknown

SEARCHED = 50  # training shots, spread over the split
_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "milliseconds": 1e-3, "microseconds": 1e-6}


@dataclass(frozen=True)
class Describer:
    dataset: Dataset
    cache: Path

    def stored(self, name: str, given: OwnSignal) -> Stored:
        train = self.dataset.shots["train"]
        for entry in train[:: -(-len(train) // SEARCHED)]:
            if (found := self._read(entry, [str(given.array)])) and found[0][1].size > 1:
                with blame(entry.id, name):
                    return self._complete(entry, found[0][0], given)
        hint = unknown("signal", name, stored_signals()) if self.dataset.definitions.on_mast else ""
        near = str(hint).partition("did you mean")[2]
        remedy = f"did you mean{near}" if near else f"give its path as `array` under [signals.{name}]"
        raise UserError(f"{name}: the training shots have no array {given.array}: {remedy}")

    def _read(self, entry: Entry, paths: Iterable[str]) -> list[tuple[Array, NDArray[Any]]]:
        """Those of the arrays that the shot has, with their values."""
        machine = self.dataset.definitions.machine
        stored = [Stored(units="", dims=(), shape=(), dt=1, machine=machine, array=path) for path in paths]
        bare = [Signal(name=one.array, stored=one, steps=Steps(), mean=0, std=1) for one in stored]
        fetch(self.cache, self.dataset, [Want(entry, bare)])
        with blame(entry.id), self.dataset.reader.shelf.open(entry, bare) as shot:
            return [(array, array.values(shot.objects)) for array in shot.bare.values()]

    def _complete(self, entry: Entry, array: Array, given: OwnSignal) -> Stored:
        definitions, path = self.dataset.definitions, PurePosixPath(array.path)
        if len(array.dims) != len(array.shape):
            raise UserError(f"{array.path} has no dimension names: write the shots with xarray")
        timelike = [dim for dim in array.dims if "time" in dim.lower() or dim == "t" or len(array.dims) == 1]
        # A group inherits the coordinates of those above it.
        places = [given.time] if given.time else [str(up / dim) for dim in timelike for up in path.parents]
        clocks = [pair for pair in self._read(entry, places) if pair[1].ndim == 1 and pair[0].dims[0] in array.dims]
        if not clocks or (len(timelike) > 1 and not given.time):
            raise UserError(f"which array holds the times of its dimensions {list(array.dims)}? Give that as `time`")
        clock, times = clocks[0]
        unit = _SECONDS.get(given.time_unit or str(clock.attributes.get("units")).strip().lower(), 1.0)
        sizes = {dim: n for dim, n in zip(array.dims, array.shape, strict=True) if n > 1 and dim != clock.dims[0]}
        dims = tuple(sizes) if given.dims is None else given.dims
        if len(dims) > 2 or sorted(dims) != sorted(sizes) or not given.grid.keys() <= set(dims):
            raise UserError(f"beside time it has {list(sizes)}: there may be two, and `dims` and `grid` must name them")

        shape, channels = given.shape or tuple(sizes[dim] for dim in dims), given.channels
        if channels is None and len(dims) == 1 and not given.shape:
            found = [values for _, values in self._read(entry, [str(path.parent / dims[0])])]
            labels = [label.strip() for v in found if v.dtype.kind in "OSUT" for label in v.astype(str).tolist()]
            channels = tuple(labels) if len(set(map(str.lower, labels))) == shape[0] else ()
        if len(shape) != len(dims) or (channels and len(dims) != 1):
            raise UserError(f"beside time it has {list(dims)}, which `shape` or `channels` does not fit")
        return Stored(
            units=str(array.attributes.get("units", "")) if given.units is None else given.units,
            dims=(*dims, clock.dims[0]),
            shape=(len(channels),) if channels else shape,
            dt=given.dt or _step(np.asarray(times, float) * unit),
            channels=channels or (),
            grid=given.grid,
            machine=definitions.machine,
            array=array.path,
            clock=clock.path,
            time_unit=unit,
            longest=definitions.seconds,
        )


def _step(times: NDArray[np.float64]) -> float:
    """The usual one. Averaging and rounding undo the jitter of times that were saved in float32."""
    steps = np.diff(np.unique(times[np.isfinite(times)]))
    if not len(steps):
        raise UserError("it has only one sample: give its `dt`")
    usual = np.quantile(steps, 0.5, method="lower")
    return float(f"{steps[np.abs(steps - usual) < usual / 4].mean():.6g}")
