"""The store format: Zarr 3 groups whose arrays are plain buffers, written and mapped with json and numpy alone.

A store holds tables. Each has the rows of one shot after another, and the array `rows` counts them. A table is a
single shard of uncompressed row blocks: one contiguous buffer, which zarr can still read in part.
"""

import json
import math
import shutil
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokacore.errors import UserError
from tokacore.files import write_text

FORMAT = 1
BLOCK_BYTES = 1 << 20
_BYTES = [{"name": "bytes", "configuration": {"endian": "little"}}]
_DIMS = {
    "shot": ["shot"],
    "rows": ["shot", "table"],
    "first_time": ["shot"],
    "values": ["sample", "h", "w"],
    "first_sample": ["chunk"],
    "tokens": ["chunk", "coefficient"],
    "window_index": ["window"],
    "cut": ["window"],
    "start": ["window", "column"],
    "baseline_start": ["baseline_window", "column"],
    "slots": ["window", "slot"],
    "targets": ["window", "output"],
}


def is_complete(path: Path) -> bool:
    """The group's metadata is written last."""
    return (path / "zarr.json").is_file()


def write_store(
    path: Path,
    shots: Sequence[int],
    rows: NDArray[np.int64],
    tables: Mapping[str, Iterable[NDArray[Any]]],
    attributes: Mapping[str, Any],
) -> None:
    """Write each table from its pieces in turn. `rows` is (shot, table)."""
    shutil.rmtree(path, ignore_errors=True)  # what an interrupted writer left
    everything = {"shot": [np.array(shots, np.int64)], "rows": [rows], **tables}
    arrays = {name: _write_table(path / name, pieces) for name, pieces in everything.items()}
    group = {
        "zarr_format": 3,
        "node_type": "group",
        "attributes": {"format": FORMAT, "tables": list(tables), **attributes},
        "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": arrays},
    }
    write_text(path / "zarr.json", json.dumps(group))


def _data_file(folder: Path, ndim: int) -> Path:
    return folder / ("c" + ".0" * ndim)


def _write_table(folder: Path, pieces: Iterable[NDArray[Any]]) -> dict[str, Any]:
    folder.mkdir(parents=True)
    count = 0
    for piece in pieces:
        with _data_file(folder, piece.ndim).open("ab") as file:
            file.write(np.ascontiguousarray(piece).data)
        count += len(piece)
    tail = piece.shape[1:]
    row_bytes = piece.itemsize * math.prod(tail)
    blocks = max(1, math.ceil(count / max(1, BLOCK_BYTES // row_bytes)))
    block = max(1, math.ceil(count / blocks))
    if count:
        size = block * row_bytes
        with _data_file(folder, piece.ndim).open("ab") as file:
            file.write(bytes((blocks * block - count) * row_bytes))
            file.write(np.array([(i * size, size) for i in range(blocks)], "<u8").data)  # the shard's index
    else:
        _data_file(folder, piece.ndim).unlink()
    shard = {"chunk_shape": [block, *tail], "codecs": _BYTES, "index_codecs": _BYTES, "index_location": "end"}
    meta = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [count, *tail],
        "data_type": piece.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [blocks * block, *tail]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": "NaN" if piece.dtype.kind == "f" else 0,
        "codecs": [{"name": "sharding_indexed", "configuration": shard}],
        "dimension_names": _DIMS.get(folder.name, [f"{folder.name}.row", f"{folder.name}.coefficient"][: piece.ndim]),
        "attributes": {},
    }
    (folder / "zarr.json").write_text(json.dumps(meta))
    return meta


class Store:
    """A complete store. Tables are mapped when first asked for, since each map holds a file descriptor."""

    def __init__(self, path: Path) -> None:
        if not is_complete(path):
            raise UserError(f"the store {path} is missing or unfinished: run `mastprep build` again")
        self.path = path
        try:
            group = json.loads((path / "zarr.json").read_bytes())
        except ValueError:
            raise self._damaged("its metadata is not JSON") from None
        self.attributes: dict[str, Any] = group["attributes"]
        if self.attributes["format"] > FORMAT:
            raise UserError(f"{path} has store format {self.attributes['format']}: upgrade tokakit to read it")
        self._arrays: dict[str, Any] = group["consolidated_metadata"]["metadata"]
        self._maps: dict[str, NDArray[Any]] = {}

    def __getitem__(self, table: str) -> NDArray[Any]:
        if table not in self._maps:
            self._maps[table] = self._open(table)
        return self._maps[table]

    def offsets(self, table: str) -> NDArray[np.int64]:
        """(shots + 1,): where each shot's rows begin."""
        return np.asarray(self._offsets[self.attributes["tables"].index(table)])

    @cached_property
    def _offsets(self) -> NDArray[np.int64]:
        return np.pad(self["rows"].T, [(0, 0), (1, 0)]).cumsum(axis=1)

    def _open(self, table: str) -> NDArray[Any]:
        meta = self._arrays[table]
        shape, dtype = tuple(meta["shape"]), np.dtype(meta["data_type"])
        if not shape[0]:
            return np.empty(shape, dtype)
        file, size = _data_file(self.path / table, len(shape)), math.prod(shape) * dtype.itemsize
        if not file.is_file() or file.stat().st_size <= size:
            raise self._damaged(f"table {table} is missing or cut short")
        if size <= BLOCK_BYTES:
            return np.fromfile(file, dtype, math.prod(shape)).reshape(shape)
        return np.asarray(np.memmap(file, dtype, "r", shape=shape))

    def _damaged(self, how: str) -> UserError:
        return UserError(f"the store {self.path} is damaged ({how}): delete it and run `mastprep build` again")
