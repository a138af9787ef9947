"""Finding shots: in a local folder, which is read in place, or in a bucket, which is mirrored."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tokacore.catalogue import Signal, protocols, signals
from tokacore.errors import UserError
from tokacore.records import fingerprint
from tokacore.shots import Shot, array_paths, local

SPLIT_FILE = "split.csv"


@dataclass(frozen=True)
class Entry:
    """A shot in a source."""

    id: int
    name: str  # <id>.zarr or <id>.zarr.zip


def entries(names: Iterable[str]) -> dict[int, Entry]:
    """The shots among the names in a folder. An unpacked shot wins over its zip."""
    matches = (re.fullmatch(r"(\d{1,18})\.zarr(\.zip)?", name) for name in sorted(names, reverse=True))
    return {int(match[1]): Entry(int(match[1]), match[0]) for match in matches if match}


@cache
def _watched() -> list[str]:
    every = (signal for protocol in protocols().values() for signal in signals(protocol).values())
    return sorted({f"/{path}" for signal in every for path in array_paths(signal)})


class Source(ABC):
    """Plain data, so that it can be sent to workers."""

    @abstractmethod
    def names(self, *, fresh: bool = False) -> list[str]:
        """What the folder holds; unless `fresh`, a remembered answer will do."""

    @abstractmethod
    def stamp(self, entry: Entry) -> object:
        """Something that changes when the shot does."""

    @abstractmethod
    def file(self, name: str) -> Path:
        """A local path to one of the folder's files."""

    @contextmanager
    def open(self, entry: Entry, signals: Iterable[Signal]) -> Iterator[Shot]:
        yield Shot(local(self.file(entry.name)), signals)


@dataclass(frozen=True)
class Folder(Source):
    path: Path

    def names(self, *, fresh: bool = False) -> list[str]:
        if not self.path.is_dir():
            raise UserError(f"the source {self.path} is not a folder: pass --source a folder of shots or an s3:// URL")
        return [path.name for path in self.path.iterdir()]

    def stamp(self, entry: Entry) -> object:
        # A folder's time changes when a chunk in it is added, removed or replaced. Looking at every chunk would take
        # minutes on the full archive.
        root, times = f"{self.path}/{entry.name}", []
        for inside in ("",) if entry.name.endswith(".zip") else _watched():
            with suppress(FileNotFoundError, NotADirectoryError):
                times.append(os.stat(root + inside).st_mtime_ns)  # pathlib is several times slower
        return fingerprint(times)

    def file(self, name: str) -> Path:
        return self.path / name
