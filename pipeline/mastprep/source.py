"""Finding shots: in a local folder, which is read in place, or in a bucket, which is mirrored."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tokacore.catalogue import Signal
from tokacore.errors import UserError
from tokacore.shots import Shot, local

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
        # Zarr writers renew the consolidated metadata. Looking at every chunk would take minutes on the full archive.
        path = self.path / entry.name
        status = (path / ".zmetadata" if (path / ".zmetadata").is_file() else path).stat()
        return status.st_size, status.st_mtime_ns

    def file(self, name: str) -> Path:
        return self.path / name
