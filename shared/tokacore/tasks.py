"""The benchmark's tasks."""

from collections.abc import Iterable
from functools import cache
from typing import Literal

from tokacore.errors import UserError
from tokacore.files import CONFIGS, read_toml
from tokacore.records import Record

Role = Literal["input", "actuator", "output"]


class Task(Record):
    """An entry of `tasks.toml`, which explains the fields."""

    name: str
    scored: bool = True
    markovian: bool
    input_length: float
    output_length: float
    delta: float
    train_stride: float
    baseline_stride: float | None = None
    inputs: tuple[str, ...]
    actuators: tuple[str, ...]
    outputs: tuple[str, ...]

    @property
    def given(self) -> list[tuple[Role, str]]:
        """The signals that a model sees."""
        roles: dict[Role, tuple[str, ...]] = {"input": self.inputs, "actuator": self.actuators}
        return [(role, name) for role, names in roles.items() for name in names]

    @property
    def columns(self) -> list[tuple[Role, str]]:
        """Every use of a signal, in the order in which stores list them."""
        return self.given + [("output", name) for name in self.outputs]

    @property
    def group(self) -> str:
        return self.name.split("-")[0]


@cache
def tasks() -> dict[str, Task]:
    entries = read_toml(CONFIGS / "tasks.toml")
    return {name: Task.parse({"name": name, **entry}, name) for name, entry in entries.items()}


def select(text: str, among: Iterable[str] | None = None) -> list[str]:
    """The task names in a list such as `1-1,2-3,group4`, in the benchmark's order. `all` stands for `among`."""
    sets = {"all": list(tasks() if among is None else among)}
    for name, task in tasks().items():
        sets[name] = [name]
        if task.scored:
            sets.setdefault(f"group{task.group}", []).append(name)
    words = text.lower().replace(",", " ").split()
    if not words:
        raise UserError("--tasks is empty: give `all`, or a list such as 1-1,2-3,group4")
    for word in words:
        if word not in sets:
            raise UserError(f"unknown task {word!r}: choose from {', '.join(sorted(sets))}")
    return [name for name in tasks() if any(name in sets[word] for word in words)]
