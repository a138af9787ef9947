"""A user's own tasks and signals: the file of `--define`, over a source's `catalogue.toml`."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, field_validator, model_validator

from mastprep.settings import Settings
from tokacore.catalogue import MAST, stored_signals
from tokacore.files import read_toml
from tokacore.records import Record, merged
from tokacore.tasks import OWN_NAME, PRETRAIN, Task, tasks

CATALOGUE = "catalogue.toml"


def _check_name(name: str) -> str:
    """It goes into paths and the names of weights."""
    if not re.fullmatch(r"[A-Za-z][\w-]{0,99}", name, re.ASCII):
        raise ValueError(
            f"{name!r} cannot name a signal: write <group>-<array>, or a name of letters, digits, _ and - whose "
            "[signals] table gives its `array`"
        )
    return name


def _check_path(path: str) -> str:
    if {"", ".", ".."}.intersection(path.strip("/").split("/")):
        raise ValueError(f"{path!r} is no path inside a shot: write one such as magnetics/ip")
    return path.strip("/")


def _spelled(machine: str) -> str:
    return MAST if machine.strip().upper() == MAST else machine


Name = Annotated[str, AfterValidator(_check_name)]
Inside = Annotated[str, AfterValidator(_check_path)]
Stride = Annotated[float, Field(ge=1e-4)]


class OwnSignal(Record):
    """Whatever is left out is read from the first training shot that has the array."""

    array: Inside | None = None
    time: Inside | None = None
    time_unit: Literal["s", "ms", "us"] | None = None
    dt: PositiveFloat | None = None
    units: str | None = None
    bound: PositiveFloat | None = None
    dims: Annotated[tuple[str, ...], Field(max_length=2)] | None = None
    shape: tuple[PositiveInt, ...] | None = None
    channels: tuple[str, ...] | None = None
    grid: dict[str, tuple[float, float]] = {}


class OwnTask(Record):
    inputs: Annotated[tuple[Name, ...], Field(min_length=1)]
    actuators: tuple[Name, ...] = ()
    outputs: Annotated[tuple[Name, ...], Field(min_length=1)]
    input_length: PositiveFloat
    output_length: PositiveFloat
    delta: float = 0.0
    train_stride: Stride = 0.005

    @field_validator("inputs", "actuators", "outputs")
    @classmethod
    def _check_repeats(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"{twice[0]} is listed twice")
        return names

    @model_validator(mode="after")
    def _check_times(self) -> Self:
        if self.delta + self.output_length < -1e-9 or self.delta < -self.input_length:
            raise ValueError("the outputs must begin no earlier than the inputs, and end no earlier: raise `delta`")
        return self


class Definitions(Record):
    machine: Annotated[str, Field(min_length=1), AfterValidator(_spelled)] = MAST
    longest: Annotated[float, Field(gt=0, le=3600)] | None = None
    signals: dict[Name, OwnSignal] = {}
    tasks: dict[str, OwnTask] = {}

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, task in self.tasks.items():
            if not OWN_NAME.fullmatch(name) or (self.on_mast and name == PRETRAIN):
                raise ValueError(f"{name!r} cannot name a task: use a lower-case word of your own, such as ip-ahead")
            if max(task.input_length + task.delta + task.output_length, task.train_stride) > self.seconds:
                raise ValueError(f"task {name} spans over {self.seconds:g} s, the longest shot: are its times seconds?")
            # A signal may have two names.
            seen = {self._array(signal) for signal in task.actuators + task.inputs * (task.delta < 0)}
            if name != PRETRAIN and (leaked := [signal for signal in task.outputs if self._array(signal) in seen]):
                raise ValueError(f"task {name} is given {leaked[0]} at the times that it predicts it")
        if taken := [name for name in self.signals if self.on_mast and name in stored_signals()]:
            raise ValueError(f"MAST's catalogue has {taken[0]}: choose another name, or say which `machine` this is")
        return self

    @classmethod
    def of(cls, settings: Settings) -> Self:
        files = [Path(settings.define)] * (settings.define != "none")
        if "://" not in settings.source and (own := Path(settings.source, CATALOGUE)).is_file():
            files.insert(0, own)
        data: dict[str, Any] = {}
        for file in files:
            data = merged(data, read_toml(file))
        return cls.parse(data, " with ".join(map(str, files)))

    @property
    def on_mast(self) -> bool:
        return self.machine == MAST

    @property
    def seconds(self) -> float:
        """From zero, within which a shot's times lie."""
        return self.longest or (20 if self.on_mast else 100)

    @property
    def every_task(self) -> dict[str, Task]:
        own = {
            name: Task(name=name, markovian=True, baseline_stride=task.train_stride, **task.model_dump())
            for name, task in self.tasks.items()
        }
        return tasks() | own if self.on_mast else own

    @property
    def own_signals(self) -> dict[str, OwnSignal]:
        """Those that tasks use. One without a table is <group>-<array>, or an array at the root."""
        used = {name for task in self.every_task.values() for _, name in task.columns}
        names = sorted(used - stored_signals().keys() if self.on_mast else used)
        return {n: self.signals.get(n, OwnSignal()).model_copy(update={"array": self._array(n)}) for n in names}

    def _array(self, name: str) -> str:
        return self.signals.get(name, OwnSignal()).array or name.replace("-", "/", 1)
