"""The local copy of what was fetched: one file a shot.

A shot that the server holds as one file is that file, with a checksum beside it unless it is a zip. For a Zarr folder,
each object is saved in `<id>.part/` as it arrives, so that a killed command loses only the requests in flight. When a
round is complete they move into the uncompressed `<id>.zip`, whose `absent.json` lists the keys that the server lacks.
"""

import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote
from zipfile import BadZipFile, ZipFile, ZipInfo

from xxhash import xxh3_64_hexdigest

from mastprep.sources.base import Entry, Shelf
from tokacore.catalogue import Signal
from tokacore.errors import UserError
from tokacore.files import atomic, write_text
from tokacore.objects import Corrupt, Wanted, from_zip
from tokacore.shots import Shot, array_paths, open_shot
from tokacore.zarrs import zarr_tree

ABSENT = "absent.json"


@dataclass(frozen=True)
class Mirror(Shelf):
    folder: Path
    root: str  # the metadata object that its Zarr shots are asked for first

    def file(self, entry: Entry) -> Path:
        return self.folder / (f"{entry.id}.zip" if entry.name.endswith(".zarr") else entry.name)

    @contextmanager
    def open(self, entry: Entry, signals: Collection[Signal]) -> Iterator[Shot]:
        path = self.file(entry)
        try:
            if path.name == entry.name:
                if path.suffix == ".nc" and (problem := fault(path)):
                    raise BadZipFile(problem)
                with open_shot(path, entry.name, signals) as shot:
                    yield shot
                return
            with ZipFile(path) as archive:
                settled, read = {*archive.namelist(), *json.loads(archive.read(ABSENT))}, from_zip(archive)

                def fetch(wanted: Wanted) -> dict[str, bytes]:
                    if unasked := wanted.keys() - settled:  # which must not pass for absent
                        raise UserError(f"{min(unasked)} has not been fetched: repeat the command")
                    return dict(read(wanted))

                yield Shot(zarr_tree(fetch, array_paths(signals), self.root), signals)
        except BadZipFile as error:
            raise UserError(f"its copy {path} is damaged ({error}): run `mastprep verify --repair`") from None


def save_whole(path: Path, data: bytes) -> None:
    if path.suffix == ".nc":
        write_text(path.with_suffix(".xxh3"), xxh3_64_hexdigest(data))
    with atomic(path) as scratch, scratch.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def fault(path: Path) -> str | None:
    """What is wrong with a shot's copy."""
    try:
        if path.suffix == ".nc":
            intact = xxh3_64_hexdigest(path.read_bytes()) == path.with_suffix(".xxh3").read_text()
            return None if intact else "it does not match its checksum"
        with ZipFile(path) as archive:
            return (member := archive.testzip()) and f"{member} does not match its checksum"
    except Exception as error:  # a damaged directory fails in many ways
        return f"it cannot be read ({error})"


class Copy(ExitStack):
    """One Zarr shot of a mirror, while objects are added to it."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path, self._journal = path, path.with_suffix(".part")
        self._new: set[str] = set()  # in the journal, and tested
        self._zip, self._sealed, self.absent = None, set[str](), set[str]()
        with suppress(FileNotFoundError, BadZipFile):  # a damaged one is fetched again
            self._zip = self.enter_context(ZipFile(path))
            self.absent = set(json.loads(self._zip.read(ABSENT)))
            self._sealed = set(self._zip.namelist()) - {ABSENT}
        self._absent_before = self.absent.copy()

    @property
    def held(self) -> set[str]:
        return self._sealed | self._new

    def lacking(self, wanted: Wanted) -> Wanted:
        """What is neither here nor known to be absent."""
        for key in wanted.keys() - self.held if self._journal.exists() else ():
            with suppress(FileNotFoundError, Corrupt):  # a power cut can leave a file empty
                wanted[key](self._entry(key).read_bytes())
                self._new.add(key)
        settled = self.held | self.absent
        return {key: check for key, check in wanted.items() if key not in settled}

    def read(self, key: str) -> bytes:
        return self._zip.read(key) if self._zip and key in self._sealed else self._entry(key).read_bytes()

    def keep(self, key: str, data: bytes | None) -> None:
        """An absence is saved only by `seal`, so that a shot which fails for it asks again."""
        if data is None:
            self.absent.add(key)
            return
        with atomic(self._entry(key)) as scratch:
            scratch.write_bytes(data)
        self._new.add(key)

    def seal(self) -> None:
        """The zip's bytes depend on what it holds, and not on the order of arrival."""
        if self._new or self.absent != self._absent_before:
            with atomic(self._path) as scratch, scratch.open("wb") as file:
                with ZipFile(file, "w") as archive:
                    archive.writestr(ZipInfo(ABSENT), json.dumps(sorted(self.absent)))
                    for key in sorted(self.held):
                        archive.writestr(ZipInfo(key), self.read(key))
                file.flush()
                os.fsync(file.fileno())  # before the journal goes: this took long to fetch
        if self._journal.exists():
            for key in self.held:
                self._entry(key).unlink(missing_ok=True)
            if all(name.endswith(".tmp") for name in os.listdir(self._journal)):
                shutil.rmtree(self._journal)

    def discard(self) -> None:
        shutil.rmtree(self._journal, ignore_errors=True)
        self._path.unlink(missing_ok=True)

    def _entry(self, key: str) -> Path:
        return self._journal / quote(key, safe="")
