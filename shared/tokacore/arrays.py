"""The arrays of one shot, whatever its file format."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tokacore.errors import UserError
from tokacore.objects import Fetch, Wanted
from tokacore.prepare import MAX_VALUES

_PREFIXES = {"": 1.0, "m": 1e-3, "milli": 1e-3, "n": 1e-9, "nano": 1e-9} | dict.fromkeys(("u", "µ", "μ", "micro"), 1e-6)
_TIME_UNIT = re.compile(rf"|\[?({'|'.join(_PREFIXES)})s(?:ec(?:ond)?s?)?\]?")


@dataclass(frozen=True)
class Array(ABC):
    path: str  # <group>/<name>
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    attributes: Mapping[str, Any]

    def chunks(self) -> Wanted:
        """The objects that hold its values."""
        return {}

    @abstractmethod
    def values(self, objects: Mapping[str, bytes]) -> NDArray[Any]: ...

    def seconds(self, objects: Mapping[str, bytes], unit: str) -> NDArray[np.float64]:
        """Its values as times, in that unit or else its own."""
        times = self.values(objects).ravel()
        if times.dtype.kind == "m":
            return np.asarray(times / np.timedelta64(1, "s"))
        unit = (unit or str(self.attributes.get("units", ""))).strip().lower()
        if times.dtype.kind == "M" or not (match := _TIME_UNIT.fullmatch(unit)):
            raise UserError(f"{self.path} is in {unit or 'dates'}, and not s, ms or us from the shot's start")
        return np.asarray(np.asarray(times, float) * _PREFIXES[match[1] or ""])

    def check_size(self, shape: tuple[int, ...], itemsize: int) -> None:
        if math.prod(max(n, 1) for n in shape) * max(itemsize, 8) > 8 * MAX_VALUES or min(shape, default=0) < 0:
            raise UserError(f"{self.path} claims shape {list(shape)}, past the limit of {MAX_VALUES:,} values")


@dataclass(frozen=True)
class Tree:
    """Those of the arrays asked for that a shot has."""

    arrays: Mapping[str, Array]
    attributes: Mapping[str, Any]
    fetch: Fetch
    zarr2: bool = False  # tokamark/v1's format


@dataclass(frozen=True)
class _Variable(Array):
    variable: Any

    def values(self, objects: Mapping[str, bytes]) -> NDArray[Any]:
        for shape in (self.shape, self.variable.encoding.get("chunksizes") or ()):
            self.check_size(shape, self.variable.dtype.itemsize)
        values: NDArray[Any] = self.variable.values
        return values


@contextmanager
def netcdf_tree(file: Path | IO[bytes], paths: Iterable[str]) -> Iterator[Tree]:
    """A netCDF-4 file with a group for each diagnostic."""
    import xarray as xr

    options: dict[str, Any] = dict.fromkeys(
        ("decode_times", "decode_timedelta", "create_default_indexes", "cache"), False
    )
    with ExitStack() as stack:
        groups = xr.open_groups(file, engine="h5netcdf", **options)
        for dataset in groups.values():
            stack.enter_context(dataset)
        yield xarray_tree(groups, paths)


def xarray_tree(groups: Mapping[str, Any], paths: Iterable[str]) -> Tree:
    """Of datasets by path, the root being `/`."""
    variables = {f"{at}/{name}".lstrip("/"): v for at, group in groups.items() for name, v in group.variables.items()}
    arrays = {
        path: _Variable(path, tuple(map(str, variable.dims)), variable.shape, variable.attrs, variable)
        for path in paths
        if (variable := variables.get(path)) is not None
    }
    return Tree(arrays, groups["/"].attrs, lambda _: {})
