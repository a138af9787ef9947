"""Shots on a server. Each object is fetched once, into a mirror, and all else is done from there."""

import io
import itertools
from collections.abc import Callable, Collection, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

from mastprep.sources.base import (
    SPLIT_FILE,
    Entry,
    FaultyShot,
    Source,
    Survey,
    Tally,
    Unreachable,
    Want,
    blame,
    entries,
)
from mastprep.sources.mirror import Copy, Mirror, save_whole
from mastprep.sources.server import CONNECTIONS, Landmark, Server
from tokacore.errors import UserError, some
from tokacore.files import read_versioned, write_text
from tokacore.objects import Corrupt, Wanted
from tokacore.records import Record, fingerprint
from tokacore.shots import SUFFIXES, Shot, array_paths, open_shot
from tokacore.terminal import progress
from tokacore.zarrs import ROOTS, parse, zarr_tree

MIRROR_FORMAT = 1
COMPRESSION = 0.4  # for estimates: a chunk's stored bytes over its raw ones, which no metadata gives
WHOLE_FILES = 4  # fetched at once, since each passes through memory
# Guesses at a shot's suffix and first object, each made five times because a 404 may pass.
_FORMS = [(".zarr", ROOTS[0]), (".zarr", ROOTS[1]), *((end, "") for end in SUFFIXES[1:])] * 5

T = TypeVar("T")


class Known(Record):
    """What has been learnt of a source, so that it is never asked again."""

    format: int = MIRROR_FORMAT
    url: str
    suffix: str = ""
    root: str = ""
    landmark: Landmark | None = None
    names: tuple[str, ...] = ()  # of its shots, if they were ever listed


class Remote(Source):
    def __init__(self, url: str, endpoint: str, mirrors: Path, patience: float) -> None:
        self._name = f"{url} at {endpoint}" if url.startswith("s3://") else url
        self._folder = mirrors / fingerprint(self._name)
        self._file = self._folder / "source.json"
        saved = read_versioned(self._file, MIRROR_FORMAT, "delete it") if self._file.exists() else {"url": self._name}
        self._known = Known.parse(saved, self._file)
        self.shelf: Mirror = Mirror(self._folder, self._known.root)
        self._server = Server(url, endpoint, patience, self._known.landmark)
        self._failures: dict[int, FaultyShot] = {}  # so that one command waits for a shot only once
        self._current: set[int] = set()  # shots whose metadata this command has fetched
        self._absent: list[str] = []

    def split_file(self) -> Path | None:
        path = self._folder / SPLIT_FILE
        if not path.exists():
            if not (data := _confirmed(partial(self._server.one, SPLIT_FILE, self._test_split))):
                return None
            save_whole(path, data)
        return path

    def _test_split(self, data: bytes) -> None:
        if b"shot" not in data.lower() or data.lstrip().startswith(b"<"):
            raise Corrupt(f"{self._name} gives no table of shots for {SPLIT_FILE}: try again, or pass --split")

    def listing(self) -> Collection[int]:
        if not self._known.names:
            if not (found := entries(_confirmed(self._server.names))):
                raise UserError(f"{self._name} lists no shots: check --source, or name them with --split FILE")
            self._learn(names=tuple(sorted(entry.name for entry in found.values())))
        return entries(self._known.names)

    def lacks(self, shots: Collection[int]) -> set[int]:
        return set()

    def locate(self, shots: Collection[int]) -> dict[int, Entry]:
        if not self._known.suffix:
            self._probe(sorted(shots))
        listed = entries(self._known.names)
        return {shot: listed.get(shot) or Entry(shot, f"{shot}{self._known.suffix}") for shot in shots}

    def _probe(self, shots: list[int]) -> None:
        """Learn the form of the source's shots from one of them. Its first object is needed anyway, and is kept."""
        tried = list(dict.fromkeys([shots[0], shots[len(shots) // 2], shots[-1]]))
        for forms in (_FORMS, [(".zarr", ROOTS[2])]):  # without consolidated metadata, a shot costs 200 more requests
            for shot, (suffix, root) in itertools.product(tried, forms):
                entry = Entry(shot, f"{shot}{suffix}")
                key = f"{entry.name}/{root}".rstrip("/")
                if (data := self._server.glance(key, partial(parse if root else _test_file, key))) is None:
                    continue
                self.shelf = Mirror(self._folder, root or ROOTS[0])
                if root:
                    with Copy(self.shelf.file(entry)) as copy:
                        copy.keep(root, data)
                        copy.seal()
                    self._current.add(shot)
                else:
                    save_whole(self.shelf.file(entry), data)
                self._learn(suffix=suffix, root=self.shelf.root, landmark=(key, data[:8].hex()))
                return
        raise UserError(
            f"{self._name} does not have shot {some(tried)} as <id>.zarr, <id>.zarr.zip or <id>.nc: check --source, or "
            "name the shots that it has with --shots. Tars must be downloaded first"
        )

    def _learn(self, **facts: object) -> None:
        self._known = self._known.model_copy(update=facts)
        write_text(self._file, self._known.model_dump_json(indent=2) + "\n")

    def stamp(self, entry: Entry, paths: Collection[str]) -> object:
        return self._name, self._late.get(str(entry.id), [])

    @cached_property
    def _late(self) -> dict[str, list[str]]:
        """The only changes to a mirrored shot: objects that came when `recheck` asked again, and new editions."""
        late: dict[str, list[str]] = {}
        for path in sorted(self._folder.glob("late/*")):
            late.setdefault(path.name.partition(".")[0], []).append(path.name)
        return late

    def started(self, entry: Entry) -> bool:
        return self.shelf.file(entry).exists()

    def survey(self, want: Want) -> Survey:
        """Of a Zarr folder, this fetches the metadata. A single file is taken to be like the one that was probed."""
        if want.entry.name.endswith(".zarr"):
            return self._fill(want, chunks=False)
        if self.started(want.entry):
            return super().survey(want)
        other = min(entries(path.name for path in self._folder.iterdir()).values(), key=lambda e: e.id, default=None)
        if not other:
            return Survey({}, 1)
        return Survey(super().survey(Want(other, want.signals)).seconds, 1, self.shelf.file(other).stat().st_size)

    def pull(self, wants: Sequence[Want], *, recheck: bool = False) -> Generator[tuple[Entry, FaultyShot | None]]:
        for scratch in self._folder.glob(".*.tmp"):
            scratch.unlink()
        pool = ThreadPoolExecutor(CONNECTIONS if self._known.suffix == ".zarr" else WHOLE_FILES)
        try:
            futures = {pool.submit(self._fill, want, recheck=recheck): want.entry for want in wants}
            with progress("Fetching", len(wants), "shot", delay=1) as bar:
                for future in as_completed(futures):
                    error = future.exception()
                    if error and not isinstance(error, FaultyShot):
                        raise error
                    bar.set_postfix_str(f"{self._server.bytes / 1e6:,.0f} MB", refresh=False)
                    bar.update()
                    yield futures.pop(future), error if isinstance(error, FaultyShot) else None
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            self.close()
            raise
        finally:
            pool.shutdown()

    def _fill(self, want: Want, *, chunks: bool = True, recheck: bool = False) -> Survey:
        """Fetch what the mirror lacks of a shot. Returns what that was."""
        entry = want.entry
        if entry.id in self._failures:
            raise self._failures[entry.id]
        try:
            with blame(entry.id):
                if entry.name.endswith(".zarr"):
                    with Copy(self.shelf.file(entry)) as copy:
                        return self._fill_copy(want, copy, chunks, recheck)
                if not self.started(entry):
                    if (data := self._server.one(entry.name, partial(_test_file, entry.name))) is None:
                        raise UserError("the source does not have it")
                    save_whole(self.shelf.file(entry), data)
                return Survey({})
        except FaultyShot as error:
            failure = FaultyShot(*error.args)  # without the traceback, which holds the shot's data
        self._failures[entry.id] = failure
        raise FaultyShot(*failure.args)

    def _fill_copy(self, want: Want, copy: Copy, chunks: bool, recheck: bool) -> Survey:
        entry, doubted, asked = want.entry, copy.absent.copy() if recheck else set(), 0
        if not copy.held:
            self._current.add(entry.id)

        def add(wanted: Wanted) -> None:
            nonlocal asked
            copy.absent -= doubted & wanted.keys()
            if lacking := {f"{entry.name}/{key}": check for key, check in copy.lacking(wanted).items()}:
                asked += len(lacking)
                for name, data in self._server.get(lacking):
                    key = name.removeprefix(f"{entry.name}/")
                    if key in doubted and data is not None:
                        self._mark_changed(entry, key)
                    copy.keep(key, data)

        def fetch(wanted: Wanted) -> dict[str, bytes]:
            add(wanted)
            return {key: copy.read(key) for key in wanted.keys() & copy.held}

        tree = zarr_tree(fetch, array_paths([*want.signals, *want.spare]), self.shelf.root)
        shot = Shot(tree, want.signals)
        lacking = copy.lacking(shot.chunks)
        survey = Survey(shot.seconds, asked + len(lacking), COMPRESSION * shot.bytes_in(lacking))
        if chunks:
            if lacking and shot.is_level2 and entry.id not in self._current:
                self._check_edition(entry, copy)
            add(shot.chunks)
            shot.check_times(copy.held)
            self._absent += copy.absent & shot.chunks.keys()
            if asked:  # or else the network may be out of reach
                with suppress(UserError):
                    add(Shot(tree, want.spare).chunks)
        copy.seal()
        return survey

    def _check_edition(self, entry: Entry, copy: Copy) -> None:
        """Unlike v1, level2 is rewritten from time to time, and new chunks must not meet old times."""
        root = next(key for key in ROOTS if key in copy.held)
        data = self._server.one(f"{entry.name}/{root}", partial(parse, root))
        if data != copy.read(root):
            if data is None:
                raise UserError("the source no longer has it")
            self._mark_changed(entry, fingerprint(parse(root, data)))
            copy.discard()
            raise Unreachable("it was rewritten at the source, and will be fetched afresh")

    def _mark_changed(self, entry: Entry, what: str) -> None:
        write_text(self._folder / "late" / f"{entry.id}.{quote(what, safe='')}", "")

    def tally(self) -> Tally:
        return Tally(self._server.requests, self._server.bytes, len(self._absent))

    def close(self) -> None:
        self._server.close()


def _test_file(name: str, data: bytes) -> None:
    """A zip's directory and an HDF5 file's length are where a short body shows."""
    try:
        with open_shot(io.BytesIO(data), name, ()):
            pass
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        raise Corrupt(f"{name} is corrupt ({error})") from None


def _confirmed(ask: Callable[[], T]) -> T:
    """Nothing in a table or a listing shows that it was cut short, so two copies must agree."""
    answers = [ask()]
    while answers[-1] is not None and answers.count(answers[-1]) < 2:
        if len(answers) == 10:
            raise Unreachable("the source's list of shots keeps changing: try again later, or pass --split FILE")
        answers.append(ask())
    return answers[-1]
