"""The shots that settings describe, and how to read one."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mastprep.outliers import Outliers, paper_outliers, read_outliers
from mastprep.published import obtain, published
from mastprep.selection import choose_shots, named_shots
from mastprep.settings import Settings
from mastprep.sources.base import SPLIT_FILE, Entry, Shelf, Source, Want, blame
from mastprep.sources.local import Local
from mastprep.sources.remote import Remote
from mastprep.splits import Assignment, paper_split, random_split, read_split
from tokacore.cache import SPLITS, Split
from tokacore.catalogue import Protocol, Signal, protocols, signals
from tokacore.errors import UserError, some
from tokacore.prepare import Timeline, prepare
from tokacore.terminal import note


@dataclass(frozen=True)
class Reader:
    """What a worker needs to turn a shot into timelines."""

    shelf: Shelf
    signals: dict[str, Signal]
    outliers: Outliers

    def wanted(self, entry: Entry, names: Collection[str]) -> list[str]:
        return [name for name in names if entry.id not in self.outliers.get(name, ())]

    def read(self, entry: Entry, names: Collection[str]) -> tuple[dict[str, Timeline], Counter[str], int]:
        """The prepared signals, what kind of shot this is, and the bytes read."""
        timelines = {}
        with blame(entry.id), self.shelf.open(entry, [self.signals[n] for n in self.wanted(entry, names)]) as shot:
            size = sum(map(len, shot.objects.values()))
            for name in names:
                with blame(entry.id, name):
                    timelines[name] = prepare(self.signals[name], shot.read(self.signals[name]))
        return timelines, Counter(synthetic=int(shot.synthetic), level2=int(shot.is_level2)), size


@dataclass(frozen=True)
class Dataset:
    settings: Settings
    protocol: Protocol
    source: Source
    reader: Reader
    shots: dict[Split, list[Entry]]  # by number; an empty split is left out
    left_out: dict[Split, list[int]]  # chosen, but for --leave-out
    caveats: tuple[str, ...]

    def want(self, entry: Entry, names: Collection[str]) -> Want:
        """What to fetch for those signals."""
        wanted = self.reader.wanted(entry, names)
        return Want(entry, *([self._hungriest[name] for name in part] for part in (wanted, {*names} - {*wanted})))

    @cached_property
    def _hungriest(self) -> dict[str, Signal]:
        """This protocol reads all the arrays that the other does, so one mirror serves both offline."""
        return signals(protocols()["revised"])


@contextmanager
def open_dataset(settings: Settings, cache: Path, patience: float = 180) -> Iterator[Dataset]:
    remote = "://" in settings.source
    source = (
        Remote(settings.source, settings.endpoint, cache / "mirror", patience)
        if remote
        else Local(Path(settings.source))
    )
    with closing(source):
        yield _dataset(settings, source, cache)


def _dataset(settings: Settings, source: Source, cache: Path) -> Dataset:
    is_original = published().is_at(settings.source, settings.endpoint)
    if not settings.split:
        guess = "source" if not is_original and source.split_file() else "official"
        dataset = _dataset(settings.model_copy(update={"split": guess}), source, cache)
        # A 404 from a server that had yet to serve anything proves little.
        if guess == "official" and not is_original and source.split_file():
            return _dataset(settings, source, cache)
        return dataset
    split = settings.split
    is_published = split in published().splits
    if split == "temporal" and settings.protocol == "paper":
        raise UserError("the paper protocol has no temporal split: pass --protocol revised or another --split")

    listed = {shot: part for shot, part in _assignment(settings, source, cache).items() if part}
    lacking = source.lacks(listed)
    # Part of the archive on disk is expected. A shot that the user's own file or list asks for must be there.
    chosen = choose_shots(listed, settings.shots, lacking if is_published else set())
    left_out = named_shots(settings.leave_out, chosen)
    if strangers := [word for word in settings.leave_out if word.isdecimal() and int(word) not in listed]:
        note(f"--leave-out: the split has no shot {some(strangers)}.")
    if missing := sorted(lacking.intersection(chosen) - left_out):
        raise UserError(f"{settings.source} lacks shot {some(missing)} of the split: add it, or pass --leave-out")
    if not (used := chosen.keys() - left_out):
        raise UserError(f"no shot of {settings.source} is left in the split {split}: pass another --split or --shots")
    if is_published and lacking and settings.shots == "all":
        note(f"The source lacks {len(lacking):,} of the split's {len(listed):,} shots, so this is only a subset.")

    outliers = settings.outliers or ("official" if is_published else "none")
    caveats = {
        # A source with every shot of a published split is taken for a copy of the archive.
        "another archive": not (is_original or (is_published and not lacking)),
        "another split": split != "official",
        f"a subset ({len(chosen):,} of {len(listed):,} shots)": len(chosen) < len(listed),
        f"shot {some(sorted(left_out))} left out": bool(left_out),
        "another outlier list": is_published and outliers != "official",
    }
    protocol = protocols()[settings.protocol]
    catalogue = signals(protocol, "revised_temporal" if split == "temporal" else None)
    flagged, entries = _outliers(outliers, settings, cache), source.locate(used)
    shots = {part: [entries[shot] for shot in sorted(used) if chosen[shot] == part] for part in SPLITS}
    return Dataset(
        settings,
        protocol,
        source,
        Reader(source.shelf, catalogue, flagged),
        {part: members for part, members in shots.items() if members},
        {part: [shot for shot in sorted(left_out) if chosen[shot] == part] for part in SPLITS},
        tuple(caveat for caveat, applies in caveats.items() if applies),
    )


def _assignment(settings: Settings, source: Source, cache: Path) -> Assignment:
    split = str(settings.split)
    if split == "random":
        return random_split(list(source.listing()), settings.seed)
    if split in published().splits:
        assignment = read_split(obtain(published().splits[split], settings.benchmark_files, cache))
        return paper_split(list(assignment)) if settings.protocol == "paper" else assignment
    if not (file := source.split_file() if split == "source" else Path(split)):
        raise UserError(f"{settings.source} has no {SPLIT_FILE}: pass another --split")
    return read_split(file)


def _outliers(choice: str, settings: Settings, cache: Path) -> Outliers:
    if choice == "none":
        return {}
    if choice != "official":
        return read_outliers(Path(choice))
    if settings.protocol == "paper":
        return paper_outliers()
    file = published().outliers["temporal" if settings.split == "temporal" else "official"]
    return read_outliers(obtain(file, settings.benchmark_files, cache), strict=False)
