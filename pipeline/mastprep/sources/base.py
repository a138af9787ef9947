"""What the pipeline asks of a source of shots."""

import errno
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tokacore.catalogue import Signal
from tokacore.errors import UserError
from tokacore.shots import SUFFIXES, Shot

SPLIT_FILE = "split.csv"


@dataclass(frozen=True)
class Entry:
    """A shot in a source."""

    id: int
    name: str  # the number, and one of SUFFIXES
    tar: str = ""  # the file that holds it, with its place there
    offset: int = 0
    size: int = 0
    mtime: int = 0


def entries(names: Iterable[str]) -> dict[int, Entry]:
    """The shots among the names in a folder. Of two forms of one shot, the earlier in SUFFIXES wins."""
    matches = [match for name in names if (match := re.fullmatch(r"([0-9]{1,18})(\..*)", name))]
    return {int(m[1]): Entry(int(m[1]), m[0]) for suffix in reversed(SUFFIXES) for m in matches if m[2] == suffix}


class Unreachable(UserError):
    """Says nothing about the data: another try may succeed."""


class FaultyShot(UserError):
    """Its arguments are the shot's number, what is wrong (with any signal), and whether the fault may pass."""

    def __str__(self) -> str:
        return f"shot {self.args[0]}: {self.args[1]}"


@contextmanager
def blame(shot: int, signal: str = "") -> Iterator[None]:
    """Whatever goes wrong with one shot fails that shot alone, unless this machine is at fault."""
    try:
        yield
    except (FaultyShot, MemoryError, ImportError):
        raise
    except Exception as error:  # damaged files fail in zipfile, h5py and numpy in too many ways to list
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS):
            raise
        problem = error if isinstance(error, UserError) else f"it cannot be read ({type(error).__name__}: {error})"
        text = f"{signal}: {problem}" if signal else str(problem)
        raise FaultyShot(shot, text, isinstance(error, Unreachable)) from None


class Want(NamedTuple):
    entry: Entry
    signals: Sequence[Signal]
    spare: Sequence[Signal] = ()  # on the outlier list: fetched for the sake of other lists, but they may be corrupt


class Tally(NamedTuple):
    requests: int = 0
    bytes: int = 0
    absent: int = 0  # chunks


class Survey(NamedTuple):
    """What a shot's metadata tells of a job on it."""

    seconds: dict[str, float]  # of each signal that it has
    requests: int = 0  # still to be made
    download: float = 0  # bytes


class Shelf(ABC):
    """Shots on disk. Plain data, so that it can be sent to workers, which never use the network."""

    @abstractmethod
    def open(self, entry: Entry, signals: Collection[Signal]) -> AbstractContextManager[Shot]: ...


class Source(ABC):
    shelf: Shelf

    @abstractmethod
    def split_file(self) -> Path | None:
        """A local path to the source's own split."""

    @abstractmethod
    def listing(self) -> Collection[int]:
        """Every shot that it has."""

    @abstractmethod
    def lacks(self, shots: Collection[int]) -> set[int]:
        """Those that are known to be missing without asking a server."""

    @abstractmethod
    def locate(self, shots: Collection[int]) -> dict[int, Entry]: ...

    @abstractmethod
    def stamp(self, entry: Entry, paths: Collection[str]) -> object:
        """Something that changes when those arrays of the shot do."""

    def started(self, entry: Entry) -> bool:
        """Whether any of the shot is on the shelf."""
        return True

    def survey(self, want: Want) -> Survey:
        with blame(want.entry.id), self.shelf.open(want.entry, want.signals) as shot:
            return Survey(shot.seconds)

    def pull(self, wants: Sequence[Want], *, recheck: bool = False) -> Generator[tuple[Entry, FaultyShot | None]]:
        """Bring shots onto the shelf, yielding each as it arrives or fails."""
        yield from ((want.entry, None) for want in wants)

    def tally(self) -> Tally:
        """Of this command's fetching."""
        return Tally()

    def close(self) -> None:  # noqa: B027
        """Stop fetching."""
