"""The signals as the archive stores them, and as each protocol prepares them."""

from fnmatch import fnmatchcase
from functools import cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tokacore.files import CONFIGS, read_toml
from tokacore.records import Record

MAST = "MAST"


class Stored(Record):
    """An entry of `signals.toml`, which explains the fields."""

    units: str
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    dt: float
    channels: tuple[str, ...] = ()
    early_channels: tuple[str, ...] = ()
    early_until: int = 0
    absent_share: float = 0.0
    dead_share: float = 0.0
    grid: dict[str, tuple[float, float]] = {}
    stats: dict[str, tuple[float, float]] = {}
    # Of a user's own signal:
    machine: str = MAST
    array: str = ""  # its path in a shot; without `dims`, it is read bare
    clock: str = ""  # the path of its times
    labels: str = ""  # the path of its channels' labels
    time_unit: str = ""  # in place of each shot's own
    same_units: bool = False  # a shot that states other `units` is refused
    longest: float = 20.0  # seconds from zero; MAST's shots last under one


class Level2(Record):
    """An entry of `level2.toml`, which explains the fields."""

    array: str = ""
    axis: str = ""
    channels: tuple[str, ...] = ()
    extra: tuple[str, ...] = ()
    divisor: tuple[float, ...] = ()
    radii: tuple[float, ...] = ()


class Steps(Record):
    """What a protocol does to a signal, in this order."""

    rating: str | None = None  # an array of the same group; slices where it is 0 are unmeasured
    bound: float | None = None  # values beyond this are sentinels
    frame: int | None = None  # take the STFT power of frames this long
    points: int | None = None  # resample a ragged boundary to this many points
    absurd: float = 1000.0  # samples more deviations than this from the mean are unmeasured
    fill: bool = False  # dead channels take the mean


class Protocol(Record):
    name: str
    sampling: Literal["nearest", "compare"]
    needs: Literal["any", "all"]
    steps: dict[str, Steps]

    def steps_of(self, name: str) -> Steps:
        matching = [entry for pattern, entry in self.steps.items() if fnmatchcase(name, pattern)]
        return Steps(**{key: v for entry in matching for key, v in entry.model_dump(exclude_defaults=True).items()})


class Signal(Record):
    """A signal under one protocol."""

    name: str
    stored: Stored
    steps: Steps
    mean: float
    std: float

    @property
    def path(self) -> str:
        return self.stored.array or self.name.replace("-", "/", 1)

    def beside(self, array: str) -> str:
        """The path of another array of its group."""
        return f"{self.path.rpartition('/')[0]}/{array}".lstrip("/")

    @property
    def units(self) -> str:
        return f"({self.stored.units})^2" if self.steps.frame else self.stored.units

    @property
    def axes(self) -> dict[str, NDArray[Any]]:
        """Those of a prepared sample, with their labels: channel names, metres, hertz, or else numbers from 0."""
        stored, axes = self.stored, {}
        for dim, count in zip(stored.dims[:-1], self.shape, strict=False):
            axes[dim] = np.linspace(*stored.grid[dim], count) if dim in stored.grid else np.arange(count)
        if stored.channels:
            axes[stored.dims[0]] = np.array(stored.channels)
        return axes | ({"frequency": np.arange(self.shape[1]) / self.dt} if self.steps.frame else {})

    @property
    def dt(self) -> float:
        return self.stored.dt * (self.steps.frame or 1)

    @property
    def shape(self) -> tuple[int, int]:
        """(H, W) of one prepared sample."""
        h, w = (*self.stored.shape, 1, 1)[:2]
        return self.steps.points or h, self.steps.frame // 2 if self.steps.frame else w

    @property
    def modality(self) -> Literal["series", "profile", "video"]:
        h, w = self.shape
        return "video" if w > 1 else "profile" if h > 1 else "series"

    def samples(self, seconds: float) -> int:
        return round(seconds / self.dt)


@cache
def stored_signals() -> dict[str, Stored]:
    return {name: Stored.parse(entry, name) for name, entry in read_toml(CONFIGS / "signals.toml").items()}


@cache
def _level2() -> dict[str, Level2]:
    entries = read_toml(CONFIGS / "level2.toml")
    return {name: Level2.parse(entries.get(name, {}), name) for name in stored_signals()}


def level2(signal: Signal) -> Level2:
    return Level2() if signal.stored.array else _level2()[signal.name]


@cache
def protocols() -> dict[str, Protocol]:
    entries = read_toml(CONFIGS / "protocols.toml")
    return {name: Protocol.parse({"name": name, **entry}, name) for name, entry in entries.items()}


def signals(protocol: Protocol, statistics: str | None = None) -> dict[str, Signal]:
    """Every signal under `protocol`, standardised with its own statistics unless another set is named."""
    found = {}
    for name, stored in stored_signals().items():
        mean, std = stored.stats[statistics or protocol.name]
        found[name] = Signal(name=name, stored=stored, steps=protocol.steps_of(name), mean=mean, std=std)
    return found
