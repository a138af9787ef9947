"""The shape of a task's data: all that a model must know, with nothing about any shot."""

from collections.abc import Callable, Collection
from typing import Literal, NamedTuple, Self

from tokacore.catalogue import Protocol, Signal
from tokacore.chunks import Chunking
from tokacore.codecs import AnyCodec, Codec
from tokacore.records import Record
from tokacore.tasks import Role, Task

# In a window store, a slot or a target holds a row number or one of these.
ABSENT = -1  # nothing was measured
PARTIAL = -2  # a target with gaps: compare with the timeline
OWN = -2  # a slot holds OWN - i for row i of the task's own chunks, as opposed to the shared ones

Use = Literal["tokens", "targets"]


class Stream(NamedTuple):
    """One signal in one role, and its slots in a window, newest chunk first."""

    role: Role
    name: str
    slots: slice


class Layout(Record):
    task: Task
    protocol: Protocol
    chunking: Chunking
    signals: dict[str, Signal]
    tokens: dict[str, AnyCodec]
    targets: dict[str, AnyCodec]

    @property
    def streams(self) -> list[Stream]:
        streams, first = [], 0
        for role, name in self.task.given:
            count = self.chunking.count(self.task, role)
            streams.append(Stream(role, name, slice(first, first + count)))
            first += count
        return streams

    @property
    def slot_count(self) -> int:
        return int(self.streams[-1].slots.stop)

    def only(self, given: Collection[str], outputs: Collection[str]) -> Self:
        """The same windows with fewer signals."""
        roles = {"inputs": given, "actuators": given, "outputs": outputs}
        task = self.task.model_copy(
            update={role: tuple(filter(kept.__contains__, getattr(self.task, role))) for role, kept in roles.items()}
        )
        signals = {name: self.signals[name] for _, name in task.columns}
        tokens = {name: self.tokens[name] for _, name in task.given}
        targets = {name: self.targets[name] for name in task.outputs}
        return self.model_copy(update={"task": task, "signals": signals, "tokens": tokens, "targets": targets})

    def with_codecs(self, change: Callable[[Use, str, Codec], Codec]) -> Self:
        tokens = {name: change("tokens", name, codec) for name, codec in self.tokens.items()}
        targets = {name: change("targets", name, codec) for name, codec in self.targets.items()}
        return self.model_copy(update={"tokens": tokens, "targets": targets})
