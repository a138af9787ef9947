"""The shots that settings describe, and how to read one."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mastprep.definitions import Definitions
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
from tokacore.tasks import Task, select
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
    definitions: Definitions
    protocol: Protocol
    source: Source
    reader: Reader
    shots: dict[Split, list[Entry]]  # by number; an empty split is left out
    left_out: dict[Split, list[int]]  # chosen, but for --leave-out
    caveats: tuple[str, ...]

    @cached_property
    def tasks(self) -> dict[str, Task]:
        return self.definitions.every_task

    def want(self, entry: Entry, names: Collection[str]) -> Want:
        """What to fetch for those signals."""
        wanted = self.reader.wanted(entry, names)
        return Want(entry, *([self._hungriest[name] for name in part] for part in (wanted, {*names} - {*wanted})))

    @cached_property
    def _hungriest(self) -> dict[str, Signal]:
        """This protocol reads all the arrays that the other does, so one mirror serves both offline."""
        return self.reader.signals | (signals(protocols()["revised"]) if self.definitions.on_mast else {})


def chosen_tasks(text: str, definitions: Definitions) -> list[str]:
    names = select(text, definitions.every_task)
    if not names or set(names) - definitions.every_task.keys():
        known = ", ".join(definitions.tasks) or "none yet, so add a [tasks] table"
        raise UserError(f"the benchmark's tasks are MAST's, and those of {definitions.machine} are: {known}")
    return names


@contextmanager
def open_dataset(settings: Settings, cache: Path, patience: float = 180) -> Iterator[Dataset]:
    """Its reader lacks users' own signals; see `with_own_signals`."""
    remote, definitions = "://" in settings.source, Definitions.of(settings)
    source = (
        Remote(settings.source, settings.endpoint, cache / "mirror", patience)
        if remote
        else Local(Path(settings.source))
    )
    with closing(source):
        yield _dataset(settings, definitions, source, cache)


def _dataset(settings: Settings, definitions: Definitions, source: Source, cache: Path) -> Dataset:
    is_original = published().is_at(settings.source, settings.endpoint)
    if not settings.split:
        usual = "official" if definitions.on_mast else "random"
        guess = "source" if not is_original and source.split_file() else usual
        dataset = _dataset(settings.model_copy(update={"split": guess}), definitions, source, cache)
        # A 404 from a server that had yet to serve anything proves little.
        if guess == usual and not is_original and source.split_file():
            return _dataset(settings, definitions, source, cache)
        return dataset
    split = settings.split
    is_published = split in published().splits
    if not definitions.on_mast and (is_published or settings.outliers == "official"):
        raise UserError(f"the published splits and outliers are MAST's: for {definitions.machine}, pass your own")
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
    if not definitions.on_mast:  # the protocol's steps are for MAST's signals, whatever these are called
        protocol, catalogue = protocol.model_copy(update={"steps": {}}), {}
    flagged = _outliers(outliers, settings, [*catalogue, *definitions.own_signals], cache)
    entries = source.locate(used)
    shots = {part: [entries[shot] for shot in sorted(used) if chosen[shot] == part] for part in SPLITS}
    return Dataset(
        settings,
        definitions,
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


def _outliers(choice: str, settings: Settings, names: list[str], cache: Path) -> Outliers:
    if choice == "none":
        return {}
    if choice != "official":
        return read_outliers(Path(choice), names)
    if settings.protocol == "paper":
        return paper_outliers()
    file = published().outliers["temporal" if settings.split == "temporal" else "official"]
    return read_outliers(obtain(file, settings.benchmark_files, cache), names, strict=False)
