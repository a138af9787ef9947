"""Reading signals from a shot in either of FAIR-MAST's layouts, as tokamark/v1 has them."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
from numpy.typing import NDArray

from tokacore.arrays import Array, Tree, netcdf_tree
from tokacore.catalogue import MAST, Signal, level2, protocols, signals
from tokacore.channels import by_label, by_own_label, by_radius, labels_of
from tokacore.errors import UserError
from tokacore.objects import MAX_BYTES, Wanted, from_folder, from_zip
from tokacore.prepare import Floats, Recording
from tokacore.zarrs import zarr_tree

SUFFIXES = (".zarr", ".zarr.zip", ".nc")
_ONLY_IN_V1 = {"equilibrium/beta_normal", "pf_active/solenoid_current"}
_ONLY_IN_LEVEL2 = {"equilibrium/beta_tor_normal"}


def paths_of(signal: Signal) -> set[str]:
    """Every array that it may need."""
    stored, other = signal.stored, level2(signal)
    if not stored.dims:
        return {signal.path}
    if stored.array:
        return {
            signal.path,
            stored.clock,
            stored.labels,
            signal.beside(signal.steps.rating) if signal.steps.rating else "",
        } - {""}
    axis = stored.dims[0] if stored.channels or other.radii else other.axis
    others = {signal.beside(array) for array in (other.array, axis, signal.steps.rating) if array}
    return {signal.path, _clock(signal), *others}


def _clock(signal: Signal) -> str:
    return signal.stored.clock or signal.beside(signal.stored.dims[-1])


@cache
def benchmark_paths() -> frozenset[str]:
    return frozenset(path for p in protocols().values() for signal in signals(p).values() for path in paths_of(signal))


def array_paths(wanted: Collection[Signal]) -> list[str]:
    """On MAST, all the benchmark's are looked up too, so that a shot's layout is the same for every task."""
    own = {path for signal in wanted if signal.stored.array for path in paths_of(signal)}
    return sorted(own | benchmark_paths() if _on_mast(wanted) else own)


def _on_mast(wanted: Collection[Signal]) -> bool:
    return all(signal.stored.machine == MAST for signal in wanted)


@contextmanager
def open_shot(file: Path | IO[bytes], name: str, wanted: Collection[Signal]) -> Iterator["Shot"]:
    """A folder or a file, of the kind that the suffix of its `name` gives."""
    if name.endswith(".nc"):
        with netcdf_tree(file, array_paths(wanted)) as tree:
            yield Shot(tree, wanted)
    elif isinstance(file, Path) and file.is_dir():
        yield Shot(zarr_tree(from_folder(file), array_paths(wanted)), wanted)
    else:
        with ZipFile(file) as archive:
            yield Shot(zarr_tree(from_zip(archive), array_paths(wanted)), wanted)


class _Parts:
    """The arrays that make up one signal of a shot."""

    def __init__(self, arrays: Mapping[str, Array], values: Array, signal: Signal, is_level2: bool) -> None:
        other, stored = level2(signal), signal.stored
        borrowed = other.axis and values.path == signal.beside(other.array)
        self.values, self.dims = values, ((other.axis, *stored.dims) if borrowed else stored.dims)
        if (clock := arrays.get(_clock(signal))) is None:
            raise UserError(f"{signal.name}: its time axis {_clock(signal)} is missing")
        self.clock, self.rating = clock, arrays.get(signal.beside(signal.steps.rating or ""))
        self.dt, self.labelled = stored.dt, bool(stored.channels or borrowed)
        # v1's own radii are taken by position, as the benchmark takes them.
        self.radial = bool(other.radii) and (is_level2 or _channels(values, signal) != stored.shape[0])
        self.axis = arrays.get(stored.labels or signal.beside(self.dims[0])) if self.labelled or self.radial else None

    def __iter__(self) -> Iterator[Array]:
        return filter(None, (self.values, self.clock, self.rating, self.axis))


class Shot:
    """One shot, for the `wanted` signals. Only its metadata is read until their values are asked for."""

    def __init__(self, tree: Tree, wanted: Collection[Signal]) -> None:
        self._tree, self.synthetic = tree, bool(tree.attributes.get("synthetic"))
        self.is_level2 = _on_mast(wanted) and _is_level2(tree)
        self.bare: dict[str, Array] = {}  # of signals that have no `dims` yet
        self._times: dict[tuple[str, str], Floats] = {}
        self._parts: dict[str, _Parts] = {}
        for signal in wanted:
            other = tree.arrays.get(signal.beside(level2(signal).array)) if self.is_level2 else None
            if (values := tree.arrays.get(signal.path) or other) and signal.stored.dims:
                self._parts[signal.name] = _Parts(tree.arrays, values, signal, self.is_level2)
            elif values:
                self.bare[signal.path] = values
        used = [*self.bare.values(), *(array for parts in self._parts.values() for array in parts)]
        self._chunks = {array.path: array.chunks() for array in used}
        self._bytes = {path: 8 * math.prod(tree.arrays[path].shape) for path in self._chunks}
        if (total := sum(self._bytes.values())) > MAX_BYTES:
            raise UserError(f"its arrays claim {total:,} bytes, past a shot's limit of {MAX_BYTES:,}")

    @property
    def chunks(self) -> Wanted:
        return {key: check for chunks in self._chunks.values() for key, check in chunks.items()}

    def bytes_in(self, keys: Collection[str]) -> float:
        """Of some chunks, as uncompressed float64."""
        return sum(self._bytes[path] / len(own) for path, own in self._chunks.items() for key in own if key in keys)

    @property
    def seconds(self) -> dict[str, float]:
        """How long each signal that the shot has would last at the catalogue's rate."""
        return {name: math.prod(parts.clock.shape) * parts.dt for name, parts in self._parts.items()}

    @cached_property
    def objects(self) -> Mapping[str, bytes]:
        """All the chunks, fetched in one round."""
        objects = self._tree.fetch(self.chunks)
        self.check_times(objects)
        return objects

    def check_times(self, present: Collection[str]) -> None:
        """A chunk may be absent because it is all fill, but not a chunk of times."""
        for name, parts in self._parts.items():
            if missing := [key for key in self._chunks[parts.clock.path] if key not in present]:
                raise UserError(f"{name}: chunk {missing[0]} is missing")

    def read(self, signal: Signal) -> Recording | None:
        """The signal with time last and channels in the catalogue's order, or None if the shot lacks it."""
        if not (parts := self._parts.get(signal.name)):
            return None
        stored, units = signal.stored, parts.values.attributes.get("units")
        if stored.same_units and units and units != stored.units:
            raise UserError(f"it is in {units}, and other shots in {stored.units}: if they are the same, give `units`")
        if (clock := (parts.clock.path, stored.time_unit if stored.array else "s")) not in self._times:
            self._times[clock] = parts.clock.seconds(self.objects, clock[1])
        time = self._times[clock]
        values = self._by_name(parts.values, parts.dims, len(time))
        axis: NDArray[Any] = parts.axis.values(self.objects).ravel() if parts.axis else np.empty(0)
        if parts.labelled and stored.array:
            values = by_own_label(values, labels_of(axis), signal)
        elif parts.labelled:
            values = by_label(values, labels_of(axis), signal, self.is_level2).reshape(*signal.stored.shape, len(time))
        elif parts.radial:
            values = by_radius(values, np.asarray(axis, float), signal)
        check_shape(signal, values)
        rating = self._by_name(parts.rating, parts.dims[-1:], len(time)) if parts.rating else None
        return Recording(values, time, rating, len(self._chunks[parts.values.path].keys() - self.objects.keys()))

    def _by_name(self, array: Array, dims: tuple[str, ...], times: int) -> Floats:
        """The array with its axes in the order of `dims`. Others must have length one, as a shot axis does."""
        others = [i for i, dim in enumerate(array.dims) if dim not in dims]
        named = sorted(dim for dim in array.dims if dim in dims) == sorted(dims) and len(array.dims) == len(array.shape)
        if not named or any(array.shape[i] != 1 for i in others):
            raise UserError(f"{array.path} has dimensions {list(array.dims)}, but the catalogue has {list(dims)}")
        values = array.values(self.objects).transpose(*others, *map(array.dims.index, dims))[(0,) * len(others)]
        if values.shape[-1] != times:
            raise UserError(f"{array.path} has {values.shape[-1]} samples for {times} times")
        return np.asarray(values, float)


def check_shape(signal: Signal, values: Floats) -> None:
    """Time is last."""
    shape = signal.stored.shape
    if values.ndim != len(shape) + 1 or any(n and n != have for n, have in zip(shape, values.shape, strict=False)):
        raise UserError(f"its channels have shape {values.shape[:-1]}, but the catalogue has {shape}")


def _channels(array: Array, signal: Signal) -> int:
    return dict(zip(array.dims, array.shape, strict=False)).get(signal.stored.dims[0], 0)


def _is_level2(tree: Tree) -> bool:
    """By what the shot holds, since either layout can be saved under any name and in any format."""
    if _ONLY_IN_LEVEL2 & tree.arrays.keys():
        return True
    if _ONLY_IN_V1 & tree.arrays.keys():
        return False
    return not tree.zarr2 or any(
        _channels(array, signal) > signal.stored.shape[0]
        for signal in _widened()
        if (array := tree.arrays.get(signal.path))
    )


@cache
def _widened() -> list[Signal]:
    """The signals to which level2 adds channels."""
    every = signals(next(iter(protocols().values()))).values()
    return [signal for signal in every if level2(signal).extra or level2(signal).radii]
