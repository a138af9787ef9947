"""Reading shots in Zarr 2 and Zarr 3.

Chunks are decoded here with numcodecs rather than through zarr, so that a shot's chunks can be fetched in one round,
each can be tested as it arrives, and none expands past the size that its metadata gives.
"""

import base64
import itertools
import json
import math
import zlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numcodecs
import numpy as np
from numpy.typing import NDArray

from tokacore.arrays import Array, Tree
from tokacore.errors import UserError
from tokacore.objects import Corrupt, Fetch, Wanted

MAX_CHUNKS = 10_000  # in one array; the archive's have up to about a hundred
ROOTS = (".zmetadata", "zarr.json", ".zgroup")  # what marks a shot: Zarr 2 consolidated, Zarr 3, Zarr 2
_CODECS = ("blosc", "zstd", "lz4", "zlib", "gzip", "crc32c", "vlen-utf8")  # numcodecs has more, pickle among them
_SLACK = 64  # bytes that a checksum or a header may add to a chunk


@dataclass(frozen=True)
class _Chunked(Array):
    chunk: tuple[int, ...]
    dtype: np.dtype[Any]
    fill: Any
    codecs: tuple[str, ...]  # in the order of decoding
    order: Literal["C", "F"]
    prefix: tuple[str, ...]  # of a chunk's index in its key
    separator: str

    def chunks(self) -> Wanted:
        return {key: partial(self._decode, key) for key, _ in self._places()}

    def values(self, objects: Mapping[str, bytes]) -> NDArray[Any]:
        """An absent chunk is all fill."""
        places, numeric = list(self._places()), self.dtype.kind in "fiub"
        array = np.empty(self.shape, float if numeric else self.dtype)
        for key, place in places:
            if key in objects:
                array[place] = self._decode(key, objects[key])[tuple(map(slice, array[place].shape))]
            else:
                array[place] = self.fill if numeric else ""  # None and "NaN" both give NaN
        return self._unpacked(array) if numeric else array

    def _unpacked(self, array: NDArray[Any]) -> NDArray[Any]:
        """By the CF conventions, as xarray writes them. A fill of zero is only zarr's default."""
        marks = [self.attributes.get("_FillValue", self.fill or None), self.attributes.get("missing_value")]
        if isinstance(marks[0], str) and "_FillValue" in self.attributes:
            marks[0] = np.frombuffer(base64.b64decode(marks[0]), "<f8").item()
        for mark in marks:
            if isinstance(mark, int | float) and math.isfinite(mark):
                array[array == np.array(mark).astype(self.dtype)] = np.nan
        if {"scale_factor", "add_offset"} & self.attributes.keys():
            array = array * self.attributes.get("scale_factor", 1) + self.attributes.get("add_offset", 0)
        return array

    def _places(self) -> Iterator[tuple[str, tuple[slice, ...]]]:
        """Each chunk's key and its place in the array."""
        for shape in (self.shape, self.chunk):
            self.check_size(shape, self.dtype.itemsize)
        if strange := [codec for codec in self.codecs if codec not in _CODECS]:
            raise UserError(f"{self.path} uses the codec {strange[0]}: save it with one of {', '.join(_CODECS[:5])}")
        counts = [n and math.ceil(n / size) for n, size in zip(self.shape, self.chunk, strict=True)]
        if math.prod(counts) > MAX_CHUNKS:
            raise UserError(f"{self.path} claims {math.prod(counts):,} chunks, past the limit of {MAX_CHUNKS:,}")
        for index in itertools.product(*map(range, counts)):
            place = tuple(slice(i * size, (i + 1) * size) for i, size in zip(index, self.chunk, strict=True))
            yield f"{self.path}/{self.separator.join([*self.prefix, *map(str, index)]) or 0}", place

    def _decode(self, key: str, data: Any) -> NDArray[Any]:
        count = math.prod(self.chunk)
        try:
            for codec in self.codecs:
                data = _expand(codec, data, count * (256 if self.dtype.hasobject else self.dtype.itemsize) + _SLACK)
            flat: NDArray[Any] = data if self.dtype.hasobject else np.frombuffer(data, self.dtype)
            if len(flat) != count:
                raise ValueError(f"it has {len(flat):,} values, and the metadata says {count:,}")
        except Exception as error:  # each codec has its own
            raise Corrupt(f"chunk {key} is corrupt ({error})") from None
        return flat.reshape(self.chunk, order=self.order)


def _expand(codec: str, data: Any, limit: int) -> Any:
    """Undo one codec, unless that would give more than `limit` bytes."""
    if codec in ("zlib", "gzip"):
        inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
        data = inflater.decompress(data, limit)
        if not inflater.eof:
            raise ValueError("it is cut short, or larger than the metadata says")
        return data
    view = memoryview(data).cast("B")

    def number(start: int, size: int) -> int:
        return int.from_bytes(view[start : start + size], "little")

    claimed = 0  # in its header
    if codec == "blosc":
        claimed = number(4, 4)
        if number(12, 4) != len(view):  # Blosc would read past the end
            raise ValueError(f"it has {len(view):,} bytes, and its header says {number(12, 4):,}")
    elif codec == "zstd":  # RFC 8878, section 3.1.1.1
        single, width, dictionary = view[4] >> 5 & 1, view[4] >> 6, view[4] & 3
        claimed = number(6 - single + (0, 1, 2, 4)[dictionary], (single, 2, 4, 8)[width])
        if not single and not width:  # written as a stream, which states no size
            return numcodecs.Zstd().decode(data, bytearray(limit - _SLACK))
    elif codec in ("lz4", "vlen-utf8"):
        claimed = number(0, 4)
    if claimed > limit:
        raise ValueError("it is larger than the metadata says")
    return numcodecs.get_codec({"id": codec}).decode(data)


def parse(key: str, data: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(data))
    except (ValueError, TypeError):
        raise Corrupt(f"{key} is corrupt (it is not JSON)") from None


def zarr_tree(fetch: Fetch, paths: Collection[str], root: str | None = None) -> Tree:
    """A remote shot names the `root` to ask for first, and trusts consolidated metadata, which takes one request.

    A local one may have been edited since it was consolidated, so each array is asked.
    """

    def documents(*keys: str) -> dict[str, dict[str, Any]]:
        return {key: parse(key, data) for key, data in fetch({key: partial(parse, key) for key in keys}).items()}

    if root:
        meta = next(filter(None, map(documents, dict.fromkeys([root, *ROOTS]))), None)
        if not meta:
            raise UserError("the source does not have it")
    else:
        meta = documents("zarr.json", ".zgroup")
    if group := meta.get("zarr.json"):
        nodes = (group.get("consolidated_metadata") or {}).get("metadata") if root else None
        if nodes is None:
            found = documents(*(f"{path}/zarr.json" for path in paths))
            nodes = {key.removesuffix("/zarr.json"): node for key, node in found.items()}
        arrays = {path: _version3(path, nodes[path]) for path in paths if path in nodes}
        return Tree(arrays, group.get("attributes", {}), fetch)
    if ".zmetadata" in meta:
        meta = meta[".zmetadata"]["metadata"]
    else:
        meta |= documents(".zattrs", *(f"{path}/{file}" for path in paths for file in (".zarray", ".zattrs")))
    if not meta:
        raise UserError("it is not a Zarr group")
    if halves := [path for path in paths if f"{path}/.zattrs" in meta and f"{path}/.zarray" not in meta]:
        raise UserError(f"{halves[0]}/.zarray is missing")
    arrays = {
        path: _version2(path, meta[f"{path}/.zarray"], meta.get(f"{path}/.zattrs", {}))
        for path in paths
        if f"{path}/.zarray" in meta
    }
    return Tree(arrays, meta.get(".zattrs", {}), fetch, zarr2=True)


def _version2(path: str, meta: dict[str, Any], attributes: dict[str, Any]) -> _Chunked:
    return _Chunked(
        path,
        tuple(attributes.get("_ARRAY_DIMENSIONS", ())),
        tuple(meta["shape"]),
        attributes,
        chunk=tuple(meta["chunks"]),
        dtype=np.dtype(meta["dtype"]),
        fill=meta["fill_value"],
        codecs=tuple(codec["id"] for codec in (meta["compressor"], *reversed(meta["filters"] or ())) if codec),
        order=meta["order"],
        prefix=(),
        separator=meta.get("dimension_separator") or ".",
    )


def _version3(path: str, meta: dict[str, Any]) -> _Chunked:
    kind, keys = meta["data_type"], meta["chunk_key_encoding"]
    codecs = {codec["name"]: codec.get("configuration", {}) for codec in meta["codecs"]}
    if isinstance(kind, dict):  # text of a fixed width
        width = kind["configuration"]["length_bytes"]
        kind = f"U{width // 4}" if kind["name"] == "fixed_length_utf32" else f"S{width}"
    dtype = np.dtype(object if kind == "string" else kind)
    default = keys["name"] == "default"
    return _Chunked(
        path,
        tuple(meta.get("dimension_names") or ()),
        tuple(meta["shape"]),
        meta.get("attributes", {}),
        chunk=tuple(meta["chunk_grid"]["configuration"]["chunk_shape"]),
        dtype=dtype.newbyteorder(codecs.pop("bytes", {}).get("endian", "little")),
        fill=meta["fill_value"],
        codecs=tuple(reversed(codecs)),
        order="C",
        prefix=("c",) * default,
        separator=keys.get("configuration", {}).get("separator", "/" if default else "."),
    )
