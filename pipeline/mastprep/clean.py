"""Finding what a cache no longer uses."""

from pathlib import Path

from tokacore.cache import Manifest
from tokacore.errors import UserError
from tokacore.store import Store


def unused(cache: Path) -> list[Path]:
    """Stores that no built task reads, and the parts of unfinished builds. Never the mirror, which took days."""
    manifest = Manifest.load(cache)
    if not manifest.tasks:
        raise UserError(f"{cache} has no built task, so nothing tells what is in use: pass another --cache")
    used = {path for stores in manifest.tasks.values() for path in stores.values()}
    for path in list(used):
        attributes = Store(cache / path).attributes
        used |= {*attributes["tokens"].values(), *attributes["timelines"].values()}
    found = [*cache.glob("stores/*/*.zarr"), *cache.glob("parts/*/")]
    return sorted(path for path in found if path.relative_to(cache).as_posix() not in used)


def disk_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
