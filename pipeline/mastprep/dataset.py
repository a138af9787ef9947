"""The shots that settings describe, and how to read one."""

import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self
from zipfile import BadZipFile

from mastprep.bucket import CONNECTIONS, Bucket, Unreachable
from mastprep.outliers import Outliers, paper_outliers, read_outliers
from mastprep.published import obtain, published
from mastprep.settings import Settings
from mastprep.source import SPLIT_FILE, Entry, Folder, Source, entries
from mastprep.splits import Assignment, choose_shots, paper_split, random_split, read_split
from tokacore.cache import SPLITS, Split
from tokacore.catalogue import Protocol, Signal, protocols, signals
from tokacore.errors import UserError, some
from tokacore.prepare import Timeline, prepare


class FaultyShot(UserError):
    """Names the shot and, where there is one, the signal."""

    def __str__(self) -> str:
        return f"{self.args[0]}. Mend the source, or leave the shot out: add ,-NUMBER to --shots (by default all)"


@dataclass(frozen=True)
class Reader:
    """What a worker needs to turn a shot into timelines."""

    source: Source
    signals: dict[str, Signal]
    outliers: Outliers

    def among(self, workers: int) -> Self:
        """This reader with one worker's share of the connections."""
        if isinstance(self.source, Bucket):
            return replace(self, source=replace(self.source, connections=max(1, CONNECTIONS // workers)))
        return self

    def read(self, entry: Entry, names: Collection[str]) -> tuple[dict[str, Timeline], Counter[str]]:
        """The prepared signals, and a tally of the reading."""
        wanted = [self.signals[name] for name in names if entry.id not in self.outliers.get(name, ())]
        timelines = {}
        with _blame(f"shot {entry.id}"), self.source.open(entry, wanted) as shot:
            for name in names:
                signal = self.signals[name]
                with _blame(name):
                    timelines[name] = prepare(signal, shot.read(signal) if signal in wanted else None)
        return timelines, Counter(bytes_read=shot.bytes_read, synthetic=int(shot.synthetic))


@contextmanager
def _blame(culprit: str) -> Iterator[None]:
    try:
        yield
    except Unreachable:
        raise
    except UserError as error:
        raise FaultyShot(f"{culprit}: {error.args[0]}") from None
    except (BadZipFile, zlib.error, ValueError, KeyError) as error:
        raise FaultyShot(f"{culprit}: it is damaged ({type(error).__name__}: {error})") from None


@dataclass(frozen=True)
class Dataset:
    settings: Settings
    protocol: Protocol
    reader: Reader
    shots: dict[Split, list[Entry]]  # by number; an empty split is left out
    caveats: tuple[str, ...]


def open_dataset(settings: Settings, cache: Path) -> Dataset:
    source = _source(settings, cache)
    names = source.names()
    present = entries(names)
    if not present:
        raise UserError(f"{settings.source} holds no <id>.zarr or <id>.zarr.zip: pass --source the folder of shots")
    split = settings.split or ("source" if SPLIT_FILE in names else "official")
    settings = settings.model_copy(update={"split": split})
    is_published = split in published().splits
    if split == "temporal" and settings.protocol == "paper":
        raise UserError("the paper protocol has no temporal split: pass --protocol revised or another --split")

    listed = {shot: part for shot, part in _assignment(settings, source, list(present), cache).items() if part}
    # A partial copy of the archive is expected. A shot that the user's own file asks for must be there.
    chosen = {shot: part for shot, part in listed.items() if shot in present or not is_published}
    if not chosen:
        raise UserError(f"the split {split} has no shot of {settings.source}: pass --split random or a split file")
    chosen = choose_shots(chosen, settings.shots)
    if chosen.keys() - present.keys():
        present = entries(source.names(fresh=True))
    if missing := sorted(chosen.keys() - present.keys()):
        raise UserError(f"{settings.source} lacks shot {some(missing)} of the split: edit the split, or pass --shots")

    outliers = settings.outliers or ("official" if is_published else "none")
    # A source with every shot of a published split is taken for a copy of the archive.
    is_original = (settings.source, settings.endpoint) == (published().source, published().endpoint)
    caveats = {
        "another archive": not (is_original or (is_published and listed.keys() <= present.keys())),
        "another split": split != "official",
        f"a subset ({len(chosen):,} of {len(listed):,} shots)": len(chosen) < len(listed),
        "another outlier list": is_published and outliers != "official",
    }
    protocol = protocols()[settings.protocol]
    catalogue = signals(protocol, "revised_temporal" if split == "temporal" else None)
    shots = {part: [present[shot] for shot in sorted(chosen) if chosen[shot] == part] for part in SPLITS}
    return Dataset(
        settings,
        protocol,
        Reader(source, catalogue, _outliers(outliers, settings, cache)),
        {part: members for part, members in shots.items() if members},
        tuple(caveat for caveat, applies in caveats.items() if applies),
    )


def _source(settings: Settings, cache: Path) -> Source:
    if "://" not in settings.source:
        return Folder(Path(settings.source))
    if not settings.source.startswith("s3://"):
        raise UserError(f"cannot read {settings.source}: pass --source a folder, or an s3:// URL with --endpoint")
    if "level2" in settings.source.split("/"):
        raise UserError(f"{settings.source} is level2, whose channels and rates differ: use {published().source}")
    return Bucket(settings.source, settings.endpoint, cache / "mirror")


def _assignment(settings: Settings, source: Source, present: list[int], cache: Path) -> Assignment:
    split = str(settings.split)
    if split == "random":
        return random_split(present, settings.seed)
    if split in published().splits:
        assignment = read_split(obtain(published().splits[split], settings.benchmark_files, cache))
        return paper_split(list(assignment)) if settings.protocol == "paper" else assignment
    return read_split(source.file(SPLIT_FILE) if split == "source" else Path(split))


def _outliers(choice: str, settings: Settings, cache: Path) -> Outliers:
    if choice == "none":
        return {}
    if choice != "official":
        return read_outliers(Path(choice))
    if settings.protocol == "paper":
        return paper_outliers()
    file = published().outliers["temporal" if settings.split == "temporal" else "official"]
    return read_outliers(obtain(file, settings.benchmark_files, cache), strict=False)
