"""The benchmark's tasks, and the names of users' own."""

import re
from collections.abc import Collection, Iterable
from functools import cache
from typing import Literal

from tokacore.errors import UserError
from tokacore.files import CONFIGS, read_toml
from tokacore.records import Record

Role = Literal["input", "actuator", "output"]
PRETRAIN = "pretrain"
OWN_NAME = re.compile(r"(?!all$|group[0-9]$)[a-z][a-z0-9_-]{0,39}")


class Task(Record):
    """An entry of `tasks.toml`, which explains the fields."""

    name: str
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
    def scored(self) -> bool:
        return self.name != PRETRAIN

    @property
    def given(self) -> list[tuple[Role, str]]:
        """The signals that a model sees."""
        roles: dict[Role, tuple[str, ...]] = {"input": self.inputs, "actuator": self.actuators}
        return [(role, name) for role, names in roles.items() for name in names]

    @property
    def columns(self) -> list[tuple[Role, str]]:
        """Every use of a signal, in the order in which stores list them."""
        return self.given + [("output", name) for name in self.outputs]


@cache
def tasks() -> dict[str, Task]:
    entries = read_toml(CONFIGS / "tasks.toml")
    return {name: Task.parse({"name": name, **entry}, name) for name, entry in entries.items()}


def in_order(names: Iterable[str]) -> list[str]:
    """The benchmark's tasks among the names, then users' own."""
    names = set(names)
    return [name for name in tasks() if name in names] + sorted(filter(OWN_NAME.fullmatch, names - tasks().keys()))


def by_group(names: Iterable[str]) -> dict[str, list[str]]:
    """The scored tasks among the names. Users' are the group `own`."""
    groups: dict[str, list[str]] = {}
    for name in in_order(names):
        if name != PRETRAIN:
            groups.setdefault(name.partition("-")[0] if name in tasks() else "own", []).append(name)
    return groups


def is_whole(group: str, members: Collection[str]) -> bool:
    """Whether those are all the tasks of one of the benchmark's groups."""
    return list(members) == by_group(tasks()).get(group)


def select(text: str, among: Iterable[str] | None = None) -> list[str]:
    """The task names in a list such as `1-1,2-3,group4`, in order. `all` stands for `among`, which may add names."""
    sets = {"all": list(tasks() if among is None else among)}
    sets |= {name: [name] for name in (*tasks(), *sets["all"])}
    sets |= {f"group{group}": members for group, members in by_group(tasks()).items()}
    words = text.lower().replace(",", " ").split()
    if not words:
        raise UserError("--tasks is empty: give `all`, or a list such as 1-1,2-3,group4")
    for word in words:
        if word not in sets:
            remedy = "; pass a file of your own tasks to `mastprep build --define`" * word.endswith(".toml")
            raise UserError(f"unknown task {word!r}: choose from {', '.join(sorted(sets))}{remedy}")
    return in_order(name for word in words for name in sets[word])
