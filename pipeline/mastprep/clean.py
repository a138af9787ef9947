"""Finding what a cache no longer uses."""

import shutil
from pathlib import Path

from mastprep.parts import PARTS
from tokacore.cache import Manifest
from tokacore.errors import UserError
from tokacore.integrity import with_sources


def unused(cache: Path) -> list[Path]:
    """Stores that no built task reads, and the parts of unfinished builds. Never the mirror, which took days."""
    manifest = Manifest.load(cache)
    if not manifest.tasks:
        raise UserError(f"{cache} has no built task, so nothing tells what is in use: pass another --cache")
    used = set(with_sources(cache, (path for stores in manifest.tasks.values() for path in stores.values())))
    found = [*cache.glob("stores/*/*.zarr"), *cache.glob(f"{PARTS}/")]
    return sorted(path for path in found if path.relative_to(cache).as_posix() not in used)


def delete(path: Path) -> None:
    if path.is_dir():
        (path / "zarr.json").unlink(missing_ok=True)  # first, so that half a store never passes for a whole
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def disk_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
