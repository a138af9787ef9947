"""Reading arrays from a shot in the tokamark/v1 layout (Zarr 2).

Chunks are decoded here with numcodecs rather than through zarr, which would read arrays one after another and would
turn a missing chunk of a time axis into fill values without a word.
"""

import itertools
import json
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numcodecs
import numpy as np
from numpy.typing import NDArray

from tokacore.catalogue import Signal
from tokacore.errors import UserError
from tokacore.prepare import MAX_VALUES, Recording

# Given keys such as "summary/ip/0", returns the objects among them that exist.
Fetch = Callable[[Collection[str]], Mapping[str, bytes]]


def local(path: Path) -> Fetch:
    """The objects of an `<id>.zarr` folder or an `<id>.zarr.zip` file."""

    def from_folder(keys: Collection[str]) -> dict[str, bytes]:
        return {key: file.read_bytes() for key in keys if (file := path / key).is_file()}

    def from_zip(keys: Collection[str]) -> dict[str, bytes]:
        with ZipFile(path) as archive:
            members = {name.split(".zarr/", 1)[-1]: name for name in archive.namelist()}
            return {key: archive.read(members[key]) for key in keys if key in members}

    return from_folder if path.is_dir() else from_zip


@dataclass(frozen=True)
class _Array:
    path: str
    meta: dict[str, Any]
    dims: list[str]

    def chunks(self) -> Iterator[tuple[str, tuple[slice, ...]]]:
        """Each chunk's key and its place in the array."""
        shape, sizes = self.meta["shape"], self.meta["chunks"]
        if max(math.prod(shape), math.prod(sizes)) > MAX_VALUES:
            raise UserError(f"{self.path} claims shape {shape}, past the limit of {MAX_VALUES:,} values")
        separator = self.meta.get("dimension_separator") or "."
        for index in itertools.product(*(range(math.ceil(n / size)) for n, size in zip(shape, sizes, strict=True))):
            place = tuple(slice(i * size, (i + 1) * size) for i, size in zip(index, sizes, strict=True))
            yield f"{self.path}/{separator.join(map(str, index)) or 0}", place

    def decode(self, objects: Mapping[str, bytes], *, whole: bool = False) -> NDArray[Any]:
        """An absent chunk is all fill, unless the array must be `whole`."""
        meta = self.meta
        codecs = [numcodecs.get_codec(c) for c in (meta["compressor"], *reversed(meta["filters"] or ())) if c]
        array = np.empty(meta["shape"], meta["dtype"])
        for key, place in self.chunks():
            if key in objects:
                data: Any = objects[key]
                try:
                    for codec in codecs:
                        data = codec.decode(data)
                    flat = data if array.dtype.hasobject else np.frombuffer(data, array.dtype)
                    chunk = flat.reshape(meta["chunks"], order=meta["order"])
                except Exception as error:
                    raise UserError(f"chunk {key} is corrupt ({error})") from None
                array[place] = chunk[tuple(map(slice, array[place].shape))]
            elif whole:
                raise UserError(f"chunk {key} is missing")
            else:
                array[place] = meta["fill_value"]  # None and "NaN" both give NaN
        return array


class Shot:
    """One shot, with the objects that `signals` need fetched in a single round."""

    def __init__(self, fetch: Fetch, signals: Iterable[Signal], *, consolidated: bool = False) -> None:
        """Remote shots trust their `consolidated` metadata, to save requests; local ones ask each array."""
        wanted = {signal.name: array_paths(signal) for signal in signals}
        paths = sorted({path for own in wanted.values() for path in own})
        root = fetch([".zmetadata"]) if consolidated else {}
        if root:
            meta = json.loads(root[".zmetadata"])["metadata"]
        else:
            keys = [f"{path}/{file}" for path in paths for file in (".zarray", ".zattrs")]
            meta = {key: json.loads(text) for key, text in fetch([".zgroup", ".zattrs", *keys]).items()}
        if ".zgroup" not in meta:
            raise UserError("it is not a Zarr 2 group in the tokamark/v1 layout (level2 and Zarr 3 are not read)")
        self.synthetic = bool(meta.get(".zattrs", {}).get("synthetic"))
        self._arrays = {
            path: _Array(path, meta[f"{path}/.zarray"], meta.get(f"{path}/.zattrs", {}).get("_ARRAY_DIMENSIONS", []))
            for path in paths
            if f"{path}/.zarray" in meta
        }
        needed = {path for own in wanted.values() if own[0] in self._arrays for path in own} & self._arrays.keys()
        self._objects = fetch([key for path in sorted(needed) for key, _ in self._arrays[path].chunks()])
        self.bytes_read = sum(map(len, self._objects.values()))
        self._times: dict[str, NDArray[np.float64]] = {}

    def read(self, signal: Signal) -> Recording | None:
        """The signal with time last and channels in the catalogue's order, or None if the shot lacks it."""
        group, name = signal.name.split("-", 1)
        array, clock = self._arrays.get(f"{group}/{name}"), f"{group}/{signal.stored.dims[-1]}"
        if array is None:
            return None
        if clock not in self._arrays:
            raise UserError(f"its time axis {clock} is missing")
        if clock not in self._times:
            self._times[clock] = self._arrays[clock].decode(self._objects, whole=True).astype(float).ravel()
        time = self._times[clock]
        values = self._by_name(array, signal.stored.dims, len(time))
        labels = self._arrays.get(f"{group}/{signal.stored.dims[0]}") if signal.stored.channels else None
        if labels:
            values = _in_catalogue_order(values, labels.decode(self._objects).astype(str).ravel().tolist(), signal)
        if any(want and want != have for want, have in zip(signal.stored.shape, values.shape, strict=False)):
            raise UserError(f"its channels have shape {values.shape[:-1]}, but tokamark/v1 has {signal.stored.shape}")
        rating = self._arrays.get(f"{group}/{signal.steps.rating}")
        return Recording(values, time, self._by_name(rating, signal.stored.dims[-1:], len(time)) if rating else None)

    def _by_name(self, array: _Array, dims: tuple[str, ...], times: int) -> NDArray[np.float64]:
        """The array with its axes in the order of `dims`. Others must have length one, as a shot axis does."""
        values = array.decode(self._objects)
        others = [i for i, dim in enumerate(array.dims) if dim not in dims]
        if len(array.dims) - len(others) != len(dims) or any(values.shape[i] != 1 for i in others):
            raise UserError(f"{array.path} has dimensions {array.dims}, but tokamark/v1 has {list(dims)}")
        values = values.transpose(*others, *map(array.dims.index, dims))[(0,) * len(others)]
        if values.shape[-1] != times:
            raise UserError(f"{array.path} has {values.shape[-1]} samples for {times} times")
        return np.asarray(values, float)


def array_paths(signal: Signal) -> list[str]:
    """The signal's array first, then those that explain it."""
    group, name = signal.name.split("-", 1)
    labels = signal.stored.dims[0] if signal.stored.channels else None
    return [f"{group}/{array}" for array in (name, signal.stored.dims[-1], labels, signal.steps.rating) if array]


def _in_catalogue_order(values: NDArray[np.float64], labels: list[str], signal: Signal) -> NDArray[np.float64]:
    """Place channels by label. Spelling varies between shots, so labels that we do not know keep their order."""
    spellings = (signal.stored.channels, signal.stored.early_channels)
    known = {label.lower(): i for spelling in spellings for i, label in enumerate(spelling)}
    rows = [known.get(label.strip().lower(), -1) for label in labels]
    count = len(signal.stored.channels)
    if -1 in rows or len(set(rows)) != len(values) or rows == list(range(count)):
        return values
    placed = np.full((count, values.shape[-1]), np.nan)
    placed[rows] = values
    return placed
