"""Completing the description of a user's signal from a training shot that has it."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mastprep.dataset import Dataset
from mastprep.definitions import Definitions, OwnSignal
from mastprep.sources.base import Entry, Want, blame
from tokacore.arrays import Array
from tokacore.catalogue import Signal, Steps, Stored, stored_signals
from tokacore.channels import labels_of
from tokacore.errors import UserError, unknown
from tokacore.shots import Shot

SEARCHED = 50  # training shots, spread over the split


@dataclass(frozen=True)
class Describer:
    dataset: Dataset

    def stored(self, name: str, given: OwnSignal) -> Stored:
        train = self.dataset.shots["train"]
        for entry in train[:: -(-len(train) // SEARCHED)]:
            with blame(entry.id, name):
                with self._open(entry, [str(given.array)]) as shot:
                    array = shot.bare.get(str(given.array))
                if array and math.prod(array.shape) > 1:
                    paths = [path for dim in array.dims for path in _places(array, dim)]
                    with self._open(entry, filter(None, [array.path, given.time, *paths])) as shot:
                        return _complete(array, shot, given, self.dataset.definitions)
        hint = unknown("signal", name, stored_signals()) if self.dataset.definitions.on_mast else ""
        near = str(hint).partition("did you mean")[2]
        remedy = f"did you mean{near}" if near else f"give its path as `array` under [signals.{name}]"
        raise UserError(f"{name}: the training shots have no array {given.array}: {remedy}")

    @contextmanager
    def _open(self, entry: Entry, paths: Iterable[str]) -> Iterator[Shot]:
        machine = self.dataset.definitions.machine
        stored = [Stored(units="", dims=(), shape=(), dt=1, machine=machine, array=path) for path in paths]
        bare = [Signal(name=one.array, stored=one, steps=Steps(), mean=0, std=1) for one in stored]
        for _, error in list(self.dataset.source.pull([Want(entry, bare)])):
            if error:
                raise error
        with self.dataset.reader.shelf.open(entry, bare) as shot:
            yield shot


def _places(array: Array, dim: str) -> list[str]:
    """Where a coordinate may be, the nearest first: a group inherits those of the groups above it."""
    return [str(up / dim) for up in PurePosixPath(array.path).parents]


def _complete(array: Array, shot: Shot, given: OwnSignal, definitions: Definitions) -> Stored:
    """`shot` holds the array's coordinates."""
    if len(array.dims) != len(array.shape):
        raise UserError(f"{array.path} has no dimension names: write the shots with xarray")

    def coordinate(*paths: str) -> Array | None:
        found = (shot.bare[path] for path in paths if path in shot.bare)
        return next((one for one in found if len(one.dims) == 1 and one.dims[0] in array.dims), None)

    timelike = [dim for dim in array.dims if "time" in dim.lower() or dim == "t" or len(array.dims) == 1]
    clock = coordinate(*([given.time] if given.time else _places(array, timelike[0]) if len(timelike) == 1 else []))
    if not clock:
        raise UserError(f"which array holds the times of its dimensions {list(array.dims)}? Give that as `time`")
    sizes = {dim: n for dim, n in zip(array.dims, array.shape, strict=True) if n > 1 and dim != clock.dims[0]}
    dims = tuple(sizes) if given.dims is None else given.dims
    if len(dims) > 2 or sorted(dims) != sorted(sizes) or not given.grid.keys() <= set(dims):
        raise UserError(f"beside time it has {list(sizes)}: there may be two, and `dims` and `grid` must name them")

    axes = {dim: (axis, axis.values(shot.objects)) for dim in dims if (axis := coordinate(*_places(array, dim)))}
    grid = {dim: ends for dim, pair in axes.items() if not given.shape and (ends := _ends(*pair))} | given.grid
    shape, channels = given.shape or tuple(sizes[dim] for dim in dims), given.channels
    if channels is None and len(dims) == 1 and axes and not grid and not given.shape:
        channels = _labels(axes[dims[0]][1])
    if len(shape) != len(dims) or (channels and len(dims) != 1):
        raise UserError(f"beside time it has {list(dims)}, which `shape` or `channels` does not fit")
    units = str(array.attributes.get("units", ""))
    return Stored(
        units=units if given.units is None else given.units,
        dims=(*dims, clock.dims[0]),
        shape=(len(channels),) if channels else shape,
        dt=given.dt or _step(clock.seconds(shot.objects, given.time_unit or "")),
        channels=channels or (),
        grid=grid,
        machine=definitions.machine,
        array=array.path,
        clock=clock.path,
        labels=(axes[dims[0]][0].path if axes else _places(array, dims[0])[0]) if channels else "",
        time_unit=given.time_unit or "",
        same_units=bool(units) and given.units is None,
        longest=definitions.seconds,
    )


def _ends(axis: Array, values: NDArray[Any]) -> tuple[float, float] | None:
    """Of an even axis in metres."""
    if axis.attributes.get("units") != "m" or values.dtype.kind not in "fiu":
        return None
    even = np.allclose(values, np.linspace(values[0], values[-1], len(values)), rtol=0, atol=1e-4 * np.ptp(values))
    return (float(values[0]), float(values[-1])) if even else None


def _labels(values: NDArray[Any]) -> tuple[str, ...]:
    """If they are text or whole numbers, and tell the channels apart."""
    labels = labels_of(values)
    are_names = values.dtype.kind != "f" or (values == values.round()).all()
    return tuple(labels) if are_names and len(set(map(str.lower, labels))) == len(labels) else ()


def _step(times: NDArray[np.float64]) -> float:
    """The usual one. Averaging and rounding undo the jitter of times that were saved in float32."""
    steps = np.diff(np.unique(times[np.isfinite(times)]))
    if not len(steps):
        raise UserError("it has only one sample: give its `dt`")
    usual = np.quantile(steps, 0.5, method="lower")
    return float(f"{steps[np.abs(steps - usual) < usual / 4].mean():.6g}")
