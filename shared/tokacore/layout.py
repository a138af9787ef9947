"""The shape of a task's data: all that a model must know, with nothing about any shot."""

from typing import NamedTuple

from tokacore.catalogue import Protocol, Signal
from tokacore.chunks import Chunking
from tokacore.codecs import Codec
from tokacore.records import Record
from tokacore.tasks import Role, Task

# In a window store, a slot or a target holds a row number or one of these.
ABSENT = -1  # nothing was measured
PARTIAL = -2  # a target with gaps: compare with the timeline
OWN = -2  # a slot holds OWN - i for row i of the task's own chunks, as opposed to the shared ones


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
    tokens: dict[str, Codec]
    targets: dict[str, Codec]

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
