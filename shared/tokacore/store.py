"""The store format: Zarr 3 groups whose arrays are plain buffers, written and mapped with json and numpy alone.

A store holds tables. Each has the rows of one shot after another, and the array `rows` counts them. A table is a
single shard of uncompressed row blocks: one contiguous buffer, which zarr can still read in part.
"""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_hexdigest

from tokacore.errors import UserError

FORMAT = 1
BLOCK_BYTES = 1 << 20
_BYTES = [{"name": "bytes", "configuration": {"endian": "little"}}]
_DIMS = {
    "shot": ["shot"],
    "rows": ["shot", "table"],
    "first_time": ["shot"],
    "measured": ["shot"],
    "extremes": ["shot", "extreme"],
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


class Damaged(UserError):
    def __init__(self, path: Path, how: str) -> None:
        super().__init__(path, how)

    def __str__(self) -> str:
        path, how = self.args
        return f"the store {path} is damaged ({how}): run `mastprep verify --repair`, then `mastprep build` again"


def is_complete(path: Path) -> bool:
    """The group's metadata is written last."""
    return (path / "zarr.json").is_file()


def write_store(
    path: Path,
    shots: Sequence[int],
    pieces: Iterable[tuple[NDArray[np.int64], Mapping[str, NDArray[Any]]]],
    attributes: Mapping[str, Any],
) -> None:
    """Write into a new folder. Each piece is some shots' (shot, table) counts of rows, and those rows.

    `attributes` is read after the last piece.
    """
    path.mkdir()
    with ExitStack() as stack:
        tables: dict[str, _Table] = {}

        def append(name: str, rows: NDArray[Any]) -> None:
            if name not in tables:
                (path / name).mkdir()
                tables[name] = _Table(stack.enter_context(_data_file(path / name, rows.ndim).open("wb")), rows)
            tables[name].append(rows)

        append("shot", np.array(shots, np.int64))
        for counts, piece in pieces:
            for name, rows in {"rows": counts, **piece}.items():
                append(name, rows)
        arrays = {name: table.finish(path / name) for name, table in tables.items()}
    checksums = {name: table.hash.hexdigest() for name, table in tables.items() if table.count}
    own = {"format": FORMAT, "tables": list(tables)[2:], **attributes, "checksums": checksums}
    group = {
        "zarr_format": 3,
        "node_type": "group",
        "attributes": own | {"seal": _seal(own, arrays)},
        "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": arrays},
    }
    (path / "zarr.json").write_text(json.dumps(group))


def _seal(attributes: Mapping[str, Any], arrays: Mapping[str, Any]) -> str:
    """A checksum of the metadata, which holds those of the tables."""
    return xxh3_64_hexdigest(json.dumps([attributes, arrays]).encode())


def _data_file(folder: Path, ndim: int) -> Path:
    return folder / ("c" + ".0" * ndim)


class _Table:
    def __init__(self, file: IO[bytes], like: NDArray[Any]) -> None:
        self._file, self._dtype, self._tail = file, like.dtype, like.shape[1:]
        self.hash, self.count = xxh3_64(), 0

    def append(self, rows: NDArray[Any]) -> None:
        self._write(rows)
        self.count += len(rows)

    def _write(self, values: NDArray[Any]) -> None:
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
        self._file.write(data)
        self.hash.update(data)

    def finish(self, folder: Path) -> dict[str, Any]:
        count, tail, name = self.count, self._tail, folder.name
        row_bytes = self._dtype.itemsize * math.prod(tail)
        blocks = max(1, math.ceil(count / max(1, BLOCK_BYTES // row_bytes)))
        block = max(1, math.ceil(count / blocks))
        if count:
            size = block * row_bytes
            self._write(np.zeros((blocks * block - count) * row_bytes, np.uint8))
            self._write(np.array([(i * size, size) for i in range(blocks)], "<u8"))  # the shard's index
        else:
            self._file.close()
            _data_file(folder, 1 + len(tail)).unlink()
        shard = {"chunk_shape": [block, *tail], "codecs": _BYTES, "index_codecs": _BYTES, "index_location": "end"}
        meta = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": [count, *tail],
            "data_type": self._dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [blocks * block, *tail]}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": "NaN" if self._dtype.kind == "f" else 0,
            "codecs": [{"name": "sharding_indexed", "configuration": shard}],
            "dimension_names": _DIMS.get(name, [f"{name}.row", f"{name}.coefficient"][: 1 + len(tail)]),
            "attributes": {},
        }
        (folder / "zarr.json").write_text(json.dumps(meta))
        return meta


class Store:
    """A complete store. Tables are mapped when first asked for, since each map holds a file descriptor.

    Opening checks the metadata, and reading a small table checks it. Large ones are checked by `check`.
    """

    def __init__(self, path: Path) -> None:
        if not is_complete(path):
            raise UserError(f"the store {path} is missing or unfinished: run `mastprep build` again")
        self.path = path
        try:
            group = json.loads((path / "zarr.json").read_bytes())
            self.attributes: dict[str, Any] = group["attributes"]
            if self.attributes["format"] > FORMAT:
                raise UserError(f"{path} has store format {self.attributes['format']}: upgrade tokakit to read it")
            self._arrays: dict[str, Any] = group["consolidated_metadata"]["metadata"]
            intact = self.attributes.pop("seal") == _seal(self.attributes, self._arrays)
        except (ValueError, KeyError, TypeError):
            intact = False
        if not intact:
            raise Damaged(path, "its metadata was changed")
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

    def bytes_of(self, table: str) -> int:
        return int(math.prod(self._arrays[table]["shape"]) * np.dtype(self._arrays[table]["data_type"]).itemsize)

    def file(self, table: str) -> Path:
        """Of a table that has rows."""
        file = _data_file(self.path / table, len(self._arrays[table]["shape"]))
        if not file.is_file() or file.stat().st_size <= self.bytes_of(table):
            raise Damaged(self.path, f"table {table} is missing or cut short")
        return file

    def check(self, table: str) -> None:
        """Read a table that has rows, and compare its checksum."""
        with self.file(table).open("rb") as file:
            digest = hashlib.file_digest(file, xxh3_64).hexdigest()
        if digest != self.attributes["checksums"][table]:
            raise Damaged(self.path, f"table {table} does not match its checksum")

    def check_copies(self) -> None:
        """Each table's own metadata repeats the group's. Only zarr reads it."""
        for table, meta in self._arrays.items():
            if (
                not (file := self.path / table / "zarr.json").is_file()
                or file.read_bytes() != json.dumps(meta).encode()
            ):
                raise Damaged(self.path, f"the metadata of table {table} was changed")

    def _open(self, table: str) -> NDArray[Any]:
        shape, dtype = tuple(self._arrays[table]["shape"]), np.dtype(self._arrays[table]["data_type"])
        if not shape[0]:
            return np.empty(shape, dtype)
        if self.bytes_of(table) <= BLOCK_BYTES:
            self.check(table)
            return np.fromfile(self.file(table), dtype, math.prod(shape)).reshape(shape)
        return np.asarray(np.memmap(self.file(table), dtype, "r", shape=shape))
