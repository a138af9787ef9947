"""A folder of shots, or of tars that hold them, read in place."""

import os
import tarfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath

from mastprep.sources.base import SPLIT_FILE, Entry, Shelf, Source, entries
from tokacore.catalogue import Signal
from tokacore.errors import UserError
from tokacore.shots import Shot, open_shot


@dataclass(frozen=True)
class Files(Shelf):
    folder: Path

    @contextmanager
    def open(self, entry: Entry, signals: Collection[Signal]) -> Iterator[Shot]:
        if not entry.tar:
            with open_shot(self.folder / entry.name, entry.name, signals) as shot:
                yield shot
            return
        member = tarfile.TarInfo(entry.name)
        member.offset_data, member.size = entry.offset, entry.size
        with tarfile.open(self.folder / entry.tar, "r:") as tar:
            file = tar.extractfile(member)
            assert file
            with open_shot(file, entry.name, signals) as shot:
                yield shot


class Local(Source):
    def __init__(self, path: Path) -> None:
        if not path.is_dir() and not (path.is_file() and path.suffix == ".tar"):
            raise UserError(f"the source {path} is not a folder: pass --source a folder of shots, a tar or a URL")
        self._path, self._folder = path, path if path.is_dir() else path.parent
        self.shelf = Files(self._folder)

    @cached_property
    def _entries(self) -> dict[int, Entry]:
        path = self._path
        loose = entries(os.listdir(path)) if path.is_dir() else {}
        # `hf download` keeps a dataset's own folders.
        tars = sorted(path.glob("*.tar") if loose else {*path.glob("*.tar"), *path.glob("*/*.tar")})
        packed: dict[int, Entry] = {}
        for tar in tars if path.is_dir() else [path]:
            for entry in _members(tar, self._folder):
                if (other := packed.setdefault(entry.id, entry)).size != entry.size:
                    raise UserError(f"shot {entry.id} differs between {other.tar} and {entry.tar}: move one away")
        if not loose and not packed:
            kinds = "<id>.zarr, <id>.zarr.zip or <id>.nc, nor an uncompressed tar of such files"
            raise UserError(f"{path} holds no {kinds}: pass --source the folder of shots")
        return packed | loose

    def split_file(self) -> Path | None:
        self.listing()  # a folder without shots is the likelier mistake
        return file if (file := self._folder / SPLIT_FILE).exists() else None

    def listing(self) -> Collection[int]:
        return self._entries

    def lacks(self, shots: Collection[int]) -> set[int]:
        return set(shots) - self._entries.keys()

    def locate(self, shots: Collection[int]) -> dict[int, Entry]:
        return {shot: self._entries[shot] for shot in shots}

    def stamp(self, entry: Entry, paths: Collection[str]) -> object:
        if entry.tar:
            return entry.size, entry.mtime
        # A folder's time changes when a chunk in it is added, removed or replaced. Looking at every chunk would take
        # minutes on the full archive.
        root, times = f"{self._folder}/{entry.name}", []
        for inside in [f"/{path}" for path in paths] if entry.name.endswith(".zarr") else [""]:
            with suppress(FileNotFoundError, NotADirectoryError):
                times.append(os.stat(root + inside).st_mtime_ns)  # pathlib is several times slower
        if os.path.exists(f"{root}/zarr.json"):  # Zarr 3 keeps chunks in folders of their own
            times += [os.stat(at).st_mtime_ns for path in paths for at, _, _ in os.walk(f"{root}/{path}/c")]
        return sorted(times)


def _members(path: Path, folder: Path) -> list[Entry]:
    """Only the headers are read."""
    try:
        with tarfile.open(path, "r:") as tar:
            members = {PurePosixPath(member.name).name: member for member in tar if member.isfile()}
            # tarfile takes a download that stopped between two members, or a damaged header, for the end.
            with path.open("rb") as file:
                file.seek(tar.offset)
                if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                    raise tarfile.ReadError("it has no end mark")
    except tarfile.TarError as error:
        raise UserError(f"{path} is cut short, compressed or no tar ({error}): download it again") from None
    name, found = path.relative_to(folder).as_posix(), []
    for entry in entries(members).values():
        member = members[entry.name]
        found.append(replace(entry, tar=name, offset=member.offset_data, size=member.size, mtime=int(member.mtime)))
    return found
