"""Getting the objects of a Zarr shot out of a folder or a zip."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from zipfile import ZipFile

from tokacore.errors import UserError

# Keys such as "summary/ip/0", each with a parser that raises `Corrupt`, by which a download is tested.
Wanted = Mapping[str, Callable[[bytes], object]]
# Returns those of the wanted objects that exist.
Fetch = Callable[[Wanted], Mapping[str, bytes]]

MAX_BYTES = 1 << 30  # read from one shot; all that the tasks use of the archive's largest is a tenth of this


class Corrupt(UserError):
    """An object's bytes are not what its name and the metadata promise."""


def from_folder(folder: Path) -> Fetch:
    def fetch(wanted: Wanted) -> dict[str, bytes]:
        sizes, objects = {}, {}
        for key in wanted:
            try:
                sizes[key] = os.stat(f"{folder}/{key}").st_size  # pathlib would take as long as the reading
            except (FileNotFoundError, NotADirectoryError):  # any other error says nothing about absence
                continue
        _check_size(sizes)
        for key in sizes:
            with open(f"{folder}/{key}", "rb", buffering=0) as file:
                objects[key] = file.readall()
        return objects

    return fetch


def from_zip(archive: ZipFile) -> Fetch:
    """Keys may start with `<id>.zarr/`, as in the bulk download."""
    members = {member.filename.split(".zarr/", 1)[-1]: member for member in archive.infolist()}

    def fetch(wanted: Wanted) -> dict[str, bytes]:
        sizes = {key: members[key].file_size for key in wanted if key in members}
        _check_size(sizes)
        objects = {}
        for key, size in sizes.items():
            with archive.open(members[key]) as member:
                objects[key] = member.read(size + 1)  # without a size, zipfile inflates first and trims afterwards
        return objects

    return fetch


def _check_size(sizes: dict[str, int]) -> None:
    if sum(sizes.values()) > MAX_BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        raise UserError(f"{largest} would expand to {sizes[largest]:,} bytes, past a shot's limit of {MAX_BYTES:,}")
